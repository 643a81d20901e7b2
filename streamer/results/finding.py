"""A crack together with its review, and the values that result from both."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from streamer.events import Author, CrackEvent, CrackType, ReviewEvent, Severity
from streamer.mapping.surface import SurfaceGeometry
from streamer.results.graded_width import get_graded_width


class CrackView(msgspec.Struct, frozen=True):
    """What one photo, or one track of a video, shows of a crack."""

    crack: CrackEvent
    """The latest stored event."""
    pass_id: int


class ShapeChange(msgspec.Struct, frozen=True):
    """A reviewer's action that gave a finding its shape."""

    action: Literal["merge", "split", "draw"]
    author: Author
    numbers: list[int] = []
    """The findings that were merged into this one, or the other part of the split."""


class Finding(msgspec.Struct):
    crack: CrackEvent
    """The crack's latest event. With several views, it has the id of the oldest, the frame and evidence of the best,
    and the sizes of their union. It holds only measured values."""
    pass_id: int
    """The pass of the best view."""
    review: ReviewEvent | None = None
    views: list[CrackView] = []
    """Every view, oldest first. Empty if `crack` is the stored event of the only view."""
    geometries: list[SurfaceGeometry] = []
    """One for each surface that the crack lies on, longest first. Empty if its pass stored no keyframes."""
    number: int = 0
    """It never changes. Every finding that is read from a store has one, starting at 1."""
    entered_severity: Severity | None = None
    """The grade that the review's `grade` or `gauge_mm` gives, if it takes precedence over the measured grade."""
    grade_width_range_mm: tuple[float, float] | None = None
    """If the grade was set directly, the widths that have that grade. The finding is ranked among them."""
    shape_changes: list[ShapeChange] = []
    duplicate_surfaces: list[str] = []
    """The surfaces whose `geometries` add no length, because a reviewer merged them as duplicates."""
    is_gauge_overridden: bool = False
    """True if the gauge reading was taken on a part of the crack, and another part may have a more severe grade."""

    def list_views(self) -> list[CrackView]:
        return self.views or [CrackView(self.crack, self.pass_id)]

    def list_distinct_views(self) -> list[CrackView]:
        """Return one view for each frame, since a frame may show several separate parts of the crack."""
        return list({(view.pass_id, view.crack.best_frame_index): view for view in self.list_views()}.values())

    @property
    def crack_type(self) -> CrackType | None:
        """The reviewer's correction if there is one, and otherwise the classifier's result."""
        return (self.review and self.review.crack_type) or self.crack.crack_type

    @property
    def decision(self) -> Literal["accepted", "rejected", "unreviewed"]:
        return (self.review and self.review.decision) or "unreviewed"

    @property
    def gauge_mm(self) -> float | None:
        """The gauge reading, if it applies to the finding."""
        return self.review.gauge_mm if self.review and not self.is_gauge_overridden else None

    @property
    def width_mm(self) -> float | None:
        """The gauge reading, and otherwise the graded width."""
        return self.gauge_mm or get_graded_width(self.crack).mm

    @property
    def severity(self) -> Severity | None:
        return self.entered_severity or self.crack.severity

    @property
    def grade_source(self) -> Literal["reviewer", "gauge", "measured"] | None:
        if not (self.entered_severity and self.review):
            return "measured" if self.crack.severity else None
        return "reviewer" if self.review.grade == self.entered_severity.state else "gauge"

    @property
    def effective_crack(self) -> CrackEvent:
        """`crack` with the entered type, graded width in mm, and grade in place of the measured ones."""
        crack = replace(self.crack, crack_type=self.crack_type) if self.review else self.crack
        if gauge_mm := self.gauge_mm:
            crack = replace(
                crack, graded_width_mm=gauge_mm, graded_width_uncertainty_mm=None, graded_width_is_upper_bound=False
            )
        if severity := self.entered_severity:
            lengths_mm = None if crack.length_mm is None else {severity.state: crack.length_mm}
            crack = replace(crack, severity=severity, length_by_state_mm=lengths_mm)
        return crack
