"""The findings with several views are measured once, and again only if their inputs change."""

import pytest

from streamer.config import SurveyConfig
from streamer.results.crack_shape import ShapeMeasurer
from streamer.store.registration_cache import REGISTRATION_FILE
from tests.mapping.survey_store import read_snapshot, store_photos, store_review
from tests.mapping.test_findings import PHOTOS


def test_cached_finding_is_not_measured_again_and_gets_its_latest_review(tmp_path, monkeypatch):
    store_photos(tmp_path, PHOTOS)
    expected_cracks = [finding.crack for finding in read_snapshot(tmp_path).findings]
    monkeypatch.setattr(ShapeMeasurer, "measure_finding", lambda *arguments: pytest.fail("measured again"))
    store_review(tmp_path, expected_cracks[0].id, decision="accepted")
    findings = read_snapshot(tmp_path).findings
    assert [finding.crack for finding in findings] == expected_cracks
    assert [(finding.decision, len(finding.views)) for finding in findings] == [("accepted", 4), ("unreviewed", 2)]


def test_cached_finding_follows_the_scale_of_its_surface(tmp_path):
    store_photos(tmp_path, PHOTOS, SurveyConfig())
    assert [finding.crack.length_mm for finding in read_snapshot(tmp_path).findings] == [None, None]
    store_photos(tmp_path, {"photo0": PHOTOS["photo0"]}, survey=SurveyConfig(mm_per_px=0.5))
    findings = read_snapshot(tmp_path).findings
    assert [finding.crack.mm_per_px for finding in findings] == pytest.approx([0.5, 0.5], rel=0.02)
    (tmp_path / REGISTRATION_FILE).unlink()
    for finding, expected in zip(findings, read_snapshot(tmp_path).findings, strict=True):
        assert finding.crack.length_mm == pytest.approx(expected.crack.length_mm, rel=0.01)
