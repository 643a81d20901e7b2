"""Tests the retry policy with a simulated clock and receiver."""

from itertools import pairwise
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamer.config import RuleConfig
from streamer.events import decode, encode
from streamer.sinks.cursor import Cursor
from streamer.sinks.delivery import EventDelivery
from streamer.sinks.receiver import DeliveryError, FailureScope
from tests.support.events import make_crack, make_status


class DeliveryHarness:
    """`get_failure(seq, time_s)` returns the scope of an attempt's failure, or None if it succeeds."""

    def __init__(self, events, get_failure, rules=(), retry_after_s=0):
        self._texts = [encode(msgspec.structs.replace(event, seq=seq)).decode() for seq, event in enumerate(events, 1)]
        self._retry_after_s, self.get_failure = retry_after_s, get_failure
        self.time_s, self.attempt_times_s, self.delivered_seqs = 0.0, [], []
        self._saved_cursor = encode(Cursor(store_id="store", seq=0, rules=rules))
        self.restart_delivery()

    def restart_delivery(self):
        """Continue from the last saved cursor, as after a crash."""
        reader = SimpleNamespace(read_event_json=lambda after_seq, limit: self._texts[after_seq : after_seq + limit])
        cursor = msgspec.json.decode(self._saved_cursor, type=Cursor)
        self.delivery = EventDelivery("sink", cursor, reader, self, lambda: self.time_s)

    def send_message(self, message):
        self.attempt_times_s.append(self.time_s)
        if scope := self.get_failure(seq := decode(message.body).seq, self.time_s):
            raise DeliveryError("refused", scope, self._retry_after_s)
        self.delivered_seqs.append(seq)

    def run_until(self, end_s):
        while True:
            has_queued_events, attempt_s = self.delivery.queue_events(), self.delivery.get_next_attempt_s()
            if attempt_s is not None and attempt_s <= end_s:
                self.time_s = max(self.time_s, attempt_s)
                if self.delivery.send_next_event():
                    self._saved_cursor = encode(self.delivery.cursor)
            elif not has_queued_events:
                return self


def make_statuses(count):
    return [make_status()] * count


@pytest.mark.parametrize("scope", [FailureScope.RECEIVER, FailureScope.UNKNOWN])
def test_long_outage_keeps_every_event_and_the_order(scope):
    harness = DeliveryHarness(make_statuses(1500), lambda seq, time_s: time_s < 3600 and scope).run_until(3599)
    assert (harness.delivery.cursor.count_backlog(1500), len(harness.delivery.cursor.pending_seqs)) == (1500, 1000)
    assert harness.run_until(3611).delivered_seqs == list(range(1, 1501))


def test_backoff_doubles_up_to_ten_seconds():
    harness = DeliveryHarness(make_statuses(1), lambda *_: FailureScope.RECEIVER).run_until(36)
    assert [later - earlier for earlier, later in pairwise(harness.attempt_times_s)] == [0.5, 1, 2, 4, 8, 10, 10]


def test_retry_after_also_applies_to_a_flush():
    harness = DeliveryHarness(make_statuses(2), lambda *_: FailureScope.RECEIVER, retry_after_s=45).run_until(1)
    harness.delivery.request_retry()
    assert harness.run_until(100).attempt_times_s == [0, 45, 90]


@pytest.mark.parametrize(("scope", "max_delay_s"), [(FailureScope.EVENT, 0), (FailureScope.UNKNOWN, 30)])
def test_rejected_events_do_not_block_later_ones_and_are_not_lost(scope, max_delay_s):
    harness = DeliveryHarness(make_statuses(6), lambda seq, time_s: seq in (2, 3) and scope).run_until(max_delay_s)
    assert (sorted(harness.delivered_seqs), harness.delivery.cursor.rejected_seqs) == ([1, 4, 5, 6], [2, 3])
    assert len(harness.run_until(3600).attempt_times_s) < 100
    harness.get_failure = lambda *_: None
    harness.restart_delivery()
    assert sorted(harness.run_until(3600).delivered_seqs) == [1, 2, 3, 4, 5, 6]


def test_receiver_that_rejects_everything_gets_every_event_once_it_is_fixed():
    harness = DeliveryHarness(make_statuses(200), lambda seq, time_s: time_s < 600 and FailureScope.EVENT)
    assert sorted(harness.run_until(661).delivered_seqs) == list(range(1, 201))


@given(st.lists(st.sampled_from([None, *FailureScope]), max_size=40), st.lists(st.floats(0, 60), max_size=5))
def test_each_crack_is_delivered_once_despite_failures_and_restarts(failures, restart_times_s):
    events = [make_crack(name, state, is_settled=True) for state in ("update", "update", "end") for name in "abcdefg"]
    remaining_failures = iter(failures)
    harness = DeliveryHarness(events, lambda *_: next(remaining_failures, None), (RuleConfig(types=("crack",)),))
    for time_s in sorted(restart_times_s):
        harness.run_until(time_s).restart_delivery()
    assert sorted(harness.run_until(1e4).delivered_seqs) == list(range(1, 8))
