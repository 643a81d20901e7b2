"""Decides when a crack's grade is settled, so that an alert is not based on the first frames of a track.

All times are media times, so the result does not depend on the processing speed.
"""

from dataclasses import dataclass

from streamer.events import Severity

_STABLE_SIZE_S = 3.0
"""A grade is settled when neither it nor the crack's size has changed for this long."""
_STABLE_GRADE_S = 10.0
"""The same for a crack that still grows, because the camera follows it."""
_MAX_UNSETTLED_S = 30.0
"""A grade that keeps alternating is settled after this time, so that its alert is not delayed indefinitely."""


@dataclass
class GradeSettling:
    is_settled: bool = True
    """True initially, so that the first grade starts the timers like any later change."""
    _states: list[str] | None = None
    _unsettled_since_s: float = 0
    _grade_change_s: float = 0
    _size_change_s: float = 0

    def record_size_change(self, now_s: float) -> None:
        self._size_change_s = now_s

    def record_grade(self, severity: Severity | None, now_s: float) -> None:
        """Update `is_settled` with a new measurement."""
        states = severity.possible_states if severity else []
        if states != self._states:
            if self.is_settled:
                self.is_settled, self._unsettled_since_s = False, now_s
            self._states, self._grade_change_s, self._size_change_s = states, now_s, now_s
        self.is_settled |= self.is_measurement_due(now_s)

    def is_measurement_due(self, now_s: float) -> bool:
        """Return whether a measurement with an unchanged grade would settle that grade."""
        return not self.is_settled and now_s >= min(
            self._size_change_s + _STABLE_SIZE_S,
            self._grade_change_s + _STABLE_GRADE_S,
            self._unsettled_since_s + _MAX_UNSETTLED_S,
        )
