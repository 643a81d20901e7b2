"""Writes every export of an output directory. The commands and the Python API share this."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from streamer.config import Units
from streamer.errors import ConfigError, OutputError
from streamer.exports.coco import write_coco
from streamer.exports.dataset_directory import EditedLabelsError
from streamer.exports.documents import DOCUMENTS, PDF_FILE, REPORT_FILE
from streamer.exports.mosaics import write_mosaics
from streamer.exports.report.blocks import Document
from streamer.exports.report.document import build_document
from streamer.exports.report.html import format_html
from streamer.exports.report.pdf import compile_pdf
from streamer.exports.report_settings import ReportSettings, load_report_settings
from streamer.exports.training_dataset import write_training_dataset
from streamer.exports.yolo import write_yolo
from streamer.files import write_atomically
from streamer.plurals import format_count
from streamer.results.layout import CHANGES_FILE
from streamer.results.snapshot import InspectionSnapshot
from streamer.store.cleanup import remove_temporary_files
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """The exports that are written only on request."""

    include_video: bool = False
    """Annotated copies of the videos and the photos."""
    include_coco: bool = False
    include_yolo: bool = False
    include_pdf: bool = False
    units: Units | None = None
    """Overrides the units of the config and the dashboard."""
    earlier_directory: Path | None = None
    """The results to compare with. The changes are added to the report, and written as `compare` writes them."""

    def validate(self, output_directory: Path) -> None:
        """Raise `ConfigError` before any work is done, if `units` or `earlier_directory` is invalid."""
        if self.units not in (None, *get_args(Units)):
            raise ConfigError(f"--units must be 'mm' or 'in', not {self.units!r}")
        if self.earlier_directory:
            if self.earlier_directory.resolve() == output_directory.resolve():
                raise ConfigError(f"--compare-with must name an earlier inspection, not {output_directory} itself")
            StoreReader(self.earlier_directory).close()


def write_exports(snapshot: InspectionSnapshot, reader: StoreReader, options: ExportOptions) -> list[str]:
    """Write to the directory of the store. Log and return an error message for each optional export that failed."""
    directory = reader.path.parent
    remove_temporary_files(directory)
    settings = load_report_settings(snapshot, reader, options.units)
    write_mosaics(snapshot, reader, settings.units)  # The report embeds them.
    document, problems = _write_report(snapshot, reader, settings, options), []
    if options.include_pdf:
        problems += _write_pdf(document, directory / PDF_FILE)
    elif (directory / PDF_FILE).exists():
        log.warning("%s is from an earlier export, and was kept; pass --pdf to write it again", directory / PDF_FILE)
    if not options.earlier_directory and (directory / CHANGES_FILE).exists():
        log.warning(
            "%s and its tables are from an earlier export, and were kept; pass --compare-with to write them again",
            directory / CHANGES_FILE,
        )
    for name, render_document in DOCUMENTS.items():
        if name != REPORT_FILE:
            _write_text(directory / name, render_document(snapshot, reader))
    write_training_dataset(snapshot, reader, directory)
    if options.include_video:
        from streamer.exports.annotated_photos import write_annotated_photos  # Both load the decoders.
        from streamer.exports.video import write_videos

        write_annotated_photos(snapshot, reader, settings.units)
        problems += write_videos(snapshot, directory, settings.units)
    for is_included, write_dataset in ((options.include_coco, write_coco), (options.include_yolo, write_yolo)):
        try:
            if is_included:
                write_dataset(snapshot, reader, directory)
        except EditedLabelsError as error:
            problems.append(str(error))
    for problem in problems:
        log.error("%s", problem)
    _log_summary(snapshot, directory / (PDF_FILE if options.include_pdf else REPORT_FILE))
    return problems


def _write_report(
    snapshot: InspectionSnapshot, reader: StoreReader, settings: ReportSettings, options: ExportOptions
) -> Document:
    """Write the HTML. With `include_pdf`, the blocks of the result can be consumed again."""
    directory, comparison = reader.path.parent, None
    with ExitStack() as resources:
        if options.earlier_directory:
            from streamer.exports.changes import write_changes  # Most exports have no comparison.
            from streamer.exports.compared_stores import compare_stores

            comparison = resources.enter_context(compare_stores(options.earlier_directory, directory))
            write_changes(comparison, directory, settings.units)
        document = build_document(snapshot, reader, settings, comparison)
        if options.include_pdf:
            document = replace(document, blocks=list(document.blocks))
        _write_text(directory / REPORT_FILE, format_html(document))
    return document


def _write_pdf(document: Document, path: Path) -> list[str]:
    """Return the error message, so that a PDF that is open in a viewer does not prevent the other exports."""
    try:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(compile_pdf(document))
    except OutputError as error:
        return [str(error)]
    return []


def _write_text(path: Path, chunks: Iterable[str]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(chunks)


def _log_summary(snapshot: InspectionSnapshot, report_path: Path) -> None:
    passes = snapshot.current_passes
    counts = [
        format_count(len(snapshot.unrejected_findings), "crack"),
        format_count(sum(len(source_pass.coverage) for source_pass in passes), "coverage gap"),
    ]
    if snapshot.size_filter.get_minimums():
        counts[0] += f" ({len(snapshot.omitted_findings)} more below the minimum size or score)"
    if failed_count := sum(source_pass.status.state == "failed" for source_pass in passes):
        counts.append(format_count(failed_count, "failed source"))
    if snapshot.unanalysed_files:
        counts.append(f"{format_count(len(snapshot.unanalysed_files), 'file')} not analysed")
    unconfirmed_track_count = sum(source_pass.status.unconfirmed_tracks for source_pass in passes)
    if unconfirmed_count := unconfirmed_track_count + len(snapshot.unconfirmed_views):
        counts.append(format_count(unconfirmed_count, "unconfirmed detection"))
    log.info("%s; see %s", ", ".join(counts), report_path)
