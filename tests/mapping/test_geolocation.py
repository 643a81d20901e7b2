import numpy as np
import pytest
from geographiclib.geodesic import Geodesic
from hypothesis import given
from hypothesis import strategies as st

from streamer.events import Quality
from streamer.inspection.keyframe import Keyframe
from streamer.mapping.geolocation import build_locator
from streamer.mapping.surface import Surface, SurfaceKeyframe
from streamer.sources.telemetry.telemetry import Telemetry

CAMERA = {"latitude_deg": 47.0, "longitude_deg": 8.0, "relative_altitude_m": 10.0, "yaw_deg": 0.0, "pitch_deg": 0.0}


def make_keyframe(left=0, range_m=2.0, **telemetry):
    """A 1001 × 1001 photo at 1 mm a pixel."""
    keyframe = Keyframe(
        frame_index=0,
        size_wh=(1001, 1001),
        is_photo=True,
        quality=Quality(blur=0, exposure=0.5, damaged=False, problems=[]),
        quality_score=1,
        telemetry=Telemetry(**CAMERA | telemetry),
        mm_per_px=1,
        range_m=range_m,
    )
    return SurfaceKeyframe(0, 0, keyframe, (1, 0, left, 0, 1, 0, 0, 0, 1))


def locate_in_metres(keyframes, points_xy):
    """Return metres east and north of `CAMERA`, and the height."""
    rows = []
    for longitude, latitude, height in build_locator(Surface(name="s", keyframes=keyframes)).locate_points(
        np.array(points_xy)
    ):
        line = Geodesic.WGS84.Inverse(47, 8, latitude, longitude)
        rows.append(
            (line["s12"] * np.sin(np.radians(line["azi1"])), line["s12"] * np.cos(np.radians(line["azi1"])), height)
        )
    return np.array(rows)


@given(st.floats(-180, 180))
def test_a_wall_is_vertical_and_at_its_range(yaw_deg):
    forward = np.array([np.sin(np.radians(yaw_deg)), np.cos(np.radians(yaw_deg))])
    right = np.array([forward[1], -forward[0]])
    located = locate_in_metres([make_keyframe(yaw_deg=yaw_deg)], [(500, 500), (1000, 0)])
    assert located == pytest.approx(np.array([[*2 * forward, 10], [*2 * forward + right / 2, 10.5]]), abs=1e-4)


def test_a_deck_is_level():
    located = locate_in_metres([make_keyframe(pitch_deg=-90.0)], [(500, 0), (1000, 500)])
    assert located == pytest.approx(np.array([[0, 0.5, 8], [0.5, 0, 8]]), abs=1e-4)


def test_gps_noise_does_not_distort_a_crack():
    rng = np.random.default_rng(0)
    keyframes = [
        make_keyframe(
            300 * index,
            longitude_deg=8 + (0.3 * index + rng.normal(0, 0.5)) / 76_056,
            latitude_deg=47 + rng.normal(0, 0.5) / 111_171,
        )
        for index in range(20)
    ]
    start, end = locate_in_metres(keyframes, [(500, 500), (2500, 500)])
    assert end - start == pytest.approx((2, 0, 0), abs=0.03)
    assert start == pytest.approx((0, 2, 10), abs=0.4)


@pytest.mark.parametrize(
    ("telemetry", "expected"),
    [({"absolute_altitude_m": 410.0}, ("absolute_altitude", [410])), ({"relative_altitude_m": None}, (None, []))],
)
def test_height_is_absolute_if_known_and_omitted_if_unknown(telemetry, expected):
    locator = build_locator(Surface(name="s", keyframes=[make_keyframe(**telemetry)]))
    assert (
        locator.height_reference,
        locator.locate_points(np.array([(500, 500)]))[0, 2:].round(3).tolist(),
    ) == expected


@pytest.mark.parametrize(
    "missing", [{"range_m": None}, {"yaw_deg": None}, {"latitude_deg": None, "longitude_deg": None}]
)
def test_a_surface_is_not_located_without_position_attitude_and_range(missing):
    assert build_locator(Surface(name="s", keyframes=[make_keyframe(**missing)])) is None
