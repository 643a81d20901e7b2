"""Writes a store with known outlines, without running the detector."""

import uuid
from contextlib import closing

import cv2
import numpy as np
from msgspec.structs import replace

from streamer.config import SurveyConfig
from streamer.detection.detections import trace_polygons
from streamer.detection.models import ModelRepository
from streamer.events import StatusEvent
from streamer.inspection.evidence import Evidence
from streamer.results.flight_path import Waypoint
from streamer.results.provenance import Provenance
from streamer.sources.photo import PhotoFile, read_photo_bgr
from streamer.store.catalog import InputCatalog
from streamer.store.store import EventRecord, LastFrameRecord, Store
from tests.support.events import make_crack

SIZE_WH = 320, 240


def draw_line_mask(start_xy, end_xy):
    return cv2.line(np.zeros(SIZE_WH[::-1], np.uint8), start_xy, end_xy, 255, 3)


def store_photo(output_directory, path, masks, *crack_fields):
    """Store a complete pass with one crack for each mask, and return the crack events."""
    catalog, image, source = InputCatalog([]), read_photo_bgr(path), uuid.uuid4().hex
    file = catalog.identify_file(catalog.hash_file(PhotoFile(path), path.relative_to(path.parent)))
    provenance = replace(Provenance.from_models(ModelRepository.load(), SurveyConfig()), file=file)
    status = StatusEvent(source=source, state="connecting", location=str(path))
    crack_records = []
    for index, mask in enumerate(masks):
        x, y, width, height = cv2.boundingRect(mask)
        left, top, right, bottom = np.clip([x - 20, y - 20, x + width + 20, y + height + 20], 0, SIZE_WH * 2).tolist()
        fields = {"source": source, "size_wh": SIZE_WH, "bbox_xyxy": (x, y, x + width, y + height)}
        crack = make_crack(str(uuid.uuid4()), **fields | (crack_fields[index] if crack_fields else {}))
        outline = [polygon.tolist() for polygon in trace_polygons(mask, (0, 0))]
        jpeg = cv2.imencode(".jpg", image[top:bottom, left:right])[1].tobytes()
        crack_records.append(EventRecord(crack, Evidence(crack.evidence_id, (left, top, right, bottom), outline, jpeg)))
    last_frame = Waypoint(frame_index=0, pts_s=None, captured_at=None, position=None, size_wh=SIZE_WH)
    with closing(Store(output_directory)) as store:
        store.commit_records([EventRecord(status, provenance=provenance), *crack_records])
        store.commit_records(
            [LastFrameRecord(source, last_frame), EventRecord(replace(status, state="ended", frames_analysed=1))]
        )
    return [record.event for record in crack_records]


def write_noise_photo(path, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8), np.uint8)
    cv2.imwrite(str(path), cv2.resize(coarse, SIZE_WH, interpolation=cv2.INTER_LINEAR))
    return path
