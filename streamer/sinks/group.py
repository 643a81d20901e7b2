"""Starts, replaces, flushes and stops the sinks of one store."""

import logging
import shlex
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from streamer.sinks.cursor import iter_cursor_files
from streamer.sinks.forwarder import Forwarder, SinkStatus
from streamer.sinks.settings import SinkSettings

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.02
_STOP_TIMEOUT_S = 3.0
"""The longest flush after a signal. It is well below the systemd unit's TimeoutStopSec."""
_FLUSH_LOG_DELAY_S = 1.0


class SinkGroup:
    def __init__(self, output_directory: Path, store_id: str, last_seq: int) -> None:
        self._output_directory, self._store_id = output_directory, store_id
        self._initial_seq = self._last_seq = last_seq
        self._forwarders: dict[str, Forwarder] = {}
        """It is replaced on each change and never mutated, so other threads can read it without a lock."""

    def apply_settings(
        self, sinks: Sequence[SinkSettings], *, default_after_seq: int | None = None, after_seq: int | None = None
    ) -> None:
        """Run exactly `sinks`. Unchanged sinks continue.

        A sink without a cursor starts after `default_after_seq`, or else after the latest event. `after_seq` replaces
        the cursors.
        """
        start_seq = self._last_seq if default_after_seq is None else default_after_seq
        for name, forwarder in self._forwarders.items():
            if forwarder.settings not in sinks:
                forwarder.close()
                self._forwarders = {key: other for key, other in self._forwarders.items() if key != name}
        for sink in sinks:
            if sink.name not in self._forwarders:
                forwarder = Forwarder(sink, self._output_directory, start_seq, after_seq)
                self._forwarders = self._forwarders | {sink.name: forwarder}
                forwarder.observe_seq(self._last_seq)
                backlog_count = forwarder.get_status().backlog_count
                log.info("sending to %s%s", sink.label, f"; backlog: {backlog_count}" if backlog_count else "")
                if sink.exposes_credentials:
                    log.warning("%s: the credentials are sent unencrypted; use %ss://", sink.label, sink.url.scheme)

    def warn_about_unused_cursors(self) -> None:
        """A sink without a `name` gets a new cursor when its URL changes, which would leave its backlog unnoticed."""
        for file in iter_cursor_files(self._output_directory):
            cursor = file.path.stem not in self._forwarders and file.read_cursor(self._store_id, self._last_seq)
            if cursor and (seqs := cursor.pending_seqs + cursor.rejected_seqs):
                log.warning(
                    "sink %s (%s) is not configured, and has undelivered events after seq %d;"
                    " send them with `crack-streamer deliver`, or delete %s",
                    file.path.stem,
                    cursor.location,
                    min(seqs) - 1,
                    file.path,
                )

    def observe_seq(self, seq: int) -> None:
        self._last_seq = seq
        for forwarder in self._forwarders.values():
            forwarder.observe_seq(seq)

    def get_statuses(self) -> dict[str, SinkStatus]:
        return {name: forwarder.get_status() for name, forwarder in self._forwarders.items()}

    def flush_events(self, stop_event: threading.Event, stop_timeout_s: float = _STOP_TIMEOUT_S) -> None:
        """Wait until each sink has finished or timed out, and for at most `stop_timeout_s` after `stop_event`."""
        forwarders, start_s = list(self._forwarders.values()), time.monotonic()
        stop_s, has_logged = None, False
        for forwarder in forwarders:
            forwarder.request_retry()
        while labels := [forwarder.settings.label for forwarder in forwarders if forwarder.is_flushing(start_s)]:
            now_s = time.monotonic()
            if stop_event.is_set() and now_s >= (stop_s := stop_s or now_s) + stop_timeout_s:
                return
            if not has_logged and not stop_s and now_s > start_s + _FLUSH_LOG_DELAY_S:
                has_logged = True
                log.info("waiting for %s; Ctrl-C leaves the remaining events for a later delivery", ", ".join(labels))
            time.sleep(_POLL_INTERVAL_S)

    def report_undelivered_events(self, level: int, *, ignore_earlier_rejections: bool = False) -> bool:
        """Log each sink's undelivered events at `level`, and return whether there are any.

        With `ignore_earlier_rejections`, rejected events from before this group's start cause only a warning.
        """
        has_failure = False
        for forwarder in self._forwarders.values():
            status, rejected_seqs = forwarder.get_status(), forwarder.list_rejected_seqs()
            if not (count := status.backlog_count + len(rejected_seqs)):
                continue
            is_ignored = ignore_earlier_rejections and not status.backlog_count
            is_ignored = is_ignored and rejected_seqs[-1] <= self._initial_seq
            has_failure |= not is_ignored
            rejected_clause = f", {len(rejected_seqs)} rejected, from seq {rejected_seqs[0]}" if rejected_seqs else ""
            log.log(
                logging.WARNING if is_ignored else level,
                "%s: %s (undelivered events: %d%s); the events are stored, and the next run sends them, as does"
                " `crack-streamer deliver %s` with the same --webhook, --mqtt or --config",
                forwarder.settings.label,
                status.last_error or "delivery has not finished",
                count,
                rejected_clause,
                shlex.quote(str(self._output_directory)),
            )
        return has_failure

    def close(self) -> None:
        self.apply_settings(())
