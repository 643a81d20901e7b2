"""Actions on the findings of videos, live streams and distorted photos. A threshold replaces the detector."""

from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace

from streamer.config import SurveyConfig
from streamer.inspection.geometry import convert_to_points, find_nearest
from streamer.mapping.nodes import convert_to_keyframe_pixels
from streamer.sources.telemetry.lens import LensModel
from streamer.sources.telemetry.telemetry import Telemetry
from streamer.store.reader import StoreReader
from streamer.store.store import EventRecord, Store
from tests.inspection.inspector_harness import detect_by_threshold, generate_crack
from tests.mapping.survey_store import PHOTO_WH, crop_photo, generate_wall, read_snapshot, store_pass, store_photos
from tests.mapping.test_findings import LONG_CRACK, iter_pan_frames
from tests.support.reviewing import open_review_client

MISSED_CRACK = generate_crack(450 + 230j, 700 + 250j, width_px=5, seed=2)
WALL = generate_wall([LONG_CRACK, MISSED_CRACK])


def detect_upper_cracks(luma):
    return detect_by_threshold(np.where(np.arange(len(luma))[:, None] < 180, luma, np.uint8(165)))


def test_split_and_drawing_survive_an_analysis_that_selects_other_keyframes(tmp_path, monkeypatch):
    def analyse_video(mm_per_px):
        with closing(Store(tmp_path)) as store:
            frames = iter_pan_frames(WALL, range(0, 601, 12))
            store_pass(store, "video", frames, SurveyConfig(mm_per_px), detect_upper_cracks)
            store.mark_complete()
        return read_snapshot(tmp_path)

    snapshot = analyse_video(0.25)
    surface = snapshot.surfaces[0].name
    with open_review_client(tmp_path) as client:
        client.send("split", finding_id=snapshot.findings[0].crack.id, surface=surface, points=[(400, 0), (400, 99)])
        (drawn,) = client.send("draw", surface=surface, centreline=[[(450, 230), (700, 250)]]).findings
    assert drawn.crack.width_px == pytest.approx(5, abs=0.7)
    expected = {item.number: 2 * item.crack.length_mm for item in read_snapshot(tmp_path).findings}
    monkeypatch.setattr("streamer.inspection.keyframe_selector._MIN_VIEW_CHANGE", 0.22)
    snapshot = analyse_video(0.5)
    assert {item.number: item.crack.length_mm for item in snapshot.findings} == pytest.approx(expected, rel=0.06)
    (surface,) = snapshot.surfaces
    assert any(snapshot.passes[posed.pass_id].is_superseded for posed in surface.keyframes)


def test_drawing_on_a_distorted_photo_is_stored_in_the_pixels_of_the_original(tmp_path):
    lens = LensModel(
        size_wh=PHOTO_WH, affine_px=(400, 0, 0, 400), principal_point_xy=(200, 150), radial_coefficients=(-0.2,)
    )
    store_photos(
        tmp_path, {"a": crop_photo(WALL, 350)}, detect_cracks=detect_upper_cracks, telemetry=Telemetry(lens=lens)
    )
    (posed,), points = read_snapshot(tmp_path).surfaces[0].keyframes, MISSED_CRACK.points - 350
    line = convert_to_keyframe_pixels(posed.keyframe, points[[0, -1]]).tolist()
    with open_review_client(tmp_path) as client:
        (drawn,) = client.send("draw", keyframe_id=posed.id, centreline=[line]).findings
    dense_points = np.interp(np.linspace(0, len(points) - 1, 1000), np.arange(len(points)), points)
    assert np.median(find_nearest(dense_points, convert_to_points(np.array(drawn.crack.centreline[0])))[1]) < 1.5
    assert drawn.crack.width_px == pytest.approx(5, abs=1)


def test_edits_during_a_live_run_need_no_snapshot_and_are_joined_when_the_crack_is_recognised(tmp_path, monkeypatch):
    with open_review_client(tmp_path) as client:
        store = client.store
        first = store_pass(store, "drone", iter_pan_frames(WALL[:170], [0] * 12), is_stream=True)[-1]
        client.send("edit", finding_ids=[first.id], decision="accepted", add_note="first view")
        # The cached state has the second pass, but not yet its crack.
        records = []
        with monkeypatch.context() as patch:
            patch.setattr(store, "commit_records", records.extend)
            frames = iter_pan_frames(WALL[:170], [150] * 12)
            second = store_pass(store, "drone", frames, is_stream=True, is_open=True)[-1]
        store.commit_records(records[:1])
        client.service.cache.refresh_state()
        store.commit_records(records[1:])
        with monkeypatch.context() as patch:
            patch.delattr(StoreReader, "read_inspection")
            client.send("edit", "Bob", finding_ids=[second.id], add_note="second view")
            store.commit_records([EventRecord(replace(second, score=0.5))])
            assert client.send("edit", "Bob", finding_ids=[second.id], gauge_mm=2).findings[0].crack.score == 0.5
            client.send("edit", finding_ids=[first.id], crack_type="mesh")
        (finding,) = read_snapshot(tmp_path).findings
        assert (finding.number, finding.decision, finding.review.gauge_mm) == (1, "accepted", 2)
        assert finding.review.note == "first view\nsecond view"
        client.service.cache.refresh_state()
        client.send("edit", finding_ids=[second.id], decision="rejected", gauge_mm=None)
    (finding,) = read_snapshot(tmp_path).findings
    assert (finding.decision, finding.review.gauge_mm, len(finding.review.notes)) == ("rejected", None, 2)


def detect_nothing(luma):
    return detect_by_threshold(np.full_like(luma, 165))


def test_review_stays_on_one_finding_when_a_new_analysis_loses_its_views(tmp_path):
    photos = {"a": crop_photo(WALL, 0), "b": crop_photo(WALL, 100)}
    store_photos(tmp_path, photos, detect_cracks=detect_upper_cracks)
    with open_review_client(tmp_path) as client:
        client.send("edit", finding_ids=[read_snapshot(tmp_path).findings[0].crack.id], add_note="damp")
    for name, image in photos.items():
        store_photos(tmp_path, {name: image}, detect_cracks=detect_nothing)
        assert [(item.number, item.review.note) for item in read_snapshot(tmp_path).findings] == [(1, "damp")]


def test_review_of_a_split_part_is_kept_when_a_new_analysis_loses_the_crack(tmp_path):
    store_photos(tmp_path, photos := {"a": crop_photo(WALL, 0)}, detect_cracks=detect_upper_cracks)
    with open_review_client(tmp_path) as client:
        crack_id = read_snapshot(tmp_path).findings[0].crack.id
        part = client.send("split", finding_id=crack_id, surface="a", points=[(150, 0), (150, 9)]).findings[0]
        client.send("edit", finding_ids=[part.crack.id], decision="accepted", add_note="damp")
    store_photos(tmp_path, photos, detect_cracks=detect_nothing)
    assert [(item.decision, item.review.note) for item in read_snapshot(tmp_path).findings] == [("accepted", "damp")]
