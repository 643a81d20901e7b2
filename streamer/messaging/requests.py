"""The request and reply messages of a daemon's request socket, and their validation."""

from datetime import date
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, UnsetType

from streamer.errors import InputError
from streamer.events import CRACK_TYPES, Box, CrackType, Decision, Outline, Polyline

MAX_REQUEST_BYTES = 1 << 23
MAX_LOGO_BYTES = 5_000_000
MAX_GAUGE_MM, MAX_NOTE_LENGTH = 1000, 4000
_MAX_NAME_LENGTH, _MAX_DETAIL_LENGTH = 100, 500
_MAX_EDITED_FINDINGS, _MAX_MERGED_FINDINGS = 100_000, 1000
_MAX_SPLIT_POINTS, _MAX_DRAWN_POINTS, _MAX_DRAWN_BRANCHES = 1000, 10_000, 200
_EXPECTED_VALUES = {
    "decision": "accepted, rejected or null",
    "crack_type": f"{', '.join(CRACK_TYPES)} or null",
    "gauge_mm": "a number of millimetres, or null",
    "inspection_date": "a date such as 2026-05-31, or null",
    "units": "mm, in or null",
    "logo": "a PNG or JPEG file in base64, or null",
}


class _Request(msgspec.Struct, tag_field="type", forbid_unknown_fields=True):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class ReplayRequest(_Request, tag="replay"):
    after_seq: Annotated[int, msgspec.Meta(ge=0, le=2**53)] = 0


class EvidenceRequest(_Request, tag="evidence"):
    id: str


class KeyframeRequest(_Request, tag="keyframe"):
    id: Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class FrameRequest(_Request, tag="frame"):
    """A region of a frame of an input file. The reply's second part is a JPEG."""

    pass_id: int
    frame_index: int
    bbox_xyxy: Box
    reduction: Annotated[float, msgspec.Meta(ge=1)] = 1
    pts_s: float | None = None
    """With it, a video is not decoded from its start."""


class ReviewRequest(_Request, tag="review"):
    """Replaces the decision, type, gauge reading and notes of one crack."""

    crack_id: str
    reviewer: str
    decision: Decision | None = None
    crack_type: CrackType | None = None
    gauge_mm: float | None = None
    note: str | None = None

    def __post_init__(self) -> None:
        _validate_reviewer(self.reviewer)
        _validate_gauge(self.gauge_mm)
        _validate_length("a note", self.note, MAX_NOTE_LENGTH)


class ActionRequest(_Request, kw_only=True):
    """A reviewer's change. A repeated `request_id` gets a reply, and changes nothing."""

    request_id: str
    reviewer: str

    def __post_init__(self) -> None:
        _validate_reviewer(self.reviewer)
        if not 0 < len(self.request_id) <= _MAX_NAME_LENGTH:
            raise ValueError(f"request_id must have 1 to {_MAX_NAME_LENGTH} characters")


class EditRequest(ActionRequest, kw_only=True, tag="edit"):
    """Changes only the fields that are present. None clears a field."""

    finding_ids: list[str]
    decision: Decision | UnsetType | None = UNSET
    crack_type: CrackType | UnsetType | None = UNSET
    gauge_mm: float | UnsetType | None = UNSET
    grade: str | UnsetType | None = UNSET
    add_note: str | None = None
    remove_note_id: str | None = None
    """Together with `add_note`, this rewrites a note."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_count("finding_ids", len(self.finding_ids), 1, _MAX_EDITED_FINDINGS)
        _validate_gauge(None if self.gauge_mm is UNSET else self.gauge_mm)
        _validate_length("a note", self.add_note, MAX_NOTE_LENGTH)


class MergeRequest(ActionRequest, kw_only=True, tag="merge"):
    finding_ids: list[str]
    is_duplicate: bool = False
    """True if the findings show the same stretch, so that their lengths must not be added."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_count("finding_ids", len(set(self.finding_ids)), 2, _MAX_MERGED_FINDINGS)


class SplitRequest(ActionRequest, kw_only=True, tag="split"):
    """Two `points` are a straight cut, and more enclose the new part. Without any, a merged finding is separated."""

    finding_id: str
    points: Polyline = []
    """In the coordinates of `surface`, or in the pixels of the keyframe with `keyframe_id`."""
    surface: str | None = None
    keyframe_id: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.points:
            _validate_count("points", len(self.points), 2, _MAX_SPLIT_POINTS)
            _validate_coordinate_system(self.surface, self.keyframe_id)


class DrawRequest(ActionRequest, kw_only=True, tag="draw"):
    centreline: list[Polyline]
    """One polyline for each branch, in the coordinates of `surface` or in the pixels of the keyframe."""
    surface: str | None = None
    keyframe_id: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _validate_count("centreline", len(self.centreline), 1, _MAX_DRAWN_BRANCHES)
        _validate_count("the branches of centreline", sum(map(len, self.centreline)), 2, _MAX_DRAWN_POINTS)
        _validate_coordinate_system(self.surface, self.keyframe_id)
        if any(len(branch) < 2 for branch in self.centreline):
            raise ValueError("each branch of centreline must have at least 2 points")


class UndoRequest(ActionRequest, kw_only=True, tag="undo"):
    expected_request_id: str | None = None
    """If it is set, the request fails unless this is the action that would be undone."""


class RedoRequest(ActionRequest, kw_only=True, tag="redo"):
    pass


class DetailsRequest(ActionRequest, kw_only=True, tag="details"):
    """Changes only the report details that are present. None clears one."""

    client: str | UnsetType | None = UNSET
    structure: str | UnsetType | None = UNSET
    element: str | UnsetType | None = UNSET
    inspector: str | UnsetType | None = UNSET
    company: str | UnsetType | None = UNSET
    reference: str | UnsetType | None = UNSET
    units: Literal["mm", "in"] | UnsetType | None = UNSET
    inspection_date: date | UnsetType | None = UNSET
    logo: bytes | UnsetType | None = UNSET
    """A PNG or JPEG file, which JSON holds in base64."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("client", "structure", "element", "inspector", "company", "reference"):
            _validate_length(name, getattr(self, name) or None, _MAX_DETAIL_LENGTH)
        if self.logo and len(self.logo) > MAX_LOGO_BYTES:
            raise ValueError(f"the logo has {len(self.logo):,} bytes, but the limit is {MAX_LOGO_BYTES:,}")


class FindingsRequest(_Request, tag="findings"):
    """Asks for the findings that reviewers have changed since `after_seq`."""

    after_seq: Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class UnitsRequest(_Request, tag="units"):
    """Asks for the units of the report."""


class ExportRequest(_Request, tag="export"):
    name: str
    """`inspection.json`, `report.pdf`, `logo`, `surfaces/<name>.jpg`, or the name of a report or table."""


Request = (
    ReplayRequest
    | EvidenceRequest
    | KeyframeRequest
    | FrameRequest
    | ReviewRequest
    | EditRequest
    | MergeRequest
    | SplitRequest
    | DrawRequest
    | UndoRequest
    | RedoRequest
    | DetailsRequest
    | FindingsRequest
    | UnitsRequest
    | ExportRequest
)


class ReplayReply(msgspec.Struct):
    store_id: str
    last_seq: int | None
    events: list[msgspec.Raw]
    """One page of the events after `after_seq`, in order."""


class EvidenceReply(msgspec.Struct):
    """The JPEG is the second part of the message."""

    id: str
    bbox_xyxy: Box
    outline: Outline


class UnitsReply(msgspec.Struct):
    units: Literal["mm", "in"]
    """From the report's details, or else from the config."""


class ErrorReply(msgspec.Struct, omit_defaults=True):
    error: str | None = None
    can_retry: bool = False
    """True if the request is valid, and may succeed later."""


def decode_request(body: bytes) -> Request:
    """Raise `InputError` with a message for the person who entered the values."""
    require_request_size(len(body))
    try:
        request: Request = msgspec.json.decode(body, type=Request)
    except msgspec.ValidationError as error:
        raise InputError(_describe_validation_error(str(error))) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}") from None
    return request


def _describe_validation_error(message: str) -> str:
    cause, separator, path = message.rpartition(" - at `$.")
    if not separator:
        return message.replace("`", "")
    name = path.removesuffix("`")
    if expected := _EXPECTED_VALUES.get(name):
        return f"{name} must be {expected}"
    return f"{name} is invalid: {cause[0].lower()}{cause[1:]}".replace("`", "")


def _validate_reviewer(reviewer: str) -> None:
    if not reviewer.strip():
        raise ValueError("the reviewer's name must not be empty")
    _validate_length("the reviewer's name", reviewer, _MAX_NAME_LENGTH)


def _validate_gauge(gauge_mm: float | None) -> None:
    if gauge_mm is not None and not 0 < gauge_mm <= MAX_GAUGE_MM:
        raise ValueError(f"a gauge reading must be above 0 and at most {MAX_GAUGE_MM} mm, not {gauge_mm:g} mm")


def _validate_length(name: str, text: str | None, max_length: int) -> None:
    if text and len(text) > max_length:
        raise ValueError(f"{name} may have at most {max_length:,} characters, not {len(text):,}")


def _validate_coordinate_system(surface: str | None, keyframe_id: int | None) -> None:
    if (surface is None) == (keyframe_id is None):
        raise ValueError("points require either surface or keyframe_id")


def _validate_count(name: str, count: int, min_count: int, max_count: int) -> None:
    if not min_count <= count <= max_count:
        raise ValueError(f"{name} must have {min_count} to {max_count:,} items, not {count:,}")


def require_request_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise InputError(f"the request has {size_bytes} bytes, which exceeds the limit of {MAX_REQUEST_BYTES} bytes")
