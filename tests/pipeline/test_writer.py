import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from itertools import chain

import pytest
from msgspec.structs import replace

from streamer.config import SurveyConfig
from streamer.detection.models import OperatingPoint
from streamer.errors import OutputError
from streamer.events import FrameEvent, ReviewEvent, StatusEvent
from streamer.inspection.coverage import FrameReference, build_coverage_event
from streamer.inspection.evidence import Evidence
from streamer.pipeline import retry_buffer
from streamer.pipeline import writer as writer_module
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.writer import EventWriter
from streamer.results.provenance import Provenance
from streamer.store.store import EventRecord, Store
from tests.support.released import load_crack_event, query_store

PROVENANCE = Provenance(version="0", models_sha256="", thresholds=OperatingPoint(), survey=SurveyConfig())
CRACK = replace(load_crack_event(), source="cam")


class WriterHarness:
    def __init__(self, store, writer):
        self.store, self.writer, self.delivered_events = store, writer, []
        writer.add_sink(lambda output: self.delivered_events.append(copy(output.event)))

    def write_outputs(self, *outputs):
        for output in outputs:
            self.writer.submit_output(output)
        self.writer.run_on_writer_thread(lambda: None)

    @contextmanager
    def fail_writes(self):
        """Makes SQLite reject every commit, as it does when the disk is full."""
        tables = ("events", "waypoints")
        with closing(sqlite3.connect(self.store.path)) as database:
            for table in tables:
                database.execute(
                    f"CREATE TRIGGER fail_{table} BEFORE INSERT ON {table} BEGIN SELECT RAISE(FAIL, 'disk full'); END"
                )
            yield
            for table in tables:
                database.execute(f"DROP TRIGGER fail_{table}")


@pytest.fixture
def open_writer(tmp_path):
    def open_harness(*, retry_failed_commits=True):
        store = resources.enter_context(closing(Store(tmp_path)))
        return WriterHarness(
            store, resources.enter_context(closing(EventWriter(store, retry_failed_commits=retry_failed_commits)))
        )

    with ExitStack() as resources:
        yield open_harness


def make_status(state, *, durable=True):
    provenance = PROVENANCE if state == "connecting" and durable else None
    return PipelineOutput(StatusEvent(source="cam", state=state, location="cam"), durable, provenance=provenance)


def make_crack(crack_id):
    evidence = Evidence(crack_id, (0, 0, 1, 1), [], bytes(100))
    return PipelineOutput(replace(CRACK, id=crack_id, evidence_id=crack_id), True, evidence)


def make_frame(index):
    null_fields = dict.fromkeys(("pts_s", "captured_at", "crack_type", "crack_type_score", "position", "quality"))
    return PipelineOutput(
        FrameEvent(source="cam", frame_index=index, size_wh=(8, 8), windows=[], cracks=[], latency_ms=0, **null_fields)
    )


def test_only_durable_events_get_a_seq_and_heartbeats_state_the_last_one(open_writer):
    harness = open_writer()
    harness.write_outputs(*(make_status("connecting", durable=durable) for durable in (False, True, False, True)))
    assert [(event.seq, event.last_seq) for event in harness.delivered_events] == [
        (None, None),
        (1, 1),
        (None, 1),
        (2, 2),
    ]
    assert {event.store_id for event in harness.delivered_events} == {harness.store.id}


def test_queued_events_share_a_commit_but_frames_are_delivered_before_the_final_status_is_stored(open_writer, tmp_path):
    harness, sink_entered, sink_released, stored_counts = open_writer(), threading.Event(), threading.Event(), []

    def count_stored_events(output):
        stored_counts.append(len(query_store(tmp_path, "SELECT seq FROM events")))
        sink_entered.set()
        sink_released.wait(10)

    harness.writer.add_sink(count_stored_events)
    harness.writer.submit_output(make_status("connecting"))
    sink_entered.wait(10)
    for output in (make_crack("a"), make_frame(0), make_crack("b"), make_status("ended")):
        harness.writer.submit_output(output)
    sink_released.set()
    harness.writer.finish_run()
    assert stored_counts == [1, 3, 3, 3, 4]


def test_events_and_waypoints_are_stored_once_the_store_is_writable_again(open_writer):
    harness, frame_indices = open_writer(), list(range(0, 25 * 1800, 1800))
    harness.write_outputs(make_status("connecting"))
    with harness.fail_writes():
        harness.write_outputs(*map(make_frame, frame_indices))
        harness.write_outputs(make_crack("a"), make_status("ended"))
        assert "disk full" in harness.delivered_events[-1].store_error
    harness.writer.finish_run()

    assert [event.seq for event in harness.delivered_events if event.type == "crack"] == [None, 2]
    (source_pass,) = harness.store.reader.read_snapshot().passes.values()
    assert [waypoint.frame_index for waypoint in source_pass.waypoints] == frame_indices
    assert (source_pass.status.state, source_pass.status.store_error) == ("ended", None)
    assert harness.store.reader.read_evidence("a")


@pytest.mark.parametrize(
    ("limit", "value", "loss"), [("MAX_JPEG_BYTES", 150, "1 evidence images"), ("MAX_RECORDS", 1, "2 events")]
)
def test_what_exceeds_the_retry_buffer_is_reported_as_lost(open_writer, monkeypatch, limit, value, loss):
    monkeypatch.setattr(retry_buffer, limit, value)
    harness = open_writer()
    harness.write_outputs(make_status("connecting"))
    with harness.fail_writes():
        harness.write_outputs(*map(make_crack, "abc"))
    with pytest.raises(OutputError, match=f"^{loss} could not be stored"):
        harness.writer.finish_run()
    assert harness.store.reader.read_evidence("a")


def test_without_retries_a_failed_commit_is_raised_and_not_delivered(open_writer):
    harness = open_writer(retry_failed_commits=False)
    with harness.fail_writes():
        harness.write_outputs(make_status("connecting"))
    for call in (lambda: harness.writer.submit_output(make_frame(0)), harness.writer.finish_run):
        with pytest.raises(OutputError, match="disk full"):
            call()
    assert harness.delivered_events == []


def test_review_is_stored_before_the_call_returns_or_else_it_raises(open_writer):
    harness = open_writer()
    harness.write_outputs(make_status("connecting"), make_crack("a"))
    review = ReviewEvent(source="cam", crack_id="a", reviewer="inspector", decision="accepted")
    with harness.fail_writes(), pytest.raises(OutputError, match="disk full"):
        harness.writer.write_records([EventRecord(review)])
    harness.writer.write_records([EventRecord(review)])
    assert harness.store.reader.read_snapshot().findings[0].review == review == harness.delivered_events[-1]
    harness.writer.close()
    with pytest.raises(OutputError, match="stopping"):
        harness.writer.write_records([EventRecord(review)])


def test_backpressure_queues_at_most_one_task_ahead_of_a_review(open_writer):
    harness, permits, pending_task_counts = open_writer(), threading.Semaphore(0), []
    harness.writer.add_sink(lambda output: permits.acquire(timeout=10))
    for index in range(400):
        if index >= 16:  # The queue stays full, as it does behind a slow sink.
            permits.release()
        harness.writer.submit_output(make_frame(index))
        pending_task_counts.append(harness.writer._executor._work_queue.qsize())
    permits.release(16)
    assert max(pending_task_counts) <= 1


def test_failure_to_mark_the_run_complete_is_only_a_warning(open_writer, tmp_path, caplog):
    harness = open_writer()
    harness.write_outputs(make_status("connecting"))
    query_store(tmp_path, "CREATE TRIGGER fail BEFORE UPDATE ON store BEGIN SELECT RAISE(FAIL, 'disk full'); END")
    harness.writer.finish_run()
    assert "not marked as complete" in caplog.text


def test_retry_stores_as_many_records_as_fit(open_writer, tmp_path):
    harness = open_writer()
    harness.write_outputs(make_status("connecting"))
    with harness.fail_writes():
        harness.write_outputs(*map(make_crack, "abcd"))
        query_store(
            tmp_path,
            "CREATE TRIGGER fail BEFORE INSERT ON events WHEN new.seq > 3 BEGIN SELECT RAISE(FAIL, 'full'); END",
        )
    with pytest.raises(OutputError, match=r"^2 events could not be stored"):
        harness.writer.finish_run()


def make_stream_pass(frame_indices, *, is_stopped):
    statuses = [StatusEvent(source="cam", state=state, location="rtsp://cam") for state in ("connecting", "ended")]
    outputs = [PipelineOutput(statuses[0], True, provenance=PROVENANCE), *map(make_frame, frame_indices)]
    return [*outputs, PipelineOutput(statuses[1], True)] if is_stopped else outputs


@pytest.mark.parametrize("restart", ["stop", "crash", "reload"])
def test_downtime_is_a_gap_between_the_frames_on_either_side(tmp_path, monkeypatch, restart):
    monkeypatch.setattr(writer_module, "_CHECKPOINT_INTERVAL_S", 0 if restart == "crash" else 1000)
    passes = [make_stream_pass(indices, is_stopped=restart != "crash") for indices in (range(8), (), range(2, 5))]
    for outputs in [list(chain(*passes))] if restart == "reload" else passes:
        with closing(Store(tmp_path)) as store, closing(EventWriter(store, retry_failed_commits=True)) as writer:
            harness = WriterHarness(store, writer)
            harness.write_outputs(*outputs)
            snapshot = store.reader.read_snapshot()
    (gap,) = [gap for source_pass in snapshot.current_passes for gap in source_pass.coverage]
    assert (gap.reason, gap.from_frame_index, gap.to_frame_index) == ("stalled", 7, 2)
    assert gap in harness.delivered_events


@pytest.mark.parametrize("ending", ["event", "worker death", "crash"])
def test_open_gap_is_reported_once_however_it_ends(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(writer_module, "_CHECKPOINT_INTERVAL_S", 0)
    gaps = [build_coverage_event("cam", "blur", FrameReference(2), FrameReference(index)) for index in (4, 5)]
    outputs = make_stream_pass(range(4), is_stopped=False)
    outputs += [replace(make_frame(gap.to_frame_index), open_gaps=[gap]) for gap in gaps]
    outputs += {"event": [PipelineOutput(copy(gaps[1]), True)], "worker death": [make_status("stalled")], "crash": []}[
        ending
    ]
    for run_outputs in (outputs, [], []):
        with closing(Store(tmp_path)) as store, closing(EventWriter(store, retry_failed_commits=True)) as writer:
            harness = WriterHarness(store, writer)
            writer.end_interrupted_run()
            harness.write_outputs()
            for output in run_outputs:
                harness.write_outputs(output)
            (source_pass,) = store.reader.read_snapshot().current_passes
    assert [(gap.reason, gap.from_frame_index, gap.to_frame_index) for gap in source_pass.coverage] == [("blur", 2, 5)]
