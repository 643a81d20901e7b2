"""The events that subscribers receive. The class and field names are the wire format and the published schema."""

import zlib
from datetime import UTC, datetime
from typing import Literal, get_args

import msgspec

CrackType = Literal["transverse", "vertical", "left_oblique", "right_oblique", "mesh"]
ScaleSource = Literal["mm_per_px", "stated_range", "laser_range"]
SourceState = Literal["connecting", "live", "stalled", "ended", "failed"]
CrackState = Literal["new", "update", "end"]
EndReason = Literal[
    "not_seen", "merged", "cut", "motion_lost", "reconnect", "source_ended", "stopped", "failed", "interrupted"
]
Decision = Literal["accepted", "rejected"]
ReviewField = Literal["decision", "crack_type", "gauge_mm", "grade"]
Problem = Literal["blur", "dark", "overexposed", "damaged"]
CoverageReason = Problem | Literal["dropped", "missing", "stalled", "failed"]
Box = tuple[int, int, int, int]
"""Left, top, right and bottom; the last two are exclusive."""
Region = tuple[float, float, float, float]
"""A box in fractions of the frame's width and height, so it is independent of the stream's resolution."""
Polyline = list[tuple[float, float]]
Outline = list[list[list[int]]]
"""Closed polygons of [x, y] through a crack's outermost pixels, holes included."""

CRACK_TYPES: tuple[CrackType, ...] = get_args(CrackType)
REVIEW_FIELDS: tuple[ReviewField, ...] = get_args(ReviewField)
FINAL_STATES: tuple[SourceState, ...] = ("ended", "failed")
DEFAULT_ENDPOINT = "tcp://127.0.0.1:5556"


class _Event(msgspec.Struct, kw_only=True, tag_field="type"):
    schema: Literal[1] = 1
    source: str
    time: datetime = msgspec.field(default_factory=lambda: datetime.now(UTC))
    store_id: str | None = None
    seq: int | None = None
    """Set on events that were stored before they were published, and gapless within one store."""

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def topic(self) -> bytes:
        return f"{self.type}/{self.source}/".encode()


class Position(msgspec.Struct, frozen=True, kw_only=True):
    latitude_deg: float
    longitude_deg: float
    relative_altitude_m: float | None
    """The altitude above the take-off point."""
    absolute_altitude_m: float | None
    of: Literal["camera", "crack"]


class Severity(msgspec.Struct, frozen=True, kw_only=True):
    """A suggested grade, for a person to confirm."""

    table: str
    state: str
    """One of the table's states, or `undetermined`."""
    possible_states: list[str]
    """Every state within the width's uncertainty interval, least severe first."""
    criterion: Literal["width", "spacing"] = "width"
    """`spacing` if the mesh spacing gives a more severe grade than the graded width."""


class Quality(msgspec.Struct, frozen=True, kw_only=True):
    blur: float | None
    """The loss of fine detail in the worst direction, from 0 to 1. None if the image is too small to measure."""
    exposure: float
    """The mean intensity, from 0 for black to 1 for white."""
    damaged: bool
    problems: list[Problem]
    """Empty if the frame is usable for inspection."""


class Author(msgspec.Struct, frozen=True):
    """Who entered a value, and when."""

    reviewer: str
    time: datetime


class Note(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    text: str
    reviewer: str
    time: datetime


class FrameCrack(msgspec.Struct, kw_only=True):
    """A crack's detection in a single frame."""

    id: str | None = None
    bbox_xyxy: Box
    area_px: int | None = None
    score: float
    centreline: list[Polyline]
    """One polyline of (x, y) for each branch."""
    outline: Outline | None = None
    """Set only by `analyze` and in preview events."""

    @property
    def label_xy(self) -> tuple[float, float]:
        """The anchor for a label: the middle point of the longest branch."""
        longest_branch = max(self.centreline, key=len, default=[self.bbox_xyxy[:2]])
        return longest_branch[len(longest_branch) // 2]


class CrackSegment(msgspec.Struct, frozen=True, kw_only=True):
    """A branch of a crack, between junctions or tips. The sizes have the same meaning as those of `CrackEvent`."""

    centreline: Polyline
    """In pixels of the best frame. Parts that only other frames show lie outside that frame."""
    length_px: float
    width_px: float | None = None
    width_is_upper_bound: bool = False
    graded_width_px: float | None = None
    graded_width_uncertainty_px: float | None = None
    graded_width_is_upper_bound: bool = False
    length_mm: float | None = None
    width_mm: float | None = None
    graded_width_mm: float | None = None
    graded_width_uncertainty_mm: float | None = None
    state: str | None = None
    """One of the table's states, or `undetermined`. None without a scale."""


class FrameEvent(_Event, kw_only=True, tag="frame"):
    frame_index: int
    reused_frame_index: int | None = None
    """The earlier frame whose detections were propagated to this frame. None if the detector ran on this frame."""
    pts_s: float | None
    captured_at: datetime | None
    captured_local: str | None = None
    """The camera's wall-clock time in ISO 8601, without a zone."""
    size_wh: tuple[int, int]
    windows: list[tuple[int, int, float]]
    window_size_px: int = 32
    cracks: list[FrameCrack]
    crack_type: CrackType | None
    crack_type_score: float | None
    position: Position | None
    quality: Quality
    latency_ms: float


class CrackEvent(_Event, kw_only=True, tag="crack"):
    """The current state of one physical crack. Sizes cover the whole crack, in pixels of its best frame."""

    id: str
    state: CrackState
    end_reason: EndReason | None = None
    merged_into: str | None = None
    same_as: str | None = None
    """On an `update`, the id of an ended crack that this one has been recognised as."""
    first_frame_index: int
    last_frame_index: int
    first_pts_s: float | None
    last_pts_s: float | None
    frames_seen: int

    best_frame_index: int
    best_pts_s: float | None
    captured_at: datetime | None
    captured_local: str | None = None
    """The camera's wall-clock time in ISO 8601, without a zone."""
    size_wh: tuple[int, int]
    bbox_xyxy: Box
    area_px: int | None = None
    centreline: list[Polyline]
    quality: Quality
    evidence_id: str
    score: float
    crack_type: CrackType | None
    crack_type_score: float | None
    position: Position | None
    drawn_by: Author | None = None
    """Set if a reviewer drew the centreline. The widths are still measured."""

    orientation_deg: float
    length_px: float
    length_uncertainty_px: float
    width_px: float | None = None
    width_uncertainty_px: float | None = None
    width_is_upper_bound: bool = False
    max_width_px: float | None = None
    max_width_uncertainty_px: float | None = None
    max_width_is_upper_bound: bool = False
    graded_width_px: float | None = None
    """The width of the widest sustained stretch, which `severity` uses. `width_px` is the median."""
    graded_width_uncertainty_px: float | None = None
    graded_width_is_upper_bound: bool = False
    graded_stretch: Polyline | None = None
    """The centreline of that stretch, in pixels of the best frame. None if the evidence does not show it."""
    mesh_spacing_px: float | None = None
    """The distance between neighbouring branches in the densest part of a mesh. None if there is no mesh."""
    segments: list[CrackSegment] = []
    share_up_to_5_px: float | None = None
    share_over_5_px: float | None = None

    scale_source: ScaleSource | None = None
    mm_per_px: float | None = None
    length_mm: float | None = None
    length_uncertainty_mm: float | None = None
    width_mm: float | None = None
    width_uncertainty_mm: float | None = None
    max_width_mm: float | None = None
    max_width_uncertainty_mm: float | None = None
    graded_width_mm: float | None = None
    graded_width_uncertainty_mm: float | None = None
    mesh_spacing_mm: float | None = None
    length_by_state_mm: dict[str, float] | None = None
    """The length in each state that occurs, including `undetermined`. The values sum to `length_mm`."""
    severity: Severity | None = None
    is_settled: bool = False
    """True if the grade has stopped changing. An `end` event is final even if an interruption left this false."""


class CoverageEvent(_Event, kw_only=True, tag="coverage"):
    """An interval that could not be inspected. If its frames are missing, the adjacent frames are its bounds."""

    reason: CoverageReason
    frames: int | None
    """The number of affected frames."""
    from_frame_index: int | None
    to_frame_index: int | None
    from_pts_s: float | None
    to_pts_s: float | None
    from_captured_at: datetime | None
    to_captured_at: datetime | None
    position: Position | None
    """The camera's position at the start of the interval."""
    to_position: Position | None


class SkippedPage(msgspec.Struct, frozen=True, kw_only=True):
    """A page of a multi-page photo that is deliberately not analysed."""

    frame_index: int
    reason: str


class StatusEvent(_Event, kw_only=True, tag="status"):
    state: SourceState
    reason: str | None = None
    """Why the source is stalled or has failed, or why it ended early."""
    location: str
    """The file's path, or the stream's server. Never contains a password."""
    frames_analysed: int = 0
    frames_dropped: int = 0
    frames_damaged: int = 0
    unconfirmed_tracks: int = 0
    """The number of detections that never became a finding."""
    skipped_pages: list[SkippedPage] = []
    reconnects: int = 0
    sources_left: int | None = None
    """The number of the daemon's sources that have not ended."""
    store_error: str | None = None
    first_seq: int | None = None
    """The first `seq` of this run. After a crash, the next run keeps the crashed run's value."""
    last_seq: int | None = None

    @property
    def is_stream(self) -> bool:
        return "://" in self.location


class ReviewEvent(_Event, kw_only=True, tag="review"):
    """A person's complete review of a crack. It replaces any earlier review of that crack."""

    crack_id: str
    reviewer: str
    decision: Decision | None = None
    crack_type: CrackType | None = None
    gauge_mm: float | None = None
    note: str | None = None
    """The texts of `notes`, separated by line breaks."""
    grade: str | None = None
    """A state that was set directly. It takes precedence over the state that `gauge_mm` gives."""
    grade_index: int | None = None
    """The position of `grade` in its table, from 0 for the least severe."""
    severity: Severity | None = None
    """The grade that `grade` or `gauge_mm` gave when the event was stored."""
    authors: dict[ReviewField, Author] = {}
    """Who last changed each field. `reviewer` and `time` are those of the last change to any field."""
    notes: list[Note] = []
    partial_fields: list[ReviewField] = []
    """The fields that were entered for only a part of the crack. They cannot make its width or grade milder."""
    action: str | None = None
    """The type of the request that caused the event."""
    changed_fields: list[str] = []
    base_seq: int | None = None
    """The review covers the crack as it was at this `seq`. None means the event's own `seq`."""
    has_shape_edits: bool = False
    """True if a reviewer has merged, split or drawn the crack."""
    view_ids: list[str] = []
    """The ids of all the cracks that the finding then consisted of, if there were several."""
    crack: CrackEvent | None = None
    """The finding with the entered values and no segments, if one of those changed or a rejection was cleared."""
    previous_crack: CrackEvent | None = None
    """The same, before the change. None if the finding was rejected."""

    @property
    def covered_seq(self) -> int:
        return (self.seq or 0) if self.base_seq is None else self.base_seq

    def get_author(self, field: ReviewField) -> Author | None:
        """Return None if the field was never set. A review without `authors` has a single author."""
        if field in self.authors or getattr(self, field) is None:
            return self.authors.get(field)
        return Author(self.reviewer, self.time)

    def list_notes(self) -> list[Note]:
        """Return the notes, oldest first. A review without `notes` has at most one."""
        if self.notes or not self.note:
            return self.notes
        return [
            Note(id=f"{zlib.crc32(self.note.encode()):08x}", text=self.note, reviewer=self.reviewer, time=self.time)
        ]


class PreviewEvent(_Event, kw_only=True, tag="preview"):
    """A frame for display. Its JPEG is the third part of the ZeroMQ message."""

    frame_index: int
    size_wh: tuple[int, int]
    """The size of the JPEG."""
    frame_size_wh: tuple[int, int]
    cracks: list[FrameCrack]
    """Coordinates are in pixels of the original frame, not of the JPEG."""
    quality: Quality
    mm_per_px: float | None
    latency_ms: float


Event = FrameEvent | CrackEvent | CoverageEvent | StatusEvent | ReviewEvent | PreviewEvent

EVENT_TYPES = tuple(
    str(event_class.__struct_config__.tag) for event_class in get_args(Event) if event_class is not PreviewEvent
)
"""Excludes previews, which are generated only for subscribers to the `preview` topic."""
DURABLE_TYPES = ("crack", "coverage", "status", "review")
"""The types that are stored, and numbered by `seq`."""


encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(Event).decode
