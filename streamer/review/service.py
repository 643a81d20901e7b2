"""Answers the requests of reviewers. It must be the only writer of reviews, and be used from one thread."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict, replace

from streamer.errors import InputError
from streamer.events import REVIEW_FIELDS, Author, Note, ReviewEvent, ReviewField
from streamer.messaging.requests import (
    ActionRequest,
    DetailsRequest,
    DrawRequest,
    EditRequest,
    MergeRequest,
    RedoRequest,
    ReviewRequest,
    SplitRequest,
    UndoRequest,
)
from streamer.results.entered_grades import apply_review
from streamer.results.replies import ActionReply, FindingsReply
from streamer.results.shape_editor import Piece
from streamer.review.coordinates import find_surface
from streamer.review.details import build_details_record
from streamer.review.reversal import find_target, reverse_action
from streamer.review.review_edits import ReviewPatch, attach_cracks, build_replacement
from streamer.review.shape_actions import ShapeActions, SurfaceLocation
from streamer.review.state_cache import StateCache
from streamer.review.transaction import RecordWriter, Transaction
from streamer.store.reader import StoreReader
from streamer.store.review_records import Action, ActionRecord
from streamer.store.store import EventRecord

_MAX_NOTE_COUNT = 100
_UNKNOWN_ID_MESSAGE = "no stored crack has this id"


class ReviewService:
    def __init__(
        self, reader: StoreReader, write_records: RecordWriter, is_cancelled: Callable[[], bool] = lambda: False
    ) -> None:
        self._reader, self._write_records = reader, write_records
        self.cache = StateCache(reader, is_cancelled)
        self._last_time = datetime.min.replace(tzinfo=UTC)

    def perform_action(self, request: ActionRequest) -> ActionReply:
        """Raises `InputError` if the request is refused, and `OutputError` if it could not be stored."""
        changed_ids: list[str] = []
        if not (action := self._reader.reviews.find_action(request.request_id)):
            action, changed_ids = self._store_action(request, self._create_author(request.reviewer))
        if action.changes:
            matches = (find_target(self.cache.get_state(), change) for change in action.changes)
            ids = [match[1].id if match else change.id for match, change in zip(matches, action.changes, strict=True)]
            changed_ids = ids + changed_ids
        states = self._reader.reviews.read_action_states(action.author.reviewer)
        return ActionReply(
            **asdict(self._describe_findings(changed_ids)),
            action=action.type,
            skipped_ids=action.skipped_ids,
            can_undo="done" in states,
            can_redo="undone" in states,
        )

    def list_changes(self, after_seq: int) -> FindingsReply:
        if not self.cache.first_logged_seq <= after_seq <= (self._reader.read_last_seq() or 0):
            return replace(self._describe_findings([]), is_stale=True)
        return self._describe_findings(self.cache.list_changed_ids(after_seq))

    def replace_review(self, request: ReviewRequest) -> ReviewEvent:
        """Answer a `review` request. It keeps a direct grade, which that request cannot express."""
        author, crack_id = self._create_author(request.reviewer), request.crack_id
        stored = self._reader.read_stored_finding(crack_id)
        # Reading a large store takes longer than a client of this request waits.
        needs_state = self.cache.state or self._reader.reviews.has_actions()
        piece = self.cache.find_pieces([crack_id])[crack_id] if needs_state else None
        if piece and crack_id in (target.id for target in piece.targets):
            with self._open_transaction("review", author) as transaction:
                for target in piece.targets:
                    patch = build_replacement(transaction.get_review(target), request, author)
                    transaction.patch_target(piece, target, patch)
            return transaction.state.reviews[crack_id]
        if not stored:
            raise InputError(_UNKNOWN_ID_MESSAGE)
        review = stored.review or ReviewEvent(source=stored.crack.source, crack_id=crack_id, reviewer="")
        patch = build_replacement(review, request, author)
        changes_assessment = patch.changes_assessment(review)
        review = replace(
            patch.apply_to(review), reviewer=author.reviewer, time=author.time, action=request.type, base_seq=None
        )
        grade_table = self._reader.read_passes(review.source)[stored.pass_id].provenance.survey.grade_table
        finding, previous = (apply_review(stored, item, grade_table) for item in (review, stored.review))
        review.severity = finding.entered_severity
        if changes_assessment:
            attach_cracks(review, finding, previous)
        self._write_records([EventRecord(review)])
        self.cache.discard_state()
        return review

    def _create_author(self, reviewer: str) -> Author:
        """No two actions have the same time, which identifies the action that set a field."""
        self._last_time = max(datetime.now(UTC), self._last_time + timedelta(microseconds=1))
        return Author(reviewer, self._last_time)

    @contextmanager
    def _open_transaction(self, action_type: str, author: Author) -> Iterator[Transaction]:
        transaction = Transaction(self.cache.get_state(), action_type, author)
        try:
            yield transaction
            self._write_records(transaction.list_records())
        except BaseException:
            transaction.roll_back()
            raise
        self.cache.log_changes(transaction.changed_ids, has_new_shapes=transaction.has_new_shapes)

    def _store_action(self, request: ActionRequest, author: Author) -> tuple[Action, list[str]]:
        """Return the action, and the ids of all review targets that it has changed."""
        if isinstance(request, DetailsRequest):
            action = Action(request_id=request.request_id, type=request.type, author=author)
            self._write_records([build_details_record(self._reader, request, author), ActionRecord(action, "closed")])
            return action, []
        perform = self._prepare_action(request)
        with self._open_transaction(request.type, author) as transaction:
            action = perform(transaction)
            is_reversal = isinstance(request, UndoRequest | RedoRequest)
            transaction.records.append(ActionRecord(action, "closed" if is_reversal else "done"))
        return action, list(transaction.changed_ids)

    def _prepare_action(self, request: ActionRequest) -> Callable[[Transaction], Action]:
        """Look up what the request names. That may replace the cached state, so it precedes the transaction."""
        reader = self._reader
        if isinstance(request, MergeRequest | SplitRequest | DrawRequest):
            self.cache.require_stored_numbers()
        match request:
            case EditRequest():
                pieces_by_id = self.cache.find_pieces(request.finding_ids)
                return lambda transaction: _edit_findings(transaction, request, pieces_by_id)
            case MergeRequest():
                pieces = self._find_current_pieces(request.finding_ids)
                return lambda transaction: ShapeActions(transaction, reader).merge_findings(request, pieces)
            case SplitRequest() if not request.points:
                (piece,) = self._find_current_pieces([request.finding_id])
                return lambda transaction: ShapeActions(transaction, reader).separate_finding(request, piece)
            case SplitRequest():
                if not (piece := self._find_current_pieces([request.finding_id])[0]).shape:
                    number = piece.finding.number
                    raise InputError(f"finding {number} lies on no stored image; analyse its file again to split it")
                self._find_surface(request)  # It may refresh the state, so the piece is looked up again.
                (piece,), location = self._find_current_pieces([request.finding_id]), self._find_surface(request)
                return lambda transaction: ShapeActions(transaction, reader).split_finding(request, piece, location)
            case DrawRequest():
                location = self._find_surface(request)
                return lambda transaction: ShapeActions(transaction, reader).draw_crack(request, location)
        return lambda transaction: self._reverse_last_action(transaction, request)

    def _find_current_pieces(self, crack_ids: list[str]) -> list[Piece]:
        """Return each distinct piece, with a number and its latest shape."""
        pieces = self.cache.find_pieces(crack_ids).values()
        if any(piece and (not piece.finding.number or piece.finding.crack.state != "end") for piece in pieces):
            self.cache.refresh_state()
            pieces = self.cache.find_pieces(crack_ids).values()
        if not all(pieces):
            raise InputError(_UNKNOWN_ID_MESSAGE)
        return list(dict.fromkeys(filter(None, pieces)))

    def _find_surface(self, request: SplitRequest | DrawRequest) -> SurfaceLocation:
        for get_state in (self.cache.get_state, self.cache.refresh_state):
            if location := find_surface(get_state().detections.surfaces, request.surface, request.keyframe_id):
                return location
        raise InputError("this surface or keyframe is no longer among the results")

    def _reverse_last_action(self, transaction: Transaction, request: ActionRequest) -> Action:
        is_redo = isinstance(request, RedoRequest)
        if not (action := self._reader.reviews.find_reversible_action(request.reviewer, is_redo=is_redo)):
            raise InputError(f"there is nothing to {request.type}")
        if isinstance(request, UndoRequest) and request.expected_request_id not in (None, action.request_id):
            raise InputError("the action to undo is not this reviewer's last action")
        skipped_ids = reverse_action(transaction, self._reader.reviews, action, is_redo=is_redo)
        changes = [replace(change, previous_fields={}, removed_note=None) for change in action.changes]
        return Action(
            request_id=request.request_id,
            type=action.type,
            author=transaction.author,
            changes=changes,
            skipped_ids=skipped_ids,
        )

    def _describe_findings(self, target_ids: Iterable[str]) -> FindingsReply:
        reply = FindingsReply(last_seq=self._reader.read_last_seq() or 0, details=self._reader.reviews.read_details())
        if target_ids := list(dict.fromkeys(target_ids)):
            pieces = self.cache.find_pieces(target_ids)
            reply.findings = list(
                map(self.cache.get_state().build_finding, dict.fromkeys(filter(None, pieces.values())))
            )
            reply.removed_ids = [key for key, piece in pieces.items() if not piece or piece.finding.crack.id != key]
        return reply


def _edit_findings(transaction: Transaction, request: EditRequest, pieces: dict[str, Piece | None]) -> Action:
    if not any(pieces.values()):
        raise InputError(_UNKNOWN_ID_MESSAGE)
    values: dict[ReviewField, Any] = {
        name: value for name in REVIEW_FIELDS if (value := getattr(request, name)) is not UNSET
    }
    author, note, changes = transaction.author, None, []
    if request.add_note and request.add_note.strip():
        note = Note(id=uuid.uuid4().hex, text=request.add_note, reviewer=author.reviewer, time=author.time)
    patch = ReviewPatch.from_values(values, author, note, request.remove_note_id)
    if not patch.changed_fields:
        raise InputError("the edit names no field to change")
    for piece in dict.fromkeys(filter(None, pieces.values())):
        grades = transaction.state.detections.list_grades(piece.finding)
        if isinstance(request.grade, str) and request.grade not in grades:
            raise InputError(f"the grade must be one of {', '.join(grades)}, not {request.grade[:20]!r}")
        changes += transaction.patch_finding(piece, patch)
        if note and len(transaction.get_review(piece.targets[0]).notes) > _MAX_NOTE_COUNT:
            raise InputError(f"a finding may have at most {_MAX_NOTE_COUNT} notes")
    return Action(
        request_id=request.request_id,
        type=request.type,
        author=author,
        changes=changes,
        values=values,
        added_note=note,
        skipped_ids=[key for key, piece in pieces.items() if not piece],
    )
