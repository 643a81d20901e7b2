"""Follows the files that have no hash, such as skipped and empty ones, when their directory is moved or copied."""

from collections.abc import Iterable
from pathlib import Path

from streamer.files import format_path
from streamer.store.store import Store


def remove_moved_entries(store: Store, moves: Iterable[tuple[Path, Path]], scanned_paths: Iterable[Path]) -> None:
    """Remove the entry of each such file that is now among `scanned_paths`, so that it is not listed twice.

    `moves` has the old and the new path of each file that was recognised by its content.
    """
    if not (new_directories := dict(_strip_common_suffix(old, new) for old, new in moves if old != new)):
        return
    scanned_locations = {format_path(path.absolute()) for path in scanned_paths}

    def has_moved(location: str) -> bool:
        path = Path(location)
        return location not in scanned_locations and any(
            format_path(new_directories[parent] / path.relative_to(parent)) in scanned_locations
            for parent in path.parents
            if parent in new_directories
        )

    pass_ids = [
        source_pass.id
        for source_pass in store.reader.read_passes().values()
        if (file := source_pass.provenance.file)
        and not (file.sha256 or source_pass.frame_count)
        and has_moved(source_pass.status.location)
    ]
    store.remove_inputs(pass_ids, filter(has_moved, [file.location for file in store.reader.read_unanalysed_files()]))


def _strip_common_suffix(old_path: Path, new_path: Path) -> tuple[Path, Path]:
    while old_path.name == new_path.name != "":
        old_path, new_path = old_path.parent, new_path.parent
    return old_path, new_path
