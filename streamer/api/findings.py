"""The cracks that the Python API returns. They are `crack` events that can also read and draw their images."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import cv2
import msgspec
import numpy as np

from streamer.arrays import Array, Mask
from streamer.detection.drawing import draw_label, draw_outline
from streamer.errors import InputError
from streamer.events import CrackEvent, CrackType, ReviewEvent
from streamer.inspection.evidence import Evidence, rasterise_outline
from streamer.results.finding import ShapeChange
from streamer.results.graded_width import get_graded_width


@dataclass(frozen=True)
class ViewOrigin:
    read_evidence: Callable[[str], Evidence | None]
    path: Path | None = None
    array_index: int | None = None


class CrackView(CrackEvent, kw_only=True, dict=True):
    """A crack as one photo or one part of a video shows it. It has every field of `CrackEvent`."""

    @classmethod
    def from_event(cls, event: CrackEvent, origin: ViewOrigin, **fields: Any) -> Self:
        view = cls(**msgspec.structs.asdict(event) | fields)
        vars(view)["origin"] = origin  # It is not a field, so that a view can be encoded as JSON.
        return view

    @property
    def grade(self) -> str | None:
        """The grade, such as "CS2" or "undetermined". None without a scale, unless a reviewer has given one."""
        return self.severity.state if self.severity else None

    @property
    def path(self) -> Path | None:
        """The photo or video. None for a stream, and for arrays that were not saved in `out`."""
        return self._origin.path

    @property
    def array_index(self) -> int | None:
        """The photo's index among the inputs of the `analyze` call that returned this, if it was an array."""
        return self._origin.array_index

    @property
    def image_bbox_xyxy(self) -> tuple[int, int, int, int]:
        """The part of the frame that `read_image`, `read_mask` and `plot` return."""
        return self._read_evidence().bbox_xyxy

    def read_image(self) -> Array:
        """Return the crack and its surroundings in the best frame, as BGR at native resolution."""
        return _decode_crop(self._read_evidence())

    def read_mask(self) -> Mask:
        """Return an image of the same size as `read_image`, which is 255 on the crack and 0 elsewhere."""
        evidence = self._read_evidence()
        return rasterise_outline(evidence.outline, evidence.bbox_xyxy)

    def plot(self) -> Array:
        """Return `read_image` with the crack's outline, and a label with its type, sizes and grade."""
        evidence = self._read_evidence()
        image = _decode_crop(evidence)
        draw_outline(image, [np.subtract(polygon, evidence.bbox_xyxy[:2]) for polygon in evidence.outline])
        draw_label(image, self._describe_crack())
        return image

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id[:8]} in {self.source}: {self._describe_crack()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__()[:2], vars(self)

    def __copy__(self) -> Self:
        return self.from_event(self, self._origin)

    def _repr_jpeg_(self) -> bytes | None:
        """Jupyter displays this."""
        return cv2.imencode(".jpg", self.plot())[1].tobytes() if self._origin.read_evidence(self.evidence_id) else None

    @property
    def _origin(self) -> ViewOrigin:
        origin: ViewOrigin = vars(self)["origin"]
        return origin

    def _read_evidence(self) -> Evidence:
        if evidence := self._origin.read_evidence(self.evidence_id):
            return evidence
        raise InputError(f"the image of crack {self.id} was removed from the store to meet disk_budget_mb")

    def _describe_crack(self) -> str:
        unit = "px" if self.length_mm is None else "mm"
        parts = [(self.crack_type or "").replace("_", " "), f"{getattr(self, f'length_{unit}'):.0f} {unit} long"]
        width = get_graded_width(self)
        if (value := getattr(width, unit)) is not None:
            parts.append(f"{'at most ' if width.is_upper_bound else ''}{value:.2f} {unit} wide")
        return ", ".join(filter(None, [*parts, self.grade]))


class Finding(CrackView, kw_only=True):
    """One physical crack. Its sizes cover all of its views, and its frame and image are those of the best view."""

    number: int
    """As in the dashboard, the report and cracks.csv. It never changes."""
    measured: CrackEvent
    """The values without the review. The finding's own type, graded width in mm and grade follow the review."""
    grade_source: Literal["reviewer", "gauge", "measured"] | None
    shape_changes: list[ShapeChange]
    """The merges, splits and drawings by reviewers that made this finding."""
    decision: Literal["accepted", "rejected", "unreviewed"]
    review: ReviewEvent | None
    detected_type: CrackType | None
    """The classifier's result. `crack_type` is the reviewer's correction if there is one."""
    surface: str | None
    """The name of the connected surface that most of the crack lies on."""
    views: list[CrackView]
    """Every photo and every part of a video that shows the crack."""


def _decode_crop(evidence: Evidence) -> Array:
    image = cv2.imdecode(np.frombuffer(evidence.jpeg, np.uint8), cv2.IMREAD_COLOR)
    if image is None:
        raise InputError(f"the stored image {evidence.id} is damaged")
    return image
