"""The result of a comparison: how each crack has changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from streamer.arrays import Array
from streamer.mapping.comparison.sampling import ComparedSamples

ChangeType = Literal["grown", "new", "not_found", "not_covered", "unchanged"]
CHANGE_TYPES: tuple[ChangeType, ...] = get_args(ChangeType)
Reason = Literal[
    "no_geometry",
    "not_registered",
    "outside_images",
    "poor_images",
    "surface_differs",
    "absent",
    "undetected",
    "not_visible",
]
"""Why a crack has no counterpart. `undetected` means that the other images show it, but no finding lists it."""

MAX_PRESENT_FRACTION_IF_ABSENT = 0.25


@dataclass(frozen=True, kw_only=True)
class SizeChange:
    """The change of a crack or a segment, in the unit of its `CrackChange`. None where it was not measured."""

    length: float
    compared_length: float
    """The part that both inspections show well enough to tell whether the crack is there."""
    length_change: float | None = None
    length_change_uncertainty: float | None = None
    widened_length: float | None = None
    width_before: float | None = None
    width_after: float | None = None
    width_change: float | None = None
    """The median over the widened part if there is one, and otherwise over all that was compared."""
    width_change_uncertainty: float | None = None

    @property
    def has_grown(self) -> bool:
        return bool(self.length_change or self.widened_length)

    def classify_segment(self) -> ChangeType:
        if not self.compared_length:
            return "not_covered"
        if (self.length_change or 0) > (1 - MAX_PRESENT_FRACTION_IF_ABSENT) * self.length:
            return "new"
        return "grown" if self.has_grown else "unchanged"


@dataclass(frozen=True, eq=False)
class ComparedPart:
    """The part of a crack on one surface. The masks have one element for each sample."""

    samples: ComparedSamples
    is_absent: Array
    is_widened: Array
    mm_per_unit: float | None


@dataclass(frozen=True, kw_only=True, eq=False)
class CrackChange:
    before_id: str | None
    after_id: str | None
    change: ChangeType
    reason: Reason | None = None
    unit: Literal["mm", "px"] = "px"
    sizes: SizeChange | None = None
    segments: Mapping[int, SizeChange] | None = None
    """Keyed by the index of the segment in the later crack."""
    parts: Sequence[ComparedPart] = ()
    """Of the later crack if there is one, and otherwise of the earlier crack."""
