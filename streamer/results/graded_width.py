"""Selects the width that a crack is graded, ranked and reported by."""

from typing import Literal, NamedTuple

from streamer.events import CrackEvent


class GradedWidth(NamedTuple):
    """Both values are None if the width is not measurable."""

    px: float | None
    mm: float | None
    is_upper_bound: bool


def select_width_field(crack: CrackEvent) -> Literal["width", "graded_width"]:
    """Return the prefix of the event's fields. A format 1 event has no segments, and was graded by its median width.

    A crack with segments but no graded width is too short to be told from a pore, so its median is not used.
    """
    return "width" if crack.graded_width_px is None and not crack.segments else "graded_width"


def is_graded_by_median(crack: CrackEvent) -> bool:
    return select_width_field(crack) == "width" and crack.width_px is not None


def get_graded_width(crack: CrackEvent) -> GradedWidth:
    if select_width_field(crack) == "width":
        return GradedWidth(crack.width_px, crack.width_mm, crack.width_is_upper_bound)
    return GradedWidth(crack.graded_width_px, crack.graded_width_mm, crack.graded_width_is_upper_bound)
