"""Gives each current finding the reviews of the same physical crack: from merged parts, and from other passes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from streamer.events import REVIEW_FIELDS, ReviewEvent
from streamer.results.finding import Finding
from streamer.results.matching import CrackGeometry, SightingReader, has_same_box, match_cracks
from streamer.results.review_joining import MIN_WHOLE_FRACTION, PartReview, join_reviews
from streamer.results.sightings import Sighting
from streamer.results.source_pass import SourcePass, group_by_input

_MIN_REJECTED_FRACTION = 1 / 3
"""If less of a crack was rejected, the rejection must not hide the rest, which nobody has reviewed."""


class Contribution(NamedTuple):
    review: ReviewEvent
    pass_id: int
    covered_fraction: float


class _ReviewedMatch(NamedTuple):
    """A reviewed finding, and the fraction of a current finding that it covers."""

    finding: Finding
    covered_fraction: float


@dataclass(frozen=True)
class _Format1Listings:
    """The passes over one input, of which version 0.1.0 may have listed one crack several times.

    It did so for each copy of a file, for each `run`, and for a reviewed crack whose box a later analysis changed.
    """

    passes: Mapping[int, SourcePass]
    findings_by_pass: Mapping[int, list[Finding]]
    read_sightings: SightingReader

    @property
    def is_reanalysed(self) -> bool:
        """True if the input has passes of both formats."""
        return len({source_pass.is_format_1 for source_pass in self.passes.values()}) > 1

    def was_listed_separately(self, finding: Finding, other: Finding) -> bool:
        """True if `other` was a separate finding when `finding` was reviewed."""
        assert finding.review
        source_pass, other_pass = self.passes[finding.pass_id], self.passes[other.pass_id]
        if not (source_pass.is_format_1 and other_pass.is_format_1):
            return False
        if finding.review.action is None:  # Version 0.1.0 stored it.
            has_same_key = _get_listing_key(source_pass) == _get_listing_key(other_pass)
            return not (has_same_key and has_same_box(finding.crack, other.crack))
        # An unhashed pass is a separate input until a later pass identifies it.
        later_passes = (item for item in self.passes.values() if source_pass.id < item.id < _get_seq(finding.review))
        return source_pass.is_unhashed and all(item.is_unhashed for item in later_passes)

    def has_unrejected_duplicate(self, rejected: Finding, target: CrackGeometry, reviewed: list[Finding]) -> bool:
        """True if a finding that matches `target` was listed beside `rejected`, and `reviewed` does not reject it."""
        if not self.passes[rejected.pass_id].is_format_1:
            return False
        rejected_passes = [self.passes[finding.pass_id] for finding in reviewed if finding.decision == "rejected"]
        other_cracks = [
            CrackGeometry(finding.crack, self.read_sightings)
            for other in self.passes.values()
            if other.id < _get_seq(rejected.review)
            and all(item.id < other.id or _get_listing_key(item) != _get_listing_key(other) for item in rejected_passes)
            for finding in self.findings_by_pass[other.id]
            if self.was_listed_separately(rejected, finding)
        ]
        return bool(match_cracks(other_cracks, [target], may_be_transformed=False))


def _get_listing_key(source_pass: SourcePass) -> int | str:
    """In a format 1 store, a pass replaced only the earlier passes that have the same key."""
    return source_pass.id if source_pass.is_unhashed else source_pass.status.source


def resolve_findings(
    findings: Sequence[Finding], passes: Mapping[int, SourcePass], read_sightings: SightingReader
) -> tuple[list[Finding], dict[str, str]]:
    """Return the current findings with their reviews, and the id of the crack that contains each merged crack.

    A reviewed finding whose review applies to no current finding is returned too, so that no review is lost.
    """
    _copy_reviews_to_views(findings)
    root_findings, mergers = _resolve_merges(findings)
    findings_by_pass, part_ids_by_root = defaultdict(list), defaultdict(list)
    for finding in root_findings:
        findings_by_pass[finding.pass_id].append(finding)
    for part_id, root_id in mergers.items():
        part_ids_by_root[root_id].append(part_id)

    def read_sightings_with_parts(crack_id: str) -> Iterator[Sighting]:
        for part_id in (crack_id, *part_ids_by_root[crack_id]):
            yield from read_sightings(part_id)

    listed_findings, matched_ids = [], set[str]()
    for input_passes in group_by_input(passes.values()).values():
        listed_findings += _transfer_reviews(input_passes, findings_by_pass, read_sightings_with_parts, matched_ids)
    matched_ids |= {finding.crack.id for finding in listed_findings if not passes[finding.pass_id].is_superseded}

    def is_needed(finding: Finding) -> bool:
        """A crack of a replaced pass is omitted if another of its views still has its review."""
        if not passes[finding.pass_id].is_superseded or not finding.review:
            return True
        has_other_view = not matched_ids.isdisjoint(set(finding.review.view_ids) - {finding.crack.id})
        matched_ids.update(() if has_other_view else [finding.crack.id])
        return not has_other_view

    return list(filter(is_needed, listed_findings)), mergers


def _copy_reviews_to_views(findings: Sequence[Finding]) -> None:
    """A review then persists after the removal of any one of its views."""
    findings_by_id = {finding.crack.id: finding for finding in findings}
    for review in [finding.review for finding in findings if finding.review]:
        for view in filter(None, map(findings_by_id.get, review.view_ids)):
            if _get_seq(view.review) < _get_seq(review):
                view.review = review


def _resolve_merges(findings: Sequence[Finding]) -> tuple[list[Finding], dict[str, str]]:
    findings_by_id = {finding.crack.id: finding for finding in findings}
    mergers, reviewed_parts_by_root = {}, defaultdict(list)
    for part in findings:
        root, visited_ids = part, {part.crack.id}
        while (parent := findings_by_id.get(root.crack.merged_into or "")) and parent.crack.id not in visited_ids:
            root = parent
            visited_ids.add(root.crack.id)
        if root is not part:
            mergers[part.crack.id] = root.crack.id
            if _has_content(part.review):
                reviewed_parts_by_root[root.crack.id].append(part)
    for root_id, parts in reviewed_parts_by_root.items():
        for part in _inherit_part_reviews(findings_by_id[root_id], parts):
            del mergers[part.crack.id]
    return [finding for finding in findings if finding.crack.id not in mergers], mergers


def _inherit_part_reviews(root: Finding, parts: list[Finding]) -> list[Finding]:
    """Set `root.review`. Return the rejected parts that are too short for their rejection to apply to `root`."""
    parts = [part for part in parts if not _includes_part(root, part)]
    # A type describes a shape, and the merge has changed the shape.
    contributions = [
        Contribution(
            replace(part.review, crack_type=None), part.pass_id, part.crack.length_px / max(root.crack.length_px, 1)
        )
        for part in parts
        if part.review
    ]
    if root.review:
        contributions.append(Contribution(root.review, root.pass_id, 1))
    root.review = combine_reviews(contributions)
    return [part for part in parts if part.decision == "rejected" and root.decision == "unreviewed"]


def _includes_part(root: Finding, part: Finding) -> bool:
    """True if the review of `root` follows both the merge of `part` and its review, and so was made for both."""
    if not (review := root.review) or review.covered_seq < (part.crack.seq or 0):
        return False
    is_short = part.crack.length_px < _MIN_REJECTED_FRACTION * root.crack.length_px
    is_listed_separately = is_short and part.decision == "rejected" and not review.decision and bool(review.action)
    return _get_seq(review) > _get_seq(part.review) and not is_listed_separately


def _transfer_reviews(
    passes: list[SourcePass],
    findings_by_pass: Mapping[int, list[Finding]],
    read_sightings: SightingReader,
    matched_ids: set[str],
) -> list[Finding]:
    """Return the findings of one input, given all of its passes. Add to `matched_ids` each crack whose review moved."""
    current_pass = next(source_pass for source_pass in passes if not source_pass.is_superseded)
    targets = list(findings_by_pass[current_pass.id])
    geometries = [CrackGeometry(finding.crack, read_sightings) for finding in targets]
    matches_by_target: defaultdict[int, list[_ReviewedMatch]] = defaultdict(list)
    transferred_rejections = []
    for source_pass in reversed(passes):
        reviewed = [finding for finding in findings_by_pass[source_pass.id] if finding.review]
        if source_pass is current_pass or not reviewed:
            continue
        old_geometries = [CrackGeometry(finding.crack, read_sightings) for finding in reviewed]
        may_be_transformed = may_change_coordinates(source_pass, current_pass)
        matches_by_index = defaultdict(list)
        for match in match_cracks(old_geometries, geometries, may_be_transformed=may_be_transformed):
            matches_by_index[match.old_index].append(match)
        for index, finding in enumerate(reviewed):
            assert finding.review
            if not (matches := matches_by_index[index]):
                targets.append(finding)
                geometries.append(old_geometries[index])
            elif finding.decision == "rejected" and all(
                match.covered_fraction < _MIN_REJECTED_FRACTION for match in matches
            ):
                transferred_rejections.append((finding, targets[matches[0].new_index]))
            elif any(targets[match.new_index].pass_id == current_pass.id for match in matches):
                matched_ids.add(finding.crack.id)
            for match in matches:
                matches_by_target[match.new_index].append(_ReviewedMatch(finding, match.covered_fraction))
    listings = _Format1Listings({item.id: item for item in passes}, findings_by_pass, read_sightings)
    for index, target in enumerate(targets):
        own_matches = [_ReviewedMatch(target, 1)] if target.review else []
        kept_matches = _drop_replaced_reviews(matches_by_target[index] + own_matches, listings)
        target.review = combine_reviews(list(_build_contributions(kept_matches, geometries[index], listings)))
    targets += [part for part, target in transferred_rejections if target.decision == "unreviewed"]
    return [finding for finding in targets if finding.pass_id == current_pass.id or _has_content(finding.review)]


def may_change_coordinates(source_pass: SourcePass, other: SourcePass) -> bool:
    """True if the metadata was edited, or if a format 1 pass may have ignored a video's mirroring or aspect ratio."""
    file, other_file = source_pass.provenance.file, other.provenance.file
    if not file or not other_file:
        return False
    if file.sha256 == other_file.sha256:
        return file.content_sha256 is None and not file.is_photo
    return file.content_sha256 in (None, other_file.content_sha256)


def _drop_replaced_reviews(matches: list[_ReviewedMatch], listings: _Format1Listings) -> list[_ReviewedMatch]:
    """A review of the whole crack replaces the older reviews from other passes, unless those were listed separately."""
    kept = matches
    for newer in sorted(matches, key=lambda match: -_get_seq(match.finding.review)):
        if newer.covered_fraction >= MIN_WHOLE_FRACTION and newer in kept:
            kept = [
                other
                for other in kept
                if other.finding.pass_id == newer.finding.pass_id
                or _get_seq(other.finding.review) > _get_seq(newer.finding.review)
                or listings.was_listed_separately(newer.finding, other.finding)
            ]
    return kept


def _build_contributions(
    matches: list[_ReviewedMatch], target: CrackGeometry, listings: _Format1Listings
) -> Iterator[Contribution]:
    """The rejection of a duplicate contributes no decision, so that it cannot hide the crack."""
    reviewed = [match.finding for match in matches]
    for finding, covered_fraction in matches:
        review, source_pass = finding.review, listings.passes[finding.pass_id]
        assert review
        if finding.decision == "rejected" and listings.has_unrejected_duplicate(finding, target, reviewed):
            review = replace(review, decision=None)
        # Version 0.1.0 listed each view separately, so the review must not cover the views that join it later.
        is_single_view = source_pass.is_format_1 or (review.base_seq is not None and not review.view_ids)
        if is_single_view and listings.is_reanalysed:
            review = replace(review, base_seq=review.covered_seq, view_ids=[finding.crack.id])
        yield Contribution(review, finding.pass_id, covered_fraction)


def combine_reviews(contributions: list[Contribution]) -> ReviewEvent | None:
    """Combine the reviews of a crack's parts. The result has no decision if only small parts were rejected."""
    if len(contributions) == 1 and contributions[0].covered_fraction >= MIN_WHOLE_FRACTION:
        return contributions[0].review
    parts = [PartReview(review, fraction) for review, _, fraction in contributions]
    review = join_reviews(parts, MIN_WHOLE_FRACTION, _MIN_REJECTED_FRACTION) if parts else None
    if review and not review.decision:  # The rejected parts stay separate findings, with their notes.
        parts = [part for part in parts if part.review.decision != "rejected"]
        return join_reviews(parts, MIN_WHOLE_FRACTION, _MIN_REJECTED_FRACTION) if parts else None
    return review


def _has_content(review: ReviewEvent | None) -> bool:
    """False for a review that only undoes an earlier one."""
    return bool(
        review and (review.note or review.has_shape_edits or any(getattr(review, field) for field in REVIEW_FIELDS))
    )


def _get_seq(review: ReviewEvent | None) -> int:
    return (review and review.seq) or 0
