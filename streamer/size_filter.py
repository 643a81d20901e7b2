"""Selects cracks by size and score. Exports, alert rules and `subscribe` all use it."""

import math

import msgspec

from streamer.events import CrackEvent


class SizeFilter(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Inclusive minimums. The field names are config keys, and each has an option of the same name."""

    min_length_mm: float | None = None
    min_length_px: float | None = None
    min_width_mm: float | None = None
    """Compared with the graded width, like `min_width_px`."""
    min_width_px: float | None = None
    min_score: float | None = None

    def __post_init__(self) -> None:
        for name, minimum in self.get_minimums().items():
            if name == "min_score" and not 0 <= minimum <= 1:
                raise ValueError(f"min_score must be from 0 to 1, not {minimum}")
            if not 0 <= minimum < math.inf:
                raise ValueError(f"{name} must be a finite number that is not negative, not {minimum}")

    def get_minimums(self) -> dict[str, float]:
        """Return the minimums that are set, by field name."""
        minimums = {name: getattr(self, name) for name in SizeFilter.__struct_fields__}
        return {name: minimum for name, minimum in minimums.items() if minimum is not None}

    def accepts_size(self, crack: CrackEvent, gauge_mm: float | None = None) -> bool:
        """Return False only if a known value is below its minimum, so a crack without a scale passes those in mm.

        `gauge_mm` is a reviewer's reading, which replaces the measured width in mm.
        """
        values = _get_values(crack, gauge_mm)
        return all((value := values[name]) is None or value >= limit for name, limit in self.get_minimums().items())

    def can_measure(self, crack: CrackEvent) -> bool:
        """Return whether each value that has a minimum is known, and is not only an upper bound."""
        values = _get_values(crack)
        if is_width_upper_bound(crack):
            values |= dict.fromkeys(("min_width_mm", "min_width_px"))
        return all(values[name] is not None for name in self.get_minimums())


def is_width_upper_bound(crack: CrackEvent) -> bool:
    return crack.width_is_upper_bound if crack.graded_width_px is None else crack.graded_width_is_upper_bound


def _get_values(crack: CrackEvent, gauge_mm: float | None = None) -> dict[str, float | None]:
    """Return the value that each minimum is compared with.

    A crack that is too short for a graded width, or is from a format 1 store, is compared by its median width.
    """
    has_graded_width = crack.graded_width_px is not None
    return {
        "min_length_mm": crack.length_mm,
        "min_length_px": crack.length_px,
        "min_width_mm": gauge_mm or (crack.graded_width_mm if has_graded_width else crack.width_mm),
        "min_width_px": crack.graded_width_px if has_graded_width else crack.width_px,
        "min_score": crack.score,
    }
