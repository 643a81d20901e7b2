"""Collects the labels of each frame: every finding that it shows, whether or not that frame is its best view."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamer.arrays import Ints
from streamer.detection.detections import trace_polygons
from streamer.events import Box, CrackEvent
from streamer.inspection.evidence import rasterise_outline
from streamer.inspection.neighbours import find_overlapping_boxes
from streamer.results.snapshot import Finding, InspectionSnapshot
from streamer.store.reader import StoreReader

type FrameKey = tuple[str, int]
"""An `input_id` and a frame index. A reviewed finding from an earlier pass thus shares a frame with the new ones."""


class Label(NamedTuple):
    finding: Finding
    outline: list[Ints]
    """In pixels of the labelled image."""


@dataclass(frozen=True)
class OutlinedView:
    finding: Finding
    crack: CrackEvent
    crop_box: Box
    outline: list[Ints]
    neighbours: dict[str, list[Ints]]


@dataclass(frozen=True)
class FrameLabels:
    key: FrameKey
    views: list[OutlinedView]
    """The views whose best frame this is, including those of findings that get no label."""
    has_pruned_label: bool
    """True if the outline of a labelled finding in this frame is no longer stored."""
    _labelled_findings: dict[str, Finding]

    def list_labelled_views(self) -> list[OutlinedView]:
        return [view for view in self.views if view.crack.id in self._labelled_findings]

    def label_frame(self) -> list[Label]:
        return self._group_outlines((view.crack.id, view.outline) for view in self.views)

    def label_crop(self, view: OutlinedView) -> list[Label]:
        """Return the labels of the evidence of `view`."""
        box = view.crop_box
        outlines = {view.crack.id: view.outline} | view.neighbours
        for index in find_overlapping_boxes(self._boxes_xyxy, box) if len(self.views) > 1 else ():
            if (other := self.views[index]).crack.id not in outlines:
                outlines[other.crack.id] = _clip_outline(other.outline, other.crack.bbox_xyxy, box)
        origin_xy = np.array(box[:2], np.int32)
        return self._group_outlines(
            (crack_id, [ring - origin_xy for ring in outline]) for crack_id, outline in outlines.items()
        )

    @cached_property
    def _boxes_xyxy(self) -> Ints:
        return np.array([view.crack.bbox_xyxy for view in self.views])

    def _group_outlines(self, outlines: Iterable[tuple[str, list[Ints]]]) -> list[Label]:
        """Return one label for each finding, which may have several views in one frame."""
        labels: dict[str, Label] = {}
        for crack_id, outline in outlines:
            if outline and (finding := self._labelled_findings.get(crack_id)):
                labels.setdefault(finding.crack.id, Label(finding, [])).outline.extend(outline)
        return list(labels.values())


def iter_frame_labels(
    snapshot: InspectionSnapshot, reader: StoreReader, findings: list[Finding], subjects: list[Finding]
) -> Iterator[FrameLabels]:
    """Yield each frame that has the evidence of one of `subjects`. Only `findings` get labels."""
    labelled_findings = {view.crack.id: finding for finding in findings for view in finding.list_views()}
    for part_id, root_id in snapshot.mergers.items():
        if root_id in labelled_findings:
            labelled_findings[part_id] = labelled_findings[root_id]
    views_by_frame: dict[FrameKey, dict[str, tuple[Finding, CrackEvent]]] = defaultdict(dict)
    for is_subject, group in ((True, subjects), (False, findings)):
        for finding in group:
            for view in finding.list_views():
                key = snapshot.passes[view.pass_id].input_id, view.crack.best_frame_index
                if is_subject or key in views_by_frame:
                    views_by_frame[key][view.crack.id] = finding, view.crack
    for key, frame_views in views_by_frame.items():
        views, has_pruned_label = [], False
        for finding, crack in frame_views.values():
            if stored := reader.read_evidence_outlines(crack.evidence_id):
                views.append(OutlinedView(finding, crack, *stored))
            else:
                has_pruned_label |= crack.id in labelled_findings
        yield FrameLabels(key, views, has_pruned_label, labelled_findings)


def _clip_outline(outline: list[Ints], bounding_box: Box, crop_box: Box) -> list[Ints]:
    left, top = map(max, bounding_box[:2], crop_box[:2])
    right, bottom = map(min, bounding_box[2:], crop_box[2:])
    if (left, top, right, bottom) == bounding_box:
        return outline
    return trace_polygons(rasterise_outline(outline, (left, top, right, bottom)), (left, top))
