"""The state of one source in the pipeline: its status, its frame counts and its frames in flight."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from streamer.config import SurveyConfig
from streamer.detection.detector import Detector
from streamer.events import FINAL_STATES, SkippedPage, SourceState, StatusEvent
from streamer.pipeline.capture_time import apply_camera_timezone
from streamer.pipeline.failures import describe_failure
from streamer.pipeline.latest_frame import LatestFrameBuffer
from streamer.pipeline.limiter import InFlightLimiter
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.pacing import FramePacer
from streamer.pipeline.previews import PreviewRateLimiter, build_preview
from streamer.pipeline.processor import FrameProcessor, PreprocessedFrame
from streamer.results.provenance import InputFile, Provenance
from streamer.results.source_pass import SKIPPED_PREFIX
from streamer.sources.source import DecodeFailure, Frame, ReadCancelled, SkippedInput, Source

log = logging.getLogger(__name__)

type _Job = Future[PreprocessedFrame]


class SessionTask(NamedTuple):
    """Reader threads enqueue these. A `SerialExecutor` runs the tasks of a session in order."""

    session: "SourceSession"
    run: Callable[[], list[PipelineOutput]]
    """Never raises: an exception fails the session."""
    slot_count: int = 0
    """The limiter slots to release when the outputs leave the pipeline."""


@dataclass(frozen=True)
class SourceSpec:
    """A source to read, and its settings."""

    name: str
    source: Source
    survey: SurveyConfig = field(default_factory=SurveyConfig)
    include_outlines: bool = False
    """Add each crack's `outline` to the frame events."""
    file: InputFile | None = None
    """It is only copied into the pass's `Provenance`."""
    has_masks: bool = False
    is_real_time: bool = False
    """Read a file no faster than its time stamps advance."""
    identify: Callable[["SourceSpec"], "SourceSpec"] | None = None
    """Returns the spec with its `file` and final `survey`. It reads the file, so it runs on the reader thread."""


@dataclass(frozen=True)
class SharedResources:
    """What several sessions of one pipeline share."""

    detector: Detector
    provenance: Provenance
    executor: Executor
    previews: PreviewRateLimiter
    enqueue_task: Callable[[SessionTask], None]


class SourceSession:
    """`read_source` runs on a reader thread. Only the tasks that it enqueues change the state or use the inspector."""

    def __init__(self, spec: SourceSpec, shared: SharedResources, limiter: InFlightLimiter) -> None:
        self.name = spec.name
        self._spec, self._shared, self._limiter = spec, shared, limiter
        self._processor = self._create_processor()
        self._latest_frame = LatestFrameBuffer()
        self._state: SourceState | None = None
        self._reason: str | None = None
        self._requested_end_reason: str | None = None
        self._stop_event = threading.Event()
        self._outputs: list[PipelineOutput] = []
        self._analysed_count = self._damaged_count = self._reconnect_count = 0
        self._skipped_pages: list[SkippedPage] = []

    def read_source(self) -> None:
        """Submit the source's frames for processing, and enqueue its final state."""
        try:
            if self._spec.identify:
                self._spec = self._spec.identify(self._spec)
                self._processor = self._create_processor()
            if self._limiter.wait_for_slots(1, self._stop_event):  # Opening a photo decodes it.
                self.enqueue_state("connecting")
                self._read_items()
            self.enqueue_state("ended")
        except SkippedInput as skipped:
            self.enqueue_state("ended", SKIPPED_PREFIX + skipped.reason)
        except Exception as error:  # noqa: BLE001 - Otherwise the pipeline would wait for this source for ever.
            self.enqueue_state("failed", describe_failure(self._spec.source.location, "reading", error))

    def enqueue_state(self, state: SourceState, reason: str | None = None) -> None:
        self._latest_frame.drop_unsubmitted_frame()  # It would be output after the state change.
        self._shared.enqueue_task(SessionTask(self, partial(self._run_task, partial(self._set_state, state, reason))))

    def request_end(self, reason: str) -> None:
        """Make the session's next task end it, and discard the frames in flight."""
        self._requested_end_reason = reason
        self.stop_reading()
        self.enqueue_state("ended", reason)

    def stop_reading(self) -> None:
        self._stop_event.set()

    def release_slots(self, count: int) -> None:
        self._limiter.release_slots(count)
        self._submit_latest_frame()

    def build_status(self, state: SourceState, reason: str | None) -> StatusEvent:
        """Return a status with the current counts. Any thread may call this."""
        return StatusEvent(
            source=self.name,
            state=state,
            reason=reason,
            location=self._spec.source.location,
            frames_analysed=self._analysed_count,
            frames_dropped=self._latest_frame.dropped_count,
            frames_damaged=self._damaged_count,
            skipped_pages=list(self._skipped_pages),
            reconnects=self._reconnect_count,
            unconfirmed_tracks=self._processor.inspector.unconfirmed_track_count,
        )

    def _create_processor(self) -> FrameProcessor:
        return FrameProcessor(self.name, self._spec.survey, self._shared.detector, self._shared.executor)

    def _read_items(self) -> None:
        source, timezone = self._spec.source, self._spec.survey.camera_timezone
        pacer = FramePacer(self._stop_event) if self._spec.is_real_time else None
        for item in source.read(self._stop_event):
            if self._stop_event.is_set():
                return
            if isinstance(item, DecodeFailure):
                self._damaged_count += 1
            elif isinstance(item, SkippedPage):
                self._skipped_pages.append(item)
            elif not isinstance(item, Frame):
                self.enqueue_state("stalled", item.reason)
            elif source.live:
                self._latest_frame.put_frame(item)
                self._submit_latest_frame()
                if item.max_wait_s:
                    self._wait_for_analysis(item.max_wait_s)
            else:
                if pacer:
                    item = pacer.wait_for_frame(item)
                slot_count = self._limiter.count_slots(item)
                if self._limiter.wait_for_slots(slot_count, self._stop_event):
                    job = self._processor.schedule_frame(apply_camera_timezone(item, timezone))
                    self._try_submit_job(job, slot_count)

    def _wait_for_analysis(self, timeout_s: float) -> None:
        """Wait until the latest frame has been taken, and there is a slot for the next one."""
        deadline_s = time.monotonic() + timeout_s
        self._latest_frame.wait_until_taken(timeout_s)
        self._limiter.wait_for_slots(1, self._stop_event, deadline_s)

    def _submit_latest_frame(self) -> None:
        self._latest_frame.submit_frame(partial(self._try_submit_job, self._preprocess_latest_frame, 1))

    def _preprocess_latest_frame(self) -> PreprocessedFrame:
        return self._latest_frame.take_frame(self._processor.schedule_frame)()

    def _try_submit_job(self, preprocess: Callable[[], PreprocessedFrame], slot_count: int) -> bool:
        if self._stop_event.is_set() or not self._limiter.try_acquire_slots(slot_count):
            return False
        job: _Job
        try:
            job = self._shared.executor.submit(preprocess)
        except RuntimeError as error:  # There is no memory for another thread.
            job = Future()
            job.set_exception(error)
        run = partial(self._run_task, partial(self._finish_frame, job), job)
        self._shared.enqueue_task(SessionTask(self, run, slot_count))
        return True

    def _run_task(self, function: Callable[[], None], job: _Job | None = None) -> list[PipelineOutput]:
        if self._state not in FINAL_STATES:
            try:
                if self._requested_end_reason:
                    self._set_state("ended", self._requested_end_reason)
                else:
                    function()
            except Exception as error:  # noqa: BLE001 - The other sources must continue.
                self._set_failed(describe_failure(self._spec.source.location, "analysis", error))
                error.__traceback__ = None  # It forms a cycle with `job`, which would keep the frame's arrays alive.
        if job and not job.cancel():
            wait([job])  # A discarded frame uses memory until its job returns, so it keeps its slots.
        outputs, self._outputs = self._outputs, []
        return outputs

    def _finish_frame(self, job: _Job) -> None:
        try:
            preprocessed = job.result()
        except ReadCancelled:  # The task that ends the session is already queued.
            return
        self._set_state("live")
        result = self._processor.process_frame(preprocessed)
        self._emit_inspector_events()
        preprocessed.timer.end_stage("inspection")
        event = result.build_event(self.name)
        if self._spec.include_outlines:
            event.cracks = result.build_outlined_cracks()
        self._analysed_count += 1
        keyframes = self._processor.inspector.pop_keyframes()
        is_crack_verified = self._processor.select_verified_cracks(result) if self._spec.has_masks else []
        self._outputs.append(
            PipelineOutput(
                event,
                stage_durations_s=preprocessed.timer.durations_s,
                keyframes=keyframes,
                open_gaps=self._processor.inspector.list_open_gaps(),
                is_crack_verified=is_crack_verified,
            )
        )
        if self._shared.previews.is_due(self.name):
            self._outputs.append(build_preview(event, result))

    def _set_state(self, state: SourceState, reason: str | None = None) -> None:
        """Output the events that the transition causes, with the status event last."""
        if (state, reason) == (self._state, self._reason):
            return
        if self._state is None and state != "connecting":
            self._emit_status("connecting", None)
        if state == "failed":
            self._set_failed(reason)
            return
        if (self._state, state) == ("stalled", "live") and self._analysed_count:
            self._reconnect_count += 1
        if state == "stalled":
            self._processor.handle_stall()
        elif state == "ended":
            self._processor.handle_end("stopped" if reason else "source_ended")
        self._emit_inspector_events()
        self._emit_status(state, reason)

    def _set_failed(self, reason: str | None) -> None:
        # After an exception, the inspector's state may be inconsistent. `reason` describes the first error.
        with suppress(Exception):
            self._processor.inspector.handle_end("failed")
        with suppress(Exception):
            self._emit_inspector_events()
        self._outputs += self._processor.end_open_cracks()
        if self._requested_end_reason == "removed":  # Subscribers rely on this reason to discard the source.
            log.warning("%s", reason)
            self._emit_status("ended", "removed")
        else:
            self._emit_status("failed", reason)

    def _emit_inspector_events(self) -> None:
        self._outputs += self._processor.pop_outputs()
        error, self._processor.detector_error = self._processor.detector_error, None
        if error:
            raise error

    def _emit_status(self, state: SourceState, reason: str | None) -> None:
        self._state, self._reason = state, reason
        if state in FINAL_STATES:
            self.stop_reading()
        provenance = self._build_provenance() if state == "connecting" else None
        status, keyframes = self.build_status(state, reason), self._processor.inspector.pop_keyframes()
        self._outputs.append(PipelineOutput(status, durable=True, provenance=provenance, keyframes=keyframes))

    def _build_provenance(self) -> Provenance:
        spec = self._spec
        return replace(self._shared.provenance, survey=spec.survey, file=spec.file, has_masks=spec.has_masks)
