"""Finds the image that an annotation file names. Labelling tools rename images, and record their own paths."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from streamer.sources.photo import PHOTO_SUFFIXES

_UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}(-|__)")
"""Label Studio adds one of these to the name of each uploaded or exported file."""


def list_images_recursively(directory: Path) -> list[Path]:
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in PHOTO_SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(directory).parts)
    )


class ImageLookup:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def find_image(self, name: str, base_directories: Iterable[Path]) -> Path | None:
        """Return `name` in the first of `base_directories` that has it, or else the only image with its file name."""
        name = name.replace("\\", "/")
        for base_directory in base_directories:
            if os.path.isfile(path := base_directory / name):  # noqa: PTH113 - It never raises.
                return path
        file_name = re.split(r"/|\?d=", unquote(name))[-1]
        for candidate in (file_name, _UPLOAD_PREFIX_PATTERN.sub("", file_name)):
            if len(paths := self._paths_by_name.get(unicodedata.normalize("NFC", candidate), [])) == 1:
                return paths[0]
        return None

    @cached_property
    def _paths_by_name(self) -> dict[str, list[Path]]:
        paths_by_name = defaultdict(list)
        for path in list_images_recursively(self._directory):
            paths_by_name[unicodedata.normalize("NFC", path.name)].append(path)
        return paths_by_name
