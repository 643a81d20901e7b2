"""`crack-streamer subscribe`"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated

import typer

from streamer.cli.option_groups import expand_option_groups
from streamer.cli.options import DaemonKeyOption, KeyOption
from streamer.cli.sink_options import RuleOptions
from streamer.cli.stdout import format_event, print_line
from streamer.events import DEFAULT_ENDPOINT, Event, StatusEvent, encode


@expand_option_groups
def print_events(
    endpoints: Annotated[
        list[str] | None, typer.Argument(metavar="ENDPOINT", help=f"Daemon endpoints.  [default: {DEFAULT_ENDPOINT}]")
    ] = None,
    *,
    brief: Annotated[
        bool, typer.Option("--brief", help="Print a one-line summary of each event instead of JSON.")
    ] = False,
    until_ended: Annotated[bool, typer.Option("--until-ended", help="Exit when all sources have ended.")] = False,
    after_seq: Annotated[
        int | None,
        typer.Option(
            "--after-seq",
            metavar="N",
            min=0,
            help="First replay the stored events whose sequence number (seq) is greater than N."
            "  [default: all events of the current run]",
        ),
    ] = None,
    key_path: KeyOption = None,
    daemon_key_path: DaemonKeyOption = None,
    rule_options: RuleOptions,
) -> None:
    """Print a daemon's events, one JSON object per line."""
    from streamer.messaging import subscriber
    from streamer.sinks.rules import EventSelector

    rules = rule_options.build_rules()
    selector = EventSelector(rules, {})
    endpoints = endpoints or [DEFAULT_ENDPOINT]
    # The rules must see the earlier events, to know which cracks they have already selected.
    replay_after_seq = 0 if rules and after_seq else after_seq
    subscription = subscriber.subscribe(*endpoints, after=replay_after_seq, key=key_path, daemon_key=daemon_key_path)
    with suppress(KeyboardInterrupt), subscription as events:
        for event in iter_until_all_ended(events, daemon_count=len(set(endpoints))) if until_ended else events:
            if rules and (not selector.select_event(event) or (event.seq and event.seq <= (after_seq or 0))):
                continue
            if not print_line(format_event(event).encode() if brief else encode(event)):
                break


def iter_until_all_ended(events: Iterable[Event], daemon_count: int = 1) -> Iterator[Event]:
    finished_store_ids = set()
    for event in events:
        yield event
        if isinstance(event, StatusEvent) and event.sources_left == 0:
            finished_store_ids.add(event.store_id)
            if len(finished_store_ids) >= daemon_count:
                return
