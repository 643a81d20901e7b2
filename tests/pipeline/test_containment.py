"""One source's failure ends only that source, and the number of files does not affect memory use or streams."""

import gc
import threading
import time
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from itertools import count, islice

import cv2
import numpy as np
import pytest

from streamer.config import SurveyConfig
from streamer.errors import BackendError, InputError
from streamer.inspection.inspector import Inspector
from streamer.pipeline.pipeline import Pipeline
from streamer.pipeline.session import SourceSession, SourceSpec
from streamer.sources.source import Frame, FrameBuffer, SkippedInput
from streamer.synthetic.flight import SyntheticFlight
from tests.pipeline.test_pipeline import (
    BLANK,
    FakeSource,
    HookedDetector,
    collect_events,
    get_frame_indices,
    make_frames,
    start_pipeline,
)

MARKED = FrameBuffer(np.full((48, 48), 128, np.uint8))


class MarkedFrameDetector(HookedDetector):
    """Calls `on_marked_frame` before it detects on `MARKED`."""

    def __init__(self, detector, on_marked_frame):
        super().__init__(detector)
        self._on_marked_frame = on_marked_frame

    def detect(self, image, **options):
        if image.shape == MARKED.read_luma().shape:
            self._on_marked_frame()
        return super().detect(image, **options)


def make_raiser(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


def get_final_statuses(events):
    return {event.source: event for event in events if event.type == "status"}


@pytest.mark.parametrize("live", [False, True], ids=["file", "stream"])
@pytest.mark.parametrize(
    ("fail", "expected_cause"),
    [
        (lambda: np.empty(2**60, np.uint8), "out of memory during analysis"),
        (lambda: cv2.resize(BLANK.read_luma(), (2**30, 2**30)), "out of memory during analysis"),
        (make_raiser(RuntimeError("Exception from infer_request.cpp:\nstd::bad_alloc")), "out of memory"),
        (make_raiser(BackendError("the GPU is lost")), "the GPU is lost"),
        (make_raiser(IndexError("two\nlines")), "analysis failed with IndexError"),
    ],
    ids=["numpy", "opencv", "openvino", "backend", "bug"],
)
def test_detection_error_fails_only_its_source_and_releases_its_slots(detector, live, fail, expected_cause):
    marked_frames = [replace(frame, buffer=MARKED) for frame in make_frames(12)]
    sources = {f"bad-{index}": FakeSource(marked_frames, live) for index in range(10)}
    events = collect_events(sources | {"a": FakeSource(make_frames(20))}, MarkedFrameDetector(detector, fail))
    statuses = get_final_statuses(events)
    assert get_frame_indices(events) == list(range(20))
    assert (statuses.pop("a").state, events[-1].sources_left) == ("ended", 0)
    assert {status.state for status in statuses.values()} == {"failed"}
    assert all(status.reason.startswith(f"fake: {expected_cause}") for status in statuses.values())
    assert not any("\n" in status.reason for status in statuses.values())


@pytest.mark.parametrize(
    "failing_methods",
    [["update_tracks"], ["update_tracks", "handle_end"], ["estimate_motion", "pop_events"], ["handle_end"]],
    ids=str,
)
def test_inspector_error_ends_each_open_crack_once(detector, flight, monkeypatch, failing_methods):
    has_new_crack = threading.Event()

    def generate_frames():
        for index in range(24):
            yield Frame(index, FrameBuffer(flight.render_frame(index)), index / 30)

    def inject_error(method):
        def call(inspector, *arguments, **options):
            if has_new_crack.is_set():
                raise ZeroDivisionError
            return method(inspector, *arguments, **options)

        return call

    def pop_and_observe_events(inspector, pop_events=Inspector.pop_events):
        events = pop_events(inspector)
        if any(event.type == "crack" for event, *_ in events):
            has_new_crack.set()
        return events

    monkeypatch.setattr(Inspector, "pop_events", pop_and_observe_events)
    for name in failing_methods:
        monkeypatch.setattr(Inspector, name, inject_error(getattr(Inspector, name)))
    events = collect_events({"a": FakeSource(generate_frames())}, detector)
    cracks = [event for event in events if event.type == "crack"]
    new_ids = sorted(crack.id for crack in cracks if crack.state == "new")
    assert sorted(crack.id for crack in cracks if (crack.state, crack.end_reason) == ("end", "failed")) == new_ids != []
    assert (events[-1].state, events[-1].sources_left) == ("failed", 0)
    assert "ZeroDivisionError" in events[-1].reason


def test_failed_stream_stops_its_reader(detector):
    reader_stopped = threading.Event()

    class EndlessStream:
        location, live = "fake", True

        def read(self, stop_event):
            yield Frame(0, MARKED)
            stop_event.wait()
            reader_stopped.set()

    def wait_for_reader():
        assert reader_stopped.wait(20)
        yield from make_frames(1)

    sources = {"b": EndlessStream(), "a": FakeSource(wait_for_reader())}
    events = collect_events(sources, MarkedFrameDetector(detector, make_raiser(MemoryError())))
    assert get_frame_indices(events) == [0]


def test_skipped_file_ends_with_its_cause(detector):
    sources = {"b": FakeSource([SkippedInput("fake", "a thermal image")]), "a": FakeSource(make_frames(1))}
    finals = [output for output in start_pipeline(sources, detector) if output.is_final]
    assert [(final.event.state, final.event.reason, final.is_skipped) for final in finals] == [
        ("ended", "skipped: a thermal image", True),
        ("ended", None, False),
    ]


@pytest.mark.parametrize("sequential", [False, True], ids=["run", "analyze"])
@pytest.mark.parametrize("items", [make_frames(1), [InputError("unreadable")]], ids=["readable", "unreadable"])
def test_session_count_does_not_depend_on_file_count(detector, items, sequential):
    def count_sessions():
        return sum(type(item) is SourceSession for item in gc.get_objects())

    gc.collect()
    sources, initial_count = dict.fromkeys(map(str, range(20_000)), FakeSource(items)), count_sessions()
    with closing(start_pipeline(sources, detector, sequential=sequential)) as outputs:
        finals = list(islice((output.event for output in outputs if output.is_final), 100))
        time.sleep(0.2)
        # The last session to finish is still referenced, and so is the one in the exception's traceback.
        assert count_sessions() - initial_count <= 2 * (detector.backend.thread_count + 2) + 2
    assert [(final.source, final.sources_left) for final in finals] == [(str(i), 19_999 - i) for i in range(100)]


def test_blocked_file_does_not_delay_streams_or_heartbeats(detector):
    is_blocked, unblock_event = threading.Event(), threading.Event()

    def block():
        is_blocked.set()
        assert unblock_event.wait(30)

    def generate_stream():
        is_blocked.wait()
        yield from make_frames(3)

    photos = {str(index): FakeSource([Frame(0, MARKED, is_photo=True)]) for index in range(20)}
    sources, events = photos | {"a": FakeSource(generate_stream(), live=True)}, []
    for output in start_pipeline(sources, MarkedFrameDetector(detector, block)):
        events.append(output.event)
        if output.event.source == "0" and not output.durable and 2 in get_frame_indices(events):
            unblock_event.set()
    assert {status.state for status in get_final_statuses(events).values()} == {"ended"}


@pytest.mark.parametrize("report_unread_files", [False, True])
def test_stopping_ends_each_announced_file_once(detector, report_unread_files):
    stop_event, names = threading.Event(), [str(index) for index in range(30)]
    pipeline = Pipeline(detector, stop_event, report_unread_files=report_unread_files)
    pipeline.add_sources([SourceSpec(name, FakeSource(make_frames(20))) for name in names])
    statuses = []
    for output in pipeline.iter_outputs():
        if output.durable and output.event.type == "status" and output.event.state != "live":
            statuses.append(output.event)
        if (output.event.type, output.event.source) == ("frame", "1"):
            stop_event.set()
    expected_names = names if report_unread_files else names[:2]
    expected = [(name, state) for name in expected_names for state in ("connecting", "ended")]
    assert [(status.source, status.state) for status in statuses] == expected
    assert [status.reason for status in statuses[1::2]] == [None] + ["stopped"] * (len(expected_names) - 1)


def test_removed_files_end_or_leave_the_queue_and_their_names_can_be_reused(detector):
    pipeline = Pipeline(detector, threading.Event())
    pipeline.add_sources([SourceSpec(name, FakeSource(make_frames(30))) for name in "abc"])
    outputs = pipeline.iter_outputs()
    next(outputs)
    pipeline.remove_sources({"a", "c"})
    pipeline.add_sources([SourceSpec("a", FakeSource(make_frames(1), live=True))])
    finals = [output.event for output in outputs if output.is_final]
    assert (finals[0].source, finals[0].reason, finals[-1].sources_left) == ("a", "removed", 0)
    assert sorted((final.source, final.frames_analysed) for final in finals[1:]) == [("a", 1), ("b", 30)]


RECORDED_AT, LOCAL_TIME = datetime(2026, 6, 1, 5, tzinfo=UTC), datetime(2026, 6, 1, 12)
CONVERTED = datetime(2026, 6, 1, 10, tzinfo=UTC)


@pytest.mark.parametrize(
    ("utc_offset", "is_photo", "captured_at", "local_time", "expected"),
    [
        ("+02:00", True, None, LOCAL_TIME, CONVERTED),
        ("+02:00", True, RECORDED_AT, LOCAL_TIME, RECORDED_AT),
        ("+02:00", False, RECORDED_AT, LOCAL_TIME, CONVERTED),
        ("+02:00", False, RECORDED_AT, None, RECORDED_AT),
        ("+02:00", True, None, datetime.min, None),
        (None, True, None, LOCAL_TIME, None),
    ],
)
def test_utc_offset_converts_the_camera_clock(detector, utc_offset, is_photo, captured_at, local_time, expected):
    frame = Frame(0, BLANK, captured_at=captured_at, is_photo=is_photo, local_time=local_time)
    pipeline = Pipeline(detector, threading.Event())
    pipeline.add_sources([SourceSpec("a", FakeSource([frame]), SurveyConfig(utc_offset=utc_offset))])
    events = [output.event for output in pipeline.iter_outputs()]
    assert [event.captured_at for event in events if event.type == "frame"] == [expected]


def test_files_are_identified_when_opened_and_an_error_in_that_fails_only_its_file(detector):
    def identify(spec):
        if spec.name == "b":
            raise MemoryError
        return replace(spec, survey=SurveyConfig(mm_per_px=0.5))

    pipeline = Pipeline(detector, threading.Event())
    pipeline.previews.is_enabled = True
    pipeline.add_sources([SourceSpec(name, FakeSource(make_frames(1)), identify=identify) for name in "ba"])
    outputs = list(pipeline.iter_outputs())
    assert [output.event.state for output in outputs if output.is_final] == ["failed", "ended"]
    assert [output.provenance.survey.mm_per_px for output in outputs if output.provenance] == [None, 0.5]
    assert [output.event.mm_per_px for output in outputs if output.preview_jpeg] == [0.5]


@pytest.mark.parametrize("live", [False, True], ids=["file", "stream"])
def test_classifier_error_stops_the_reader_and_later_files_are_read(detector, flight, live):
    def generate_endless_frames():
        yield from (Frame(index, buffer, index / 30) for index in count())

    buffer = FrameBuffer(flight.render_frame(0))
    sources = {"b": FakeSource(generate_endless_frames(), live), "a": FakeSource(make_frames(20))}
    events = collect_events(sources, HookedDetector(detector, before_classify=make_raiser(ZeroDivisionError())))
    assert {name: status.state for name, status in get_final_statuses(events).items()} == {"b": "failed", "a": "ended"}
    assert get_frame_indices(events) == list(range(20))


def test_error_while_ending_a_removed_source_keeps_the_reason(detector, monkeypatch):
    monkeypatch.setattr(Inspector, "handle_end", make_raiser(ZeroDivisionError()))
    pipeline = Pipeline(detector, threading.Event())
    pipeline.add_sources([SourceSpec("a", FakeSource(make_frames(50)))])
    outputs = pipeline.iter_outputs()
    next(outputs)
    pipeline.remove_sources({"a"})
    assert [(output.event.state, output.event.reason) for output in outputs if output.is_final] == [
        ("ended", "removed")
    ]


def test_segmenter_error_fails_the_source_with_the_latest_state_of_its_cracks(detector):
    flight, hooked_detector = SyntheticFlight.generate((640, 360), 150, seed=3), HookedDetector(detector)
    verdicts = iter([True, True])
    hooked_detector.verify_crack = lambda *_, is_retry: next(verdicts, None) or make_raiser(BackendError("lost"))()
    frames = [Frame(index, FrameBuffer(flight.render_frame(index)), index / 30) for index in range(150)]
    events = collect_events({"a": FakeSource(frames)}, hooked_detector)
    last_indices = [event.last_frame_index for event in events if event.type == "crack" and event.state == "end"]
    assert (events[-1].state, events[-1].reason) == ("failed", "fake: lost")
    assert max(last_indices) >= events[-1].frames_analysed - 1
