"""Backpressure: limits the number of frames that are decoded but not yet output."""

import math
import threading
import time

from streamer.sources.source import MAX_VIDEO_PIXELS, Frame

_EXCLUSIVE_MIN_PIXELS = 70_000_000
_FILE_SLOT_FACTOR = 4
"""A file's decoder must be able to continue during a search, which can take as long as decoding ten frames."""
_MAX_PIXELS_PER_SLOT, _PHOTO_SLOT_COUNT = 2_500_000, 4
"""A larger video frame takes two slots."""
_POLL_INTERVAL_S = 0.1


class InFlightLimiter:
    """A semaphore. A stream has a slot for each detection thread, one for a queued frame and one for inspection."""

    def __init__(self, thread_count: int, *, live: bool) -> None:
        self.slot_count = (thread_count + 2) * (1 if live else _FILE_SLOT_FACTOR)
        self._free_count = self._max_slot_count = self.slot_count
        self._condition = threading.Condition()

    def set_share(self, fraction: float) -> None:
        """Keep `fraction` of the original slots, rounded up."""
        slot_count = math.ceil(fraction * self._max_slot_count)
        with self._condition:
            self._free_count += slot_count - self.slot_count
            self.slot_count = slot_count

    def count_slots(self, frame: Frame) -> int:
        """A very large photo needs up to 2 GB of memory, so it takes half of the slots or all of them."""
        width, height = frame.buffer.size_wh
        if width * height <= MAX_VIDEO_PIXELS:
            return _PHOTO_SLOT_COUNT if frame.is_photo else 1 + (width * height > _MAX_PIXELS_PER_SLOT)
        return self.slot_count if width * height > _EXCLUSIVE_MIN_PIXELS else self.slot_count // 2

    def wait_for_slots(self, count: int, stop_event: threading.Event, deadline_s: float = math.inf) -> bool:
        """Block until `count` slots are free, or until `deadline_s`. Return False if `stop_event` is set."""
        with self._condition:
            while self._free_count < count and not stop_event.is_set() and (now_s := time.monotonic()) < deadline_s:
                self._condition.wait(min(_POLL_INTERVAL_S, deadline_s - now_s))
        return not stop_event.is_set()

    def try_acquire_slots(self, count: int) -> bool:
        with self._condition:
            if self._free_count < count:
                return False
            self._free_count -= count
            return True

    def release_slots(self, count: int) -> None:
        with self._condition:
            self._free_count += count
            self._condition.notify()
