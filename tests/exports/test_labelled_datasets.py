"""The COCO, YOLO and reviewed data sets, and the minimum sizes."""

import json
import sqlite3
from contextlib import closing

import cv2
import numpy as np
import pytest
import typer
import yaml
from PIL import Image

from streamer.cli.export import export_results
from streamer.cli.remove import remove_from_results
from streamer.errors import ConfigError
from streamer.inspection.evidence import rasterise_outline
from streamer.sources.photo import read_photo_bgr
from streamer.training.datasets import find_examples
from tests.inspection.inspector_harness import InspectorHarness, generate_crack, generate_flight, render_frames
from tests.support.coco import decode_polygons
from tests.support.input_files import read_cracks_csv, store_review
from tests.support.stored_findings import SIZE_WH, draw_line_mask, store_photo, write_noise_photo

DIAGONAL_MASK, SHORT_MASK = draw_line_mask((40, 40), (200, 200)), draw_line_mask((180, 60), (300, 60))
RING_MASK = cv2.circle(np.zeros(SIZE_WH[::-1], np.uint8), (60, 170), 18, 255, 3)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def cracks(tmp_path, output_directory):
    """Three cracks in wall.jpg. The diagonal one's crop contains the ring, and a part of the short one."""
    return store_photo(
        output_directory,
        write_noise_photo(tmp_path / "wall.jpg"),
        [DIAGONAL_MASK, SHORT_MASK, RING_MASK],
        {"length_px": 226.0, "crack_type": "left_oblique"},
        {"length_px": 120.0, "crack_type": "transverse"},
        {"length_px": 113.0, "crack_type": None, "score": 0.6},
    )


def read_coco_masks(output_directory):
    """Return {file name: {crack id: mask}}."""
    document = json.loads((output_directory / "coco/annotations/instances_default.json").read_text())
    masks = {}
    for image in document["images"]:
        size_wh = image["width"], image["height"]
        with Image.open(output_directory / "coco/images/default" / image["file_name"]) as file:
            assert file.size == size_wh
        masks[image["file_name"]] = {
            annotation["crack_id"]: decode_polygons(annotation["segmentation"], size_wh)
            for annotation in document["annotations"]
            if annotation["image_id"] == image["id"]
        }
    return masks


def review_crack(output_directory, crack, **fields):
    store_review(output_directory, {"id": crack.id, "source": crack.source}, **fields)


def test_coco_and_yolo_exports_read_back_as_the_same_masks(cracks, tmp_path, output_directory):
    store_photo(output_directory, write_noise_photo(tmp_path / "day 2/WALL.png", seed=1), [])
    export_results(output_directory, include_coco=True, include_yolo=True)
    masks = read_coco_masks(output_directory)
    assert (list(masks), masks["WALL-2.png"]) == (["wall.jpg", "WALL-2.png"], {})
    for crack, mask in zip(cracks, (DIAGONAL_MASK, SHORT_MASK, RING_MASK), strict=True):
        assert (masks["wall.jpg"][crack.id] == (mask > 0)).all()
    assert (output_directory / "coco/images/default/wall.jpg").read_bytes() == (tmp_path / "wall.jpg").read_bytes()
    names = yaml.safe_load((output_directory / "yolo/data.yaml").read_text())["names"]
    lines = (output_directory / "yolo/labels/train/wall.txt").read_text().splitlines()
    assert [names[int(line.split()[0])] for line in lines] == ["left_oblique", "transverse", "untyped"]
    for name in ("coco", "yolo"):
        read_masks = {
            example.path.stem: example.read()[1] for example in find_examples(output_directory / name, ("test",))
        }
        assert (read_masks["wall"] == DIAGONAL_MASK | SHORT_MASK | RING_MASK).all()
        assert not read_masks["WALL-2"].any()


def test_photo_with_exif_orientation_is_exported_upright(tmp_path, output_directory):
    upright, exif = Image.open(write_noise_photo(tmp_path / "upright.png")), Image.Exif()
    exif[274] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif)
    store_photo(output_directory, tmp_path / "rotated.jpg", [DIAGONAL_MASK])
    export_results(output_directory, include_coco=True)
    with Image.open(output_directory / "coco/images/default/rotated.jpg") as exported:
        assert not exported.getexif()
        assert np.abs(np.asarray(exported.convert("L"), int) - np.asarray(upright)).mean() < 2


def test_georeferenced_photo_is_read_as_stored_despite_its_exif_orientation(tmp_path):
    stored, exif = Image.open(write_noise_photo(tmp_path / "stored.png")), Image.Exif()
    exif[274] = 6
    stored.save(tmp_path / "ortho.jpg", exif=exif)
    (tmp_path / "ortho.jgw").write_text("0.001\n0\n0\n-0.001\n500000\n5200000\n")
    assert read_photo_bgr(tmp_path / "ortho.jpg").shape[1::-1] == stored.size != stored.size[::-1]


def test_16_bit_png_is_exported_with_8_bits(tmp_path, output_directory):
    pixels = cv2.imread(str(write_noise_photo(tmp_path / "wall.png")))
    cv2.imwrite(str(tmp_path / "wall.png"), pixels.astype(np.uint16) * 257)
    store_photo(output_directory, tmp_path / "wall.png", [DIAGONAL_MASK])
    export_results(output_directory, include_coco=True)
    (path,) = (output_directory / "coco/images/default").iterdir()
    assert cv2.imread(str(path), cv2.IMREAD_UNCHANGED).dtype == np.uint8


def test_changed_photo_is_exported_as_crops_that_label_every_crack(cracks, tmp_path, output_directory, caplog):
    write_noise_photo(tmp_path / "wall.jpg", seed=2)
    export_results(output_directory, include_coco=True)
    diagonal, short, ring = cracks
    masks = read_coco_masks(output_directory)
    assert list(masks) == [f"wall-000000-{crack.id[:8]}.jpg" for crack in (diagonal, short)]
    labels = masks[f"wall-000000-{diagonal.id[:8]}.jpg"]
    for crack, mask in ((diagonal, DIAGONAL_MASK), (short, SHORT_MASK), (ring, RING_MASK)):
        assert (labels[crack.id] == (mask[18:223, 18:223] > 0)).all()
    assert "1 photo changed or missing" in caplog.text


def test_photo_with_a_pruned_outline_is_not_exported_whole(cracks, output_directory, caplog):
    with closing(sqlite3.connect(output_directory / "store.sqlite3")) as database, database:
        database.execute("DELETE FROM evidence WHERE id = ?", (cracks[0].evidence_id,))
    export_results(output_directory, include_coco=True)
    assert [list(labels) for labels in read_coco_masks(output_directory).values()] == [[cracks[1].id], [cracks[2].id]]
    assert "omits 1 finding" in caplog.text


def test_video_evidence_outlines_the_other_tracks_in_its_crop():
    cracks = [generate_crack(100 + 40j, 400 + 320j), generate_crack(330 + 60j, 600 + 310j, seed=1)]
    harness = InspectorHarness(render_frames(generate_flight(cracks, (0, 320 + 180j), (0.3, 330 + 180j)))).end_source()
    evidence_by_id = {event.id: evidence for event, evidence in harness.outputs if evidence}
    assert len(evidence_by_id) == 2
    for crack_id, evidence in evidence_by_id.items():
        ((neighbour_id, outline),) = evidence.neighbours.items()
        assert {crack_id, neighbour_id} == set(evidence_by_id)
        crop = cv2.imdecode(np.frombuffer(evidence.jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
        mask = rasterise_outline(outline, evidence.bbox_xyxy) > 0
        assert mask.sum() > 100
        assert crop[mask].mean() < 105


def test_reviewed_mask_has_omitted_cracks_but_not_rejected_ones(cracks, output_directory):
    diagonal, short, _ = cracks
    review_crack(output_directory, diagonal, decision="accepted")
    review_crack(output_directory, short, decision="rejected")
    export_results(output_directory, min_score=0.9)
    mask = cv2.imread(str(output_directory / f"reviewed/masks/{diagonal.id}.png"), cv2.IMREAD_GRAYSCALE)
    assert (mask == (DIAGONAL_MASK | RING_MASK)[18:223, 18:223]).all()


def test_removing_an_input_deletes_its_exported_files_only(cracks, tmp_path, output_directory):
    export_results(output_directory, include_coco=True, include_yolo=True)
    (output_directory / "coco/images/default/own.jpg").write_bytes(b"the user's file")
    remove_from_results(output_directory, [str(tmp_path / "wall.jpg")])
    assert [path.name for path in output_directory.glob("*/*/*/*")] == ["own.jpg"]


@pytest.mark.parametrize("label_file", ["coco/annotations/instances_default.json", "yolo/labels/train/wall.txt"])
def test_export_does_not_overwrite_corrected_labels(cracks, output_directory, label_file, caplog):
    export_results(output_directory, include_coco=True, include_yolo=True)
    (output_directory / label_file).write_text("corrected")
    with pytest.raises(typer.Exit):
        export_results(output_directory, include_coco=True, include_yolo=True)
    assert (output_directory / label_file).read_text() == "corrected"
    assert f"{label_file} was changed after it was exported" in caplog.text


def test_export_replaces_the_coco_layout_of_version_0_1(cracks, output_directory):
    old_paths = [
        output_directory / "coco/annotations.json",
        write_noise_photo(output_directory / f"coco/images/{cracks[0].id}.jpg"),
    ]
    old_paths[0].write_text("{}")
    export_results(output_directory, include_coco=True)
    assert not any(path.exists() for path in old_paths)


def test_minimums_apply_to_the_exports_and_are_counted_in_the_report(cracks, output_directory):
    export_results(output_directory, include_coco=True, min_length_px=120, min_score=0.5)
    expected_ids = [crack.id for crack in cracks[:2]]
    assert [row["id"] for row in read_cracks_csv(output_directory)] == expected_ids
    assert list(read_coco_masks(output_directory)["wall.jpg"]) == expected_ids
    report = (output_directory / "report.html").read_text()
    assert "1 finding left out" in report
    assert "length 120 px, score 0.5." in report
    export_results(output_directory, include_coco=True, min_length_px=1000)
    assert read_coco_masks(output_directory) == {}
    assert "No crack was found" not in (output_directory / "report.html").read_text()
    export_results(output_directory)
    assert len(read_cracks_csv(output_directory)) == 3
    assert "left out" not in (output_directory / "report.html").read_text()


def test_minimums_keep_accepted_and_unscaled_findings(cracks, output_directory, caplog):
    review_crack(output_directory, cracks[2], decision="accepted")
    export_results(output_directory, min_score=0.9, min_width_mm=5)
    assert len(read_cracks_csv(output_directory)) == 3
    assert "does not apply to 3 cracks without a scale" in caplog.text


def test_invalid_minimum_names_its_option(output_directory):
    with pytest.raises(ConfigError, match=r"--min-score must be from 0 to 1, not 80"):
        export_results(output_directory, min_score=80)


def test_exported_photo_is_kept_when_another_card_replaces_its_original(cracks, tmp_path, output_directory, caplog):
    export_results(output_directory, include_coco=True, include_yolo=True)
    first_photo = (tmp_path / "wall.jpg").read_bytes()
    second_path = write_noise_photo(tmp_path / "wall.jpg", seed=2)
    (longest_crack,) = store_photo(output_directory, second_path, [SHORT_MASK], {"length_px": 999.0})
    for _ in range(2):
        export_results(output_directory, include_coco=True, include_yolo=True)
        assert {name: list(labels) for name, labels in read_coco_masks(output_directory).items()} == {
            "wall.jpg": [crack.id for crack in cracks],
            "wall-2.jpg": [longest_crack.id],
        }
        for directory in ("coco/images/default", "yolo/images/train"):
            assert (output_directory / directory / "wall.jpg").read_bytes() == first_photo
    assert "changed or missing" not in caplog.text
