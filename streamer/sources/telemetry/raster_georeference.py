"""The georeference of a rectified image, such as an orthomosaic: its scale, and the position of each pixel.

pyproj is imported on first use, because every frame's telemetry refers to this module.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np

from streamer.arrays import Floats

if TYPE_CHECKING:
    from pyproj import CRS, Transformer

type AffineTransform = tuple[float, float, float, float, float, float]
"""(a, b, c, d, e, f), where X = a x + b y + c and Y = d x + e y + f. (x, y) = (0, 0) is the image's outer corner."""

_MAX_IGNORED_SCALE_ERROR = 0.002
"""UTM and national grids distort lengths by less than this, and their users expect the nominal pixel size."""
_MAX_ASPECT_RATIO = 20
_MAX_ROUND_TRIP_ERROR = 0.01
"""As a fraction of the image's size. A point outside a projection's domain does not project back to itself."""


class GeoreferenceError(Exception):
    """The georeferencing is invalid. The message is the cause."""


@dataclass(frozen=True)
class RasterGeoreference:
    transform: AffineTransform
    """From pixels to the coordinates of `crs_wkt`, with easting or longitude first."""
    crs_wkt: str | None = None
    pixel_axes_mm: tuple[tuple[float, float], tuple[float, float]] | None = None
    """The ground displacement (east, north) for one pixel in x, and for one in y. None if the units are unknown."""
    has_geographic_position: bool = False
    """False for a local or missing coordinate system."""

    @classmethod
    def from_crs(cls, transform: AffineTransform, crs_definition: str | None, size_wh: tuple[int, int]) -> Self:
        """`crs_definition` is WKT, a PROJ string or an authority code. Raises `GeoreferenceError`."""
        axes = np.reshape(transform, (2, 3))[:, :2].T
        if not np.isfinite(transform).all() or not 0 < np.linalg.cond(axes) < 1000 * _MAX_ASPECT_RATIO:
            raise GeoreferenceError(f"the transform {transform} is not invertible")
        if not crs_definition:
            return cls(transform)
        crs, to_wgs84 = _parse_crs(crs_definition)
        unit = crs.axis_info[0] if crs.axis_info else None
        has_length_unit = unit and not crs.is_geographic and unit.unit_name.lower() not in ("", "unknown")
        axes_mm = 1000 * unit.unit_conversion_factor * axes if unit and has_length_unit else None
        if to_wgs84:
            axes_mm = _select_axes_mm(_measure_ground_axes_mm(cls(transform), to_wgs84, size_wh), axes_mm)
        if axes_mm is None:
            return cls(transform, crs.to_wkt())
        if not np.linalg.cond(axes_mm) <= _MAX_ASPECT_RATIO:
            raise GeoreferenceError(f"a pixel is over {_MAX_ASPECT_RATIO} times as long as it is wide")
        (x_east, x_north), (y_east, y_north) = axes_mm.tolist()
        return cls(transform, crs.to_wkt(), ((x_east, x_north), (y_east, y_north)), to_wgs84 is not None)

    def project_points(self, points_xy: Floats) -> Floats:
        """Map N × 2 pixel coordinates, in which the first pixel's centre is (0, 0), to those of `crs_wkt`."""
        matrix = np.reshape(self.transform, (2, 3))
        return np.asarray((np.asarray(points_xy, np.float64) + 0.5) @ matrix[:, :2].T + matrix[:, 2])

    def locate_points(self, points_xy: Floats) -> Floats | None:
        """Return the WGS 84 (longitude, latitude) of N × 2 pixel coordinates, or None for a local coordinate system."""
        if not (self.crs_wkt and self.has_geographic_position and (to_wgs84 := _parse_crs(self.crs_wkt)[1])):
            return None
        longitudes_deg, latitudes_deg = to_wgs84.transform(*self.project_points(points_xy).T.tolist())
        return np.column_stack([(np.add(longitudes_deg, 180) % 360) - 180, latitudes_deg])


@lru_cache(maxsize=16)
def _parse_crs(definition: str) -> tuple["CRS", "Transformer | None"]:
    """Return the coordinate system, and its transformation to WGS 84 unless it is local."""
    from pyproj import CRS, Transformer
    from pyproj.exceptions import ProjError

    try:
        crs = CRS.from_user_input(definition)
        is_global = crs.is_projected or crs.is_geographic
        return crs, Transformer.from_crs(crs, "EPSG:4326", always_xy=True) if is_global else None
    except ProjError:
        raise GeoreferenceError(f"cannot interpret the coordinate system {definition[:60]!r}") from None


def _measure_ground_axes_mm(
    georeference: RasterGeoreference, to_wgs84: "Transformer", size_wh: tuple[int, int]
) -> Floats:
    """Return the rows of `pixel_axes_mm`, from geodesics between the image's centre and its edges."""
    from pyproj import Geod

    step_px = max(size_wh) / 2
    offsets_xy = step_px * np.array([(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)])
    projected_xy = georeference.project_points(np.divide(size_wh, 2) + offsets_xy)
    longitudes_deg, latitudes_deg = to_wgs84.transform(*projected_xy.T)
    returned_xy = np.column_stack(to_wgs84.transform(longitudes_deg, latitudes_deg, direction="INVERSE"))
    is_in_domain = (np.abs(latitudes_deg) <= 90).all() and (np.abs(longitudes_deg) <= 360).all()
    if is_in_domain and to_wgs84.source_crs and to_wgs84.source_crs.is_projected:
        max_error = _MAX_ROUND_TRIP_ERROR * np.ptp(projected_xy, axis=0).max()
        # The forward and inverse of a datum transformation may differ by a centimetre.
        is_in_domain = np.abs(returned_xy - projected_xy).max() <= max(max_error, 1)
    if not is_in_domain:
        raise GeoreferenceError(f"its centre {tuple(projected_xy[0].tolist())} is outside its coordinate system")
    azimuths_deg, _, distances_m = Geod(ellps="WGS84").inv(
        np.full(4, longitudes_deg[0]), np.full(4, latitudes_deg[0]), longitudes_deg[1:], latitudes_deg[1:]
    )
    azimuths = np.radians(azimuths_deg)
    offsets_mm = 1000 * distances_m[:, None] * np.column_stack([np.sin(azimuths), np.cos(azimuths)])
    return np.asarray((offsets_mm[:2] - offsets_mm[2:]) / (2 * step_px))


def _select_axes_mm(ground_axes_mm: Floats, grid_axes_mm: Floats | None) -> Floats:
    """Return `ground_axes_mm`, with the lengths of `grid_axes_mm` if the projection's scale factor is negligible."""
    if grid_axes_mm is None:
        return ground_axes_mm
    ratios = np.linalg.norm(grid_axes_mm, axis=1, keepdims=True) / np.linalg.norm(ground_axes_mm, axis=1, keepdims=True)
    return ground_axes_mm * ratios if np.abs(ratios - 1).max() <= _MAX_IGNORED_SCALE_ERROR else ground_axes_mm
