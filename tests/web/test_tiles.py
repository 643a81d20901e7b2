import threading
from contextlib import closing

import cv2
import numpy as np
import pytest

from streamer.daemon.frame_service import FrameService
from streamer.errors import InputError
from streamer.exports.images import decode_jpeg
from streamer.messaging.requests import FrameRequest
from streamer.sources.video import VideoFile
from streamer.store.reader import StoreReader
from streamer.web import tiles
from streamer.web.frame_placement import FramePlacement, measure_length_mm
from streamer.web.image_models import list_views
from streamer.web.tiles import TileAddress, TileRenderer
from tests.support.commands import run_command
from tests.support.images import generate_wall


def create_renderer(reader):
    """The daemon's request handlers are called directly."""
    service = FrameService(reader.path.parent, threading.Event())
    return TileRenderer(
        lambda request, _timeout_s: (
            service.build_reply(request)
            if isinstance(request, FrameRequest)
            else [b"", reader.read_keyframe_jpeg(request.id)]
        )
    )


def correlate_detail(tile, expected):
    """Return the correlation of the fine detail, which a reduction or a shift of one pixel destroys."""
    height, width = expected.shape
    images = decode_jpeg(tile.jpeg)[:height, :width, 1].astype(float), expected.astype(float)
    return np.corrcoef([(image - cv2.GaussianBlur(image, (0, 0), 1.5)).ravel() for image in images])[0, 1]


def test_tiles_of_a_reduced_photo_have_full_resolution_while_its_file_exists(tmp_path, monkeypatch):
    wall, _ = generate_wall((2600, 300), ((600, 20), (700, 280)), width_px=6)
    cv2.imwrite(str(path := tmp_path / "wall.png"), wall)
    run_command("analyze", path, "--out", tmp_path / "out", "--mm-per-px", 0.5)
    with closing(StoreReader(tmp_path / "out")) as reader:
        snapshot, address = reader.read_snapshot(), TileAddress(0, 1, 0)
        (view,) = list_views(snapshot.findings[0])
        placement = FramePlacement.from_view(snapshot, snapshot.findings[0], view)
        assert measure_length_mm(placement, view, np.array([[0.0, 0], [300, 400]])) == pytest.approx(250)

        def render_tiles():
            renderer = create_renderer(reader)
            yield renderer.render_frame_tile(snapshot, view, placement, address)
            yield renderer.render_surface_tile(snapshot, snapshot.surfaces[0], address)

        original_tiles = list(render_tiles())
        monkeypatch.setattr(tiles, "_MAX_WHOLE_FRAME_PIXELS", 1)  # As for an orthomosaic.
        original_tiles += render_tiles()
        for tile in original_tiles:
            assert not tile.is_substitute
            assert correlate_detail(tile, wall[:, 512:1024]) > 0.8
        with pytest.raises(InputError, match="not inside the frame of 2600 × 300 px"):
            FrameService(tmp_path / "out", threading.Event()).build_reply(FrameRequest(view.pass_id, 0, (0, 0, 9, 301)))
        cv2.imwrite(str(path), 255 - wall)
        for tile in render_tiles():
            assert tile.is_substitute
            assert 0.3 < correlate_detail(tile, wall[:, 512:1024]) < 0.8


def test_tile_that_covers_a_large_region_is_made_from_the_stored_image(tmp_path, monkeypatch):
    wall, _ = generate_wall((5200, 200), ((600, 20), (700, 180)), width_px=6)  # It is stored reduced by 3.
    cv2.imwrite(str(path := tmp_path / "wall.png"), wall)
    run_command("analyze", path, "--out", tmp_path / "out")
    path.unlink()  # A tile that asks for the file is then marked as a substitute.
    monkeypatch.setattr(tiles, "_MAX_WHOLE_FRAME_PIXELS", 1)
    monkeypatch.setattr(tiles, "_MAX_REGION_PIXELS", 800 * 200)
    with closing(StoreReader(tmp_path / "out")) as reader:
        snapshot, renderer = reader.read_snapshot(), create_renderer(reader)
        (view,) = list_views(snapshot.findings[0])
        placement = FramePlacement.from_view(snapshot, snapshot.findings[0], view)
        for zoom, is_file_requested in ((0, True), (-1, False)):
            address = TileAddress(zoom, 1, 0)
            assert renderer.render_frame_tile(snapshot, view, placement, address).is_substitute == is_file_requested
            assert (
                renderer.render_surface_tile(snapshot, snapshot.surfaces[0], address).is_substitute == is_file_requested
            )


def test_video_frame_comes_from_its_file_and_otherwise_from_the_mosaic(flight_video, tmp_path):
    (path := tmp_path / "flight.mp4").write_bytes(flight_video.read_bytes())
    run_command("analyze", path, "--out", tmp_path / "out")
    frames = list(VideoFile(path).read(threading.Event()))
    with closing(StoreReader(tmp_path / "out")) as reader:
        snapshot = reader.read_snapshot()
        view = list_views(snapshot.findings[0])[0]
        arguments = snapshot, view, FramePlacement.from_view(snapshot, snapshot.findings[0], view), TileAddress(0, 0, 0)
        expected = frames[view.crack.best_frame_index].buffer.read_luma()[:, :512]
        assert correlate_detail(create_renderer(reader).render_frame_tile(*arguments), expected) > 0.9
        path.unlink()
        substitute = decode_jpeg(create_renderer(reader).render_frame_tile(*arguments).jpeg)[:360, :, 1]
    assert np.corrcoef(substitute[20:-20, 20:].ravel(), expected[20:-20, 20:].ravel())[0, 1] > 0.7
