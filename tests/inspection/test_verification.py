"""A track in a video becomes a finding only if the segmenter accepts it."""

import numpy as np
import pytest

from streamer.sources.source import Frame, FrameBuffer
from tests.inspection.inspector_harness import (
    InspectorHarness,
    detect_by_threshold,
    detect_with_high_confidence,
    generate_crack,
    generate_flight,
    render_frames,
)

CRACK = generate_crack(200 + 380j, 560 + 520j)
HOVER_FRAME = next(render_frames(generate_flight([CRACK], (0, 380 + 450j), (1, 380 + 450j)))).buffer


class RecordingVerifier:
    def __init__(self, is_accepted):
        self.centres_xy, self._is_accepted = [], is_accepted

    def __call__(self, buffer, pixels_xy, centre_xy, width_px, *, is_retry):
        assert is_retry == bool(self.centres_xy)
        assert np.abs(pixels_xy - centre_xy).sum(axis=1).min() < 4
        self.centres_xy.append(centre_xy)
        return self._is_accepted(len(self.centres_xy))


def inspect_hover(verifier, frame_count, frame_rate=30, detect_cracks=detect_by_threshold):
    frames = (Frame(index, HOVER_FRAME, index / frame_rate) for index in range(frame_count))
    return InspectorHarness(frames, detect_cracks=detect_cracks, verify_crack=verifier).end_source()


@pytest.mark.parametrize("detect_cracks", [detect_by_threshold, detect_with_high_confidence])
@pytest.mark.parametrize(("frame_count", "frame_rate"), [(30, 30), (3, 0.5)])
@pytest.mark.parametrize("is_accepted", [True, False])
def test_only_an_accepted_track_is_a_finding(is_accepted, frame_count, frame_rate, detect_cracks):
    harness = inspect_hover(RecordingVerifier(lambda attempt: is_accepted), frame_count, frame_rate, detect_cracks)
    assert len(harness.get_crack_events("end")) == is_accepted
    assert harness.unconfirmed_track_count == (not is_accepted)
    assert all(result.cracks for result in harness.frame_results)


def test_accepted_track_is_examined_once():
    inspect_hover(verifier := RecordingVerifier(lambda attempt: True), 60)
    assert len(verifier.centres_xy) == 1


def test_rejected_track_is_examined_again_elsewhere_at_growing_intervals():
    harness = inspect_hover(verifier := RecordingVerifier(lambda attempt: False), 150)
    assert len(verifier.centres_xy) == len(set(verifier.centres_xy)) == 5
    assert np.mean([result.is_propagated for result in harness.frame_results]) > 0.7


def test_track_is_confirmed_when_a_later_attempt_accepts_it():
    harness = inspect_hover(RecordingVerifier(lambda attempt: attempt == 3), 45)
    assert len(harness.get_crack_events("end")) == 1
    assert not harness.ids_by_frame[20]
    assert harness.ids_by_frame[44]


def test_photo_is_not_examined_again():
    verifier = RecordingVerifier(lambda attempt: False)
    photo = Frame(0, FrameBuffer(HOVER_FRAME.read_luma()), is_photo=True)
    assert len(InspectorHarness([photo], verify_crack=verifier).end_source().get_crack_events("end")) == 1
    assert not verifier.centres_xy
