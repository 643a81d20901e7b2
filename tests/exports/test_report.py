import base64
import re
import shutil
import sqlite3
from contextlib import closing
from io import BytesIO

import cv2
import numpy as np
import pypdfium2
import pytest
from PIL import Image

import streamer
from streamer.errors import ConfigError
from streamer.exports.report import context, render_pdf
from streamer.exports.report.blocks import Entry
from streamer.exports.report.document import build_document
from streamer.store.reader import StoreReader
from tests.support import input_files, reviewing
from tests.support.commands import run_command
from tests.support.reports import read_pdf_pages, read_report_text
from tests.support.reviewing import CRACKS, open_review_client
from tests.support.stored_findings import draw_line_mask, store_photo, write_noise_photo

CLIENT = "Łódź Мост Γέφυρα 東京橋梁 교량 สะพาน"
MARKUP = '#read("report.json") <img src=x> *a* $b$ @c \\ ] {{ 7 }} &amp;'
CONFIG = f"""
{reviewing.SURVEY}
[report]
client = "{CLIENT}"
structure = "Mill Lane bridge"
element = "North abutment"
inspector = "Prüfer 1"
inspection_date = 2031-05-06
logo = "logo.png"
"""
BOTH_FORMATS = pytest.mark.parametrize("name", ["report.html", "report.pdf"])


@pytest.fixture(scope="module")
def analysed_wall(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wall")
    for name in reviewing.PHOTO_LEFTS_PX:
        reviewing.write_photo(directory / "photos", name)
    Image.new("RGB", (120, 40), (0, 200, 0)).save(directory / "logo.png")
    reviewing.analyse_inputs(directory / "photos", directory / "out", survey=CONFIG)
    return directory / "out"


@pytest.fixture
def output_directory(analysed_wall, tmp_path):
    return shutil.copytree(analysed_wall, tmp_path / "out")


@pytest.fixture(scope="module")
def reviewed_wall(analysed_wall, tmp_path_factory):
    """Returns the directory, which is exported without a config file, and the findings by name."""
    directory = shutil.copytree(analysed_wall, tmp_path_factory.mktemp("reviewed") / "out")
    with open_review_client(directory) as client:
        client.edit("left", decision="accepted", reviewer="Ann")
        client.edit("left", gauge_mm=2.5, reviewer="Bob")
        client.edit("left", add_note=MARKUP, reviewer="Cat")
        client.edit("right", decision="rejected", add_note="A joint")
        client.split("top", [(360, 20), (360, 100)], reviewer="Dan")
        client.edit("top:0", grade="CS4", reviewer="Eve")
        client.draw(CRACKS["missed"], reviewer="Fay")
        client.send("details", inspector="Inspector 2")
        findings = client.read_findings()
    streamer.open_results(directory).export(pdf=True, video=True)
    return directory, findings


def export_report(directory, **options):
    streamer.open_results(directory).export(**options)
    return read_report_text(directory / ("report.pdf" if options.get("pdf") else "report.html"))


def list_entries(directory):
    with closing(StoreReader(directory)) as reader:
        return [block for block in build_document(reader.read_snapshot(), reader).blocks if isinstance(block, Entry)]


def count_green_pixels(rgb):
    return np.count_nonzero((rgb[..., 1] > 180) & (rgb[..., [0, 2]].max(axis=2) < 40))


@BOTH_FORMATS
def test_cover_keeps_the_config_and_prefers_stored_details(reviewed_wall, name):
    cover = read_report_text(reviewed_wall[0] / name).partition("Cracks by grade")[0]
    for expected_text in (CLIENT, "Mill Lane bridge", "North abutment", "2031-05-06", "Inspector 2", "Signature"):
        assert expected_text in cover
    assert "Prüfer 1" not in cover
    assert "This report lists 4 cracks, and a person has confirmed 2." in cover
    assert "Reviewers added 1 that the software missed. Reviewers rejected 1 other finding." in cover


def test_pdf_shows_the_logo_and_a_glyph_for_every_character(reviewed_wall):
    with pypdfium2.PdfDocument(reviewed_wall[0] / "report.pdf") as document:
        assert count_green_pixels(document[0].render(rev_byteorder=True).to_numpy()) > 5000
    font_names = b" ".join(re.findall(rb"/BaseFont ?/(\S+)", (reviewed_wall[0] / "report.pdf").read_bytes()))
    assert b"CJK" in font_names
    assert b"Thai" in font_names


@BOTH_FORMATS
def test_sections_are_in_order_and_jargon_is_only_in_the_appendix(reviewed_wall, name):
    text = read_report_text(reviewed_wall[0] / name)
    markers = ["Signature", "Cracks by grade", "At full size: surfaces/", "In order of number", "Worst first"]
    positions = [text.index(marker) for marker in (*markers, "Method and limits", "Thresholds")]
    assert positions == sorted(positions)
    assert not re.search(r"(?i)threshold|score|model|neural|SHA-256|percentile", text[: positions[-2]])


def test_summary_is_one_page_with_the_totals_by_grade(reviewed_wall):
    directory, findings = reviewed_wall
    summary = read_pdf_pages(directory / "report.pdf")[1]
    for grade, name in (("Severe (CS4)", "top:0"), ("Poor (CS3)", "left")):
        count, length_mm, error_mm = re.search(rf"{re.escape(grade)} .*? (\d) ([\d.]+) ± ([\d.]+) mm", summary).groups()
        assert count == "1"
        assert abs(float(length_mm) - findings[name].crack.length_mm) <= 0.5 < float(error_mm)
    assert "0% of the photos could not be inspected" in summary
    assert "left out of the inspection on purpose" in summary
    assert "not proven sound" in summary


@BOTH_FORMATS
def test_entered_values_are_credited_and_told_from_measured_ones(reviewed_wall, name):
    directory, findings = reviewed_wall
    text = read_report_text(directory / name)
    for expected_text in (
        "Accepted (Ann, ",
        "Gauge reading 2.5 mm (Bob, ",
        "Width 2.5 mm † From the images 0.",
        f"{MARKUP} (Cat, ",
        f"Split from no. {findings['top:1'].number} (Dan, ",
        "Severe (CS4) †",
        "Drawn by a person, and then measured from the image (Fay, ",
        "A joint (Ann)",
    ):
        assert expected_text in text
    assert re.search(r"Set to CS4\. The images gave: [^.]+ \(Eve, ", text)


def test_pdf_table_gives_the_page_of_each_stable_number(reviewed_wall):
    directory, findings = reviewed_wall
    pages = read_pdf_pages(directory / "report.pdf")
    table = next(page for page in pages if "In order of number" in page).partition("Review Page")[2]
    rows = re.findall(r"(\d+) [A-Z].*? (?:Accepted|Pending) (\d+)", table)
    listed_findings = {finding.number: finding for name, finding in findings.items() if name != "right"}
    assert [int(number) for number, _ in rows] == sorted(listed_findings)
    for number, page_number in rows:
        assert f"{number}. " in pages[int(page_number) - 1]
        assert listed_findings[int(number)].crack.id[:8] in pages[int(page_number) - 1]


def test_context_image_and_close_up_show_the_crack_where_it_is_drawn(reviewed_wall):
    entries = list_entries(reviewed_wall[0])
    assert len(entries) == 4
    for entry in entries:
        whole, close_up = (figure.drawings[0] for figure in entry.figures)
        assert whole.size_wh == (reviewing.PHOTO_WIDTH_PX, reviewing.WALL_WH[1])
        luma = cv2.imdecode(np.frombuffer(whole.image.jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
        data = re.search(r'd="([^"]+)"', whole.svg)[1].replace("h0", " ").replace("M", " ")
        x, y = np.array(data.split(), float).reshape(-1, 2).round().astype(int).T
        assert np.median(luma[y, x]) < 0.7 * np.median(luma)
        pixels = cv2.imdecode(np.frombuffer(close_up.image.jpeg, np.uint8), cv2.IMREAD_GRAYSCALE)
        assert pixels.shape[::-1] == close_up.size_wh
        assert np.percentile(pixels, 1) < 0.7 * np.median(pixels)


def test_html_fits_a_phone_and_runs_nothing(reviewed_wall, browser):
    metrics = {"width": 360, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get((reviewed_wall[0] / "report.html").as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
    assert [image.get_attribute("alt") for image in browser.select_all("img, script")] == ["Logo"]
    script = "return [...document.links].filter(link => !document.getElementById(link.hash.slice(1))).length"
    assert (browser.execute_script(script), browser.read_console_errors()) == (0, [])


def test_annotated_photos_outline_every_listed_finding_and_no_rejected_one(reviewed_wall):
    image = cv2.imread(str(reviewed_wall[0] / "annotated/a.jpg"))
    is_coloured = np.ptp(image, axis=2) > 60
    assert image.shape[1::-1] == (reviewing.PHOTO_WIDTH_PX, reviewing.WALL_WH[1])
    is_outlined = {
        name: is_coloured[y - 40 : y + 40, left + 10 : right - 10].any(axis=0).mean() > 0.8
        for name, ((left, y), (right, _)) in CRACKS.items()
    }
    assert is_outlined == {"top": True, "left": True, "right": False, "missed": True}


def test_changed_photo_is_not_annotated(tmp_path, caplog):
    photo_path = input_files.write_photo(tmp_path / "a.png")
    results = streamer.analyze(photo_path, out=tmp_path / "out")
    input_files.write_photo(photo_path, seed=1)
    results.export(video=True)
    assert "1 photo not annotated" in caplog.text
    assert not (tmp_path / "out/annotated").exists()


def test_remove_deletes_the_annotated_photo(output_directory):
    streamer.open_results(output_directory).export(video=True)
    assert run_command("remove", output_directory, "a.png").returncode == 0
    assert [path.name for path in (output_directory / "annotated").iterdir()] == ["b.jpg"]


def test_inches_replace_every_millimetre_before_the_appendix(output_directory):
    metric_mosaic = (output_directory / "surfaces/a.jpg").read_bytes()
    text = export_report(output_directory, units="in", pdf=True).partition("Method and limits")[0]
    assert "Under 0.012 in wide" in text
    assert re.search(r"Width 0\.0\d+ ± 0\.0\d+ in", text)
    assert not re.search(r"\d mm?\b", text)
    assert (output_directory / "surfaces/a.jpg").read_bytes() != metric_mosaic
    with pypdfium2.PdfDocument(output_directory / "report.pdf") as document:
        assert document[0].get_size() == (612, 792)


def test_stored_logo_and_units_apply_to_the_pdf_of_a_request(output_directory):
    Image.new("RGB", (50, 50), (200, 0, 0)).save(buffer := BytesIO(), "JPEG")
    with open_review_client(output_directory) as client:
        client.send("details", units="in", logo=base64.b64encode(buffer.getvalue()).decode())
    with closing(StoreReader(output_directory)) as reader:
        pdf = render_pdf(reader.read_snapshot(), reader)
    assert "0.012 in" in read_pdf_pages(pdf)[1]
    with pypdfium2.PdfDocument(pdf) as document:
        assert count_green_pixels(document[0].render(rev_byteorder=True).to_numpy()) == 0


def test_long_note_flows_over_pages_and_long_word_stays_on_the_page(output_directory):
    with open_review_client(output_directory) as client:
        client.edit("top", add_note="line\n" * 150 + "x" * 400 + " \x07end of the note")
    assert "end of the note" in export_report(output_directory, pdf=True)
    with pypdfium2.PdfDocument(output_directory / "report.pdf") as document:
        for page in document:
            text_page, (width, height) = page.get_textpage(), page.get_size()
            boxes = np.array([text_page.get_rect(index) for index in range(text_page.count_rects())])
            assert boxes.min() > 15
            assert (boxes[:, 2:] < (width - 30, height - 30)).all()


def test_report_with_too_many_findings_lists_all_and_shows_the_worst(output_directory, monkeypatch):
    monkeypatch.setattr(context, "_MAX_FINDINGS_WITH_ENTRIES", 2)
    monkeypatch.setattr(context, "_SELECTED_ENTRY_COUNT", 1)
    text = export_report(output_directory, pdf=True)
    assert (text.count("Pending"), text.count("Close-up")) == (3, 1)
    assert "too many cracks to show all" in text


def test_report_says_which_images_were_pruned(output_directory):
    with closing(sqlite3.connect(output_directory / "store.sqlite3")) as database, database:
        database.executescript("DELETE FROM evidence; DELETE FROM keyframe_images")
    assert export_report(output_directory, pdf=True).count("removed to keep to the disk budget") == 6


def test_export_command_adds_the_changes_and_keeps_an_earlier_pdf(analysed_wall, output_directory):
    result = run_command("export", output_directory, "--pdf", "--compare-with", analysed_wall)
    assert result.returncode == 0, result.stderr
    pdf = (output_directory / "report.pdf").read_bytes()
    assert "0 grown, 0 new, 0 not found, 0 not covered, 3 unchanged" in read_pdf_pages(pdf)[1]
    assert "of 2031-05-06" in read_report_text(output_directory / "report.html")
    assert (output_directory / "changes.csv").is_file()
    assert "report.pdf is from an earlier export" in run_command("export", output_directory).stderr
    assert (output_directory / "report.pdf").read_bytes() == pdf


def test_pdf_without_findings_states_the_share_of_photos_that_was_not_inspected(tmp_path):
    cv2.imwrite(str(tmp_path / "dark.png"), np.full((240, 320), 2, np.uint8))
    (tmp_path / "cut.jpg").write_bytes(input_files.write_photo(tmp_path / "cut.jpg").read_bytes()[:3000])
    cv2.imwrite(str(tmp_path / "plain.png"), reviewing.generate_wall_image()[0][250:350])
    streamer.analyze(tmp_path, out=tmp_path / "out", pdf=True, min_length_px=1000)
    summary = read_pdf_pages(tmp_path / "out/report.pdf")[1]
    assert "Of 3 photos, 2 (67%) could not be inspected: too dark" in summary
    assert "1 file could not be analysed to the end" in summary


@pytest.mark.parametrize(
    ("section", "options", "expected_error"),
    [
        ('logo = "missing.png"', {}, "report.logo: .*missing.png: No such file"),
        ('logo = "site.toml"', {}, "report.logo: .*not a valid PNG"),
        ('inspection_date = "6 May"', {}, "report.inspection_date"),
        ('customer = "A"', {}, "unknown field `customer`"),
        ("", {"units": "cm"}, "`units` must be 'mm' or 'in', not 'cm'"),
        ("", {"compare_with": "nowhere"}, "nowhere contains no store.sqlite3"),
    ],
)
def test_invalid_report_setting_is_refused_before_the_analysis(tmp_path, section, options, expected_error):
    (tmp_path / "site.toml").write_text(f"[report]\n{section}")
    photo_path = input_files.write_photo(tmp_path / "a.png")
    with pytest.raises(ConfigError, match=expected_error):
        streamer.analyze(photo_path, out=tmp_path / "out", config=tmp_path / "site.toml", **options)
    assert not (tmp_path / "out").exists()


def test_non_latin_file_names_name_their_surfaces_and_annotated_photos(tmp_path):
    stems = ["Опора 1", "Опора-1", "橋脚", "สะพานข้ามแม่น้ำ"]
    paths = [input_files.write_photo(tmp_path / f"{stem}.png", seed=seed) for seed, stem in enumerate(stems)]
    output_directory, expected_names = tmp_path / "out", {"Опора-1", "Опора-1.2", "橋脚", "สะพานข้ามแม่น้ำ"}
    streamer.analyze(paths, out=output_directory).export(video=True)
    surface_names = {path.stem for path in (output_directory / "surfaces").iterdir()}
    assert surface_names
    assert surface_names <= expected_names
    assert all(f"surfaces/{name}.jpg" in read_report_text(output_directory / "report.html") for name in surface_names)
    assert {path.stem for path in (output_directory / "annotated").iterdir()} == expected_names
    assert run_command("remove", output_directory, "橋脚.png").returncode == 0
    assert {path.stem for path in (output_directory / "annotated").iterdir()} == expected_names - {"橋脚"}


def test_report_says_which_widths_are_medians_from_version_0_1_0(analysed_wall, tmp_path):
    fields = {"width_px": 3.0, "width_uncertainty_px": 0.5, "max_width_px": 15.0, "max_width_uncertainty_px": 2.0}
    store_photo(tmp_path / "out", write_noise_photo(tmp_path / "a.png"), [draw_line_mask((20, 20), (90, 60))], fields)
    assert run_command("export", tmp_path / "out").returncode == 0
    text = read_report_text(tmp_path / "out/report.html")
    assert text.count("Version 0.1.0 measured 1 crack by the median width") == 2
    assert re.search(r"Width\s*3.0 ± 0.5 px \(median\)\s*Widest 5%\s*15.0 ± 2.0 px", text)
    assert "median width" not in read_report_text(analysed_wall / "report.html")
