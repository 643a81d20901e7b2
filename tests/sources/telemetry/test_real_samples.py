"""Tests on files from real drones and other projects, stored beside the real data with a README of their values."""

import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from streamer.config import SurveyConfig
from streamer.inspection.georeference import compute_crack_position
from streamer.inspection.scale import estimate_scale
from streamer.sources.source import SkippedInput
from streamer.sources.telemetry.exif import read_photo_telemetry
from streamer.sources.telemetry.tags import PhotoTags
from tests.sources.samples import capture_warnings, encode_test_video, mux_klv, read_frames
from tests.support.requirements import skip_unless

FIRST_CUES = {  # Latitude, longitude, relative and absolute altitude, yaw, pitch and focal length.
    "mavic_pro.SRT": (-20.2533, 149.0251, 1.9, None, None, None, None),
    "mavic_mini.SRT": (48.0771, -121.7458, 200.7, None, None, None, None),
    "phantom4_rtk.SRT": (-34.237922, -58.851745, 85.8, None, 110.4, -24.4, None),
    "matrice300_short.srt": (36.6146, -6.112, 0.3, None, None, None, None),
    "matrice300_gimbal.SRT": (49.125749, 14.634775, 54.821, 535.407, -75.6, -12.5, 47),
    "mavic3t_zoom.SRT": (50.106373, 14.495168, 80.504, 327.094, -107.3, -10.7, 643.3),
    "mavic2_enterprise_adv.SRT": (49.128048, 14.63563, 4.134, 485.386, None, None, 24 * 1.0746),
    "mavic2_pro.SRT": (-35.080155, -60.286702, None, None, None, None, 28),
    "air2s.srt": (41.424724, 2.234156, None, None, None, None, 24),
    "mavic3.srt": (3.41531, -3.3744, -2.4, 0.401, None, None, 24),
    "mini5_pro.SRT": (53.365108, 6.460719, 6, -122.769, None, None, 24),
    "avata360.SRT": (53.36508, 6.460739, 5.4, -124.744, -162.8, 0, 28),
    "neo2_late_fix.SRT": (None, None, 0.4, 269.099, None, None, None),
}
PHOTOS = {
    "phantom3_nadir.JPG": (46.8427739, -91.9938259, 40, 198.51, -132, -89.9, 20),
    "h20t_laser.JPG": (30.1332253, 120.3961217, 15.108, 30.52, -88.4, -45, 58),
    "h20t_laser_far_target.JPG": (30.1332253, 120.3961217, 10.766, 26.678, 137, -28.9, 58),
}


@pytest.fixture(scope="module")
def samples(real_data):
    directory = real_data.parent / "telemetry"
    skip_unless(
        directory.is_dir(), "the telemetry samples are missing: they belong beside the real data, in ../telemetry"
    )
    return directory


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return encode_test_video(tmp_path_factory.mktemp("video") / "a.ts", frame_count=33, size="64x48")


def get_telemetry_values(frame):
    names = "latitude_deg longitude_deg relative_altitude_m absolute_altitude_m yaw_deg pitch_deg focal_length_35mm_mm"
    return tuple(getattr(frame.telemetry, name) for name in names.split())


def read_with_sidecar(sidecar, video, directory):
    shutil.copy(sidecar, directory / f"a{sidecar.suffix}")
    return read_frames(shutil.copy(video, directory / "a.ts"))


@pytest.mark.parametrize("name", FIRST_CUES)
def test_first_cue_of_each_sidecar_is_parsed(samples, video, tmp_path, name):
    with capture_warnings() as warnings:
        frames = read_with_sidecar(samples / "srt" / name, video, tmp_path)
    assert get_telemetry_values(frames[30 if name == "mavic_pro.SRT" else 0]) == pytest.approx(
        FIRST_CUES[name], abs=1e-9
    )
    # The test's video is shorter than most of the flights.
    assert [warning for warning in warnings if "is longer than the video" not in warning] == []


def test_position_is_none_until_first_fix(samples, video, tmp_path):
    fixes = [
        get_telemetry_values(frame)[:2]
        for frame in read_with_sidecar(samples / "srt/neo2_late_fix.SRT", video, tmp_path)[:4]
    ]
    assert fixes == [(None, None)] * 3 + [(32.848932, -84.861966)]


@pytest.mark.parametrize(
    ("name", "cause"), [("mavic2_no_timing.SRT", "timing line"), ("mavic_air_no_position.SRT", "has a position")]
)
def test_sidecar_without_positions_logs_warning(samples, video, tmp_path, name, cause):
    with capture_warnings() as warnings:
        assert {frame.telemetry for frame in read_with_sidecar(samples / "srt" / name, video, tmp_path)} == {None}
    assert cause in "".join(warnings)


def read_tags_only(path, warnings):
    """Return an object with the photo's `telemetry`. A source would skip the thermal samples."""
    with Image.open(path) as image:
        tags = PhotoTags.read(image.getexif, image.info["xmp"], warnings.append)
        return SimpleNamespace(telemetry=read_photo_telemetry(tags, image.size, warnings.append))


def test_only_thermal_photo_is_skipped(samples):
    with pytest.raises(SkippedInput, match="thermal"):
        read_frames(samples / "photo/h20t_laser.JPG")
    assert read_frames(samples / "photo/phantom3_nadir.JPG")[0].local_time.year == 2016


@pytest.mark.parametrize("name", PHOTOS)
def test_photo_tags_are_parsed(samples, name):
    frame = read_tags_only(samples / "photo" / name, warnings := [])
    assert get_telemetry_values(frame) == pytest.approx(PHOTOS[name], abs=1e-7)
    assert len(warnings) == ("far_target" in name)


def test_image_centre_is_georeferenced_to_laser_target(samples):
    frame = read_tags_only(samples / "photo/h20t_laser.JPG", [])
    scale = estimate_scale(SurveyConfig(), frame.telemetry, (640, 512))
    position = compute_crack_position(frame.telemetry, scale, (319.5, 255.5), (640, 512))
    assert (position.latitude_deg, position.longitude_deg) == pytest.approx((30.1332264, 120.39608), abs=2e-7)
    assert position.absolute_altitude_m == pytest.approx(26.5, abs=0.02)


def test_klv_without_timestamps_is_matched_to_frames(samples):
    frames = read_frames(samples / "klv/h264_klv.ts")
    assert [get_telemetry_values(frame)[:2] for frame in frames[:2]] == [
        pytest.approx((60.176823, 128.426759), abs=1e-7),
        pytest.approx((60.1767594, 128.4267367), abs=1e-7),
    ]
    assert [get_telemetry_values(frame)[3] for frame in frames[:2]] == pytest.approx([14190.72, 14189.5], abs=0.01)
    assert len({get_telemetry_values(frame) for frame in frames}) == 30


def test_klv_packet_checksum_is_verified(samples, video, tmp_path):
    valid_packet, invalid_packet = (
        (samples / f"klv/packet_{name}.bin").read_bytes() for name in ("good", "bad_checksum")
    )
    frame = read_frames(mux_klv(video, tmp_path / "good.ts", lambda _: valid_packet))[0]
    assert get_telemetry_values(frame)[:2] == pytest.approx((60.176823, 128.426759), abs=1e-7)
    assert get_telemetry_values(frame)[3] == pytest.approx(14190.72, abs=0.01)
    with capture_warnings() as warnings:
        assert read_frames(mux_klv(video, tmp_path / "bad.ts", lambda _: invalid_packet))[0].telemetry is None
    assert "checksum is 0xAA43 (expected 0x3E1E)" in "".join(warnings)
