"""Reads files one after another, and inspects them on a thread that no stream uses."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from streamer.pipeline.limiter import InFlightLimiter
from streamer.pipeline.serial_executor import SerialExecutor
from streamer.pipeline.session import SharedResources, SourceSession, SourceSpec


class FileQueue:
    """A file gets its session only when it is opened, and all files share one limiter, so memory use is constant."""

    def __init__(self, shared: SharedResources, thread_count: int) -> None:
        self._inspection_pool = ThreadPoolExecutor(1, "inspect")
        self._task_executor = SerialExecutor(self._inspection_pool, shared.enqueue_task)
        detection_executor = ThreadPoolExecutor(thread_count, "detect-file")
        self._shared = replace(shared, executor=detection_executor, enqueue_task=self._task_executor.submit_task)
        self._limiter = InFlightLimiter(thread_count, live=False)
        self._condition = threading.Condition()
        self._queued_specs: deque[SourceSpec] = deque()
        self._open_sessions: deque[SourceSession] = deque()
        """The sessions whose final status has not been output, oldest first."""
        self._is_closed = False
        self.reader = threading.Thread(target=self._read_files, name="read", daemon=True)
        self.reader.start()

    def add_files(self, specs: Iterable[SourceSpec]) -> None:
        with self._condition:
            self._queued_specs.extend(specs)
            self._condition.notify()

    def cancel_files(self, is_selected: Callable[[str], bool], reason: str) -> list[SourceSpec]:
        """End the open files whose names are selected, and dequeue and return the selected files that are not open."""
        with self._condition:
            cancelled_specs = [spec for spec in self._queued_specs if is_selected(spec.name)]
            self._queued_specs = deque(spec for spec in self._queued_specs if not is_selected(spec.name))
            sessions = [session for session in self._open_sessions if is_selected(session.name)]
        for session in reversed(sessions):  # Newest first, so that ending a file does not start the next one.
            session.request_end(reason)
        if sessions:  # Their final statuses must precede the first status of a new source with the same name.
            self._task_executor.flush_tasks()
        return cancelled_specs

    def release_session(self, session: SourceSession) -> None:
        with self._condition:
            if session in self._open_sessions:
                self._open_sessions.remove(session)
                self._condition.notify()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify()
            for session in self._open_sessions:
                session.stop_reading()
        self._task_executor.close()
        self._inspection_pool.shutdown(cancel_futures=True)
        self._shared.executor.shutdown(cancel_futures=True)

    def _read_files(self) -> None:
        while session := self._open_next_session():
            session.read_source()

    def _open_next_session(self) -> SourceSession | None:
        with self._condition:
            # An unreadable file takes no slot, so the sessions need a limit of their own.
            max_session_count = self._limiter.slot_count // 2
            self._condition.wait_for(
                lambda: self._is_closed or (self._queued_specs and len(self._open_sessions) < max_session_count)
            )
            if self._is_closed:
                return None
            self._open_sessions.append(SourceSession(self._queued_specs.popleft(), self._shared, self._limiter))
            return self._open_sessions[-1]
