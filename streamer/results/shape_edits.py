"""The stored form of the merges, splits and drawings of reviewers.

An edit names findings by number and positions by keyframe, because both persist after a new analysis of a file.
"""

import msgspec

from streamer.events import Author, CrackEvent, Polyline
from streamer.inspection.keyframe import FrameKey


class KeyframeAnchor(msgspec.Struct, frozen=True):
    """A keyframe. After a new analysis, the same frame of the current pass replaces it, if that is a keyframe."""

    id: int
    pass_id: int
    frame_key: FrameKey


class _ShapeEdit(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    id: str
    author: Author


class Merge(_ShapeEdit, frozen=True, kw_only=True):
    numbers: list[int]
    is_duplicate: bool


class Split(_ShapeEdit, frozen=True, kw_only=True):
    """The new part has the edit's `id`."""

    numbers: list[int]
    """Those of all findings that were merged into the split one, so that the split persists if they are separated."""
    part_number: int
    anchor: KeyframeAnchor
    points: Polyline
    """In keyframe pixels: a polygon around the new part, or a line that has the new part on its right."""


class DrawnView(msgspec.Struct, frozen=True):
    anchor: KeyframeAnchor
    crack: CrackEvent
    node_bytes: bytes
    """An array of `STORED_NODE_DTYPE`."""


class Drawing(_ShapeEdit, frozen=True, kw_only=True):
    """The drawn crack has the edit's `id`."""

    number: int
    views: list[DrawnView]
    separate_numbers: list[int] = []
    """The findings that it overlaps, and that were rejected when it was drawn. Any other becomes one with it."""


ShapeEdit = Merge | Split | Drawing


def list_anchors(edit: ShapeEdit) -> list[KeyframeAnchor]:
    if isinstance(edit, Drawing):
        return [view.anchor for view in edit.views]
    return [edit.anchor] if isinstance(edit, Split) else []


def list_numbers(edit: ShapeEdit) -> list[int]:
    """Return the numbers of the existing findings that the edit changes."""
    return [] if isinstance(edit, Drawing) else edit.numbers
