"""One finding for each physical crack, with the sizes of its views' union and their reviews."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import cv2
import numpy as np
import pytest

import streamer
from streamer.batch.removal import remove_inputs
from streamer.config import SurveyConfig
from streamer.mapping.homography import transform_points
from streamer.sources.source import Frame, FrameBuffer
from streamer.sources.telemetry.telemetry import Telemetry
from streamer.store.registration_cache import REGISTRATION_FILE
from streamer.store.store import Store
from streamer.synthetic.ground_truth import draw_cracks
from streamer.synthetic.surfaces import generate_concrete
from streamer.synthetic.survey import Pier, SurveyCamera
from tests.inspection.inspector_harness import detect_by_threshold, generate_crack, render_oblique_view
from tests.mapping.survey_store import (
    PHOTO_WH,
    crop_photo,
    generate_wall,
    read_snapshot,
    store_pass,
    store_photos,
    store_review,
)

LONG_CRACK = generate_crack(60 + 80j, 940 + 110j, width_px=6)
SHORT_CRACK = generate_crack(450 + 190j, 560 + 260j, seed=1)
WALL = generate_wall([LONG_CRACK, SHORT_CRACK])
PHOTOS = {f"photo{left}": crop_photo(WALL, left) for left in (0, 200, 400, 600)}


def get_longest(snapshot):
    return max(snapshot.findings, key=lambda finding: finding.crack.length_px)


def iter_pan_frames(wall, lefts):
    return (Frame(index, FrameBuffer(crop_photo(wall, left)), index / 10) for index, left in enumerate(lefts))


def test_overlapping_photos_give_the_findings_of_the_whole_wall(tmp_path):
    store_photos(tmp_path / "whole", {"wall": WALL})
    store_photos(tmp_path / "survey", PHOTOS)
    whole, survey = read_snapshot(tmp_path / "whole"), read_snapshot(tmp_path / "survey")
    assert [len(finding.views) for finding in survey.findings] == [4, 2]
    for finding, expected in zip(survey.findings, whole.findings, strict=True):
        assert finding.crack.length_mm == pytest.approx(expected.crack.length_mm, rel=0.05)
        assert finding.crack.width_mm == pytest.approx(expected.crack.width_mm, rel=0.05)
        assert finding.crack.id == finding.views[0].crack.id
        assert {survey.mergers[view.crack.id] for view in finding.views[1:]} == {finding.crack.id}
        assert finding.crack.evidence_id in {view.crack.evidence_id for view in finding.views}
    (surface,), (geometry,) = survey.surfaces, get_longest(survey).geometries
    points_xy = np.array([point for segment in geometry.segments for point in segment.centreline])
    wall_xy = transform_points(np.linalg.inv(surface.keyframes[0].matrix), points_xy)
    assert np.abs(wall_xy @ (1, 1j) - LONG_CRACK.points[:, None]).min(axis=0).max() < 12


@pytest.mark.parametrize(("face_count", "photo_count"), [(360, 14), (4, 16)], ids=["cylinder", "square"])
def test_photos_around_a_pier_give_the_findings_of_its_unrolled_surface(tmp_path, face_count, photo_count):
    cracks = [generate_crack(left + 90j, left + 330 + 210j, seed=seed) for seed, left in enumerate((120, 720, 1400))]
    pier, camera = Pier(generate_wall(cracks, (2000, 300)), face_count), SurveyCamera(PHOTO_WH, 500)
    azimuths_deg = np.linspace(0, 360, photo_count, endpoint=False)
    store_photos(tmp_path / "whole", {"wall": pier.wall})
    store_photos(tmp_path / "orbit", {f"at{angle:.0f}": pier.render_view(camera, angle, 150) for angle in azimuths_deg})
    whole, snapshot = read_snapshot(tmp_path / "whole"), read_snapshot(tmp_path / "orbit")
    expected_mm, lengths_mm = (
        sorted(finding.crack.length_mm for finding in item.findings) for item in (whole, snapshot)
    )
    assert len(lengths_mm) == len(cracks)
    assert sum(lengths_mm) == pytest.approx(sum(expected_mm), rel=0.08)
    assert all(surface.adjacent_surfaces for surface in snapshot.surfaces)


def test_width_comes_from_the_sharper_photo(tmp_path):
    sharp = PHOTOS["photo0"]
    store_photos(tmp_path, {"blurred": cv2.GaussianBlur(sharp, (0, 0), 1.5), "sharp": sharp})
    (finding,) = read_snapshot(tmp_path).findings
    assert finding.crack.source == "sharp"
    assert finding.crack.width_mm == pytest.approx(finding.views[1].crack.width_mm, rel=0.01)


@pytest.mark.parametrize("noise", [0, 7])
def test_same_texture_with_other_cracks_is_another_surface(tmp_path, noise):
    cracks = [generate_crack(40 + 40j, 360 + 260j), generate_crack(40 + 260j, 360 + 40j, seed=1)]
    rng = np.random.default_rng(0)
    for index, crack in enumerate(cracks):
        photo = crop_photo(generate_wall([crack]), 0) + rng.normal(0, noise, PHOTO_WH[::-1])
        store_photos(tmp_path, {f"panel{index}": np.clip(photo, 0, 255).astype(np.uint8)})
    snapshot = read_snapshot(tmp_path)
    assert (len(snapshot.surfaces), len(snapshot.findings)) == (2, 2)


def test_parallel_cracks_stay_separate(tmp_path):
    wall = generate_wall([LONG_CRACK, replace(LONG_CRACK, points=LONG_CRACK.points + 45j)])
    store_photos(tmp_path, {f"photo{left}": crop_photo(wall, left) for left in (0, 200)})
    assert [len(finding.views) for finding in read_snapshot(tmp_path).findings] == [2, 2]


def test_detection_that_other_photos_contradict_is_unconfirmed_unless_reviewed(tmp_path):
    def detect_long_crack(luma):
        detections = detect_by_threshold(luma)
        return replace(detections, cracks=[max(detections.cracks, key=lambda crack: len(crack.pixels_xy))])

    store_photos(tmp_path, {"first": crop_photo(WALL, 300)})
    store_photos(
        tmp_path, {f"photo{left}": crop_photo(WALL, left) for left in (250, 350)}, detect_cracks=detect_long_crack
    )
    snapshot = read_snapshot(tmp_path)
    assert (len(snapshot.findings), len(snapshot.unconfirmed_views)) == (1, 1)
    store_review(tmp_path, snapshot.unconfirmed_views[0].crack.id, decision="accepted")
    assert sorted(finding.decision for finding in read_snapshot(tmp_path).findings) == ["accepted", "unreviewed"]


def test_crack_that_the_other_photos_do_not_contain_is_kept(tmp_path):
    earlier_wall = generate_wall([LONG_CRACK])
    photos = {f"photo{left}": crop_photo(earlier_wall, left) for left in (250, 350)}
    store_photos(tmp_path, photos | {"later": crop_photo(WALL, 300)})
    assert sorted(len(finding.list_views()) for finding in read_snapshot(tmp_path).findings) == [1, 3]


@pytest.mark.parametrize(("days", "expected_count"), [(2, 1), (14, 2)])
def test_views_weeks_apart_are_separate_findings(tmp_path, days, expected_count):
    start = datetime(2026, 5, 1, tzinfo=UTC)
    store_photos(tmp_path, {"before": crop_photo(WALL, 0)}, captured_at=start)
    store_photos(tmp_path, {"after": crop_photo(WALL, 20)}, captured_at=start + timedelta(days=days))
    assert len(read_snapshot(tmp_path).findings) == expected_count


def test_gimbal_angles_correct_an_oblique_photo_of_level_ground(tmp_path):
    crack = generate_crack(500 + 380j, 500 + 620j)
    wall, camera = generate_wall([crack], (1000, 1000)), SurveyCamera(PHOTO_WH, 400 * 50 / 34.61)
    photo = cv2.warpPerspective(wall, camera.compute_homography(np.array([500, 500]), np.array([-45, 0, 0])), PHOTO_WH)
    telemetry = Telemetry(yaw_deg=0, pitch_deg=-45, roll_deg=0, focal_length_35mm_mm=50, relative_altitude_m=1.414)
    store_photos(tmp_path, {"oblique": photo}, SurveyConfig(range_m=2), telemetry=telemetry)
    (finding,) = read_snapshot(tmp_path).findings
    expected_mm = crack.length_px * 2000 / camera.focal_length_px
    assert finding.views[0].crack.length_mm < 0.8 * expected_mm
    assert finding.crack.length_mm == pytest.approx(expected_mm, rel=0.06)


def test_photo_without_a_scale_gets_that_of_its_surface(tmp_path):
    store_photos(tmp_path, {"scaled": crop_photo(WALL, 50)})
    store_photos(tmp_path, {"unscaled": crop_photo(WALL, 250)}, SurveyConfig())
    assert [finding.crack.mm_per_px for finding in read_snapshot(tmp_path).findings] == pytest.approx(
        [0.25] * 2, rel=0.01
    )


def test_two_video_passes_and_a_photo_share_their_cracks(tmp_path):
    with closing(Store(tmp_path)) as store:
        store_pass(store, "out", iter_pan_frames(WALL, range(0, 420, 20)))
        store_pass(store, "back", iter_pan_frames(WALL, range(600, 180, -20)))
    store_photos(tmp_path, {"photo": crop_photo(WALL, 300)})
    snapshot = read_snapshot(tmp_path)
    assert len(snapshot.surfaces) == 1
    assert [len(finding.views) for finding in snapshot.findings] == [3, 3]
    assert get_longest(snapshot).crack.length_px == pytest.approx(LONG_CRACK.length_px, rel=0.05)


def test_photo_registers_to_a_video_whose_covered_keyframes_have_no_signature(tmp_path):
    with closing(Store(tmp_path)) as store:
        store_pass(store, "pan", iter_pan_frames(WALL, range(0, 600, 10)))
    (surface,) = read_snapshot(tmp_path).surfaces
    with closing(sqlite3.connect(tmp_path / REGISTRATION_FILE)) as database:
        signature_count = database.execute("SELECT count(*) FROM keyframes WHERE length(signature)").fetchone()[0]
    assert 2 <= signature_count < len(surface.keyframes)
    store_photos(tmp_path, {"photo": crop_photo(WALL, 150)})
    assert len(read_snapshot(tmp_path).surfaces) == 1


def test_review_survives_more_photos_a_new_analysis_and_removal_of_its_photo(tmp_path):
    store_photos(tmp_path, dict(list(PHOTOS.items())[:2]))
    crack_id = get_longest(read_snapshot(tmp_path)).crack.id
    store_review(tmp_path, crack_id, decision="accepted", gauge_mm=1.5, note="monitor")
    store_photos(tmp_path, dict(list(PHOTOS.items())[2:]))
    assert get_longest(read_snapshot(tmp_path)).crack.id == crack_id
    store_photos(tmp_path, {"photo0": PHOTOS["photo0"]})
    assert get_longest(read_snapshot(tmp_path)).decision == "accepted"
    with closing(Store(tmp_path)) as store:
        remove_inputs(store, ["photo0"])
    finding = get_longest(read_snapshot(tmp_path))
    assert (len(finding.views), finding.decision, finding.review.gauge_mm, finding.review.note) == (
        3,
        "accepted",
        1.5,
        "monitor",
    )


def test_review_of_the_merged_finding_replaces_those_of_its_views(tmp_path):
    store_photos(tmp_path, PHOTOS)
    finding = get_longest(read_snapshot(tmp_path))
    store_review(tmp_path, finding.views[2].crack.id, decision="accepted")
    assert get_longest(read_snapshot(tmp_path)).decision == "accepted"
    store_review(tmp_path, finding.crack.id, decision="rejected")
    assert get_longest(read_snapshot(tmp_path)).decision == "rejected"


def test_rejection_of_a_small_part_does_not_hide_the_rest(tmp_path):
    store_photos(tmp_path, {"tip": WALL[:, :240].copy()})
    store_review(tmp_path, read_snapshot(tmp_path).findings[0].crack.id, decision="rejected")
    store_photos(tmp_path, PHOTOS)
    snapshot = read_snapshot(tmp_path)
    assert get_longest(snapshot).decision == "unreviewed"
    assert [finding.crack.source for finding in snapshot.rejected_findings] == ["tip"]


def test_later_edit_of_a_rejected_part_does_not_reject_the_rest_after_a_new_analysis(tmp_path):
    photos = {"tip": WALL[:, :240].copy()}
    store_photos(tmp_path, photos)
    crack_id = read_snapshot(tmp_path).findings[0].crack.id
    store_review(tmp_path, crack_id, decision="rejected")
    store_photos(tmp_path, PHOTOS)
    store_review(tmp_path, crack_id, decision="rejected", note="a stain", base_seq=read_snapshot(tmp_path).last_seq)
    store_photos(tmp_path, photos | PHOTOS)
    snapshot = read_snapshot(tmp_path)
    assert get_longest(snapshot).decision == "unreviewed"
    assert [finding.crack.source for finding in snapshot.rejected_findings] == ["tip"]


def test_long_crack_in_an_oblique_pan_has_the_scale_of_its_best_frame():
    crack = generate_crack(700 + 430j, 3700 + 470j, 6)
    wall = draw_cracks(generate_concrete(np.random.default_rng(1), (4400, 900), 0.35).astype(np.uint8), [crack])
    images = [render_oblique_view(wall, x + 450j, (0, 18, 0)) for x in range(400, 3800, 20)]
    (finding,) = streamer.analyze(images, fps=30, mm_per_px=0.5).findings
    assert finding.length_mm != finding.views[0].length_mm
    assert finding.mm_per_px == pytest.approx(0.5 / np.cos(np.radians(18)), rel=0.1)
