"""`crack-streamer compare`"""

from pathlib import Path
from typing import Annotated

import typer

from streamer.config import Units


def compare_results(
    before_directory: Annotated[
        Path, typer.Argument(metavar="BEFORE", help="Output directory of the earlier `analyze` or `run`.")
    ],
    after_directory: Annotated[Path, typer.Argument(metavar="AFTER", help="Output directory of the later one.")],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="Output directory for changes.html and changes.csv.")
    ],
    units: Annotated[
        Units | None, typer.Option("--units", help="Units of changes.html.  [default: those of AFTER's report]")
    ] = None,
) -> None:
    """Report new and grown cracks between two inspections."""
    from streamer.exports.changes import write_changes
    from streamer.exports.compared_stores import compare_stores
    from streamer.exports.report_settings import load_report_settings

    with compare_stores(before_directory, after_directory) as comparison:
        settings = load_report_settings(comparison.after.snapshot, comparison.after.reader, units)
        write_changes(comparison, output_directory, settings.units)
