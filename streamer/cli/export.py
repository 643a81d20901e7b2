"""`crack-streamer export`"""

import gc
import logging
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import typer

from streamer.cli.option_groups import expand_option_groups
from streamer.cli.options import EXIT_INPUT_FAILED, ConfigOption, SizeOptions
from streamer.config import Units, resolve_config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportFlags:
    """An option group, whose fields are those of `ExportOptions`."""

    include_pdf: Annotated[bool, typer.Option("--pdf", help="Also write the report as report.pdf.")] = False
    units: Annotated[
        Units | None, typer.Option("--units", help="Units of the report and the mosaics.  [default: mm]")
    ] = None
    earlier_directory: Annotated[
        Path | None,
        typer.Option("--compare-with", metavar="DIR", help="Add the changes since the inspection in this directory."),
    ] = None
    include_video: Annotated[
        bool,
        typer.Option(
            "--video", "--annotate", help="Also write a copy of each video and photo with its cracks outlined."
        ),
    ] = False
    include_coco: Annotated[bool, typer.Option("--coco", help="Also write the findings as a COCO data set.")] = False
    include_yolo: Annotated[
        bool, typer.Option("--yolo", help="Also write the findings as a YOLO segmentation data set.")
    ] = False


@expand_option_groups
def export_results(
    directory: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="Output directory of `analyze` or `run`. The daemon may still be running."),
    ],
    *,
    export_flags: ExportFlags,
    size_options: SizeOptions,
    config_path: ConfigOption = None,
) -> None:
    """Regenerate the report and tables, with the latest reviews."""
    from streamer.exports.directory import ExportOptions, write_exports
    from streamer.exports.report_settings import ReportSettings
    from streamer.results.selection import select_findings
    from streamer.store.reader import StoreReader

    size_filter = size_options.build_filter()
    options = ExportOptions(**asdict(export_flags))
    options.validate(directory)
    with closing(StoreReader(directory)) as reader:
        config = resolve_config(config_path)
        ReportSettings.from_config(config.report).save(directory)
        # A snapshot has many small lists, and each collection would traverse all of them.
        gc.disable()
        try:
            snapshot = select_findings(reader.read_snapshot(), size_filter)
            gc.freeze()
        finally:
            gc.enable()
        if keys := snapshot.list_unapplied_survey_keys(config):
            log.warning(
                "%s sets %s, but the findings were measured with other values, which `export` does not change; "
                "run `analyze` again with this --config to apply it",
                config_path,
                ", ".join(keys),
            )
        if write_exports(snapshot, reader, options):
            raise typer.Exit(EXIT_INPUT_FAILED)
