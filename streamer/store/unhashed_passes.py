"""Identifies the files that `run` wrote to a format 1 store, which recorded their path but no hash."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from streamer.events import Position
from streamer.results.flight_path import Waypoint
from streamer.results.matching import CrackGeometry, match_cracks
from streamer.results.source_pass import SourcePass, loses_settings

_MIN_MATCHED_FRACTION = 2 / 3
"""Two passes read the same file if this fraction of the earlier pass's crack length lies on the later pass's cracks."""

type GeometryReader = Callable[[int], Sequence[CrackGeometry]]
"""Returns the cracks of the pass with an id."""


def identify_unhashed_passes(passes: Iterable[SourcePass], read_geometries: GeometryReader) -> None:
    """Give each unhashed pass the input of a later, complete pass over its path, if both read the same file."""
    unhashed_by_location: defaultdict[str, list[SourcePass]] = defaultdict(list)
    for source_pass in passes:
        earlier_passes = unhashed_by_location[source_pass.status.location]
        if (file := source_pass.provenance.file) is None:
            if source_pass.is_unhashed:
                earlier_passes.append(source_pass)
        elif source_pass.is_complete:
            for earlier in earlier_passes:
                if not earlier.provenance.file and _is_same_file(earlier, source_pass, read_geometries):
                    earlier_file = replace(file, command="run", content_sha256=None, head_sha256=None)
                    earlier.provenance = replace(earlier.provenance, file=earlier_file)


def _is_same_file(old: SourcePass, new: SourcePass, read_geometries: GeometryReader) -> bool:
    """An equal frame size and duration are no evidence: a time, a position or the cracks must also agree."""
    if old.is_complete:
        if not (old.last_frame and new.last_frame and _is_same_frame(old.last_frame, new.last_frame)):
            return False
        if old.last_frame.captured_at or old.last_frame.position:
            return True
    elif old.frame_count > new.frame_count or loses_settings(new.provenance.survey, old.provenance.survey):
        return False
    return _has_same_cracks(read_geometries(old.id), read_geometries(new.id))


def _is_same_frame(old: Waypoint, new: Waypoint) -> bool:
    """Later versions read more telemetry, so a value that `old` lacks is not compared."""
    return (
        (old.frame_index, old.pts_s, old.size_wh) == (new.frame_index, new.pts_s, new.size_wh)
        and old.captured_at in (None, new.captured_at)
        and (
            not old.position or bool(new.position and _get_coordinates(old.position) == _get_coordinates(new.position))
        )
    )


def _get_coordinates(position: Position) -> tuple[float, float]:
    return position.latitude_deg, position.longitude_deg


def _has_same_cracks(old_cracks: Sequence[CrackGeometry], new_cracks: Sequence[CrackGeometry]) -> bool:
    if {old.size_wh for old in old_cracks}.isdisjoint(new.size_wh for new in new_cracks):
        return False
    covered_fractions = [0.0] * len(old_cracks)
    # `covered_fraction` is a fraction of the crack from the second argument.
    for _, index, covered_fraction in match_cracks(new_cracks, old_cracks, may_be_transformed=False):
        covered_fractions[index] = min(covered_fractions[index] + covered_fraction, 1)
    lengths_px = [old.crack.length_px for old in old_cracks]
    matched_px = sum(length_px * fraction for length_px, fraction in zip(lengths_px, covered_fractions, strict=True))
    return matched_px > _MIN_MATCHED_FRACTION * sum(lengths_px)
