"""The findings of a store after all reviews and shape edits. A daemon keeps it, and updates it with each action."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from streamer.events import ReviewEvent
from streamer.results.crack_shape import CrackShape, ShapeMeasurer
from streamer.results.entered_grades import apply_review
from streamer.results.finding import Finding
from streamer.results.numbering import Numbering
from streamer.results.ranking import get_severity_key
from streamer.results.review_joining import MIN_WHOLE_FRACTION, PartReview, join_reviews
from streamer.results.shape_editor import Piece, ShapeEditor
from streamer.results.shape_edits import ShapeEdit
from streamer.results.snapshot import InspectionSnapshot

_FULL_COVERAGE_FRACTION = 1 - 1e-9
"""A reviewer's merge must not extend a rejection or a mild value to a part that it was not entered for."""


class InspectionState:
    def __init__(
        self,
        detections: InspectionSnapshot,
        measurer: ShapeMeasurer,
        shapes: Mapping[str, CrackShape],
        numbering: Numbering,
        added_reviews: Iterable[ReviewEvent],
    ) -> None:
        """`detections` has one finding for each detected crack. `added_reviews` are of drawn and split-off cracks."""
        self.detections, self.has_stored_numbers = detections, numbering.is_stored
        self.reviews = {finding.crack.id: finding.review for finding in detections.findings if finding.review}
        """The review of each review target, including what it has inherited."""
        self.reviews |= {review.crack_id: review for review in added_reviews}
        self._detected: dict[str, Piece] = {}
        for finding in detections.findings:
            finding.number = numbering.numbers[finding.crack.id]
            self.set_detected_finding(finding, shapes.get(finding.crack.id))
        self.editor = ShapeEditor(measurer, self._detected, numbering.finding_ids)
        self.shape_edits: list[ShapeEdit] = []
        self._edited: dict[str, Piece] = {}

    def set_detected_finding(self, finding: Finding, shape: CrackShape | None) -> Piece:
        self._detected[finding.crack.id] = piece = Piece.from_finding(finding, shape)
        return piece

    def set_shape_edits(self, edits: list[ShapeEdit]) -> list[str]:
        """Replace the active edits. Return the ids of the review targets whose finding has changed."""
        previous, self._edited = self._edited, self.editor.apply_edits(edits)
        self.shape_edits = edits
        return [key for key in previous | self._edited if previous.get(key) is not self._edited.get(key)]

    def find_piece(self, crack_id: str) -> Piece | None:
        """Return the piece that contains a review target, or a view or merged part of one."""
        target_id = self.detections.mergers.get(crack_id, crack_id)
        return self._edited.get(target_id) or self._detected.get(target_id)

    def list_view_ids(self, target_id: str) -> list[str]:
        """Return the ids of a detected finding's views, if it has several."""
        views = piece.finding.views if (piece := self._detected.get(target_id)) else []
        return [view.crack.id for view in views] if len(views) > 1 else []

    def list_member_ids(self, target_id: str) -> list[str]:
        """Return the ids of all cracks whose reviews the target's review includes. It is empty for another id."""
        if target_id not in self._detected and target_id not in self._edited:
            return []
        return [target_id, *self._part_ids.get(target_id, ())]

    @cached_property
    def _part_ids(self) -> dict[str, list[str]]:
        part_ids = defaultdict(list)
        for part_id, root_id in sorted(self.detections.mergers.items()):
            part_ids[root_id].append(part_id)
        return part_ids

    def is_edited(self, target_id: str) -> bool:
        return target_id in self._edited

    def build_finding(self, piece: Piece) -> Finding:
        if len(piece.targets) == 1:
            return self.apply_review(piece, self.reviews.get(piece.targets[0].id))
        lengths_px = np.maximum([target.length_px for target in piece.targets], 1e-12)
        fractions = lengths_px / lengths_px.sum()
        if all(merge.is_duplicate for merge in piece.merges):  # Duplicates and drawings show the same stretch.
            fractions[lengths_px >= MIN_WHOLE_FRACTION * piece.finding.crack.length_px] = 1
        parts = [
            PartReview(self.reviews[target.id], fraction)
            for target, fraction in zip(piece.targets, fractions.tolist(), strict=True)
            if target.id in self.reviews
        ]
        min_rejected_fraction = _FULL_COVERAGE_FRACTION * float(fractions.sum())
        review = join_reviews(parts, _FULL_COVERAGE_FRACTION, min_rejected_fraction) if parts else None
        return self.apply_review(piece, review)

    def apply_review(self, piece: Piece, review: ReviewEvent | None) -> Finding:
        grade_table = self.detections.passes[piece.finding.pass_id].provenance.survey.grade_table
        return apply_review(piece.finding, review, grade_table)

    def build_snapshot(self) -> InspectionSnapshot:
        findings = list(map(self.build_finding, dict.fromkeys((self._detected | self._edited).values())))
        findings.sort(key=get_severity_key, reverse=True)
        mergers = self.detections.mergers
        if self._edited:
            finding_ids = {key: piece.finding.crack.id for key, piece in self._edited.items()}
            mergers = {part_id: finding_ids.get(root_id, root_id) for part_id, root_id in mergers.items()}
            mergers |= {key: finding_id for key, finding_id in finding_ids.items() if key != finding_id}
        return replace(self.detections, findings=findings, mergers=mergers)
