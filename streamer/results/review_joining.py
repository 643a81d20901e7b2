"""Joins the reviews of a crack's parts into one review, field by field."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from streamer.events import Note, ReviewEvent, ReviewField

MIN_WHOLE_FRACTION = 0.6
"""A review that covers this fraction of a crack is a review of the whole crack."""


class PartReview(NamedTuple):
    review: ReviewEvent
    covered_fraction: float
    """The fraction of the crack that the review is about."""


def join_reviews(parts: Sequence[PartReview], min_whole_fraction: float, min_rejected_fraction: float) -> ReviewEvent:
    """Every note is kept. An acceptance outranks a rejection, and the widest gauge and the worst grade apply.

    A type applies only if it covers `min_whole_fraction` of the crack. A gauge or a grade is otherwise partial.
    """
    parts = sorted(parts, key=lambda part: part.review.seq or 0)

    def sum_fractions(is_included: Callable[[ReviewEvent], object]) -> float:
        return sum(fraction for review, fraction in parts if is_included(review))

    def select_review(field: ReviewField, get_rank: Callable[[ReviewEvent], float]) -> ReviewEvent | None:
        """Return the latest of the reviews with the highest rank. A rank of 0 excludes a review."""
        candidates = [review for review, _ in reversed(parts) if getattr(review, field) and get_rank(review)]
        return max(candidates, key=get_rank, default=None)

    def is_type_whole(review: ReviewEvent) -> bool:
        return sum_fractions(lambda other: other.crack_type == review.crack_type) >= min_whole_fraction

    def is_partial(field: ReviewField) -> bool:
        fraction = sum_fractions(lambda review: getattr(review, field) and field not in review.partial_fields)
        return fraction < min_whole_fraction

    is_rejected = sum_fractions(lambda review: review.decision == "rejected") >= min_rejected_fraction
    sources: dict[ReviewField, ReviewEvent | None] = {
        "decision": select_review("decision", lambda review: 2 if review.decision == "accepted" else is_rejected),
        "crack_type": select_review("crack_type", is_type_whole),
        "gauge_mm": select_review("gauge_mm", lambda review: review.gauge_mm or 0),
        "grade": select_review("grade", lambda review: 1 + (review.grade_index or 0)),
    }
    values: dict[str, Any] = {field: source and getattr(source, field) for field, source in sources.items()}
    graded = sources["grade"] or sources["gauge_mm"]
    size_fields: list[ReviewField] = ["gauge_mm", "grade"]
    joined = replace(
        sources["decision"] or parts[-1].review,
        **values,
        has_shape_edits=any(review.has_shape_edits for review, _ in parts),
        grade_index=graded and graded.grade_index,
        severity=graded and graded.severity,
        authors={field: author for field, source in sources.items() if source and (author := source.get_author(field))},
        partial_fields=[field for field in size_fields if sources[field] and is_partial(field)],
    )
    return replace_notes(joined, [note for review, _ in parts for note in review.list_notes()])


def replace_notes(review: ReviewEvent, notes: Sequence[Note]) -> ReviewEvent:
    """Return `review` with each of `notes` once, oldest first."""
    unique_notes = list({note.id: note for note in sorted(notes, key=lambda note: note.time)}.values())
    return replace(review, notes=unique_notes, note="\n".join(note.text for note in unique_notes) or None)
