import math

import pytest

from streamer.size_filter import SizeFilter
from tests.support.events import make_crack


@pytest.mark.parametrize(
    ("minimums", "crack_fields", "is_accepted"),
    [
        ({}, {}, True),
        ({"min_length_px": 100}, {"length_px": 100}, True),
        ({"min_length_px": 100}, {"length_px": 99.9}, False),
        ({"min_length_mm": 50}, {"length_mm": 49}, False),
        ({"min_length_mm": 50, "min_width_mm": 1}, {}, True),
        ({"min_width_mm": 1}, {"graded_width_px": 5, "graded_width_mm": 1.5, "width_mm": 0.5}, True),
        ({"min_width_mm": 1}, {"graded_width_px": 3, "graded_width_mm": 0.9}, False),
        ({"min_width_px": 4}, {"width_px": 3}, False),
        ({"min_score": 0.9, "min_length_px": 1}, {"score": 0.8}, False),
    ],
)
def test_only_known_value_below_minimum_rejects_crack(minimums, crack_fields, is_accepted):
    assert SizeFilter(**minimums).accepts_size(make_crack(**crack_fields)) is is_accepted


def test_gauge_reading_replaces_measured_width():
    crack = make_crack(graded_width_px=3, graded_width_mm=0.9)
    assert SizeFilter(min_width_mm=1).accepts_size(crack, gauge_mm=1.2)
    assert not SizeFilter(min_width_mm=0.5).accepts_size(crack, gauge_mm=0.2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("min_score", 80), ("min_width_mm", -1), ("min_length_px", math.nan), ("min_width_px", math.inf)],
)
def test_invalid_minimum_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* not {value}"):
        SizeFilter(**{name: value})
