"""Runs detection, inspection and classification on the frames of one source."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

from streamer.config import SurveyConfig
from streamer.detection.detections import Crack
from streamer.detection.detector import Detector
from streamer.detection.regions import RegionSearch, detect_in_regions
from streamer.detection.tiling import detect_tiled
from streamer.events import CrackEvent, CrackType, EndReason
from streamer.inspection.event_builder import ClassifierInput
from streamer.inspection.features import DetectedFrame, FrameFeatures
from streamer.inspection.inspector import FrameMotion, Inspector
from streamer.inspection.propagation import FrameResult
from streamer.inspection.search_planner import DetectionScheduler, SearchScope
from streamer.inspection.verification import CrackSample, VerificationRequest
from streamer.pipeline.output import PipelineOutput, build_crack_end
from streamer.sources.source import Frame
from streamer.sources.tiled_buffer import TiledFrameBuffer
from streamer.subtask import Subtask
from streamer.timing import StageTimer

_MOVING_AVERAGE_FRAMES = 8
_SPECULATION_THRESHOLD = 0.7
"""If this fraction of recent frames needed an unscheduled whole search, each is searched speculatively, in parallel."""


@dataclass(frozen=True)
class PreprocessedFrame:
    features: FrameFeatures
    detected_frame: DetectedFrame | None
    scope: SearchScope
    timer: StageTimer


class FrameProcessor:
    """Splits the work on a frame into preprocessing, on any thread, and `process_frame`, in frame order.

    Only the inspector decides whether a frame's detections are used, so speculative detection never changes a result.
    """

    def __init__(self, source: str, survey: SurveyConfig, detector: Detector, executor: Executor | None = None) -> None:
        """The idle threads of `executor` run region searches and verification for `process_frame`."""
        self._executor = executor
        self.inspector = Inspector(source, survey)
        self.detector_error: Exception | None = None
        """Set if a crack event was left without a type, or a track without a verdict. The source must then fail."""
        self._detector, self._ignored_regions = detector, survey.ignore or ()
        self._scheduler = DetectionScheduler(every_frame=bool(survey.every_frame))
        self._whole_search_rate = 0.0
        self._verification_times_s: deque[float] = deque()
        self._types_by_evidence_id: dict[str, tuple[CrackType, float]] = {}
        self._verified_cracks: set[Crack] = set()
        """Those of the last detected frame."""
        self._open_cracks: dict[str, CrackEvent] = {}
        """The latest event of each crack that has not ended, by id."""

    def schedule_frame(self, frame: Frame) -> Callable[[], PreprocessedFrame]:
        """Return the job that preprocesses `frame`. Call this in frame order; the jobs may run concurrently."""
        return partial(self._preprocess_frame, frame, self._scheduler.select_scope(frame))

    def process_frame(self, preprocessed: PreprocessedFrame) -> FrameResult:
        """Pass the next frame to the inspector, with detections if it needs them."""
        features, detected_frame, timer = preprocessed.features, preprocessed.detected_frame, preprocessed.timer
        timer.restart_stage()
        motion = self.inspector.estimate_motion(features, preprocessed.scope)
        if isinstance(motion.plan, RegionSearch):
            detected_frame = self._detect_in_regions(features, motion.plan, timer)
        elif not motion.plan and not detected_frame:
            detected_frame = self._detect_cracks(features, timer)
        if preprocessed.scope is not SearchScope.FRAME:
            change = (not motion.plan) - self._whole_search_rate
            self._whole_search_rate += change / _MOVING_AVERAGE_FRAMES
        return self._update_tracks(motion, detected_frame, timer)

    def handle_stall(self) -> None:
        self._search_last_frame()
        self.inspector.handle_stall()

    def handle_end(self, reason: EndReason) -> None:
        self._search_last_frame()
        self.inspector.handle_end(reason)

    def select_verified_cracks(self, result: FrameResult) -> list[bool]:
        """Return whether the segmenter accepts each of `result.cracks`. This changes no track."""
        detected_frame = result.detected_frame
        if detected_frame.frame.is_photo:
            return [True] * len(result.cracks)
        if not result.is_propagated:
            buffer, self._verified_cracks = detected_frame.frame.buffer, set(result.crack_ids)
            for observation in detected_frame.observations:
                is_confirmed = observation.cracks[0] in result.crack_ids
                if not is_confirmed and self._verify_sample(CrackSample.from_observations(buffer, [observation])):
                    self._verified_cracks.update(observation.cracks)
        return [crack in self._verified_cracks for crack in result.cracks]

    def pop_outputs(self) -> list[PipelineOutput]:
        """Return the inspector's new events. Each new best view of a crack is classified once."""
        outputs, types = [], self._types_by_evidence_id
        for event, evidence, classifier_input, nodes in self.inspector.pop_events():
            if isinstance(event, CrackEvent):
                if classifier_input and (classification := self._classify_view(classifier_input)):
                    types[event.evidence_id] = classification
                event.crack_type, event.crack_type_score = types.get(event.evidence_id, (None, None))
                self._open_cracks[event.id] = event
                if event.state == "end":
                    del self._open_cracks[event.id]
            outputs.append(PipelineOutput(event, durable=True, evidence=evidence, nodes=nodes))
        if outputs:
            self._types_by_evidence_id = {key: types[key] for key in self.inspector.get_evidence_ids() & types.keys()}
        return outputs

    def end_open_cracks(self) -> list[PipelineOutput]:
        """Return an `end` event, with its last reported size, for each crack that a failed inspector did not end."""
        cracks, self._open_cracks = self._open_cracks.values(), {}
        return [build_crack_end(crack, "failed") for crack in cracks]

    def _update_tracks(
        self, motion: FrameMotion, detected_frame: DetectedFrame | None, timer: StageTimer
    ) -> FrameResult:
        result = self.inspector.update_tracks(motion, detected_frame)
        timer.end_stage("inspection")
        self._start_verification(self.inspector.pop_verification_requests())
        timer.restart_stage()
        while self._verification_times_s:
            timer.durations_s["segmenter"] += self._verification_times_s.popleft()
        return result

    def _start_verification(self, requests: list[VerificationRequest]) -> None:
        """The verdicts are needed only at the next search. They are one job, as each thread compiles the segmenter."""
        if requests:
            subtask = Subtask(self._executor, partial(self._verify_samples, [sample for _, sample in requests]))
            for index, (verification, _) in enumerate(requests):
                verification.get_verdict = partial(self._get_verdict, subtask, index)

    def _get_verdict(self, subtask: Subtask[list[bool]], index: int) -> bool:
        try:
            return subtask.get_result()[index]
        except Exception as error:  # noqa: BLE001 - Raising here would interrupt the tracker, which must end its tracks.
            self.detector_error = error
            return False

    def _verify_samples(self, samples: list[CrackSample]) -> list[bool]:
        start_s, verdicts = time.perf_counter(), list(map(self._verify_sample, samples))
        self._verification_times_s.append(time.perf_counter() - start_s)
        return verdicts

    def _search_last_frame(self) -> None:
        """Otherwise the surface that has entered the view since the last search would never be searched."""
        if search := self.inspector.plan_final_search():
            (features, motion), timer = search, StageTimer()
            self._update_tracks(motion, self._detect_cracks(features, timer), timer)

    def _preprocess_frame(self, frame: Frame, scope: SearchScope) -> PreprocessedFrame:
        timer, features = StageTimer(), FrameFeatures.from_frame(frame)
        should_detect = scope is SearchScope.FRAME or self._whole_search_rate >= _SPECULATION_THRESHOLD
        detected_frame = self._detect_cracks(features, timer) if should_detect else None
        timer.end_stage("inspection")
        return PreprocessedFrame(features, detected_frame, scope, timer)

    def _detect_cracks(self, features: FrameFeatures, timer: StageTimer) -> DetectedFrame:
        timer.end_stage("inspection")
        buffer = features.frame.buffer
        if isinstance(buffer, TiledFrameBuffer):
            detections = detect_tiled(self._detector, buffer, self._ignored_regions, timer.end_stage)
            return features.attach_detections(detections)
        image = buffer.read_bgr() if self._detector.models.reads_colour else buffer.read_luma()
        detections = self._detector.detect(
            image, fast=not features.frame.is_photo, ignore=self._ignored_regions, stage_done=timer.end_stage
        )
        return features.attach_detections(detections)

    def _detect_in_regions(self, features: FrameFeatures, search: RegionSearch, timer: StageTimer) -> DetectedFrame:
        timer.end_stage("inspection")
        image = features.frame.buffer.read_luma()
        detections = detect_in_regions(
            self._detector, image, search, self._ignored_regions, timer.end_stage, self._executor
        )
        return features.attach_detections(detections, search.is_searched)

    def _verify_sample(self, sample: CrackSample) -> bool:
        return self._detector.verify_crack(
            sample.buffer, sample.pixels_xy, sample.centre_xy, sample.width_px, is_retry=sample.is_retry
        )

    def _classify_view(self, view: ClassifierInput) -> tuple[CrackType, float] | None:
        try:
            crack_type, score = self._detector.classify_cracks(
                view.cracks, partial(view.buffer.read_bgr, view.context_box)
            )
        except Exception as error:  # noqa: BLE001 - Raising here would lose the events that were already popped.
            self.detector_error = error
            return None
        return crack_type, round(score, 3)
