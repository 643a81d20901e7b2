"""Builds surfaces from exact or noisy links between known cameras, without any images."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from streamer.events import Quality
from streamer.inspection.keyframe import Keyframe
from streamer.mapping.homography import compute_jacobians, is_inside_image, transform_points
from streamer.mapping.links import KeyframeLink, StoredKeyframe, select_link_points
from streamer.mapping.surface_map import build_surface_map
from streamer.sources.telemetry.telemetry import Telemetry
from streamer.synthetic.survey import SurveyCamera

CAMERA = SurveyCamera((1000, 750), 1100)
CENTRE_XY = np.array([499.5, 374.5])


def build_keyframes(count, **fields):
    quality = Quality(blur=0.3, exposure=0.5, damaged=False, problems=[])
    keyframe = Keyframe(
        frame_index=0, size_wh=CAMERA.size_wh, is_photo=True, quality=quality, quality_score=1, focal_length_px=1100
    )
    return [StoredKeyframe(index, index, replace(keyframe, **fields)) for index in range(count)]


def build_link(source_id, target_id, matrix, **fields):
    grid_xy = np.mgrid[0:1000:25, 0:750:25].reshape(2, -1).T.astype(float)
    points_xy = grid_xy[is_inside_image(transform_points(matrix, grid_xy), CAMERA.size_wh)]
    return KeyframeLink(
        source_id=source_id,
        target_id=target_id,
        homography=tuple(matrix.ravel().tolist()),
        source_points=select_link_points(points_xy),
        **{"error_px": 0.5, "patch_count": 100} | fields,
    )


def link_cameras(homographies, pairs, noise=0.0):
    rng, links = np.random.default_rng(0), []
    for source, target in pairs:
        error = np.eye(3) + noise * rng.standard_normal((3, 3)) * [[1e-3, 1e-3, 1], [1e-3, 1e-3, 1], [1e-6, 1e-6, 0]]
        links.append(build_link(source, target, error @ homographies[target] @ np.linalg.inv(homographies[source])))
    return links


def build_pan(count, angles_deg=(0, 0, 0)):
    return [CAMERA.compute_homography(np.array([400 * index, 0]), np.array(angles_deg)) for index in range(count)]


def map_links(keyframes, links):
    return build_surface_map(keyframes, links, {stored.pass_id: f"photo{stored.id}" for stored in keyframes})


@pytest.mark.parametrize("count", [60, 90], ids=["dense_solver", "sparse_solver"])
@pytest.mark.parametrize("angles_deg", [(0, 0, 0), (0, 35, 0), (30, 0, 0), (-20, 20, 10)])
def test_long_pan_is_rectified_and_does_not_drift(angles_deg, count):
    homographies = build_pan(count, angles_deg)
    links = link_cameras(homographies, pairwise(range(count)), noise=0.5)
    (surface,) = map_links(build_keyframes(count, mm_per_px=0.25, scale_uncertainty=0.02), links).surfaces
    for index in (0, count // 2, count - 1):
        wall_to_surface = surface.keyframes[index].matrix @ homographies[index]
        jacobian = compute_jacobians(wall_to_surface, np.array([400 * index, 0]))
        assert np.linalg.svd(jacobian, compute_uv=False) * surface.mm_per_unit == pytest.approx([0.25] * 2, rel=0.04)


def test_link_that_contradicts_the_others_is_ignored():
    homographies = build_pan(5)
    false_link = build_link(0, 4, np.eye(3), patch_count=20)
    surface_map = map_links(build_keyframes(5), [*link_cameras(homographies, pairwise(range(5))), false_link])
    (surface,) = surface_map.surfaces
    positions_x = [transform_points(posed.matrix, CENTRE_XY)[0] for posed in surface.keyframes]
    assert np.diff(positions_x) == pytest.approx([400] * 4, abs=1)


def test_faces_of_a_pier_are_adjacent_surfaces():
    """Keyframe 3 faces the corner, so it sees each face at 45°."""
    first_face = [*build_pan(3), CAMERA.compute_homography(np.array([1300, 0]), np.array([0, 45, 0]))]
    second_face = dict(enumerate(build_pan(3), 4))
    second_face[3] = CAMERA.compute_homography(np.array([-500, 0]), np.array([0, -45, 0]))
    links = link_cameras(first_face, pairwise(range(4))) + link_cameras(second_face, pairwise(range(3, 7)))
    surface_map = map_links(build_keyframes(7), links)
    first_ids, second_ids = ({posed.id for posed in surface.keyframes} for surface in surface_map.surfaces)
    assert first_ids >= {0, 1, 2}
    assert second_ids >= {4, 5, 6}
    assert surface_map.surfaces[0].adjacent_surfaces == [surface_map.surfaces[1].name]
    assert len(surface_map.seams) == 1


def test_full_circle_keeps_its_closing_link_as_a_seam():
    shift = np.array([[1, 0, -400], [0, 1, 0], [0, 0, 1.0]])
    links = [build_link(index, (index + 1) % 12, shift, shares_crack=True) for index in range(12)]
    surface_map = map_links(build_keyframes(12), links)
    assert [len(surface.keyframes) for surface in surface_map.surfaces] == [6, 6]
    assert len(surface_map.seams) == 2


def test_undated_keyframe_does_not_join_two_inspections():
    keyframes, start = build_keyframes(3), datetime(2026, 5, 1, tzinfo=UTC)
    for index, time in ((0, start), (2, start + timedelta(weeks=3))):
        keyframes[index] = replace(keyframes[index], keyframe=replace(keyframes[index].keyframe, captured_at=time))
    surface_map = map_links(keyframes, link_cameras(build_pan(3), pairwise(range(3))))
    assert sorted(len(surface.keyframes) for surface in surface_map.surfaces) == [1, 2]


@pytest.mark.parametrize(
    ("telemetry", "expected_up", "image_up_xy"),
    [
        (None, "image", (0, -1)),
        (Telemetry(yaw_deg=90, pitch_deg=-90, roll_deg=0), "north", (1, 0)),
        (Telemetry(yaw_deg=10, pitch_deg=0, roll_deg=90), "zenith", (1, 0)),
    ],
)
def test_surface_is_upright(telemetry, expected_up, image_up_xy):
    (surface,) = map_links(build_keyframes(1, telemetry=telemetry), []).surfaces
    assert surface.up == expected_up
    assert compute_jacobians(surface.keyframes[0].matrix, CENTRE_XY) @ (0, -1) == pytest.approx(image_up_xy, abs=1e-6)
