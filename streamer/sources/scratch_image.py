"""An uncompressed image in an anonymous temporary file, which gives random access without using memory."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from streamer.arrays import Array
from streamer.errors import OutputError
from streamer.events import Box

_DISK_DIRECTORY = "/var/tmp"
"""Preferred to /tmp, which many Linux systems keep in memory."""


class ScratchImage:
    """Samples are uint8. Regions that were never written read as 0, and take no disk space. It is thread-safe."""

    def __init__(self, width: int, channel_count: int) -> None:
        self._channel_count, self._row_bytes = channel_count, width * channel_count
        is_disk_usable = "TMPDIR" not in os.environ and os.access(_DISK_DIRECTORY, os.W_OK)
        self._directory = _DISK_DIRECTORY if is_disk_usable else tempfile.gettempdir()
        self._lock = threading.Lock()
        with self._convert_errors():
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write_region(self, origin_xy: tuple[int, int], pixels: Array) -> None:
        with self._lock, self._convert_errors():
            for row in self._seek_rows(origin_xy, np.ascontiguousarray(pixels)):
                while row:  # An unbuffered write may be partial.
                    row = row[self._file.write(row) :]

    def read_region(self, box: Box) -> Array:
        """Return a new array with the shape (height, width, channel_count). `box` must be inside the image."""
        left, top, right, bottom = box
        pixels = np.zeros((max(bottom - top, 0), max(right - left, 0), self._channel_count), np.uint8)
        with self._lock, self._convert_errors():
            for row in self._seek_rows((left, top), pixels) if pixels.size else ():
                self._file.readinto(row)
        return pixels

    def _seek_rows(self, origin_xy: tuple[int, int], pixels: Array) -> Iterator[memoryview]:
        """Yield the bytes of each row of `pixels`, with the file positioned at that row."""
        for y, row in enumerate(pixels.reshape(len(pixels), -1), origin_xy[1]):
            self._file.seek(y * self._row_bytes + origin_xy[0] * self._channel_count)
            yield row.data

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OutputError(
                f"cannot keep the decoded image in {self._directory}: {error.strerror}; "
                "set TMPDIR to a directory with 1.2 GB free for each gigapixel"
            ) from None
