import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest

import streamer
from tests.support.commands import find_free_port


def test_crack_events_have_sizes_and_images_although_the_camera_reuses_its_buffer(frames):
    def capture_frames():
        buffer = np.empty((*frames[0].shape, 3), np.uint8)
        for frame in frames:
            buffer[:] = frame[..., None]
            yield buffer
        buffer[:] = 0

    events = list(streamer.iter_events(capture_frames(), fps=30, mm_per_px=0.2))
    assert [event.frame_index for event in events if event.type == "frame"] == list(range(len(frames)))
    assert events[-1].state == "ended"
    cracks = [event for event in events if event.type == "crack" and not event.merged_into]
    assert {"new", "end"} <= {crack.state for crack in cracks}
    for crack in cracks:
        left, top, right, bottom = crack.image_bbox_xyxy
        expected_crop = frames[crack.best_frame_index][top:bottom, left:right]
        assert np.abs(crack.read_image()[..., 0].astype(int) - expected_crop).mean() < 3
        assert crack.length_mm == pytest.approx(0.2 * crack.length_px, rel=0.1)


def test_stop_ends_the_open_cracks(frames):
    events, states = streamer.iter_events(itertools.repeat(frames[0], 300), fps=30), {}
    for event in events:
        if event.type == "crack":
            states[event.id] = event.state
            events.stop()
    assert (set(states.values()), event.reason) == ({"end"}, "stopped")


def test_close_stops_the_threads(flight_video):
    threads_before = set(threading.enumerate())
    with streamer.iter_events(flight_video, types="frame") as events:
        assert next(events).source == "flight"
        threads = set(threading.enumerate()) - threads_before
    assert threads
    for thread in threads:
        thread.join(30)
    assert not any(thread.is_alive() for thread in threads)


def test_script_that_abandons_the_iterator_exits_silently(flight_video):
    script = "import sys, streamer; events = streamer.iter_events(sys.argv[1], types='frame'); next(events)"
    result = subprocess.run([sys.executable, "-c", script, flight_video], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


def test_stream_without_frames_times_out_and_hides_its_password():
    url = f"rtsp://user:secret@127.0.0.1:{find_free_port()}/live"
    with pytest.raises(TimeoutError, match=r"no frame within 0\.1 s") as error:
        list(streamer.iter_events(url, types="crack", timeout_s=0.1))
    assert "secret" not in str(error.value)


def test_failure_is_raised_after_the_earlier_events(frames):
    events = streamer.iter_events([frames[0], frames[1][1:]], fps=30, types="frame")
    assert next(events).frame_index == 0
    with pytest.raises(streamer.InputError, match="frame 1 has height and width"):
        next(events)


@pytest.mark.parametrize(
    ("source", "options", "expected_message"),
    [
        ("absent.mp4", {}, "No such file"),
        ([], {}, "requires fps"),
        ("a.mp4", {"types": "cracks"}, "unknown event type"),
    ],
)
def test_invalid_argument_is_raised_before_iteration(source, options, expected_message):
    with pytest.raises(streamer.StreamerError, match=expected_message):
        streamer.iter_events(source, **options)
