import logging
import pickle
import threading
import time
from contextlib import closing
from dataclasses import replace
from itertools import count

import cv2
import msgspec
import numpy as np
import pytest

from streamer.errors import BackendError, InputError
from streamer.events import FrameEvent
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.pipeline import Pipeline
from streamer.pipeline.session import SourceSpec
from streamer.sources.source import DecodeFailure, Frame, FrameBuffer, StreamStall
from streamer.sources.video import VideoFile
from tests.support.released import RELEASE_DIRECTORY

BLANK = FrameBuffer(np.full((40, 40), 128, np.uint8))


class FakeSource:
    """Yields `items`, and raises those that are exceptions."""

    location = "fake"

    def __init__(self, items, live=False):
        self.items, self.live, self.read_count = items, live, 0

    def read(self, stop_event):
        for item in self.items:
            if isinstance(item, Exception):
                raise item.with_traceback(None)
            self.read_count += 1
            yield item


class HookedDetector:
    """The real detector, with hooks that run before each call."""

    def __init__(self, detector, before_detect=lambda: None, before_classify=lambda: None):
        self.backend, self.models, self.verify_crack = detector.backend, detector.models, detector.verify_crack
        self.build_detections = detector.build_detections
        self._detector, self._before_detect, self._before_classify = detector, before_detect, before_classify

    def detect(self, image, **options):
        self._before_detect()
        return self._detector.detect(image, **options)

    def classify_cracks(self, *arguments):
        self._before_classify()
        return self._detector.classify_cracks(*arguments)


def raise_backend_error():
    raise BackendError("out of memory")


def make_frames(frame_count):
    """The frames are one second apart, so each needs detection."""
    return [Frame(index, BLANK, pts_s=index) for index in range(frame_count)]


def start_pipeline(sources, detector, stop_event=None, sequential=False):
    pipeline = Pipeline(detector, stop_event or threading.Event())
    add_sources = pipeline.add_sequential_sources if sequential else pipeline.add_sources
    add_sources([SourceSpec(name, source) for name, source in sources.items()])
    return pipeline.iter_outputs()


def collect_events(sources, detector, **options):
    return [output.event for output in start_pipeline(sources, detector, **options)]


def get_frame_indices(events, source="a"):
    return [event.frame_index for event in events if isinstance(event, FrameEvent) and event.source == source]


def test_files_keep_every_frame_in_order_when_detection_time_varies(detector):
    rng = np.random.default_rng(0)
    jittery_detector = HookedDetector(detector, lambda: time.sleep(rng.uniform(0, 0.01)))
    events = collect_events({"a": FakeSource(make_frames(50)), "b": FakeSource(make_frames(30))}, jittery_detector)
    assert (get_frame_indices(events, "a"), get_frame_indices(events, "b")) == (list(range(50)), list(range(30)))
    last = {event.source: event for event in events}
    assert [(last[name].state, last[name].frames_analysed, last[name].frames_dropped) for name in "ab"] == [
        ("ended", 50, 0),
        ("ended", 30, 0),
    ]


def test_live_source_keeps_its_newest_frame_and_counts_the_dropped_ones(detector):
    all_sent = threading.Event()

    def generate_burst():
        yield from make_frames(100)
        all_sent.set()

    events = collect_events({"a": FakeSource(generate_burst(), live=True)}, HookedDetector(detector, all_sent.wait))
    indices = get_frame_indices(events)
    assert indices[-1] == 99
    assert indices == sorted(indices)
    assert events[-1].frames_analysed == len(indices) <= detector.backend.thread_count + 1
    assert events[-1].frames_analysed + events[-1].frames_dropped == 100


@pytest.mark.parametrize(("source_count", "limit_factor"), [(1, 4), (200, 1)], ids=["video", "photos"])
def test_blocked_consumer_applies_backpressure_to_readers(detector, source_count, limit_factor):
    frames = [replace(frame, is_photo=source_count > 1) for frame in make_frames(200 // source_count)]
    sources = {str(index): FakeSource(frames) for index in range(source_count)}
    with closing(start_pipeline(sources, detector, sequential=True)) as outputs:
        next(outputs)
        time.sleep(0.3)
        read_count = sum(source.read_count for source in sources.values())
        assert read_count <= limit_factor * (detector.backend.thread_count + 2) + 1


def test_each_state_change_gives_one_durable_status(detector):
    items = [StreamStall("refused"), StreamStall("refused"), *make_frames(1), DecodeFailure(), StreamStall("gone")]
    outputs = start_pipeline({"a": FakeSource([*items, InputError("broken")], live=True)}, detector)
    statuses = [output.event for output in outputs if output.durable and output.event.type == "status"]
    assert [(status.state, status.reason) for status in statuses] == [
        ("connecting", None),
        ("stalled", "refused"),
        ("live", None),
        ("stalled", "gone"),
        ("failed", "broken"),
    ]
    assert statuses[-1].frames_damaged == 1


def test_reader_exception_fails_only_its_source_and_logs_the_stack_without_the_message(detector, caplog):
    caplog.set_level(logging.DEBUG, "streamer")
    sources = {"b": FakeSource([KeyError("secret")]), "a": FakeSource(make_frames(3))}
    events = collect_events(sources, detector, sequential=True)
    assert get_frame_indices(events) == [0, 1, 2]
    (failure,) = [event for event in events if getattr(event, "state", None) == "failed"]
    assert failure.source == "b"
    assert failure.reason.startswith("fake: reading failed with KeyError at test_pipeline.py:")
    assert "raise item" in caplog.text
    assert "secret" not in caplog.text


def test_source_without_frames_has_heartbeats_and_ends_when_stopped(detector):
    stop_event = threading.Event()

    def generate_after_stop():
        stop_event.wait()
        yield from (Frame(index, BLANK) for index in count())

    states = []
    for output in start_pipeline({"a": FakeSource(generate_after_stop(), live=True)}, detector, stop_event):
        states.append((output.event.state, output.durable))
        if not output.durable:
            stop_event.set()
    assert states == [("connecting", True), ("connecting", False), ("ended", True)]


def test_live_source_resumes_with_its_newest_frame_after_the_consumer_blocks(detector):
    all_sent, stop_event = threading.Event(), threading.Event()

    def generate_paced_frames():
        for frame in make_frames(40):
            yield frame
            time.sleep(0.01)
        all_sent.set()
        stop_event.wait(5)

    events = []
    for output in start_pipeline({"a": FakeSource(generate_paced_frames(), live=True)}, detector, stop_event):
        all_sent.wait()
        events.append(output.event)
        if 39 in get_frame_indices(events):
            stop_event.set()
    assert get_frame_indices(events)[-1] == 39
    assert events[-1].frames_analysed + events[-1].frames_dropped == 40


def test_backend_error_in_detection_fails_every_source(detector):
    sources = {"a": FakeSource(make_frames(9)), "b": FakeSource(make_frames(9))}
    events = collect_events(sources, HookedDetector(detector, raise_backend_error))
    assert [(event.source, event.state, event.reason) for event in events if event.state != "connecting"] == [
        ("a", "failed", "fake: out of memory"),
        ("b", "failed", "fake: out of memory"),
    ]


def test_backend_error_in_classification_ends_the_cracks_without_a_type_and_fails_the_source(detector, flight_video):
    events = collect_events(
        {"a": VideoFile(flight_video)}, HookedDetector(detector, before_classify=raise_backend_error)
    )
    cracks = [event for event in events if event.type == "crack"]
    assert {crack.id for crack in cracks} == {crack.id for crack in cracks if crack.end_reason == "failed"} != set()
    assert {crack.crack_type for crack in cracks} == {None}
    assert (events[-1].state, events[-1].reason) == ("failed", f"{flight_video}: out of memory")


def test_each_best_view_is_classified_once(detector):
    calls = []
    counting_detector = HookedDetector(detector, before_classify=lambda: calls.append(1))
    events = collect_events({"a": VideoFile(RELEASE_DIRECTORY / "flight.mp4")}, counting_detector)
    cracks = [event for event in events if event.type == "crack"]
    assert len(calls) == len({crack.evidence_id for crack in cracks}) < len(cracks)
    assert all(crack.crack_type for crack in cracks)


def test_every_output_can_be_sent_to_another_process(detector, flight_video):
    pipeline = Pipeline(detector, threading.Event())
    pipeline.previews.is_enabled = True
    pipeline.add_sources([SourceSpec("a", VideoFile(flight_video), include_outlines=True)])
    outputs = list(pipeline.iter_outputs())
    for field in ("evidence", "provenance", "preview_jpeg", "stage_durations_s"):
        assert any(getattr(output, field) for output in outputs)
    assert pickle.loads(pickle.dumps(outputs)) == outputs
    assert msgspec.json.decode(msgspec.json.encode(outputs), type=list[PipelineOutput]) == outputs


def test_burst_of_live_frames_is_not_dropped_while_detection_keeps_up(detector, monkeypatch):
    monkeypatch.setattr("streamer.pipeline.latest_frame._MAX_BURST_WAIT_S", 30)  # Makes the machine's load irrelevant.
    slow_detector = HookedDetector(detector, lambda: time.sleep(0.005))
    events = collect_events({"a": FakeSource(make_frames(12), live=True)}, slow_detector)
    assert get_frame_indices(events)[:11] == list(range(11))


def test_results_do_not_depend_on_thread_timing_or_speculative_detection(detector, flight_video, monkeypatch):
    def collect_frame_results(detector):
        events = collect_events({"a": VideoFile(flight_video)}, detector)
        return [
            (event.reused_frame_index, event.windows, [crack.centreline for crack in event.cracks])
            for event in events
            if isinstance(event, FrameEvent)
        ]

    rng = np.random.default_rng(0)
    expected = collect_frame_results(detector)
    assert any(reused_index is not None and centrelines for reused_index, _, centrelines in expected)
    assert collect_frame_results(HookedDetector(detector, lambda: time.sleep(rng.uniform(0, 0.02)))) == expected
    monkeypatch.setattr("streamer.pipeline.processor._SPECULATION_THRESHOLD", 0)
    assert collect_frame_results(detector) == expected


def test_live_source_with_propagation_accounts_for_every_frame(detector, flight):
    def generate_paced_frames():
        for index in range(60):
            yield Frame(index, FrameBuffer(flight.render_frame(index)), index / 30)
            time.sleep(0.002)

    sources = {"a": FakeSource(generate_paced_frames(), live=True)}
    events = collect_events(sources, HookedDetector(detector, lambda: time.sleep(0.01)))
    indices = get_frame_indices(events)
    assert indices == sorted(set(indices))
    assert (events[-1].frames_analysed, events[-1].frames_dropped) == (len(indices), 60 - len(indices))


def test_final_status_counts_a_crack_that_was_seen_too_briefly_to_confirm(detector, flight):
    cracked = flight.render_frame(0)
    intact = cv2.inpaint(cracked, cv2.dilate(flight.render_mask(0), np.ones((11, 11), np.uint8)), 3, cv2.INPAINT_TELEA)
    frames = [Frame(index, FrameBuffer(intact if index else cracked), index / 30) for index in range(20)]
    events = collect_events({"a": FakeSource(frames)}, detector)
    assert not [event for event in events if event.type == "crack"]
    assert events[-1].unconfirmed_tracks == len(next(event for event in events if event.type == "frame").cracks) > 0


def test_frame_outputs_carry_the_open_gap_until_its_event(detector):
    frames = [Frame(index, FrameBuffer(np.full((240, 320), 128, np.uint8)), index / 30) for index in range(9)]
    outputs = list(start_pipeline({"a": FakeSource(frames)}, detector))
    (gap,) = (output.event for output in outputs if output.event.type == "coverage")
    (open_gap,) = [output for output in outputs if output.event.type == "frame"][-1].open_gaps
    assert (open_gap.reason, open_gap.frames) == (gap.reason, gap.frames) == ("blur", 9)
