import re
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, PngImagePlugin

from streamer.sources.source import SkippedInput
from tests.sources.samples import capture_warnings, read_frames

BASE = ExifTags.Base
ZURICH = {1: "N", 2: (47.0, 30.0, 0.0), 3: "E", 4: (8.0, 15.0, 0.0)}
LENS = {BASE.FocalLengthIn35mmFilm: 24}
LASER = 'd:LRFStatus="Normal" d:LRFTargetDistance="7.5" d:LRFTargetLon="8.25" '
GIMBAL = 'd:GimbalYawDegree="-12.50" d:GimbalPitchDegree="-30.00" d:GimbalRollDegree="+90.00" d:FlightYawDegree="1.0"'
TEAL = 'd:PlatformYaw="100/1" d:PlatformPitch="0/1" d:PlatformRoll="0/1" d:CameraYaw="5/1" d:CameraPitch="-200/10"'
DEWARP = 'd:DewarpFlag="0" d:DewarpData="2020-01-01;280,280,0,0,-0.2,0,0,0,0" '
CENTRE = 'd:CalibratedOpticalCenterX="200" d:CalibratedOpticalCenterY="150"'
ORIGINAL_SIZE = {BASE.ExifImageWidth: 400, BASE.ExifImageHeight: 300}
FOCAL_PLANE = {BASE.FocalPlaneXResolution: 100.0, BASE.FocalPlaneResolutionUnit: 4}
PIX4D = 'Camera:PrincipalPoint="2,1.5" Camera:PerspectiveFocalLength="2.8" Camera:PerspectiveDistortion="-0.2,0,0,0,0"'
SKYDIO = (
    '<d:CalibratedFocalLength d:X="280" d:Y="280"/><d:CalibratedOpticalCenter d:X="199.5" d:Y="149.5"/>'
    "<d:DewarpData>-0.2,0,0</d:DewarpData>"
)
LOCAL_TIME = {BASE.DateTimeOriginal: "2026:05:04 10:00:00"}


def write_photo(directory, gps=None, camera=None, base=None, attributes="", elements="", name="a.jpg", size=(40, 30)):
    exif = Image.Exif()
    exif.update(base or {})
    exif.update({ifd: tags for ifd, tags in ((ExifTags.IFD.GPSInfo, gps), (ExifTags.IFD.Exif, camera)) if tags})
    xmp = (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description/><rdf:Description xmlns:d="urn:drone" xmlns:Camera="urn:c" {attributes}>'
        f"{elements}</rdf:Description>"
        "</rdf:RDF></x:xmpmeta>"
    )
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", xmp)
    Image.new("L", size).save(directory / name, exif=exif.tobytes(), xmp=xmp.encode(), pnginfo=text)
    return directory / name


def round_trip_tags(directory, *arguments, **tags):
    """Write a photo with these tags and read it back. Return its telemetry and the logged warnings."""
    with capture_warnings() as warnings:
        (frame,) = read_frames(write_photo(directory, *arguments, **tags))
    return frame.telemetry, warnings


@given(st.floats(0.001, 89.999), st.floats(0, 179.999), st.sampled_from("NS"), st.sampled_from("EW"))
def test_exif_position_round_trips(tmp_path_factory, latitude, longitude, north, east):
    def to_sexagesimal(degrees):
        return float(int(degrees)), float(int(degrees * 60) % 60), round(degrees * 60 % 1 * 60, 4)

    gps = {1: north, 2: to_sexagesimal(latitude), 3: east, 4: to_sexagesimal(longitude)}
    telemetry, _ = round_trip_tags(tmp_path_factory.mktemp("position"), gps)
    expected = (latitude if north == "N" else -latitude, longitude if east == "E" else -longitude)
    assert (telemetry.latitude_deg, telemetry.longitude_deg) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_position_is_read_from_every_format_with_exif(tmp_path, name):
    telemetry, warnings = round_trip_tags(tmp_path, ZURICH, name=name)
    assert (telemetry.latitude_deg, telemetry.longitude_deg, warnings) == (47.5, 8.25, [])


@pytest.mark.parametrize(
    ("tags", "field", "expected"),
    [
        ({"gps": ZURICH | {5: b"\1", 6: 12.5}}, "absolute_altitude_m", -12.5),
        ({"gps": ZURICH | {2: (0.0,) * 3, 4: (0.0,) * 3}, "camera": LENS}, "latitude_deg", None),
        ({"gps": ZURICH | {9: "V"}, "camera": LENS}, "latitude_deg", None),
        ({"attributes": 'd:GpsLatitude="-1.5" d:GpsLongtitude="+2.5"'}, "longitude_deg", 2.5),
        ({"attributes": 'd:GPSLatitude="1,30.0S" d:GPSLongitude="2,15,0W"'}, "longitude_deg", -2.25),
        ({"attributes": 'd:RelativeAltitude="+40.50"'}, "relative_altitude_m", 40.5),
        ({"attributes": 'd:RelativeAltitude="+40.50"'}, "laser_range_m", None),
        ({"attributes": GIMBAL}, "yaw_deg", -12.5),
        ({"gps": ZURICH, "attributes": re.sub(r"[-+][\d.]+", "+0.00", GIMBAL)}, "pitch_deg", None),
        ({"attributes": 'Camera:Yaw="70" Camera:Pitch="90" Camera:Roll="0"'}, "pitch_deg", 0),
        ({"attributes": 'Camera:Yaw="70" Camera:Pitch="30" Camera:Roll="0"'}, "pitch_deg", -60),
        ({"attributes": 'Camera:Yaw="70" Camera:Pitch="0" Camera:Roll="0"'}, "yaw_deg", 70),
        ({"attributes": 'Camera:Yaw="0" Camera:Pitch="0" Camera:Roll="10"'}, "yaw_deg", -90),
        ({"attributes": 'Camera:Yaw="70" Camera:Pitch="0" ' + GIMBAL}, "pitch_deg", -30),
        ({"gps": ZURICH, "attributes": 'd:Yaw="70" d:Pitch="30"'}, "yaw_deg", None),
        ({"attributes": TEAL}, "yaw_deg", 105),
        ({"attributes": TEAL}, "pitch_deg", -20),
        ({"camera": LENS, "attributes": 'd:ProjectionType="equirectangular"'}, "non_pinhole_projection", "panorama"),
        ({"camera": LENS, "attributes": 'd:ProjectionType="cylindrical"'}, "focal_length_35mm_mm", None),
        ({"camera": LENS | {BASE.CustomRendered: 6}}, "non_pinhole_projection", "panorama"),
        ({"camera": LENS, "base": {BASE.Make: "DJI"}, "size": (120, 30)}, "non_pinhole_projection", "panorama"),
        ({"camera": LENS | {BASE.LensModel: "EF8-15mm FISHEYE"}}, "non_pinhole_projection", "fisheye"),
        ({"camera": LENS, "attributes": 'Camera:ModelType="fisheye"'}, "non_pinhole_projection", "fisheye"),
        ({"camera": LENS}, "non_pinhole_projection", None),
        ({"camera": LENS, "attributes": DEWARP.replace('Flag="0"', 'Flag="1"')}, "lens", None),
        ({"attributes": GIMBAL, "base": {BASE.Orientation: 6}}, "roll_deg", 0),
        ({"attributes": GIMBAL, "base": {BASE.Orientation: 2}}, "yaw_deg", None),
        ({"elements": "<d:CameraPitchDegree>-45/2</d:CameraPitchDegree>"}, "pitch_deg", -22.5),
        (
            {"elements": '<d:CameraOrientationNED rdf:parseType="Resource"><d:Yaw>7</d:Yaw></d:CameraOrientationNED>'},
            "yaw_deg",
            7,
        ),
        ({"gps": ZURICH, "attributes": LASER + 'd:LRFTargetLat="47.50005"'}, "laser_range_m", 7.5),
        ({"gps": ZURICH, "attributes": LASER.replace("Normal", "TooFar")}, "laser_range_m", None),
        ({"camera": LENS | {BASE.DigitalZoomRatio: 0.0}}, "focal_length_35mm_mm", 24),
        ({"camera": LENS | {BASE.DigitalZoomRatio: 2.0}, "base": {BASE.Make: "DJI"}}, "focal_length_35mm_mm", 48),
        ({"camera": LENS | {BASE.ExifImageWidth: 3000, BASE.ExifImageHeight: 4000}}, "focal_length_35mm_mm", 24),
        (
            {
                "camera": {BASE.FocalLength: 10.0, BASE.FocalPlaneXResolution: 2000.0, BASE.FocalPlaneResolutionUnit: 3}
                | {BASE.ExifImageWidth: 4000, BASE.ExifImageHeight: 3000}
            },
            "field_of_view_deg",
            90,
        ),
    ],
)
def test_tag_is_parsed_with_correct_unit(tmp_path, tags, field, expected):
    telemetry, warnings = round_trip_tags(tmp_path, **tags)
    assert (getattr(telemetry, field), warnings) == (pytest.approx(expected), [])


@pytest.mark.parametrize(
    ("tags", "field", "expected", "cause"),
    [
        ({"attributes": 'd:Gimbal="'}, "latitude_deg", 47.5, "XMP tags are corrupt"),
        ({"gps": {2: ZURICH[2], 4: ZURICH[4], 6: 5.0}}, "latitude_deg", None, "hemisphere"),
        ({"attributes": 'd:GpsLatitude="47.6" d:GpsLongitude="8.25"'}, "latitude_deg", 47.5, "11118 m apart"),
        ({"attributes": LASER + 'd:LRFTargetLat="47.6"'}, "laser_range_m", None, "target is 11118 m away"),
        ({"camera": LENS | {BASE.DigitalZoomRatio: 2.0}}, "focal_length_35mm_mm", None, "digital zoom"),
        (
            {"camera": LENS | {BASE.ExifImageWidth: 4000, BASE.ExifImageHeight: 2250}},
            "focal_length_35mm_mm",
            None,
            "cropped",
        ),
    ],
)
def test_inconsistent_tag_logs_warning_with_cause(tmp_path, tags, field, expected, cause):
    telemetry, (warning,) = round_trip_tags(tmp_path, **{"gps": ZURICH} | tags)
    assert getattr(telemetry, field) == expected
    assert cause in warning


def test_photo_without_tags_has_no_telemetry(tmp_path):
    assert round_trip_tags(tmp_path) == (None, [])


@pytest.mark.parametrize("size", [(400, 300), (200, 150), (150, 200)], ids=["original", "resized", "rotated pixels"])
@pytest.mark.parametrize("orientation", [1, 6, 7])
@pytest.mark.parametrize(
    "tags",
    [
        {"attributes": DEWARP + CENTRE},
        {"attributes": DEWARP, "camera": ORIGINAL_SIZE},
        {"attributes": PIX4D, "camera": FOCAL_PLANE},
        {"attributes": PIX4D.replace("2.8", "280"), "camera": FOCAL_PLANE | ORIGINAL_SIZE},
        {"elements": SKYDIO},
    ],
)
def test_lens_model_matches_upright_pixels(tmp_path, tags, orientation, size):
    (frame,) = read_frames(write_photo(tmp_path, **tags, base={BASE.Orientation: orientation}, size=size))
    width, height = frame.buffer.size_wh
    offset_px = 280 * 0.5 * (1 - 0.2 * 0.5**2) * max(size) / 400
    point_xy = (width - 1) / 2 + offset_px, (height - 1) / 2
    assert frame.telemetry.lens.undistort_points(point_xy) == pytest.approx((0.5, 0), abs=0.002)


def test_resize_without_size_tags_is_inferred_from_focal_length(tmp_path):
    telemetry, _ = round_trip_tags(tmp_path, camera=LENS, attributes=DEWARP, size=(200, 150))
    assert telemetry.lens.focal_length_px == pytest.approx(140, rel=0.02)


def test_cropped_photo_has_no_lens_model(tmp_path):
    telemetry, (warning,) = round_trip_tags(tmp_path, ZURICH, LENS, attributes=DEWARP + CENTRE, size=(200, 200))
    assert (telemetry.lens, telemetry.focal_length_35mm_mm) == (None, None)
    assert "cropped" in warning


@pytest.mark.parametrize(
    ("size", "attributes", "is_cropped", "has_angles"),
    [
        ((40, 30), "", False, True),
        ((30, 40), "", False, False),
        ((30, 30), "", True, False),
        ((40, 30), 'd:HasCrop="True"', True, False),
    ],
)
def test_cropped_or_rotated_photo_has_no_angles(tmp_path, size, attributes, is_cropped, has_angles):
    camera = {BASE.FocalLengthIn35mmFilm: 24, BASE.ExifImageWidth: 40, BASE.ExifImageHeight: 30}
    attributes += ' d:GimbalYawDegree="10" d:GimbalPitchDegree="-5"'
    telemetry, _ = round_trip_tags(tmp_path, ZURICH, camera, attributes=attributes, size=size)
    assert (telemetry.is_cropped, telemetry.yaw_deg is not None) == (is_cropped, has_angles)


@pytest.mark.parametrize(("software", "is_used"), [("Firmware 1.0.3", True), ("Adobe Photoshop 26", False)])
def test_focal_plane_resolution_of_an_edited_photo_is_not_used(tmp_path, software, is_used):
    camera = FOCAL_PLANE | {BASE.FocalLength: 8.0, BASE.ExifImageWidth: 400, BASE.ExifImageHeight: 300}
    telemetry, warnings = round_trip_tags(tmp_path, ZURICH, camera, {BASE.Software: software}, size=(400, 300))
    assert (telemetry.field_of_view_deg is not None, not warnings) == (is_used, is_used)


def test_pix4d_fisheye_model_is_read(tmp_path):
    attributes = (
        'Camera:ModelType="fisheye" Camera:PrincipalPoint="2,1.5" Camera:FisheyeAffineMatrix="300,0,0,300"'
        ' Camera:FisheyePolynomial="0,1,0,0"'
    )
    telemetry, _ = round_trip_tags(tmp_path, camera=FOCAL_PLANE, attributes=attributes, size=(400, 300))
    assert telemetry.non_pinhole_projection is None
    assert telemetry.lens.undistort_points((349.5, 149.5)) == pytest.approx((1, 0), abs=1e-6)


@pytest.mark.parametrize(
    ("tags", "expected_utc_hour"),
    [
        ({"camera": LOCAL_TIME}, None),
        ({"camera": LOCAL_TIME | {BASE.OffsetTimeOriginal: "-03:00"}}, 13),
        ({"camera": LOCAL_TIME | {BASE.OffsetTimeOriginal: "   :  "}}, None),
        ({"camera": LOCAL_TIME, "attributes": 'd:CreateDate="2026-05-04T10:00:00+08:00"'}, 2),
        ({"camera": LOCAL_TIME, "attributes": 'd:CreateDate="2026-06-01T17:00:00+08:00"'}, None),
        ({"camera": LOCAL_TIME, "attributes": 'd:UTCAtExposure="2026-05-04T08:00:18.123456"'}, 8),
        ({"camera": LOCAL_TIME, "gps": {7: (7.0, 59.0, 51.0), 29: "2026:05:04"}}, 8),
        (
            {
                "camera": {BASE.DateTimeOriginal: "0000:00:00 00:00:00"},
                "attributes": 'd:CreateDate="2026-05-04T10:00Z"',
            },
            10,
        ),
    ],
)
def test_capture_time_is_read(tmp_path, tags, expected_utc_hour):
    (frame,) = read_frames(write_photo(tmp_path, **tags))
    assert frame.local_time == datetime.fromisoformat("2026-05-04T10:00")
    assert frame.captured_at == (expected_utc_hour and datetime(2026, 5, 4, expected_utc_hour, tzinfo=UTC))


THERMAL_SIZE = {BASE.ExifImageWidth: 640, BASE.ExifImageHeight: 512}


@pytest.mark.parametrize(
    "tags",
    [
        {"attributes": 'd:ImageSource="InfraredCamera"'},
        {"attributes": 'd:CameraSource="INFRARED"'},
        {"attributes": 'Camera:BandName="LWIR"'},
        {"base": {BASE.Make: "Autel Robotics"}, "camera": THERMAL_SIZE},
        {"base": {BASE.Make: "Teledyne FLIR", BASE.Model: "Boson 640"}},
        {"name": "DJI_20220721103858_0001_T.JPG"},
    ],
)
def test_thermal_photo_is_skipped(tmp_path, tags):
    with pytest.raises(SkippedInput, match="thermal") as error:
        read_frames(path := write_photo(tmp_path, **tags))
    assert str(error.value) == f"{path}: {error.value.reason}"


@pytest.mark.parametrize(
    "tags",
    [
        {"attributes": 'd:ImageSource="WideCamera"', "base": {BASE.Make: "DJI"}, "camera": THERMAL_SIZE},
        {"base": {BASE.Make: "DJI"}, "size": (640, 512)},
        {
            "base": {BASE.Make: "Parrot", BASE.Model: "AnafiThermal"},
            "camera": ORIGINAL_SIZE | {BASE.ExifImageWidth: 5344},
        },
        {"attributes": 'Camera:BandName="NIR"'},
        {"name": "pier_T.jpg"},
    ],
)
def test_visible_light_photo_is_not_skipped(tmp_path, tags):
    assert len(read_frames(write_photo(tmp_path, **tags))) == 1


@pytest.mark.parametrize("value", ["-1e308", "1e308", "0", "nan"])
@pytest.mark.parametrize("attributes", [DEWARP + CENTRE.replace("200", "{}"), PIX4D.replace("2,1.5", "{},1.5")])
def test_absurd_principal_point_leaves_position(tmp_path, attributes, value):
    telemetry, _ = round_trip_tags(tmp_path, ZURICH, FOCAL_PLANE, attributes=attributes.format(value))
    assert telemetry.latitude_deg == 47.5
