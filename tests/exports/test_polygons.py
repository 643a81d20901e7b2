import cv2
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from streamer.detection.detections import trace_polygons
from streamer.exports.polygons import build_polygons, join_polygons
from streamer.inspection.evidence import rasterise_outline
from tests.support.coco import decode_polygons


def draw_nested_squares():
    mask = np.zeros((15, 15), np.uint8)
    for inset in (0, 3, 6):
        cv2.rectangle(mask, (inset, inset), (14 - inset, 14 - inset), 1)
    return mask > 0


@settings(max_examples=150)
@example(draw_nested_squares())
@given(arrays(bool, st.tuples(st.integers(1, 9), st.integers(1, 9)), fill=st.nothing()).filter(np.any))
def test_polygons_cover_exactly_the_pixels_of_any_mask(mask):
    size_wh, outline = mask.shape[::-1], trace_polygons(mask.astype(np.uint8), (0, 0))
    assert ((rasterise_outline(outline, (0, 0, *size_wh)) > 0) == mask).all()
    polygons, pixel_count = build_polygons(outline)
    assert pixel_count == mask.sum()
    assert len(polygons) == cv2.connectedComponents(mask.astype(np.uint8))[0] - 1
    assert (decode_polygons([polygon.ravel().tolist() for polygon in polygons], size_wh) == mask).all()
    assert (decode_polygons([join_polygons(polygons).ravel().tolist()], size_wh) == mask).all()
    vertices = np.concatenate(polygons)
    assert ((vertices >= 0) & (vertices <= size_wh)).all()
