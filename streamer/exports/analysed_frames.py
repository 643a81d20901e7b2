"""Reads an input file again, for its annotated copy."""

import threading
from collections.abc import Iterator
from itertools import islice

from streamer.errors import InputError
from streamer.files import require_readable_file
from streamer.results.source_pass import SourcePass
from streamer.sources.photo import PhotoFile
from streamer.sources.source import Frame
from streamer.sources.video import VideoFile


def read_analysed_frames(source_pass: SourcePass) -> Iterator[Frame]:
    """Yield the frames or pages that were analysed, and stop before the damage that may follow them."""
    source = (PhotoFile if source_pass.is_photo else VideoFile)(source_pass.local_path)
    try:
        require_readable_file(source.path)
    except InputError as error:
        raise InputError(f"{error}; if it has moved, run `analyze` on its new path with the same --out") from None
    if (file := source_pass.provenance.file) and not file.matches_file(source.path):
        raise InputError(f"{source.location}: the file has changed since it was analysed")
    frames = (item for item in source.read(threading.Event()) if isinstance(item, Frame))
    yield from islice(frames, source_pass.status.frames_analysed or source_pass.frame_count)
