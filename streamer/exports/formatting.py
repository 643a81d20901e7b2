"""Formats measurements, times, positions and grades for the report and the dashboard."""

import math
from datetime import UTC, datetime
from functools import cache
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined

from streamer.config import Units
from streamer.events import CoverageReason, CrackEvent, Position, Severity
from streamer.results.graded_width import select_width_field

type MeasurementName = Literal["length", "width", "max_width", "graded_width"]
type Unit = Literal["px", "mm", "m", "in", "ft"]

ENTERED_MARK = "†"
"""Follows a value that a person entered."""
MM_PER_UNIT: dict[Unit, float] = {"px": 1, "mm": 1, "m": 1000, "in": 25.4, "ft": 304.8}
"""A value in pixels is not converted."""
_REASON_LABELS = {
    "blur": "Blurred",
    "dark": "Too dark",
    "overexposed": "Overexposed",
    "damaged": "Damaged video",
    "dropped": "Frames not analysed",
    "missing": "Frames missing",
    "stalled": "Link lost",
    "failed": "Rest of the file unreadable",
}
_GRADE_TABLE_LABELS = {
    "aashto_reinforced": "AASHTO, reinforced concrete",
    "aashto_prestressed": "AASHTO, prestressed concrete",
    "aci_224r": "ACI 224R guide values for design, which are not acceptance limits",
    "custom": "the inspector's own table",
}
_AASHTO_STATE_NAMES = {"CS1": "good", "CS2": "fair", "CS3": "poor", "CS4": "severe"}


def format_measurement(crack: CrackEvent, name: MeasurementName, units: Units = "mm") -> str:
    """Use `units` if the scale is known, and otherwise px."""
    if name == "graded_width":
        name = select_width_field(crack)
    suffix = "mm" if crack.scale_source else "px"
    value, uncertainty = getattr(crack, f"{name}_{suffix}"), getattr(crack, f"{name}_uncertainty_{suffix}")
    if value is None:
        return "not measurable"
    unit = select_unit(value if name == "length" else 0, units) if crack.scale_source else "px"
    if getattr(crack, f"{name}_is_upper_bound", False):
        return format_upper_bound(value, unit)
    return format_interval(value, uncertainty, unit)


def select_unit(length_mm: float, units: Units) -> Unit:
    """Return metres or feet for a long distance."""
    if units == "in":
        return "ft" if length_mm >= 3 * MM_PER_UNIT["ft"] else "in"
    return "m" if length_mm >= MM_PER_UNIT["m"] else "mm"


def format_interval(value: float, uncertainty: float, unit: Unit) -> str:
    """Convert from mm, unless `unit` is px. The uncertainty keeps one digit, or two if it starts below 3."""
    value, uncertainty = value / MM_PER_UNIT[unit], uncertainty / MM_PER_UNIT[unit]
    decimals = _count_decimals(uncertainty / 3, 1) if uncertainty else _count_decimals(value, 3)
    return f"{_format_number(value, decimals)} ± {_format_number(uncertainty, decimals)} {unit}"


def format_upper_bound(value: float, unit: Unit) -> str:
    """Round up to two significant digits."""
    value /= MM_PER_UNIT[unit]
    factor = 10 ** (decimals := _count_decimals(value, 2))
    return f"at most {_format_number(math.ceil(round(value * factor, 6)) / factor, decimals)} {unit}"


def format_exact_width(width_mm: float, units: Units) -> str:
    """Format a gauge reading or a grade's limit, to a thousandth of `units`."""
    value = width_mm / MM_PER_UNIT[units]
    return f"{round(value, max(_count_decimals(value, 1), 3)):g} {units}"


def format_length_mm(length_mm: float, units: Units = "mm", significant_digits: int = 3) -> str:
    """Format a length that has no stated uncertainty."""
    unit = select_unit(length_mm, units)
    value = length_mm / MM_PER_UNIT[unit]
    max_decimals = {"mm": 0, "in": 1}.get(unit, 2)
    return f"{_format_number(value, min(_count_decimals(value, significant_digits), max_decimals))} {unit}"


def format_percentage(fraction: float) -> str:
    """Only exactly 0 and 1 give 0% and 100%."""
    if 0 < fraction < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def _count_decimals(value: float, significant_digits: int) -> int:
    """The result is negative if `value` must be rounded to tens or more."""
    return significant_digits - 1 - math.floor(math.log10(abs(value))) if value else 0


def _format_number(value: float, decimals: int) -> str:
    return f"{round(value, decimals) + 0.0:,.{max(decimals, 0)}f}"


def format_duration(seconds: float) -> str:
    """Format as M:SS.S, or as H:MM:SS.S from one hour."""
    total_minutes, tenths = divmod(round(max(seconds, 0) * 10), 600)
    hours, minutes = divmod(total_minutes, 60)
    return f"{hours}:{minutes:02}:{tenths / 10:04.1f}" if hours else f"{minutes}:{tenths / 10:04.1f}"


def format_duration_in_words(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(round(seconds), 60)
    return f"{minutes} min {whole_seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_timestamp(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


def format_local_time(iso_time: str) -> str:
    return f"{datetime.fromisoformat(iso_time):%Y-%m-%d %H:%M:%S} camera time"


def format_coordinates(latitude_deg: float, longitude_deg: float) -> str:
    north_south, east_west = "S" if latitude_deg < 0 else "N", "W" if longitude_deg < 0 else "E"
    return f"{abs(latitude_deg):.6f}° {north_south}, {abs(longitude_deg):.6f}° {east_west}"


def format_position(position: Position, units: Units = "mm") -> str:
    coordinates = format_coordinates(position.latitude_deg, position.longitude_deg)
    if (altitude_m := position.relative_altitude_m) is None:
        return coordinates
    height = f"{abs(altitude_m):.1f} m" if units == "mm" else f"{abs(altitude_m) * 1000 / MM_PER_UNIT['ft']:.0f} ft"
    return f"{coordinates}, {height} {'below' if altitude_m < 0 else 'above'} take-off"


def format_reason(reason: CoverageReason) -> str:
    return _REASON_LABELS[reason]


def format_grade(severity: Severity | None) -> str:
    return _join_states(severity.possible_states) if severity else "Not graded"


def format_grade_name(severity: Severity | None) -> str:
    """Spell the grade out, such as `Fair (CS2)`. The states of a custom table are their own names."""
    if severity and severity.table.startswith("aashto"):
        words = _join_states([_AASHTO_STATE_NAMES.get(state, state) for state in severity.possible_states])
        words = "undetermined" if len(severity.possible_states) > 2 else words
        return f"{words.capitalize()} ({format_grade(severity)})"
    if severity and severity.table.startswith("aci_224r"):
        return f"{format_grade(severity).capitalize()} the guide width"
    return format_grade(severity)


def _join_states(states: list[str]) -> str:
    return f"{states[0]} to {states[-1]}" if len(states) > 2 else " or ".join(states)


def format_grade_table(table: str, exposure: str | None) -> str:
    label = _GRADE_TABLE_LABELS[table]
    return f"{label}, {exposure.replace('_', ' ')}" if exposure else label


def format_label(identifier: str | None) -> str:
    """Turn `left_oblique` into `Left oblique`. None, a crack without a type, gives `Untyped`."""
    return (identifier or "untyped").replace("_", " ").capitalize()


def round_scale_length(length: float) -> float:
    """Round down to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(length))
    return max((factor * power for factor in (2, 5) if factor * power <= length), default=power)


def choose_scale_bar(max_length_px: float, size_per_px: float, units: Units | None) -> tuple[float, str]:
    """Return the length in px and the label of a round bar. `size_per_px` is in mm, or in px if `units` is None."""
    unit = select_unit(max_length_px * size_per_px, units) if units else "px"
    length = round_scale_length(max_length_px * size_per_px / MM_PER_UNIT[unit])
    return length * MM_PER_UNIT[unit] / size_per_px, f"{length:,.10g} {unit}"


@cache
def get_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("streamer.exports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_grade": format_grade,
        "format_integer": "{:,}".format,
        "format_timestamp": format_timestamp,
    }
    return environment
