"""Finds cracks in concrete in drone video.

- `analyze(path_or_paths)` finds, measures and grades the cracks in videos, photos, directories and arrays.
- `open_results(directory)` reads the results of an earlier analysis, or of a daemon.
- `iter_events(source)` yields the events of a video or a stream as they occur.
- `Detector().detect(image)` finds the cracks in one image, without tracking or measuring them.
- `subscribe(endpoint)` yields a daemon's events.
"""

from importlib import import_module
from typing import TYPE_CHECKING

# Imported on first use, so that a subscriber does not import OpenCV and a detector does not import ZeroMQ.
_NAMES_BY_MODULE = {
    "api.analysis": ("analyze",),
    "api.event_iterator": ("EventIterator", "iter_events"),
    "api.findings": ("CrackView", "Finding"),
    "api.results": ("IncompleteInput", "Results", "open_results"),
    "detection.detections": ("Crack", "Detections"),
    "detection.detector": ("Detector",),
    "errors": ("BackendError", "ConfigError", "InputError", "OutputError", "StreamerError"),
    "events": ("CoverageEvent", "CrackEvent", "Event", "FrameEvent", "ReviewEvent", "StatusEvent"),
    "messaging.subscriber": ("subscribe",),
}

if TYPE_CHECKING:
    from streamer.api.analysis import analyze
    from streamer.api.event_iterator import EventIterator, iter_events
    from streamer.api.findings import CrackView, Finding
    from streamer.api.results import IncompleteInput, Results, open_results
    from streamer.detection.detections import Crack, Detections
    from streamer.detection.detector import Detector
    from streamer.errors import BackendError, ConfigError, InputError, OutputError, StreamerError
    from streamer.events import CoverageEvent, CrackEvent, Event, FrameEvent, ReviewEvent, StatusEvent
    from streamer.messaging.subscriber import subscribe
else:  # A type checker that saw `__getattr__` would accept any misspelt name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "BackendError",
    "ConfigError",
    "CoverageEvent",
    "Crack",
    "CrackEvent",
    "CrackView",
    "Detections",
    "Detector",
    "Event",
    "EventIterator",
    "Finding",
    "FrameEvent",
    "IncompleteInput",
    "InputError",
    "OutputError",
    "Results",
    "ReviewEvent",
    "StatusEvent",
    "StreamerError",
    "analyze",
    "iter_events",
    "open_results",
    "subscribe",
]


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
