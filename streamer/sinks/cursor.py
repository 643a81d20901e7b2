"""Stores each sink's delivery state in `<output directory>/sinks/<name>.json`. The files contain no credentials."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from streamer.config import RuleConfig
from streamer.errors import ConfigError
from streamer.files import remove_stale_temporary_files, wrap_write_errors, write_atomically
from streamer.sinks.rules import AlertedIds

log = logging.getLogger(__name__)

_CURSOR_DIRECTORY = "sinks"


class Cursor(msgspec.Struct, kw_only=True):
    store_id: str
    seq: int
    """The last event to which the rules were applied. Each event up to it is delivered, not selected or listed here."""
    location: str = ""
    rules: tuple[RuleConfig, ...] = ()
    pending_seqs: list[int] = []
    rejected_seqs: list[int] = []
    """The events that the receiver has rejected. They are retried when no event is pending."""
    alerted_ids: AlertedIds = {}

    def count_backlog(self, last_seq: int) -> int:
        """Return the number of events that are pending, or to which the rules have not been applied."""
        return max(last_seq - self.seq, 0) + len(self.pending_seqs)


class CursorFile:
    def __init__(self, output_directory: Path, sink_name: str) -> None:
        self.path = output_directory / _CURSOR_DIRECTORY / f"{sink_name}.json"

    def acquire_lock(self) -> BaseFileLock:
        lock = FileLock(self.path.with_suffix(".lock"), timeout=0, thread_local=False)
        with wrap_write_errors(self.path):
            try:
                self.path.parent.mkdir(exist_ok=True)
                lock.acquire()
            except Timeout:
                raise ConfigError(f"another crack-streamer process is delivering to sink {self.path.stem}") from None
        remove_stale_temporary_files(self.path.parent)
        return lock

    def read_cursor(self, store_id: str, last_seq: int) -> Cursor | None:
        """Return None if the sink has no cursor for this store."""
        try:
            cursor = msgspec.json.decode(self.path.read_bytes(), type=Cursor)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise ConfigError(f"{self.path}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("%s is damaged (%s), so its sink starts again at the first event", self.path, error)
            return Cursor(store_id=store_id, seq=0)
        if cursor.store_id != store_id:
            return None
        # A store that was restored from a backup assigns the later numbers again.
        cursor.seq = min(cursor.seq, last_seq)
        cursor.pending_seqs = [seq for seq in cursor.pending_seqs if seq <= last_seq]
        cursor.rejected_seqs = [seq for seq in cursor.rejected_seqs if seq <= last_seq]
        return cursor

    def write_cursor(self, cursor: Cursor) -> None:
        with write_atomically(self.path) as temporary_path, temporary_path.open("wb") as file:
            file.write(msgspec.json.encode(cursor))
            file.flush()
            os.fsync(file.fileno())


def iter_cursor_files(output_directory: Path) -> Iterator[CursorFile]:
    for path in sorted((output_directory / _CURSOR_DIRECTORY).glob("[!.]*.json")):
        yield CursorFile(output_directory, path.stem)
