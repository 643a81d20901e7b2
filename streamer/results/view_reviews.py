"""Gives a physical crack one review, from the reviews of its views."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamer.arrays import Array, Floats, Ints
from streamer.events import ReviewEvent
from streamer.inspection.segments import DisjointSets
from streamer.results.finding import Finding
from streamer.results.reviews import Contribution, combine_reviews


class ReviewedView(NamedTuple):
    finding: Finding
    first_seq: int
    """A review with a lower `seq` was made before this view existed."""
    replacement_seq: int = 0
    """If the view is from a repeated analysis of its file, the `seq` at which that ended."""

    def is_covered_by(self, review: ReviewEvent) -> bool:
        """True if the reviewer may have seen this view, or its predecessor, as a part of the reviewed finding."""
        has_several_views = len(review.view_ids) > 1
        if review.base_seq is None or (has_several_views and self.replacement_seq > review.base_seq):
            return self.first_seq <= review.covered_seq
        return self.finding.crack.id in (review.crack_id, *review.view_ids)

    def was_listed_at(self, review: ReviewEvent) -> bool:
        """True if this view, or its predecessor from a format 1 store, was listed when `review` was made."""
        if self.replacement_seq > review.covered_seq:
            return _names_single_view(review) and self.first_seq <= review.covered_seq
        return (self.finding.crack.seq or 0) <= review.covered_seq


def _names_single_view(review: ReviewEvent) -> bool:
    """No stored review has one `view_ids` entry. `resolve_findings` sets it for the inputs of a format 1 store."""
    return len(review.view_ids) == 1


def combine_view_reviews(
    views: Sequence[ReviewedView], node_views: Ints, owners: Ints, lengths: Floats
) -> tuple[ReviewEvent | None, set[int]]:
    """Return the crack's review, and the indices of rejected views that are too small a part for that to apply to it.

    `views` are in order of age. The arrays have each node's view, its representative, and its length in the union.
    """
    reviews = {index: view.finding.review for index, view in enumerate(views) if view.finding.review}
    if len(views) == 1 or not reviews:
        return reviews.get(0), set()
    contributions, replaced_indices, rejected_indices = [], set[int](), set[int]()
    for index, review in sorted(reviews.items(), key=lambda item: -(item[1].seq or 0)):
        if index in replaced_indices:
            continue
        has_existed = np.array([view.is_covered_by(review) for view in views])
        has_existed[index] |= review.base_seq is not None
        indices = _find_connected_views(index, has_existed, node_views, owners)
        if indices[0] != index and review.base_seq is None:  # Without the oldest id, it names a single view.
            indices = [index]
        covered_length = lengths[np.unique(owners[np.isin(node_views, indices)])].sum()
        if _may_reject_duplicate(review, indices, views, node_views, owners):
            covered_length = 0
        contributions.append(Contribution(review, views[index].finding.pass_id, covered_length / lengths.sum()))
        replaced_indices.update(indices)
        rejected_indices.update(indices if review.decision == "rejected" else ())
    combined = combine_reviews(contributions)
    is_decided = combined and combined.decision
    return combined, set() if is_decided or len(rejected_indices) == len(views) else rejected_indices


def _may_reject_duplicate(
    review: ReviewEvent, indices: list[int], views: Sequence[ReviewedView], node_views: Ints, owners: Ints
) -> bool:
    """True if `review` rejects the views at `indices`, and an overlapping view was listed separately and is unrejected.

    A format 1 store lists every view separately.
    """
    if review.decision != "rejected" or review.base_seq is None:
        return False
    has_existed = np.array([view.was_listed_at(review) for view in views])
    has_existed[indices] = True
    other_indices = set(_find_connected_views(indices[0], has_existed, node_views, owners)) - set(indices)
    return any(views[index].finding.decision != "rejected" for index in other_indices)


def _find_connected_views(index: int, has_existed: Array, node_views: Ints, owners: Ints) -> list[int]:
    """Return the views that are connected to the view at `index` by overlaps among those in `has_existed`."""
    sets, view_by_owner = DisjointSets(len(has_existed)), dict[int, int]()
    is_used = has_existed[node_views]
    for view, owner in zip(node_views[is_used].tolist(), owners[is_used].tolist(), strict=True):
        sets.parents[sets.find_root(view)] = sets.find_root(view_by_owner.setdefault(owner, view))
    return [view for view in range(len(has_existed)) if sets.find_root(view) == sets.find_root(index)]
