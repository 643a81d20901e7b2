import csv
import re
import shutil

import cv2
import numpy as np
import pytest

import streamer
from streamer.exports.changes import write_changes
from streamer.exports.compared_stores import compare_stores
from streamer.synthetic.surfaces import generate_concrete
from streamer.synthetic.visits import generate_visits
from tests.support.commands import run_command
from tests.support.input_files import write_photo

PANORAMA_WIDTH_PX = 2600
"""Wide enough that the store reduces the photo."""


@pytest.fixture(scope="module")
def visits_directory(tmp_path_factory):
    """Holds the results `before` and `<after>`, and their photos."""
    directory, rng = tmp_path_factory.mktemp("visits"), np.random.default_rng(5)
    texture = generate_concrete(rng, (900, 700), 0.4).astype(np.uint8)
    visits = generate_visits(rng, texture, ["longer", "unchanged", "new", "repaired"])[:2]
    for name, visit in zip(("before", "<after>"), visits, strict=True):
        photo = cv2.copyMakeBorder(
            visit.luma, 0, 0, 0, PANORAMA_WIDTH_PX - visit.luma.shape[1], cv2.BORDER_CONSTANT, value=128
        )
        cv2.imwrite(str(directory / f"{name}.png"), photo)
        streamer.analyze(directory / f"{name}.png", out=directory / name, mm_per_px=0.25)
    return directory


def read_changes(directory, name="changes.csv"):
    with (directory / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def compare_directories(before_directory, after_directory, output_directory):
    with compare_stores(before_directory, after_directory) as comparison:
        write_changes(comparison, output_directory)
    return read_changes(output_directory)


def test_compare_lists_every_finding_with_its_change(visits_directory, tmp_path, browser):
    result = run_command("compare", visits_directory / "before", visits_directory / "<after>", "--out", tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (0, 1), result.stderr
    rows = read_changes(tmp_path)
    assert list(rows[0])[:5] == ["before_id", "after_id", "change", "length_change_mm", "width_change_mm"]
    assert list(dict.fromkeys(row["change"] for row in rows)) == ["grown", "new", "not_found", "unchanged"]
    for column, name in (("before_id", "before"), ("after_id", "<after>")):
        findings = streamer.open_results(visits_directory / name).findings
        assert {row[column] for row in rows} - {""} == {finding.id for finding in findings}
    segments = [row for row in read_changes(tmp_path, "segment_changes.csv") if row["after_id"] == rows[0]["after_id"]]
    assert sum(float(row["length_change_mm"] or 0) for row in segments) == pytest.approx(
        float(rows[0]["length_change_mm"]), abs=0.01
    )
    browser.get((tmp_path / "changes.html").as_uri())
    assert browser.select_all("h1")[0].text == "before to <after>"
    assert (len(browser.select_all("article image")), browser.read_console_errors()) == (4 * len(rows), [])


def test_units_apply_to_the_page_and_not_to_the_tables(visits_directory, tmp_path, browser):
    directories = visits_directory / "before", visits_directory / "<after>"
    assert run_command("compare", *directories, "--out", tmp_path, "--units", "in").returncode == 0
    browser.get((tmp_path / "changes.html").as_uri())
    text = browser.select_all("body")[0].text
    added_in, uncertainty_in = map(float, re.search(r"\+([\d.]+) ± ([\d.]+) in\b", text).groups())
    assert 25.4 * added_in == pytest.approx(
        float(read_changes(tmp_path)[0]["length_change_mm"]), abs=25.4 * uncertainty_in / 2
    )
    assert not re.search(r"\d\smm\b", text)


def test_stored_images_replace_a_missing_original(visits_directory, tmp_path, caplog):
    moved_path = shutil.move(visits_directory / "before.png", tmp_path)
    try:
        rows = compare_directories(visits_directory / "before", visits_directory / "<after>", tmp_path)
    finally:
        shutil.move(moved_path, visits_directory)
    assert list(dict.fromkeys(row["change"] for row in rows)) == ["grown", "new", "not_found", "unchanged"]
    assert "the original of before.png is not available" in caplog.text


def test_an_unrelated_surface_is_not_covered(visits_directory, tmp_path, caplog):
    streamer.analyze(write_photo(tmp_path / "other.png"), out=tmp_path / "other")
    rows = compare_directories(visits_directory / "before", tmp_path / "other", tmp_path)
    assert {(row["change"], row["reason"], row["length_change_mm"]) for row in rows} == {
        ("not_covered", "not_registered", "")
    }
    assert "nothing was compared" in caplog.text


def test_a_directory_without_a_store_prints_one_error_line(visits_directory, tmp_path):
    result = run_command("compare", visits_directory / "before", tmp_path, "--out", tmp_path / "output")
    assert (result.returncode, len(result.stderr.splitlines()), list(tmp_path.iterdir())) == (2, 1, [])
