"""`crack-streamer deliver`"""

import logging
import signal
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from streamer.cli.option_groups import expand_option_groups
from streamer.cli.options import EXIT_INPUT_FAILED, ConfigOption
from streamer.cli.sink_options import RuleOptions, SinkOptions
from streamer.config import resolve_config
from streamer.errors import ConfigError
from streamer.files import looks_like_url
from streamer.plurals import format_count

log = logging.getLogger(__name__)


@expand_option_groups
def deliver_events(
    output_directory: Annotated[
        str | None,
        typer.Argument(metavar="DIR", help="The --out directory of `run` or `analyze`.  [default: that of `run`]"),
    ] = None,
    *,
    config_path: ConfigOption = None,
    sink_options: SinkOptions,
    after_seq: Annotated[
        int | None,
        typer.Option(
            "--after-seq",
            metavar="N",
            min=0,
            help="Send the events whose sequence number (seq) is greater than N, even if they were delivered, and"
            " discard earlier undelivered events.  [default: the undelivered events, or all for a new receiver]",
        ),
    ] = None,
    rule_options: RuleOptions,
) -> None:
    """Send undelivered events to webhooks and MQTT brokers."""
    from streamer.sinks.cursor import CursorFile
    from streamer.sinks.group import SinkGroup
    from streamer.sinks.rules import validate_rules
    from streamer.sinks.settings import load_sink_settings
    from streamer.store.reader import StoreReader

    if output_directory and looks_like_url(output_directory):
        raise ConfigError("DIR must be an output directory; pass a URL with --webhook or --mqtt")
    rules = rule_options.build_rules()
    config = resolve_config(config_path, out=output_directory)
    sinks = [*load_sink_settings(sink_options.add_sinks(config, rules).sinks)]
    if not sinks:
        raise ConfigError("no sink: pass --webhook, --mqtt, or a --config that lists sinks")
    directory = Path(config.out)
    with closing(StoreReader(directory)) as reader:
        store_id, last_seq = reader.id, reader.read_last_seq() or 0
        surveys = {item.status.source: item.provenance.survey for item in reader.read_passes().values()}
    validate_rules([rule for sink in sinks for rule in sink.config.rules], surveys)
    # Without rule options, a sink from the command line keeps the rules of the run that left the backlog.
    for index in range(len(config.sinks), len(sinks)):
        if not rules and (cursor := CursorFile(directory, sinks[index].name).read_cursor(store_id, last_seq)):
            sinks[index] = replace(
                sinks[index], config=msgspec.structs.replace(sinks[index].config, rules=cursor.rules)
            )
    stop_event = threading.Event()
    with closing(SinkGroup(directory, store_id, last_seq)) as group:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        group.apply_settings(sinks, default_after_seq=0, after_seq=after_seq)
        group.flush_events(stop_event, stop_timeout_s=0)
        for name, status in group.get_statuses().items():
            log.info("sink %s: %s delivered", name, format_count(status.delivered_count, "event"))
        if group.report_undelivered_events(logging.ERROR):
            raise typer.Exit(EXIT_INPUT_FAILED)
