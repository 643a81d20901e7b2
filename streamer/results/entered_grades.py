"""Grades a finding from the values that a reviewer entered."""

import math

import msgspec
from msgspec.structs import replace

from streamer.config import UNDETERMINED, GradeConfig
from streamer.events import CrackEvent, ReviewEvent, Severity
from streamer.inspection.grades import grade_crack, grade_width, list_grades
from streamer.inspection.mesh_spacing import RELATIVE_SPACING_ERROR
from streamer.results.finding import Finding
from streamer.results.ranking import get_width_range_mm


def apply_review(finding: Finding, review: ReviewEvent | None, grade_table: GradeConfig) -> Finding:
    """Return a copy of `finding` with `review`, and with the grade that this gives."""
    if review and review.crack:  # The finding itself has these values.
        review = replace(review, crack=None, previous_crack=None)
    finding = replace(finding, review=review, is_gauge_overridden=False)
    if review and review.gauge_mm and "gauge_mm" in review.partial_fields:
        finding.is_gauge_overridden = _may_exceed_gauge(finding.crack, review.gauge_mm, grade_table)
    if review and (severity := _grade_review(finding, review, grade_table)):
        finding.entered_severity = severity
        if finding.grade_source == "reviewer":
            finding.grade_width_range_mm = _find_width_range_mm(severity, grade_table)
    return finding


def _may_exceed_gauge(crack: CrackEvent, gauge_mm: float, grade_table: GradeConfig) -> bool:
    """Return whether the measured crack is certainly wider than `gauge_mm`, or may have a worse grade by its width."""
    width_mm, uncertainty_mm = crack.graded_width_mm, crack.graded_width_uncertainty_mm or 0
    low_mm, high_mm = 0.0, math.inf
    if width_mm and crack.graded_width_is_upper_bound:
        high_mm = width_mm
    elif width_mm:
        low_mm, high_mm = width_mm - uncertainty_mm, width_mm + uncertainty_mm
    return gauge_mm < low_mm or grade_width(grade_table, gauge_mm, max(gauge_mm, high_mm)).state == UNDETERMINED


def _find_width_range_mm(severity: Severity, grade_table: GradeConfig) -> tuple[float, float] | None:
    """The grade may be from the table of an earlier analysis. Only an AASHTO table is defined by its name alone."""
    if severity.state in list_grades(grade_table):
        return get_width_range_mm(grade_table, severity.state)
    if severity.table.startswith("aashto"):
        return get_width_range_mm(msgspec.convert({"table": severity.table}, GradeConfig), severity.state)
    return None


def _grade_review(finding: Finding, review: ReviewEvent, grade_table: GradeConfig) -> Severity | None:
    """A mesh keeps a more severe grade that its spacing gives."""
    gauge_severity = None
    if gauge_mm := finding.gauge_mm:
        spacing_mm, error = finding.crack.mesh_spacing_mm, RELATIVE_SPACING_ERROR
        spacing_interval = (spacing_mm * (1 - error), spacing_mm * (1 + error)) if spacing_mm else None
        gauge_severity = grade_crack(grade_table, (gauge_mm, gauge_mm), spacing_interval)
    if not (grade := review.grade):
        return gauge_severity
    grades, other_severity = list_grades(grade_table), gauge_severity or finding.crack.severity
    if grade not in grades and review.severity:  # The file was analysed again with another table.
        return Severity(table=review.severity.table, state=grade, possible_states=[grade])
    more_severe_grades = grades[grades.index(grade) + 1 :] if grade in grades else []
    worst_state = (other_severity or grade_width(grade_table, 0, math.inf)).possible_states[-1]
    if "grade" in review.partial_fields and worst_state in more_severe_grades:
        return gauge_severity
    return Severity(table=grade_width(grade_table, 0, 0).table, state=grade, possible_states=[grade])
