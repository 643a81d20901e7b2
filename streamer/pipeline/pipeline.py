"""The pipeline that `run` and `analyze` share.

    Source ─▶ SourceSession ─▶ Detector ─▶ Inspector ─▶ PipelineOutput ─▶ EventWriter ─▶ Store, then each EventSink
              reader thread    thread pool  in frame order                 writer thread

The inspector skips detection on frames into which it can propagate an earlier frame's detections. When detection
falls behind, a file blocks its reader, and a live source keeps its newest frame and counts the others as dropped.
Streams run concurrently in a `StreamGroup`, and files sequentially in a `FileQueue`. The caller's thread only emits
their outputs. An exception fails only the source that caused it.

On more than two cores, `run` has one pipeline in each worker process, and a `WorkerPool` merges their outputs.
"""

import math
import threading
import time
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue

from streamer.config import SurveyConfig
from streamer.detection.detector import Detector
from streamer.events import StatusEvent
from streamer.pipeline.file_queue import FileQueue
from streamer.pipeline.limiter import InFlightLimiter
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.previews import PreviewRateLimiter
from streamer.pipeline.session import SessionTask, SharedResources, SourceSession, SourceSpec
from streamer.pipeline.stream_group import StreamGroup
from streamer.results.provenance import Provenance

HEARTBEAT_INTERVAL_S = 1.0
POLL_INTERVAL_S = 0.05
_JOIN_TIMEOUT_S = 0.5
_FILE_THREAD_FRACTION = 0.25
"""The fraction of the detection threads that files use in a pipeline with streams."""


class Pipeline:
    """Sources may be added and removed while `iter_outputs` is suspended.

    With `report_unread_files`, stopping also outputs a `connecting` and an `ended` status for each queued file.
    """

    def __init__(self, detector: Detector, stop_event: threading.Event, *, report_unread_files: bool = False) -> None:
        self.previews = PreviewRateLimiter()
        self._stop_event, self._thread_count = stop_event, detector.backend.thread_count
        self._report_unread_files = report_unread_files
        self._tasks: SimpleQueue[SessionTask | Callable[[], None]] = SimpleQueue()
        self.provenance = Provenance.from_models(detector.models, SurveyConfig(), detector.backend.description)
        executor = ThreadPoolExecutor(self._thread_count, "detect")
        self._shared = SharedResources(detector, self.provenance, executor, self.previews, self._tasks.put)
        self._files: FileQueue | None = None
        self._streams = StreamGroup(self._shared, self._thread_count)
        self._latest_statuses: dict[SourceSession, StatusEvent] = {}
        """Has an entry for each session between the output of its first status and its final one."""
        self._unfinished_count = 0

    def add_sources(self, specs: Sequence[SourceSpec]) -> None:
        """Read the streams concurrently, and the files one after another."""
        self._streams.add_streams(streams := [spec for spec in specs if spec.source.live])
        self._unfinished_count += len(streams)
        if files := [spec for spec in specs if not spec.source.live]:
            self.add_sequential_sources(files)

    def add_sequential_sources(self, specs: Sequence[SourceSpec]) -> None:
        """Read the sources one after another, after any that are already queued."""
        if not self._files:
            # Streams drop the frames that they have no CPU time for, whereas files only take longer.
            thread_count = math.ceil(self._thread_count * (_FILE_THREAD_FRACTION if self._streams else 1))
            self._files = FileQueue(self._shared, thread_count)
        self._unfinished_count += len(specs)
        self._files.add_files(specs)

    def remove_sources(self, names: Container[str], reason: str = "removed") -> list[SourceSpec]:
        """End these sources. Return the files that were never opened, which have no events."""
        unread_specs = self._cancel_sources(names.__contains__, reason)
        self._unfinished_count -= len(unread_specs)
        return unread_specs

    def call_soon(self, function: Callable[[], None]) -> None:
        """Make `iter_outputs` call `function`, which may add and remove sources. Any thread may call this."""
        self._tasks.put(function)

    def iter_outputs(
        self, on_heartbeat: Callable[[], None] = lambda: None, *, wait_for_sources: bool = False
    ) -> Generator[PipelineOutput, None, None]:
        """Yield outputs until every source has ended or `stop_event` is set. `on_heartbeat` is called each second."""
        next_heartbeat_s = time.monotonic() + HEARTBEAT_INTERVAL_S
        try:
            while (self._unfinished_count or wait_for_sources) and not self._stop_event.is_set():
                yield from self._run_next_task()
                if time.monotonic() >= next_heartbeat_s:
                    next_heartbeat_s = time.monotonic() + HEARTBEAT_INTERVAL_S
                    on_heartbeat()
                    for session, status in list(self._latest_statuses.items()):
                        heartbeat = PipelineOutput(session.build_status(status.state, status.reason))
                        yield from self._emit_outputs(session, [heartbeat])
            yield from self._stop_sources()
        finally:
            self._stop_threads()

    def _run_next_task(self) -> Iterator[PipelineOutput]:
        try:
            task = self._tasks.get(timeout=POLL_INTERVAL_S)
        except Empty:
            return
        if not isinstance(task, SessionTask):
            task()
            return
        session, run, slot_count = task
        outputs = run()
        if slot_count:
            session.release_slots(slot_count)
        yield from self._emit_outputs(session, outputs)

    def _emit_outputs(self, session: SourceSession, outputs: list[PipelineOutput]) -> Iterator[PipelineOutput]:
        for output in outputs:
            if isinstance(output.event, StatusEvent):
                self._latest_statuses[session] = output.event
                if output.is_final:
                    del self._latest_statuses[session]
                    self._unfinished_count -= 1
                    self.previews.remove_source(session.name)
                    self._streams.release_session(session)
                    if self._files:
                        self._files.release_session(session)
                output.event.sources_left = self._unfinished_count
            yield output

    def _cancel_sources(self, is_selected: Callable[[str], bool], reason: str) -> list[SourceSpec]:
        """Make the selected sources end with `reason`. Return the selected files that were never opened."""
        self._streams.cancel_streams(is_selected, reason)
        return self._files.cancel_files(is_selected, reason) if self._files else []

    def _stop_sources(self) -> Iterator[PipelineOutput]:
        unread_specs = self._cancel_sources(lambda name: True, "stopped")
        while self._latest_statuses:
            yield from self._run_next_task()
        if self._report_unread_files:
            while self._unfinished_count > len(unread_specs):
                yield from self._run_next_task()
            for index, spec in enumerate(unread_specs, start=1):
                SourceSession(spec, self._shared, InFlightLimiter(1, live=False)).request_end("stopped")
                while self._unfinished_count > len(unread_specs) - index:
                    yield from self._run_next_task()

    def _stop_threads(self) -> None:
        self._streams.close()
        readers = list(self._streams.readers)
        if self._files:
            self._files.close()
            readers.append(self._files.reader)
        self._shared.executor.shutdown(cancel_futures=True)
        deadline_s = time.monotonic() + _JOIN_TIMEOUT_S
        for reader in readers:  # A reader that is blocked on the network is abandoned.
            reader.join(max(deadline_s - time.monotonic(), 0))
