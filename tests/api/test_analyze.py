import copy
import json
import logging
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import cv2
import msgspec
import numpy as np
import pytest

import streamer
from streamer.cli.analyze import analyse_paths
from streamer.synthetic.ground_truth import draw_cracks
from tests.inspection.inspector_harness import generate_crack, generate_surface
from tests.support.images import generate_wall
from tests.support.input_files import read_cracks_csv, store_review, strip_ids, write_photo

UNGUARDED_SCRIPT = """
import gc, logging, signal, sys, threading
import cv2, streamer

def read_settings():
    loggers = [logging.getLogger(name) for name in ("", "streamer", "tifffile")]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    log_settings = [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers]
    return log_settings, handlers, cv2.getNumThreads(), gc.get_freeze_count(), sys.stderr

print("started")
cv2.setNumThreads(3)
settings = read_settings()
from streamer.batch import runner
runner.choose_process_count = lambda tasks: 2
results = streamer.analyze(sys.argv[1], out=sys.argv[2])
assert read_settings() == settings
print(sorted({finding.path.name for finding in results.findings}))
"""


@pytest.fixture(scope="module")
def wall():
    return generate_wall((320, 240), ((160, 0), (160, 240)))[0]


def test_function_and_command_write_the_same_results(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *arguments: None)  # The handlers belong to pytest.
    write_photo(tmp_path / "card/a.jpg", width_px=8)
    analyse_paths([tmp_path / "card"], tmp_path / "command", mm_per_px=0.2)
    results = streamer.analyze(str(tmp_path / "card"), out=tmp_path / "function", mm_per_px=np.float64(0.2))
    rows = read_cracks_csv(tmp_path / "function")
    assert strip_ids(rows) == strip_ids(read_cracks_csv(tmp_path / "command"))
    assert [
        (str(finding.number), finding.id, str(finding.length_mm), finding.grade) for finding in results.findings
    ] == [(row["number"], row["id"], row["length_mm"], row["grade"]) for row in rows]
    assert results.findings[0].path == tmp_path / "card/a.jpg"
    events = []
    repeated = streamer.analyze(tmp_path / "card", out=tmp_path / "function", on_event=events.append)
    assert (repeated.findings, events) == (results.findings, [])


def test_arrays_on_another_thread_leave_no_files_and_keep_their_images(wall, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    arrays = (image for image in (np.full_like(wall, 150), np.dstack([wall] * 3)[:, ::-1]))
    with ThreadPoolExecutor(1) as executor:
        results = pickle.loads(pickle.dumps(executor.submit(streamer.analyze, arrays).result()))
    finding = copy.copy(results.findings[0])
    assert (list(tmp_path.iterdir()), results.directory, finding.path, finding.array_index) == ([], None, None, 1)
    assert isinstance(finding, streamer.CrackEvent)
    assert (finding.grade, finding.length_mm, len(finding.views)) == (None, None, 1)
    left, top, right, bottom = finding.image_bbox_xyxy
    image, mask = finding.read_image(), finding.read_mask() > 0
    assert np.abs(image[..., 0].astype(int) - wall[:, ::-1][top:bottom, left:right]).mean() < 3
    assert image[mask].mean() < image[~mask].mean() - 10
    assert (finding.plot() == (40, 40, 255)).all(axis=2).sum() > 200
    assert json.loads(msgspec.json.encode(finding))["id"] == finding.id
    with pytest.raises(streamer.ConfigError, match="pass `out`"):
        results.export()


def test_arrays_with_fps_are_tracked_like_the_iterator_tracks_them(frames):
    results = streamer.analyze(np.stack(frames), fps=30)
    events = streamer.iter_events(frames, fps=30, types="crack")
    expected_boxes = [event.bbox_xyxy for event in events if event.state == "end" and not event.merged_into]
    assert sorted(view.bbox_xyxy for finding in results.findings for view in finding.views) == sorted(expected_boxes)
    assert results.statuses[0].frames_analysed == len(frames)
    assert max(finding.frames_seen for finding in results.findings) > len(frames) / 2


def test_opened_results_include_reviews_and_apply_minimums(wall, tmp_path):
    other_wall = cv2.imread(str(write_photo(tmp_path / "other.png", seed=1)))
    results = streamer.analyze([wall, other_wall], out=tmp_path / "out")
    rejected, corrected = ({"id": finding.id, "source": finding.source} for finding in results.findings[:2])
    store_review(tmp_path / "out", rejected, decision="rejected")
    store_review(tmp_path / "out", corrected, crack_type="mesh")
    opened = streamer.open_results(shutil.move(tmp_path / "out", tmp_path / "moved"), min_length_px=10_000)
    assert (opened.findings, [finding.id for finding in opened.rejected_findings]) == ([], [rejected["id"]])
    finding = opened.omitted_findings[0]
    assert (finding.crack_type, finding.detected_type) == ("mesh", results.findings[1].crack_type)
    assert finding.read_image().ndim == 3
    opened.export()
    assert [row["id"] for row in read_cracks_csv(tmp_path / "moved")] == [row["id"] for row in opened.build_rows()]


def test_failed_input_is_listed_unless_no_input_succeeds(wall, tmp_path):
    truncated_path = write_photo(tmp_path / "truncated.jpg")
    truncated_path.write_bytes(truncated_path.read_bytes()[:2000])
    results = streamer.analyze([wall, truncated_path])
    assert results.findings
    assert [(file.location, file.state) for file in results.incomplete_inputs] == [(str(truncated_path), "failed")]
    with pytest.raises(streamer.InputError, match=r"truncated\.jpg"):
        streamer.analyze(truncated_path)


@pytest.mark.parametrize(
    ("inputs", "options", "expected_message"),
    [
        ([], {}, "no inputs"),
        ("", {}, "empty path"),
        ("absent.mp4", {}, "No such file"),
        (None, {}, "not NoneType"),
        ([np.zeros((9, 9))], {}, "input 0: image must be uint8 or uint16"),
        ("rtsp://user:secret@127.0.0.1/live", {}, "use iter_events"),
        ("a.jpg", {"mm_per_px": -1}, "`mm_per_px` must be a number from"),
        ("a.jpg", {"range_m": "2"}, "range_m must be a number, not '2'"),
        ("a.jpg", {"utc_offset": 2}, "utc_offset must be a string"),
        ("a.jpg", {"min_score": 80}, "min_score must be from 0 to 1"),
        ("a.jpg", {"coco": True}, "`coco` requires `out`"),
        ("a.mp4", {"fps": 30}, "fps applies only to arrays"),
        ([np.zeros((8, 8), np.uint8), np.zeros((8, 9), np.uint8)], {"fps": 30}, "frame 1 has height and width"),
    ],
)
def test_invalid_argument_raises_an_error_that_names_it(inputs, options, expected_message):
    with pytest.raises(streamer.StreamerError, match=expected_message) as error:
        streamer.analyze(inputs, **options)
    assert "secret" not in str(error.value)


def test_keyboard_interrupt_ends_the_pass_and_the_next_call_resumes(flight_video, tmp_path, request):
    # A shell starts a background job with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))

    def interrupt_once(event):
        if isinstance(event, streamer.FrameEvent) and event.frame_index == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        streamer.analyze(flight_video, out=tmp_path, on_event=interrupt_once)
    interrupted = streamer.open_results(tmp_path)
    assert (interrupted.statuses[0].reason, interrupted.incomplete_inputs[0].state) == ("stopped", "pending")
    assert streamer.analyze(flight_video, out=tmp_path).statuses[0].frames_analysed == 60


def test_script_without_main_guard_uses_workers_and_keeps_its_settings(tmp_path):
    for seed, name in enumerate(("a.jpg", "b.tif")):
        write_photo(tmp_path / "card" / name, seed)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    result = subprocess.run([sys.executable, "script.py", "card", "out"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("started\n['a.jpg', 'b.tif']\n", "")


def test_failure_of_every_input_raises_although_out_has_earlier_results(tmp_path):
    photo = write_photo(tmp_path / "a.png", 1, 6)
    streamer.analyze(photo, out=tmp_path / "out")
    (tmp_path / "truncated.png").write_bytes(photo.read_bytes()[:3000])
    with pytest.raises(streamer.InputError, match=r"no input could be analysed; .*truncated.png"):
        streamer.analyze(tmp_path / "truncated.png", out=tmp_path / "out")
    assert streamer.analyze(photo, out=tmp_path / "out").findings


def test_kept_settings_and_outdated_changes_are_logged(tmp_path, caplog):
    photo = write_photo(tmp_path / "a.png", 1, 6)
    streamer.analyze(photo, out=tmp_path / "before")
    with caplog.at_level(logging.INFO):
        streamer.analyze(photo, out=tmp_path / "after", mm_per_px=0.1, compare_with=tmp_path / "before")
        assert "earlier survey" not in caplog.text
        assert "earlier export" not in caplog.text
        streamer.analyze(photo, out=tmp_path / "after")
    assert "keep their earlier survey.mm_per_px;" in caplog.text
    assert "changes.html and its tables are from an earlier export" in caplog.text


def test_array_index_refers_to_the_inputs_of_the_call_that_returned_it(tmp_path):
    first, second = (
        draw_cracks(generate_surface((640, 480), seed), [generate_crack(60 + 100j, end, 6, seed)])
        for seed, end in enumerate([580 + 150j, 200 + 440j])
    )

    def analyse_arrays(*arrays):
        findings = streamer.analyze(arrays, out=tmp_path).findings
        return [finding.array_index for finding in sorted(findings, key=lambda finding: finding.number)]

    assert analyse_arrays(first) == [0]
    assert analyse_arrays(second) == [None, 0]
    assert analyse_arrays(second, first) == [1, 0]
