import os
import shutil
import threading
from pathlib import Path

import av
import pytest

from streamer.sources.telemetry.subtitles import MAX_SIDECAR_BYTES, find_sidecar
from streamer.sources.video import VideoFile
from tests.sources.samples import (
    capture_warnings,
    encode_test_video,
    format_srt,
    generate_frame_cues,
    get_latitude,
    read_frames,
)
from tests.support.commands import run_ffmpeg

EXPECTED_LATITUDES = pytest.approx([get_latitude(index) for index in range(90)], abs=1e-9)


@pytest.fixture(scope="module")
def base_video(tmp_path_factory):
    return encode_test_video(tmp_path_factory.mktemp("plain") / "plain.mp4", size="64x48")


@pytest.fixture
def video(base_video, tmp_path):
    return shutil.copy(base_video, tmp_path / "DJI_0001.MP4")


def read_latitudes(path):
    return [frame.telemetry and frame.telemetry.latitude_deg for frame in read_frames(path)]


@pytest.mark.parametrize(
    ("name", "write_options"),
    [
        ("DJI_0001.SRT", {}),
        ("DJI_0001.srt", {"encoding": "utf-8-sig", "newline": "\r\n"}),
        ("dji_0001.Srt", {"encoding": "utf-16", "newline": "\r\n"}),
        ("DJI_0001.SRT", {"newline": "\r"}),
    ],
)
def test_each_frame_is_matched_to_its_sidecar_cue(video, name, write_options):
    video.with_name(name).write_text(generate_frame_cues(90), **write_options)
    video.with_name("DJI_00011.SRT").write_text(format_srt([(0, 3, "GPS(1.5,2.5,9)")]))
    with capture_warnings() as warnings:
        assert read_latitudes(video) == EXPECTED_LATITUDES
    assert warnings == []


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", "-c:s mov_text"), ("a.mkv", "-c:s srt"), ("a.mkv", "-c:s srt -output_ts_offset 100")],
)
def test_embedded_track_with_telemetry_is_preferred_to_captions(base_video, tmp_path, name, options):
    (captions := tmp_path / "captions.srt").write_text(format_srt([(0, 3, "Pier 4, altitude 12")]))
    (cues := tmp_path / "cues.srt").write_text(generate_frame_cues(90))
    inputs = ["-i", base_video, "-i", captions, "-i", cues, "-map", 0, "-map", 1, "-map", 2]
    run_ffmpeg(*inputs, "-c:v", "copy", *options.split(), tmp_path / name)
    assert read_latitudes(tmp_path / name) == EXPECTED_LATITUDES


def test_sidecar_times_are_relative_to_first_frame(base_video, tmp_path):
    run_ffmpeg("-i", base_video, "-c", "copy", "-output_ts_offset", 500, tmp_path / "a.ts")
    (tmp_path / "a.srt").write_text(generate_frame_cues(90))
    assert read_latitudes(tmp_path / "a.ts") == EXPECTED_LATITUDES


def test_ass_sidecar_is_parsed(video):
    video.with_suffix(".ass").write_text(
        "[Script Info]\nScriptType: v4.00+\n\n[Events]\n"
        "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
        "Dialogue: 0,0:00:00.00,0:00:03.00,Default,,0,0,0,,HOME(W: 1.5, S: 2.5)\\NGPS(W: 8.5, S: 47.25, 12m)\n"
    )
    assert read_latitudes(video) == [-47.25] * 90


def test_cue_applies_only_within_its_interval_and_with_a_fix(video):
    cues = [(0.2, 0.4, "GPS(8.5,47.1,9)"), (1, 1.2, "GPS(8.5,47.2,9)"), (1.2, 1.3, "GPS(0.0,0.0,0)")]
    video.with_suffix(".SRT").write_text(format_srt(cues))
    with capture_warnings() as warnings:
        assert read_latitudes(video) == [None] * 6 + [47.1] * 14 + [None] * 10 + [47.2] * 6 + [None] * 54
    assert warnings == [f"{video}: telemetry: the subtitles end at 1.3 s, so later frames have no position"]


def test_subtitles_that_are_much_longer_than_the_video_log_a_warning(video):
    cues = [(second, second + 1, "[latitude: 47.5] [longitude: 8.5]") for second in range(30)]
    video.with_suffix(".SRT").write_text(format_srt(cues))
    with capture_warnings() as warnings:
        read_frames(video)
    assert ["is longer than the video" in warning for warning in warnings] == [True]


def test_blank_line_and_bare_number_do_not_end_cue(video):
    text = "[latitude: 47.5] [longitude: 8.5]\n\n0\n[focal_len: 48.00]"
    video.with_suffix(".SRT").write_text(format_srt([(0, 1, text), (1, 3, text)]))
    assert {frame.telemetry.focal_length_35mm_mm for frame in read_frames(video)} == {48}


@pytest.mark.parametrize(
    ("create_sidecar", "cause"),
    [
        (lambda path: path.touch(), "DJI_0001.SRT: the file is empty"),
        (lambda path: path.mkdir(), "a directory"),
        (os.mkfifo, "a pipe"),
        (lambda path: path.write_bytes(bytes(range(256)) * 40), "DJI_0001.SRT has no cue"),
        (lambda path: path.write_text("1\n[latitude: 1.5] [longitude: 2.5]\n"), "no cue with a timing line"),
        (lambda path: path.write_text(format_srt([(0, 3, "[iso : 100]")])), "no cue in DJI_0001.SRT has a position"),
        (lambda path: path.write_text(format_srt([(60, 63, "GPS(1.5,2.5,9)")])), "starts at 60.0 s, after the video"),
    ],
)
def test_unusable_sidecar_logs_one_warning_and_keeps_every_frame(video, create_sidecar, cause):
    create_sidecar(video.with_suffix(".SRT"))
    source = VideoFile(video)
    with capture_warnings() as warnings:
        for _ in range(2):
            assert [frame.telemetry for frame in source.read(threading.Event())] == [None] * 90
    assert len(warnings) == 1
    assert cause in warnings[0]


def test_display_rotation_adjusts_roll(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 30, width=64, height=48)
        stream.set_display_rotation(-90)
        container.mux([*stream.encode(av.VideoFrame(64, 48)), *stream.encode()])
    (tmp_path / "a.srt").write_text(format_srt([(0, 1, "GPS(1.5,2.5,9) [gb_yaw: 0.0 gb_pitch: 0.0 gb_roll: 90.0]")]))
    assert read_frames(tmp_path / "a.mp4")[0].telemetry.roll_deg == 0


@pytest.mark.parametrize("clock", ["2024-05-20 15:00:18,500,360", "2024.5.20 15:00:18.5", "2024-05-20 15:00:18.500"])
def test_local_time_follows_subtitle_clock(video, clock):
    video.with_suffix(".SRT").write_text(format_srt([(1, 2, f"{clock}\nGPS(1.5,2.5,9)")]))
    frames = read_frames(video)
    assert [frames[index].local_time.isoformat() for index in (15, 45)] == [
        "2024-05-20T15:00:18",
        "2024-05-20T15:00:19",
    ]
    assert frames[45].captured_at is None


def test_oversized_sidecar_is_refused(video):
    video.with_suffix(".SRT").write_text(generate_frame_cues(90))
    os.truncate(video.with_suffix(".SRT"), MAX_SIDECAR_BYTES + 1)
    with capture_warnings() as warnings:
        assert read_latitudes(video) == [None] * 90
    assert warnings == [f"{video}: telemetry: DJI_0001.SRT exceeds the limit of 100 MB, so it is not read"]


def test_sidecar_search_lists_directory_once_until_it_changes(tmp_path, monkeypatch):
    listed_directories, iterdir = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed_directories.append(path) or iterdir(path))
    assert [find_sidecar(tmp_path / f"clip{index}.mp4") for index in range(20)] == [None] * 20
    assert listed_directories == [tmp_path]
    (tmp_path / "CLIP1.Srt").touch()
    os.utime(tmp_path, (1, 1))
    assert find_sidecar(tmp_path / "clip1.mp4") == tmp_path / "CLIP1.Srt"


def test_sidecar_of_video_without_timestamps_logs_cause(base_video, tmp_path):
    run_ffmpeg("-i", base_video, "-c", "copy", tmp_path / "a.h264")
    (tmp_path / "a.srt").write_text(generate_frame_cues(90))
    with capture_warnings() as warnings:
        assert read_latitudes(tmp_path / "a.h264") == [None] * 90
    assert "no timestamps" in warnings[0]
