"""Reads streams concurrently. Each has a reader thread, and they share a pool of inspection threads."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from streamer.pipeline.limiter import InFlightLimiter
from streamer.pipeline.serial_executor import SerialExecutor
from streamer.pipeline.session import SharedResources, SourceSession, SourceSpec


class _Stream(NamedTuple):
    task_executor: SerialExecutor
    limiter: InFlightLimiter


class StreamGroup:
    """The streams are scheduled on `thread_count` threads, since more would only contend for the GIL."""

    def __init__(self, shared: SharedResources, thread_count: int) -> None:
        self._shared, self._thread_count = shared, thread_count
        self._inspection_pool = ThreadPoolExecutor(thread_count, "inspect")
        self._streams: dict[SourceSession, _Stream] = {}
        self.readers: list[threading.Thread] = []
        """A reader may outlive its session while it is blocked on the network."""

    def __len__(self) -> int:
        return len(self._streams)

    def add_streams(self, specs: Iterable[SourceSpec]) -> None:
        readers = []
        for spec in specs:
            task_executor = SerialExecutor(self._inspection_pool, self._shared.enqueue_task)
            limiter = InFlightLimiter(self._thread_count, live=True)
            session = SourceSession(spec, replace(self._shared, enqueue_task=task_executor.submit_task), limiter)
            readers.append(threading.Thread(target=session.read_source, name="read", daemon=True))
            self._streams[session] = _Stream(task_executor, limiter)
            session.enqueue_state("connecting")
            task_executor.flush_tasks()
        self._resize_limiters()
        for reader in readers:  # Started last, so that every stream's `connecting` precedes the first failure.
            reader.start()
        self.readers = [reader for reader in self.readers if reader.is_alive()] + readers

    def cancel_streams(self, is_selected: Callable[[str], bool], reason: str) -> None:
        sessions = [session for session in self._streams if is_selected(session.name)]
        for session in sessions:
            session.request_end(reason)
        for session in sessions:  # Their final statuses must precede the first status of a new source with that name.
            self._streams[session].task_executor.flush_tasks()

    def release_session(self, session: SourceSession) -> None:
        if stream := self._streams.pop(session, None):
            stream.task_executor.close()
            self._resize_limiters()

    def close(self) -> None:
        for session in self._streams:
            session.stop_reading()
        for stream in self._streams.values():
            stream.task_executor.close()
        self._inspection_pool.shutdown(cancel_futures=True)

    def _resize_limiters(self) -> None:
        """All streams together get the slots of two, because each frame in flight delays the others."""
        for stream in self._streams.values():
            stream.limiter.set_share(min(2 / len(self._streams), 1))
