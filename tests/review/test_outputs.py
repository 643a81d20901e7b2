"""What the tables, the drawing, the Python API and the sockets show after a review."""

import gzip
import json
import threading
from collections import Counter
from contextlib import closing

import jsonschema
import pyexcel
import pyogrio.raw
import pytest

import streamer
from streamer.config import Config
from streamer.daemon.service import Daemon
from streamer.daemon.settings import DaemonSettings
from streamer.errors import InputError
from streamer.events import encode
from streamer.messaging.client import send_request
from streamer.messaging.requests import EditRequest, EvidenceRequest, ExportRequest, FindingsRequest
from streamer.messaging.sockets import find_free_endpoint
from tests.support.released import RELEASE_DIRECTORY
from tests.support.reviewing import CRACKS, open_review_client

NOTE = '=HYPERLINK("x"), 0,4 mm; "rust" é\n- spalling'


@pytest.fixture
def findings(output_directory):
    with open_review_client(output_directory) as client:
        client.merge("left", "right")
        client.split("top", [(280, 0), (280, 120)])
        client.draw(CRACKS["missed"], reviewer="Bob")
        client.edit("top:1", gauge_mm=2.5, reviewer="Bob", add_note="damp")
        client.edit("top:1", decision="accepted")
        client.edit("top:0", grade="CS4", add_note=NOTE)
        return client.read_findings()


def read_sheet(path):
    return pyexcel.get_records(file_name=str(path), encoding="utf-8-sig")


def read_layer(path):
    """Return the attributes of each feature, as GDAL reads them."""
    metadata, _, _, columns = pyogrio.raw.read(path, datetime_as_string=True)
    return [dict(zip(metadata["fields"], values, strict=True)) for values in zip(*columns, strict=True)]


def test_exports_show_measured_and_entered_values(output_directory, findings):
    streamer.open_results(output_directory).export(coco=True)
    rows = {row["number"]: row for row in read_sheet(output_directory / "cracks.csv")}
    graded, gauged, drawn, merged = (rows[findings[name].number] for name in ("top:0", "top:1", "missed", "left+right"))
    assert list(rows.values())[:2] == [graded, gauged]
    assert (graded["grade"], graded["grade_source"], graded["note"]) == ("CS4", "reviewer", f"'{NOTE}")
    assert (gauged["grade"], gauged["measured_grade"], gauged["effective_width_mm"]) == ("CS3", "CS2", 2.5)
    assert (gauged["reviewer"], gauged["gauge_by"], gauged["note"]) == ("Ann", "Bob", "Bob: damp")
    assert gauged["graded_width_mm"] == findings["top:1"].crack.graded_width_mm
    assert drawn["shape_changes"].startswith("drawn by Bob at 20")
    assert merged["shape_changes"].startswith("merged with ")
    lengths_mm = Counter()
    for row in rows.values():
        lengths_mm[row["grade"]] += row["length_mm"]
    summary = {row["grade"]: row["length_mm"] for row in read_sheet(output_directory / "summary.csv")}
    assert summary == pytest.approx(lengths_mm, abs=0.1)
    features = read_layer(output_directory / "cracks.geojson")
    assert [(item["number"], item["grade"]) for item in features] == [(key, row["grade"]) for key, row in rows.items()]
    assert features[0]["note"] == NOTE
    entities = read_layer(output_directory / "cracks.dxf")
    assert {item["Layer"] for item in entities} == {"NUMBERS", "TITLES", *(f"CRACKS_{grade}" for grade in summary)}
    assert sorted(int(item["Text"]) for item in entities if item["Layer"] == "NUMBERS") == sorted(rows)
    coco = json.loads((output_directory / "coco/annotations/instances_default.json").read_text())
    assert len(coco["annotations"]) == 2 * 3 + 1  # The drawn crack has one view.


def test_python_api_has_the_entered_values_beside_the_measured_ones(output_directory, findings):
    results = {finding.number: finding for finding in streamer.open_results(output_directory).findings}
    gauged, part = (results[findings[name].number] for name in ("top:1", "top:0"))
    assert (gauged.grade, gauged.grade_source, gauged.graded_width_mm) == ("CS3", "gauge", 2.5)
    assert gauged.measured == findings["top:1"].crack
    assert 0 < part.read_mask().sum() < 0.7 * gauged.read_mask().sum()
    assert results[findings["missed"].number].drawn_by.reviewer == "Bob"


def test_daemon_serves_actions_and_exports_and_its_events_fit_the_released_schema(output_directory, findings):
    def request_json(request):
        return json.loads(send_request(endpoint, None, request, 60)[0])

    def export_file(name):
        return send_request(endpoint, None, ExportRequest(name), 60)[1]

    endpoint, part = find_free_endpoint(), findings["top:0"]
    settings = DaemonSettings(Config(out=str(output_directory), publish=endpoint), {}, {})
    validator = jsonschema.Draft202012Validator(
        json.loads(gzip.decompress((RELEASE_DIRECTORY / "schema.json.gz").read_bytes()))
    )
    with (
        closing(Daemon(settings, threading.Event(), paced=False)) as daemon,
        streamer.subscribe(endpoint, after=0, timeout_s=60) as subscription,
    ):
        daemon.wait_for_subscribers(1)
        last_seq = json.loads(export_file("inspection.json"))["last_seq"]
        reply = request_json(EditRequest(request_id="1", reviewer="Cy", finding_ids=[part.crack.id], grade="CS1"))
        assert request_json(FindingsRequest(last_seq))["findings"] == reply["findings"]
        for _, event in zip(range(reply["last_seq"]), subscription, strict=False):
            validator.validate(json.loads(encode(event)))
        assert (event.crack_id, event.changed_fields, event.crack.severity.state) == (part.crack.id, ["grade"], "CS1")
        assert request_json(EvidenceRequest(part.crack.evidence_id))["outline"]
        assert b"CS1" in export_file("summary.csv")
        assert export_file(f"surfaces/{part.geometries[0].surface}.jpg").startswith(b"\xff\xd8")
        assert export_file("report.pdf").startswith(b"%PDF")
        for name in ("store.sqlite3", "surfaces/unknown.jpg", "logo"):
            with pytest.raises(InputError, match=r"must be one of|no surface|no logo"):
                export_file(name)


def test_appendix_states_the_applied_scale_and_the_thresholds_for_photos(output_directory):
    html = (output_directory / "report.html").read_text()
    assert "0.1 mm per pixel, ± 2% at most, from the stated value, in 2 inputs" in html
    assert "For photos" in html
