"""Atomic writes."""

import pytest

from streamer.files import write_atomically


@pytest.mark.parametrize("name", ["report.html", "\N{BRICK}" * 62 + ".html"], ids=["short", "253-bytes"])
def test_overlapping_writes_of_one_path_do_not_share_a_temporary_file(tmp_path, name):
    path = tmp_path / name
    with write_atomically(path) as outer_path:
        outer_path.write_text("outer")
        with write_atomically(path) as inner_path:
            inner_path.write_text("inner")
        assert path.read_text() == "inner"
    assert path.read_text() == "outer"
    assert list(tmp_path.iterdir()) == [path]
