"""The order in which findings are listed."""

import math
from itertools import pairwise

import msgspec

from streamer.config import GradeConfig
from streamer.events import Severity
from streamer.inspection.grades import get_grade_limits
from streamer.results.finding import Finding
from streamer.results.graded_width import get_graded_width

_MAX_WIDTH_MM = 1e6


def get_severity_key(finding: Finding) -> tuple[float, float, float]:
    """Return the sort key (width in mm, width in px, length in px). A reviewer's values override the first.

    A width that is only an upper bound is halved, so that a blurred hairline does not outrank a measured crack.
    """
    width_px, width_mm, is_upper_bound = get_graded_width(finding.crack)
    weight = 0.5 if is_upper_bound else 1
    rank_mm = max(finding.gauge_mm or weight * (width_mm or 0), _get_spacing_rank_mm(finding.severity))
    if width_range_mm := finding.grade_width_range_mm:
        rank_mm = min(max(rank_mm, width_range_mm[0]), width_range_mm[1])
    return rank_mm, weight * (width_px or 0), finding.crack.length_px


def get_width_range_mm(grade_table: GradeConfig, state: str) -> tuple[float, float]:
    """Return the smallest and the largest width that have `state`. A state without limits outranks all others."""
    limits_mm = [("", 0.0), *get_grade_limits(grade_table)]
    for (_, low_mm), (other_state, high_mm) in pairwise(limits_mm):
        if other_state == state:
            return math.nextafter(low_mm or 0, math.inf), high_mm or _MAX_WIDTH_MM
    return 2 * _MAX_WIDTH_MM, 2 * _MAX_WIDTH_MM


def _get_spacing_rank_mm(severity: Severity | None) -> float:
    """For a mesh that is graded by its spacing, return the smallest width that has its mildest possible state."""
    if severity is None or severity.criterion != "spacing":
        return 0
    grade_table = msgspec.convert({"table": severity.table}, GradeConfig)
    return get_width_range_mm(grade_table, severity.possible_states[0])[0]
