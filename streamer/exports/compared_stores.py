"""Loads two stores, registers their surfaces to each other, and compares their findings."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from streamer.errors import ConfigError
from streamer.events import CrackSegment
from streamer.exports.keyframe_images import list_posed_images
from streamer.exports.original_frames import OriginalFrames
from streamer.exports.surface_plans import convert_to_line
from streamer.files import format_path
from streamer.mapping.comparison import CrackChange, MappedCrack, MappedInspection, compare_inspections
from streamer.mapping.comparison.sampling import Branch, ImageSet, RegisteredSurface
from streamer.mapping.comparison.surface_registration import SurfaceLink, register_surfaces
from streamer.mapping.surface import Surface, SurfaceGeometry
from streamer.results.snapshot import Finding
from streamer.store.reader import StoreReader

_DEFAULT_WIDTH = 3.0
"""In surface units, for a crack without a measured width."""


class ComparedStore:
    def __init__(self, reader: StoreReader, name: str, temporary_directory: Path) -> None:
        self.reader, self.name, self.snapshot = reader, name, reader.read_snapshot()
        self.surfaces = {surface.name: surface for surface in self.snapshot.surfaces}
        self.findings = {finding.crack.id: finding for finding in self.snapshot.unrejected_findings}
        self.numbers = {crack_id: finding.number for crack_id, finding in self.findings.items()}
        self.frames = OriginalFrames(self.snapshot, reader, temporary_directory)

    @cached_property
    def colour_image_sets(self) -> dict[str, ImageSet]:
        return {
            name: ImageSet(name, list_posed_images(surface, self.snapshot, self.reader))
            for name, surface in self.surfaces.items()
        }

    @cached_property
    def capture_range(self) -> tuple[datetime, datetime] | None:
        """Without time zones, since `captured_local` is used where `captured_at` is None."""
        times = [
            time.replace(tzinfo=None)
            for source_pass in self.snapshot.current_passes
            for waypoint in source_pass.waypoints
            if (time := waypoint.captured_at or _parse_local_time(waypoint.captured_local))
        ]
        return (min(times), max(times)) if times else None

    def list_cracks(self) -> list[MappedCrack]:
        return [
            MappedCrack(
                crack_id,
                {
                    geometry.surface: _list_branches(geometry, finding, self.surfaces[geometry.surface])
                    for geometry in finding.geometries
                    if geometry.segments and geometry.surface not in finding.duplicate_surfaces
                },
            )
            for crack_id, finding in self.findings.items()
            if not _is_invisible(finding)
        ]

    def list_invisible_ids(self) -> list[str]:
        return [crack_id for crack_id, finding in self.findings.items() if _is_invisible(finding)]


@dataclass(frozen=True)
class StoreComparison:
    before: ComparedStore
    after: ComparedStore
    links: list[SurfaceLink]
    """From the earlier surfaces to the later ones."""
    changes: list[CrackChange]
    """In the order in which they were measured, which is the quickest order in which to read their images."""


@contextmanager
def compare_stores(before_directory: Path, after_directory: Path) -> Iterator[StoreComparison]:
    """The images of the comparison can be read until the block ends."""
    if before_directory.resolve() == after_directory.resolve():
        raise ConfigError(f"the two inspections must be different directories, but both are {after_directory}")
    with ExitStack() as stack:
        readers = [stack.enter_context(closing(StoreReader(path))) for path in (before_directory, after_directory)]
        before, after = (
            ComparedStore(reader, name, Path(stack.enter_context(TemporaryDirectory())))
            for reader, name in zip(readers, _derive_names(before_directory, after_directory), strict=True)
        )
        links = register_surfaces(
            before.snapshot.surfaces,
            before.reader.read_keyframe_jpeg,
            after.snapshot.surfaces,
            after.reader.read_keyframe_jpeg,
        )
        before_sets = _build_image_sets(before, {link.source for link in links})
        after_sets = _build_image_sets(after, {link.target for link in links})
        forward, backward = defaultdict(list), defaultdict(list)
        for link in links:
            forward[link.source].append(
                RegisteredSurface(after_sets[link.target], link.matrix, link.source_xy, link.target_xy)
            )
            backward[link.target].append(
                RegisteredSurface(before_sets[link.source], np.linalg.inv(link.matrix), link.target_xy, link.source_xy)
            )
        inspections = (
            MappedInspection(
                store.list_cracks(),
                image_sets,
                {name: surface.mm_per_unit for name, surface in store.surfaces.items()},
                registered_surfaces,
            )
            for store, image_sets, registered_surfaces in (
                (before, before_sets, forward),
                (after, after_sets, backward),
            )
        )
        id_pairs: list[tuple[str | None, str | None]] = [(key, None) for key in before.list_invisible_ids()]
        id_pairs += [(None, key) for key in after.list_invisible_ids()]
        invisible_changes = (
            CrackChange(before_id=before_id, after_id=after_id, change="not_covered", reason="not_visible")
            for before_id, after_id in id_pairs
        )
        yield StoreComparison(before, after, links, [*compare_inspections(*inspections), *invisible_changes])


def _derive_names(*directories: Path) -> list[str]:
    """Return the shortest suffix of each path that distinguishes them."""
    all_parts, part_count = [directory.resolve().parts for directory in directories], 1
    while len({parts[-part_count:] for parts in all_parts}) < len(all_parts):
        part_count += 1
    return [format_path(Path(*parts[-part_count:])) for parts in all_parts]


def _is_invisible(finding: Finding) -> bool:
    """True for a drawn line that has no width. Comparing it would only match the surface's texture."""
    return bool(finding.crack.drawn_by) and finding.crack.width_px is None


def _build_image_sets(store: ComparedStore, linked_names: set[str]) -> dict[str, ImageSet]:
    return {
        name: ImageSet(name, list(store.frames.list_images(surface)) if name in linked_names else [])
        for name, surface in store.surfaces.items()
    }


def _list_branches(geometry: SurfaceGeometry, finding: Finding, surface: Surface) -> list[Branch]:
    """Convert the segments' sizes, which are in millimetres or in pixels of the best frame, to surface units."""
    lines_xy = [convert_to_line(segment.centreline) for segment in geometry.segments]
    if surface.mm_per_unit and finding.crack.mm_per_px:
        units_per_px = finding.crack.mm_per_px / surface.mm_per_unit
    else:
        units_per_px = float(geometry.samples["length"].sum()) / max(
            sum(segment.length_px for segment in geometry.segments), 1
        )

    def get_length(segment: CrackSegment) -> float:
        if surface.mm_per_unit and segment.length_mm is not None:
            return segment.length_mm / surface.mm_per_unit
        return segment.length_px * units_per_px

    return [
        Branch(
            line_xy,
            get_length(segment),
            units_per_px * (segment.width_px or finding.crack.width_px or 0) or _DEFAULT_WIDTH,
        )
        for line_xy, segment in zip(lines_xy, geometry.segments, strict=True)
    ]


def _parse_local_time(iso_time: str | None) -> datetime | None:
    return datetime.fromisoformat(iso_time) if iso_time else None
