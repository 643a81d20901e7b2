"""Path checks, file hashes and atomic writes."""

import hashlib
import itertools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from streamer.errors import ConfigError, InputError, OutputError

_CHUNK_BYTES = 1 << 20
_TEMPORARY_NAME_PATTERN = re.compile(r"\.(\d{1,9})-.+\.(csv|dxf|geojson|html|jpg|json|jsonl|mp4|pdf|png)", re.DOTALL)
_MAX_TEMPORARY_NAME_CHARACTERS = 56
"""At four bytes for each character, the name with its prefix still fits the usual limit of 255 bytes."""
_write_counter = itertools.count()
"""It makes temporary names unique within a process."""


def format_path(path: Path) -> str:
    """Return `path` as valid Unicode, with U+FFFD for bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def looks_like_url(target: str) -> bool:
    """True for mistyped URLs too. They may contain a password, and file names are logged and stored."""
    return bool(re.search(r"[A-Za-z]{2}:/|:.*@|:\d+/|\?.*=", target)) and not os.path.lexists(target)


def reject_url(path: Path) -> None:
    if looks_like_url(str(path)):
        raise ConfigError("this command reads files, but was given a URL; use `run` for streams")


def require_readable_file(path: Path) -> None:
    """Raise `InputError` for a missing, inaccessible or empty file, which a decoder would report as a bad format."""
    try:
        # A pipe can be read only once, so this check would consume its first bytes.
        if not stat.S_ISREG(mode := path.stat().st_mode):
            file_type = "a directory" if stat.S_ISDIR(mode) else "a pipe or device"
            raise InputError(f"{format_path(path)}: {file_type}, not a file")
        with path.open("rb") as file:
            first_byte = file.read(1)
    except OSError as error:
        raise InputError(f"{format_path(path)}: {error.strerror}") from None
    if not first_byte:
        raise InputError(f"{format_path(path)}: the file is empty")


def compute_sha256(path: Path) -> str:
    """Return the hex digest. Raises `InputError` if the file is unreadable or empty."""
    require_readable_file(path)
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{format_path(path)}: {error.strerror}") from None


def compute_prefix_sha256(path: Path, size_bytes: int) -> str | None:
    """Return the hex digest of the first `size_bytes`, or None if the file is shorter or unreadable."""
    digest = hashlib.sha256()
    with suppress(OSError), path.open("rb") as file:
        while size_bytes and (chunk := file.read(min(size_bytes, _CHUNK_BYTES))):
            digest.update(chunk)
            size_bytes -= len(chunk)
    return None if size_bytes else digest.hexdigest()


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into an `OutputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds."""
    name_suffix = path.name[-_MAX_TEMPORARY_NAME_CHARACTERS:]
    temporary_path = path.with_name(f".{os.getpid()}-{next(_write_counter)}-{name_suffix}")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def remove_stale_temporary_files(directory: Path) -> None:
    """Delete the files that `write_atomically` left in `directory` when its process was killed."""
    with suppress(OSError):
        for path in directory.iterdir():
            if (match := _TEMPORARY_NAME_PATTERN.fullmatch(path.name)) and not _is_process_running(int(match[1])):
                path.unlink()


def _is_process_running(pid: int) -> bool:
    if os.name != "posix":  # On Windows, `os.kill` terminates the process. A file in use cannot be deleted there.
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
