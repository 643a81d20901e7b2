"""Formats a crack's change, for changes.html and for the report."""

from streamer.config import Units
from streamer.exports.formatting import MM_PER_UNIT, format_interval, format_length_mm, select_unit
from streamer.mapping.comparison import CrackChange, Reason, SizeChange

_MIN_COMPARED_FRACTION = 0.8
_REASON_TEXTS: dict[Reason, str] = {
    "no_geometry": "Its analysis stored no images to compare.",
    "not_registered": "Its surface was not recognised in the {other} inspection.",
    "outside_images": "The {other} inspection did not show this part of the surface.",
    "poor_images": "The {other} images are too blurred, badly exposed or obstructed to tell whether it is there.",
    "surface_differs": "The {other} images do not show it, but the surface looks different: repaired, or hidden.",
    "absent": "The {other} images show this part of the surface without it.",
    "undetected": "The {other} images show it too, although that inspection lists no crack there.",
    "not_visible": "A reviewer drew it where the images show no line.",
}


def format_change_note(change: CrackChange) -> str:
    other, sizes = "earlier" if change.after_id else "later", change.sizes
    note = _REASON_TEXTS[change.reason].format(other=other) if change.reason else ""
    if sizes and sizes.compared_length < _MIN_COMPARED_FRACTION * sizes.length:
        note += f" Only {sizes.compared_length / sizes.length:.0%} of its length could be compared."
    return note.strip()


class SizeFormatter:
    """Formats the sizes of `change` and of its segments in `units`, or in px if its surface has no scale."""

    def __init__(self, change: CrackChange, units: Units) -> None:
        self._units = units if change.unit == "mm" else None

    def format_length(self, length: float) -> str:
        return format_length_mm(length, self._units) if self._units else f"{length:,.0f} px"

    def format_width(self, width: float | None) -> str:
        unit = self._units or "px"
        return "" if width is None else f"{width / MM_PER_UNIT[unit]:.{3 if unit == 'in' else 2}f} {unit}"

    def format_added_length(self, sizes: SizeChange | None) -> str:
        if not sizes or sizes.length_change is None:
            return ""
        if not sizes.length_change:
            return "None"
        unit = select_unit(sizes.length_change, self._units) if self._units else "px"
        return f"+{format_interval(sizes.length_change, sizes.length_change_uncertainty or 0, unit)}"

    def format_width_change(self, sizes: SizeChange | None) -> str:
        if not sizes:
            return ""
        if sizes.width_change is None:
            has_earlier_part = (sizes.length_change or 0) < 0.99 * sizes.compared_length
            return "Not measurable" if has_earlier_part else ""
        interval = format_interval(abs(sizes.width_change), sizes.width_change_uncertainty or 0, self._units or "px")
        is_negative = sizes.width_change < 0 and float(interval.split()[0].replace(",", "")) > 0
        text = ("\N{MINUS SIGN}" if is_negative else "+") + interval
        return f"{text} over {self.format_length(sizes.widened_length)}" if sizes.widened_length else text
