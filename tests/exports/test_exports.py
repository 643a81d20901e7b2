import json
import os
import shutil
from hashlib import sha256
from pathlib import Path

import av
import cv2
import numpy as np
import pyogrio.raw
import pytest
from pycocotools.coco import COCO

from streamer.exports import formatting
from streamer.training.datasets import find_examples
from tests.support.coco import decode_polygons
from tests.support.commands import run_command, run_ffmpeg
from tests.support.daemon_process import start_daemon
from tests.support.input_files import read_cracks_csv, store_review, write_photo

UNSAFE_FILE_NAME = "=SUM(A1);@b <img src=x> é.jpg"
NOTE_WITH_SCRIPT = "<script>document.title = 'run'</script>"


@pytest.fixture(scope="module")
def output_directory(flight, flight_video, tmp_path_factory):
    """The exports of a video and two photos. One photo's finding is accepted, and the other's is rejected."""
    input_directory, output_directory = tmp_path_factory.mktemp("input"), tmp_path_factory.mktemp("output")
    shutil.copy(flight_video, input_directory)
    (input_directory / "flight.SRT").write_text(flight.render_subtitles(50))
    write_photo(input_directory / UNSAFE_FILE_NAME, width_px=20)
    write_photo(input_directory / "joint.png", 1)
    result = run_command("analyze", input_directory, "--out", output_directory, "--mm-per-px", 0.2, "--masks")
    assert result.returncode == 0
    rows = read_cracks_csv(output_directory)
    rows_by_file = {row["file"]: row for row in rows}
    store_review(
        output_directory, rows[0], decision="accepted", crack_type="mesh", note=NOTE_WITH_SCRIPT, reviewer="-2+3"
    )
    store_review(output_directory, rows_by_file["joint.png"], decision="rejected")
    assert run_command("export", output_directory, "--coco").returncode == 0
    return output_directory


def decode_video(path):
    with av.open(path) as container:
        return [(frame.time, frame.to_ndarray(format="bgr24")) for frame in container.decode(video=0)]


def test_csv_is_sorted_by_severity_and_escapes_formulas(output_directory):
    first, *others, last = read_cracks_csv(output_directory)
    assert (output_directory / "cracks.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert (first["file"], first["reviewer"]) == ("'=SUM(A1);'@b <img src=x> é.jpg", "'-2+3")
    assert (first["number"], first["crack_type"], first["grade"], first["decision"]) == ("1", "mesh", "CS3", "accepted")
    assert float(first["width_mm"]) == pytest.approx(4, rel=0.25)
    widths = [
        float(row["graded_width_mm"]) / (2 if row["graded_width_is_upper_bound"] == "True" else 1)
        for row in (first, *others)
    ]
    assert widths == sorted(widths, reverse=True)
    assert (last["number"], last["decision"]) == ("", "rejected")


def test_gdal_reads_geojson_with_longitude_first(output_directory):
    layer = pyogrio.read_info(output_directory / "cracks.geojson", force_total_bounds=True)
    row_count = len(read_cracks_csv(output_directory))
    assert (layer["crs"], layer["geometry_type"], layer["features"]) == ("EPSG:4326", "Point", row_count)
    assert layer["total_bounds"] == pytest.approx((7, 45, 7, 45), abs=0.001)
    first_feature = json.loads((output_directory / "cracks.geojson").read_text())["features"][0]
    assert (first_feature["geometry"], first_feature["properties"]["file"]) == (None, UNSAFE_FILE_NAME)


def test_pycocotools_decodes_the_exported_masks(output_directory):
    coco = COCO(output_directory / "coco/annotations/instances_default.json")
    *unrejected_rows, _ = read_cracks_csv(output_directory)
    assert {annotation["crack_id"] for annotation in coco.anns.values()} == {row["id"] for row in unrejected_rows}
    masks = {}
    for annotation in coco.anns.values():
        image = cv2.imread(
            str(output_directory / "coco/images/default" / coco.imgs[annotation["image_id"]]["file_name"])
        )
        masks[annotation["id"]] = mask = decode_polygons(annotation["segmentation"], image.shape[1::-1])
        assert list(cv2.boundingRect(np.ascontiguousarray(mask, np.uint8))) == annotation["bbox"]
        assert mask.sum() == annotation["area"]
    assert coco.cats[coco.anns[1]["category_id"]]["name"] == "mesh"
    expected_mask = cv2.imread(str(output_directory / f"masks/{UNSAFE_FILE_NAME}.png"), cv2.IMREAD_GRAYSCALE)
    assert (255 * masks[1] == expected_mask).all()


def test_reviewed_findings_form_a_training_dataset(output_directory, tmp_path):
    examples = find_examples(output_directory / "reviewed", ("train",))
    assert sorted(bool(example.read()[1].any()) for example in examples) == [False, True]
    result = run_command("train", output_directory / "reviewed", "--out", tmp_path, "--fine-tune", "--steps", 1)
    assert result.returncode == 0, result.stderr


def test_report_is_self_contained_and_escapes_html(output_directory, flight_video, browser, tmp_path):
    browser.get(Path(shutil.copy(output_directory / "report.html", tmp_path)).as_uri())
    articles, rows = browser.select_all("article"), read_cracks_csv(output_directory)
    assert [article.get_attribute("id") for article in articles] == [f"crack-{row['id']}" for row in rows[:-1]]
    for expected_text in (UNSAFE_FILE_NAME, NOTE_WITH_SCRIPT, "Mesh crack", "CS3"):
        assert expected_text in articles[0].get_attribute("textContent")
    assert len(browser.select_all(".plot circle")) == len(browser.select_all(".timeline circle")) == len(rows) - 2
    assert (browser.select_all("script, img"), browser.read_console_errors()) == ([], [])
    assert sha256(flight_video.read_bytes()).hexdigest() in browser.page_source


def test_export_works_while_daemon_runs(rtsp_server, flight_video, tmp_path):
    rtsp_server.publish_video(flight_video)
    with start_daemon(tmp_path, rtsp_server.url) as daemon:
        crack = daemon.wait_for_event("crack", state="new")
        rtsp_server.stop()
        daemon.wait_for_event("status", state="stalled")
        rtsp_server.publish_video(flight_video)
        daemon.wait_for_event("coverage", reason="stalled")
        assert run_command("export", tmp_path).returncode == 0
    assert crack.id in [row["id"] for row in read_cracks_csv(tmp_path)]
    assert "Link lost" in (tmp_path / "report.html").read_text()


def test_annotated_video_preserves_variable_frame_rate_and_odd_size(flight_video, tmp_path):
    source_path = tmp_path / "variable.mkv"
    filter_graph = "format=yuv444p,crop=639:359,select='lt(n,20)+not(mod(n,3))'"
    run_ffmpeg("-i", flight_video, "-vf", filter_graph, "-vsync", "vfr", source_path)
    assert run_command("analyze", source_path, "--out", tmp_path / "output", "--video").returncode == 0
    original, annotated = decode_video(source_path), decode_video(tmp_path / "output/annotated/variable.mp4")
    assert [time_s for time_s, _ in annotated] == pytest.approx([time_s for time_s, _ in original], abs=1e-4)
    original_image, annotated_image = original[15][1].astype(int), annotated[15][1][:359, :639].astype(int)
    assert np.median(np.abs(annotated_image - original_image)) <= 3
    assert np.count_nonzero(annotated_image[..., 2] - annotated_image[..., 0] > 60) > 300
    shutil.copy(flight_video, source_path)
    result = run_command("export", tmp_path / "output", "--video")
    assert result.returncode == 1
    assert "has changed since it was analysed" in result.stderr


def test_annotated_video_follows_a_moved_file_whose_name_is_not_utf8(flight_video, tmp_path):
    original_path, moved_path = tmp_path / "flight.mp4", tmp_path / os.fsdecode(b"fl\xfcg.mp4")
    shutil.copy(flight_video, original_path)
    assert run_command("analyze", original_path, "--out", tmp_path / "output").returncode == 0
    original_path.rename(moved_path)
    assert run_command("analyze", moved_path, "--out", tmp_path / "output", "--video").returncode == 0
    assert len(decode_video(tmp_path / "output/annotated/flight.mp4")) == 60


@pytest.mark.parametrize("frame_index", [0, 20, 59], ids=["first", "middle", "last"])
def test_annotated_video_fails_if_a_frame_event_is_missing(output_directory, tmp_path, frame_index):
    copied_directory = shutil.copytree(output_directory, tmp_path / "output")
    events_path = copied_directory / "events.jsonl"
    lines = events_path.read_bytes().splitlines(keepends=True)
    keys = [(event["type"], event["source"], event.get("frame_index")) for event in map(json.loads, lines)]
    del lines[keys.index(("frame", "flight", frame_index))]
    events_path.write_bytes(b"".join(lines))
    result = run_command("export", copied_directory, "--video")
    assert result.returncode == 1
    assert f"events.jsonl has no frame event with frame_index={frame_index}." in result.stderr
    assert not (copied_directory / "annotated/flight.mp4").exists()


@pytest.mark.parametrize(("seconds", "expected"), [(0, "0:00.0"), (59.96, "1:00.0"), (3725.04, "1:02:05.0")])
def test_duration_is_formatted_as_hours_minutes_and_seconds(seconds, expected):
    assert formatting.format_duration(seconds) == expected


def test_export_without_a_store_prints_one_error_line(tmp_path):
    result = run_command("export", tmp_path)
    assert (result.returncode, len(result.stderr.splitlines()), list(tmp_path.iterdir())) == (2, 1, [])
