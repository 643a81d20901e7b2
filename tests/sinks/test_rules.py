import logging

import pytest

from streamer.config import GradeConfig, RuleConfig, SurveyConfig
from streamer.errors import ConfigError
from streamer.sinks.rules import EventSelector, validate_rules
from tests.support.events import make_crack, make_status

CS3_RULE = RuleConfig(grades=("CS3",))
UPPER_BOUND = {"graded_width_px": 6, "graded_width_mm": 1.5, "graded_width_is_upper_bound": True}


def select_indices(events, *rules):
    selector = EventSelector(rules or [CS3_RULE], {})
    return [index for index, event in enumerate(events) if selector.select_event(event)]


def make_update(grade, crack_id="a", is_settled=True):
    return make_crack(crack_id, "update", [grade], is_settled=is_settled, mm_per_px=0.25)


def test_crack_is_selected_once_when_it_settles():
    events = [make_update("CS3", is_settled=False), make_update("CS3"), make_update("CS3"), make_crack(grades=["CS3"])]
    assert select_indices(events) == [1]


def test_grade_that_is_downgraded_before_it_settles_is_not_selected():
    assert select_indices([make_update("CS3", is_settled=False), make_update("CS2"), make_crack(grades=["CS2"])]) == []


def test_later_upgrade_is_selected_when_it_settles():
    assert select_indices([make_update("CS2"), make_update("CS3", is_settled=False), make_update("CS3")]) == [2]


def test_interrupted_crack_is_selected_by_its_end_event():
    events = [make_update("CS3", is_settled=False), make_crack(grades=["CS3"], end_reason="interrupted")]
    assert select_indices(events) == [1]


def test_merged_cracks_are_selected_once():
    merge_a, merge_b = (make_crack(part, grades=["CS3"], merged_into=whole) for part, whole in ("ab", "bc"))
    assert select_indices([make_update("CS3", "a"), merge_a, merge_b, make_update("CS3", "c")]) == [0]
    assert select_indices([merge_a, make_update("CS3", "b")]) == [1]


@pytest.mark.parametrize(
    ("earlier_id", "earlier_grade", "expected"), [("a", "CS3", 0), ("a", "CS2", 1), ("z", "CS1", 1)]
)
def test_returning_crack_is_selected_only_if_its_earlier_view_was_not(earlier_id, earlier_grade, expected):
    update = make_crack("b", "update", ["CS3"], is_settled=True, same_as="a")
    assert select_indices([make_crack(earlier_id, grades=[earlier_grade]), update, make_update("CS3", "b")]) == [
        expected
    ]


@pytest.mark.parametrize(("earlier_grade", "expected"), [("CS3", 0), ("CS2", 1)])
@pytest.mark.parametrize("end_fields", [{"merged_into": "a"}, {"end_reason": "interrupted"}])
def test_returning_crack_that_ends_before_it_settles_is_selected_once(earlier_grade, end_fields, expected):
    second_view = make_crack("b", grades=["CS3"], same_as="a", **end_fields)
    third_view = make_crack("c", "update", ["CS3"], is_settled=True, same_as="a")
    assert select_indices([make_crack("a", grades=[earlier_grade]), second_view, third_view]) == [expected]


def test_alert_is_remembered_although_the_crack_ends_with_a_milder_grade():
    returning_view = make_crack("b", "update", ["CS3"], is_settled=True, same_as="a")
    assert select_indices([make_update("CS3"), make_crack("a", grades=["CS2"]), returning_view]) == [0]


def test_selector_keeps_only_the_latest_ids():
    selector = EventSelector([CS3_RULE], alerted_ids := {str(seq): seq for seq in range(20_000)})
    selector.select_event(make_update("CS3", "a"))
    assert list(alerted_ids) == [*map(str, range(1, 20_000)), "a"]


@pytest.mark.parametrize(
    ("conditions", "crack_fields", "is_selected"),
    [
        ({"grades": ("cs3",)}, {"grades": ["CS3"]}, True),
        ({"grades": ("CS2",)}, {"grades": ["CS3"]}, False),
        ({"grades": ("CS3",)}, {"grades": ["CS2", "CS3"]}, True),
        ({"grades": ("CS3",)}, {"grades": ["CS1", "CS2", "CS3"], **UPPER_BOUND}, False),
        ({"grades": ("undetermined",)}, {"grades": ["CS1", "CS2", "CS3"], **UPPER_BOUND}, True),
        ({"grades": ("CS3",)}, {}, False),
        ({"grades": ("CS3", "ungraded")}, {}, True),
        ({"min_width_mm": 1}, {"graded_width_px": 6, "graded_width_mm": 1.5}, True),
        ({"min_width_mm": 2}, {"graded_width_px": 6, "graded_width_mm": 1.5}, False),
        ({"min_width_mm": 1}, UPPER_BOUND, False),
        ({"min_width_mm": 1}, {"graded_width_px": 6}, False),
        ({"min_length_px": 100}, UPPER_BOUND, True),
        ({"crack_types": ("mesh",)}, {}, False),
        ({"crack_types": ("mesh", "vertical"), "sources": ("drone",)}, {}, True),
        ({"sources": ("deck",)}, {}, False),
        ({"types": ("status",)}, {}, False),
    ],
)
def test_rule_requires_evidence_for_every_condition(conditions, crack_fields, is_selected):
    assert bool(select_indices([make_crack(**crack_fields)], RuleConfig(**conditions))) is is_selected


def test_crack_condition_excludes_other_types_unless_they_are_selected():
    events = [make_status(), make_crack(grades=["CS3"]), make_crack("b", grades=["CS1"])]
    assert select_indices(events) == [1]
    assert select_indices(events, RuleConfig(grades=("CS3",), types=("crack", "status"))) == [0, 1]
    assert select_indices(events, CS3_RULE, RuleConfig(types=("status",))) == [0, 1]
    assert select_indices(events, RuleConfig(sources=("drone",))) == [0, 1, 2]


@pytest.mark.parametrize(
    ("grade", "crack_fields", "cause"),
    [
        ("CS3", {}, "require a scale"),
        ("CS3", {"grades": ["CS1", "CS2", "CS3"], "mm_per_px": 0.25, **UPPER_BOUND}, "too fine to grade"),
        ("CS5", {"grades": ["CS3"], "mm_per_px": 0.25}, "'CS5' is not one of CS1, CS2, CS3"),
    ],
)
def test_rule_that_cannot_match_is_explained_once(caplog, grade, crack_fields, cause):
    select_indices([make_crack(crack_id, **crack_fields) for crack_id in "ab"], RuleConfig(grades=(grade,)))
    [record] = caplog.records
    assert (record.levelno, cause in record.message) == (logging.WARNING, True)


def test_unknown_grade_is_refused_and_unknown_source_is_logged(caplog):
    surveys = {"deck": SurveyConfig(grades=GradeConfig("aci_224r", "seawater"))}
    validate_rules([RuleConfig(grades=("exceeds",), sources=("dcek",))], surveys)
    assert "'dcek'" in caplog.text
    with pytest.raises(ConfigError, match="'CS3' is not one of within, exceeds"):
        validate_rules([CS3_RULE], surveys)
