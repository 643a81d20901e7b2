"""The input of a comparison: the cracks and the images of each inspection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamer.mapping.comparison.sampling import Branch, ImageSet, RegisteredSurface


@dataclass(frozen=True, eq=False)
class MappedCrack:
    id: str
    branches_by_surface: Mapping[str, Sequence[Branch]]
    """No sequence is empty."""


@dataclass(frozen=True, eq=False)
class MappedInspection:
    cracks: Sequence[MappedCrack]
    image_sets: Mapping[str, ImageSet]
    mm_per_unit: Mapping[str, float | None]
    registered_surfaces: Mapping[str, Sequence[RegisteredSurface]]
    """For each surface, those of the other inspection that overlap it. All three mappings are keyed by surface name."""
