import numpy as np
import pytest

from streamer.exports.images import encode_jpeg, split_into_strips
from streamer.exports.mosaic_drawing import MAX_STRIP_ASPECT_RATIO, DrawnCrack, SheetLayout, draw_sheet
from streamer.mapping.posed_image import PosedImage

GREY, RED = 120, (0, 0, 255)


def draw_grey_surface(size_wh, cracks, mm_per_unit=0.5):
    image = PosedImage(np.eye(3), size_wh, lambda _: np.full((16, 16, 3), GREY, np.uint8))
    return draw_sheet(SheetLayout("wall", "Elevation.", size_wh, mm_per_unit), [image], cracks)


@pytest.mark.parametrize(
    ("size_wh", "mm_per_unit"),
    [((1, 1), 1e-3), ((9000, 3), None), ((3, 9000), 500), ((700, 9000), 1), ((10**6, 10**6), 0.5)],
)
def test_any_surface_gives_a_bounded_sheet_that_a_page_can_show(size_wh, mm_per_unit):
    diagonal_xy = np.array([(-0.1, -0.1), (0.5, 0.5), (1.1, 1.1)]) * size_wh
    sheet = draw_grey_surface(size_wh, [DrawnCrack("1234", "CS3", RED, [diagonal_xy])], mm_per_unit)
    assert sheet.shape[0] * sheet.shape[1] < 16_000_000
    assert (sheet == RED).all(axis=2).any()
    strips = split_into_strips(encode_jpeg(sheet), MAX_STRIP_ASPECT_RATIO, 1800)
    assert max(max(strip.size_wh) for strip in strips) <= 1801


def test_a_crack_is_drawn_at_its_position():
    sheet = draw_grey_surface((1000, 600), [DrawnCrack("", "CS3", RED, [np.array([(250.0, 100), (250, 400)])])])
    is_grey = (sheet == GREY).all(axis=2)
    left, top = (is_grey.sum(axis=0) > 100).argmax(), (is_grey.sum(axis=1) > 500).argmax()
    y, x = np.nonzero((sheet[top : top + 600] == RED).all(axis=2))
    assert (x.mean() - left, y.min(), y.max()) == pytest.approx((250, 100, 400), abs=2)
