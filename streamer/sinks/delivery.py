"""Decides which stored event one sink sends next, and when. Time is passed in, so it does not wait or use threads.

Events are sent in `seq` order, and a failed event is retried until it is acknowledged. The exception is an event that
the receiver rejects: it moves to `Cursor.rejected_seqs`, where it is retried without blocking later alerts.
"""

import logging
from collections.abc import Callable
from datetime import datetime

import msgspec

from streamer.events import decode
from streamer.messaging.reorder_buffer import decode_header
from streamer.sinks.cursor import Cursor
from streamer.sinks.receiver import DeliveryError, FailureScope, Message, Receiver
from streamer.sinks.rules import EventSelector
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)

_PAGE_SIZE = 50
_MAX_PENDING_COUNT = 1000
"""Further events wait in the store, which has no limit."""
_MAX_REJECTED_COUNT = 10_000
_MIN_BACKOFF_S, _MAX_BACKOFF_S, _MAX_REJECTED_BACKOFF_S, _MAX_RETRY_AFTER_S = 0.5, 10.0, 60.0, 600.0
_FAILURES_BEFORE_PROBE = 5
"""After this many failures of unknown scope, a later event is sent to find out whether only one event fails."""
_LOG_INTERVAL_S = 60.0


class EventDelivery:
    """One thread calls the methods. Others may read the attributes, and call `request_retry`."""

    def __init__(
        self, label: str, cursor: Cursor, reader: StoreReader, receiver: Receiver, clock: Callable[[], float]
    ) -> None:
        self.cursor = cursor
        self.delivered_count = self.failed_attempt_count = 0
        self.last_error: str | None = None
        self.oldest_pending_time: datetime | None = None
        self.waiting_since_s: float | None = None
        """The start of the first attempt since the last delivery. A receiver that hangs also leaves this set."""
        self.last_progress_s = clock()
        self.immediate_retry_count = len(cursor.rejected_seqs)
        """The number of rejected events to retry without a backoff."""
        self._label, self._reader, self._receiver, self._clock = label, reader, receiver, clock
        self._selector = EventSelector(cursor.rules, cursor.alerted_ids)
        self._failure_count = self._rejected_failure_count = 0
        self._backoff_end_s = self._rejected_backoff_end_s = self._retry_after_end_s = 0.0
        self._next_log_s = self._next_rejection_log_s = 0.0
        self._has_logged_failure = False

    def queue_events(self) -> bool:
        """Apply the rules to one page of new events, and return whether there were any."""
        cursor = self.cursor
        if len(cursor.pending_seqs) >= _MAX_PENDING_COUNT:
            return False
        texts = self._reader.read_event_json(cursor.seq, _PAGE_SIZE)
        for text in texts:
            seq = decode_header(text).seq
            assert seq is not None
            if not cursor.rules or self._selector.select_event(decode(text)):
                cursor.pending_seqs.append(seq)
            cursor.seq = seq
        if texts and not cursor.pending_seqs:
            self.last_progress_s = self._clock()
        return bool(texts)

    def get_next_attempt_s(self) -> float | None:
        """Return the time from which `send_next_event` may be called, or None if there is nothing to send."""
        if self.cursor.pending_seqs:
            return max(self._backoff_end_s, self._retry_after_end_s)
        if self.cursor.rejected_seqs:
            return max(0 if self.immediate_retry_count else self._rejected_backoff_end_s, self._retry_after_end_s)
        return None

    def send_next_event(self) -> bool:
        """Make one attempt, and return whether `cursor` must be saved."""
        return self._send_pending_event() if self.cursor.pending_seqs else self._retry_rejected_event()

    def request_retry(self) -> None:
        """End the backoff, and retry each rejected event once. The receiver's Retry-After still applies."""
        self._backoff_end_s, self.immediate_retry_count = 0, len(self.cursor.rejected_seqs)

    def _send_pending_event(self) -> bool:
        pending_seqs, seq = self.cursor.pending_seqs, self.cursor.pending_seqs[0]
        if self.waiting_since_s is None:
            self.waiting_since_s = self._clock()
        error = self._try_send_event(seq)
        if error and error.scope is FailureScope.UNKNOWN and self._send_probe():
            error = self._try_send_event(seq)
            if error and error.scope is FailureScope.UNKNOWN:
                error.scope = FailureScope.EVENT
        if error and error.scope is not FailureScope.EVENT:
            self._failure_count += 1
            self._backoff_end_s = self._clock() + _compute_backoff_s(self._failure_count, _MAX_BACKOFF_S)
            self._log_failure(error)
            return False
        if error:
            self._add_rejected_event(seq, error)
        pending_seqs.remove(seq)
        self._failure_count, self.last_progress_s, self.oldest_pending_time = 0, self._clock(), None
        return True

    def _send_probe(self) -> bool:
        """Send a later event if one is due, and return whether it was delivered. Each probe uses another event."""
        later_seqs, probe_index = self.cursor.pending_seqs[1:], self._failure_count + 1 - _FAILURES_BEFORE_PROBE
        if probe_index < 0 or not later_seqs:
            return False
        if self._try_send_event(seq := later_seqs[probe_index % len(later_seqs)]):
            return False
        self.cursor.pending_seqs.remove(seq)
        return True

    def _add_rejected_event(self, seq: int, error: DeliveryError) -> None:
        rejected_seqs, now_s = self.cursor.rejected_seqs, self._clock()
        if not rejected_seqs:
            self._rejected_failure_count, self._rejected_backoff_end_s = 1, now_s + _MIN_BACKOFF_S
        rejected_seqs.append(seq)
        if len(rejected_seqs) > _MAX_REJECTED_COUNT:
            log.error(
                "%s has rejected over %d events, so event %d is no longer retried; `deliver --after-seq` can resend it",
                self._label,
                _MAX_REJECTED_COUNT,
                rejected_seqs.pop(0),
            )
        elif now_s >= self._next_rejection_log_s:
            self._next_rejection_log_s = now_s + _LOG_INTERVAL_S
            log.warning("%s rejected event %d: %s; it is retried after the later events", self._label, seq, error)

    def _retry_rejected_event(self) -> bool:
        rejected_seqs = self.cursor.rejected_seqs
        if error := self._try_send_event(rejected_seqs[0]):
            rejected_seqs.append(rejected_seqs[0])
            self._rejected_failure_count += 1
            backoff_s = _compute_backoff_s(self._rejected_failure_count, _MAX_REJECTED_BACKOFF_S)
            self._rejected_backoff_end_s = self._clock() + backoff_s
        else:
            self._rejected_failure_count, self._rejected_backoff_end_s = 0, 0
        del rejected_seqs[0]
        self.immediate_retry_count = max(min(self.immediate_retry_count - 1, len(rejected_seqs)), 0)
        return not error

    def _try_send_event(self, seq: int) -> DeliveryError | None:
        try:
            self._receiver.send_message(self._read_message(seq))
        except DeliveryError as error:
            self.failed_attempt_count += 1
            self.last_error = str(error)
            self._retry_after_end_s = self._clock() + min(error.retry_after_s, _MAX_RETRY_AFTER_S)
            return error
        self.delivered_count += 1
        self.waiting_since_s, self.last_progress_s = None, self._clock()
        if not self.cursor.rejected_seqs:
            self.last_error = None
        if self._has_logged_failure:
            self._has_logged_failure = False
            log.info("%s accepts events again", self._label)
        return None

    def _read_message(self, seq: int) -> Message:
        texts = self._reader.read_event_json(seq - 1, 1)
        if not texts or (header := decode_header(texts[0])).seq != seq:
            raise DeliveryError("the event was deleted from the store", FailureScope.EVENT)
        if self.cursor.pending_seqs[:1] == [seq]:
            self.oldest_pending_time = msgspec.convert(header.time, datetime)
        return Message(f"{self.cursor.store_id}_{seq}", header.type, header.source, texts[0].encode())

    def _log_failure(self, error: DeliveryError) -> None:
        # A single failure is normal when the receiver has closed an idle connection.
        if self._failure_count > 1 and (now_s := self._clock()) >= self._next_log_s:
            self._next_log_s, self._has_logged_failure = now_s + _LOG_INTERVAL_S, True
            log.warning("%s: %s; the events are stored, and delivery is retried", self._label, error)


def _compute_backoff_s(failure_count: int, max_backoff_s: float) -> float:
    return min(_MIN_BACKOFF_S * 2.0 ** min(failure_count - 1, 30), max_backoff_s)
