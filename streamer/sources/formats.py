"""Classifies a file as a photo, a video, imagery that is not analysed, or no input at all."""

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from streamer.errors import InputError
from streamer.files import format_path, require_readable_file
from streamer.sources.pages import RAW_SKIP_REASON
from streamer.sources.photo import PHOTO_SUFFIXES, is_photo_content
from streamer.sources.source import Frame, SkippedInput
from streamer.sources.video import VIDEO_SUFFIXES, is_video_content

_RAW_PHOTO_SUFFIXES = (
    "3fr arw cr2 cr3 crw dcr dng erf fff gpr iiq kdc mef mos mrw nef nrw orf pef raf raw rw2 rwl sr2 srf srw x3f"
)
SKIP_REASONS_BY_SUFFIX = {
    f".{suffix}": reason
    for suffixes, reason in (
        (_RAW_PHOTO_SUFFIXES, RAW_SKIP_REASON),
        ("braw crm r3d", "a raw video; export it as MP4 or MOV"),
        ("360 insp insv osv", "an unstitched 360° recording; export a flat view of it"),
        ("7z bz2 gz rar tar tgz xz zip zst", "an archive; extract it"),
    )
    for suffix in suffixes.split()
}
_IGNORED_SUFFIXES = frozenset(
    f".{suffix}"
    for suffixes in (
        "aae ass bdm cpi mpl srt vtt xmp",  # Sidecars
        "lrf lrv msk ovr rrd scr thm",  # Proxies and thumbnails
        "cpg dbf dxf gpx kml kmz las laz mrk nav obs prj rtk shp shx tlog ulg",  # Survey data and flight logs
        "aac flac m4a mp3 ogg wav",  # Audio
        "csv doc docx geojson html ini json jsonl log ods odt pdf pptx txt xls xlsx xml",  # Documents
        "db db-shm db-wal lnk lock sqlite sqlite3 sqlite3-journal sqlite3-shm sqlite3-wal",  # Databases, system files
    )
    for suffix in suffixes.split()
)
_GNSS_LOG_PATTERN = re.compile(r"_(eventlog|ppkraw)\.bin$")
"""DJI's RTK drones write these beside the photos of each mission."""
_TEXT_PROBE_BYTES = 4096
_CONTROL_BYTE_PATTERN = re.compile(rb"[\x00-\x08\x0e-\x1a]")


@dataclass(frozen=True)
class Unsupported:
    """A file that could hold imagery, but is not analysed."""

    reason: str


@dataclass(frozen=True)
class SkippedFile:
    """The source for a file whose suffix is that of an unsupported format. FFmpeg might decode only its thumbnail."""

    path: Path
    live = False

    @property
    def location(self) -> str:
        return format_path(self.path.absolute())

    def require_readable(self) -> None:
        require_readable_file(self.path)

    def read(self, stop_event: threading.Event) -> Iterator[Frame]:
        self.require_readable()
        raise SkippedInput(self.location, SKIP_REASONS_BY_SUFFIX[self.path.suffix.lower()])


def classify_file(path: Path) -> Literal["photo", "video"] | Unsupported | None:
    """Classify by suffix if it is known, and otherwise by content. Return None for a file that holds no imagery."""
    suffix = path.suffix.lower()
    if suffix in PHOTO_SUFFIXES:
        return "photo"
    if suffix in VIDEO_SUFFIXES:
        return "video"
    if suffix in SKIP_REASONS_BY_SUFFIX:
        return Unsupported(SKIP_REASONS_BY_SUFFIX[suffix])
    if suffix in _IGNORED_SUFFIXES or _GNSS_LOG_PATTERN.search(path.name.lower()):
        return None
    return _classify_content(path)


def _classify_content(path: Path) -> Literal["photo", "video"] | Unsupported | None:
    with suppress(OSError):
        if not path.stat().st_size:  # Pipes and devices also have this size.
            return None
    try:
        require_readable_file(path)
        with path.open("rb") as file:
            header = file.read(_TEXT_PROBE_BYTES)
    except (InputError, OSError) as error:
        return Unsupported(str(error).rpartition(": ")[2])
    if is_photo_content(path):
        return "photo"
    # FFmpeg must not probe text, since it would follow a playlist to other files.
    if _is_text(header) and not header.startswith(b"YUV4MPEG2"):
        return None
    return "video" if is_video_content(path) else Unsupported("not a photo or video in a supported format")


def _is_text(header: bytes) -> bool:
    return header.startswith((b"\xff\xfe", b"\xfe\xff")) or not _CONTROL_BYTE_PATTERN.search(header)
