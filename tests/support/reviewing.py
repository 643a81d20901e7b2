"""A wall with known cracks, and a review service on its results."""

import uuid
from contextlib import closing, contextmanager
from functools import cache

import cv2
import numpy as np
from msgspec.json import encode

import streamer
from streamer.mapping.homography import transform_points
from streamer.messaging.requests import decode_request
from streamer.review.service import ReviewService
from streamer.store.reader import StoreReader
from streamer.store.store import Store
from tests.support.images import generate_wall

WALL_WH, PHOTO_WIDTH_PX, PHOTO_LEFTS_PX = (720, 480), 600, {"a.png": 0, "b.png": 120}
MM_PER_PX, CRACK_WIDTH_PX = 0.1, 6
CRACKS = {
    "top": ((150, 60), (570, 60)),
    "left": ((150, 200), (290, 200)),
    "right": ((430, 200), (570, 200)),
    "missed": ((150, 410), (570, 410)),
}
"""Each photo shows all of them. The analysis ignores the region of the last."""
SURVEY = "survey.ignore = [[0, 0.7, 1, 1]]"


@cache
def generate_wall_image():
    return generate_wall(WALL_WH, *CRACKS.values(), width_px=CRACK_WIDTH_PX, seed=5)


def write_photo(directory, name):
    directory.mkdir(exist_ok=True)
    left = PHOTO_LEFTS_PX[name]
    cv2.imwrite(str(directory / name), generate_wall_image()[0][:, left : left + PHOTO_WIDTH_PX])
    return directory / name


def analyse_inputs(paths, output_directory, mm_per_px=MM_PER_PX, survey=SURVEY):
    config_path = output_directory.with_name("site.toml")
    config_path.write_text(survey)
    return streamer.analyze(paths, out=output_directory, mm_per_px=mm_per_px, config=config_path)


def read_snapshot(directory):
    with closing(StoreReader(directory)) as reader:
        return reader.read_snapshot()


def locate_photo(snapshot):
    """Return a keyframe of one of the photos, and that photo's left edge on the wall."""
    posed = snapshot.surfaces[0].keyframes[0]
    return posed, PHOTO_LEFTS_PX[snapshot.passes[posed.pass_id].name]


def name_findings(snapshot):
    """Name each finding after the cracks whose ends it reaches. One end alone is named as in `top:0`."""
    posed, left = locate_photo(snapshot)
    findings = {}
    for finding in snapshot.findings:
        points_xy = np.concatenate([geometry.samples["xy"] for geometry in finding.geometries])
        points_xy = transform_points(np.linalg.inv(posed.matrix), points_xy) + np.array([left, 0])
        names = []
        for name, ends in CRACKS.items():
            indices = [index for index, end in enumerate(ends) if np.hypot(*(points_xy - end).T).min() < 45]
            names += [name] if len(indices) == 2 else [f"{name}:{index}" for index in indices]
        assert "+".join(names) not in findings
        findings["+".join(names)] = finding
    return findings


class ReviewClient:
    def __init__(self, store):
        self.store, self.directory = store, store.path.parent
        self.service = ReviewService(store.reader, lambda records: store.commit_records(records))

    def send(self, request_type, reviewer="Ann", request_id=None, **fields):
        """The request is encoded and decoded, as on the socket."""
        body = {"type": request_type, "reviewer": reviewer, "request_id": request_id or uuid.uuid4().hex}
        return self.service.perform_action(decode_request(encode(body | fields)))

    def edit(self, *names, **fields):
        return self.send("edit", finding_ids=self.list_ids(*names), **fields)

    def merge(self, *names, **fields):
        return self.send("merge", finding_ids=self.list_ids(*names), **fields)

    def split(self, name, wall_points, **fields):
        posed, left = locate_photo(read_snapshot(self.directory))
        points = [(x - left, y) for x, y in wall_points]
        return self.send("split", finding_id=self.list_ids(name)[0], keyframe_id=posed.id, points=points, **fields)

    def draw(self, wall_points, **fields):
        posed, left = locate_photo(read_snapshot(self.directory))
        return self.send("draw", keyframe_id=posed.id, centreline=[[(x - left, y) for x, y in wall_points]], **fields)

    def list_ids(self, *names):
        findings = self.read_findings()
        return [findings[name].crack.id for name in names]

    def read_findings(self):
        """Read the store independently of the service."""
        return name_findings(read_snapshot(self.directory))


@contextmanager
def open_review_client(directory):
    with closing(Store(directory)) as store:
        yield ReviewClient(store)
