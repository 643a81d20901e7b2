"""Builds events without running the pipeline."""

from streamer.events import CrackEvent, Quality, Severity, StatusEvent


def make_crack(crack_id="a", state="end", grades=(), **fields):
    """`grades` are the crack's possible states."""
    severity = None
    if grades:
        grade = grades[0] if len(grades) == 1 else "undetermined"
        severity = Severity(table="aashto_reinforced", state=grade, possible_states=list(grades))
    defaults = {
        **dict.fromkeys(("first_frame_index", "last_frame_index", "best_frame_index"), 0),
        **dict.fromkeys(("first_pts_s", "last_pts_s", "best_pts_s", "captured_at", "position")),
        "source": "drone",
        "frames_seen": 5,
        "size_wh": (640, 360),
        "bbox_xyxy": (10, 0, 11, 200),
        "centreline": [[(10.0, 0.0), (10.0, 200.0)]],
        "quality": Quality(blur=0.3, exposure=0.5, damaged=False, problems=[]),
        "evidence_id": f"evidence-{crack_id}",
        "score": 0.95,
        "crack_type": "vertical",
        "crack_type_score": 0.9,
        "orientation_deg": 90.0,
        "length_px": 200.0,
        "length_uncertainty_px": 24.0,
    }
    return CrackEvent(id=crack_id, state=state, severity=severity, **defaults | fields)


def make_status(state="live", source="drone", **fields):
    return StatusEvent(source=source, state=state, location="rtsp://drone", **fields)
