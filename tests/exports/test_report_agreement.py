"""The report agrees with the tables, the Python API, the inputs and the config file."""

from contextlib import closing

import pytest
from msgspec.structs import replace

import streamer
from streamer.cli.export import export_results
from streamer.events import CrackSegment
from streamer.results.snapshot import UnanalysedFile
from streamer.store.store import EventRecord, Store, UnanalysedFileRecord
from tests.support.input_files import read_cracks_csv
from tests.support.reports import read_html_text
from tests.support.stored_findings import draw_line_mask, store_photo, write_noise_photo

SEGMENTS = [CrackSegment(centreline=[(10.0, 0.0), (10.0, 200.0)], length_px=200.0)]


def build_width_fields(name, width_mm, is_upper_bound=False):
    values = {"mm": width_mm, "px": 10 * width_mm, "uncertainty_mm": 0.1, "uncertainty_px": 1.0}
    return {f"{name}_{suffix}": value for suffix, value in (values | {"is_upper_bound": is_upper_bound}).items()}


def export_cracks(tmp_path, *crack_fields):
    """Return the report's text."""
    scale_fields = {"scale_source": "mm_per_px", "mm_per_px": 0.1, "length_mm": 20.0, "length_uncertainty_mm": 2.0}
    masks = [draw_line_mask((40, 40), (200, 200))] * len(crack_fields)
    photo_path = write_noise_photo(tmp_path / "wall.jpg")
    store_photo(tmp_path / "out", photo_path, masks, *(scale_fields | fields for fields in crack_fields))
    export_results(tmp_path / "out")
    return read_html_text(tmp_path / "out/report.html")


def test_width_that_is_not_measurable_is_replaced_by_the_median_nowhere(tmp_path):
    text = export_cracks(
        tmp_path,
        build_width_fields("width", 9.0, is_upper_bound=True) | {"segments": SEGMENTS},
        build_width_fields("graded_width", 2.0) | {"segments": SEGMENTS},
        build_width_fields("width", 1.0),  # As in a format 1 store.
    )
    widths = [(row["effective_width_mm"], row["width_source"]) for row in read_cracks_csv(tmp_path / "out")]
    assert widths == [("2.0", "measured"), ("1.0", "measured"), ("", "")]
    assert "2.00 ± 0.10 mm width of the worst crack" in text
    assert "Width not measurable" in text
    assert "An upper bound is stated instead" not in text
    assert ["wide" in repr(item) for item in streamer.open_results(tmp_path / "out").findings] == [True, True, False]


@pytest.mark.parametrize(("median_mm", "shows_median"), [(0.2, True), (0.3, False)])
def test_upper_bound_is_marked_and_not_contradicted_by_the_median(tmp_path, median_mm, shows_median):
    fields = build_width_fields("graded_width", 0.25, True) | build_width_fields("width", median_mm, True)
    text = export_cracks(tmp_path, fields)
    assert "Width at most 0.25 mm" in text
    assert ("Typical width" in text) == shows_median
    assert read_cracks_csv(tmp_path / "out")[0]["width_source"] == "upper_bound"


def test_pending_photos_count_as_not_inspected(tmp_path):
    with closing(Store(tmp_path / "out")) as store:
        for name in ("a.JPG", "b.JPG", "c.JPG"):
            file = UnanalysedFile(path=name, location=f"/card/{name}", state="pending", reason="not finished")
            store.commit_records([UnanalysedFileRecord(file, 1)])
    summary, _, coverage = export_cracks(tmp_path).rpartition("What could not be inspected")
    assert "Of 4 photos, 3 (75%) could not be inspected: not analysed." in summary
    assert "3 files had not been analysed" in coverage


def test_interrupted_photo_is_counted_once(tmp_path):
    export_cracks(tmp_path)
    with closing(Store(tmp_path / "out")) as store:
        (source_pass,) = store.reader.read_passes().values()
        file = UnanalysedFile(path="wall.jpg", location=source_pass.status.location, state="pending", reason="stopped")
        stopped_status = replace(source_pass.status, reason="stopped")
        store.commit_records([EventRecord(stopped_status), UnanalysedFileRecord(file, 1)])
    export_results(tmp_path / "out")
    text = read_html_text(tmp_path / "out/report.html")
    assert "Of 1 photo, 1 (100%) could not be inspected" in text
    assert "could not be analysed to the end" not in text


def test_export_warns_that_it_does_not_apply_a_changed_survey(tmp_path, caplog):
    export_cracks(tmp_path)
    (config_path := tmp_path / "job.toml").write_text("[survey]\ngrades.table = 'aashto_reinforced'")
    export_results(tmp_path / "out", config_path=config_path)
    assert "survey." not in caplog.text
    config_path.write_text("[survey]\nmm_per_px = 0.5\ngrades.table = 'aashto_prestressed'")
    export_results(tmp_path / "out", config_path=config_path)
    assert "sets survey.mm_per_px, survey.grades, but" in caplog.text
