"""Applies a sink's new rules to its undelivered events."""

import logging
from collections.abc import Iterator

from streamer.events import Event, decode
from streamer.plurals import format_count
from streamer.sinks.cursor import Cursor
from streamer.sinks.rules import EventSelector, list_crack_ids
from streamer.sinks.settings import SinkSettings
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)

_PAGE_SIZE = 500


def replace_rules(cursor: Cursor, settings: SinkSettings, reader: StoreReader) -> None:
    """Select again from the undelivered events, and from the later events that their alerts have suppressed."""
    cursor.rules = rules = settings.config.rules
    if not rules or not (undelivered_seqs := {*cursor.pending_seqs, *cursor.rejected_seqs}):
        return
    withdrawn_ids = {crack_id for crack_id, seq in cursor.alerted_ids.items() if seq in undelivered_seqs}
    for crack_id in withdrawn_ids:
        del cursor.alerted_ids[crack_id]
    selector, selected_seqs, first_seq = EventSelector(rules, cursor.alerted_ids), set(), min(undelivered_seqs)
    for seq, event in _iter_events(reader, first_seq, cursor.seq):
        crack_ids = list_crack_ids(event)
        if (seq in undelivered_seqs or withdrawn_ids.intersection(crack_ids)) and selector.select_event(event):
            is_alert = seq in map(cursor.alerted_ids.get, crack_ids)
            selected_seqs.update([seq] if seq in undelivered_seqs or is_alert else [])
    cursor.rejected_seqs = [seq for seq in cursor.rejected_seqs if seq in selected_seqs]
    cursor.pending_seqs = sorted(selected_seqs.difference(cursor.rejected_seqs))
    if removed_count := len(undelivered_seqs - selected_seqs):
        count = format_count(removed_count, "undelivered event")
        log.info("%s: the new rules remove %s after seq %d", settings.label, count, first_seq - 1)


def _iter_events(reader: StoreReader, first_seq: int, last_seq: int) -> Iterator[tuple[int, Event]]:
    seq = first_seq - 1
    while seq < last_seq and (texts := reader.read_event_json(seq, _PAGE_SIZE)):
        for event in map(decode, texts):
            assert event.seq
            if (seq := event.seq) <= last_seq:
                yield seq, event
