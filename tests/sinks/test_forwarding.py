"""Tests sinks on a real store: cursors, restarts, changed settings, flushing and monitoring."""

import logging
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from streamer.config import RuleConfig, SinkConfig
from streamer.daemon.health import HealthMonitor
from streamer.errors import ConfigError
from streamer.events import ReviewEvent
from streamer.inspection.evidence import Evidence
from streamer.sinks.group import SinkGroup
from streamer.sinks.settings import load_sink_settings
from streamer.store.reader import StoreReader
from streamer.store.store import EventRecord, Store
from tests.support.events import make_crack, make_status
from tests.support.receivers import SECRET, serve_webhook, store_events, wait_until

CS3_RULES = (RuleConfig(grades=("CS3",)),)


@contextmanager
def start_sinks(directory, *configs, **store_options):
    """Yield the group, and a function that stores events or records as the daemon does."""
    with (
        closing(Store(directory, **store_options)) as store,
        closing(SinkGroup(directory, store.id, store.last_seq or 0)) as group,
    ):

        def commit_events(*events):
            store.commit_records([item if isinstance(item, EventRecord) else EventRecord(item) for item in events])
            group.observe_seq(store.last_seq or 0)

        group.apply_settings(load_sink_settings(configs))
        yield group, commit_events


def run_sink(directory, url, *events, is_down=False, **keys):
    """Store `events` while a sink runs, flush it, and return whether events remain."""
    config = SinkConfig(url=url, flush_timeout_s=0.3 if is_down else 30, **keys)
    with start_sinks(directory, config) as (group, commit_events):
        group.warn_about_unused_cursors()
        commit_events(*events)
        group.flush_events(threading.Event())
        return group.report_undelivered_events(logging.ERROR, ignore_earlier_rejections=True)


def make_settled_crack(crack_id, grade="CS3"):
    return make_crack(crack_id, "update", [grade], is_settled=True)


def test_new_sink_skips_old_events_and_resumes_after_an_outage(webhook, tmp_path, caplog):
    store_events(tmp_path, make_status())
    webhook.respond = lambda request: 503
    assert run_sink(tmp_path, webhook.url, make_status(), make_crack(), is_down=True)
    assert "HTTP 503 Service Unavailable (undelivered events: 2)" in caplog.text
    webhook.respond = lambda request: 200
    assert not run_sink(tmp_path, webhook.url, make_status())
    assert not run_sink(tmp_path, webhook.url)
    assert webhook.accepted_seqs == [2, 3, 4]
    assert SECRET not in caplog.text + "".join(f"{path}{path.read_text()}" for path in tmp_path.glob("sinks/*"))


def test_alert_is_not_repeated_after_a_restart(webhook, tmp_path):
    run_sink(tmp_path, webhook.url, make_settled_crack("a"), make_crack("b", "new", ["CS3"]), rules=CS3_RULES)
    ends = [make_crack(crack_id, grades=["CS3"], end_reason="interrupted") for crack_id in "ab"]
    run_sink(tmp_path, webhook.url, *ends, rules=CS3_RULES)
    assert [(event["id"], event["state"]) for event in webhook.accepted_events] == [("a", "update"), ("b", "end")]


@pytest.mark.parametrize(("name", "expected_seqs"), [("inspector", [1, 2]), (None, [2])])
def test_backlog_follows_a_changed_url_only_with_a_name(webhook, tmp_path, caplog, name, expected_seqs):
    webhook.respond = lambda request: 200 if request.path == "/new" else 404
    run_sink(tmp_path, webhook.url, make_status(), is_down=True, name=name)
    run_sink(tmp_path, f"{webhook.base_url}/new", make_status(), name=name)
    assert webhook.accepted_seqs == expected_seqs
    assert ("is not configured, and has undelivered events after seq 0" in caplog.text) is (name is None)


def test_changed_rules_apply_to_the_backlog(webhook, tmp_path):
    webhook.respond = lambda request: 503
    events = make_settled_crack("a"), make_settled_crack("b", "CS2"), make_status()
    run_sink(tmp_path, webhook.url, *events, is_down=True, rules=(RuleConfig(sources=("drone",)),))
    webhook.respond = lambda request: 200
    run_sink(tmp_path, webhook.url, make_settled_crack("a"), make_settled_crack("b"), rules=CS3_RULES)
    assert webhook.accepted_seqs == [1, 5]


def test_narrower_rules_select_the_later_event_that_a_removed_alert_suppressed(webhook, tmp_path):
    webhook.respond = lambda request: 503
    events = make_settled_crack("a", "CS2"), make_crack("a", grades=["CS3"])
    run_sink(tmp_path, webhook.url, *events, is_down=True, rules=(RuleConfig(grades=("CS2", "CS3")),))
    webhook.respond = lambda request: 200
    run_sink(tmp_path, webhook.url, rules=CS3_RULES)
    assert webhook.accepted_seqs == [2]


@pytest.mark.parametrize(("earlier_rules", "is_down"), [((), True), (CS3_RULES, True), (CS3_RULES, False)])
def test_changed_rules_repeat_no_alert(webhook, tmp_path, earlier_rules, is_down):
    webhook.respond = lambda request: 503 if is_down else 200
    run_sink(tmp_path, webhook.url, make_settled_crack("a"), is_down=is_down, rules=earlier_rules)
    webhook.respond = lambda request: 200
    events = make_crack("a", grades=["CS3"]), make_crack("b", grades=["CS3"], same_as="a")
    run_sink(tmp_path, webhook.url, *events, rules=(RuleConfig(grades=("CS3", "CS4")),))
    assert webhook.accepted_seqs == [1]


@pytest.mark.parametrize(("first_grade", "is_first_down", "expected_seqs"), [("CS2", True, [2]), ("CS3", False, [1])])
def test_changed_rules_neither_lose_nor_repeat_an_alert_beside_a_review(
    webhook, tmp_path, first_grade, is_first_down, expected_seqs
):
    rules = (RuleConfig(grades=("CS2", "CS3")), *([] if is_first_down else [RuleConfig(types=("review",))]))
    webhook.respond = lambda request: 503 if is_first_down else 200
    run_sink(tmp_path, webhook.url, make_crack("a", grades=[first_grade]), is_down=is_first_down, rules=rules)
    webhook.respond = lambda request: 503
    review = ReviewEvent(source="drone", crack_id="a", reviewer="Ann", crack=make_crack("a", grades=["CS3"]))
    run_sink(tmp_path, webhook.url, review, is_down=True, rules=rules)
    webhook.respond = lambda request: 200
    run_sink(tmp_path, webhook.url, rules=CS3_RULES)
    assert webhook.accepted_seqs == expected_seqs


def test_dead_receiver_is_no_failure_if_no_event_matches(webhook, tmp_path):
    webhook.respond = lambda request: 503
    assert not run_sink(tmp_path, webhook.url, make_status(), make_settled_crack("a", "CS1"), rules=CS3_RULES)


def test_rejected_event_fails_only_the_run_that_stored_it(webhook, tmp_path, caplog):
    webhook.respond = lambda request: 422 if request.event["seq"] == 1 else 200
    assert run_sink(tmp_path, webhook.url, make_crack(), make_status())
    assert "(undelivered events: 1, 1 rejected, from seq 1)" in caplog.text
    assert not run_sink(tmp_path, webhook.url, make_status())
    webhook.respond = lambda request: 200
    run_sink(tmp_path, webhook.url)
    assert webhook.accepted_seqs == [2, 3, 1]


def test_cursor_of_another_store_is_ignored_and_a_damaged_one_resends(webhook, tmp_path, caplog):
    run_sink(tmp_path, webhook.url, make_status(), make_status(), name="a")
    for path in tmp_path.glob("store.sqlite3*"):
        path.unlink()
    run_sink(tmp_path, webhook.url, make_status(), name="a")
    (tmp_path / "sinks/a.json").write_bytes(b"\0" * 9)
    run_sink(tmp_path, webhook.url, name="a")
    assert webhook.accepted_seqs == [1, 2, 1, 1]
    assert "a.json is damaged" in caplog.text


def test_disk_budget_removes_no_undelivered_event(webhook, tmp_path):
    webhook.respond = lambda request: 503
    records = [
        EventRecord(crack, Evidence(crack.evidence_id, (0, 0, 1, 1), [], bytes(500_000)))
        for crack in map(make_crack, "abcd")
    ]
    with start_sinks(tmp_path, SinkConfig(url=webhook.url), budget_mb=1) as (group, commit_events):
        commit_events(*records)
        with closing(StoreReader(tmp_path)) as reader:
            assert reader.read_evidence("evidence-a") is None
        webhook.respond = lambda request: 200
        group.flush_events(threading.Event())
    assert webhook.accepted_seqs == [1, 2, 3, 4]


def test_hanging_receiver_blocks_neither_another_sink_nor_a_reload(webhook, tmp_path):
    webhook.respond = lambda request: None
    with serve_webhook() as other:
        hanging, working = SinkConfig(url=webhook.url, name="a", timeout_s=600), SinkConfig(url=other.url, name="b")
        with start_sinks(tmp_path, hanging, working) as (group, commit_events):
            commit_events(make_status(), make_status())
            wait_until(lambda: webhook.requests and group.get_statuses()["b"].delivered_count == 2)
            status = wait_until(lambda: (status := group.get_statuses()["a"]).lag_s and status)
            assert (status.backlog_count, status.delivered_count) == (2, 0)
            group.apply_settings(load_sink_settings([SinkConfig(url=other.url, name="a"), working]))
            group.flush_events(threading.Event())
    assert other.accepted_seqs == [1, 2, 1, 2]

    health = HealthMonitor()
    health.get_sink_statuses = lambda: {"a": replace(status, waiting_s=61), "b": replace(status, waiting_s=59)}
    assert health.find_problems() == ["sink a has delivered no event for 61 s: its request has not finished"]
    assert health.find_hangs() == []


def test_two_processes_cannot_use_one_cursor(webhook, tmp_path):
    with (
        start_sinks(tmp_path, config := SinkConfig(url=webhook.url, name="a")),
        pytest.raises(ConfigError, match="another"),
    ):
        SinkGroup(tmp_path, "", 0).apply_settings(load_sink_settings([config]))


def test_broker_that_starts_late_gets_every_event(broker, tmp_path):
    with start_sinks(tmp_path, SinkConfig(url=broker.url, name="a")) as (group, commit_events):
        commit_events(make_status(), make_crack())
        wait_until(lambda: group.get_statuses()["a"].last_error == "Connection refused")
        broker.start()
        group.flush_events(threading.Event())
        assert (group.get_statuses()["a"].delivered_count, group.get_statuses()["a"].last_error) == (2, None)
