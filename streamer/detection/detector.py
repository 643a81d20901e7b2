"""Detects cracks in one image: a network finds crack pixels, postprocessing groups them, and the CTI classifies them.

The pixels come from the CPD alone, which is fast enough for video, or from the CPD and the segmenter together.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self

import cv2
import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.detection import block_cpd, postprocessing, segmenter, window_cpd
from streamer.detection.backends.base import OperationRunner, ignore_stage
from streamer.detection.cells import Cells, CpdCells
from streamer.detection.detections import Candidates, Crack, Detections, compute_crack_score
from streamer.detection.models import ModelRepository
from streamer.detection.operations import PreprocessPlane, RunNetwork
from streamer.detection.preprocessing import (
    convert_to_gray,
    convert_to_plane,
    letterbox_image,
    validate_image,
)
from streamer.detection.selection import BackendName, open_backend
from streamer.detection.wide_cracks import find_wide_cells
from streamer.events import CRACK_TYPES, CrackType, Region
from streamer.sources.source import FrameBuffer

_QUICK_TILE_PX, _MIN_QUICK_SCORE = 128, 0.95
"""Most cracks reach this score in a tile of this size, which takes a third as long as the full verification."""
_MIN_RETRY_SCORE = 0.9
"""It exceeds the threshold of a first attempt, because enough attempts would accept any doubtful line."""


class Detector:
    """Loads the models once. `detect` may then be called from any number of threads.

    `models` is a directory that `train` or `reproduce` wrote, and defaults to the bundled models. `backend` is "cpu",
    "cuda", or "auto", which uses a GPU only if it passes a comparison with the CPU.
    """

    def __init__(
        self, models: ModelRepository | Path | str | None = None, backend: BackendName | OperationRunner = "auto"
    ) -> None:
        if not isinstance(models, ModelRepository):
            models = ModelRepository.load(models)
        self.models = models
        self.backend: OperationRunner = open_backend(backend, models) if isinstance(backend, str) else backend

    def detect(
        self,
        image: Array,
        *,
        fast: bool = False,
        ignore: Sequence[Region] = (),
        stage_done: Callable[[str], object] = ignore_stage,
    ) -> Detections:
        """Detect the cracks in `image`, which is uint8 or uint16, and greyscale, BGR or BGRA as in OpenCV.

        `fast` skips the segmenter, which is more accurate but much slower, as for the frames of a video.
        `ignore` lists boxes to exclude, as (left, top, right, bottom) fractions of the image size from 0 to 1.
        `stage_done` is called with the name of each stage when that stage ends, for timing.
        """
        image = validate_image(image)
        candidates = self.find_candidates(image, fast=fast, stage_done=stage_done)
        return self.build_detections(candidates, lambda: image, ignore=ignore, stage_done=stage_done)

    def find_candidates(
        self, image: Array, *, fast: bool = False, stage_done: Callable[[str], object] = ignore_stage
    ) -> Candidates:
        """The first half of `detect`, which finds crack pixels in a valid `image`. It can run on tiles of an image."""
        backend, models = self.backend, self.models
        if models.cpd.architecture != "blocks":
            return backend.run_operation(window_cpd.FindCandidates(models), image, stage_done)
        find_cells: Callable[..., Cells] = block_cpd.find_cells
        thresholds = models.cpd.operating_point
        if models.segmenter and not fast:
            find_cells, thresholds = segmenter.find_cells, models.segmenter.operating_point
        image = convert_to_gray(image)
        cells = find_cells(backend, models, image, stage_done)
        wide_cells = find_wide_cells(image, partial(find_cells, backend, models, end_stage=stage_done))
        frame_cells = CpdCells(cells, wide_cells) if fast else cells.merge(wide_cells)
        return frame_cells.build_candidates((image.shape[1], image.shape[0]), thresholds)

    def verify_crack(
        self,
        buffer: FrameBuffer,
        pixels_xy: Ints,
        centre_xy: tuple[float, float],
        width_px: float,
        *,
        is_retry: bool = False,
    ) -> bool:
        """Return whether the segmenter also finds a crack in those of the CPD's `pixels_xy` that are near `centre_xy`.

        `width_px` is the mean width of the crack's outline. Models without a segmenter accept every crack.
        """
        if not (manifest := self.models.segmenter):
            return True
        score_crack = partial(segmenter.score_crack, self.backend, self.models, buffer, pixels_xy, centre_xy, width_px)
        min_score = max(manifest.operating_point.crack_score, _MIN_RETRY_SCORE if is_retry else 0)
        return score_crack(_QUICK_TILE_PX) >= max(_MIN_QUICK_SCORE, min_score) or score_crack() >= min_score

    def build_detections(
        self,
        candidates: Candidates,
        read_image: Callable[[], Array],
        *,
        ignore: Sequence[Region] = (),
        stage_done: Callable[[str], object] = ignore_stage,
    ) -> Detections:
        """The second half of `detect`, which groups the pixels into cracks. `read_image` is for `classify_cracks`."""
        size_wh, cpd = candidates.size_wh, self.models.cpd
        cracks, window_indices = self._extract_cracks(candidates, np.reshape(ignore, (-1, 4)) * (size_wh * 2))
        stage_done("centrelines")
        crack_type, type_score = self.classify_cracks(cracks, read_image) if cracks else (None, None)
        stage_done("CTI")
        windows = candidates.list_overlapping_windows(window_indices)
        return Detections(
            size_wh, windows, cracks, crack_type, type_score, cpd.roi_size_px, cpd.stride_px, candidates.cpd_cells
        )

    def classify_cracks(self, cracks: list[Crack], read_image: Callable[[], Array]) -> tuple[CrackType, float]:
        """Return the type of `cracks` as a group, and its score.

        `read_image` returns the image region around `cracks`. It is not called if the CTI's input is centrelines.
        """
        manifest = self.models.cti
        if manifest.input == "centreline":
            polylines = [polyline for crack in cracks for polyline in crack.centreline]
            cti_input = postprocessing.draw_sketch(polylines, manifest.roi_size_px)
        else:
            plane = self.backend.run_operation(PreprocessPlane(manifest), convert_to_plane(read_image(), manifest))
            cti_input = letterbox_image(plane, manifest)
        logits = self.backend.run_operation(RunNetwork("cti"), cti_input)
        max_softmax = float(1 / np.exp(logits - logits.max()).sum())
        return CRACK_TYPES[int(logits.argmax())], max_softmax

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, exc_type: type[BaseException] | None, exc_value: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _extract_cracks(self, candidates: Candidates, ignored_boxes_xyxy: Floats) -> tuple[list[Crack], Ints]:
        """Return the cracks that reach `min_extent_px` and `crack_score`, and the indices of their windows."""
        thresholds = candidates.thresholds
        pixels_xy, pixel_window_indices = candidates.pixels_xy, candidates.pixel_window_indices
        for left, top, right, bottom in ignored_boxes_xyxy:
            is_outside = ((pixels_xy < (left, top)) | (pixels_xy >= (right, bottom))).any(axis=1)
            pixels_xy, pixel_window_indices = pixels_xy[is_outside], pixel_window_indices[is_outside]
        accepted_groups = []
        accepted_window_indices = [np.empty(0, np.intp)]
        for pixel_indices in postprocessing.group_pixels(pixels_xy):
            group_xy = pixels_xy.take(pixel_indices, axis=0)
            x, y, width, height = cv2.boundingRect(group_xy)
            if np.hypot(width, height) < thresholds.min_extent_px:
                continue
            window_indices = np.flatnonzero(np.bincount(pixel_window_indices.take(pixel_indices)))
            score = compute_crack_score(candidates.window_scores[window_indices])
            if score >= thresholds.crack_score:
                accepted_groups.append((score, (x, y, x + width, y + height), group_xy))
                accepted_window_indices.append(window_indices)
        accepted_groups.sort(key=lambda group: -group[0])
        centrelines = postprocessing.extract_centrelines([group_xy for _, _, group_xy in accepted_groups])
        cracks = [
            Crack(bbox_xyxy, score, centreline, group_xy)
            for (score, bbox_xyxy, group_xy), centreline in zip(accepted_groups, centrelines, strict=True)
        ]
        return cracks, np.concatenate(accepted_window_indices)
