"""Renamed, edited, truncated and replaced input files, and the settings that stay with a file."""

import json
import os
import re
import shutil
from contextlib import closing

import av
import pytest
from PIL import ExifTags, Image

from streamer.batch import runner
from streamer.cli.remove import remove_from_results
from streamer.detection.models import DEFAULT_MODEL_DIRECTORY
from streamer.errors import ConfigError
from streamer.pipeline.session import SourceSpec
from streamer.pipeline.writer import EventWriter
from streamer.sources.photo import PhotoFile
from streamer.store.cleanup import remove_temporary_files
from streamer.store.reader import StoreReader
from streamer.store.store import Store
from tests.support.input_files import read_cracks_csv, store_review, write_photo
from tests.support.recordings import Recording, set_comment
from tests.support.released import RELEASE_DIRECTORY, copy_released_store, query_store
from tests.support.reports import read_html_text

MATROSKA_CLUSTER_ID = b"\x1f\x43\xb6\x75"
PHOTO, VIDEO, OTHER_VIDEO = Recording(128, ".jpg"), Recording(140, ".mp4"), Recording(144, ".mp4")


@pytest.fixture
def card(tmp_path):
    (tmp_path / "card").mkdir()
    return tmp_path / "card"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def read_snapshot(directory):
    with closing(StoreReader(directory)) as reader:
        return reader.read_snapshot()


def write_matroska(path, recording, *, is_truncated=False):
    """Unlike an MP4 with its index at the end, a truncated Matroska file gives its first frames."""
    path.with_suffix(".tmp").write_bytes(recording.content)
    options = {"fflags": "bitexact", "cluster_size_limit": "1"}
    with av.open(path.with_suffix(".tmp")) as original, av.open(path, "w", options=options) as container:
        stream = container.add_stream_from_template(original.streams.video[0])
        for packet in original.demux():
            if packet.size:
                packet.stream, packet.pts, packet.dts = stream, packet.pts * 10, packet.dts * 10
                container.mux(packet)
    path.with_suffix(".tmp").unlink()
    if is_truncated:
        content = path.read_bytes()
        path.write_bytes(content.rsplit(MATROSKA_CLUSTER_ID, 4)[0])


def test_another_flight_at_the_path_of_a_failed_file_is_added(analyse_in_process, card, out):
    write_matroska(card / "DJI_0001.mkv", VIDEO, is_truncated=True)
    assert analyse_in_process(card) == 1
    first_ids = {row["id"] for row in read_cracks_csv(out)}
    write_matroska(card / "DJI_0001.mkv", OTHER_VIDEO)
    assert analyse_in_process(card) == 0
    assert (len(first_ids), len(first_ids | {row["id"] for row in read_cracks_csv(out)})) == (
        2,
        len(read_cracks_csv(out)),
    )
    assert len(read_cracks_csv(out)) == 4


@pytest.mark.parametrize("names", [("part", "whole"), ("whole", "part")], ids="-".join)
def test_truncated_copy_under_another_name_is_the_same_input(analyse_in_process, card, out, names):
    for name in names:
        write_matroska(card / f"{name}.mkv", VIDEO, is_truncated=name == "part")
        analyse_in_process(card / f"{name}.mkv")
    assert [row["file"] for row in read_cracks_csv(out)] == ["whole.mkv"] * 2


def test_repeated_failure_does_not_rewrite_the_events(analyse_in_process, card, out):
    write_matroska(card / "a.mkv", VIDEO, is_truncated=True)
    analyse_in_process(card)
    events = (out / "events.jsonl").read_bytes()
    write_photo(card / "b.jpg")
    assert analyse_in_process(card) == 1
    assert (out / "events.jsonl").read_bytes().startswith(events)
    assert (out / "events.jsonl").read_bytes().count(b'"state":"failed"') == 1


def test_renamed_file_is_not_read_again_and_is_found_at_its_new_path(analyse_in_process, card, out, caplog):
    (card / "a.mp4").write_bytes(VIDEO.content)
    analyse_in_process(card)
    new_path = (card / "a.mp4").rename(card / os.fsdecode(b"caf\xe9 100%.mp4"))
    analyse_in_process(card)
    assert "1 file (1 already analysed), 0 frames" in caplog.text
    assert [source_pass.local_path for source_pass in read_snapshot(out).current_passes] == [new_path]
    assert [row["file"] for row in read_cracks_csv(out)] == ["caf\ufffd 100%.mp4"] * 2


def test_copy_is_counted_once_and_listed(analyse_in_process, card, out, caplog):
    for name in ("a.jpg", "b.jpg"):
        (card / name).write_bytes(PHOTO.content)
    set_comment(card / "b.jpg", "edited")
    for _ in range(2):
        analyse_in_process(card)
        assert len(read_cracks_csv(out)) == 2
        assert [(file.path, file.state) for file in read_snapshot(out).unanalysed_files] == [("a.jpg", "duplicate")]
    assert "2 files (2 already analysed)" in caplog.text
    assert str(card) not in read_html_text(out / "report.html")
    analyse_in_process(card.rename(card.with_name("moved")))
    assert "2 files (2 already analysed)" in caplog.text


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_review_follows_a_crack_when_the_orientation_tag_is_edited(analyse_in_process, card, out, suffix):
    def save_photo(orientation):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        pixels.save(card / f"a{suffix}", exif=exif)
        analyse_in_process(card)

    (card.parent / "original.jpg").write_bytes(PHOTO.content)
    pixels = Image.open(card.parent / "original.jpg").convert("L")
    save_photo(1)
    upper_row = min(read_cracks_csv(out), key=lambda row: int(row["top_px"]))
    store_review(out, upper_row, decision="rejected")
    save_photo(6)  # The top edge becomes the right edge.
    rows = sorted(read_cracks_csv(out), key=lambda row: int(row["left_px"]))
    assert [(row["crack_type"], row["decision"] == "rejected") for row in rows] == [
        ("vertical", False),
        ("vertical", True),
    ]


def test_result_stays_if_its_file_is_deleted_during_a_later_run(analyse_in_process, card, out, monkeypatch):
    def delete_and_analyse(tasks, *arguments):
        tasks[0].path.unlink()
        return analyse_files(tasks, *arguments)

    (card / "a.mp4").write_bytes(VIDEO.content)
    analyse_in_process(card, write_masks=True)
    rows, events, masks = read_cracks_csv(out), (out / "events.jsonl").read_bytes(), sorted(out.glob("masks/*/*"))
    analyse_files = runner.analyse_files
    monkeypatch.setattr(runner, "analyse_files", delete_and_analyse)
    assert analyse_in_process(card, mm_per_px=0.5) == 1
    assert (read_cracks_csv(out), (out / "events.jsonl").read_bytes()) == (rows, events)
    assert sorted(out.glob("masks/*/*")) == masks != []


def test_scale_models_and_sidecar_stay_with_a_file(analyse_in_process, card, out, caplog):
    models = shutil.copytree(
        DEFAULT_MODEL_DIRECTORY, card.parent / "models", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (models / "cpd.json").write_text(
        (models / "cpd.json").read_text().replace('"min_extent_px": 32', '"min_extent_px": 33')
    )
    (card / "a.mp4").write_bytes(VIDEO.content)
    shutil.copy(RELEASE_DIRECTORY / "flight.srt", card / "a.srt")
    analyse_in_process(card, mm_per_px=0.5, model_directory=models)
    (card / "a.srt").unlink()
    write_photo(card / "b.jpg")
    analyse_in_process(card)
    assert "2 files (1 already analysed), 1 frame " in caplog.text
    analyse_in_process(card, every_frame=True)
    provenances = [source_pass.provenance for source_pass in read_snapshot(out).current_passes]
    assert [(item.survey.mm_per_px, item.thresholds.min_extent_px) for item in provenances] == [(0.5, 33), (None, 32)]


def test_configured_source_has_its_own_survey(analyse_in_process, card, out):
    write_photo(card / "a.jpg")
    write_photo(card / "b.jpg", 1)
    config_path = card.parent / "site.toml"
    config_path.write_text(
        'survey.mm_per_px = 0.1\n[[sources]]\nname = "pier"\nurl = "card/a.jpg"\nsurvey.mm_per_px = 2'
    )
    analyse_in_process(card, config_path=config_path)
    assert {row["file"]: float(row["mm_per_px"]) for row in read_cracks_csv(out)} == {"a.jpg": 2, "b.jpg": 0.1}


def test_released_store_recognises_its_file_and_keeps_its_reviews(analyse_in_process, card, out):
    out.mkdir()
    copy_released_store(out)
    shutil.copy(RELEASE_DIRECTORY / "flight.mp4", card / "renamed.mp4")
    shutil.copy(RELEASE_DIRECTORY / "flight.srt", card / "renamed.srt")
    analyse_in_process(card, every_frame=True)
    snapshot = read_snapshot(out)
    assert [source_pass.name for source_pass in snapshot.current_passes] == ["photo.jpg", "renamed.mp4"]
    findings = [item for item in snapshot.findings if item.crack.source == "flight"]
    assert sorted(item.decision for item in findings) == ["accepted", "rejected", "unreviewed"]
    assert {(item.pass_id, item.crack.scale_source) for item in findings} == {(max(snapshot.passes), "mm_per_px")}


def copy_released_flight(directory, suffixes=(".mp4", ".srt")):
    directory.mkdir(exist_ok=True)
    for suffix in suffixes:
        shutil.copy(RELEASE_DIRECTORY / f"flight{suffix}", directory)


def get_flight_decisions(directory):
    return sorted(row["decision"] for row in read_cracks_csv(directory) if row["source"].startswith("flight"))


def test_unhashed_passes_of_a_released_run_are_replaced_and_keep_their_reviews(analyse_in_process, card, out):
    out.mkdir()
    copy_released_store(out)
    query_store(out, "UPDATE passes SET is_superseded = 0, provenance = json_set(provenance, '$.file', NULL)")
    query_store(out, f"UPDATE events SET json = replace(json, '/media/card', '{card}')")
    (card / "flight.mp4").write_bytes(VIDEO.content)
    analyse_in_process(card)
    assert len(get_flight_decisions(out)) == 2 * 3 + 2, "another video at that path must replace nothing"
    copy_released_flight(card)
    analyse_in_process(card)
    assert get_flight_decisions(out) == ["accepted", "rejected", *["unreviewed"] * (1 + 2)]


@pytest.mark.parametrize("transform", ["mirrored", "stretched"])
def test_review_from_a_released_store_follows_corrected_video_geometry(analyse_in_process, card, out, transform):
    out.mkdir()
    copy_released_store(out)
    for seq, text in query_store(out, "SELECT seq, json FROM events WHERE type = 'crack' AND source = 'flight'"):
        crack = json.loads(text)
        width, height = crack["size_wh"]
        scale_x, offset_x = (-1, width - 1) if transform == "mirrored" else (0.75, 0)
        crack["centreline"] = [[(scale_x * x + offset_x, y) for x, y in branch] for branch in crack["centreline"]]
        crack["size_wh"] = round(abs(scale_x) * width), height
        query_store(out, f"UPDATE events SET json = '{json.dumps(crack)}' WHERE seq = {seq}")
    copy_released_flight(card)
    analyse_in_process(card, every_frame=True)
    assert get_flight_decisions(out) == ["accepted", "rejected", "unreviewed"]


def test_copies_without_telemetry_do_not_replace_the_originals(analyse_in_process, card, out):
    copy_released_flight(card / "a")
    copy_released_flight(card / "b", [".mp4"])
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (45.0, 0.0, 0.0), 3: "E", 4: (7.0, 0.0, 0.0)})
    image = Image.open(write_photo(card.parent / "wall.png"))
    image.save(card / "a/photo.jpg", exif=exif)
    image.save(card / "b/photo.jpg")
    for _ in range(2):
        analyse_in_process(card)
        rows = read_cracks_csv(out)
        assert {row["file"] for row in rows} == {"a/flight.mp4", "a/photo.jpg"}
        assert all(row["latitude_deg"] for row in rows)


def test_new_settings_do_not_erase_positions_while_the_sidecar_is_missing(analyse_in_process, card, out, caplog):
    copy_released_flight(card)
    analyse_in_process(card)
    rows = read_cracks_csv(out)
    (card / "flight.srt").unlink()
    analyse_in_process(card, mm_per_px=0.5)
    assert read_cracks_csv(out) == rows
    assert "subtitles with its positions are missing" in caplog.text


def test_video_that_was_skipped_for_its_name_is_analysed_after_a_rename(analyse_in_process, card, out):
    (card / "IRX_0001.MP4").write_bytes(VIDEO.content)
    analyse_in_process(card)
    assert read_cracks_csv(out) == []
    (card / "IRX_0001.MP4").rename(card / "wall.mp4")
    analyse_in_process(card)
    assert (len(read_cracks_csv(out)), read_snapshot(out).unanalysed_files) == (2, [])


def test_coco_does_not_annotate_a_path_that_now_holds_another_photo(analyse_in_process, card, out):
    for seed in range(2):
        write_photo(card / "DJI_0001.jpg", seed)
        analyse_in_process(card, include_coco=True)
    dataset = json.loads((out / "coco/annotations/instances_default.json").read_text())
    assert len({annotation["image_id"] for annotation in dataset["annotations"]}) == len(dataset["annotations"]) == 2
    # Only the photo that is still at the path is copied whole. The replaced one is exported as its stored crop.
    contents = [(out / "coco/images/default" / image["file_name"]).read_bytes() for image in dataset["images"]]
    assert sorted(content == (card / "DJI_0001.jpg").read_bytes() for content in contents) == [False, True]


def test_mask_that_cannot_be_written_fails_only_its_file(analyse_in_process, card, out, caplog):
    write_photo(card / f"{'a' * 251}.jpg")
    write_photo(card / "b.jpg", 1)
    assert analyse_in_process(card, write_masks=True) == 1
    assert "File name too long" in caplog.text
    assert [source_pass.status.state for source_pass in read_snapshot(out).current_passes] == ["failed", "ended"]
    assert [path.name for path in (out / "masks").iterdir()] == ["b.jpg.png"]


def test_each_page_has_a_mask_and_its_own_findings(analyse_in_process, card, out):
    pages = [Image.open(write_photo(card.parent / f"{seed}.png", seed)).convert("L") for seed in range(2)]
    pages[0].save(card / "a.tif", save_all=True, append_images=pages[1:])
    analyse_in_process(card, write_masks=True)
    assert sorted(path.name for path in (out / "masks").iterdir()) == ["a.tif.page-2.png", "a.tif.png"]
    assert sorted(row["best_frame_index"] for row in read_cracks_csv(out)) == ["0", "1"]


def test_skipped_files_are_logged_and_listed_once(analyse_in_process, card, out, caplog):
    write_photo(card / "a.jpg")
    (card / "raw").mkdir()
    (card / "raw/a.dng").write_bytes(b"raw")
    for _ in range(2):
        assert analyse_in_process(card) == 0
        assert f"{card}/raw/a.dng: skipped: a raw photo" in caplog.text
        assert [(file.path, file.state) for file in read_snapshot(out).unanalysed_files] == [("raw/a.dng", "skipped")]
    remove_from_results(out, ["raw/a.dng"])
    assert read_snapshot(out).unanalysed_files == []


def test_remove_deletes_one_input_and_rejects_an_ambiguous_name(analyse_in_process, card, out):
    for seed in range(2):
        analyse_in_process(write_photo(card / "DJI_0001.JPG", seed))
    analyse_in_process(write_photo(card / "b.jpg", 2), write_masks=True)
    with pytest.raises(ConfigError, match=r"matches 2 inputs.*dji_0001 .*dji_0001-2 "):
        remove_from_results(out, ["b", "DJI_0001.JPG"])
    with pytest.raises(ConfigError, match=r"has no input c\.jpg"):
        remove_from_results(out, ["c.jpg"])
    remove_from_results(out, ["b", str(card / "DJI_0001.JPG")])
    assert [row["source"] for row in read_cracks_csv(out)] == ["dji_0001"]
    assert (out / "events.jsonl").read_text().count('"type":"frame"') == 1
    assert list((out / "masks").iterdir()) == []


def test_temporary_files_of_a_killed_command_are_deleted(analyse_in_process, card, out):
    analyse_in_process(write_photo(card / "a.jpg"))
    (out / ".spool").mkdir()
    stale_path, live_path = out / ".999999999-report.html", out / f".{os.getppid()}-report.html"
    for path in (stale_path, live_path, out / ".spool/outputs"):
        path.touch()
    remove_temporary_files(out)
    assert (stale_path.exists(), (out / ".spool").exists(), live_path.exists()) == (False, False, True)


def test_file_that_run_left_pending_is_not_listed_once_it_is_recognised(analyse_in_process, card, out):
    analyse_in_process(write_photo(card / "a.jpg"))
    path = (card / "a.jpg").rename(card / "b.jpg")
    with closing(Store(out)) as store, closing(EventWriter(store, retry_failed_commits=True)) as writer:
        writer.register_files([SourceSpec("b", PhotoFile(path))])
    assert [file.path for file in read_snapshot(out).unanalysed_files] == ["b.jpg"]
    analyse_in_process(card)
    assert read_snapshot(out).unanalysed_files == []


def test_skipped_and_empty_files_are_listed_once_after_their_directory_has_moved(analyse_in_process, tmp_path, out):
    for seed, name in enumerate(("card", "other")):
        write_photo(tmp_path / name / "photos/a.jpg", seed)
        (tmp_path / name / "b.dng").write_bytes(b"raw")
        (tmp_path / name / "c.mp4").touch()
        analyse_in_process(tmp_path / name)
    shutil.rmtree(tmp_path / "other")
    analyse_in_process((tmp_path / "card").rename(tmp_path / "copy"))
    snapshot = read_snapshot(out)
    failed_locations = [item.status.location for item in snapshot.current_passes if item.status.state == "failed"]
    assert sorted([file.location for file in snapshot.unanalysed_files] + failed_locations) == [
        str(tmp_path / name) for name in ("copy/b.dng", "copy/c.mp4", "other/b.dng", "other/c.mp4")
    ]


def test_report_gives_no_exact_share_for_a_truncated_video(analyse_in_process, card, out):
    write_matroska(card / "a.mkv", VIDEO, is_truncated=True)
    analyse_in_process(card)
    text = read_html_text(out / "report.html")
    assert re.search(r"(part|over \d+%) of the video could not be inspected", text)
    assert "of video that could be read" in text
