"""Evaluates a detector on labelled images."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import mean

import cv2

from streamer.arrays import Array, Gray, Mask
from streamer.detection.detections import Detections
from streamer.detection.detector import Detector
from streamer.detection.preprocessing import convert_to_gray
from streamer.detection.windows import STRIDE_PX, WINDOW_PX
from streamer.events import CRACK_TYPES, CrackType
from streamer.files import format_path
from streamer.sources.photo import read_photo_bgr
from streamer.training import contact_sheet
from streamer.training.crack_types import derive_type_label
from streamer.training.datasets import Example
from streamer.training.degradations import apply_degradation
from streamer.training.metrics import MatchCounts, count_centreline_matches, count_pixel_matches, count_window_matches

type TypeConfusion = Counter[tuple[CrackType, CrackType | None]]
"""Image counts by labelled type and predicted type. The predicted type is None if no crack was detected."""


@dataclass
class EvaluationCounts:
    """Counts that can be summed over images. Those that require a mask cover only the images that have one.

    An image is flagged if at least one crack is detected in it.
    """

    cracked_count: int = 0
    cracked_flagged_count: int = 0
    clear_count: int = 0
    clear_flagged_count: int = 0
    centreline: MatchCounts = field(default_factory=MatchCounts)
    pixels: MatchCounts = field(default_factory=MatchCounts)
    crack_windows: MatchCounts = field(default_factory=MatchCounts)
    labelled_window_count: int = 0
    derived_types: TypeConfusion = field(default_factory=Counter)
    """Against the types that `derive_type_label` gives the masks."""
    borderline_type_count: int = 0
    """The images that `derived_types` excludes."""
    listed_types: TypeConfusion = field(default_factory=Counter)
    """Against the types in `types.csv`."""
    error_px: int = 0
    """The approximate length of missed and falsely detected cracks. Used only to rank images."""

    def __add__(self, other: "EvaluationCounts") -> "EvaluationCounts":
        return EvaluationCounts(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def compute_metrics(self) -> dict[str, float]:
        """Return each metric that is defined for these counts, in the range 0 to 1."""
        metrics = {}
        if self.centreline.label_count:
            metrics["centreline F1"] = self.centreline.f1
            metrics["pixel F1"] = self.pixels.f1
        if self.crack_windows.label_count:
            metrics["window accuracy"] = 1 - self.crack_windows.error_count / self.labelled_window_count
            metrics["window F1"] = self.crack_windows.f1
        metrics |= self.compute_type_metrics()
        if self.cracked_count:
            metrics["cracked flagged"] = self.cracked_flagged_count / self.cracked_count
        if self.clear_count:
            metrics["clear flagged"] = self.clear_flagged_count / self.clear_count
        if self.cracked_count and self.clear_count:
            flagged_count = self.cracked_flagged_count + self.clear_flagged_count
            metrics["image F1"] = 2 * self.cracked_flagged_count / (flagged_count + self.cracked_count)
        return metrics

    def compute_type_metrics(self) -> dict[str, float]:
        metrics = {}
        if derived_count := self.derived_types.total():
            metrics["type accuracy"] = _count_correct_types(self.derived_types) / derived_count
            metrics["commonest type"] = max(_count_labels_by_type(self.derived_types).values()) / derived_count
            metrics["types left out"] = self.borderline_type_count / (derived_count + self.borderline_type_count)
        for crack_type, count in _count_labels_by_type(self.derived_types).items():
            metrics[f"{crack_type} recall"] = self.derived_types[crack_type, crack_type] / count
        if listed_count := self.listed_types.total():
            metrics["listed type accuracy"] = _count_correct_types(self.listed_types) / listed_count
            metrics["commonest listed type"] = max(_count_labels_by_type(self.listed_types).values()) / listed_count
        return metrics


@dataclass(frozen=True)
class Evaluation:
    counts: EvaluationCounts
    worst_examples: list[Example]
    """The examples with the highest `error_px`, in descending order."""


def evaluate_detector(
    detector: Detector, examples: Sequence[Example], condition: str = "plain", *, fast: bool = False
) -> Evaluation:
    """`fast` is passed to `Detector.detect`."""
    with ThreadPoolExecutor(detector.backend.thread_count) as executor:
        example_counts = list(executor.map(partial(_evaluate_example, detector, condition, fast), examples))
    ranked = sorted(zip(example_counts, examples, strict=True), key=lambda pair: -pair[0].error_px)
    worst_examples = [example for counts, example in ranked[: contact_sheet.MAX_TILE_COUNT] if counts.error_px]
    return Evaluation(sum(example_counts, EvaluationCounts()), worst_examples)


def aggregate_metrics(dataset_counts: list[EvaluationCounts]) -> dict[str, float]:
    """Macro-average the F1 over data sets, and pool the type counts, since one set has too few of the rare types."""
    pooled = replace(sum(dataset_counts, EvaluationCounts()), listed_types=Counter())
    mean_f1 = mean(counts.centreline.f1 for counts in dataset_counts)
    return {"mean centreline F1": mean_f1} | pooled.compute_type_metrics()


def render_contact_sheet(detector: Detector, examples: Sequence[Example], condition: str, *, fast: bool) -> Array:
    tiles = [
        contact_sheet.render_tile(
            format_path(Path(example.path.name)), *_run_detector(detector, condition, fast, example)
        )
        for example in examples
    ]
    return contact_sheet.arrange_tiles(tiles)


def _count_correct_types(confusion: TypeConfusion) -> int:
    return sum(confusion[crack_type, crack_type] for crack_type in CRACK_TYPES)


def _count_labels_by_type(confusion: TypeConfusion) -> dict[CrackType, int]:
    """The result is in the order of `CRACK_TYPES`, and omits types with no label."""
    totals: Counter[CrackType] = Counter()
    for (labelled_type, _), count in confusion.items():
        totals[labelled_type] += count
    return {crack_type: totals[crack_type] for crack_type in CRACK_TYPES if totals[crack_type]}


def _run_detector(
    detector: Detector, condition: str, fast: bool, example: Example
) -> tuple[Gray, Mask | None, Detections]:
    """Return the degraded image in grey, its label, and the detections."""
    image, label = example.read()
    degraded = apply_degradation(condition, read_photo_bgr(example.path) if detector.models.reads_colour else image)
    return convert_to_gray(degraded), label, detector.detect(degraded, fast=fast)


def _evaluate_example(detector: Detector, condition: str, fast: bool, example: Example) -> EvaluationCounts:
    image, label, detections = _run_detector(detector, condition, fast, example)
    flagged_count = 1 if detections.cracks else 0
    is_cracked = label is None or bool(label.any())
    if is_cracked:
        counts = EvaluationCounts(cracked_count=1, cracked_flagged_count=flagged_count)
    else:
        counts = EvaluationCounts(clear_count=1, clear_flagged_count=flagged_count)
    if example.listed_type:
        counts.listed_types[example.listed_type, detections.crack_type] = 1
    if label is None:
        counts.error_px = 0 if detections.cracks else max(detections.size_wh)
    elif example.mask_path is None:
        polylines = [polyline for crack in detections.cracks for polyline in crack.centreline]
        counts.error_px = sum(round(cv2.arcLength(polyline, closed=False)) for polyline in polylines)
    else:
        mask, is_scored = detections.mask(), example.read_ignored_pixels(image) == 0
        counts.centreline = count_centreline_matches(mask, label, is_scored)
        counts.pixels = count_pixel_matches(mask * is_scored, label * is_scored)
        counts.error_px = counts.centreline.error_count
        if (detector.models.cpd.roi_size_px, detector.models.cpd.stride_px) == (WINDOW_PX, STRIDE_PX):
            counts.crack_windows, counts.labelled_window_count = count_window_matches(
                detections.windows, label, is_scored
            )
        if is_cracked:
            type_label = derive_type_label(label)
            if type_label.is_borderline:
                counts.borderline_type_count = 1
            else:
                counts.derived_types[type_label.crack_type, detections.crack_type] = 1
    return counts
