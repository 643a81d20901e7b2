"""Counts a pipeline's frames and failures, and logs its warnings."""

import logging
import threading

from streamer.config import SurveyConfig
from streamer.events import CrackEvent, FrameEvent, StatusEvent
from streamer.pipeline.output import PipelineOutput

log = logging.getLogger(__name__)


class OutputMonitor:
    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self.surveys: dict[str, SurveyConfig] = {}
        self.failure_count = self.frame_count = 0
        self._has_warned_about_scale = False

    def observe_output(self, output: PipelineOutput) -> None:
        event = output.event
        self.frame_count += isinstance(event, FrameEvent)
        if isinstance(event, CrackEvent):
            self._warn_if_scale_missing(event, self.surveys[event.source])
        elif output.is_skipped and isinstance(event, StatusEvent):
            log.warning("%s: %s", event.location, event.reason)
        elif output.is_final and isinstance(event, StatusEvent):
            self._observe_final_status(event)

    def _warn_if_scale_missing(self, crack: CrackEvent, survey: SurveyConfig) -> None:
        expects_scale = survey.range_m or survey.focal_length_35mm_mm or survey.field_of_view_deg
        if expects_scale and not crack.scale_source and not self._has_warned_about_scale:
            self._has_warned_about_scale = True
            if not survey.range_m:
                cause = "the telemetry has no laser range; pass --range-m"
            elif survey.focal_length_35mm_mm or survey.field_of_view_deg:
                cause = (
                    "a range and a lens do not determine the scale of a cropped photo, a fisheye image or a panorama; "
                    "for a cropped photo, pass --mm-per-px"
                )
            else:
                cause = "the telemetry has no focal length; pass --focal-length-mm or --field-of-view-deg"
            log.warning("%s: sizes are in pixels only, because %s", crack.source, cause)

    def _observe_final_status(self, status: StatusEvent) -> None:
        if status.state == "failed":
            self.failure_count += 1
            log.error("%s", status.reason)
        elif status.frames_damaged:
            log.warning("%s: damaged frames: %d", status.location, status.frames_damaged)
