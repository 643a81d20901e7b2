"""Writes georeferenced images."""

import numpy as np
import rasterio

UTM_TRANSFORM = (0.001, 0, 500_000, 0, -0.001, 5_200_000)
"""Pixels of 1 mm. In EPSG:32632, the top left corner is at `UTM_ORIGIN_DEG`."""
UTM_ORIGIN_DEG = (9.0, 46.9535292)
UTM_TAGS = [
    (33550, "d", 3, (0.001, 0.001, 0)),
    (33922, "d", 6, (0, 0, 0, 500_000, 5_200_000, 0)),
    (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32632)),
]
"""The same georeference, as `extratags` for tifffile."""


def write_geotiff(path, image, crs="EPSG:32632", transform=UTM_TRANSFORM, mask=None, overviews=(), **options):
    """`options` are GDAL's creation options."""
    bands = np.moveaxis(np.atleast_3d(image), 2, 0)
    count, height, width = bands.shape
    profile = {"driver": "GTiff", "crs": crs, "transform": transform and rasterio.Affine(*transform)} | options
    with rasterio.open(path, "w", width=width, height=height, count=count, dtype=image.dtype, **profile) as dataset:
        dataset.write(bands)
        if mask is not None:
            dataset.write_mask(mask)
        if overviews:
            dataset.build_overviews(overviews)
    return path
