"""Builds the surfaces of a store, registering only the keyframes that the cache does not have."""

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from streamer.arrays import Floats
from streamer.mapping.features import JpegReader
from streamer.mapping.linker import link_keyframes
from streamer.mapping.links import StoredKeyframe
from streamer.mapping.nodes import StoredView, convert_to_keyframe_pixels, group_indices
from streamer.mapping.planes import PlaneLayout
from streamer.mapping.surface_map import SurfaceMap, build_surface_map
from streamer.results.source_pass import SourcePass
from streamer.store.registration_cache import RegistrationCache

log = logging.getLogger(__name__)

_MIN_LOGGED_KEYFRAME_COUNT = 50


def select_keyframes(
    keyframes: Sequence[StoredKeyframe], passes: Mapping[int, SourcePass], pinned_ids: Container[int]
) -> list[StoredKeyframe]:
    """Return the keyframes of the current passes, and the pinned ones whose frame is not among those.

    A shape edit on such a keyframe is located by registering it to the others. Its scale may be outdated.
    """

    def get_frame_key(stored: StoredKeyframe) -> tuple[object, ...]:
        return passes[stored.pass_id].input_id, stored.keyframe.frame_key

    selected = [stored for stored in keyframes if not passes[stored.pass_id].is_superseded]
    frame_keys = set(map(get_frame_key, selected))
    for stored in keyframes:
        if stored.id in pinned_ids and get_frame_key(stored) not in frame_keys:
            frame_keys.add(get_frame_key(stored))
            keyframe = replace(stored.keyframe, mm_per_px=None, scale_source=None, previous_frame_index=None)
            selected.append(replace(stored, keyframe=keyframe))
    return sorted(selected, key=lambda stored: stored.id)


@dataclass(frozen=True)
class SurfaceLoader:
    cache: RegistrationCache
    keyframes: list[StoredKeyframe]
    """The result of `select_keyframes`."""
    read_jpeg: JpegReader
    is_cancelled: Callable[[], bool]
    max_new_keyframe_count: int | None

    def load_surface_map(self, views: Iterable[StoredView], source_names: Mapping[int, str]) -> SurfaceMap:
        """The keyframes that could not be registered within the limits are omitted."""
        if len(self.keyframes) < 2:
            return build_surface_map(self.keyframes, [], source_names)
        cache = self.cache
        old_keyframes = [stored for stored in self.keyframes if stored.id in cache.links]
        if new_keyframes := [stored for stored in self.keyframes if stored.id not in cache.links]:
            if len(new_keyframes := new_keyframes[: self.max_new_keyframe_count]) >= _MIN_LOGGED_KEYFRAME_COUNT:
                log.info("registering %d photos and video keyframes to each other", len(new_keyframes))
            for result in link_keyframes(
                old_keyframes + new_keyframes,
                cache.read_signatures(),
                cache.list_links(),
                self.read_jpeg,
                self._collect_crack_points(views),
                self.is_cancelled,
            ):
                cache.add_keyframe(result)
        keyframes = [stored for stored in self.keyframes if stored.id in cache.links]
        links = [link for link in cache.list_links() if link.source_id in cache.links]
        return build_surface_map(keyframes, links, source_names, partial(cache.get_result, PlaneLayout))

    def _collect_crack_points(self, views: Iterable[StoredView]) -> dict[int, Floats]:
        keyframes = {(stored.pass_id, stored.keyframe.frame_index): stored for stored in self.keyframes}
        points = defaultdict(list)
        for view in views:
            for frame_index, indices in group_indices(view.nodes["frame_index"]).items():
                if stored := keyframes.get((view.pass_id, frame_index)):
                    points[stored.id].append(convert_to_keyframe_pixels(stored.keyframe, view.nodes["point"][indices]))
        return {keyframe_id: np.concatenate(arrays) for keyframe_id, arrays in points.items()}
