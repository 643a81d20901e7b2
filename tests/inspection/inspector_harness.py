"""Runs an inspector on synthetic flights. A threshold replaces the detector, so results do not depend on weights."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np

from streamer.config import SurveyConfig
from streamer.detection import postprocessing
from streamer.detection.detections import Crack, Detections
from streamer.pipeline.processor import FrameProcessor
from streamer.sources.source import Frame, FrameBuffer
from streamer.synthetic.flight import SyntheticFlight
from streamer.synthetic.ground_truth import GroundTruthCrack, draw_cracks
from streamer.synthetic.noise import generate_fractal_noise
from streamer.synthetic.trajectories import FRAME_RATE, Waypoint, generate_poses

SIZE_WH = 640, 360


def generate_surface(size_wh=(2400, 900), seed=0, contrast=6):
    noise = generate_fractal_noise(np.random.default_rng(seed), size_wh, 24, 0.9)
    return np.clip(160 + contrast * noise, 0, 255).astype(np.uint8)


def generate_crack(start, end, width_px=5, seed=0):
    return GroundTruthCrack.from_endpoints(np.random.default_rng(seed), start, end, width_px)


def generate_flight(cracks, *waypoints, wall=None, **options):
    poses = generate_poses(np.random.default_rng(0), [Waypoint(*waypoint) for waypoint in waypoints])
    return SyntheticFlight(draw_cracks(generate_surface() if wall is None else wall, cracks), SIZE_WH, poses, **options)


def render_frames(flight):
    for index, pose in enumerate(flight.poses):
        yield Frame(index, FrameBuffer(flight.render_frame(index)), pose.index / FRAME_RATE)


def render_oblique_view(wall, centre, angles_deg):
    """Render `wall` from 700 px in front of `centre`, with the camera rotated about its x, y and z axes."""
    intrinsics = np.array([[700, 0, SIZE_WH[0] / 2], [0, 700, SIZE_WH[1] / 2], [0, 0, 1]])
    rotation, _ = cv2.Rodrigues(np.radians(angles_deg))
    homography = intrinsics @ rotation @ np.array([[1, 0, -centre.real], [0, 1, -centre.imag], [0, 0, 700]])
    return cv2.warpPerspective(wall, homography, SIZE_WH, borderValue=160)


def detect_by_threshold(luma):
    """Return the dark regions of `luma` as cracks. Black pixels are excluded."""
    dark_pixels = cv2.findNonZero(cv2.inRange(cv2.medianBlur(luma, 3), 25, 105))
    pixels_xy = np.empty((0, 2), np.int32) if dark_pixels is None else dark_pixels.reshape(-1, 2)
    groups = [
        pixels_xy[indices] for indices in postprocessing.group_pixels(pixels_xy) if 60 < len(indices) < luma.size / 8
    ]
    cracks = [
        Crack((*pixels.min(axis=0).tolist(), *(pixels.max(axis=0) + 1).tolist()), 0.9, lines, pixels)
        for pixels, lines in zip(groups, postprocessing.extract_centrelines(groups), strict=True)
    ]
    return Detections(luma.shape[::-1], np.empty((0, 3)), cracks, None, None)


def detect_with_high_confidence(luma):
    detections = detect_by_threshold(luma)
    return replace(detections, cracks=[replace(crack, score=0.99) for crack in detections.cracks])


class InspectorHarness:
    def __init__(
        self,
        frames=(),
        survey=None,
        detect_cracks=detect_by_threshold,
        verify_crack=lambda *_, is_retry: True,
        detector=None,
    ):
        """Without `detector`, each search covers the whole frame."""
        detector = detector or SimpleNamespace(
            models=SimpleNamespace(reads_colour=False),
            detect=lambda luma, **options: detect_cracks(luma),
            verify_crack=verify_crack,
            classify_cracks=lambda cracks, read_context: ("vertical", 1.0),
        )
        self._processor = FrameProcessor("wall", survey or SurveyConfig(), detector)
        self.outputs = []
        """Pairs of (event, evidence)."""
        self.frame_results = []
        self.ids_by_frame = {}
        self.process_frames(frames)

    @property
    def coverage_gaps(self):
        events = [event for event, _ in self.outputs if event.type == "coverage"]
        return [(event.reason, event.from_frame_index, event.to_frame_index) for event in events]

    @property
    def unconfirmed_track_count(self):
        return self._processor.inspector.unconfirmed_track_count

    def get_crack_events(self, state):
        return [event for event, _ in self.outputs if event.type == "crack" and event.state == state]

    def process_frames(self, frames):
        for frame in frames:
            result = self._processor.process_frame(self._processor.schedule_frame(frame)())
            self._collect_outputs()
            self.frame_results.append(result)
            self.ids_by_frame[frame.index] = {crack.id for crack in result.cracks.values() if crack.id}
        return self

    def stall_source(self):
        self._processor.handle_stall()
        self._collect_outputs()

    def end_source(self, reason="source_ended"):
        """End the source, and assert that every crack's events form a valid life cycle."""
        self._processor.handle_end(reason)
        self._collect_outputs()
        states_by_id, evidence_ids = {}, set()
        for event, evidence in self.outputs:
            if event.type == "crack":
                states_by_id.setdefault(event.id, []).append(event.state)
                assert (evidence is None) == (event.evidence_id in evidence_ids)
                evidence_ids.add(evidence.id if evidence else None)
                assert event.evidence_id in evidence_ids
                assert event.crack_type == "vertical"
                assert event.merged_into is None or states_by_id[event.merged_into][-1] != "end"
        assert all(states == ["new", *["update"] * (len(states) - 2), "end"] for states in states_by_id.values())
        return self

    def _collect_outputs(self):
        self.outputs += [(output.event, output.evidence) for output in self._processor.pop_outputs()]
        self._processor.inspector.pop_keyframes()


def inspect_photo(luma, survey=None, detect_cracks=detect_by_threshold):
    return InspectorHarness([Frame(0, FrameBuffer(luma), is_photo=True)], survey, detect_cracks)
