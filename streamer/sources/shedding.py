"""Load shedding: decides which packets of a live stream are decoded, and which frames are analysed.

The only input is the lag, which is the time that a packet has waited for the decoder. Some frames are *required*: the
decoder waits for their analysis, so a slow analysis also causes lag, and decoding cannot take all the CPU time.
"""

from dataclasses import dataclass
from enum import Enum, auto

_REQUIRED_FPS, _MIN_REQUIRED_FPS = 6.5, 5.75
_SHEDDING_LAG_S = 0.1
"""Above this lag, non-reference frames are not decoded, and only required frames are analysed."""
_OVERLOAD_MEAN_LAG_S = 0.2
_MAX_LAG_BEFORE_KEYFRAME_S, _MAX_LAG_S = 0.3, 1.0
"""Above these lags, decoding always skips to a keyframe: one that has arrived, or else the next one."""
_MIN_LAG_LIMIT_S, _MAX_LAG_LIMIT_S = 0.25, 0.9
_LAG_LIMIT_INCREASE_S, _LAG_LIMIT_DECREASE_S = 0.12, 0.02
_LATE_KEYFRAME_LAG_S = 0.1
"""A keyframe with a higher lag has waited behind the previous GOP's frames, so it lowers the lag limit."""
_MAX_TRUNCATION_S = 1.0
"""Below `_MAX_LAG_S`, at most this much of a GOP is skipped, since a crack could pass unseen in a longer interval."""
_MAX_WAIT_WHILE_SKIPPING_S = 3.0
"""The next packets are skipped anyway, and decoding another keyframe would only take CPU time from the analysis."""
_MIN_WINDOW_S = 0.9
_DEFAULT_REQUIRED_FRACTION = 0.2
_THROTTLE_LAG_S, _THROTTLED_FRACTION = 0.6, 0.07
"""If a GOP cannot be truncated, fewer frames are required above this lag, so that decoding stays below `_MAX_LAG_S`."""


class PacketAction(Enum):
    DECODE = auto()
    DECODE_IF_REFERENCE = auto()
    DECODE_AND_DRAIN = auto()
    """Decode the packet and output the delayed frames, because the rest of its GOP will be skipped."""
    SKIP = auto()


@dataclass
class _Window:
    """The statistics of whole GOPs that last about a second or more."""

    start_s: float = 0
    packet_count: int = 0
    total_lag_s: float = 0
    frame_count: int = 0
    required_count: int = 0
    has_skipped: bool = False
    has_intra_frame: bool = False


class LoadShedder:
    """Under sustained overload, each group of pictures (GOP) is truncated when the lag reaches a limit.

    The limit rises until enough frames are analysed. If the keyframes of all streams coincide, a low limit would leave
    the CPUs idle for the rest of each GOP. The limit falls when a keyframe is late, before one has to be skipped.
    """

    def __init__(self) -> None:
        self._lag_s, self._lag_limit_s = 0.0, _MIN_LAG_LIMIT_S
        self.is_skipping = self._allows_truncation = self._can_truncate = False
        self._required_fraction, self._required_credit = _DEFAULT_REQUIRED_FRACTION, 1.0
        self._keyframe_s: float | None = None
        self._gop_duration_s = 0.0
        self._window, self._is_overloaded = _Window(), False

    @property
    def is_shedding(self) -> bool:
        return self._is_overloaded or self._lag_s > _SHEDDING_LAG_S

    @property
    def max_wait_s(self) -> float:
        """How long the decoder may wait for the analysis of a required frame."""
        if self.is_skipping:
            return _MAX_WAIT_WHILE_SKIPPING_S
        return max((_MAX_LAG_S if self._can_truncate else self._lag_limit_s) - self._lag_s, 0)

    def select_action(
        self, arrived_s: float, lag_s: float, *, is_keyframe: bool, is_keyframe_queued: bool
    ) -> PacketAction:
        """Call this for each video packet, in order. `is_keyframe_queued` is true if a later keyframe has arrived."""
        self._lag_s, can_catch_up = lag_s, is_keyframe_queued and lag_s > _MAX_LAG_BEFORE_KEYFRAME_S
        if is_keyframe:
            self._start_gop(arrived_s)
            self.is_skipping = can_catch_up
        self._window.packet_count += 1
        self._window.total_lag_s += lag_s
        self._window.has_skipped |= self.is_skipping
        if self.is_skipping:
            return PacketAction.SKIP
        remaining_s = (self._keyframe_s or 0) + self._gop_duration_s - arrived_s
        self._can_truncate = self._allows_truncation and 0 < remaining_s <= _MAX_TRUNCATION_S
        if can_catch_up or lag_s > (self._lag_limit_s if self._can_truncate else _MAX_LAG_S):
            self.is_skipping = True
            return PacketAction.DECODE_AND_DRAIN
        return PacketAction.DECODE_IF_REFERENCE if self.is_shedding else PacketAction.DECODE

    def add_frame(self, *, is_intra: bool, precedes_gap: bool) -> bool:
        """Return whether the next decoded frame is required. Required frames are spread evenly over the others."""
        self._window.frame_count += 1
        self._window.has_intra_frame |= is_intra
        is_required = self._required_credit >= 1 or precedes_gap
        self._window.required_count += is_required
        is_throttled = self._lag_s > _THROTTLE_LAG_S and not self._can_truncate
        fraction = _THROTTLED_FRACTION if is_throttled else self._required_fraction
        self._required_credit = max(self._required_credit - is_required, 0) + fraction
        if precedes_gap:  # The frames on both sides of a gap determine how much surface it hides.
            self._required_credit = 1
        return is_required

    def _start_gop(self, arrived_s: float) -> None:
        window = self._window
        if self._keyframe_s is None:
            self._keyframe_s = window.start_s = arrived_s
        self._gop_duration_s, self._keyframe_s = arrived_s - self._keyframe_s, arrived_s
        if (window_s := arrived_s - window.start_s) < _MIN_WINDOW_S:
            return
        is_starved = self._allows_truncation and window.required_count < _MIN_REQUIRED_FPS * window_s
        if self._lag_s > _LATE_KEYFRAME_LAG_S:
            change_s = -self._lag_s / 2
        else:
            change_s = _LAG_LIMIT_INCREASE_S if is_starved else -_LAG_LIMIT_DECREASE_S
        self._lag_limit_s = min(max(self._lag_limit_s + change_s, _MIN_LAG_LIMIT_S), _MAX_LAG_LIMIT_S)
        self._required_fraction = min(_REQUIRED_FPS * window_s / max(window.frame_count, 1), 1)
        is_lagging = window.total_lag_s > _OVERLOAD_MEAN_LAG_S * window.packet_count
        self._is_overloaded = window.has_skipped and (is_lagging or self._allows_truncation)
        # With intra refresh, a decoder needs a whole GOP to recover from skipped packets.
        self._allows_truncation = (is_lagging or self._is_overloaded) and window.has_intra_frame
        self._window = _Window(arrived_s)
