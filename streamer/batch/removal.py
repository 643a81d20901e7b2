"""Removes inputs from the results in an output directory."""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from streamer.batch.masks import MaskSet
from streamer.errors import ConfigError, InputError
from streamer.files import compute_sha256, format_path, wrap_write_errors
from streamer.results.layout import ANNOTATED_DIRECTORY, EVENTS_FILE, get_annotated_photo_path
from streamer.results.source_pass import SourcePass
from streamer.review.removal import build_transfer_records
from streamer.sinks.jsonl import JsonlSink
from streamer.store.store import Store

_MIN_HASH_PREFIX_LENGTH = 8


def remove_inputs(store: Store, selectors: Sequence[str]) -> list[str]:
    """Remove the input that each selector names, and return their locations. Nothing is removed if one is invalid."""
    directory = store.path.parent
    passes = [source_pass for source_pass in store.reader.read_passes().values() if not source_pass.is_superseded]
    unanalysed_files = store.reader.read_unanalysed_files()
    input_keys: set[object] = set()
    unanalysed_locations: set[str] = set()
    for selector in selectors:
        name, location = format_path(Path(selector)), format_path(Path(os.path.abspath(selector)))  # noqa: PTH100
        matches = _find_inputs(passes, selector)
        locations = {
            file.location
            for file in unanalysed_files
            if name == file.path or location == os.path.normpath(file.location)
        }
        _require_single_match(selector, matches, locations, directory)
        input_keys |= matches.keys()
        unanalysed_locations |= locations | {source_pass.status.location for source_pass in matches.values()}
    removed_passes = [source_pass for source_pass in passes if _get_input_key(source_pass) in input_keys]
    pass_ids = {source_pass.id for source_pass in removed_passes}
    store.commit_records(build_transfer_records(store.reader, pass_ids))
    store.remove_inputs(pass_ids, unanalysed_locations)
    _remove_derived_files(directory, removed_passes, [kept for kept in passes if kept.id not in pass_ids])
    return sorted(unanalysed_locations | {source_pass.status.location for source_pass in removed_passes})


def _get_relative_path(source_pass: SourcePass) -> str | None:
    return source_pass.provenance.file.path if source_pass.provenance.file else None


def _get_input_key(source_pass: SourcePass) -> object:
    """The passes over one stream are removed together."""
    is_file = source_pass.provenance.file or source_pass.is_unhashed
    return source_pass.input_id if is_file else (source_pass.status.source,)


def _get_pass_selector(source_pass: SourcePass) -> str | None:
    """Return the selector of a pass that has no SHA-256, and may share its path and source name with other inputs."""
    return source_pass.input_id if source_pass.is_unhashed and not source_pass.provenance.file else None


def _describe_input(source_pass: SourcePass) -> str:
    status, file = source_pass.status, source_pass.provenance.file
    if selector := _get_pass_selector(source_pass):
        state = "complete" if source_pass.is_complete else "incomplete"
        return f"{selector} ({status.location}, {state} result of version 0.1.0 from {status.time:%Y-%m-%d %H:%M} UTC)"
    return f"{status.source} ({status.location}" + (f", SHA-256 {file.sha256[:12]})" if file and file.sha256 else ")")


def _find_inputs(passes: list[SourcePass], selector: str) -> dict[object, SourcePass]:
    """Return one pass of each input that has `selector` as its path, source name, pass id, hash prefix or content."""
    name, location = format_path(Path(selector)), format_path(Path(os.path.abspath(selector)))  # noqa: PTH100
    hash_prefix = selector if len(selector) >= _MIN_HASH_PREFIX_LENGTH else None
    with suppress(InputError):
        hash_prefix = compute_sha256(Path(selector))
    # A hash is tried first, since it tells apart the files that different cards had at one path.
    matches = [
        source_pass
        for source_pass in passes
        if hash_prefix and (file := source_pass.provenance.file) and (file.sha256 or "").startswith(hash_prefix)
    ] or [
        source_pass
        for source_pass in passes
        if name in (source_pass.name, source_pass.status.source, _get_relative_path(source_pass))
        or name == _get_pass_selector(source_pass)
        or location == os.path.normpath(source_pass.status.location)
    ]
    return {_get_input_key(source_pass): source_pass for source_pass in matches}


def _require_single_match(
    selector: str, matches: dict[object, SourcePass], unanalysed_locations: set[str], directory: Path
) -> None:
    candidates = list(map(_describe_input, matches.values()))
    candidates += sorted(unanalysed_locations - {source_pass.status.location for source_pass in matches.values()})
    name = format_path(Path(selector))
    if not candidates:
        raise ConfigError(f"{directory} has no input {name}; pass a path, a source name or a SHA-256 from the report")
    if len(candidates) > 1:
        raise ConfigError(
            f"{name} matches {len(candidates)} inputs; pass the name or SHA-256 of one: {'; '.join(candidates)}"
        )


def _remove_derived_files(directory: Path, removed_passes: list[SourcePass], kept_passes: list[SourcePass]) -> None:
    def list_mask_sets(passes: list[SourcePass]) -> set[MaskSet]:
        provenances = (source_pass.provenance for source_pass in passes)
        return {MaskSet.from_file(directory, item.file) for item in provenances if item.file and item.has_masks}

    for masks in list_mask_sets(removed_passes) - list_mask_sets(kept_passes):
        masks.remove_files()
    kept_sources = {source_pass.status.source for source_pass in kept_passes}
    for source_pass in removed_passes:
        if (source := source_pass.status.source) not in kept_sources:
            page_indices = range(source_pass.frame_count if source_pass.is_photo else 0)
            paths = [get_annotated_photo_path(directory, source_pass.export_name, index) for index in page_indices]
            for path in paths or [directory / ANNOTATED_DIRECTORY / f"{source}.mp4"]:
                with wrap_write_errors(path):
                    path.unlink(missing_ok=True)
    if (directory / EVENTS_FILE).exists():
        with closing(JsonlSink(directory)) as jsonl_sink:
            jsonl_sink.remove_passes({source_pass.id for source_pass in removed_passes})
