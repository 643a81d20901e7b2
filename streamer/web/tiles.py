"""Renders the tiles of mosaics and whole frames on demand, from images that the daemon supplies."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streamer.arrays import Array, Floats
from streamer.errors import InputError
from streamer.events import Box
from streamer.exports.images import decode_jpeg, encode_jpeg
from streamer.inspection.keyframe import get_stored_size
from streamer.inspection.undistortion import undistort_image
from streamer.mapping.homography import get_corners, transform_points
from streamer.mapping.mosaic import compose_mosaic
from streamer.mapping.posed_image import PosedImage, build_viewport, compute_bounds, select_overlapping
from streamer.mapping.surface import Surface, SurfaceKeyframe
from streamer.messaging.requests import FrameRequest, KeyframeRequest, Request
from streamer.results.finding import CrackView
from streamer.results.snapshot import InspectionSnapshot
from streamer.web.frame_placement import FramePlacement

TILE_PX = 512
_MARGIN_PX = 64
"""A tile is composed with this margin, so that its exposure matches that of its neighbours."""
_BACKGROUND_BGR = 46, 38, 32
"""The same as `--stage` in dashboard.css."""
_JPEG_QUALITY = 95
_MAX_CACHED_BYTES = 400_000_000
_MAX_WHOLE_FRAME_PIXELS = 64_000_000
_MAX_REGION_PIXELS = 32_000_000
"""A tile that covers more of an orthomosaic is made from the stored image, so a whole view does not decode the file."""
_REQUEST_TIMEOUT_S, _FRAME_TIMEOUT_S = 5.0, 300.0


@dataclass(frozen=True)
class TileAddress:
    zoom: int
    """A tile has 2 ** `zoom` pixels for each unit of its plane."""
    column: int
    row: int

    @property
    def pixel_size(self) -> float:
        return 2.0**-self.zoom

    def build_viewport(self, margin_px: int = 0) -> Floats:
        """Return the homography from the plane, in which pixel centres are integers, to the tile with a margin."""
        origin_xy = (TILE_PX * np.array([self.column, self.row]) - margin_px + 0.5) * self.pixel_size - 0.5
        return build_viewport(origin_xy, self.pixel_size)


@dataclass(frozen=True)
class Tile:
    jpeg: bytes
    is_substitute: bool
    """True if an input file could not be read, so that stored images took its place."""


class TileRenderer:
    """Use it from one thread at a time."""

    def __init__(self, send_request: Callable[[Request, float], list[bytes]]) -> None:
        self._send_request = send_request
        self._cache: OrderedDict[Hashable, Array] = OrderedDict()
        self._cached_bytes = 0
        self._posed_images: tuple[Surface, list[PosedImage], Floats] | None = None
        self._is_substitute = False

    def render_surface_tile(self, snapshot: InspectionSnapshot, surface: Surface, address: TileAddress) -> Tile:
        self._is_substitute = False
        bgr = self._compose_tile(snapshot, surface, np.eye(3), address)
        return Tile(encode_jpeg(bgr, _JPEG_QUALITY), self._is_substitute)

    def render_frame_tile(
        self, snapshot: InspectionSnapshot, view: CrackView, placement: FramePlacement | None, address: TileAddress
    ) -> Tile:
        """Without the input file, as for a stream, the frame is taken from its keyframe or from the mosaic."""
        crack, side_px = view.crack, round(TILE_PX * address.pixel_size)
        left, top = address.column * side_px, address.row * side_px
        box = left, top, min(left + side_px, crack.size_wh[0]), min(top + side_px, crack.size_wh[1])
        bgr = np.full((TILE_PX, TILE_PX, 3), _BACKGROUND_BGR, np.uint8)
        if address.zoom > 0 or not (0 <= left < box[2] and 0 <= top < box[3]):
            return Tile(encode_jpeg(bgr), is_substitute=False)
        posed = placement and placement.keyframe
        has_lens = bool(posed and posed.keyframe.telemetry and posed.keyframe.telemetry.lens)
        self._is_substitute = False
        if not posed or has_lens or _needs_original_region(posed, address.pixel_size, side_px):
            request = FrameRequest(view.pass_id, crack.best_frame_index, box, address.pixel_size, crack.best_pts_s)
            if (pixels := self._fetch_image(request, _FRAME_TIMEOUT_S)) is not None:
                bgr[: pixels.shape[0], : pixels.shape[1]] = pixels
                return Tile(encode_jpeg(bgr, _JPEG_QUALITY), is_substitute=False)
            self._is_substitute = True
        if placement:
            surface = Surface(name="", keyframes=[posed]) if posed else placement.surface
            width, height = (math.ceil(extent / address.pixel_size) for extent in (box[2] - left, box[3] - top))
            composed = self._compose_tile(snapshot, surface, np.linalg.inv(placement.matrix), address)
            bgr[:height, :width] = composed[:height, :width]
        return Tile(encode_jpeg(bgr, _JPEG_QUALITY), self._is_substitute)

    def _compose_tile(
        self, snapshot: InspectionSnapshot, surface: Surface, from_surface: Floats, address: TileAddress
    ) -> Array:
        viewport, size_wh = address.build_viewport(_MARGIN_PX), (TILE_PX + 2 * _MARGIN_PX,) * 2
        corners_xy = transform_points(np.linalg.inv(viewport @ from_surface), get_corners(size_wh))
        images, bounds_xyxy = self._get_posed_images(snapshot, surface)
        selected_images = []
        for index in select_overlapping(bounds_xyxy, compute_bounds(corners_xy)):
            image = self._crop_large_image(surface.keyframes[index], images[index], corners_xy)
            selected_images.append(replace(image, matrix=from_surface @ image.matrix))
        mosaic = compose_mosaic(selected_images, viewport, size_wh)
        mosaic.bgr[~mosaic.is_seen] = _BACKGROUND_BGR
        return mosaic.bgr[_MARGIN_PX:-_MARGIN_PX, _MARGIN_PX:-_MARGIN_PX]

    def _get_posed_images(self, snapshot: InspectionSnapshot, surface: Surface) -> tuple[list[PosedImage], Floats]:
        """Return the surface's images and their bounds. Those of the last surface are cached."""
        if self._posed_images is None or self._posed_images[0] is not surface:
            images = [
                PosedImage(
                    matrix=posed.matrix,
                    size_wh=posed.keyframe.size_wh,
                    read_pixels=partial(self._read_keyframe, snapshot.store_id, posed),
                    quality_score=posed.keyframe.quality_score,
                    has_problems=bool(posed.keyframe.quality.problems),
                    ignored_regions=snapshot.passes[posed.pass_id].provenance.survey.ignore or (),
                )
                for posed in surface.keyframes
            ]
            self._posed_images = surface, images, np.array([image.bounds_xyxy for image in images])
        return self._posed_images[1:]

    def _crop_large_image(self, posed: SurfaceKeyframe, image: PosedImage, corners_xy: Floats) -> PosedImage:
        """For an orthomosaic, return only the part inside `corners_xy`, if the stored image is too coarse."""
        if math.prod(image.size_wh) <= _MAX_WHOLE_FRAME_PIXELS:
            return image
        bounds = compute_bounds(transform_points(image.inverse_matrix, corners_xy))
        side_px = max(bounds[2:] - bounds[:2])
        reduction = max(side_px / (TILE_PX + 2 * _MARGIN_PX), 1)
        left, top, right, bottom = np.clip(bounds, 0, image.size_wh * 2).astype(int).tolist()
        if not _needs_original_region(posed, reduction, side_px) or left == right or top == bottom:
            return image
        if (pixels := self._fetch_original(posed, (left, top, right, bottom), float(reduction))) is None:
            return image
        return replace(
            image,
            matrix=image.matrix @ build_viewport(np.array([-left, -top]), 1),
            size_wh=(right - left, bottom - top),
            read_pixels=lambda _max_reduction: pixels,
            ignored_regions=(),
        )

    def _read_keyframe(self, store_id: str, posed: SurfaceKeyframe, max_reduction: float) -> Array | None:
        """Return the stored image if it is fine enough, and otherwise the frame from the input file."""
        keyframe, stored_reduction = posed.keyframe, _get_stored_reduction(posed)
        # The store reuses the ids of deleted keyframes, so the id alone is not a key.
        key = store_id, posed.pass_id, keyframe.frame_index

        def read_original() -> Array | None:
            pixels = self._fetch_original(posed, (0, 0, *keyframe.size_wh), 1)
            lens = keyframe.telemetry and keyframe.telemetry.lens
            return undistort_image(pixels, lens) if pixels is not None and lens else pixels

        def read_stored(reduction: int) -> Array | None:
            return self._fetch_image(KeyframeRequest(posed.id), _REQUEST_TIMEOUT_S, reduction)

        needs_original = stored_reduction > 1.25 * max(max_reduction, 1)
        can_read_original = math.prod(keyframe.size_wh) <= _MAX_WHOLE_FRAME_PIXELS
        if needs_original and can_read_original and (pixels := self._get_cached(key, read_original)) is not None:
            return pixels
        reduction = 2 ** min(max(math.floor(math.log2(max_reduction / stored_reduction)), 0), 3)
        return self._get_cached((*key, reduction), partial(read_stored, reduction))

    def _fetch_original(self, posed: SurfaceKeyframe, box: Box, reduction: float) -> Array | None:
        request = FrameRequest(posed.pass_id, posed.keyframe.frame_index, box, reduction, posed.keyframe.pts_s)
        pixels = self._fetch_image(request, _FRAME_TIMEOUT_S)
        self._is_substitute |= pixels is None
        return pixels

    def _fetch_image(self, request: Request, timeout_s: float, reduction: int = 1) -> Array | None:
        """Return None if the daemon does not have the image. Raises `TimeoutError`."""
        with suppress(InputError):
            return decode_jpeg(self._send_request(request, timeout_s)[1], reduction)
        return None

    def _get_cached(self, key: Hashable, read_pixels: Callable[[], Array | None]) -> Array | None:
        if key not in self._cache:
            if (pixels := read_pixels()) is None:
                return None
            self._cache[key] = pixels
            self._cached_bytes += pixels.nbytes
        self._cache.move_to_end(key)
        while self._cached_bytes > _MAX_CACHED_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return self._cache[key]


def _needs_original_region(posed: SurfaceKeyframe, reduction: float, side_px: float) -> bool:
    """Return whether to read a square of the frame, which is shown reduced by `reduction`, from the input file."""
    pixel_count = math.prod(min(side_px, frame_side_px) for frame_side_px in posed.keyframe.size_wh)
    return _get_stored_reduction(posed) > reduction and pixel_count <= _MAX_REGION_PIXELS


def _get_stored_reduction(posed: SurfaceKeyframe) -> int:
    size_wh = posed.keyframe.size_wh
    return round(max(size_wh) / max(get_stored_size(size_wh)))
