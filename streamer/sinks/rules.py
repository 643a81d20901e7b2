"""Applies alert rules to a sequence of events. It does no I/O, and is used by the sinks and by `subscribe`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec

from streamer.config import UNDETERMINED, GradeConfig, RuleConfig, SurveyConfig
from streamer.errors import ConfigError
from streamer.events import CrackEvent, Event, ReviewEvent
from streamer.inspection.grades import list_grades
from streamer.size_filter import is_width_upper_bound

log = logging.getLogger(__name__)

UNGRADED = "ungraded"
"""In a rule's `grades`, selects the cracks without a `severity`."""
_MAX_ALERTED_ID_COUNT = 20_000

type AlertedIds = dict[str, int]
"""Maps the id of each crack that has caused an alert to that alert's `seq`. The oldest is first."""


class EventSelector:
    """Selects the events that match any rule, and at most one event of each crack: the first settled one that matches.

    A review is selected too if it makes a crack match. `alerted_ids` is updated in place, for the caller to store.
    """

    def __init__(self, rules: Sequence[RuleConfig], alerted_ids: AlertedIds) -> None:
        self._rules, self._alerted_ids = rules, alerted_ids
        self._logged_warnings: set[str] = set()

    def select_event(self, event: Event) -> bool:
        """Call this with every crack and review event, in order."""
        rules = [rule for rule in self._rules if _matches_type_and_source(rule, event)]
        if isinstance(event, ReviewEvent):
            return self._select_review(event) or bool(rules)
        if not isinstance(event, CrackEvent):
            return bool(rules)
        if event.id not in self._alerted_ids and not self._is_settled_match(event, rules):
            return False
        is_selected = event.id not in self._alerted_ids and event.same_as not in self._alerted_ids
        self._record_alert(event)
        return is_selected

    def _record_alert(self, event: Event) -> None:
        crack_ids = list_crack_ids(event)
        alert_seq = next(filter(None, map(self._alerted_ids.get, crack_ids)), event.seq or 0)
        for crack_id in crack_ids:
            self._alerted_ids.setdefault(crack_id, alert_seq)
        while len(self._alerted_ids) > _MAX_ALERTED_ID_COUNT:
            del self._alerted_ids[next(iter(self._alerted_ids))]

    def _is_settled_match(self, crack: CrackEvent, rules: Sequence[RuleConfig]) -> bool:
        # After a merge of two open cracks, the remaining crack reports both. A returning crack's target has ended.
        if (crack.merged_into and not crack.same_as) or not (crack.is_settled or crack.state == "end"):
            return False
        if any(_matches_crack(rule, crack) for rule in rules):
            return True
        for rule in rules:
            self._warn_if_rule_cannot_match(rule, crack)
        return False

    def _select_review(self, review: ReviewEvent) -> bool:
        """A rule that lists its `types` gets only those."""
        if not (crack := review.crack) or review.decision == "rejected":
            return False
        if any(crack_id in self._alerted_ids for crack_id in list_crack_ids(review)):
            return False
        if review.previous_crack and self._is_match(review.previous_crack):
            return False
        if not self._is_match(crack, [rule for rule in self._rules if not rule.types]):
            return False
        self._record_alert(review)
        return True

    def _is_match(self, crack: CrackEvent, rules: Sequence[RuleConfig] | None = None) -> bool:
        rules = self._rules if rules is None else rules
        return any(_matches_type_and_source(rule, crack) and _matches_crack(rule, crack) for rule in rules)

    def _warn_if_rule_cannot_match(self, rule: RuleConfig, crack: CrackEvent) -> None:
        if (cause := _explain_undecidable_rule(rule, crack)) and cause not in self._logged_warnings:
            self._logged_warnings.add(cause)
            log.warning("%s: crack %s matches no rule, because %s", crack.source, crack.id[:8], cause)


def list_crack_ids(event: Event) -> list[str]:
    """Return each id under which `event` refers to its crack."""
    if isinstance(event, CrackEvent):
        return list(filter(None, (event.id, event.same_as, event.merged_into)))
    return [event.crack.id, *event.view_ids] if isinstance(event, ReviewEvent) and event.crack else []


def validate_rules(rules: Iterable[RuleConfig], surveys: Mapping[str, SurveyConfig]) -> None:
    """Reject a grade that none of the sources in `surveys` can have, and warn about an unknown source."""
    tables = [survey.grade_table for survey in surveys.values()]
    for rule in rules:
        if tables and (problem := _describe_unknown_grade(rule, tables)):
            raise ConfigError(problem)
        for name in rule.sources:
            if name not in surveys:
                log.warning("a rule selects the source %r, but no source has that name", name)


def _describe_unknown_grade(rule: RuleConfig, tables: Iterable[GradeConfig]) -> str | None:
    """Return a message if one of the rule's grades is in none of `tables`."""
    states = dict.fromkeys(state for table in tables for state in list_grades(table))
    valid_grades = [*states, UNDETERMINED, UNGRADED]
    for grade in rule.grades:
        if grade.casefold() not in map(str.casefold, valid_grades):
            return f"the grade {grade!r} is not one of {', '.join(valid_grades)}"
    return None


def _matches_type_and_source(rule: RuleConfig, event: Event) -> bool:
    types = rule.types or (["crack"] if rule.has_crack_conditions else [event.type])
    return event.type in types and (not rule.sources or event.source in rule.sources)


def _matches_crack(rule: RuleConfig, crack: CrackEvent) -> bool:
    return (
        (not rule.crack_types or crack.crack_type in rule.crack_types)
        and (not rule.grades or _includes_grade(rule, _list_supported_grades(crack)))
        and rule.can_measure(crack)
        and rule.accepts_size(crack)
    )


def _includes_grade(rule: RuleConfig, grades: Iterable[str]) -> bool:
    return not set(map(str.casefold, rule.grades)).isdisjoint(map(str.casefold, grades))


def _list_supported_grades(crack: CrackEvent) -> list[str]:
    """Include each state in a measured interval. An upper bound on the width is no evidence of a severe state."""
    if (severity := crack.severity) is None:
        return [UNGRADED]
    if is_width_upper_bound(crack) and severity.criterion == "width":
        return [severity.state]
    return [severity.state, *severity.possible_states]


def _explain_undecidable_rule(rule: RuleConfig, crack: CrackEvent) -> str | None:
    """Return the cause if `crack` fails `rule` for a reason that the user can correct."""
    if crack.mm_per_px is None and (rule.grades or rule.min_length_mm or rule.min_width_mm):
        return "grades and millimetres require a scale; pass --mm-per-px or --range-m to `run`"
    if (severity := crack.severity) is None:
        return None
    has_possible_grade = _includes_grade(rule, severity.possible_states)
    if has_possible_grade and not _includes_grade(rule, _list_supported_grades(crack)):
        return f"it is too fine to grade at this resolution; fly closer, or add the grade {UNDETERMINED}"
    table, _, exposure = severity.table.partition(":")
    with suppress(msgspec.ValidationError):  # An event does not list the states of a custom table.
        return _describe_unknown_grade(
            rule, [msgspec.convert({"table": table, "exposure": exposure or None}, GradeConfig)]
        )
    return None
