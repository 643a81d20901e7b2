"""Measures one crack against the images of the other inspection, as a table with one record for each sample."""

import math
from typing import Literal

import numpy as np

from streamer.arrays import Array, Floats
from streamer.mapping.comparison.changes import ComparedPart, SizeChange
from streamer.mapping.comparison.growth import find_absent_samples, find_widened_samples
from streamer.mapping.comparison.inspections import MappedCrack, MappedInspection
from streamer.mapping.comparison.profiles import SAMPLE_SPACING_PX, WINDOW_RADIUS, Visibility
from streamer.mapping.comparison.sampling import ComparedSamples, compare_branches
from streamer.mapping.homography import compute_scales

_RELATIVE_LENGTH_ERROR = 0.1
_RECORD_DTYPE = np.dtype(
    [
        *((name, "f8") for name in ("length", "length_error", "source_width", "target_width", "width_uncertainty")),
        *((name, "?") for name in ("is_covered", "is_present", "is_absent", "is_widened")),
        ("segment_index", "i4"),
    ]
)


class CrackComparison:
    """A crack of one inspection, compared with the images of the other. `records` has all samples of all `parts`."""

    def __init__(self, crack: MappedCrack, source: MappedInspection, target: MappedInspection) -> None:
        self.crack = crack
        self.is_registered = any(source.registered_surfaces.get(surface) for surface in crack.branches_by_surface)
        scales = {surface: _get_mm_per_unit(surface, source, target) for surface in crack.branches_by_surface}
        self.unit: Literal["mm", "px"] = "mm" if scales and all(scales.values()) else "px"
        self.parts: list[ComparedPart] = []
        all_records, segment_count = [np.zeros(0, _RECORD_DTYPE)], 0
        for surface, branches in crack.branches_by_surface.items():
            samples = compare_branches(
                branches, source.image_sets[surface], source.registered_surfaces.get(surface, ())
            )
            records = _build_records(samples, self._get_unit_size(scales[surface]))
            records["segment_index"] = segment_count + samples.branch_indices
            segment_count += len(branches)
            all_records.append(records)
            self.parts.append(ComparedPart(samples, records["is_absent"], records["is_widened"], scales[surface]))
        self.records = np.concatenate(all_records)

    def measure_fraction(self, field: str) -> float:
        return float(self.records[field].mean()) if len(self.records) else 0

    def build_swapped_records(self) -> Array:
        """Return records for a crack of the earlier inspection, so that its widths change from source to target."""
        records = np.concatenate(
            [_build_records(part.samples.swap_images(), self._get_unit_size(part.mm_per_unit)) for part in self.parts]
        )
        records["is_present"], records["is_absent"] = self.records["is_present"], False
        return records

    def _get_unit_size(self, mm_per_unit: float | None) -> float:
        return (self.unit == "mm" and mm_per_unit) or 1


def _build_records(samples: ComparedSamples, unit_size: float) -> Array:
    """`unit_size` is the size of a surface unit in the unit of the result."""
    records, profiles = np.zeros(len(samples.lengths), _RECORD_DTYPE), samples.profiles
    pixel_size = unit_size * samples.pixel_size
    records["is_absent"] = find_absent_samples(samples)
    records["is_widened"], uncertainties_px, biases_px = find_widened_samples(samples)
    records["is_covered"] = profiles["visibility"] != Visibility.NOT_COVERED
    records["is_present"] = (profiles["visibility"] == Visibility.PRESENT) & ~records["is_absent"]
    records["length"] = unit_size * samples.lengths
    records["length_error"] = pixel_size * WINDOW_RADIUS * SAMPLE_SPACING_PX
    records["source_width"] = pixel_size * profiles["source_width_px"]
    records["target_width"] = pixel_size * (profiles["target_width_px"] + biases_px)
    records["width_uncertainty"] = pixel_size * uncertainties_px
    return records


def summarise_records(records: Array) -> SizeChange:
    lengths, is_absent = records["length"], records["is_absent"]
    length, compared_length = float(lengths.sum()), float(lengths[is_absent | records["is_present"]].sum())
    if not compared_length:
        return SizeChange(length=length, compared_length=0)
    new_length = float(lengths[is_absent].sum())
    is_measured = ~np.isnan(records["width_uncertainty"]) & records["is_present"]
    is_widened = records["is_widened"] & is_measured
    selected = records[is_widened if is_widened.any() else is_measured]

    def compute_median(values: Floats) -> float | None:
        return float(np.median(values)) if len(values) else None

    width_before = compute_median(selected["target_width"])
    width_change = compute_median(selected["source_width"] - selected["target_width"])
    return SizeChange(
        length=length,
        compared_length=compared_length,
        length_change=new_length,
        length_change_uncertainty=math.hypot(records["length_error"].max(), _RELATIVE_LENGTH_ERROR * new_length),
        widened_length=float(lengths[is_widened].sum()) if len(selected) else None,
        width_before=width_before,
        width_after=None if width_before is None or width_change is None else width_before + width_change,
        width_change=width_change,
        width_change_uncertainty=compute_median(selected["width_uncertainty"]),
    )


def _get_mm_per_unit(surface: str, source: MappedInspection, target: MappedInspection) -> float | None:
    """A surface without a scale takes that of the other inspection."""
    if mm_per_unit := source.mm_per_unit[surface]:
        return mm_per_unit
    for registered in source.registered_surfaces.get(surface, ()):
        if mm_per_unit := target.mm_per_unit[registered.image_set.surface]:
            return mm_per_unit * float(compute_scales(registered.matrix, registered.source_xy.mean(axis=0)))
    return None
