"""The daemon's health, derived from its own status events. An unreachable stream does not make it unhealthy."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from streamer.events import FINAL_STATES, SourceState, StatusEvent
from streamer.pipeline.worker_pool import WorkerPool
from streamer.sinks.forwarder import SinkStatus

_SINK_TIMEOUT_S = 60.0
_STATUS_TIMEOUT_S = 10.0
_FRAME_TIMEOUTS_S: dict[SourceState, float] = {"live": 30.0, "connecting": 600.0}
"""A stream without frames becomes `stalled` long before these, unless its reader hangs. A large photo is
`connecting` until its detection has finished."""
_MIN_RATE_INTERVAL_S = 0.5
_MAX_FINISHED_SOURCES = 100


@dataclass(frozen=True)
class SourceHealth:
    status: StatusEvent
    last_status_s: float
    last_progress_s: float
    """The latest time at which the source had analysed new frames or changed its state."""
    frames_per_s: float

    @property
    def is_failed_stream(self) -> bool:
        """Unlike a stalled stream, it is not read again until a reload."""
        return self.status.state == "failed" and self.status.is_stream


class HealthMonitor:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.sources: dict[str, SourceHealth] = {}
        """The sources being read, the failed streams, and the last `_MAX_FINISHED_SOURCES` others that finished. The
        dict is replaced on each update and never mutated, so other threads can read it without a lock."""
        self._last_heartbeat_s = math.inf
        self.get_store_error: Callable[[], str | None] = lambda: None
        self.get_sink_statuses: Callable[[], dict[str, SinkStatus]] = dict
        self.worker_pool: WorkerPool | None = None

    def observe_heartbeat(self) -> None:
        """Record that the pipeline's loop is running. From now on, its silence is a hang."""
        self._last_heartbeat_s = self._clock()

    def observe_pipeline_end(self) -> None:
        self._last_heartbeat_s = math.inf

    def observe_status(self, status: StatusEvent) -> None:
        self._last_heartbeat_s = now_s = self._clock()
        sources = dict(self.sources)
        previous = sources.pop(status.source, None) or SourceHealth(status, now_s, now_s, 0)
        new_frame_count = max(status.frames_analysed - previous.status.frames_analysed, 0)
        interval_s = now_s - previous.last_status_s
        has_progressed = new_frame_count or previous.status.state != status.state
        if status.state != "live":
            frames_per_s = 0.0
        elif interval_s >= _MIN_RATE_INTERVAL_S:
            frames_per_s = new_frame_count / interval_s
        else:
            frames_per_s = previous.frames_per_s
        if status.reason != "removed":
            last_progress_s = now_s if has_progressed else previous.last_progress_s
            sources[status.source] = SourceHealth(status, now_s, last_progress_s, frames_per_s)
        finished_names = [
            name
            for name, source in sources.items()
            if source.status.state in FINAL_STATES and not source.is_failed_stream
        ]
        for name in finished_names[:-_MAX_FINISHED_SOURCES]:
            del sources[name]
        self.sources = sources

    def pop_failed_streams(self) -> set[str]:
        """Return their names, and stop reporting them."""
        names = {name for name, source in self.sources.items() if source.is_failed_stream}
        self.sources = {name: source for name, source in self.sources.items() if name not in names}
        return names

    def find_hangs(self) -> list[str]:
        """Return a message if the pipeline has stopped reporting, or else one for each live source without frames."""
        now_s = self._clock()
        if (silence_s := now_s - self._last_heartbeat_s) > _STATUS_TIMEOUT_S:
            return [f"the pipeline has produced no status event for {silence_s:.0f} s"]
        return [
            f"{name} is {source.status.state} but has produced no frame for {now_s - source.last_progress_s:.0f} s"
            for name, source in self.sources.items()
            if now_s > source.last_progress_s + _FRAME_TIMEOUTS_S.get(source.status.state, math.inf)
        ]

    def find_problems(self) -> list[str]:
        """Describe the hangs, the failed streams, any store error, and the sinks that have stopped delivering."""
        problems = self.find_hangs()
        for name, source in self.sources.items():
            if source.is_failed_stream:
                problems.append(f"{name} has failed ({source.status.reason}); a reload starts it again")
        if store_error := self.get_store_error():
            problems.append(f"findings cannot be stored: {store_error}")
        for name, sink in self.get_sink_statuses().items():
            if sink.waiting_s > _SINK_TIMEOUT_S:
                cause = sink.last_error or "its request has not finished"
                problems.append(f"sink {name} has delivered no event for {sink.waiting_s:.0f} s: {cause}")
        return problems
