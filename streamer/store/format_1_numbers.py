"""The order in which version 0.1.0 numbered the findings of a store. It is independent of `get_severity_key`."""

from collections import defaultdict

import msgspec

from streamer.events import Box
from streamer.results.matching import has_same_box


class _Crack(msgspec.Struct):
    id: str
    source: str
    best_frame_index: int
    bbox_xyxy: Box
    length_px: float
    width_px: float | None = None
    width_mm: float | None = None
    width_is_upper_bound: bool = False
    merged_into: str | None = None


class _Review(msgspec.Struct):
    seq: int
    decision: str | None = None
    gauge_mm: float | None = None


class _Finding(msgspec.Struct):
    crack: _Crack
    review: _Review | None
    pass_id: int
    is_superseded: int

    @property
    def is_rejected(self) -> bool:
        return bool(self.review and self.review.decision == "rejected")


class Format1Ranking:
    """An SQLite aggregate over the stored cracks. It returns the ids of the numbered findings in order, as JSON."""

    def __init__(self) -> None:
        self._findings: dict[str, _Finding] = {}

    def step(self, crack_json: str, review_json: str | None, pass_id: int, is_superseded: int) -> None:
        try:
            crack = msgspec.json.decode(crack_json, type=_Crack)
            review = msgspec.json.decode(review_json or "null", type=_Review | None)
        except msgspec.DecodeError:  # `StoreReader` reports the damaged event when it reads the findings.
            return
        self._findings[crack.id] = _Finding(crack, review, pass_id, is_superseded)

    def finalize(self) -> str:
        self._inherit_part_reviews()
        findings = sorted(self._list_findings(), key=_get_sort_key, reverse=True)
        return msgspec.json.encode([finding.crack.id for finding in findings if not finding.is_rejected]).decode()

    def _inherit_part_reviews(self) -> None:
        for part in self._findings.values():
            root, visited_ids = part, {part.crack.id}
            while (parent := self._findings.get(root.crack.merged_into or "")) and parent.crack.id not in visited_ids:
                root = parent
                visited_ids.add(root.crack.id)
            if not (root.review or part.is_rejected):
                root.review = part.review

    def _list_findings(self) -> list[_Finding]:
        """A reviewed finding of a superseded pass is listed unless a later pass has its bounding box."""
        findings_by_frame: defaultdict[tuple[str, int], list[_Finding]] = defaultdict(list)
        for finding in sorted(self._findings.values(), key=lambda finding: -finding.pass_id):
            if finding.crack.merged_into or (finding.is_superseded and not finding.review):
                continue
            listed = findings_by_frame[finding.crack.source, finding.crack.best_frame_index]
            if finding.is_superseded and (
                new := next((item for item in listed if _replaces_finding(item, finding)), None)
            ):
                new.review = max(filter(None, (new.review, finding.review)), key=lambda review: review.seq)
            else:
                listed.append(finding)
        return [finding for listed in findings_by_frame.values() for finding in listed]


def _replaces_finding(new: _Finding, old: _Finding) -> bool:
    return new.pass_id > old.pass_id and has_same_box(new.crack, old.crack)


def _get_sort_key(finding: _Finding) -> tuple[float, float, float]:
    crack, gauge_mm = finding.crack, finding.review and finding.review.gauge_mm
    weight = 0.5 if crack.width_is_upper_bound else 1
    return gauge_mm or weight * (crack.width_mm or 0), weight * (crack.width_px or 0), crack.length_px
