"""Merging, splitting and drawing, and what becomes of them when the inputs change."""

import shutil

import numpy as np
import pytest

from streamer.cli.remove import remove_from_results
from streamer.errors import InputError, OutputError
from streamer.events import decode
from streamer.inspection.evidence import rasterise_outline
from tests.support.released import copy_released_store, query_store
from tests.support.reviewing import (
    CRACK_WIDTH_PX,
    CRACKS,
    MM_PER_PX,
    analyse_inputs,
    generate_wall_image,
    name_findings,
    open_review_client,
    read_snapshot,
    write_photo,
)

CUT = [(280, 0), (280, 120)]


def read_mask(client, finding):
    evidence = client.store.reader.read_evidence(finding.crack.evidence_id)
    return rasterise_outline(evidence.outline, (0, 0, *finding.crack.size_wh)) > 0


def test_merge_adds_lengths_keeps_all_input_and_can_be_separated(client):
    client.edit("left", decision="rejected", add_note="stain")
    client.edit("right", reviewer="Bob", gauge_mm=0.1)
    before = client.read_findings()
    (merged,) = client.merge("left", "right").findings
    assert merged == client.read_findings()["left+right"]
    assert merged.number == min(before["left"].number, before["right"].number)
    assert merged.crack.length_mm == pytest.approx(
        before["left"].crack.length_mm + before["right"].crack.length_mm, 0.01
    )
    # Neither the rejection nor the fine gauge reading was entered for the whole.
    assert (merged.decision, merged.review.note, merged.review.gauge_mm) == ("unreviewed", "stain", 0.1)
    assert (merged.gauge_mm, merged.grade_source) == (None, "measured")
    assert client.edit("left+right", gauge_mm=0.2).findings[0].severity.state == "CS1"
    client.send("split", "Bob", finding_id=merged.crack.id)
    after = client.read_findings()
    for name in ("left", "right"):
        expected = before[name].number, before[name].crack, before[name].decision, 0.2
        assert (after[name].number, after[name].crack, after[name].decision, after[name].gauge_mm) == expected


@pytest.mark.parametrize("is_duplicate", [False, True])
def test_findings_of_a_format_1_store_can_be_merged_but_not_cut(tmp_path, is_duplicate):
    first, second = read_snapshot(copy_released_store(tmp_path)).findings[:2]
    lengths_px = first.crack.length_px, second.crack.length_px
    with open_review_client(tmp_path) as client:
        ids = [first.crack.id, second.crack.id]
        (merged,) = client.send("merge", finding_ids=ids, is_duplicate=is_duplicate).findings
        assert merged.crack.length_px == pytest.approx((max if is_duplicate else sum)(lengths_px), 0.01)
        assert merged in read_snapshot(tmp_path).findings
        with pytest.raises(InputError, match="analyse its file again"):
            client.send("split", finding_id=ids[0], surface="a", points=CUT)


@pytest.mark.parametrize("points", [CUT, CUT[::-1], [(100, 0), (280, 0), (280, 120), (100, 120)]])
def test_split_divides_length_and_outline_and_the_parts_are_reviewed_separately(client, points):
    client.edit("top", decision="accepted", gauge_mm=2)
    whole = client.read_findings()["top"]
    part, rest = client.split("top", points).findings
    findings = client.read_findings()
    assert (part, rest) == (findings["top:0"], findings["top:1"])
    assert (rest.crack.id, rest.number, rest.gauge_mm) == (whole.crack.id, whole.number, 2)
    assert (part.number, part.decision, part.gauge_mm) == (4, "accepted", None)
    assert part.crack.length_mm + rest.crack.length_mm == pytest.approx(whole.crack.length_mm, 0.01)
    assert part.crack.length_mm / whole.crack.length_mm == pytest.approx(130 / 420, abs=0.07)
    assert read_mask(client, part).sum() / read_mask(client, rest).sum() == pytest.approx(130 / 290, abs=0.2)
    assert np.ptp(part.crack.bbox_xyxy[::2]) == pytest.approx(130, abs=25)
    client.edit("top:1", decision="rejected")
    assert client.read_findings()["top:0"].decision == "accepted"
    client.send("undo")
    assert client.send("undo").removed_ids == [part.crack.id]
    assert client.read_findings()["top"].crack == whole.crack
    assert client.send("redo").findings[0].number == 4


def test_undo_keeps_a_split_that_another_reviewer_has_worked_on(client):
    client.edit("left", decision="accepted")
    client.split("top", CUT)
    client.edit("top:0", reviewer="Bob", add_note="spall")
    assert client.send("undo").skipped_ids
    assert client.read_findings()["top:0"].review.note == "spall"
    assert client.send("undo").findings[0].decision == "unreviewed"


def test_impossible_shape_edits_are_refused(client):
    with pytest.raises(InputError, match="does not divide finding"):
        client.split("top", [(0, 150), (600, 150)])
    with pytest.raises(InputError, match="does not divide finding"):
        client.split("top", [(280, 60), (280, 60)])
    with pytest.raises(InputError, match="cannot be merged as duplicates"):
        client.merge("left", "right", is_duplicate=True)
    with pytest.raises(InputError, match="was not merged by a reviewer"):
        client.send("split", finding_id=client.list_ids("top")[0])
    for points in ([(300, 300), (300, 300)], [(-900, 300), (-800, 300)]):
        with pytest.raises(InputError, match="too short, or lies outside"):
            client.draw(points)
    assert client.draw(CRACKS["missed"]).findings[0].number == 4


@pytest.mark.parametrize("has_original", [True, False])
def test_drawn_line_is_moved_onto_the_crack_and_measured(client, analysed_wall, has_original):
    photos, hidden_photos = analysed_wall / "photos", analysed_wall / ("photos" if has_original else "hidden")
    photos.rename(hidden_photos)
    try:
        reply = client.draw([(x, y + 8) for x, y in CRACKS["missed"]])
    finally:
        hidden_photos.rename(photos)
    findings = client.read_findings()
    drawn, detected = findings["missed"], findings["top"]
    assert reply.findings == [drawn]
    assert (drawn.number, drawn.decision, drawn.crack_type) == (4, "accepted", "transverse")
    assert drawn.crack.width_mm == pytest.approx(CRACK_WIDTH_PX * MM_PER_PX, rel=0.25)
    assert drawn.crack.length_mm == pytest.approx(detected.crack.length_mm, rel=0.12)
    mask, true_mask = read_mask(client, drawn), generate_wall_image()[1][:, :600] > 0
    assert (mask & true_mask).sum() / mask.sum() > 0.75
    new, end, review = map(decode, client.store.reader.read_event_json(reply.last_seq - 3, 3))
    assert (new.state, end.state, end.drawn_by.reviewer, review.crack_id) == ("new", "end", "Ann", end.id)
    assert client.send("undo").removed_ids == [end.id]
    assert decode(client.store.reader.read_event_json(0, 999)[-1]).decision == "rejected"
    assert "missed" not in client.read_findings()
    assert [(item.number, item.decision) for item in client.send("redo").findings] == [(4, "accepted")]


def test_line_on_plain_surface_has_a_length_but_no_width(client):
    snapshot = read_snapshot(client.directory)
    (drawn,) = client.send("draw", surface=snapshot.surfaces[0].name, centreline=[[(20, 300), (700, 300)]]).findings
    assert (drawn.crack.length_mm, len(drawn.views)) == (pytest.approx(68, abs=2), 2)
    assert (drawn.crack.width_px, drawn.crack.graded_width_px, drawn.severity) == (None, None, None)


@pytest.mark.parametrize("is_rejected", [False, True])
def test_drawing_over_a_finding_counts_once_unless_that_was_rejected(client, is_rejected):
    detected = client.edit("top", decision="rejected" if is_rejected else None).findings[0]
    drawn = client.draw(CRACKS["top"]).findings[0]
    assert (drawn.number == detected.number, drawn.decision) == (not is_rejected, "accepted")
    assert drawn.crack.length_mm == pytest.approx(detected.crack.length_mm, rel=0.12)
    assert len(read_snapshot(client.directory).findings) == 3 + is_rejected


def test_edits_and_numbers_survive_more_files_new_settings_and_removal(tmp_path):
    def describe_findings():
        findings = name_findings(read_snapshot(output_directory))
        return {
            name: (item.number, item.decision, item.review and item.review.note, item.gauge_mm)
            for name, item in findings.items()
        }

    def get_drawn_length_mm():
        return name_findings(read_snapshot(output_directory))["missed"].crack.length_mm

    photos, output_directory = tmp_path / "photos", tmp_path / "out"
    analyse_inputs(write_photo(photos, "a.png"), output_directory)
    with open_review_client(output_directory) as client:
        client.merge("left", "right")
        client.split("top", CUT)
        client.draw(CRACKS["missed"])
        client.edit("top:1", decision="rejected")
        client.edit("top:0", "missed", add_note="leaks")
        queued_ids = client.list_ids("left+right")
        client.edit("left+right", gauge_mm=0.7)
    expected, length_mm = describe_findings(), get_drawn_length_mm()
    assert expected.keys() == {"left+right", "top:0", "top:1", "missed"}
    write_photo(photos, "b.png")
    analyse_inputs(photos, output_directory)
    assert describe_findings() == expected
    analyse_inputs(photos, output_directory, mm_per_px=2 * MM_PER_PX)
    assert describe_findings() == expected
    assert get_drawn_length_mm() == pytest.approx(2 * length_mm, 0.01)
    with open_review_client(output_directory) as client:
        assert client.send("undo").findings[0].gauge_mm is None
        client.send("edit", finding_ids=queued_ids, gauge_mm=0.7)
    remove_from_results(output_directory, ["a.png"])
    assert describe_findings() == expected
    assert get_drawn_length_mm() == pytest.approx(2 * length_mm, 0.05)
    shutil.move(photos / "a.png", tmp_path)
    analyse_inputs(photos, output_directory, 2 * MM_PER_PX, survey="survey.ignore = []")  # Now it detects "missed".
    assert describe_findings() == expected
    assert get_drawn_length_mm() == pytest.approx(2 * length_mm, 0.12)


def test_shape_edit_is_deferred_while_the_numbers_cannot_be_stored(client):
    ids = client.list_ids("left", "right")
    query_store(client.directory, "DELETE FROM number_claims")
    trigger = "CREATE TRIGGER fail BEFORE INSERT ON number_claims BEGIN SELECT raise(FAIL, 'disk full'); END"
    query_store(client.directory, trigger)
    with pytest.raises(OutputError, match="numbers cannot be stored"):
        client.send("merge", finding_ids=ids)
    query_store(client.directory, "DROP TRIGGER fail")
    assert client.send("merge", finding_ids=ids).findings == [client.read_findings()["left+right"]]
