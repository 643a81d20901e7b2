"""The HTTP routes of one daemon's images: evidence crops, whole frames and mosaics."""

import asyncio
from collections.abc import Callable
from typing import Annotated

import msgspec
import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from streamer.errors import InputError
from streamer.events import Polyline
from streamer.exports.images import build_data_url
from streamer.inspection.evidence import Evidence
from streamer.mapping.surface import Surface
from streamer.messaging.requests import EvidenceReply, EvidenceRequest
from streamer.results.finding import CrackView, Finding
from streamer.results.snapshot import InspectionSnapshot
from streamer.web.daemon_client import DaemonClient
from streamer.web.frame_placement import FramePlacement, measure_length_mm
from streamer.web.image_models import build_frame_model, build_mosaic_model, find_view, list_views
from streamer.web.responses import IMMUTABLE_HEADERS, NO_STORE_HEADERS, make_json_response
from streamer.web.thumbnails import render_thumbnail
from streamer.web.tiles import Tile, TileAddress, TileRenderer
from streamer.web.view_models import list_detail_fields

_REQUEST_TIMEOUT_S = 5.0
_SUBSTITUTE_HEADERS = NO_STORE_HEADERS | {"X-Substitute-Image": "1"}

type _TileIndex = Annotated[int, msgspec.Meta(ge=-(2**24), le=2**24)]


class _TileQuery(msgspec.Struct):
    zoom: Annotated[int, msgspec.Meta(ge=-24, le=8)]
    column: _TileIndex
    row: _TileIndex


class ImageRoutes:
    def __init__(self, client: DaemonClient) -> None:
        self._client, self._renderer = client, TileRenderer(client.send_request)
        self._renderer_lock = asyncio.Lock()

    def list_routes(self) -> list[Route]:
        return [
            Route("/thumbnails/{evidence_id}", self._get_thumbnail),
            Route("/evidence/{evidence_id}", self._get_evidence),
            Route("/findings/{finding_id}/fields", self._get_fields),
            Route("/findings/{finding_id}/frame", self._get_frame),
            Route("/findings/{finding_id}/tile", self._get_frame_tile),
            Route("/findings/{finding_id}/length", self._get_length),
            Route("/surfaces/{name}/mosaic", self._get_mosaic),
            Route("/surfaces/{name}/tile", self._get_mosaic_tile),
        ]

    def _get_thumbnail(self, request: Request) -> Response:
        return Response(
            render_thumbnail(self._fetch_evidence(request)), headers=IMMUTABLE_HEADERS, media_type="image/jpeg"
        )

    def _get_evidence(self, request: Request) -> Response:
        crop = self._fetch_evidence(request)
        model = {"image_url": build_data_url(crop.jpeg), "bbox_xyxy": crop.bbox_xyxy, "outline": crop.outline}
        return make_json_response(model, IMMUTABLE_HEADERS)

    def _get_frame(self, request: Request) -> Response:
        """`view_id` is only a preference, since a crack may be clicked in a frame that is not one of its views."""
        finding, query = self._find_finding(request), request.query_params
        view = find_view(finding, query.get("view_id")) or list_views(finding)[0]
        snapshot = self._client.replica.get_snapshot()
        return make_json_response(build_frame_model(snapshot, finding, view, query.get("cached_view_id")))

    def _get_fields(self, request: Request) -> Response:
        return make_json_response(list_detail_fields(self._find_finding(request), self._client.replica.units))

    def _get_length(self, request: Request) -> Response:
        snapshot, finding, view = self._find_view(request)
        points_xy = np.reshape(msgspec.json.decode(request.query_params.get("points", ""), type=Polyline), (-1, 2))
        return make_json_response(measure_length_mm(FramePlacement.from_view(snapshot, finding, view), view, points_xy))

    def _get_mosaic(self, request: Request) -> Response:
        return make_json_response(build_mosaic_model(*self._find_surface(request)))

    async def _get_frame_tile(self, request: Request) -> Response:
        def render_tile(address: TileAddress) -> Tile:
            snapshot, finding, view = self._find_view(request)
            placement = FramePlacement.from_view(snapshot, finding, view)
            return self._renderer.render_frame_tile(snapshot, view, placement, address)

        return await self._respond_with_tile(request, render_tile)

    async def _get_mosaic_tile(self, request: Request) -> Response:
        return await self._respond_with_tile(
            request, lambda address: self._renderer.render_surface_tile(*self._find_surface(request), address)
        )

    async def _respond_with_tile(self, request: Request, render_tile: Callable[[TileAddress], Tile]) -> Response:
        query = msgspec.convert(dict(request.query_params), _TileQuery, strict=False)
        async with self._renderer_lock:
            tile = await run_in_threadpool(render_tile, TileAddress(query.zoom, query.column, query.row))
        headers = _SUBSTITUTE_HEADERS if tile.is_substitute else IMMUTABLE_HEADERS
        return Response(tile.jpeg, headers=headers, media_type="image/jpeg")

    def _fetch_evidence(self, request: Request) -> Evidence:
        body, jpeg = self._client.send_request(EvidenceRequest(request.path_params["evidence_id"]), _REQUEST_TIMEOUT_S)
        reply = msgspec.json.decode(body, type=EvidenceReply)
        return Evidence(reply.id, reply.bbox_xyxy, reply.outline, jpeg)

    def _find_finding(self, request: Request) -> Finding:
        if (finding := self._client.replica.get_finding(request.path_params["finding_id"])) is None:
            raise InputError("this finding no longer exists")
        return finding

    def _find_view(self, request: Request) -> tuple[InspectionSnapshot, Finding, CrackView]:
        finding = self._find_finding(request)
        if (view := find_view(finding, request.query_params.get("view_id"))) is None:
            raise InputError("this view no longer exists")
        return self._client.replica.get_snapshot(), finding, view

    def _find_surface(self, request: Request) -> tuple[InspectionSnapshot, Surface]:
        snapshot = self._client.replica.get_snapshot()
        for surface in snapshot.surfaces:
            if surface.name == request.path_params["name"]:
                return snapshot, surface
        raise InputError("this surface no longer exists")
