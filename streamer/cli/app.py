"""The command's entry point: its subcommands, logging and exit status.

Subcommands import their dependencies lazily, so that `--help` and `subscribe` start quickly.
"""

import logging
import sys
import warnings
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from streamer.cli import (
    analyze,
    bench,
    calibrate,
    compare,
    dashboard,
    deliver,
    demo,
    doctor,
    evaluate,
    export,
    keys,
    remove,
    reproduce,
    run,
    schema,
    subscribe,
    train,
)
from streamer.cli.logs import start_logging
from streamer.cli.options import EXIT_INPUT_FAILED, EXIT_WRONG_USAGE
from streamer.errors import BackendError, ConfigError, StreamerError
from streamer.process_settings import configure_process

_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run_daemon,
    "subscribe": subscribe.print_events,
    "deliver": deliver.deliver_events,
    "dashboard": dashboard.serve_dashboard,
    "analyze": analyze.analyse_paths,
    "export": export.export_results,
    "compare": compare.compare_results,
    "remove": remove.remove_from_results,
    "doctor": doctor.check_setup,
    "calibrate": calibrate.print_calibration,
    "keys": keys.generate_key_pair,
    "schema": schema.print_schema,
    "demo": demo.run_demo,
    "bench": bench.benchmark_pipeline,
    "train": train.run_training,
    "evaluate": evaluate.evaluate_models,
    "reproduce": reproduce.reproduce_paper,
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(metadata.version("crack-streamer"))
        raise typer.Exit


def _declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Detect cracks in concrete in drone video, and publish them over ZeroMQ."""


def create_app(command_name: str | None = None) -> typer.Typer:
    """If `command_name` is a command, omit the others, since Typer builds a validator for each of their options."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_declare_global_options)
    for name in [command_name] if command_name in _COMMANDS else _COMMANDS:
        app.command(name)(_COMMANDS[name])
    return app


def main() -> None:
    configure_process()
    start_logging()
    # Pillow warns about large images, which the photo reader limits itself, and about corrupt tags, which are optional.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        create_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="crack-streamer")
    except MemoryError:
        logging.getLogger(__name__).error("out of memory; raise the memory limit, or pass fewer or smaller inputs")
        sys.exit(EXIT_INPUT_FAILED)
    except StreamerError as error:
        logging.getLogger(__name__).error("%s", error)
        sys.exit(EXIT_WRONG_USAGE if isinstance(error, ConfigError | BackendError) else EXIT_INPUT_FAILED)
