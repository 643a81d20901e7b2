"""Runs one sink on its own thread. It reads the store, so a slow or unreachable receiver never blocks detection."""

import logging
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from streamer.errors import OutputError, StreamerError
from streamer.sinks.cursor import Cursor, CursorFile
from streamer.sinks.delivery import EventDelivery
from streamer.sinks.receiver import Receiver
from streamer.sinks.rule_change import replace_rules
from streamer.sinks.settings import SinkSettings
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)

_IDLE_DISCONNECT_S = 30.0
_CHECKPOINT_INTERVAL_S = 5.0
"""The cursor is saved after each delivery, and at this interval while it skips unselected events."""
_ERROR_BACKOFF_S = 10.0
_JOIN_TIMEOUT_S = 0.5


@dataclass(frozen=True)
class SinkStatus:
    """The fields are also those of /healthz."""

    location: str
    backlog_count: int
    rejected_count: int
    delivered_count: int
    failed_attempt_count: int
    lag_s: float
    """The age of the oldest event in the backlog."""
    waiting_s: float
    """The time since the first attempt that has not been followed by a delivery."""
    last_error: str | None


class Forwarder:
    """A sink without a cursor starts after `default_after_seq`. If `after_seq` is set, it replaces any cursor."""

    def __init__(
        self, settings: SinkSettings, output_directory: Path, default_after_seq: int, after_seq: int | None = None
    ) -> None:
        self.settings = settings
        self._cursor_file, self._receiver = CursorFile(output_directory, settings.name), create_receiver(settings)
        self._wake_event, self._stop_event, self._save_lock = threading.Event(), threading.Event(), threading.Lock()
        self._has_save_error = False
        with ExitStack() as on_failure:
            self._file_lock = self._cursor_file.acquire_lock()
            on_failure.callback(self._file_lock.release)
            self._reader = reader = on_failure.enter_context(closing(StoreReader(output_directory)))
            self._last_seq = reader.read_last_seq() or 0
            cursor = self._cursor_file.read_cursor(reader.id, self._last_seq) if after_seq is None else None
            start_seq = min(default_after_seq if after_seq is None else after_seq, self._last_seq)
            cursor = cursor or Cursor(store_id=reader.id, seq=start_seq)
            cursor.location = settings.location
            if cursor.rules != settings.config.rules:
                replace_rules(cursor, settings, reader)
            on_failure.pop_all()
        self._delivery = EventDelivery(settings.label, cursor, reader, self._receiver, time.monotonic)
        self._saved_seq, self._last_save_s, self._last_attempt_s = cursor.seq, time.monotonic(), time.monotonic()
        self._save_cursor()  # Before the run's first event, so that a crash cannot move the starting point.
        # As a daemon thread, it cannot delay the exit while a receiver hangs.
        self._thread = threading.Thread(target=self._run_loop, name=f"sink-{settings.name}", daemon=True)
        self._thread.start()

    def observe_seq(self, seq: int) -> None:
        """Announce that the store has events up to `seq`. This never blocks."""
        self._last_seq = max(self._last_seq, seq)
        self._wake_event.set()

    def request_retry(self) -> None:
        self._delivery.request_retry()
        self._wake_event.set()

    def is_flushing(self, start_s: float) -> bool:
        """Return whether events remain to be tried, and the sink has progressed within its `flush_timeout_s`."""
        delivery, cursor = self._delivery, self._delivery.cursor
        has_work = cursor.count_backlog(self._last_seq) or (delivery.immediate_retry_count and cursor.rejected_seqs)
        idle_s = time.monotonic() - max(start_s, delivery.last_progress_s)
        return bool(has_work) and idle_s < self.settings.config.flush_timeout_s

    def list_rejected_seqs(self) -> list[int]:
        return sorted(set(self._delivery.cursor.rejected_seqs))

    def get_status(self) -> SinkStatus:
        delivery = self._delivery
        oldest_time, waiting_since_s = delivery.oldest_pending_time, delivery.waiting_since_s
        return SinkStatus(
            location=self.settings.location,
            backlog_count=delivery.cursor.count_backlog(self._last_seq),
            rejected_count=len(delivery.cursor.rejected_seqs),
            delivered_count=delivery.delivered_count,
            failed_attempt_count=delivery.failed_attempt_count,
            lag_s=round(max((datetime.now(UTC) - oldest_time).total_seconds(), 0), 3) if oldest_time else 0,
            waiting_s=0 if waiting_since_s is None else round(time.monotonic() - waiting_since_s, 3),
            last_error=delivery.last_error,
        )

    def close(self) -> None:
        """Stop the thread. An event that is still in flight stays pending, so it may be delivered again."""
        self._stop_event.set()
        self._wake_event.set()
        self._thread.join(_JOIN_TIMEOUT_S)
        with self._save_lock:
            self._file_lock.release()

    def _run_loop(self) -> None:
        with closing(self._reader):
            while not self._stop_event.is_set():
                self._wake_event.clear()
                try:
                    self._wake_event.wait(self._run_step())
                except Exception as error:  # noqa: BLE001 - A library's message could contain the URL.
                    cause = str(error) if isinstance(error, StreamerError) else f"unexpected {type(error).__name__}"
                    if cause != self._delivery.last_error:
                        log.error("%s: %s; delivery is retried", self.settings.label, cause)
                    self._delivery.last_error = cause
                    self._delivery.waiting_since_s = self._delivery.waiting_since_s or time.monotonic()
                    self._receiver.disconnect()
                    self._stop_event.wait(_ERROR_BACKOFF_S)
        self._save_cursor()
        self._receiver.disconnect()

    def _run_step(self) -> float:
        """Return the time to wait before the next step, unless an event arrives."""
        delivery = self._delivery
        has_queued_events = delivery.queue_events()
        attempt_s, now_s = delivery.get_next_attempt_s(), time.monotonic()
        if delivery.cursor.seq != self._saved_seq and now_s > self._last_save_s + _CHECKPOINT_INTERVAL_S:
            self._save_cursor()
        if attempt_s is not None and attempt_s <= now_s:
            self._last_attempt_s = now_s
            if delivery.send_next_event():
                self._save_cursor()
            return 0
        if now_s > self._last_attempt_s + _IDLE_DISCONNECT_S:
            self._receiver.disconnect()
        if has_queued_events or self._stop_event.is_set():
            return 0
        return _CHECKPOINT_INTERVAL_S if attempt_s is None else min(attempt_s - now_s, _CHECKPOINT_INTERVAL_S)

    def _save_cursor(self) -> None:
        """A failure does not stop delivery, because an outdated cursor only causes duplicates after a restart."""
        self._last_save_s = time.monotonic()
        try:
            with self._save_lock:
                if self._file_lock.is_locked:
                    self._cursor_file.write_cursor(self._delivery.cursor)
            self._saved_seq, self._has_save_error = self._delivery.cursor.seq, False
        except OutputError as error:
            if not self._has_save_error:
                log.warning("%s: %s; events may be sent again after a restart", self.settings.label, error)
            self._has_save_error = True


def create_receiver(settings: SinkSettings) -> Receiver:
    if settings.kind == "mqtt":
        from streamer.sinks.mqtt import MqttReceiver

        return MqttReceiver(settings)
    from streamer.sinks.webhook import WebhookReceiver

    return WebhookReceiver(settings)
