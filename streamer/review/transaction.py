"""Collects the records of one action, and applies it to the state that the daemon keeps."""

from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from streamer.events import Author, ReviewEvent
from streamer.results.finding import Finding
from streamer.results.inspection_state import InspectionState
from streamer.results.shape_editor import Piece, ReviewTarget
from streamer.results.shape_edits import ShapeEdit
from streamer.review.review_edits import ReviewPatch, attach_cracks
from streamer.store.review_records import TargetChange
from streamer.store.store import EventRecord, StoreRecord

type RecordWriter = Callable[[Sequence[StoreRecord]], None]
"""Stores the records in one transaction and publishes their events. Raises `OutputError` if it stores nothing."""


class Transaction:
    """Changes `state` at once, so that later steps see the earlier ones. Call `roll_back` unless it is stored."""

    def __init__(self, state: InspectionState, action_type: str, author: Author) -> None:
        self.state, self.author, self._action_type = state, author, action_type
        self.records: list[StoreRecord] = []
        self.changed_ids: dict[str, None] = {}
        """The review targets whose finding has changed, as an ordered set."""
        self._previous_reviews: dict[str, ReviewEvent | None] = {}
        self._previous_findings: dict[Piece, Finding] = {}
        self._previous_edits: list[ShapeEdit] | None = None

    @property
    def has_new_shapes(self) -> bool:
        return self._previous_edits is not None

    def get_review(self, target: ReviewTarget) -> ReviewEvent:
        return self.state.reviews.get(target.id) or ReviewEvent(source=target.source, crack_id=target.id, reviewer="")

    def patch_finding(self, piece: Piece, patch: ReviewPatch) -> list[TargetChange]:
        return [self.patch_target(piece, target, patch) for target in piece.targets]

    def patch_target(self, piece: Piece, target: ReviewTarget, patch: ReviewPatch) -> TargetChange:
        previous, state = self.get_review(target), self.state
        if patch.changes_assessment(previous) and piece not in self._previous_findings:
            self._previous_findings[piece] = state.build_finding(piece)
        review = replace(
            patch.apply_to(previous),
            source=target.source,
            crack_id=target.id,
            reviewer=self.author.reviewer,
            time=self.author.time,
            action=self._action_type,
            view_ids=state.list_view_ids(target.id),
            base_seq=state.detections.last_seq or 0,
        )
        grades = state.detections.list_grades(piece.finding)
        review.grade_index = grades.index(review.grade) if review.grade in grades else None
        review.severity = state.apply_review(piece, review).entered_severity
        self._previous_reviews.setdefault(target.id, state.reviews.get(target.id))
        state.reviews[target.id], self.changed_ids[target.id] = review, None
        self.records.append(EventRecord(review))
        return patch.describe_change(previous, target.number, target.id)

    def set_shape_edits(self, edits: list[ShapeEdit]) -> None:
        if self._previous_edits is None:
            self._previous_edits = self.state.shape_edits
        self.changed_ids |= dict.fromkeys(self.state.set_shape_edits(edits))

    def announce_changes(self, target_ids: Iterable[str]) -> None:
        """Give each target that has none yet a `review` event, from which subscribers learn of the action."""
        for target_id in list(target_ids):
            if target_id not in self._previous_reviews and (piece := self.state.find_piece(target_id)):
                self.patch_target(piece, piece.get_target(target_id), ReviewPatch())

    def list_records(self) -> list[StoreRecord]:
        """Call this last. One event of each finding whose type, width or grade has changed gets the finding."""
        for target_id in self._previous_reviews:
            self.state.reviews[target_id].has_shape_edits = self.state.is_edited(target_id)
        for piece, previous in self._previous_findings.items():
            target_id = next(target.id for target in piece.targets if target.id in self._previous_reviews)
            attach_cracks(self.state.reviews[target_id], self.state.build_finding(piece), previous)
        return self.records

    def roll_back(self) -> None:
        for target_id, review in self._previous_reviews.items():
            del self.state.reviews[target_id]
            self.state.reviews |= {target_id: review} if review else {}
        if self._previous_edits is not None:
            self.state.set_shape_edits(self._previous_edits)
