"""Identifies a file as one of a store's inputs, or as a new input, and recalls the settings of its earlier analysis."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from msgspec.structs import asdict, replace

from streamer.config import SurveyConfig
from streamer.errors import InputError
from streamer.files import compute_prefix_sha256, compute_sha256, format_path, require_readable_file
from streamer.results.provenance import InputFile
from streamer.results.snapshot import UnanalysedFile
from streamer.results.source_pass import SourcePass, group_by_input, inherit_survey, loses_settings, select_current_pass
from streamer.sources.photo import PhotoFile
from streamer.sources.telemetry.raster_georeference import GeoreferenceError
from streamer.sources.telemetry.subtitles import find_sidecar
from streamer.sources.telemetry.world_file import GeoreferenceSidecars
from streamer.sources.video import VideoFile
from streamer.store.content_hash import compute_content_sha256
from streamer.store.store import UnanalysedFileRecord

log = logging.getLogger(__name__)

_HEAD_BYTES = 4096
_MAX_PREFIX_CANDIDATES = 8
"""Each candidate costs one more read of the file."""


class InputCatalog:
    """Two files are one input if their media content is equal, or if one is a truncated copy of the other."""

    def __init__(self, passes: Collection[SourcePass]) -> None:
        self._unhashed_passes_by_location = {
            source_pass.status.location: source_pass
            for source_pass in passes
            if source_pass.is_unhashed and not (source_pass.provenance.file or source_pass.is_superseded)
        }
        self._passes_by_input = group_by_input(source_pass for source_pass in passes if source_pass.provenance.file)
        self._files_by_stat: dict[object, InputFile] = {}
        self._files_by_hash: dict[str, InputFile] = {}
        self._largest_files_by_input: dict[str, InputFile] = {}
        self._input_ids_by_hint: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The inputs, as an ordered set, that had each URI and each `head_sha256`, or else each file name."""
        for input_passes in self._passes_by_input.values():
            for source_pass in input_passes:
                file = source_pass.provenance.file
                assert file
                # Format 1 stores replaced a failed file with any other file at its path.
                if not source_pass.is_superseded or file.content_sha256 or file.sha256 == file.input_id:
                    self._index_file(replace(file, uri=source_pass.local_path.absolute().as_uri()))

    def get_passes(self, file: InputFile) -> list[SourcePass]:
        return self._passes_by_input.get(file.input_id, [])

    def get_current_pass(self, file: InputFile) -> SourcePass | None:
        return select_current_pass(self.get_passes(file))

    def stat_file(self, source: PhotoFile | VideoFile, relative_path: Path) -> InputFile:
        """Describe the file without reading it. It has a hash and an id only if it is known and unchanged."""
        uri = source.path.absolute().as_uri()
        file = InputFile(path=format_path(relative_path), is_photo=isinstance(source, PhotoFile), uri=uri)
        with suppress(OSError):  # The file's reader gets the same error, and fails only this source.
            stat = source.path.stat()
            file = replace(file, size_bytes=stat.st_size, modified_ns=stat.st_mtime_ns, changed_ns=stat.st_ctime_ns)
        known_file = self._files_by_stat.get(_get_stat_key(file))
        return replace(file, sha256=known_file.sha256, input_id=known_file.input_id) if known_file else file

    def hash_file(self, source: PhotoFile | VideoFile, relative_path: Path) -> InputFile:
        """Describe the file for `identify_file`. Several threads may call this at once."""
        file = self.stat_file(source, relative_path)
        if sha256 := file.sha256 or _hash_input_file(source.path):
            file = self._add_content_hashes(replace(file, sha256=sha256), source)
        return (_add_georeference_sidecars if file.is_photo else _add_sidecar)(file, source.path)

    def identify_file(self, hashed_file: InputFile) -> InputFile:
        """Return the file with its `input_id`, and add it to the catalog."""
        file = replace(hashed_file, input_id=self._find_input_id(hashed_file))
        self._index_file(file)
        return file

    def resolve_survey(self, file: InputFile, requested: SurveyConfig) -> SurveyConfig:
        """Return the survey of the file's current result, overridden by each key that `requested` sets."""
        if current_pass := self.get_current_pass(file):
            return inherit_survey(current_pass.provenance.survey, requested)
        assert file.local_path
        # That pass may have read another file at this path, so its scale must not be applied to this file.
        unhashed_pass = self._unhashed_passes_by_location.get(format_path(file.local_path))
        if unhashed_pass and loses_settings(requested, survey := unhashed_pass.provenance.survey):
            log.warning(
                "%s: `run` of version 0.1.0 analysed this path with %s; pass those settings to replace that result",
                unhashed_pass.status.location,
                ", ".join(f"survey.{key}" for key, value in asdict(survey).items() if value is not None),
            )
        return requested

    def build_pending_records(self, files: Iterable[InputFile]) -> list[UnanalysedFileRecord]:
        """Return a record for each file that has no result yet. The store deletes it when the file has one."""
        records = []
        for file in files:
            current_pass = self.get_current_pass(file)
            if not (current_pass and current_pass.is_finished):
                assert file.local_path
                location, reason = format_path(file.local_path), "its analysis has not finished"
                entry = UnanalysedFile(path=file.path, location=location, state="pending", reason=reason)
                records.append(UnanalysedFileRecord(entry, file.size_bytes, file.sha256 and file.input_id))
        return records

    def _add_content_hashes(self, file: InputFile, source: PhotoFile | VideoFile) -> InputFile:
        known_file = self._files_by_hash.get(file.sha256 or "")
        if known_file and known_file.content_sha256:
            return replace(file, content_sha256=known_file.content_sha256, head_sha256=known_file.head_sha256)
        head_sha256 = None if file.is_photo else compute_prefix_sha256(source.path, _HEAD_BYTES)
        return replace(file, content_sha256=compute_content_sha256(source), head_sha256=head_sha256)

    def _find_input_id(self, file: InputFile) -> str:
        for digest in (file.sha256, file.content_sha256):
            if known_file := self._files_by_hash.get(digest or ""):
                return known_file.input_id
        for hint in filter(None, (file.uri, file.head_sha256, _get_video_name(file))):
            for input_id in islice(reversed(self._input_ids_by_hint[hint]), _MAX_PREFIX_CANDIDATES):
                # Only the largest file is compared, since a short prefix may be common to several recordings.
                if _is_same_recording(file, self._largest_files_by_input[input_id]):
                    return input_id
        # An unreadable file's id is inherited by the next readable file at its path, so each needs its own.
        return file.content_sha256 or file.sha256 or f"{file.uri}#{len(self._input_ids_by_hint[file.uri or ''])}"

    def _index_file(self, file: InputFile) -> None:
        if file.sha256:
            self._files_by_stat[_get_stat_key(file)] = file
        for digest in filter(None, (file.sha256, file.content_sha256)):
            self._files_by_hash[digest] = file
        for hint in filter(None, (file.uri, file.head_sha256 or _get_video_name(file))):
            self._input_ids_by_hint[hint][file.input_id] = None
        largest_file = self._largest_files_by_input.get(file.input_id, file)
        self._largest_files_by_input[file.input_id] = max(file, largest_file, key=_get_hashed_size)


def _get_stat_key(file: InputFile) -> object:
    return file.uri, file.size_bytes, file.modified_ns, file.changed_ns


def _get_video_name(file: InputFile) -> str | None:
    """A format 1 store has no `head_sha256`, so the name finds the candidates for a video's truncated copies."""
    return Path(file.path).name if file.sha256 and not file.is_photo else None


def _get_hashed_size(file: InputFile) -> int:
    return (file.sha256 and file.size_bytes) or 0


def _is_same_recording(file: InputFile, known_file: InputFile) -> bool:
    """True if the smaller file is a prefix of the larger. An unreadable `known_file` is a prefix of any file."""
    if not file.sha256 or not known_file.sha256:
        return not known_file.sha256
    if file.head_sha256 and known_file.head_sha256 not in (None, file.head_sha256):
        return False
    smaller, larger = sorted((file, known_file), key=_get_hashed_size)
    assert larger.local_path
    if larger is known_file and not _is_unchanged(known_file):
        return False
    return compute_prefix_sha256(larger.local_path, _get_hashed_size(smaller)) == smaller.sha256


def _is_unchanged(file: InputFile) -> bool:
    assert file.local_path
    with suppress(OSError):
        stat = file.local_path.stat()
        return (stat.st_size, stat.st_mtime_ns) == (file.size_bytes, file.modified_ns)
    return False


def _hash_input_file(path: Path) -> str | None:
    """Return None for an unreadable file, so that it does not prevent the analysis of the others."""
    try:
        require_readable_file(path)
    except InputError:  # The file's reader makes the same check, and fails the source with this error.
        return None
    try:
        return compute_sha256(path)
    except InputError as error:  # A decoder may skip the unreadable bytes, and report nothing.
        log.warning("%s; its SHA-256 is not recorded", error)
        return None


def _add_georeference_sidecars(file: InputFile, path: Path) -> InputFile:
    try:
        return replace(file, sidecar_sha256=GeoreferenceSidecars.find(path).compute_sha256())
    except GeoreferenceError as error:
        return replace(file, sidecar_error=str(error))


def _add_sidecar(file: InputFile, path: Path) -> InputFile:
    if (sidecar_path := find_sidecar(path)) is None:
        return file
    try:
        return replace(file, sidecar_sha256=compute_sha256(sidecar_path))
    except InputError as error:
        return replace(file, sidecar_error=str(error))
