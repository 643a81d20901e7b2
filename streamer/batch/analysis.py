"""The steps of an analysis, which the `analyze` command and `streamer.analyze` share."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from streamer.batch.inputs import AnalysisSettings, BatchPlan, BatchPlanner
from streamer.batch.moved_directories import remove_moved_entries
from streamer.batch.progress import FileProgress, create_progress_bar
from streamer.batch.runner import BatchRunner
from streamer.batch.skipped import build_skipped_records, find_readable_directories, log_skipped_files
from streamer.config import Config, SurveyConfig, resolve_survey
from streamer.detection.models import ModelRepository
from streamer.errors import InputError
from streamer.exports.report_settings import ReportSettings
from streamer.pipeline.monitor import OutputMonitor
from streamer.pipeline.writer import EventSink
from streamer.plurals import format_count
from streamer.results.layout import is_export_directory
from streamer.sinks.jsonl import JsonlSink
from streamer.sources.discovery import DirectoryScan, create_file_source, require_readable_source
from streamer.store.cleanup import remove_temporary_files
from streamer.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AnalysisRequest:
    paths: Sequence[Path]
    output_directory: Path
    config: Config
    survey_options: Mapping[str, Any]
    """The keyword arguments of `resolve_survey`."""
    write_masks: bool = False
    ray_address: str | None = None
    show_progress: bool = True


@dataclass(frozen=True)
class PlannedAnalysis:
    _runner: BatchRunner
    _plan: BatchPlan
    _sinks: Sequence[EventSink]

    @property
    def source_names(self) -> set[str]:
        return set(self._plan.source_names)

    def read_earlier_lines(self) -> Iterator[bytes]:
        """Yield the lines of events.jsonl that belong to the files whose results are up to date."""
        return self._runner.jsonl_sink.read_lines(self._plan.done_pass_ids)

    def analyse_files(self, sinks: Sequence[EventSink]) -> None:
        """Analyse the other files, until all have ended or the monitor's `stop_event` is set."""
        self._runner.run_plan(self._plan, [*self._sinks, *sinks])


@contextmanager
def plan_analysis(request: AnalysisRequest, monitor: OutputMonitor) -> Iterator[PlannedAnalysis]:
    """Find and hash the input files, and hold the lock on the store until the block ends."""
    start_s, config, output_directory = time.monotonic(), request.config, request.output_directory
    get_survey = _build_survey_lookup(config, request.survey_options)
    report_settings = ReportSettings.from_config(config.report)
    scan = _scan_input_paths(request.paths)
    monitor.failure_count = len(scan.problems)
    if scan.files:
        require_readable_source(map(create_file_source, scan.files.values()))
    settings = AnalysisSettings(
        output_directory, get_survey, Path(config.models) if config.models else None, request.write_masks
    )
    ModelRepository.load(settings.model_directory)  # Invalid models are reported before any file is hashed.
    remove_temporary_files(output_directory)
    with (
        closing(Store(output_directory)) as store,
        closing(JsonlSink(output_directory)) as jsonl_sink,
        create_progress_bar(is_enabled=request.show_progress) as bar,
    ):
        report_settings.save(output_directory)
        bar_task_id = bar.add_task("Checking the files", total=len(scan.files))
        planner = BatchPlanner(store.reader.read_passes().values(), jsonl_sink.ended_pass_ids, settings)
        plan = planner.plan_files(scan.files, partial(bar.advance, bar_task_id))
        plan.records.extend(build_skipped_records(scan.skipped_files, request.paths))
        store.remove_inputs((), find_readable_directories(store.reader.read_unanalysed_files(), scan.files.values()))
        remove_moved_entries(store, plan.moves, [*scan.files.values(), *scan.skipped_files])
        bar.remove_task(bar_task_id)
        if plan.kept_survey_keys:
            log.info(
                "some files keep their earlier %s; to clear a setting, `remove` the file and analyse it again",
                ", ".join(f"survey.{key}" for key in sorted(plan.kept_survey_keys)),
            )
        monitor.surveys = {task.name: task.provenance.survey for task in plan.tasks}
        runner = BatchRunner(store, jsonl_sink, monitor.stop_event, config.backend, request.ray_address)
        yield PlannedAnalysis(runner, plan, [monitor.observe_output, FileProgress(bar, plan.tasks).observe_output])
    file_summary = format_count(len(scan.files), "file")
    if plan.done_pass_ids:
        file_summary += f" ({len(plan.done_pass_ids)} already analysed)"
    log.info("%s, %s in %.1f s", file_summary, format_count(monitor.frame_count, "frame"), time.monotonic() - start_s)


def _build_survey_lookup(config: Config, survey_options: Mapping[str, Any]) -> Callable[[Path], SurveyConfig]:
    """Return a function that gives a file the survey of the configured source that has its path, as `run` does."""
    default_survey = resolve_survey(config, **survey_options)
    names_by_path = {os.path.realpath(source.url): source.name for source in config.sources if "://" not in source.url}

    def get_survey(path: Path) -> SurveyConfig:
        name = names_by_path.get(os.path.realpath(path)) if names_by_path else None
        return resolve_survey(config, name, **survey_options) if name else default_survey

    return get_survey


def _scan_input_paths(paths: Sequence[Path]) -> DirectoryScan:
    """Log the skipped files, and the directories that are unreadable or have no input."""
    scan = DirectoryScan(paths, should_skip=is_export_directory)
    log_skipped_files(scan.skipped_files)
    if not scan.files and not scan.skipped_files:
        raise InputError("; ".join(scan.problems))
    for problem in scan.problems:
        log.error("%s", problem)
    return scan
