"""Replaces the files of an earlier data set export, without losing labels that a person has corrected in place."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from streamer.errors import OutputError
from streamer.files import remove_stale_temporary_files, wrap_write_errors, write_atomically

_JOURNAL_FILE = ".exported"
"""Has a line with the checksum and relative path of each exported file. The line is written before the file.

The checksum is a label file's CRC-32, or 0 for an image. Once a whole photo is written, it is its input's SHA-256.
"""


class EditedLabelsError(OutputError):
    """The export would overwrite a label file that it did not write."""


class DatasetDirectory:
    def __init__(self, directory: Path, journal: BinaryIO, latest_checksums: dict[str, str]) -> None:
        self.journal_lines: dict[str, bytes] = {}
        self._directory, self._journal = directory, journal
        self._earlier_paths = {checksum: directory / path for path, checksum in latest_checksums.items()}

    def find_photo(self, input_sha256: str) -> Path | None:
        """Return the image that an earlier export wrote for the input, if it still exists."""
        path = self._earlier_paths.get(input_sha256)
        return path if path and path.is_file() else None

    def write_image(self, relative_path: str, write_file: Callable[[Path], object], input_sha256: str | None) -> None:
        write_file(self._register_file(relative_path, "0"))
        if input_sha256:
            self._register_file(relative_path, input_sha256)

    def write_text(self, relative_path: str, chunks: Iterable[bytes]) -> None:
        checksum = 0
        with write_atomically(self._directory / relative_path) as temporary_path, temporary_path.open("wb") as file:
            for chunk in chunks:
                file.write(chunk)
                checksum = zlib.crc32(chunk, checksum)
            self._register_file(relative_path, f"{checksum:08x}")

    def _register_file(self, relative_path: str, checksum: str) -> Path:
        self.journal_lines[relative_path] = line = f"{checksum} {relative_path}\n".encode()
        self._journal.write(line)
        return self._directory / relative_path


@contextmanager
def replace_dataset(directory: Path, image_directory: str, label_glob: str) -> Iterator[DatasetDirectory]:
    """Afterwards, delete the files that only an earlier export wrote. Other files are unchanged."""
    journal_path, checksums = directory / _JOURNAL_FILE, defaultdict(set)
    latest_checksums = {}
    with wrap_write_errors(directory):
        (directory / image_directory).mkdir(parents=True, exist_ok=True)
        with journal_path.open("ab+", buffering=0) as journal:
            journal.seek(0)
            for line in journal.read().decode(errors="replace").splitlines():
                checksum, _, relative_path = line.partition(" ")
                checksums[relative_path].add(checksum)
                latest_checksums[relative_path] = checksum
            remove_stale_temporary_files((directory / label_glob).parent)
            for path in directory.glob(label_glob):
                exported_checksums = checksums.get(path.relative_to(directory).as_posix(), ())
                if f"{zlib.crc32(path.read_bytes()):08x}" not in exported_checksums:
                    raise EditedLabelsError(
                        f"{path} was changed after it was exported, so {directory.name}/ was not written again; "
                        "move that directory elsewhere, and repeat the export"
                    )
            yield (dataset := DatasetDirectory(directory, journal, latest_checksums))
        for relative_path in checksums.keys() - dataset.journal_lines.keys():
            if (path := directory / relative_path).is_file() and path.resolve().is_relative_to(directory.resolve()):
                path.unlink()
    with write_atomically(journal_path) as temporary_path:
        temporary_path.write_bytes(b"".join(dataset.journal_lines.values()))
