"""The scale and the positions that a georeferenced image gives. Expected values do not come from PROJ."""

import math
import os

import cv2
import msgspec
import numpy as np
import pytest
import tifffile
from geographiclib.geodesic import Geodesic
from hypothesis import given
from hypothesis import strategies as st
from pyproj import CRS
from rasterio.control import GroundControlPoint

from streamer.config import SurveyConfig
from streamer.inspection.scale import estimate_scale
from streamer.sources.telemetry.raster_georeference import GeoreferenceError, RasterGeoreference
from streamer.sources.telemetry.telemetry import Telemetry
from streamer.sources.telemetry.world_file import GeoreferenceSidecars
from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks
from tests.inspection.inspector_harness import InspectorHarness, generate_surface
from tests.sources.samples import capture_warnings, read_frames
from tests.support.geotiffs import UTM_ORIGIN_DEG, UTM_TAGS, UTM_TRANSFORM, write_geotiff

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

IMAGE = generate_surface((400, 300))
US_FOOT_M = 1200 / 3937
MERCATOR_RADIUS_M = 6_378_137
MERCATOR_Y_AT_60_DEG = MERCATOR_RADIUS_M * math.asinh(math.tan(math.radians(60)))
LOCAL_CRS = 'LOCAL_CS["wall",UNIT["{}",{}]]'
WORLD_FILE = "0.001\n0\n0\n-0.001\n500000.0005\n5199999.9995\n"
ESRI_UTM = CRS("EPSG:32632").to_wkt("WKT1_ESRI")


def read_scale(path, **survey_options):
    (frame,) = read_frames(path)
    return estimate_scale(SurveyConfig(**survey_options), frame.telemetry, frame.buffer.size_wh, is_photo=True)


def locate_corner(path):
    (frame,) = read_frames(path)
    coordinates_deg = frame.telemetry.georeference.locate_points(np.array([[-0.5, -0.5]]))
    return None if coordinates_deg is None else tuple(coordinates_deg[0])


def measure_pixel_sides_mm(scale):
    return tuple(np.abs(scale.project_to_surface_mm(np.array([1, 1j]))))


def measure_degree_mm(latitude_deg):
    """Return the length of one degree of longitude, and of latitude."""
    ends_deg = (latitude_deg, 1e-3), (latitude_deg + 1e-3, 0)
    return np.array([1e6 * Geodesic.WGS84.Inverse(latitude_deg, 0, *end_deg)["s12"] for end_deg in ends_deg])


@pytest.mark.parametrize(
    ("crs", "transform", "expected_sides_mm", "expected_corner_deg"),
    [
        ("EPSG:32632", UTM_TRANSFORM, (1, 1), UTM_ORIGIN_DEG),
        ("EPSG:32632+5773", UTM_TRANSFORM, (1, 1), UTM_ORIGIN_DEG),
        ("EPSG:32732", (0.002, 0, 500_000, 0, 0.002, 10_000_000), (2, 2), (9, 0)),
        ("EPSG:32632", (0.0006, 0.0008, 500_000, 0.0008, -0.0006, 5_200_000), (1, 1), UTM_ORIGIN_DEG),
        ("EPSG:32632", (0.001, 0, 500_000, 0, -0.003, 5_200_000), (1, 3), UTM_ORIGIN_DEG),
        ("EPSG:2263", (0.01, 0, 300_000 / US_FOOT_M, 0, -0.01, 0), (10 * US_FOOT_M,) * 2, (-74, 40 + 1 / 6)),
        ("EPSG:3035", (0.001, 0, 4_321_000, 0, -0.001, 3_210_000), (1, 1), (10, 52)),
        ("+proj=tmerc +lat_0=30 +lon_0=5 +datum=WGS84", (0.001, 0, 0, 0, -0.001, 0), (1, 1), (5, 30)),
        ("EPSG:4326", (1e-8, 0, -70, 0, -1e-8, -47), 1e-8 * measure_degree_mm(-47), (-70, -47)),
        ("EPSG:4326", (1e-8, 0, 190, 0, -1e-8, 10), 1e-8 * measure_degree_mm(10), (-170, 10)),
        (
            "EPSG:3857",
            (0.002, 0, 0, 0, -0.002, MERCATOR_Y_AT_60_DEG),
            math.degrees(0.002 / MERCATOR_RADIUS_M) * measure_degree_mm(60) * (1, 0.5),
            (0, 60),
        ),
        (LOCAL_CRS.format("metre", 1), (0.0005, 0, -3, 0, -0.0005, 8), (0.5, 0.5), None),
        (LOCAL_CRS.format("foot", 0.3048), (0.01, 0, -3, 0, -0.01, 8), (3.048, 3.048), None),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_coordinate_system_gives_scale_and_position(tmp_path, crs, transform, expected_sides_mm, expected_corner_deg):
    path = write_geotiff(tmp_path / "a.tif", IMAGE, crs, transform)
    assert measure_pixel_sides_mm(read_scale(path)) == pytest.approx(tuple(expected_sides_mm), rel=1e-4)
    assert locate_corner(path) == pytest.approx(expected_corner_deg, abs=2e-7)


@pytest.mark.parametrize("direction", [1, 1j, (1 + 1j) / math.sqrt(2)])
def test_crack_in_non_square_pixels_has_its_ground_size_and_position(tmp_path, direction):
    crack = GroundTruthCrack(300 + 300j + 250 * direction * np.array([-1, 1]), 14)
    image = cv2.resize(draw_cracks(generate_surface((600, 600)), [crack]), (600, 300), interpolation=cv2.INTER_AREA)
    path = write_geotiff(tmp_path / "a.tif", image, transform=(0.001, 0, 500_000, 0, -0.002, 5_200_000))
    (event,) = InspectorHarness(read_frames(path)).get_crack_events("new")
    assert (event.length_mm, event.width_mm) == pytest.approx((500, 14), rel=0.05)
    assert (event.size_wh, event.position.of) == ((600, 300), "crack")
    offsets_deg = np.subtract((event.position.longitude_deg, event.position.latitude_deg), UTM_ORIGIN_DEG)
    assert tuple(offsets_deg * measure_degree_mm(UTM_ORIGIN_DEG[1])) == pytest.approx((300, -300), abs=20)


@given(st.floats(0, 360), st.floats(0.3, 3), st.floats(-0.5, 0.5), st.booleans(), st.floats(0, 360))
def test_scale_preserves_ground_distances(rotation_deg, aspect_ratio, shear, is_mirrored, direction_deg):
    x_axis = 0.001 * np.exp(1j * math.radians(rotation_deg))
    y_axis = x_axis * complex(shear, aspect_ratio if is_mirrored else -aspect_ratio)
    transform = (x_axis.real, y_axis.real, 500_000, x_axis.imag, y_axis.imag, 5_200_000)
    georeference = RasterGeoreference.from_crs(transform, "EPSG:32632", (4000, 3000))
    scale = estimate_scale(SurveyConfig(), Telemetry(georeference=georeference), (4000, 3000))
    end = 1000 * np.exp(1j * math.radians(direction_deg))
    start_deg, end_deg = georeference.locate_points(np.array([[0, 0], [end.real, end.imag]]))[:, ::-1]
    expected_mm = 1000 * Geodesic.WGS84.Inverse(*start_deg, *end_deg)["s12"]
    assert abs(scale.project_to_surface_mm(np.array([end]))[0]) == pytest.approx(expected_mm, rel=1e-3)


def test_point_registration_shifts_the_corner_by_half_a_pixel(tmp_path):
    tags = [*UTM_TAGS[:2], (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 2, 3072, 0, 1, 32632))]
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, extratags=tags)
    georeference = read_frames(tmp_path / "a.tif")[0].telemetry.georeference
    assert georeference.project_points(np.zeros((1, 2)))[0] == pytest.approx([500_000, 5_200_000], abs=1e-6)


@pytest.mark.parametrize(("error_m", "expected_mm_per_px"), [(0, 1), (0.1, None)])
def test_control_points_are_used_only_if_they_are_affine(tmp_path, error_m, expected_mm_per_px):
    corners_xy = (0, 0), (400, 0), (0, 300), (400, 300)
    points = [
        GroundControlPoint(y, x, 500_000 + x / 1000 + error_m * bool(x * y), 5e6 - y / 1000) for x, y in corners_xy
    ]
    scale = read_scale(write_geotiff(tmp_path / "a.tif", IMAGE, transform=None, gcps=points))
    assert (scale and scale.mm_per_px) == pytest.approx(expected_mm_per_px)


@pytest.mark.parametrize(
    ("name", "world_name"), [("a.tif", "a.tfw"), ("a.JPG", "a.JGW"), ("a.png", "a.pngw"), ("a.b.jpeg", "a.b.wld")]
)
def test_world_file_and_prj_give_scale_and_position(tmp_path, name, world_name):
    cv2.imwrite(str(path := tmp_path / name), IMAGE)
    (tmp_path / world_name).write_text(WORLD_FILE)
    path.with_suffix(".prj").write_text(ESRI_UTM)
    assert read_scale(path).mm_per_px == pytest.approx(1)
    assert read_frames(path)[0].telemetry.georeference.transform == pytest.approx(UTM_TRANSFORM, abs=1e-7)


@pytest.mark.parametrize(("name", "driver"), [("a.png", "PNG"), ("a.jp2", "JP2OpenJPEG")])
def test_other_formats_that_gdal_georeferences_are_read(tmp_path, name, driver):
    path = write_geotiff(tmp_path / name, IMAGE, driver=driver)
    assert (tmp_path / f"{name}.aux.xml").exists() == (driver == "PNG")
    assert locate_corner(path) == pytest.approx(UTM_ORIGIN_DEG, abs=1e-7)


def test_transform_without_coordinate_system_gives_no_scale_until_one_is_supplied(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", IMAGE, crs=None)
    with capture_warnings() as warnings:
        assert read_scale(path, range_m=3, focal_length_35mm_mm=24) is None
    assert "pixel size of 0.001 has no unit" in warnings[0]
    assert locate_corner(path) is None
    assert read_scale(path, mm_per_px=1).mm_per_px == 1
    (tmp_path / "a.prj").write_text(ESRI_UTM)
    assert read_scale(path).mm_per_px == pytest.approx(1)


def test_stated_scale_overrides_the_file_with_a_warning_and_a_range_does_not(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", IMAGE)
    assert read_scale(path, range_m=3, focal_length_35mm_mm=24).mm_per_px == pytest.approx(1)
    with capture_warnings() as warnings:
        (result,) = InspectorHarness(read_frames(path), SurveyConfig(mm_per_px=0.5)).frame_results
    assert result.scale.mm_per_px == 0.5
    assert warnings == ["wall: using the stated mm_per_px=0.5, although its georeferencing gives 1"]


@pytest.mark.parametrize(
    ("sidecars", "expected_cause"),
    [
        ({"a.pgw": "0.001 0 0"}, "six numbers"),
        ({"a.pgw": "0 0 0 0 1 1"}, "not invertible"),
        ({"a.pgw": "nan 0 0 1 1 1"}, "not invertible"),
        ({"a.pgw": ""}, "the file is empty"),
        ({"a.pgw": WORLD_FILE, "a.prj": "PROJCS["}, "cannot interpret"),
        ({"a.pgw": WORLD_FILE, "a.prj": "EPSG:4326"}, "outside its coordinate system"),
        ({"a.pgw": "0.001 0 0 -0.001 9e9 9e9", "a.prj": ESRI_UTM}, "outside its coordinate system"),
        ({"a.pgw": "0.001 0 0 -0.1 500000 0", "a.prj": ESRI_UTM}, "times as long"),
        ({"a.png.aux.xml": "<PAMDataset"}, "not valid XML"),
    ],
)
def test_invalid_georeferencing_is_ignored_with_its_cause(tmp_path, sidecars, expected_cause):
    cv2.imwrite(str(tmp_path / "a.png"), IMAGE)
    for name, text in sidecars.items():
        (tmp_path / name).write_text(text)
    with capture_warnings() as warnings:
        assert read_scale(tmp_path / "a.png") is None
    assert len(warnings) == 1
    assert expected_cause in warnings[0]


@given(st.tuples(*[st.floats() | st.floats(-1, 1)] * 6), st.sampled_from(["EPSG:4326", "EPSG:3857", "EPSG:32632"]))
def test_any_transform_gives_a_finite_scale_or_a_georeference_error(transform, crs):
    try:
        georeference = RasterGeoreference.from_crs(transform, crs, (400, 300))
    except GeoreferenceError:
        return
    assert 0 < estimate_scale(SurveyConfig(), Telemetry(georeference=georeference), (400, 300)).mm_per_px < math.inf
    assert np.isfinite(georeference.locate_points(np.array([[0, 0], [399, 299]]))).all()


@pytest.mark.parametrize("name", ["a?b#c!.tif", "zip:a.tif", os.fsdecode(b"br\xfccke.tif")])
def test_any_file_name_is_read(tmp_path, name):
    path = write_geotiff(tmp_path / "a.tif", IMAGE).rename(tmp_path / name)
    assert read_scale(path).mm_per_px == pytest.approx(1)


def test_statistics_sidecar_does_not_change_the_sidecar_hash(tmp_path):
    (tmp_path / "a.tif.aux.xml").write_text("<PAMDataset><PAMRasterBand band='1'/></PAMDataset>")
    assert GeoreferenceSidecars.find(tmp_path / "a.tif").compute_sha256() is None


def test_telemetry_with_georeference_survives_json(tmp_path):
    telemetry = read_frames(write_geotiff(tmp_path / "a.tif", IMAGE))[0].telemetry
    assert msgspec.json.decode(msgspec.json.encode(telemetry), type=Telemetry) == telemetry
