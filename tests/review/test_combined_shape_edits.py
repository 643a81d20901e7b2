"""Merges, splits and drawings that are applied to each other's results."""

import struct

import cv2
import pytest
from PIL import Image

import streamer
from streamer.cli.remove import remove_from_results
from streamer.errors import InputError
from tests.support.input_files import write_photo as write_unrelated_photo
from tests.support.reviewing import CRACKS, analyse_inputs, generate_wall_image, open_review_client, read_snapshot

TOP_CUT = [(420, 0), (420, 130)]


def analyse_unrelated_photos(directory):
    write_unrelated_photo(directory / "card/a.png", 1, 6)
    write_unrelated_photo(directory / "card/b.png", 22, 6)
    return streamer.analyze(directory / "card", out=directory / "out", mm_per_px=0.1).directory


@pytest.mark.parametrize(("name", "x", "part_name"), [("left", 220, "left:0"), ("right", 500, "right:1")])
def test_split_stays_on_its_crack_when_the_earlier_merge_is_undone(client, name, x, part_name):
    client.merge("left", "right")
    part = client.split("left+right", [(x, 100), (x, 300)], reviewer="Bob").findings[0]
    client.edit(part_name, reviewer="Bob", gauge_mm=2)
    client.send("undo")
    findings = client.read_findings()
    assert findings.keys() == {"top", f"{name}:0", f"{name}:1", *{"left", "right"} - {name}}
    assert [(key, item.number) for key, item in findings.items() if item.gauge_mm] == [(part_name, part.number)]


@pytest.mark.parametrize("split_index", [0, 1])
@pytest.mark.parametrize("is_part_removed", [False, True])
def test_split_of_a_merge_across_photos_is_removed_only_with_its_own_photo(tmp_path, split_index, is_part_removed):
    output_directory = analyse_unrelated_photos(tmp_path)
    snapshot = read_snapshot(output_directory)
    keyframes = [surface.keyframes[0] for surface in snapshot.surfaces]
    with open_review_client(output_directory) as client:
        merged_id = client.send("merge", finding_ids=[item.crack.id for item in snapshot.findings]).findings[0].crack.id
        points = [(220, 0), (220, 240)]
        part = client.send("split", finding_id=merged_id, keyframe_id=keyframes[split_index].id, points=points)
        client.send("edit", finding_ids=[part.findings[0].crack.id], gauge_mm=2)
    removed_keyframe = keyframes[split_index if is_part_removed else 1 - split_index]
    remove_from_results(output_directory, [snapshot.passes[removed_keyframe.pass_id].name])
    gauges_mm = [finding.gauge_mm for finding in read_snapshot(output_directory).findings]
    assert gauges_mm == ([None] if is_part_removed else [2, None])


@pytest.mark.parametrize("is_rejected", [False, True])
def test_drawing_over_a_split_part_leaves_the_remainder_unchanged(client, is_rejected):
    part, remainder = client.split("top", TOP_CUT).findings
    client.edit("top:1", decision="rejected" if is_rejected else None)
    drawn = client.draw([(425, 60), (570, 60)]).findings[0]
    assert (drawn.number == part.number) is not is_rejected
    findings = read_snapshot(client.directory).findings
    assert remainder in findings
    assert len(findings) == 4 + is_rejected


def test_crack_that_two_reviewers_draw_counts_once(client):
    (first,) = client.draw(CRACKS["missed"]).findings
    (second,) = client.draw(CRACKS["missed"], reviewer="Bob").findings
    assert (second.number, second.crack.length_mm) == (first.number, pytest.approx(first.crack.length_mm, 0.02))
    assert len(read_snapshot(client.directory).findings) == 4


def test_drawing_over_a_finding_keeps_its_entered_values_and_is_not_counted_as_missed(client):
    client.edit("top", gauge_mm=0.2, crack_type="mesh")
    (finding,) = client.draw(CRACKS["top"]).findings
    assert (finding.gauge_mm, finding.severity.state, finding.crack_type) == (0.2, "CS1", "mesh")
    streamer.open_results(client.directory).export()
    assert "that the software missed" not in (client.directory / "report.html").read_text()


def test_duplicate_keeps_the_gauge_reading_but_not_the_rejection_of_one_part(tmp_path):
    output_directory = analyse_unrelated_photos(tmp_path)
    ids = [finding.crack.id for finding in read_snapshot(output_directory).findings]
    with open_review_client(output_directory) as client:
        client.send("edit", finding_ids=ids[:1], gauge_mm=0.2, decision="rejected")
        (finding,) = client.send("merge", finding_ids=ids, is_duplicate=True).findings
    assert (finding.gauge_mm, finding.decision) == (0.2, "unreviewed")


@pytest.mark.parametrize(
    ("mm_per_px", "fields", "expected_state"),
    [
        (0.21, {"gauge_mm": 1.25}, "undetermined"),
        (0.21, {"grade": "CS2"}, "undetermined"),
        (0.21, {"gauge_mm": 1.3}, "CS3"),
        (None, {"gauge_mm": 0.1}, None),
        (None, {"grade": "CS1"}, None),
        (None, {"gauge_mm": 1.3}, "CS3"),
    ],
)
def test_value_for_one_part_does_not_rule_out_a_worse_grade(analysed_wall, tmp_path, mm_per_px, fields, expected_state):
    analyse_inputs(analysed_wall / "photos/a.png", tmp_path / "out", mm_per_px)
    with open_review_client(tmp_path / "out") as client:
        client.edit("left", **fields)
        (finding,) = client.merge("top", "left").findings
    assert (finding.severity and finding.severity.state) == expected_state


def test_grade_from_an_earlier_table_keeps_its_rank(analysed_wall, output_directory):
    with open_review_client(output_directory) as client:
        client.edit("left", grade="CS1")
        client.edit("right", grade="CS4")
        client.edit("top", gauge_mm=5)
    survey = 'survey.grades = {table = "aci_224r", exposure = "dry_air"}'
    analyse_inputs(analysed_wall / "photos", output_directory, survey=survey)
    assert [item.severity.state for item in read_snapshot(output_directory).findings] == ["CS4", "exceeds", "CS1"]


def test_drawing_stays_on_its_crack_when_the_photo_is_turned_upside_down(tmp_path):
    cv2.imwrite(str(path := tmp_path / "a.jpg"), generate_wall_image()[0][:, :600])
    analyse_inputs(path, output_directory := tmp_path / "out")
    with open_review_client(output_directory) as client:
        keyframe_id = read_snapshot(output_directory).surfaces[0].keyframes[0].id
        (drawn,) = client.send("draw", keyframe_id=keyframe_id, centreline=[CRACKS["missed"]]).findings
    exif, jpeg = Image.Exif(), path.read_bytes()
    exif[Image.ExifTags.Base.Orientation] = 3
    path.write_bytes(jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(exif.tobytes()) + 2) + exif.tobytes() + jpeg[2:])
    analyse_inputs(path, output_directory, survey="survey.ignore = [[0, 0, 1, 0.3]]")
    findings = read_snapshot(output_directory).findings
    assert len(findings) == 4
    assert [item.number for item in findings if item.decision == "accepted"] == [drawn.number]


def test_merge_after_a_duplicate_merge_adds_its_length(tmp_path):
    write_unrelated_photo(tmp_path / "card/c.png", 43, 6)
    output_directory = analyse_unrelated_photos(tmp_path)
    first, second, third = (finding.crack for finding in read_snapshot(output_directory).findings)
    with open_review_client(output_directory) as client:
        duplicate = client.send("merge", finding_ids=[first.id, second.id], is_duplicate=True).findings[0].crack
        (merged,) = client.send("merge", finding_ids=[duplicate.id, third.id]).findings
    assert duplicate.length_mm == pytest.approx(max(first.length_mm, second.length_mm), 0.01)
    assert merged.crack.length_mm == pytest.approx(duplicate.length_mm + third.length_mm, 0.01)


def test_part_beside_a_duplicate_is_refused_because_both_would_count(tmp_path):
    snapshot = read_snapshot(output_directory := analyse_unrelated_photos(tmp_path))
    with open_review_client(output_directory) as client:
        ids = [finding.crack.id for finding in snapshot.findings]
        (merged,) = client.send("merge", finding_ids=ids, is_duplicate=True).findings
        (surface,) = (item for item in snapshot.surfaces if item.name in merged.duplicate_surfaces)
        (part,) = client.send("draw", keyframe_id=surface.keyframes[0].id, centreline=[[(5, 5), (90, 5)]]).findings
        with pytest.raises(InputError, match=f"finding {part.number} is on {surface.name}, where"):
            client.send("merge", finding_ids=[merged.crack.id, part.crack.id])


def test_gauge_reading_on_a_stretch_that_is_drawn_twice_stays_partial(client):
    for _ in range(2):
        (drawn,) = client.draw([(150, 410), (290, 410)]).findings
    client.send("edit", finding_ids=[drawn.crack.id], gauge_mm=0.2)
    (finding,) = client.draw(CRACKS["missed"]).findings
    assert (finding.review.gauge_mm, finding.gauge_mm, finding.grade_source) == (0.2, None, "measured")


@pytest.mark.parametrize("finding_index", [0, 1])
def test_drawing_on_either_duplicate_adds_no_length(tmp_path, finding_index):
    snapshot = read_snapshot(output_directory := analyse_unrelated_photos(tmp_path))
    finding = snapshot.findings[finding_index]
    (keyframe,) = (posed for item in snapshot.surfaces for posed in item.keyframes if posed.pass_id == finding.pass_id)
    with open_review_client(output_directory) as client:
        (merged,) = client.send(
            "merge", finding_ids=[item.crack.id for item in snapshot.findings], is_duplicate=True
        ).findings
        (drawn,) = client.send("draw", keyframe_id=keyframe.id, centreline=finding.crack.centreline).findings
    assert drawn.crack.length_mm == pytest.approx(merged.crack.length_mm, rel=0.1)
