"""The mask files of `analyze --masks`. A file's masks are staged, and replace its earlier ones when its pass ends."""

import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from urllib.parse import unquote_to_bytes

from streamer.errors import InputError
from streamer.events import FrameEvent, Outline
from streamer.exports.images import write_png
from streamer.files import wrap_write_errors
from streamer.inspection.evidence import rasterise_outline
from streamer.results.layout import MASKS_DIRECTORY
from streamer.results.provenance import InputFile
from streamer.sources.photo import PhotoFile
from streamer.sources.source import MAX_PHOTO_PIXELS

_MAX_SKIPPED_PAGES = 16


@dataclass(frozen=True)
class MaskSet:
    """The masks of one input file."""

    stem: Path
    """The input's relative path, below the masks directory."""
    is_photo: bool
    input_path: Path | None = field(default=None, compare=False)

    @classmethod
    def from_file(cls, output_directory: Path, file: InputFile) -> "MaskSet":
        name = os.fsdecode(unquote_to_bytes(file.mask_name)) if file.mask_name else file.path
        return cls((output_directory / MASKS_DIRECTORY / name).absolute(), file.is_photo, file.local_path)

    def get_path(self, frame_index: int) -> Path:
        if not self.is_photo:
            return self.stem / f"{frame_index:06d}.png"
        page_suffix = f".page-{frame_index + 1}" if frame_index else ""
        return self.stem.with_name(f"{self.stem.name}{page_suffix}.png")

    @property
    def geotiff_path(self) -> Path:
        """A georeferenced photo has this as well as its PNG. A photo that is too large for a PNG has only this."""
        return self.stem.with_name(f"{self.stem.name}.tif")

    def exists(self) -> bool:
        if self.is_photo:
            return os.path.exists(self.geotiff_path) or bool(self._list_page_paths())  # noqa: PTH110
        return os.path.exists(self.stem)  # noqa: PTH110 - It never raises.

    def remove_files(self) -> None:
        with wrap_write_errors(self.stem):
            if self.is_photo:
                for path in filter(os.path.exists, [self.geotiff_path, *self._list_page_paths()]):
                    path.unlink()
            elif self.exists():
                for path in list(self.stem.glob("[0-9]" * 6 + "*.png")):
                    path.unlink()
                with suppress(OSError):  # The directory may hold the user's own files.
                    self.stem.rmdir()

    def _list_page_paths(self) -> list[Path]:
        """A skipped page has no mask, so the search ends only after `_MAX_SKIPPED_PAGES` missing files in a row."""
        paths, page_index, last_index = [], 0, 0
        while page_index <= last_index + _MAX_SKIPPED_PAGES:
            if os.path.exists(path := self.get_path(page_index)):  # noqa: PTH110 - It never raises.
                paths.append(path)
                last_index = page_index
            page_index += 1
        return paths


class MaskStage:
    """Both methods raise `OutputError`."""

    def __init__(self, masks: MaskSet, spool_directory: Path) -> None:
        self._masks, self._directory = masks, spool_directory / f"masks-{uuid.uuid4().hex}"
        self._final_paths: list[Path] = []
        """The staged files are named by their index in this list."""

    def add_frame(self, frame: FrameEvent, is_crack_verified: list[bool]) -> None:
        """A photo always gets a mask. A video frame gets one only if it has a verified crack."""
        cracks = list(compress(frame.cracks, is_crack_verified))
        if self._masks.is_photo or cracks:
            outline = [polygon for crack in cracks for polygon in crack.outline or ()]
            is_too_large = frame.size_wh[0] * frame.size_wh[1] > MAX_PHOTO_PIXELS
            if not is_too_large:
                mask = rasterise_outline(outline, (0, 0, *frame.size_wh))
                write_png(self._stage_file(self._masks.get_path(frame.frame_index)), mask)
            if self._masks.is_photo and not frame.frame_index:
                self._add_geotiff(outline, frame.size_wh, is_required=is_too_large)

    def publish_masks(self) -> None:
        self._masks.remove_files()
        with wrap_write_errors(first_path := self._masks.get_path(0)):
            first_path.parent.mkdir(parents=True, exist_ok=True)
            for index, path in enumerate(self._final_paths):
                shutil.move(self._directory / str(index), path)
        shutil.rmtree(self._directory, ignore_errors=True)

    def _stage_file(self, final_path: Path) -> Path:
        self._final_paths.append(final_path)
        return self._directory / str(len(self._final_paths) - 1)

    def _add_geotiff(self, outline: Outline, size_wh: tuple[int, int], *, is_required: bool) -> None:
        georeference = None
        with suppress(InputError):  # The file may have been moved since it was decoded.
            georeference = PhotoFile(self._masks.input_path).read_georeference() if self._masks.input_path else None
        if georeference or is_required:
            from streamer.batch.geotiff_mask import encode_geotiff_mask  # It loads GDAL.

            with wrap_write_errors(path := self._stage_file(self._masks.geotiff_path)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(encode_geotiff_mask(outline, size_wh, georeference))
