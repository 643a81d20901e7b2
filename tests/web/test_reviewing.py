import re
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys

from streamer.config import ReportConfig
from streamer.exports.report_settings import ReportSettings
from streamer.store.reader import StoreReader
from tests.support.commands import find_free_port, run_command
from tests.support.daemon_process import fetch_url, make_unreachable_url, read_stored_events, start_daemon
from tests.support.dashboard import DashboardPage, start_dashboard
from tests.support.stored_findings import draw_line_mask, store_photo, write_noise_photo

NOTE_WITH_HTML = "<img src=x onerror=alert(1)> &amp;"


def read_snapshot(directory):
    with closing(StoreReader(directory)) as reader:
        return reader.read_snapshot()


def read_findings(directory):
    return {finding.crack.id: finding for finding in read_snapshot(directory).findings}


def read_decisions(directory, ids):
    findings = read_findings(directory)
    return [findings[finding_id].decision for finding_id in ids]


def get_middle_point(finding):
    centreline = max((segment.centreline for segment in finding.geometries[0].segments), key=len)
    vertices_xy = np.array(centreline)
    distances = np.cumulative_sum(np.linalg.norm(np.diff(vertices_xy, axis=0), axis=1), include_initial=True)
    return np.array([np.interp(distances[-1] / 2, distances, coordinates) for coordinates in vertices_xy.T])


@pytest.fixture
def url(output_directory):
    with start_dashboard(output_directory) as url:
        yield url


def test_decisions_undo_and_redo_reach_the_intended_findings(url, output_directory, browser):
    page = DashboardPage(browser, url)
    ids = page.list_ids()
    browser.press_keys("ja")  # This decision waits for the name.
    page.fill_field("#reviewer-dialog input", "<b>inspector" + Keys.ENTER)
    browser.press_keys("aru")
    assert page.get_selected_id() == ids[2]
    page.wait_until_saved()
    assert read_decisions(output_directory, ids[:4]) == ["accepted", "accepted", "unreviewed", "unreviewed"]
    browser.press_keys("yj")
    ActionChains(browser).double_click(browser.wait_for_element("#review [name=accepted]")).perform()
    page.wait_until_saved()
    assert read_decisions(output_directory, ids[2:]) == ["rejected", "accepted", "unreviewed"]

    browser.execute_script("document.querySelector('[name=order]').focus()")
    browser.press_keys("1r")  # A focused menu does not take the letter.
    page.wait_until_saved()
    last = read_findings(output_directory)[ids[4]]
    assert (last.decision, last.crack_type) == ("rejected", "transverse")

    browser.refresh()
    page.select_finding(ids[0])
    browser.wait_for_text("#decision-credit", "Accepted by <b>inspector")
    browser.press_keys("u")  # The server keeps the history.
    browser.wait_until(lambda: page.get_selected_id() == ids[4])
    assert read_decisions(output_directory, ids[4:]) == ["unreviewed"]
    assert browser.select_all("main i, #decision-credit b") == browser.read_console_errors() == []


def test_gauge_and_grade_overrule_the_measurement_without_moving_the_list(url, output_directory, browser):
    page = DashboardPage(browser, url, "inspector")
    ids = page.list_ids()
    page.select_finding(ids[1])
    measured_width = page.get_text("#measured-width")
    browser.press_keys("g0,1 mm")
    page.click_element("#review [name=accepted]")
    browser.wait_for_text("#totals", "CS1")
    assert (page.list_ids(), page.get_selected_id()) == (ids, ids[2])

    browser.press_keys(f"g1001{Keys.ENTER}")
    assert "above 0 and at most 1000 mm" in page.get_text("#gauge-error")
    page.select_finding(ids[0])
    assert page.get_selected_id() == ids[2]
    browser.press_keys(f"{Keys.ESCAPE}nnot this{Keys.ESCAPE}")
    page.click_element("#grade-buttons [value=CS4]")
    browser.press_keys(f"n{NOTE_WITH_HTML}")
    browser.refresh()
    browser.wait_for_text("#notes", NOTE_WITH_HTML)
    page.wait_until_saved()
    assert page.list_ids()[:: len(ids) - 1] == [ids[2], ids[1]]
    page.select_finding(ids[1])
    assert [page.get_text(f"#{name}") for name in ("measured-width", "entered-width", "entered-grade")] == [
        measured_width,
        "0.1 mm",
        "Good (CS1), by gauge",
    ]
    gauged, graded = map(read_findings(output_directory).get, ids[1:3])
    assert (gauged.decision, gauged.gauge_mm, gauged.severity.state) == ("accepted", 0.1, "CS1")
    assert (graded.review.note, graded.gauge_mm, graded.severity.state) == (NOTE_WITH_HTML, None, "CS4")


def test_two_reviewers_keep_their_own_fields(url, output_directory, browser):
    first_page, first_handle = DashboardPage(browser, url, "Ana"), browser.current_window_handle
    finding_id = first_page.list_ids()[0]
    browser.press_keys(f"jnfirst{Keys.ENTER}a")
    first_page.wait_until_saved()
    browser.switch_to.new_window("tab")
    second_page = DashboardPage(browser, url.replace("127.0.0.1", "localhost"), "Ben")
    browser.press_keys(f"jnsecond{Keys.ENTER}")
    second_page.wait_until_saved()
    assert "Accepted by Ana" in second_page.get_text("#decision-credit")
    second_page.click_element("#review [name=accepted]")
    second_page.wait_until_saved()
    browser.switch_to.window(first_handle)
    first_page.select_finding(finding_id)
    browser.wait_for_text("#notes", "Ben")
    review = read_findings(output_directory)[finding_id].review
    assert review.decision == "accepted"
    assert [(note.reviewer, note.text) for note in review.notes] == [("Ana", "first"), ("Ben", "second")]


def test_edits_survive_a_daemon_restart_a_reload_and_a_server_restart(output_directory, browser):
    port, source = find_free_port(), make_unreachable_url()
    with start_daemon(output_directory, source) as daemon, start_dashboard(daemon.endpoint, port=port) as url:
        page = DashboardPage(browser, url, "inspector")
        browser.wait_for_text(".source .alert", "No video from the drone")
        ids = page.list_ids()
        daemon.stop()
        browser.press_keys("jaaa")
        browser.refresh()
        browser.wait_until(lambda: page.list_ids(".pending.accepted") == ids[:3])
        assert page.get_text("#save-state") == "3 pending"
    browser.wait_for_text("#offline", "server does not answer")
    browser.press_keys("r")
    with start_daemon(output_directory, source) as daemon, start_dashboard(daemon.endpoint, port=port):
        page.wait_until_saved()
        page.wait_for_image()
        assert (page.list_ids(), page.get_selected_id()) == (ids, ids[4])
    assert read_decisions(output_directory, ids[:4]) == ["accepted"] * 3 + ["rejected"]
    assert sum(event.type == "review" for event in read_stored_events(output_directory)) == 4


def test_filters_survive_a_reload_and_limit_a_decision_on_many(url, output_directory, browser):
    page, findings = DashboardPage(browser, url, "inspector"), read_findings(output_directory)
    ids, lengths_mm = page.list_ids(), sorted(finding.crack.length_mm for finding in findings.values())
    long_ids = [key for key in ids if findings[key].crack.length_mm >= lengths_mm[2]]
    page.click_element("#toggle-filters")
    for name, text, expected_ids in [
        ("min_width", "1 in", []),
        ("max_width", "0,01", []),
        ("max_score", "1%", []),
        ("min_score", "many", ids),
        ("text", f"#{findings[ids[3]].number}", ids[3:4]),
    ]:
        page.fill_field(f"[name={name}]", text)
        assert page.list_ids() == expected_ids
        page.click_element("#clear-filters")
    page.choose_option("[name=file]", "right.png")
    assert 0 < len(page.list_ids()) < len(ids)
    page.click_element("#clear-filters")
    page.choose_option("[name=surface]", findings[ids[0]].geometries[0].surface)
    page.fill_field("[name=min_length]", f"{(lengths_mm[2] - 0.01) / 10:.4f} cm".replace(".", ","))
    browser.refresh()
    browser.wait_until(lambda: page.list_ids() == long_ids)
    page.click_element("#check-all")
    page.click_element("#bulk-bar [name=rejected]")
    page.wait_until_saved()
    assert read_decisions(output_directory, ids) == ["rejected" if key in long_ids else "unreviewed" for key in ids]
    page.click_element("#undo")
    page.wait_until_saved()
    assert set(read_decisions(output_directory, ids)) == {"unreviewed"}


def test_mosaic_selects_measures_splits_merges_and_draws(url, output_directory, browser):
    page, findings = DashboardPage(browser, url, "inspector"), read_findings(output_directory)
    ids = page.list_ids()
    first, second = findings[ids[0]], findings[ids[1]]
    page.wait_for_image()
    page.click_image(get_middle_point(second).tolist())
    assert page.get_selected_id() == ids[1]

    browser.press_keys("l")
    page.click_image((100, 450), (1100, 450))
    assert float(page.get_text(".ruler-label").removesuffix(" mm")) == pytest.approx(200, abs=1.5)

    browser.press_keys("s")
    page.click_image(*((get_middle_point(second) + offset).tolist() for offset in ((-40, 0), (40, 0))))
    browser.press_keys(Keys.ENTER)
    browser.wait_for_text("#toast", "Split off finding 6")
    parts = list(map(read_findings(output_directory).get, (page.get_selected_id(), ids[1])))
    assert [part.crack.length_mm for part in parts] == [pytest.approx(second.crack.length_mm / 2, rel=0.15)] * 2

    page.select_finding(ids[0])
    page.click_element("#review [name=merge]")
    page.tick_finding(ids[2])
    page.click_element("#bulk-bar [name=merge]")
    browser.wait_for_element("#findings .removed")
    assert page.list_ids() == [*ids[:2], parts[0].crack.id, *ids[2:]]
    merged = read_findings(output_directory)[page.get_selected_id()]
    assert merged.crack.length_mm == pytest.approx(first.crack.length_mm + findings[ids[2]].crack.length_mm, rel=0.05)

    browser.press_keys("wd")
    page.click_image((1100, 100), (1100, 250), (1100, 400))
    page.click_element("#tool-prompt [name=finish]")
    browser.wait_for_text("#shape-changes", "Drawn by inspector")
    drawn = read_findings(output_directory)[page.get_selected_id()]
    assert (drawn.number, drawn.crack.length_mm) == (7, pytest.approx(60, rel=0.15))
    assert browser.read_console_errors() == []


def test_finding_opens_in_each_of_its_frames_at_every_screen_size(url, output_directory, browser):
    finding = next(finding for finding in read_findings(output_directory).values() if len(finding.views) > 1)
    page = DashboardPage(browser, url)
    for width, height in ((390, 780), (780, 390), (820, 1180), (1024, 768)):
        page.emulate_device(width, height)
        browser.press_keys(Keys.ESCAPE)
        page.fill_field("[name=text]", str(finding.number))
        page.select_finding(finding.crack.id)
        page.wait_for_image()
        assert all(map(page.is_uncovered, ("#review [name=accepted]", "#viewer", "#open-report", "#measured-width")))
        assert browser.execute_script("return document.documentElement.scrollWidth") == width
    browser.wait_for_element("#viewer .leaflet-overlay-pane path")
    browser.press_keys("o")
    assert browser.select_all("#viewer .leaflet-overlay-pane path") == []
    browser.press_keys("v")
    browser.wait_for_text("#image-choice :checked", "View 2 of 2")


def test_crack_that_continues_beyond_its_crop_is_marked_along_its_whole_length(browser, tmp_path):
    masks = [draw_line_mask((160, 100), (160, 140))] * 2
    centrelines = [[(160.0, 100.0), (160.0, 140.0)]], [[(160.0, 5.0), (160.0, 100.0), (160.0, 140.0), (160.0, 235.0)]]
    fields = ({"centreline": centreline} for centreline in centrelines)
    cracks = store_photo(tmp_path / "out", write_noise_photo(tmp_path / "wall.png"), masks, *fields)
    with start_dashboard(tmp_path / "out") as url:
        page = DashboardPage(browser, url)
        page.select_finding(cracks[0].id)
        browser.wait_for_element("#viewer .leaflet-image-layer")
        assert not browser.select_all(".uncropped-centreline")
        page.select_finding(cracks[1].id)
        assert browser.wait_for_element(".uncropped-centreline").get_attribute("d").count("M") == 2


def test_page_follows_the_configured_units_unless_the_details_override_them(output_directory, browser):
    ReportSettings(ReportConfig(units="in")).save(output_directory)
    with start_dashboard(output_directory) as url:
        page = DashboardPage(browser, url, "inspector")
        browser.press_keys(f"jg1/64 in{Keys.ENTER}")
        page.wait_until_saved()
        page.wait_for_image()
        browser.wait_for_text("#detail-fields", " in")
        assert page.get_text("#entered-width") == "0.01563 in"
        assert not re.search(r"\bmm\b", page.get_text("main"))
        page.click_element("#toggle-filters")
        page.fill_field("[name=max_width]", "0.02")  # 0.51 mm, which only the gauge reading is below.
        browser.wait_until(lambda: page.list_ids() == [page.get_selected_id()])

        page.click_element("#open-report")
        page.choose_option("[name=units]", "mm")
        page.click_element("#report-form [name=close]")
        for selector in ("#measured-width", "#entered-width", "#detail-fields", "#viewer .scale-bar"):
            browser.wait_for_text(selector, " mm")
        assert browser.read_console_errors() == []


def test_report_details_and_logo_reach_the_downloads(url, output_directory, browser, tmp_path):
    Image.new("RGB", (3000, 1000), "navy").save(tmp_path / "logo.webp")
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    page = DashboardPage(browser, url, "inspector")
    page.click_element("#open-report")
    browser.wait_for_element("[name=logo]").send_keys(str(tmp_path / "logo.webp"))
    browser.wait_until(lambda: browser.wait_for_element("#logo-preview").get_property("naturalWidth") == 1000)
    page.fill_field("[name=client]", "Harbour <b>& Sons")
    page.click_element("#downloads [value='report.html']")
    browser.wait_until((tmp_path / "report.html").exists)
    assert "Harbour &lt;b&gt;&amp; Sons" in (tmp_path / "report.html").read_text()
    page.click_element("#downloads [value='report.pdf']")
    browser.wait_until((tmp_path / "report.pdf").exists)
    assert (tmp_path / "report.pdf").read_bytes().startswith(b"%PDF")
    assert read_snapshot(output_directory).details.logo_sha256
    page.choose_option("[name=units]", "in")
    page.click_element("#report-form [name=close]")
    page.wait_until_saved()
    browser.press_keys(f"jg0.06{Keys.ENTER}")
    assert "0.06 in or 0.06 mm" in page.get_text("#gauge-error")
    run_command("export", output_directory)
    assert fetch_url(f"{url}daemons/0/exports/cracks.csv")[1].encode() == (output_directory / "cracks.csv").read_bytes()


def test_redo_follows_an_undo_from_before_the_page_was_loaded(url, output_directory, browser):
    page = DashboardPage(browser, url, "Ann")
    ids = page.list_ids()[:2]
    page.select_finding(ids[0])
    browser.press_keys("r")
    page.wait_until_saved()
    browser.refresh()
    page.select_finding(ids[1])
    for keys, expected in (
        ("auuy", ["rejected", "unreviewed"]),
        ("u", ["unreviewed"] * 2),
        ("yy", ["rejected", "accepted"]),
    ):
        browser.press_keys(keys)
        page.wait_until_saved()
        assert read_decisions(output_directory, ids) == expected


def test_ticking_all_omits_a_finding_that_no_longer_matches_the_filter(url, output_directory, browser):
    page = DashboardPage(browser, url, "Ann")
    ids = page.list_ids()
    browser.execute_script("const form = document.forms.filters; form.decision.value = 'unreviewed'; form.onchange()")
    page.select_finding(ids[0])
    browser.press_keys("a")
    page.click_element("#check-all")
    browser.press_keys("r")
    page.wait_until_saved()
    assert read_decisions(output_directory, ids) == ["accepted", *["rejected"] * (len(ids) - 1)]


def test_merge_first_saves_the_typed_gauge_reading_which_can_then_be_entered_for_the_whole(
    url, output_directory, browser
):
    page = DashboardPage(browser, url, "Ann")
    ids = page.list_ids()[:2]
    for finding_id in ids:
        page.tick_finding(finding_id)
    page.select_finding(ids[1])
    browser.press_keys("g0.001")
    page.click_element("#bulk-bar [name=merge]")
    browser.wait_for_text("#entered-width", "on one part")
    browser.press_keys("g0.001" + Keys.ENTER)
    page.wait_until_saved()
    assert read_findings(output_directory)[ids[0]].gauge_mm == 0.001
    page.click_element("#review [name=separate]")
    browser.wait_for_text("#toast", "Separated finding")


def test_line_break_or_composition_in_a_note_does_not_turn_the_rest_into_shortcuts(url, output_directory, browser):
    page = DashboardPage(browser, url, "inspector")
    ids = page.list_ids()
    browser.press_keys("jnfirst")
    ActionChains(browser).key_down(Keys.SHIFT).send_keys(Keys.ENTER).key_up(Keys.SHIFT).perform()
    browser.press_keys("rust")
    browser.execute_cdp_cmd("Input.imeSetComposition", {"text": "さび", "selectionStart": 2, "selectionEnd": 2})
    browser.execute_cdp_cmd("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    browser.execute_cdp_cmd("Input.insertText", {"text": "錆"})
    browser.press_keys(f" area{Keys.ENTER}")
    page.wait_until_saved()
    assert set(read_decisions(output_directory, ids)) == {"unreviewed"}
    assert read_findings(output_directory)[ids[0]].review.note == page.get_text("#notes p") == "first\nrust錆 area"


def test_unsaved_drawing_is_kept_when_another_image_or_tool_is_chosen(url, output_directory, browser):
    finding = next(finding for finding in read_findings(output_directory).values() if len(finding.views) > 1)
    page = DashboardPage(browser, url, "inspector")
    page.select_finding(finding.crack.id)
    page.wait_for_image()
    browser.press_keys("wd")
    page.click_image((30, 100), (30, 400))
    browser.press_keys("vmls")
    assert page.get_text("#toast") == "Save or cancel the drawing first."
    assert page.get_text("#image-choice :checked").startswith("View 1 of 2")
    browser.press_keys(Keys.ENTER)
    browser.wait_for_text("#shape-changes", "Drawn by inspector")
    assert read_findings(output_directory)[page.get_selected_id()].crack.length_mm == pytest.approx(60, rel=0.15)


def test_warning_about_a_missing_original_stays_for_each_finding_of_the_frame(browser, tmp_path):
    masks = [draw_line_mask((x, 100), (x, 140)) for x in (100, 200)]
    cracks = store_photo(tmp_path / "out", write_noise_photo(tmp_path / "wall.png"), masks)
    (tmp_path / "wall.png").unlink()
    with start_dashboard(tmp_path / "out") as url:
        page = DashboardPage(browser, url)
        for crack in cracks:
            page.select_finding(crack.id)
            browser.wait_for_text("#detail-fields", crack.id[:8])
            page.wait_for_image()
            assert "The original is not available" in page.get_text("#viewer-message")


def test_crack_at_an_edge_of_the_view_has_its_number_inside_the_view(url, browser):
    DashboardPage(browser, url).wait_for_image()
    script = """
        const resolve = arguments[0];
        Promise.all(['viewer.js', 'crack-layer.js'].map((name) => import(new URL(name, location)))).then((modules) => {
            const [{ map }, { CrackLayer }] = modules;
            const { x: width, y: height } = map.getSize();
            const toPoint = (point) => Object.values(map.containerPointToLatLng(point)).reverse();
            const lines = { 1001: [[width - 5, 200], [width - 5, 300]], 1002: [[200, 5], [300, 5]] };
            const isInsideByLabel = {};
            CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
                isInsideByLabel[text] = x + this.measureText(text).width < width && y > 7 && y < height;
            };
            const cracks = Object.entries(lines).map(([key, line]) => [key, [line.map(toPoint)]]);
            new CrackLayer(map, (key) => ({ colour: 'red', label: key, hasLine: true })).setCracks(cracks);
            resolve(isInsideByLabel);
        });
    """
    assert browser.execute_async_script(script) == {"1001": True, "1002": True}


def test_download_says_that_pending_changes_need_a_name(url, browser):
    page = DashboardPage(browser, url)
    browser.press_keys(f"ja{Keys.ESCAPE}")
    page.click_element("#open-report")
    page.click_element("#downloads [value='cracks.csv']")
    browser.wait_for_text("#report-error", "cracks.csv was not made: some changes need your name")


@pytest.mark.parametrize("keys", ["0102", "010226"])
def test_incomplete_inspection_date_is_reported_on_download_and_on_closing(url, browser, keys):
    page = DashboardPage(browser, url, "inspector")
    page.click_element("#open-report")
    browser.wait_for_element("[name=inspection_date]").send_keys(keys)
    page.click_element("#downloads [value='cracks.csv']")
    assert "The inspection date was not saved" in page.get_text("#report-error")
    browser.wait_for_element("[name=inspection_date]").send_keys(keys)
    page.click_element("#report-form [name=close]")
    browser.wait_for_text("#toast", "The inspection date was not saved")
