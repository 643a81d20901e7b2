"""Matches input files to earlier passes, so that only new, unfinished or reconfigured files are analysed."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import asdict, replace

from streamer.batch.masks import MaskSet
from streamer.config import SurveyConfig
from streamer.detection.models import ModelRepository
from streamer.errors import ConfigError
from streamer.events import FINAL_STATES
from streamer.files import format_path
from streamer.pipeline.memory import get_max_worker_count
from streamer.results.provenance import InputFile, Provenance
from streamer.results.source_pass import SourcePass, select_current_pass
from streamer.sources.discovery import create_file_source
from streamer.sources.naming import make_unique_slugs
from streamer.store.catalog import InputCatalog
from streamer.store.store import MovedFileRecord, StoreRecord

log = logging.getLogger(__name__)

_MAX_KILLED_PASSES = 2


@dataclass(frozen=True)
class AnalysisSettings:
    """What the command line and the config file ask for. Settings that they omit stay as they were for each file."""

    output_directory: Path
    get_survey: Callable[[Path], SurveyConfig]
    model_directory: Path | None = None
    write_masks: bool = False


@dataclass(frozen=True)
class FileTask:
    name: str
    path: Path
    provenance: Provenance
    masks: MaskSet | None = None
    earlier_masks: MaskSet | None = None
    has_complete_result: bool = False
    """True if an earlier pass under this name is complete."""
    needs_own_process: bool = False
    """True if the command has repeatedly died during this file, possibly because of it."""

    @property
    def file(self) -> InputFile:
        assert self.provenance.file
        return self.provenance.file

    @property
    def size_bytes(self) -> int:
        return self.file.size_bytes or 0


@dataclass(frozen=True)
class BatchPlan:
    tasks: list[FileTask]
    """The files to analyse."""
    done_pass_ids: set[int]
    """The passes of the other files, whose results are up to date."""
    records: list[StoreRecord]
    """The pending files, and the new paths of those that are done."""
    moves: list[tuple[Path, Path]]
    """The earlier and the current path of each file that matches a pass."""
    source_names: list[str]
    kept_survey_keys: set[str]
    """The keys that the settings omit, and that a file has from its earlier result."""


def select_file_passes(passes: Iterable[SourcePass]) -> list[SourcePass]:
    """Return the best pass of each file that `analyze` has read. Copies of one input have different source names."""
    passes_by_file = defaultdict(list)
    for source_pass in passes:
        if (file := source_pass.provenance.file) and file.command == "analyze":
            passes_by_file[file.input_id, source_pass.status.source].append(source_pass)
    return list(filter(None, map(select_current_pass, passes_by_file.values())))


class BatchPlanner:
    """`logged_pass_ids` are the passes whose events are all in events.jsonl."""

    def __init__(
        self, earlier_passes: Iterable[SourcePass], logged_pass_ids: Container[int], settings: AnalysisSettings
    ) -> None:
        passes = list(earlier_passes)
        self._settings, self._logged_pass_ids = settings, logged_pass_ids
        self._catalog, self._file_passes = InputCatalog(passes), select_file_passes(passes)
        self._taken_names = {source_pass.status.source for source_pass in passes if not source_pass.is_superseded}
        self._mask_owners = {
            masks: source_pass for source_pass in self._file_passes if (masks := self._get_masks(source_pass))
        }
        self._load_provenance = cache(_load_provenance)

    def plan_files(self, paths: Mapping[Path, Path], advance_progress: Callable[[], object]) -> BatchPlan:
        """The keys of `paths` are relative to the input directory. `advance_progress` is called after each hash."""
        files = {}
        sources = [create_file_source(path) for path in paths.values()]
        executor = ThreadPoolExecutor(get_max_worker_count(), "hash")
        try:
            for relative_path, file in zip(paths, executor.map(self._catalog.hash_file, sources, paths), strict=True):
                files[relative_path] = self._catalog.identify_file(file)
                advance_progress()
        finally:
            executor.shutdown(cancel_futures=True)
        matched_passes = self._match_files_to_passes(files)
        new_stems = [
            str(relative_path.with_suffix("")) for relative_path in files if relative_path not in matched_passes
        ]
        new_names = iter(make_unique_slugs(new_stems, reserved=self._taken_names))
        matched_ids = {source_pass.id for source_pass in matched_passes.values()}
        plan = BatchPlan([], set(), [], [], [], set())
        for relative_path, file in files.items():
            earlier_pass = matched_passes.get(relative_path)
            name = earlier_pass.status.source if earlier_pass else next(new_names)
            task = self._build_task(name, paths[relative_path].absolute(), relative_path, file, earlier_pass)
            plan.source_names.append(name)
            requested = asdict(self._settings.get_survey(task.path))
            plan.kept_survey_keys.update(
                key for key, value in asdict(task.provenance.survey).items() if value and requested[key] is None
            )
            if earlier_pass:
                plan.moves.append((earlier_pass.local_path, task.path))
            if earlier_pass and self._is_done(task, earlier_pass, matched_ids):
                plan.done_pass_ids.add(earlier_pass.id)
                plan.records.extend(_record_move(earlier_pass, task.file))
                if file.sidecar_error:  # If the video is analysed, its reader logs this error.
                    has_sidecar = _get_file(earlier_pass).sidecar_sha256
                    log.warning(
                        "%s; %s was analysed with%s this sidecar",
                        file.sidecar_error,
                        name,
                        "" if has_sidecar else "out",
                    )
            elif earlier_pass and _has_lost_sidecar(task.file, earlier_pass):
                plan.done_pass_ids.add(earlier_pass.id)
                plan.records.extend(_record_move(earlier_pass, task.file))
                log.warning(
                    "%s keeps its earlier result and settings, because the %s with its positions are missing; "
                    "restore them, or `remove` the %s to analyse it without them",
                    format_path(task.path),
                    *(("sidecars", "photo") if file.is_photo else ("subtitles", "video")),
                )
            else:
                self._require_models(task)
                plan.tasks.append(task)
        plan.records.extend(self._catalog.build_pending_records(task.file for task in plan.tasks))
        return plan

    def _match_files_to_passes(self, files: Mapping[Path, InputFile]) -> dict[Path, SourcePass]:
        """Give each file a pass over the same input, preferring the most similar. A pass matches at most one file."""
        key_functions: list[Callable[[InputFile], object]] = [
            lambda file: (file.sha256, file.uri),
            lambda file: file.uri,
            lambda file: (file.sha256, file.path),
            lambda file: file.sha256,
            lambda file: None,
        ]
        matches: dict[Path, SourcePass] = {}
        for get_key in key_functions:
            matched_ids, candidates = {source_pass.id for source_pass in matches.values()}, defaultdict(list)
            for source_pass in self._file_passes:
                if source_pass.id not in matched_ids:
                    candidates[source_pass.input_id, get_key(_get_file(source_pass))].append(source_pass)
            for relative_path, file in files.items():
                if relative_path not in matches and (passes := candidates[file.input_id, get_key(file)]):
                    matches[relative_path] = passes.pop()
        return matches

    def _build_task(
        self, name: str, path: Path, relative_path: Path, file: InputFile, earlier_pass: SourcePass | None
    ) -> FileTask:
        settings, current_pass = self._settings, self._catalog.get_current_pass(file)
        masks = earlier_masks = self._get_masks(earlier_pass) if earlier_pass else None
        if settings.write_masks:
            file = replace(file, mask_name=quote(os.fsencode(relative_path)))
            masks = MaskSet.from_file(settings.output_directory, file)
            if (owner := self._mask_owners.get(masks)) and owner.input_id != file.input_id and masks.exists():
                raise ConfigError(
                    f"{format_path(path)} would overwrite the mask of {owner.status.location}; use another --out"
                )
        elif earlier_pass and earlier_masks:
            earlier_file = _get_file(earlier_pass)
            file = replace(file, mask_name=earlier_file.mask_name or quote(earlier_file.path))
        if directory := settings.model_directory:
            # A name that is not a path refers to bundled models, and other nodes may install those elsewhere.
            file = replace(file, model_directory=str(directory.absolute() if directory.exists() else directory))
            provenance = self._load_provenance(file.model_directory)
        elif current_pass and (earlier_directory := _get_file(current_pass).model_directory):
            file = replace(file, model_directory=earlier_directory)
            provenance = self._try_load_provenance(earlier_directory) or current_pass.provenance
        else:
            provenance = self._load_provenance(None)
        survey = self._catalog.resolve_survey(file, settings.get_survey(path))
        provenance = replace(provenance, survey=survey, file=file, has_masks=masks is not None)
        has_complete_result = bool(earlier_pass and earlier_pass.is_complete)
        recent_passes = self._catalog.get_passes(file)[-_MAX_KILLED_PASSES:]
        killed_count = sum(source_pass.status.state not in FINAL_STATES for source_pass in recent_passes)
        return FileTask(
            name, path, provenance, masks, earlier_masks, has_complete_result, killed_count == _MAX_KILLED_PASSES
        )

    def _is_done(self, task: FileTask, earlier_pass: SourcePass, matched_ids: Container[int]) -> bool:
        """`matched_ids` are the passes whose files are among the inputs. A copy must replace a file that is gone."""
        file, earlier_file = task.file, _get_file(earlier_pass)
        current_pass = self._catalog.get_current_pass(file)
        assert current_pass
        is_still_skipped = earlier_pass.is_skipped and task.path.name == earlier_pass.local_path.name
        has_masks = task.masks and task.masks == task.earlier_masks and (task.masks.exists() or earlier_pass.is_skipped)
        return bool(
            (earlier_pass.is_complete or is_still_skipped)  # A thermal video is recognised by its name.
            and file.sha256 == earlier_file.sha256
            and (_has_lost_sidecar(file, earlier_pass) or _get_sidecar_key(file) == _get_sidecar_key(earlier_file))
            and (has_masks or not self._settings.write_masks)
            and (current_pass.id in matched_ids or os.path.exists(current_pass.local_path))  # noqa: PTH110
            and all(
                source_pass.provenance.settings == task.provenance.settings and source_pass.id in self._logged_pass_ids
                for source_pass in (earlier_pass, current_pass)
            )
        )

    def _require_models(self, task: FileTask) -> None:
        if (directory := task.file.model_directory) and not self._try_load_provenance(directory):
            raise ConfigError(
                f"{format_path(task.path)} was analysed with the models in {directory}, which cannot be loaded; "
                "restore them, or pass --models"
            )

    def _try_load_provenance(self, model_directory: str) -> Provenance | None:
        try:
            return self._load_provenance(model_directory)
        except ConfigError:
            return None

    def _get_masks(self, source_pass: SourcePass) -> MaskSet | None:
        has_masks = source_pass.provenance.has_masks
        return MaskSet.from_file(self._settings.output_directory, _get_file(source_pass)) if has_masks else None


def _load_provenance(model_directory: str | None) -> Provenance:
    models = ModelRepository.load(model_directory)
    return Provenance.from_models(models, SurveyConfig())


def _get_file(source_pass: SourcePass) -> InputFile:
    assert source_pass.provenance.file
    return source_pass.provenance.file


def _has_lost_sidecar(file: InputFile, earlier_pass: SourcePass) -> bool:
    """True if a new result would lack the telemetry of the complete `earlier_pass`."""
    return bool(earlier_pass.is_complete and _get_file(earlier_pass).sidecar_sha256 and not file.sidecar_sha256)


def _get_sidecar_key(file: InputFile) -> object:
    return file.sidecar_sha256, bool(file.sidecar_error)


def _record_move(source_pass: SourcePass, file: InputFile) -> list[MovedFileRecord]:
    earlier_file = _get_file(source_pass)
    file = replace(file, sidecar_sha256=earlier_file.sidecar_sha256, sidecar_error=earlier_file.sidecar_error)
    return [MovedFileRecord(source_pass.id, replace(source_pass.provenance, file=file))] if file != earlier_file else []
