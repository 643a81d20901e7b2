"""Field-level edits, retries, and undo and redo."""

import io
from datetime import date

import pytest
from msgspec.structs import replace
from PIL import Image

from streamer.config import RuleConfig
from streamer.errors import InputError, OutputError
from streamer.events import decode
from streamer.messaging.requests import ReviewRequest
from streamer.sinks.rules import EventSelector
from streamer.store.reader import StoreReader
from tests.support.reviewing import CRACKS, open_review_client, read_snapshot


def get_notes(finding):
    return [(note.reviewer, note.text) for note in finding.review.list_notes()]


def test_each_reviewer_is_credited_with_their_own_field_and_both_notes_are_kept(client):
    client.edit("top", decision="accepted", add_note="damp")
    reply = client.edit("top", reviewer="Bob", gauge_mm=0.4, add_note="rust")
    finding = client.read_findings()["top"]
    assert reply.findings == [finding]
    assert {name: author.reviewer for name, author in finding.review.authors.items()} == {
        "decision": "Ann",
        "gauge_mm": "Bob",
    }
    assert (finding.decision, finding.review.note) == ("accepted", "damp\nrust")
    assert get_notes(finding) == [("Ann", "damp"), ("Bob", "rust")]


def test_simultaneous_rewrites_of_one_note_are_both_kept(client):
    (note,) = client.edit("top", add_note="damp").findings[0].review.notes
    client.edit("top", add_note="damp, Ann says", remove_note_id=note.id)
    client.edit("top", reviewer="Bob", add_note="wet", remove_note_id=note.id)
    assert get_notes(client.read_findings()["top"]) == [("Ann", "damp, Ann says"), ("Bob", "wet")]


def test_a_second_acceptance_survives_the_undo_of_either_reviewer(client):
    for reviewer in ("Ann", "Bob"):
        client.edit("top", reviewer=reviewer, decision="accepted")
    assert client.send("undo", "Bob").findings[0].review.authors["decision"].reviewer == "Ann"
    client.send("redo", "Bob")
    reply = client.send("undo", "Ann")
    assert (reply.findings[0].decision, reply.skipped_ids) == ("accepted", client.list_ids("top"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"gauge_mm": 0.1}, ("CS1", "gauge", 0.1)),
        ({"gauge_mm": 2}, ("CS3", "gauge", 2)),
        ({"gauge_mm": 0.1, "grade": "CS4"}, ("CS4", "reviewer", 0.1)),
    ],
)
def test_gauge_sets_width_and_grade_unless_the_grade_is_set_directly(client, fields, expected):
    measured = client.read_findings()["left"].crack
    client.edit("left", **fields)
    findings = client.read_findings()
    finding = findings["left"]
    assert (finding.severity.state, finding.grade_source, finding.width_mm) == expected
    assert (finding.crack, finding.review.severity) == (measured, finding.severity)
    assert list(findings)[-1 if expected[0] == "CS1" else 0] == "left"


def test_a_retry_changes_nothing_even_after_a_restart(output_directory):
    for _ in range(2):
        with open_review_client(output_directory) as client:
            replies = [client.edit("top", request_id="first", add_note="damp") for _ in range(2)]
            client.edit("left", request_id="second", decision="rejected")
            undo_replies = [client.send("undo", request_id="third") for _ in range(2)]
            assert replies[0] == replies[1]
            assert undo_replies[0] == undo_replies[1]
            findings = client.read_findings()
            assert (get_notes(findings["top"]), findings["left"].decision) == ([("Ann", "damp")], "unreviewed")


def test_undo_and_redo_follow_the_reviewers_own_actions(client):
    def get_decisions():
        return {name: finding.decision[0] for name, finding in client.read_findings().items()}

    client.edit("top", decision="accepted")
    client.edit("top", "left", decision="rejected")
    client.edit("right", reviewer="Bob", decision="accepted")
    reply = client.send("undo")
    assert (len(reply.findings), reply.action, reply.can_undo, reply.can_redo) == (2, "edit", True, True)
    assert get_decisions() == {"top": "a", "left": "u", "right": "a"}
    assert not client.send("undo").can_undo
    assert get_decisions() == {"top": "u", "left": "u", "right": "a"}
    with pytest.raises(InputError, match="nothing to undo"):
        client.send("undo")
    client.send("redo")
    assert get_decisions() == {"top": "a", "left": "u", "right": "a"}
    assert not client.edit("left", add_note="new").can_redo
    with pytest.raises(InputError, match="not this reviewer's last action"):
        client.send("undo", expected_request_id="other")


def test_failed_commit_leaves_no_trace_and_can_be_retried(client, monkeypatch):
    def fail_commit(records):
        raise OutputError("the disk is full")

    client.edit("left", add_note="first")
    with monkeypatch.context() as patch:
        patch.setattr(client.store, "commit_records", fail_commit)
        with pytest.raises(OutputError):
            client.edit("left", "top", request_id="note", add_note="second")
        with pytest.raises(OutputError):
            client.merge("left", "right")
    reply = client.edit("left", request_id="note", add_note="second")
    assert reply.findings == [client.read_findings()["left"]]
    assert get_notes(reply.findings[0]) == [("Ann", "first"), ("Ann", "second")]


def test_an_action_does_not_read_the_store_again_and_others_can_follow_it(client, monkeypatch):
    ids, start_seq = client.list_ids("top", "left", "right"), client.store.last_seq
    client.service.cache.get_state()
    with monkeypatch.context() as patch:
        patch.delattr(StoreReader, "read_inspection")
        middle_seq = client.send("edit", finding_ids=ids[:1], decision="rejected").last_seq
        client.send("merge", finding_ids=ids[1:])
        changes, later_changes = map(client.service.list_changes, (start_seq, middle_seq))
    findings = client.read_findings()
    assert changes.findings == [findings["top"], findings["left+right"]]
    assert later_changes.findings == [findings["left+right"]]
    assert {*changes.removed_ids, findings["left+right"].crack.id} == set(ids[1:])
    assert client.service.list_changes(start_seq - 1).is_stale


def test_an_edit_during_another_threads_snapshot_is_not_lost(client):
    state = client.store.reader.read_inspection()
    client.edit("top", add_note="during")
    client.service.cache.adopt_state(state)
    assert client.service.cache.state is state
    client.edit("top", decision="accepted")
    assert get_notes(client.read_findings()["top"]) == [("Ann", "during")]


@pytest.mark.parametrize("has_earlier_edit", [False, True])
def test_review_request_replaces_its_fields_and_keeps_their_unchanged_authors(client, has_earlier_edit):
    (crack_id,) = client.list_ids("top")
    client.service.replace_review(ReviewRequest(crack_id, "Ann", "accepted", "mesh", None, "old"))
    if has_earlier_edit:
        client.edit("top", grade="CS3")
    event = client.service.replace_review(ReviewRequest(crack_id, "Bob", "accepted", None, 0.1, "new"))
    assert event == decode(client.store.reader.read_event_json(0, 999)[-1])
    assert replace(event, crack=None, previous_crack=None) == client.read_findings()["top"].review
    assert (event.crack.graded_width_mm, event.previous_crack.crack_type) == (0.1, "mesh")
    assert (event.reviewer, event.crack_type, event.gauge_mm, event.note) == ("Bob", None, 0.1, "new")
    assert (event.authors["decision"].reviewer, event.severity.state) == ("Ann", "CS3" if has_earlier_edit else "CS1")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gauge_mm": 1001}, "a gauge reading must be above 0 and at most 1000 mm, not 1001 mm"),
        ({"gauge_mm": "wide"}, "gauge_mm must be a number of millimetres, or null"),
        ({"decision": "maybe"}, "decision must be accepted, rejected or null"),
        ({"grade": "CS9"}, "the grade must be one of CS1, CS2, CS3, CS4, not 'CS9'"),
        ({"add_note": "x" * 4001}, "a note may have at most 4,000 characters, not 4,001"),
        ({"reviewer": " ", "decision": None}, "the reviewer's name must not be empty"),
        ({}, "the edit names no field to change"),
    ],
)
def test_invalid_value_gets_a_plain_message_and_stores_nothing(client, fields, message):
    last_seq = client.store.last_seq
    with pytest.raises(InputError) as error:
        client.edit("top", **fields)
    assert (str(error.value), client.store.last_seq) == (message, last_seq)


def test_an_entered_value_or_a_drawing_alerts_once_when_it_makes_a_crack_match(client):
    def list_alerts(rule):
        selector = EventSelector([rule], {})
        events = map(decode, client.store.reader.read_event_json(start_seq, 999))
        return [(event.type, getattr(event, "crack_id", None)) for event in events if selector.select_event(event)]

    client.merge("left", "right")
    start_seq, (top_id, merged_id) = client.store.last_seq, client.list_ids("top", "left+right")
    for gauge_mm in (0.5, 3, 4):
        client.edit("top", gauge_mm=gauge_mm)
    client.edit("top", add_note="still CS3")
    client.edit("left+right", grade="CS3")
    client.draw(CRACKS["missed"])
    assert list_alerts(RuleConfig(grades=("CS3",))) == [("review", top_id), ("review", merged_id)]
    assert list_alerts(RuleConfig(min_width_mm=3.5)) == [("review", top_id)]
    assert list_alerts(RuleConfig(grades=("CS3",), types=("crack",))) == []
    assert list_alerts(RuleConfig(min_length_mm=30)) == [("crack", None)]


def test_bulk_edit_reports_the_ids_that_do_not_exist(client):
    reply = client.send("edit", finding_ids=["unknown", *client.list_ids("top")], decision="accepted")
    assert (reply.skipped_ids, len(reply.findings)) == (["unknown"], 1)
    with pytest.raises(InputError, match="no stored crack has this id"):
        client.send("edit", finding_ids=["unknown"], decision="accepted")


def test_details_are_patched_by_field(client):
    Image.new("RGB", (8, 8)).save(logo := io.BytesIO(), "PNG")
    client.send("details", client=" Roads Ltd ", structure="Bridge 4", logo=logo.getvalue())
    reply = client.send("details", "Bob", inspection_date="2026-05-31", structure="")
    details = read_snapshot(client.directory).details
    assert (details.client, details.structure, details.inspection_date) == ("Roads Ltd", None, date(2026, 5, 31))
    assert (reply.details, details.authors["client"].reviewer) == (details, "Ann")
    with pytest.raises(InputError, match="not a valid PNG or JPEG"):
        client.send("details", logo=logo.getvalue()[:45])
    assert client.store.reader.read_logo() == logo.getvalue()
    assert client.send("details", logo=None).details.logo_sha256 is client.store.reader.read_logo() is None


def test_lifting_a_rejection_alerts_and_later_corrections_do_not(client):
    start_seq = client.store.last_seq
    for fields in (
        {"decision": "rejected"},
        {"gauge_mm": 2},
        {"decision": "accepted"},
        {"gauge_mm": 0.1},
        {"gauge_mm": 3},
    ):
        client.edit("top", **fields)
    selector = EventSelector([RuleConfig(grades=("CS3",))], {})
    events = map(decode, client.store.reader.read_event_json(start_seq, 999))
    assert list(map(selector.select_event, events)) == [False, False, True, False, False]
