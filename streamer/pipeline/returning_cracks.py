"""Recognises a crack on a stream that the store already has, from before a reconnect, a restart or a long absence."""

import logging
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from streamer.events import CrackEvent, StatusEvent
from streamer.pipeline.output import PipelineOutput
from streamer.results.snapshot import InspectionSnapshot
from streamer.store.reader import StoreReader

log = logging.getLogger(__name__)

_MIN_INTERVAL_S = 0.5
_MAX_DUTY_CYCLE = 0.1
_MAX_KEYFRAMES_PER_ROUND = 32
_MAX_DEFERRAL_S = 10.0
"""For this long after a stream becomes live, its cracks settle only once they have been compared with the store."""


class ReturningCrackMatcher:
    """Maps the store on a thread of its own, for at most `_MAX_DUTY_CYCLE` of the time.

    A crack that ends before it is recognised keeps its own events. Exports then still count it once.

    The cracks in view after a restart or a reconnect are probably known. Their `is_settled` is deferred, since it would
    repeat their alerts, and the duty cycle does not apply in the meantime.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with closing(StoreReader(directory)) as reader:
            self._has_earlier_cracks = reader.has_cracks()
            """Only a crack that has ended can return. Those of an earlier run all end at start-up."""
        self._originals: dict[str, CrackEvent | None] = {}
        """For each open crack in the last round, the earlier view that it repeats, if it has returned."""
        self._deferral_ends_s: dict[str, float] = {}
        """By source."""
        self._deferred_cracks: dict[str, CrackEvent] = {}
        self._stream_names: set[str] = set()
        self._has_changes, self._is_urgent, self._stop_event = threading.Event(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._match_cracks, name="mapping", daemon=True)
        self._thread.start()

    def observe_output(self, output: PipelineOutput) -> None:
        """Call this once `output` is stored."""
        if output.provenance and not output.provenance.file:
            self._stream_names.add(output.event.source)
        if output.nodes and output.event.source in self._stream_names:
            self._has_changes.set()

    def mark_output(self, output: PipelineOutput) -> list[PipelineOutput]:
        """Call this before `output` is stored. Return it, followed by the deferred updates that are now due."""
        event = output.event
        if isinstance(event, StatusEvent) and output.durable and event.state == "live" and event.is_stream:
            self._deferral_ends_s[event.source] = time.monotonic() + _MAX_DEFERRAL_S
        elif isinstance(event, CrackEvent):
            self._deferred_cracks.pop(event.id, None)
            self._has_earlier_cracks |= event.state == "end"
            if event.is_settled and event.state != "end" and self._must_defer(event):
                event.is_settled, self._deferred_cracks[event.id] = False, event
            self._mark_crack(event)
        outputs = [output]
        for crack in [crack for crack in self._deferred_cracks.values() if not self._must_defer(crack)]:
            del self._deferred_cracks[crack.id]
            self._mark_crack(
                update := replace(crack, state="update", is_settled=True, time=datetime.now(UTC), seq=None)
            )
            outputs.append(PipelineOutput(update, durable=True))
        if self._deferred_cracks:
            self._start_round()
        return outputs

    def close(self) -> None:
        self._stop_event.set()
        self._start_round()
        self._thread.join()

    def _must_defer(self, crack: CrackEvent) -> bool:
        may_have_returned = self._has_earlier_cracks and crack.id not in self._originals
        return may_have_returned and time.monotonic() < self._deferral_ends_s.get(crack.source, 0)

    def _mark_crack(self, crack: CrackEvent) -> None:
        """Set a returning crack's `same_as`, and change its `end` event to a merge, unless it has widened."""
        if not crack.merged_into and (original := self._originals.get(crack.id)) and not _is_wider(crack, original):
            crack.same_as = original.id
            if crack.state == "end":
                crack.end_reason, crack.merged_into = "merged", original.id

    def _start_round(self) -> None:
        self._is_urgent.set()
        self._has_changes.set()

    def _match_cracks(self) -> None:
        has_logged_error, next_round_s = False, 0.0
        while self._has_changes.wait() and not self._stop_event.is_set():
            self._is_urgent.wait(max(next_round_s - time.monotonic(), _MIN_INTERVAL_S))
            self._has_changes.clear()
            if self._stop_event.is_set():
                return
            start_s = time.monotonic()
            try:
                with closing(StoreReader(self._directory)) as reader:
                    snapshot = reader.read_detections(self._stop_event.is_set, _MAX_KEYFRAMES_PER_ROUND)
                self._originals = _find_originals(snapshot)
                del snapshot
            except Exception as error:  # noqa: BLE001 - Detection must continue, and a later round may succeed.
                if not has_logged_error:
                    log.warning("returning cracks are not being recognised: %s: %s", type(error).__name__, error)
                has_logged_error = True
            self._is_urgent.clear()  # `mark_output` sets it again if this round has left a crack deferred.
            next_round_s = start_s + (time.monotonic() - start_s) / _MAX_DUTY_CYCLE


def _find_originals(snapshot: InspectionSnapshot) -> dict[str, CrackEvent | None]:
    originals = {}
    for finding in snapshot.findings:
        views = finding.list_views()
        original = views[0].crack if views[0].crack.state == "end" else None
        for view in views[1:]:  # A crack that has widened is a new original, with its own alert.
            if (
                original
                and view.crack.state == "end"
                and not view.crack.merged_into
                and _is_wider(view.crack, original)
            ):
                original = view.crack
        for view in views:
            if view.crack.state != "end" and snapshot.passes[view.pass_id].is_stream:
                originals[view.crack.id] = original
    return originals


def _is_wider(crack: CrackEvent, original: CrackEvent) -> bool:
    if not crack.graded_width_mm or crack.graded_width_is_upper_bound:
        return False
    min_width_mm = crack.graded_width_mm - (crack.graded_width_uncertainty_mm or 0)
    return min_width_mm > (original.graded_width_mm or 0) + (original.graded_width_uncertainty_mm or 0)
