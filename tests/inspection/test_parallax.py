"""Follows a point of a generated surface with the odometry's transforms and corrections."""

import numpy as np

from streamer.inspection.features import FrameFeatures
from streamer.inspection.odometry import Odometry
from streamer.sources.source import Frame, FrameBuffer
from streamer.synthetic.surfaces import generate_concrete
from streamer.synthetic.survey import Pier, SurveyCamera

CAMERA = SurveyCamera((640, 360), 700)
WALL = generate_concrete(np.random.default_rng(0), (2400, 480), 0.35).astype(np.uint8)


def estimate_motions(images):
    first, *others = (
        FrameFeatures.from_frame(Frame(index, FrameBuffer(image), index / 30)) for index, image in enumerate(images)
    )
    odometry = Odometry(first, 0)
    return [odometry.estimate_motion(features, (index + 1) / 30) for index, features in enumerate(others)]


def test_a_point_follows_a_cylinder_towards_its_rim():
    corrected = uncorrected = np.array([319.5 + 179.5j])
    for estimate in estimate_motions(Pier(WALL, 360).render_view(CAMERA, 2.5 * index, 240) for index in range(19)):
        corrected, uncorrected = estimate.transform(corrected), estimate.transform(uncorrected)
        corrected = estimate.perspective_correction(corrected) if estimate.has_parallax else corrected
    radius_px, angle = 2400 / (2 * np.pi), np.radians(45)
    expected = 319.5 + 179.5j - 700 * radius_px * np.sin(angle) / (700 + radius_px * (1 - np.cos(angle)))
    assert abs(corrected[0] - expected) < 16 < abs(uncorrected[0] - expected) / 2


def test_a_flat_wall_has_no_parallax():
    estimates = estimate_motions(WALL[60:420, x : x + 640].copy() for x in range(0, 300, 15))
    assert not any(estimate.has_parallax for estimate in estimates)
