"""Which earlier view a crack repeats, and the deferral of `is_settled` after a stream has become live."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from streamer.pipeline import returning_cracks
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.returning_cracks import ReturningCrackMatcher
from streamer.results.finding import CrackView, Finding
from streamer.store.store import EventRecord, Store
from tests.support.events import make_crack, make_status
from tests.support.receivers import wait_until


@pytest.fixture
def originals(monkeypatch):
    """What each round of mapping finds."""
    originals = {}
    monkeypatch.setattr(returning_cracks, "_find_originals", lambda snapshot: dict(originals))
    monkeypatch.setattr(returning_cracks, "_MAX_DEFERRAL_S", 1000)
    return originals


@pytest.fixture
def matcher(tmp_path, originals):
    with closing(Store(tmp_path)), closing(ReturningCrackMatcher(tmp_path)) as matcher:
        matcher.mark_output(PipelineOutput(make_crack("a"), durable=True))
        matcher.mark_output(PipelineOutput(make_status("live"), durable=True))
        yield matcher


def mark_event(matcher, event):
    return [output.event for output in matcher.mark_output(PipelineOutput(event)) if output.event.type == "crack"]


@pytest.mark.parametrize("original_id", ["a", None])
def test_crack_settles_once_it_has_been_compared_with_the_store(matcher, originals, original_id):
    (deferred,) = mark_event(matcher, make_crack("b", "update", is_settled=True))
    assert not deferred.is_settled
    originals["b"] = original_id and make_crack(original_id)
    (update,) = wait_until(lambda: mark_event(matcher, make_status()))
    assert (update.id, update.is_settled, update.same_as) == ("b", True, original_id)
    assert mark_event(matcher, make_status()) == []


def test_deferral_ends_at_its_timeout_and_no_update_follows_an_end(matcher, monkeypatch):
    for event in (make_crack("b", "update", is_settled=True), make_crack("c", "update", is_settled=True)):
        mark_event(matcher, event)
    assert [crack.is_settled for crack in mark_event(matcher, make_crack("c", is_settled=True))] == [True]
    monkeypatch.setattr(returning_cracks, "_MAX_DEFERRAL_S", 0)
    _, update = matcher.mark_output(PipelineOutput(make_status("live"), durable=True))
    assert (update.event.id, update.event.is_settled, update.durable) == ("b", True, True)


@pytest.mark.parametrize("stored_crack_count", [0, 1])
def test_crack_is_deferred_only_if_the_store_has_an_earlier_one(tmp_path, originals, stored_crack_count):
    with closing(Store(tmp_path)) as store:
        store.commit_records([EventRecord(make_crack("a"))][:stored_crack_count])
        with closing(ReturningCrackMatcher(tmp_path)) as matcher:
            matcher.mark_output(PipelineOutput(make_status("live"), durable=True))
            (crack,) = mark_event(matcher, make_crack("b", "update", is_settled=True))
    assert crack.is_settled == (stored_crack_count == 0)


def test_crack_of_another_source_is_not_deferred(matcher):
    assert mark_event(matcher, make_crack("b", "update", is_settled=True, source="file"))[0].is_settled


@pytest.mark.parametrize(("second_width_mm", "expected_id"), [(0.85, "a"), (2, "b")])
def test_returning_crack_repeats_the_oldest_view_or_the_one_in_which_it_had_widened(second_width_mm, expected_id):
    cracks = [
        make_crack(crack_id, state, graded_width_mm=width_mm, graded_width_uncertainty_mm=0.1)
        for crack_id, state, width_mm in (("a", "end", 0.8), ("b", "end", second_width_mm), ("c", "update", 2))
    ]
    finding = Finding(cracks[0], 1, views=[CrackView(crack, 1) for crack in cracks])
    snapshot = SimpleNamespace(findings=[finding], passes={1: SimpleNamespace(is_stream=True)})
    assert returning_cracks._find_originals(snapshot)["c"].id == expected_id
