"""Writes the result of `compare`: changes.html, changes.csv and segment_changes.csv."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np

from streamer.config import Units
from streamer.exports.change_images import CHANGE_LABELS, format_change_label, render_change_images, render_change_maps
from streamer.exports.change_text import SizeFormatter, format_change_note
from streamer.exports.compared_stores import StoreComparison
from streamer.exports.formatting import get_template_environment
from streamer.exports.tables import format_csv
from streamer.files import remove_stale_temporary_files, write_atomically
from streamer.mapping.comparison import CHANGE_TYPES, CrackChange, SizeChange
from streamer.mapping.homography import compute_scales
from streamer.plurals import format_count
from streamer.results.layout import CHANGES_FILE

log = logging.getLogger(__name__)

_MAX_ARTICLES, _MAX_TABLE_ROWS, _MAX_SEGMENT_ROWS = 200, 2000, 12
_SCALE_TOLERANCE = 0.1
"""The relative difference in scale that an oblique view can cause."""
_LEADING_SIZES = ("length_change", "width_change")
_SIZES = (*_LEADING_SIZES, *(field.name for field in fields(SizeChange) if field.name not in _LEADING_SIZES))
_SIZE_COLUMNS = tuple(f"{name}_{unit}" for unit in ("mm", "px") for name in _SIZES)
_COLUMNS = (
    *("before_id", "after_id", "change", *_SIZE_COLUMNS),
    *("before_number", "after_number", "surface", "before_grade", "after_grade", "reason"),
)
_SEGMENT_COLUMNS = ("before_id", "after_id", "segment", "change", *_SIZE_COLUMNS)


def write_changes(comparison: StoreComparison, output_directory: Path, units: Units = "mm") -> None:
    changes, warnings = sort_changes(comparison), list_warnings(comparison)
    documents: dict[str, Iterable[str]] = {
        CHANGES_FILE: _render_report(comparison, changes, warnings, units),
        "changes.csv": [format_csv(_COLUMNS, (_build_row(change, comparison) for change in changes))],
        "segment_changes.csv": [format_csv(_SEGMENT_COLUMNS, _list_segment_rows(changes))],
    }
    remove_stale_temporary_files(output_directory)
    for name, chunks in documents.items():
        with write_atomically(output_directory / name) as path, path.open("w", encoding="utf-8", newline="") as file:
            file.writelines(chunks)
    for warning in warnings:
        log.warning("%s", warning)
    counts = _count_changes(changes)
    summary = ", ".join(f"{counts[change]} {CHANGE_LABELS[change].lower()}" for change in CHANGE_TYPES)
    log.info("%s; see %s", summary, output_directory / CHANGES_FILE)


def sort_changes(comparison: StoreComparison) -> list[CrackChange]:
    """Order by `CHANGE_TYPES`, and then by the findings' numbers."""
    return sorted(comparison.changes, key=lambda change: _get_sort_key(change, comparison))


def list_warnings(comparison: StoreComparison) -> list[str]:
    return list(_iter_warnings(comparison))


def _get_sort_key(change: CrackChange, comparison: StoreComparison) -> tuple[int, float, int]:
    after_number = comparison.after.numbers.get(change.after_id or "", float("inf"))
    return CHANGE_TYPES.index(change.change), after_number, comparison.before.numbers.get(change.before_id or "", 0)


def _count_changes(changes: list[CrackChange]) -> Counter[str]:
    return Counter(change.change for change in changes)


def _iter_warnings(comparison: StoreComparison) -> Iterator[str]:
    before, after = comparison.before, comparison.after
    if before.capture_range and after.capture_range and before.capture_range[0] > after.capture_range[1]:
        yield f"{before.name} was recorded after {after.name}, so BEFORE and AFTER may be exchanged"
    for store in (before, after):
        if count := sum(not finding.geometries for finding in store.findings.values()):
            yield (
                f"{store.name} has {format_count(count, 'finding')} without a position on a surface, "
                "which cannot be compared; run `analyze` on its files again"
            )
        if missing_files := store.frames.missing_files:
            yield (
                f"{store.name}: the original of {next(iter(missing_files))}"
                + (f" and of {format_count(len(missing_files) - 1, 'other input')}" if len(missing_files) > 1 else "")
                + " is not available, so the stored images were used, and small changes may be missed"
            )
    if ratio := max(_iter_conflicting_scale_ratios(comparison), default=None):
        yield (
            f"the scales of {before.name} and {after.name} disagree by a factor of {ratio:.2f} on the same surface, "
            "so the sizes and grades of one are wrong; check their --mm-per-px, range and focal length"
        )
    if not comparison.links:
        yield f"no surface of {before.name} was recognised in {after.name}, so nothing was compared"


def _iter_conflicting_scale_ratios(comparison: StoreComparison) -> Iterator[float]:
    """Yield the larger scale divided by the smaller, for each link at which their uncertainties do not explain it."""
    for link in comparison.links:
        before, after = comparison.before.surfaces[link.source], comparison.after.surfaces[link.target]
        if before.mm_per_unit and after.mm_per_unit:
            zoom = float(np.median(compute_scales(link.matrix, link.source_xy)))
            log_ratio = abs(math.log(zoom * after.mm_per_unit / before.mm_per_unit))
            if log_ratio > (before.scale_uncertainty or 0) + (after.scale_uncertainty or 0) + _SCALE_TOLERANCE:
                yield math.exp(log_ratio)


def _list_size_cells(sizes: SizeChange | None, unit: str) -> list[float | None]:
    values = [getattr(sizes, name) if sizes else None for name in _SIZES]
    cells, blanks = [None if value is None else round(value, 3) + 0.0 for value in values], [None] * len(values)
    return [*cells, *blanks] if unit == "mm" else [*blanks, *cells]


def _build_row(change: CrackChange, comparison: StoreComparison) -> list[object]:
    sides = (comparison.before, change.before_id), (comparison.after, change.after_id)
    severities = [store.findings[crack_id].severity if crack_id else None for store, crack_id in sides]
    return [
        *(change.before_id, change.after_id, change.change, *_list_size_cells(change.sizes, change.unit)),
        *(store.numbers.get(crack_id or "") for store, crack_id in sides),
        change.parts[0].samples.surface if change.parts else None,
        *(severity.state if severity else None for severity in severities),
        change.reason,
    ]


def _list_segment_rows(changes: list[CrackChange]) -> Iterator[list[object]]:
    for change in changes:
        for index, sizes in (change.segments or {}).items():
            ids = change.before_id, change.after_id
            yield [*ids, index + 1, sizes.classify_segment(), *_list_size_cells(sizes, change.unit)]


def _render_report(
    comparison: StoreComparison, changes: list[CrackChange], warnings: list[str], units: Units
) -> Iterator[str]:
    changes_with_images = [change for change in changes if any(part.samples.image_pairs for part in change.parts)]
    shown_changes = set(changes_with_images[:_MAX_ARTICLES])
    images = {
        change: render_change_images(change, comparison) for change in comparison.changes if change in shown_changes
    }

    def select_segments(change: CrackChange) -> list[tuple[int, SizeChange]]:
        """Those that have grown come first, and then the longest."""
        segments = (change.segments or {}).items()
        return sorted(segments, key=lambda item: (not item[1].has_grown, -item[1].length))[:_MAX_SEGMENT_ROWS]

    return (
        get_template_environment()
        .get_template("changes.html")
        .generate(
            comparison=comparison,
            created_at=datetime.now(UTC),
            changes=changes,
            counts=_count_changes(changes),
            labels=CHANGE_LABELS,
            warnings=warnings,
            images=images,
            maps=render_change_maps(comparison, changes, units),
            format_label=lambda change: format_change_label(change, comparison),
            format_note=format_change_note,
            create_formatter=partial(SizeFormatter, units=units),
            select_segments=select_segments,
            max_table_rows=_MAX_TABLE_ROWS,
        )
    )
