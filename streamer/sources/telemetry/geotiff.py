"""Reads an image's georeference from its GeoTIFF or JPEG 2000 metadata, and from its sidecars."""

from pathlib import Path

import numpy as np

from streamer.sources.telemetry.raster_georeference import AffineTransform, GeoreferenceError, RasterGeoreference
from streamer.sources.telemetry.telemetry import TelemetryLogger
from streamer.sources.telemetry.world_file import GeoreferenceSidecars

_MAX_CONTROL_POINT_ERROR = 0.005
"""The largest residual of an affine fit to ground control points, as a fraction of the points' extent."""


def read_georeference(
    path: Path, size_wh: tuple[int, int], gdal_driver: str | None, warn: TelemetryLogger
) -> RasterGeoreference | None:
    """Return None unless the image has a valid transform. `gdal_driver` is set if the file itself may hold one.

    The precedence is that of GDAL: the .aux.xml file, the image's own metadata, and then the world and .prj files.
    """
    sidecars = GeoreferenceSidecars.find(path)
    try:
        transform, crs = sidecars.read_aux_values()
        if gdal_driver and not (transform and crs):
            embedded_transform, embedded_crs = _read_embedded_values(path, size_wh, gdal_driver)
            transform, crs = transform or embedded_transform, crs or embedded_crs
        if not (transform := transform or sidecars.read_world_transform()):
            return None
        georeference = RasterGeoreference.from_crs(transform, crs, size_wh)
        if not georeference.pixel_axes_mm and (prj_crs := sidecars.read_prj_crs()):
            georeference = RasterGeoreference.from_crs(transform, prj_crs, size_wh)
    except GeoreferenceError as error:
        warn(f"ignoring the georeferencing: {error}")
        return None
    if not georeference.pixel_axes_mm:
        warn(
            f"the georeferencing has no coordinate system, so its pixel size of {np.hypot(*transform[::3]):g} has no "
            f"unit and gives no scale; save the coordinate system as {path.with_suffix('.prj').name!r}"
        )
    return georeference


def _read_embedded_values(
    path: Path, size_wh: tuple[int, int], gdal_driver: str
) -> tuple[AffineTransform | None, str | None]:
    from streamer.sources.gdal import GdalError, open_dataset

    try:
        with open_dataset(path, gdal_driver) as dataset:
            if (dataset.width, dataset.height) != size_wh:
                return None, None
            control_points, crs = dataset.gcps
            if not dataset.transform.is_identity or not control_points:
                transform = None if dataset.transform.is_identity else tuple(dataset.transform)[:6]
                return transform, dataset.crs.to_wkt(version="WKT2_2019") if dataset.crs else None
            pairs = [(point.col, point.row, point.x, point.y) for point in control_points]
            return _fit_transform(pairs), crs.to_wkt(version="WKT2_2019") if crs else None
    except GdalError as error:
        raise GeoreferenceError(str(error)) from None


def _fit_transform(control_points: list[tuple[float, float, float, float]]) -> AffineTransform:
    """Each control point is the pixel's (x, y), followed by its (X, Y)."""
    points = np.array(control_points)
    if np.isfinite(points).all():
        inputs, outputs = np.column_stack([points[:, :2], np.ones(len(points))]), points[:, 2:]
        matrix, _, rank, _ = np.linalg.lstsq(inputs, outputs - outputs[0])
        matrix[2] += outputs[0]
        if rank == 3 and np.abs(inputs @ matrix - outputs).max() <= _MAX_CONTROL_POINT_ERROR * np.ptp(outputs, 0).max():
            a, b, c, d, e, f = matrix.T.ravel().tolist()
            return a, b, c, d, e, f
    raise GeoreferenceError("its control points define no affine transform; rectify the image, as gdalwarp does")
