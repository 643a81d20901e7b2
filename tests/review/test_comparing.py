"""Comparisons of inspections that have been reviewed, or that contradict each other."""

import csv

import pytest

import streamer
from streamer.cli.compare import compare_results
from streamer.errors import ConfigError
from tests.support.input_files import write_photo
from tests.support.reviewing import analyse_inputs, open_review_client, read_snapshot


def compare_directories(before_directory, after_directory, output_directory):
    """Return the rows of changes.csv, and the text of changes.html."""
    compare_results(before_directory, after_directory, output_directory)
    with (output_directory / "changes.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file)), (output_directory / "changes.html").read_text()


def test_entered_grade_is_shown_and_a_drawing_without_a_visible_line_is_not_compared(analysed_wall, client, tmp_path):
    client.edit("top", grade="CS4")
    (drawn,) = client.draw([(150, 310), (570, 310)]).findings
    rows, html = compare_directories(analysed_wall / "out", client.directory, tmp_path / "changes")
    assert [(row["change"], row["reason"]) for row in rows if row["after_id"] == drawn.crack.id] == [
        ("not_covered", "not_visible")
    ]
    assert "CS4" in html
    assert f"{analysed_wall.name}/out" in html
    assert "disagree" not in html


def test_duplicates_count_once(tmp_path):
    photos = [write_photo(tmp_path / "card" / f"{seed}.png", seed, 6) for seed in (1, 22)]
    directory = streamer.analyze(photos, out=tmp_path / "out", mm_per_px=0.1).directory
    with open_review_client(directory) as client:
        ids = [finding.crack.id for finding in read_snapshot(directory).findings]
        (finding,) = client.send("merge", finding_ids=ids, is_duplicate=True).findings
    streamer.analyze(photos, out=tmp_path / "earlier", mm_per_px=0.1)
    rows, _ = compare_directories(tmp_path / "earlier", directory, tmp_path / "changes")
    length_mm = sum(float(row["length_mm"]) for row in rows if row["after_id"])
    assert length_mm == pytest.approx(finding.crack.length_mm, rel=0.1)


def test_contradicting_scales_cause_a_warning(analysed_wall, tmp_path):
    analyse_inputs(analysed_wall / "photos", tmp_path / "later", mm_per_px=0.5)
    _, html = compare_directories(analysed_wall / "out", tmp_path / "later", tmp_path / "changes")
    assert "disagree by a factor of 5.0" in html


def test_inspection_is_not_compared_with_itself(output_directory, tmp_path):
    with pytest.raises(ConfigError, match="must be different directories"):
        compare_results(output_directory, output_directory, tmp_path / "changes")
