"""Holds records in memory, within limits, while the store cannot be written."""

import logging
from collections import Counter, deque
from collections.abc import Iterable
from copy import copy
from itertools import islice

from streamer.results.sightings import Sighting
from streamer.store.store import EventRecord, KeyframeRecord, StoreRecord, UnanalysedFileRecord

log = logging.getLogger(__name__)

MAX_RECORDS = 10_000
"""The limit for each kind of record."""
MAX_JPEG_BYTES = 100_000_000


class RetryBuffer:
    def __init__(self) -> None:
        self._records: deque[StoreRecord] = deque()
        self._buffered_counts: Counter[str] = Counter()
        self._dropped_counts: Counter[str] = Counter()
        self._jpeg_bytes = 0

    def add_records(self, records: Iterable[StoreRecord]) -> None:
        """Beyond the limits, records or their evidence are dropped and counted. The start of a pass never is."""
        for record in records:
            if isinstance(record, Sighting):  # They are large, and without them a crack is matched by its best frame.
                continue
            kind = _get_kind(record)
            if self._buffered_counts[kind] >= MAX_RECORDS and not getattr(record, "provenance", None):
                self._count_dropped(kind)
                continue
            if isinstance(record, EventRecord):
                evidence = record.evidence
                if evidence and self._jpeg_bytes >= MAX_JPEG_BYTES:
                    self._count_dropped("evidence images")
                    evidence = None
                # The original event is about to get a `store_error`, which must not be stored.
                record = record._replace(event=copy(record.event), evidence=evidence)
            elif isinstance(record, KeyframeRecord):  # Its image must not take the space that the events need.
                record = record._replace(jpeg=None)
            self._records.append(record)
            self._buffered_counts[kind] += 1
            self._jpeg_bytes += _get_jpeg_size(record)

    def peek_records(self, max_count: int) -> list[StoreRecord]:
        """Return the oldest records, without removing them."""
        return list(islice(self._records, max_count))

    def remove_records(self, count: int) -> None:
        for _ in range(count):
            record = self._records.popleft()
            self._buffered_counts[_get_kind(record)] -= 1
            self._jpeg_bytes -= _get_jpeg_size(record)

    def describe_loss(self) -> str:
        """Return the counts of what was dropped or is still buffered, or an empty string."""
        return " and ".join(f"{count} {kind}" for kind, count in (self._dropped_counts + self._buffered_counts).items())

    def _count_dropped(self, kind: str) -> None:
        if not self._dropped_counts[kind]:
            log.error("the store is not writable and the retry buffer is full, so %s are being dropped", kind)
        self._dropped_counts[kind] += 1


def _get_kind(record: StoreRecord) -> str:
    if isinstance(record, UnanalysedFileRecord):
        return "names of pending files"
    if isinstance(record, KeyframeRecord):
        return "keyframes"
    return "events" if isinstance(record, EventRecord) else "waypoints"


def _get_jpeg_size(record: StoreRecord) -> int:
    return len(record.evidence.jpeg) if isinstance(record, EventRecord) and record.evidence else 0
