"""The names of the files and subdirectories in an output directory."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from streamer.files import wrap_write_errors

STORE_FILE = "store.sqlite3"
EVENTS_FILE = "events.jsonl"
CHANGES_FILE = "changes.html"
REPORT_CONFIG_FILE = ".report-config.json"
"""Holds the `[report]` section of the last config file that had one."""
MASKS_DIRECTORY, ANNOTATED_DIRECTORY, COCO_DIRECTORY, REVIEWED_DIRECTORY = "masks", "annotated", "coco", "reviewed"
SURFACES_DIRECTORY, YOLO_DIRECTORY = "surfaces", "yolo"
ARRAYS_DIRECTORY = "arrays"
"""Holds the arrays that were passed to `streamer.analyze`."""
SPOOL_DIRECTORY = ".spool"
"""Holds the temporary files of a running `analyze`."""

EXPORT_DIRECTORIES = (
    MASKS_DIRECTORY,
    ANNOTATED_DIRECTORY,
    COCO_DIRECTORY,
    SURFACES_DIRECTORY,
    YOLO_DIRECTORY,
    REVIEWED_DIRECTORY,
    ARRAYS_DIRECTORY,
)
_CRACK_IMAGE_GLOB = "*/????????-????-????-????-????????????.[jp][pn]g"


def get_annotated_photo_path(output_directory: Path, export_name: str, frame_index: int) -> Path:
    page_suffix = f".page-{frame_index + 1}" if frame_index else ""
    return output_directory / ANNOTATED_DIRECTORY / f"{export_name}{page_suffix}.jpg"


def is_export_directory(directory: Path) -> bool:
    """Return whether `directory` holds exported images or videos, which input discovery must skip."""
    return directory.name in EXPORT_DIRECTORIES and os.path.lexists(directory.parent / STORE_FILE)


@contextmanager
def replace_crack_images(directory: Path) -> Iterator[Callable[[str, bytes], None]]:
    """Delete the images of an earlier export, and yield `write_image(relative_path, content)` for the new ones.

    Only JPEG and PNG files that are named after a crack id are deleted.
    """

    def write_image(relative_path: str, content: bytes) -> None:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    with wrap_write_errors(directory):
        for stale_path in directory.glob(_CRACK_IMAGE_GLOB):
            stale_path.unlink()
        yield write_image
