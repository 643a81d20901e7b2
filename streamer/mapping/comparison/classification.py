"""Pairs the cracks of two inspections, and classifies how each has changed."""

from collections.abc import Iterator

import numpy as np

from streamer.arrays import Array
from streamer.mapping.comparison.changes import MAX_PRESENT_FRACTION_IF_ABSENT, ChangeType, CrackChange, Reason
from streamer.mapping.comparison.inspections import MappedCrack, MappedInspection
from streamer.mapping.comparison.measurement import CrackComparison, summarise_records
from streamer.mapping.comparison.pairing import CrackIndex, assign_samples
from streamer.mapping.comparison.tips import TipTracer

_MIN_DECIDED_FRACTION = 0.5


def compare_inspections(before: MappedInspection, after: MappedInspection) -> Iterator[CrackChange]:
    """Yield a change for each pair of cracks that overlap, and for each crack without a counterpart.

    Cracks are processed in spatial order, so that the images of one are still cached for the next.
    """
    before_index, tracer, paired_ids = CrackIndex(before.cracks), TipTracer(after), set()
    for crack in sorted(after.cracks, key=_get_spatial_key):
        for change in _compare_later_crack(CrackComparison(tracer.extend_crack(crack), after, before), before_index):
            paired_ids.add(change.before_id)
            yield change
    for crack in sorted(before.cracks, key=_get_spatial_key):
        if crack.id not in paired_ids:
            yield _compare_earlier_crack(CrackComparison(crack, before, after))


def _compare_later_crack(comparison: CrackComparison, before_index: CrackIndex) -> Iterator[CrackChange]:
    records = comparison.records

    def build_change(
        before_id: str | None, records: Array, change: ChangeType | None = None, reason: Reason | None = None
    ) -> CrackChange:
        sizes = summarise_records(records)
        segment_groups = np.split(records, np.flatnonzero(np.diff(records["segment_index"])) + 1)
        if change is None and not sizes.compared_length:
            change, reason = "not_covered", "poor_images"
        is_measured = change != "not_covered"
        return CrackChange(
            before_id=before_id,
            after_id=comparison.crack.id,
            change=change or ("grown" if sizes.has_grown else "unchanged"),
            reason=reason,
            unit=comparison.unit,
            sizes=sizes if is_measured else None,
            segments={int(group["segment_index"][0]): summarise_records(group) for group in segment_groups}
            if is_measured
            else None,
            parts=comparison.parts,
        )

    if (owners := assign_samples(comparison.parts, before_index)) is not None:
        for crack_index in np.unique(owners):
            yield build_change(before_index.cracks[crack_index].id, records[owners == crack_index])
        return
    absent_fraction, present_fraction = map(comparison.measure_fraction, ("is_absent", "is_present"))
    is_mostly_absent = absent_fraction >= _MIN_DECIDED_FRACTION and present_fraction < MAX_PRESENT_FRACTION_IF_ABSENT
    if is_mostly_absent or (absent_fraction and not present_fraction):
        records = records.copy()
        records["is_absent"], records["is_present"] = records["is_covered"], False
        yield build_change(None, records, "new", "absent")
    elif present_fraction >= MAX_PRESENT_FRACTION_IF_ABSENT or absent_fraction:
        yield build_change(None, records, reason="undetected")
    else:
        yield build_change(None, records, "not_covered", _find_uncovered_reason(comparison))


def _compare_earlier_crack(comparison: CrackComparison) -> CrackChange:
    absent_fraction, present_fraction = map(comparison.measure_fraction, ("is_absent", "is_present"))
    change: ChangeType
    reason: Reason
    sizes = None
    if present_fraction >= max(MAX_PRESENT_FRACTION_IF_ABSENT, absent_fraction):
        sizes = summarise_records(comparison.build_swapped_records())
        change, reason = "grown" if sizes.has_grown else "unchanged", "undetected"
    elif comparison.measure_fraction("is_covered") < _MIN_DECIDED_FRACTION:
        change, reason = "not_covered", _find_uncovered_reason(comparison)
    elif absent_fraction >= MAX_PRESENT_FRACTION_IF_ABSENT:
        change, reason = "not_found", "absent"
    else:  # Good images that do not match show a surface that was altered, as by a repair.
        pairs = [pair for part in comparison.parts for pair in part.samples.image_pairs]
        has_problems = all(pair.target.has_problems for pair in pairs)
        change, reason = ("not_covered", "poor_images") if has_problems else ("not_found", "surface_differs")
    return CrackChange(
        before_id=comparison.crack.id,
        after_id=None,
        change=change,
        reason=reason,
        unit=comparison.unit,
        sizes=sizes,
        parts=comparison.parts,
    )


def _find_uncovered_reason(comparison: CrackComparison) -> Reason:
    if not comparison.parts:
        return "no_geometry"
    if not comparison.is_registered:
        return "not_registered"
    return "outside_images" if comparison.measure_fraction("is_covered") < _MIN_DECIDED_FRACTION else "poor_images"


def _get_spatial_key(crack: MappedCrack) -> tuple[str, int, float]:
    """Order the cracks by surface, and then in rows that are about as high as a photo."""
    for surface, branches in crack.branches_by_surface.items():
        x, y = branches[0].centreline_xy[0]
        return surface, int(y // 3000), x
    return "", 0, 0
