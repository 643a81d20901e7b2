"""Changes single fields of a review, and reverts such a change unless someone else has changed the field since."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from streamer.events import REVIEW_FIELDS, Author, Note, ReviewEvent, ReviewField
from streamer.messaging.requests import ReviewRequest
from streamer.results.finding import Finding
from streamer.results.review_joining import replace_notes
from streamer.store.review_records import Action, FieldState, TargetChange


@dataclass(frozen=True)
class ReviewPatch:
    fields: Mapping[ReviewField, FieldState] = field(default_factory=dict)
    added_note: Note | None = None
    removed_note_ids: Sequence[str] = ()

    @classmethod
    def from_values(
        cls, values: Mapping[ReviewField, Any], author: Author, note: Note | None = None, removed_id: str | None = None
    ) -> "ReviewPatch":
        return cls(
            {name: FieldState(value, author) for name, value in values.items()},
            note,
            [removed_id] if removed_id else [],
        )

    @property
    def changed_fields(self) -> list[str]:
        return [*self.fields, "note"] if self.added_note or self.removed_note_ids else [*self.fields]

    def changes_assessment(self, review: ReviewEvent) -> bool:
        """Return whether the patch changes a value other than the decision, or clears the rejection in `review`."""
        decision = self.fields["decision"].value if "decision" in self.fields else review.decision
        return bool(self.fields.keys() - {"decision"}) or (review.decision == "rejected" and decision != "rejected")

    def apply_to(self, review: ReviewEvent) -> ReviewEvent:
        states = {name: get_field_state(review, name) for name in REVIEW_FIELDS} | dict(self.fields)
        values: dict[str, Any] = {name: state.value for name, state in states.items()}
        notes = [note for note in review.list_notes() if note.id not in self.removed_note_ids]
        review = replace(
            review,
            **values,
            authors={name: state.author for name, state in states.items() if state.author},
            partial_fields=[name for name, state in states.items() if state.is_partial],
            changed_fields=self.changed_fields,
            crack=None,
            previous_crack=None,
        )
        return replace_notes(review, [*notes, self.added_note] if self.added_note else notes)

    def describe_change(self, review: ReviewEvent, number: int, target_id: str) -> TargetChange:
        """Return what applying the patch to `review` replaces."""
        return TargetChange(
            id=target_id,
            number=number,
            previous_fields={name: get_field_state(review, name) for name in self.fields},
            removed_note=next((note for note in review.list_notes() if note.id in self.removed_note_ids), None),
        )


def attach_cracks(review: ReviewEvent, finding: Finding, previous: Finding) -> None:
    """Alert rules compare the two. A finding that was rejected has no `previous_crack`, since it matched no rule."""
    review.crack, previous_crack = (
        replace(item.effective_crack, segments=[], seq=None) for item in (finding, previous)
    )
    review.previous_crack = None if previous.decision == "rejected" else previous_crack


def get_field_state(review: ReviewEvent, name: ReviewField) -> FieldState:
    return FieldState(getattr(review, name), review.get_author(name), name in review.partial_fields)


def build_replacement(review: ReviewEvent, request: ReviewRequest, author: Author) -> ReviewPatch:
    """Return the patch that gives `review` the values of `request`. An unchanged field keeps its author."""
    names: tuple[ReviewField, ...] = "decision", "crack_type", "gauge_mm"
    values = {name: getattr(request, name) for name in names if getattr(request, name) != getattr(review, name)}
    patch = ReviewPatch.from_values(values, author)
    if (request.note or None) == (review.note or None):
        return patch
    note = Note(id=author.time.isoformat(), text=request.note or "", reviewer=author.reviewer, time=author.time)
    return ReviewPatch(patch.fields, note if note.text else None, [item.id for item in review.list_notes()])


def build_reversal(action: Action, change: TargetChange, review: ReviewEvent, *, is_redo: bool) -> ReviewPatch:
    """Return the patch that undoes or redoes `change`. It omits each field that has been changed again since."""
    fields = {}
    for name, previous in change.previous_fields.items():
        entered = FieldState(action.values[name], action.author)
        expected, restored = (previous, entered) if is_redo else (entered, previous)
        current = get_field_state(review, name)
        # Joining reviews drops the author of a cleared field.
        if current.value == expected.value and current.author in (expected.author, None):
            fields[name] = restored
    added, removed = action.added_note, change.removed_note
    if not is_redo:
        added, removed = removed, added
    if removed and removed not in review.list_notes():  # Someone has rewritten or deleted it.
        return ReviewPatch(fields)
    return ReviewPatch(fields, added, [removed.id] if removed else [])


def has_later_input(review: ReviewEvent, author: Author) -> bool:
    """True if another reviewer has entered something since the time of `author`."""
    entries: list[Author | Note] = [*review.authors.values(), *review.notes]
    return any(entry.time > author.time and entry.reviewer != author.reviewer for entry in entries)
