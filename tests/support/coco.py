"""Rasterises COCO annotations with pycocotools, the reference implementation."""

import warnings

from pycocotools import mask as coco_mask


def decode_polygons(polygons, size_wh):
    """Return the boolean mask of a COCO `segmentation`."""
    with warnings.catch_warnings():
        # pycocotools' own mask type has an `__array__` without the `copy` parameter that NumPy 2 passes.
        warnings.filterwarnings("ignore", "__array__ implementation doesn't accept a copy keyword", DeprecationWarning)
        return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(polygons, *size_wh[::-1]))) > 0
