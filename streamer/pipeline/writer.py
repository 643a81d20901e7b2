"""Stores the pipeline's outputs, and then passes them to the sinks. `run` and `analyze` both write through this."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace as replace_fields
from pathlib import Path

from msgspec.structs import replace

from streamer.errors import OutputError
from streamer.events import StatusEvent
from streamer.pipeline.batch_queue import BatchQueue
from streamer.pipeline.output import PipelineOutput, build_crack_end
from streamer.pipeline.recorder import PassRecorder
from streamer.pipeline.retry_buffer import RetryBuffer
from streamer.pipeline.session import SourceSpec
from streamer.sources.photo import PhotoFile
from streamer.sources.video import VideoFile
from streamer.store.catalog import InputCatalog
from streamer.store.store import EventRecord, Store, StoreRecord

log = logging.getLogger(__name__)

_CHECKPOINT_INTERVAL_S = 1.0
"""While frames arrive, each source's last frame and open gaps are committed at least this often."""
_RECORDS_PER_RETRY = 16
_RETRY_INTERVAL_S, _LOG_INTERVAL_S = 1.0, 60.0

type EventSink = Callable[[PipelineOutput], object]
"""Called on the writer thread with every output, in order. A durable event is committed first, unless that fails."""


class EventWriter:
    """Uses the store and the sinks from one thread of its own, and commits all queued events in one transaction.

    With `retry_failed_commits`, events that cannot be stored go to the sinks without a `seq`, and go to them again with
    one when a retry succeeds. Without it, the store's `OutputError` is raised by the next call.
    """

    def __init__(self, store: Store, *, retry_failed_commits: bool, queue_size: int = 16) -> None:
        self.store_error: str | None = None
        """Why the latest commit failed. None once all buffered records have been stored."""
        self._store, self._retry_failed_commits = store, retry_failed_commits
        self._sinks: list[EventSink] = []
        self._executor = ThreadPoolExecutor(1, "write")
        self._queue: BatchQueue[PipelineOutput] = BatchQueue(queue_size)
        self._is_drain_pending = False
        self._failure: Exception | None = None
        self._recorder = PassRecorder(store.reader.read_last_stream_frame)
        self._uncommitted_records: list[StoreRecord] = []
        self._retry_buffer = RetryBuffer()
        self._next_retry_s = self._next_log_s = self._next_checkpoint_s = 0.0

    def add_sink(self, sink: EventSink) -> None:
        """The sink receives the outputs that are submitted from now on."""
        self.run_on_writer_thread(lambda: self._sinks.append(sink))

    def register_files(self, specs: Sequence[SourceSpec]) -> Callable[[SourceSpec], SourceSpec]:
        """Record the files among `run`'s sources as pending, without reading them.

        Return a function that hashes a file, and returns its spec with its identity and its earlier settings. One
        thread at a time may call that function. It returns the spec of a stream unchanged.
        """
        sources = [spec.source for spec in specs if isinstance(spec.source, PhotoFile | VideoFile)]
        catalog = InputCatalog(self._store.reader.read_passes().values() if sources else ())
        records = catalog.build_pending_records(catalog.stat_file(source, Path(source.path.name)) for source in sources)
        self.run_on_writer_thread(lambda: self._commit_or_buffer(records))

        def identify_source(spec: SourceSpec) -> SourceSpec:
            if not isinstance(spec.source, PhotoFile | VideoFile):
                return spec
            file = catalog.identify_file(catalog.hash_file(spec.source, Path(spec.source.path.name)))
            survey = catalog.resolve_survey(file, spec.survey)
            return replace_fields(spec, file=replace(file, command="run"), survey=survey)

        return identify_source

    def end_interrupted_run(self) -> None:
        """Write the events of the coverage gaps and the cracks that a killed run left open."""
        for gap in self._store.reader.read_open_gaps():
            self.submit_output(PipelineOutput(gap, durable=True))
        for crack in self._store.reader.read_open_cracks():
            self.submit_output(build_crack_end(crack, "interrupted"))

    def submit_output(self, output: PipelineOutput) -> None:
        """Queue `output`, blocking while the queue is full. Raises any error from writing an earlier output."""
        if self._failure:
            raise self._failure
        self._queue.put_item(output)
        if not self._is_drain_pending:  # Surplus tasks would delay a review, which waits in the same executor.
            self._is_drain_pending = True
            self._executor.submit(self._write_queued_outputs)

    def write_records(self, records: Sequence[StoreRecord]) -> None:
        """Store `records` and deliver their events, from any thread. Raises `OutputError` if they are not stored."""

        def commit_and_deliver() -> None:
            self._store.commit_records(records)
            for record in records:
                if isinstance(record, EventRecord):
                    self._deliver_output(PipelineOutput(record.event, durable=True))

        self.run_on_writer_thread(commit_and_deliver)

    def run_on_writer_thread(self, function: Callable[[], object]) -> None:
        """Call `function` after the queued outputs are written, and wait for it."""
        try:
            future: Future[object] = self._executor.submit(function)
        except RuntimeError:
            raise OutputError("the daemon is stopping") from None
        future.result()

    def finish_run(self) -> None:
        """Write everything that is queued, and mark the run as complete. Raises `OutputError` if anything is lost."""
        self.run_on_writer_thread(self._finish_run)

    def close(self) -> None:
        self._executor.shutdown()

    def _finish_run(self) -> None:
        if self._failure:
            raise self._failure
        self._commit_retry_buffer()
        if loss := self._retry_buffer.describe_loss():
            raise OutputError(f"{loss} could not be stored: {self.store_error or 'the disk was full'}")
        try:
            self._store.mark_complete()
        except OutputError as error:
            log.warning("every event is stored, but the run is not marked as complete: %s", error)

    def _write_queued_outputs(self) -> None:
        self._is_drain_pending = False
        outputs = self._queue.take_items()
        try:
            for batch in () if self._failure else _split_before_final_status(outputs):
                self._write_batch(batch)
        except Exception as error:  # noqa: BLE001 - It is raised again on the caller's thread.
            self._failure = error

    def _write_batch(self, outputs: list[PipelineOutput]) -> None:
        if self.store_error and time.monotonic() >= self._next_retry_s:
            self._commit_retry_buffer()
        last_seq, outputs = self._store.last_seq, [item for output in outputs for item in self._record_output(output)]
        if time.monotonic() >= self._next_checkpoint_s or any(output.durable or output.keyframes for output in outputs):
            self._next_checkpoint_s = time.monotonic() + _CHECKPOINT_INTERVAL_S
            records, self._uncommitted_records = self._uncommitted_records, []
            self._commit_or_buffer(records if self.store_error else [*records, *self._recorder.pop_checkpoints()])
        for output in outputs:
            event = output.event
            seq = event.seq if output.durable else None
            last_seq = seq or last_seq
            self._store.stamp_event(event, seq=seq, last_seq=last_seq)
            if isinstance(event, StatusEvent):
                event.store_error = self.store_error
            self._deliver_output(output)

    def _record_output(self, output: PipelineOutput) -> list[PipelineOutput]:
        """Add the records of `output` to the next commit. Return it, after any coverage gaps that it ends."""
        outputs = [*(PipelineOutput(gap, durable=True) for gap in self._recorder.find_unreported_gaps(output)), output]
        for item in outputs:
            self._uncommitted_records += self._recorder.build_records(item)
        return outputs

    def _commit_or_buffer(self, records: Sequence[StoreRecord]) -> None:
        if records and (self.store_error or not self._try_commit(records)):
            self._retry_buffer.add_records(records)

    def _try_commit(self, records: Sequence[StoreRecord]) -> bool:
        try:
            self._store.commit_records(records)
        except OutputError as error:
            if not self._retry_failed_commits:
                raise
            now_s = time.monotonic()
            self.store_error, self._next_retry_s = str(error), now_s + _RETRY_INTERVAL_S
            if now_s >= self._next_log_s:
                self._next_log_s = now_s + _LOG_INTERVAL_S
                log.error("findings are not being stored (%s); detection continues; free some disk space", error)
            return False
        return True

    def _commit_retry_buffer(self) -> None:
        max_record_count = _RECORDS_PER_RETRY
        while records := self._retry_buffer.peek_records(max_record_count):
            if not self._try_commit(records):
                if len(records) == 1:
                    return
                max_record_count = 1  # The free space may be enough for some of them.
                continue
            self._retry_buffer.remove_records(len(records))
            for record in records:
                if isinstance(record, EventRecord):
                    self._deliver_output(PipelineOutput(record.event, durable=True))
        if self.store_error:
            self.store_error, self._next_log_s = None, 0
            log.info("the store is writable again, and all buffered events have been stored")

    def _deliver_output(self, output: PipelineOutput) -> None:
        for sink in self._sinks:
            sink(output)


def _split_before_final_status(outputs: list[PipelineOutput]) -> Iterator[list[PipelineOutput]]:
    """A source's final status marks its file as done, so the sinks must have its frames before that is committed."""
    start = 0
    for index, output in enumerate(outputs):
        if output.is_final and index > start:
            yield outputs[start:index]
            start = index
    if outputs:
        yield outputs[start:]
