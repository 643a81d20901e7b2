"""`crack-streamer doctor`"""

import logging
from dataclasses import asdict

import typer

from streamer.cli.dashboard import TokenOption
from streamer.cli.option_groups import expand_option_groups
from streamer.cli.options import (
    EXIT_INPUT_FAILED,
    BackendOption,
    ConfigOption,
    MetricsOption,
    ModelsOption,
    PublishOption,
    SourcesArgument,
    StoreDirectoryOption,
    SurveyOptions,
)
from streamer.cli.sink_options import RuleOptions, SinkOptions
from streamer.config import resolve_config


@expand_option_groups
def check_setup(
    targets: SourcesArgument = None,
    *,
    config_path: ConfigOption = None,
    output_directory: StoreDirectoryOption = None,
    publish_endpoint: PublishOption = None,
    metrics_address: MetricsOption = None,
    token_path: TokenOption = None,
    survey_options: SurveyOptions,
    backend: BackendOption = None,
    model_directory: ModelsOption = None,
    sink_options: SinkOptions,
    rule_options: RuleOptions,
) -> None:
    """Check the setup for `run`, and suggest fixes.

    The checks cover the sources, alert receivers, models, GPU, ports and disk.
    """
    from streamer.daemon.checks import run_checks
    from streamer.daemon.settings import DaemonSettings

    logging.getLogger("streamer").setLevel(logging.WARNING)
    config = resolve_config(
        config_path,
        out=output_directory,
        publish=publish_endpoint,
        metrics=metrics_address,
        backend=backend,
        models=model_directory,
        token_file=token_path,
    )
    settings = DaemonSettings.from_config(
        sink_options.add_sinks(config, rule_options.build_rules()),
        targets or [],
        **asdict(survey_options),
    )
    results = {"config": str(config_path or "none given"), **run_checks(settings)}
    label_width = max(map(len, results)) + 2
    for label, result in results.items():
        print(f"{'ok' if isinstance(result, str) else 'FAIL':6}{label:{label_width}}{result}")
    if not all(isinstance(result, str) for result in results.values()):
        raise typer.Exit(EXIT_INPUT_FAILED)
