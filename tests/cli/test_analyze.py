import os

import cv2
import numpy as np

from streamer.training.metrics import count_centreline_matches
from tests.support.commands import parse_events, run_command, start_command
from tests.support.images import generate_wall
from tests.support.input_files import read_cracks_csv


def test_directory_produces_events_and_mask_for_each_photo(tmp_path):
    image, expected_mask = generate_wall((400, 300), ((0, 40), (400, 260)))
    (tmp_path / "card/day 2").mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "card/a.jpg"), image)
    cv2.imwrite(str(tmp_path / "card/day 2/a.jpg"), generate_wall((200, 100))[0])
    (tmp_path / "card/broken.png").write_bytes(b"\x89PNG")
    (tmp_path / os.fsdecode(b"card/caf\xe9.jpg")).write_bytes((tmp_path / "card/a.jpg").read_bytes())

    result = run_command("analyze", tmp_path / "card", "--out", tmp_path / "out", "--jsonl", "--masks")

    assert result.returncode == 1
    assert "broken.png: not a photo" in result.stderr
    frames = {event["source"]: event for event in parse_events(result.stdout, "frame")}
    assert {name: len(frame["cracks"]) for name, frame in frames.items()} == {"a": 1, "caf": 1, "day-2-a": 0}
    mask = cv2.imread(str(tmp_path / "out/masks/a.jpg.png"), cv2.IMREAD_UNCHANGED)
    assert set(np.unique(mask)) == {0, 255}
    assert count_centreline_matches(mask, expected_mask).f1 > 0.95
    x, y, width, height = cv2.boundingRect(mask)
    assert frames["a"]["cracks"][0]["bbox_xyxy"] == [x, y, x + width, y + height]
    assert not cv2.imread(str(tmp_path / "out/masks/day 2/a.jpg.png")).any()
    assert (tmp_path / "out/events.jsonl").read_text() == result.stdout


def test_video_produces_mask_for_each_frame_with_crack(flight, flight_video, tmp_path):
    result = run_command("analyze", flight_video, "--out", tmp_path, "--masks")
    assert (result.returncode, result.stdout) == (0, "")
    frames = parse_events((tmp_path / "events.jsonl").read_text(), "frame")
    masks = sorted((tmp_path / "masks/flight.mp4").iterdir())
    assert len(frames) == 60
    assert [int(path.stem) for path in masks] == [frame["frame_index"] for frame in frames if frame["cracks"]]
    assert count_centreline_matches(cv2.imread(str(masks[0]), cv2.IMREAD_GRAYSCALE), flight.render_mask(0)).f1 > 0.85


def test_reused_frames_have_accurate_masks_and_every_frame_disables_reuse(flight, flight_video, tmp_path):
    def find_reused_frame_indices(*options):
        result = run_command("analyze", flight_video, "--out", tmp_path, "--masks", "--jsonl", *options)
        frames = parse_events(result.stdout, "frame")
        return [frame["frame_index"] for frame in frames if frame["reused_frame_index"] is not None and frame["cracks"]]

    indices = find_reused_frame_indices()
    assert len(indices) > 10
    masks = {index: cv2.imread(str(tmp_path / f"masks/flight.mp4/{index:06d}.png"), 0) for index in indices}
    f1_scores = [count_centreline_matches(mask, flight.render_mask(index)).f1 for index, mask in masks.items()]
    assert np.median(f1_scores) > 0.85
    assert find_reused_frame_indices("--every-frame") == []


def test_uncreatable_output_directory_gives_one_line_error(flight_video):
    result = run_command("analyze", flight_video, "--out", flight_video / "out")
    assert (result.returncode, result.stderr) == (2, f"error: cannot write to {flight_video}/out: Not a directory\n")


def test_later_run_may_repeat_photo_but_not_overwrite_mask_of_another(tmp_path):
    for seed, day in enumerate(("monday", "friday")):
        (tmp_path / day).mkdir()
        cv2.imwrite(str(tmp_path / day / "DJI_0001.png"), generate_wall((64, 64), seed=seed)[0])
    runs = [
        run_command("analyze", day, "--out", "o", "--masks", cwd=tmp_path) for day in ("monday", "monday", "friday")
    ]
    assert [run.returncode for run in runs] == [0, 0, 2]
    assert "monday/DJI_0001.png" in runs[-1].stderr


def test_closed_stdout_stops_run_cleanly(flight_video, tmp_path):
    with start_command("analyze", flight_video, "--out", tmp_path, "--jsonl") as process:
        process.stdout.close()
        assert process.wait(60) == 130
        assert "Error" not in process.stderr.read()
    assert parse_events((tmp_path / "events.jsonl").read_text())[-1]["state"] == "ended"


def test_wide_crack_in_real_video_is_listed_once(real_data, tmp_path):
    assert run_command("analyze", real_data / "video/wall_pan.mp4", "--out", tmp_path).returncode == 0
    (wide_crack,) = [row for row in read_cracks_csv(tmp_path) if row["crack_type"] == "vertical"]
    assert 25 < float(wide_crack["width_px"]) < 40
    # The others are the long crack under the coping, whole or in two parts. The ragged brick joint is 400 px long.
    lengths_px = [float(row["length_px"]) for row in read_cracks_csv(tmp_path)]
    assert len(lengths_px) <= 3
    assert min(lengths_px) > 600
