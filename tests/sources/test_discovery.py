import errno
import os
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from streamer.config import SourceConfig
from streamer.errors import ConfigError, InputError
from streamer.sources.discovery import (
    DirectoryScan,
    create_file_source,
    create_named_sources,
    require_readable_source,
)
from streamer.sources.naming import make_unique_slugs
from streamer.sources.source import SkippedInput
from tests.sources.samples import capture_warnings, encode_test_video, read_frames
from tests.support.commands import run_ffmpeg


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@given(st.lists(st.text(max_size=100) | st.sampled_from(["a", "A", "a-2", "a 2"]), max_size=8))
def test_slugs_are_unique_and_topic_safe(names):
    slugs = make_unique_slugs(names)
    assert len(set(slugs)) == len(names)
    assert all(re.fullmatch(r"[a-z0-9_]+(-[a-z0-9_]+)*", slug) for slug in slugs)


def test_sources_are_named_after_file_or_server():
    sources = create_named_sources(
        [SourceConfig("pier", "x.mp4")], ["card/Brücke 1.MP4", "pier.mp4", "rtsp://u:p@10.0.0.7:8554/key?t=1"]
    )
    assert list(sources) == ["pier", "brucke-1", "pier-2", "10-0-0-7-8554-fe205f31"]


def get_name(url):
    (name,) = create_named_sources([], [url])
    return name


def test_stream_name_depends_only_on_server_and_resource(monkeypatch):
    urls = ["rtsp://cam/north", "rtsp://cam/south", "rtsp://cam/north?channel=2", "rtsp://cam/north?channel=3"]
    names = list(create_named_sources([], urls))
    assert names == [get_name(url) for url in urls]
    assert all(re.fullmatch("cam-[0-9a-f]{8}", name) for name in names)
    assert get_name("rtsp://pilot:a@CAM/north/?user=pilot&pass=b") == names[0]
    assert get_name("udp://127.0.0.1:5600?pkt_size=1316") == "127-0-0-1-5600"
    monkeypatch.setenv("CRACK_STREAMER_PASSWORD", "first")
    first_name = get_name("rtmp://cam/live/{password}")
    monkeypatch.setenv("CRACK_STREAMER_PASSWORD", "second")
    assert get_name("rtmp://cam/live/{password}") == first_name


@given(st.permutations(["north/a.mp4", "south/a.mp4", "b.mp4", "b.mov", "c d.mp4", "C-D.mp4", "e.mp4"]))
def test_file_names_ignore_argument_order(targets):
    names = dict(zip(targets, create_named_sources([], targets), strict=True))
    assert [names[target] for target in sorted(targets)] == [
        "c-d",
        "b-mov",
        "b-mp4",
        "c-d-2",
        "e",
        "north-a",
        "south-a",
    ]


@given(st.text("ab:/?#@%[] ", max_size=6), st.sampled_from(["rtsp://", "RTSP://", "rtps://", "rtsp:/", ""]))
def test_malformed_url_never_exposes_password(middle, scheme):
    try:
        ((name, source),) = create_named_sources(
            [], [f"{scheme}pilot:hunter{middle}hunter@cam:554/live?key=hunter"]
        ).items()
        visible_text = f"{name} {source.location}"
    except ConfigError as error:
        visible_text = str(error)
    assert "hunter" not in visible_text


def test_scan_finds_each_video_and_photo_once(tmp_path):
    create_files(tmp_path, "a.JPG", "day 2/a.JPG", "day 2/b.Mp4", "notes.txt", "._a.JPG", "out/masks/a.JPG.png")
    files = DirectoryScan(
        [tmp_path, tmp_path / "day 2/../a.JPG"], should_skip=lambda directory: directory.name == "masks"
    ).files
    assert files == {Path(name): tmp_path / name for name in ("a.JPG", "day 2/a.JPG", "day 2/b.Mp4")}


def test_colliding_relative_paths_keep_parent_directories(tmp_path):
    create_files(tmp_path, "north/a.jpg", "south/a.jpg")
    files = DirectoryScan([tmp_path / "north", tmp_path / "south"]).files
    assert list(files) == [Path("north/a.jpg"), Path("south/a.jpg")]


def test_scan_reports_unsupported_files_and_keeps_the_others(tmp_path):
    create_files(tmp_path, "good/a.jpg", "raw/a.DNG", "raw/b.dng")
    (tmp_path / "good/loop.jpg").symlink_to("loop.jpg")
    scan = DirectoryScan([tmp_path / "raw", tmp_path / "good"])
    assert list(scan.files) == [Path("a.jpg"), Path("loop.jpg")]
    assert scan.skipped_files == dict.fromkeys(
        (tmp_path / "raw/a.DNG", tmp_path / "raw/b.dng"), "a raw photo; export it as JPEG or TIFF"
    )
    assert scan.problems == [f"{tmp_path}/raw: the directory contains no supported video or photo"]


@given(st.lists(st.text("ab/", min_size=80, max_size=90), max_size=3))
def test_reserved_slugs_are_not_reused(names):
    reserved = set(make_unique_slugs(names * 2))
    assert reserved.isdisjoint(make_unique_slugs(names, reserved))


def test_scan_ignores_argument_order(tmp_path):
    create_files(tmp_path, "day/a.jpg", "day/a.png", "b.jpg")
    paths = [tmp_path / "day/a.png", tmp_path / "day/a.jpg", tmp_path]
    assert list(DirectoryScan(paths).files.items()) == list(DirectoryScan(paths[::-1]).files.items())


def test_unknown_suffix_is_classified_by_content(tmp_path):
    video = encode_test_video(tmp_path / "video.ts", frame_count=3, size="64x48")
    (card := tmp_path / "card").mkdir()
    shutil.copy(video, card / "recording.dat")
    shutil.copy(video, card / "recording.LRF")
    run_ffmpeg("-i", video, card / "animation.gif", "-frames:v", 1, card / "still.dpx")
    Image.new("L", (64, 48)).save(card / "photo", "JPEG")
    (card / "unknown.xyz").write_bytes(bytes(range(256)))
    (card / "playlist.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{video}\n#EXT-X-ENDLIST\n")
    create_files(tmp_path, "card/photos.zip", "card/Thumbs.db", "card/recording.SRT", "elsewhere/a.jpg")
    (card / "link").symlink_to(tmp_path / "elsewhere")
    (card / "loop").symlink_to(card)
    scan = DirectoryScan([card])
    assert {str(name): [frame.is_photo for frame in read_frames(path)] for name, path in scan.files.items()} == {
        "animation.gif": [False] * 3,
        "photo": [True],
        "recording.dat": [False] * 3,
        "still.dpx": [True],
    }
    assert scan.skipped_files == {
        card / "link": "a symbolic link to a directory; pass it as an argument",
        card / "photos.zip": "an archive; extract it",
        card / "unknown.xyz": "not a photo or video in a supported format",
    }


def test_named_raw_photo_is_skipped(tmp_path):
    Image.new("L", (64, 48)).save(tmp_path / "a.NEF", "TIFF")
    with pytest.raises(SkippedInput, match="a raw photo"):
        read_frames(tmp_path / "a.NEF")


def test_readability_check_neither_decodes_nor_logs(tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 9
    Image.new("L", (64, 48)).save(tmp_path / "a.jpg", exif=exif, xmp=b"<corrupt")
    video = encode_test_video(tmp_path / "b.mp4", frame_count=1, size="64x48")
    video.with_suffix(".srt").touch()
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda image: pytest.fail("the photo was decoded"))
    with capture_warnings() as warnings:
        for path in (tmp_path / "a.jpg", video):
            require_readable_source([create_file_source(path)])
    assert warnings == []
    with pytest.raises(InputError, match="not a photo"):
        require_readable_source([create_file_source(shutil.copy(video, tmp_path / "c.jpg"))])


def test_readability_error_lists_at_most_three_files(tmp_path):
    with pytest.raises(InputError, match=r"2\.jpg: No such file or directory; and 7 more$"):
        require_readable_source(create_file_source(tmp_path / f"{index}.jpg") for index in range(10))


def test_unreadable_directory_is_listed_as_skipped(tmp_path, monkeypatch):
    """The error is injected, because file permissions do not apply to root."""
    (tmp_path / "locked").mkdir()
    scan_directory = os.scandir

    def deny_locked_directory(path):
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scan_directory(path)

    monkeypatch.setattr(os, "scandir", deny_locked_directory)
    assert DirectoryScan([tmp_path]).skipped_files == {
        tmp_path / "locked": "a directory that cannot be read: Permission denied"
    }
