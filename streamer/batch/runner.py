"""One run of `analyze`. Wherever the files are analysed, their outputs are written here, in the files' order."""

import math
import shutil
import threading
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from streamer.batch.executors import (
    choose_process_count,
    get_spool_path,
    submit_to_processes,
    submit_to_ray,
)
from streamer.batch.inputs import BatchPlan, FileTask, select_file_passes
from streamer.batch.worker import WorkerConfig, analyse_files, build_failure_outputs, read_spool_file
from streamer.cpu_count import get_cpu_count
from streamer.detection.selection import BackendName
from streamer.events import StatusEvent
from streamer.files import wrap_write_errors
from streamer.inference.factory import DetectorFactory, provide_detector_factory
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.writer import EventSink, EventWriter
from streamer.results.layout import SPOOL_DIRECTORY
from streamer.results.source_pass import SourcePass
from streamer.sinks.jsonl import JsonlSink
from streamer.store.store import Store
from streamer.worker_process import WorkerError

_POLL_INTERVAL_S = 0.1
_RAY_GPU_THREAD_COUNT = 4


@dataclass(frozen=True)
class BatchRunner:
    store: Store
    jsonl_sink: JsonlSink
    stop_event: threading.Event
    backend: BackendName
    ray_address: str | None = None

    def run_plan(self, plan: BatchPlan, sinks: Sequence[EventSink]) -> None:
        """Analyse the files, and write each output to the store, to events.jsonl and to `sinks`."""
        self.store.commit_records(plan.records)
        with closing(EventWriter(self.store, retry_failed_commits=False)) as writer:
            writer.add_sink(self._log_output)
            writer.end_interrupted_run()  # Before the other sinks are added, since these belong to an earlier pass.
            for sink in sinks:
                writer.add_sink(sink)
            with closing(self._iter_outputs(plan.tasks)) as outputs:
                for output in outputs:
                    writer.submit_output(output)
            writer.finish_run()
        logged_pass_ids = self.jsonl_sink.pass_ids
        passes = self.store.reader.read_passes().values()
        self.jsonl_sink.remove_passes(logged_pass_ids - self._select_logged_passes(passes, logged_pass_ids))

    @property
    def _spool_directory(self) -> Path:
        return self.store.path.absolute().with_name(SPOOL_DIRECTORY)

    def _log_output(self, output: PipelineOutput) -> None:
        event = output.event
        self.jsonl_sink.write_event(event)
        if isinstance(event, StatusEvent) and event.state == "failed":
            # If this pass replaces nothing, it is removed now, while that is only a truncation.
            passes = self.store.reader.read_passes(event.source)
            if max(passes) not in self._select_logged_passes(passes.values(), self.jsonl_sink.pass_ids):
                self.jsonl_sink.remove_passes({max(passes)})

    def _select_logged_passes(self, passes: Iterable[SourcePass], logged_pass_ids: set[int]) -> set[int]:
        """Return the id of the one pass of each file that events.jsonl must keep."""
        logged_passes = (source_pass for source_pass in passes if source_pass.id in logged_pass_ids)
        return {source_pass.id for source_pass in select_file_passes(logged_passes)}

    def _iter_outputs(self, tasks: Sequence[FileTask]) -> Generator[PipelineOutput, None, None]:
        tasks_by_models = defaultdict(list)
        for task in tasks:
            tasks_by_models[task.file.model_directory].append(task)
        unfinished_count = len(tasks)
        with wrap_write_errors(self._spool_directory):
            self._spool_directory.mkdir(exist_ok=True)
        try:
            for directory, model_tasks in tasks_by_models.items():
                if self.stop_event.is_set():
                    return
                for output in self._analyse_tasks(model_tasks, Path(directory) if directory else None):
                    unfinished_count -= output.is_final
                    if isinstance(output.event, StatusEvent):
                        is_last = output.is_final and self.stop_event.is_set() and not output.event.sources_left
                        output.event.sources_left = 0 if is_last else unfinished_count
                    yield output
        finally:
            shutil.rmtree(self._spool_directory, ignore_errors=True)

    def _analyse_tasks(self, tasks: Sequence[FileTask], model_directory: Path | None) -> Iterator[PipelineOutput]:
        if self.ray_address:
            # Ray leaves the GPUs visible to a task that reserves none, so with `auto` every worker would open one.
            backend: BackendName = "cuda" if self.backend == "cuda" else "cpu"
            thread_count = _RAY_GPU_THREAD_COUNT if backend == "cuda" else 1
            config = WorkerConfig(DetectorFactory(model_directory, backend), thread_count, self._spool_directory)
            yield from self._iter_worker_outputs(tasks, config)
            return
        with provide_detector_factory(model_directory, self.backend) as factory:
            process_count = choose_process_count(tasks)
            with factory.open_embedded_detector() as detector:  # It reports unusable models before any worker starts.
                if process_count == 1 and not any(task.needs_own_process for task in tasks):
                    yield from analyse_files(tasks, detector, self.stop_event, self._spool_directory)
                    return
            config = WorkerConfig(factory, math.ceil(get_cpu_count() / process_count), self._spool_directory)
            yield from self._iter_worker_outputs(tasks, config, process_count)

    def _iter_worker_outputs(
        self, tasks: Sequence[FileTask], config: WorkerConfig, process_count: int = 0
    ) -> Iterator[PipelineOutput]:
        if self.ray_address:
            submission = submit_to_ray(tasks, config, self.ray_address)
        else:
            submission = submit_to_processes(tasks, config, process_count)
        with submission as futures:
            for task, future in zip(tasks, futures, strict=True):
                while not (self.stop_event.is_set() or wait([future], _POLL_INTERVAL_S).done):
                    pass
                if self.stop_event.is_set():
                    return
                try:
                    spool_path = get_spool_path(future)
                except WorkerError as error:
                    yield from build_failure_outputs(task, str(error))
                else:
                    yield from read_spool_file(spool_path)
