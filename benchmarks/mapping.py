"""Measures mapping on generated surveys: accuracy, false merges, cost, and growth with the number of photos.

    python benchmarks/mapping.py accuracy TEXTURES... [--cracked IMAGES...] [--seed N] [--cache DIR]
    python benchmarks/mapping.py piers
    python benchmarks/mapping.py pier-videos
    python benchmarks/mapping.py unrelated TEXTURES...
    python benchmarks/mapping.py video-cost [--video CLIP]
    python benchmarks/mapping.py photo-cost
    python benchmarks/mapping.py scaling [--counts 100 1000]

Times are CPU times of this process.
"""

import argparse
import math
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import av
import cv2
import numpy as np
from numpy.random import Generator

from streamer.arrays import Floats, Gray
from streamer.config import SurveyConfig
from streamer.detection.detector import Detector
from streamer.exports.mosaics import write_mosaics
from streamer.inference.factory import DetectorFactory
from streamer.inspection.keyframe_selector import KeyframeSelector
from streamer.pipeline.pipeline import Pipeline
from streamer.pipeline.session import SourceSpec
from streamer.pipeline.writer import EventWriter
from streamer.results.layout import SURFACES_DIRECTORY
from streamer.results.snapshot import InspectionSnapshot
from streamer.sources.discovery import create_file_source
from streamer.sources.photo import read_photo_luma
from streamer.store.reader import StoreReader
from streamer.store.registration_cache import REGISTRATION_FILE
from streamer.store.store import Store
from streamer.synthetic.noise import generate_fractal_noise
from streamer.synthetic.surfaces import generate_concrete
from streamer.synthetic.survey import Pier, SurveyCamera, add_cracks, generate_brickwork

WALL_WH, CAMERA = (2048, 1536), SurveyCamera((960, 720), 1100)
OVERLAP, MAX_TILT_DEG, MAX_BLUR_PX = 0.55, 15, 4
PIERS = {"wide cylinder": (360, 8000), "narrow cylinder": (360, 4000), "octagon": (8, 5600), "square": (4, 5600)}
"""The number of faces, and the perimeter in pixels."""
MIN_ORBIT_PHOTO_COUNT = 16
ORBIT_VIDEO_DEG, ORBIT_STEP_PX = 390, 24
SURVEY = SurveyConfig(mm_per_px=0.25)

type ImageWriter = Callable[[Path, Iterable[Gray]], Iterator[Path]]
type Survey = tuple[str, Gray, Iterable[Gray]]
"""A name, the whole wall as one image, and views of that wall."""


@cache
def get_detector() -> Detector:
    return DetectorFactory(None, "cpu").open_detector()


def write_photos(directory: Path, photos: Iterable[Gray]) -> Iterator[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    for index, photo in enumerate(photos):
        cv2.imwrite(str(path := directory / f"{index:04}.jpg"), photo, (cv2.IMWRITE_JPEG_QUALITY, 90))
        yield path


def analyse_files(directory: Path, paths: Iterable[Path]) -> float:
    """Write a store, unless `directory` has one. Return the time that this took, without generating `paths`."""
    if (directory / "store.sqlite3").exists():
        return math.nan
    specs = [SourceSpec(path.stem, create_file_source(path), SURVEY) for path in paths]
    pipeline, start_s = Pipeline(get_detector(), threading.Event()), time.process_time()
    pipeline.add_sequential_sources(specs)
    with closing(Store(directory)) as store, closing(EventWriter(store, retry_failed_commits=False)) as writer:
        for output in pipeline.iter_outputs():
            writer.submit_output(output)
        writer.finish_run()
    return time.process_time() - start_s


def write_video(directory: Path, frames: Iterable[Gray]) -> Iterator[Path]:
    directory.mkdir(parents=True, exist_ok=True)
    with av.open(str(path := directory / "video.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"crf": "20", "preset": "ultrafast"})
        for index, frame in enumerate(frames):
            if not index:
                stream.codec_context.height, stream.codec_context.width = frame.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="gray")))
        container.mux(stream.encode(None))
    yield path


def map_store(directory: Path) -> tuple[InspectionSnapshot, float]:
    (directory / REGISTRATION_FILE).unlink(missing_ok=True)
    start_s = time.process_time()
    with closing(StoreReader(directory)) as reader:
        return reader.read_snapshot(), time.process_time() - start_s


def map_images(directory: Path, images: Iterable[Gray], write_images: ImageWriter = write_photos) -> InspectionSnapshot:
    analyse_files(directory, write_images(directory / "inputs", images))
    return map_store(directory)[0]


def load_surface(path: Path, rng: Generator, size_wh: tuple[int, int]) -> Floats:
    """Enlarge a texture to cover `size_wh`, and add the fine grain that a real photo of that size would have."""
    texture = read_photo_luma(path)
    zoom = max(np.divide(size_wh, texture.shape[::-1]))
    surface = cv2.resize(texture, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)[: size_wh[1], : size_wh[0]]
    return np.asarray(surface * (140 / surface.mean()).astype(np.float32) + 2 * generate_fractal_noise(rng, size_wh, 4))


def list_surfaces(textures: list[Path]) -> dict[str, Callable[[Generator, tuple[int, int]], Floats]]:
    return {
        "concrete": partial(generate_concrete, roughness=0.35),
        "brick": generate_brickwork,
        "blank": lambda rng, size_wh: 170 + 1.5 * generate_fractal_noise(rng, size_wh, 12, 0.8),
        **{path.stem: partial(load_surface, path) for path in textures},
    }


def iter_survey_photos(rng: Generator, wall: Gray) -> Iterator[Gray]:
    for homography in CAMERA.iter_grid_homographies(rng, wall.shape[::-1], OVERLAP, MAX_TILT_DEG):
        yield CAMERA.render_photo(rng, wall, homography, MAX_BLUR_PX)


def print_accuracy(directory: Path, surveys: Iterable[Survey], write_images: ImageWriter = write_photos) -> None:
    print("| Surface | Files | Surfaces | Views | Findings | Whole image | Length error |\n" + "|---" * 7 + "|")
    totals = np.zeros((2, 2))
    for name, wall, images in surveys:
        whole = map_images(directory / f"{name}-whole", [wall])
        survey = map_images(directory / name, images, write_images)
        results = np.array(
            [
                (len(item.findings), sum(finding.crack.length_mm or 0 for finding in item.findings))
                for item in (survey, whole)
            ]
        )
        totals += results
        view_count = sum(len(finding.list_views()) for finding in survey.findings) + len(survey.unconfirmed_views)
        print(
            f"| {name} | {len(survey.passes)} | {len(survey.surfaces)} | {view_count} | {results[0, 0]:.0f} "
            f"| {results[1, 0]:.0f} | {(results[0, 1] - results[1, 1]) / max(results[1, 1], 1):+.1%} |",
            flush=True,
        )
    print(f"| All | | | | {totals[0, 0]:.0f} | {totals[1, 0]:.0f} | {totals[0, 1] / totals[1, 1] - 1:+.1%} |")


def measure_accuracy(directory: Path, arguments: argparse.Namespace) -> None:
    def iter_surveys() -> Iterator[Survey]:
        generators = list_surfaces(arguments.textures)
        cracked_generators = {path.stem: partial(load_surface, path) for path in arguments.cracked}
        for index, (name, generate_surface) in enumerate((generators | cracked_generators).items()):
            rng = np.random.default_rng([arguments.seed, index])
            surface = generate_surface(rng, WALL_WH)
            wall = add_cracks(rng, surface, (3, 2)) if name in generators else np.clip(surface, 0, 255).astype(np.uint8)
            yield name, wall, iter_survey_photos(rng, wall)

    print_accuracy(directory, iter_surveys())


def iter_pier_surveys(seed: int, iter_views: Callable[[Generator, Pier], Iterator[Gray]]) -> Iterator[Survey]:
    for index, (name, (face_count, perimeter_px)) in enumerate(PIERS.items()):
        rng = np.random.default_rng([seed, index])
        wall = add_cracks(rng, generate_concrete(rng, (perimeter_px, 720), 0.35), (perimeter_px // 800, 1))
        yield name, wall, iter_views(rng, Pier(wall, face_count))


def measure_piers(directory: Path, arguments: argparse.Namespace) -> None:
    def iter_photos(rng: Generator, pier: Pier) -> Iterator[Gray]:
        """Fly one orbit, with the overlap of a flat wall."""
        photo_count = max(round(pier.wall.shape[1] / (CAMERA.size_wh[0] * (1 - OVERLAP))), MIN_ORBIT_PHOTO_COUNT)
        for azimuth_deg in 360 * (np.arange(photo_count) + rng.uniform(-0.15, 0.15, photo_count)) / photo_count:
            view = pier.render_view(CAMERA, azimuth_deg, len(pier.wall) / 2 + rng.uniform(-30, 30))
            yield CAMERA.render_photo(rng, view, np.eye(3), MAX_BLUR_PX)

    print_accuracy(directory, iter_pier_surveys(arguments.seed, iter_photos))


def measure_pier_videos(directory: Path, arguments: argparse.Namespace) -> None:
    def iter_frames(rng: Generator, pier: Pier) -> Iterator[Gray]:
        """Fly a little more than one orbit, so that the first cracks return."""
        for azimuth_deg in rng.uniform(0, 360) + np.arange(
            0, ORBIT_VIDEO_DEG, 360 * ORBIT_STEP_PX / pier.wall.shape[1]
        ):
            yield pier.render_view(CAMERA, azimuth_deg, len(pier.wall) / 2)

    print_accuracy(directory, iter_pier_surveys(arguments.seed, iter_frames), write_video)


def measure_false_merges(directory: Path, arguments: argparse.Namespace) -> None:
    """The surfaces repeat, with other cracks. Bricks and blank walls also repeat with the same crack."""

    def iter_photos() -> Iterator[Gray]:
        for index, (name, generate_surface) in enumerate(islice(cycle(list_surfaces(arguments.textures).items()), 50)):
            rng = np.random.default_rng([arguments.seed, index])
            crack_rng = np.random.default_rng(arguments.seed) if name in ("brick", "blank") else rng
            wall = add_cracks(crack_rng, generate_surface(rng, (1100, 850)), (1, 1))
            homography = CAMERA.compute_homography(np.array([550, 425]), rng.uniform(-4, 4, 3))
            yield CAMERA.render_photo(rng, wall, homography, MAX_BLUR_PX)

    snapshot = map_images(directory / "unrelated", iter_photos())
    merged_count = sum(len({view.pass_id for view in finding.list_views()}) > 1 for finding in snapshot.findings)
    print(
        f"{len(snapshot.passes)} photos: {len(snapshot.surfaces)} surfaces, {len(snapshot.findings)} findings, "
        f"{merged_count} false merges, {len(snapshot.unconfirmed_views)} unconfirmed"
    )


def iter_pan_frames(wall: Gray, camera: SurveyCamera, frame_count: int) -> Iterator[Gray]:
    """Fly along the wall and back, lower down, so that the second leg overlaps the first."""
    margin_px = 0.55 * camera.size_wh[0]
    for progress in np.linspace(0, 1, frame_count):
        x = margin_px + (wall.shape[1] - 2 * margin_px) * (1 - abs(2 * progress - 1))
        y = camera.size_wh[1] * (0.55 + 0.4 * np.clip(10 * progress - 4.5, 0, 1))
        homography = camera.compute_homography(np.array([x, y]), np.zeros(3))
        yield np.asarray(cv2.warpPerspective(wall, homography, camera.size_wh), np.uint8)


def measure_times_s(directory: Path, paths: list[Path]) -> dict[str, float]:
    """Return the time of the analysis alone, and those of the three steps that mapping adds to it."""
    keyframe_times_s, add_frame = [], KeyframeSelector.add_frame

    def add_timed_frame(*frame_arguments: Any) -> bool:
        start_s = time.thread_time()
        is_keyframe = add_frame(*frame_arguments)
        keyframe_times_s.append(time.thread_time() - start_s)
        return is_keyframe

    with patch.object(KeyframeSelector, "add_frame", add_timed_frame):
        analysis_s = analyse_files(directory, paths)
    snapshot, registration_s = map_store(directory)
    shutil.rmtree(directory / SURFACES_DIRECTORY, ignore_errors=True)
    start_s = time.process_time()
    with closing(StoreReader(directory)) as reader:
        write_mosaics(snapshot, reader)
    return {
        "analysis": analysis_s - sum(keyframe_times_s),
        "keyframes": sum(keyframe_times_s),
        "registration and union": registration_s,
        "mosaics": time.process_time() - start_s,
    }


def format_times(times_s: dict[str, float], count: int = 1) -> str:
    return ", ".join(f"{name} {time_s / count:.2f} s" for name, time_s in times_s.items())


def measure_video_cost(directory: Path, arguments: argparse.Namespace) -> None:
    if not (path := arguments.video):
        rng = np.random.default_rng(arguments.seed)
        wall = add_cracks(rng, generate_concrete(rng, (6000, 1700), 0.35), (5, 1))
        (path,) = write_video(directory / "pan", iter_pan_frames(wall, SurveyCamera((1920, 1080), 1600), 450))
    times_s, start_s = measure_times_s(directory / "video", [path]), time.process_time()
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        frame_count = sum(1 for _ in container.decode(video=0))
    decoding_s, mapping_s = time.process_time() - start_s, sum(times_s.values()) - times_s["analysis"]
    print(f"{frame_count} frames: decoding alone {decoding_s:.2f} s, {format_times(times_s)}")
    print(f"mapping: {mapping_s / times_s['analysis']:.0%} of the analysis, {mapping_s / decoding_s:.0%} of decoding")


def measure_photo_cost(directory: Path, arguments: argparse.Namespace) -> None:
    rng, camera = np.random.default_rng(arguments.seed), SurveyCamera((5472, 3648), 4800)
    wall = cv2.resize(add_cracks(rng, generate_concrete(rng, (3000, 2200), 0.35), (3, 2)), None, fx=3, fy=3)
    homographies = camera.iter_grid_homographies(rng, wall.shape[::-1], OVERLAP, MAX_TILT_DEG)
    paths = list(write_photos(directory / "large", (camera.render_photo(rng, wall, item) for item in homographies)))
    print(f"each of {len(paths)} 20 MP photos: {format_times(measure_times_s(directory / 'large', paths), len(paths))}")


def measure_scaling(directory: Path, arguments: argparse.Namespace) -> None:
    """The photos are small and have no telemetry, so the search for overlaps has its largest share of the time."""
    camera = SurveyCamera((400, 300), 450)
    for count in arguments.counts:
        rng, row_count = np.random.default_rng(arguments.seed), round(math.sqrt(count))
        wall_wh = 320 + 200 * (math.ceil(count / row_count) - 1), 240 + 150 * (row_count - 1)
        wall = add_cracks(rng, generate_concrete(rng, wall_wh, 0.35), (row_count // 2, row_count // 2))
        homographies = islice(camera.iter_grid_homographies(rng, wall_wh, 0.5, MAX_TILT_DEG), count)
        photos = (camera.render_photo(rng, wall, homography) for homography in homographies)
        analyse_files(output := directory / f"scaling-{count}", write_photos(output / "photos", photos))
        snapshot, mapping_s = map_store(output)
        print(
            f"{len(snapshot.passes)} photos: {len(snapshot.surfaces)} surfaces, {len(snapshot.findings)} findings of "
            f"{(row_count // 2) ** 2} cracks, mapping {mapping_s:.1f} s",
            flush=True,
        )


def main() -> None:
    measures = {
        "accuracy": measure_accuracy,
        "piers": measure_piers,
        "pier-videos": measure_pier_videos,
        "unrelated": measure_false_merges,
        "video-cost": measure_video_cost,
        "photo-cost": measure_photo_cost,
        "scaling": measure_scaling,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("textures", nargs="*", type=Path, help="crack-free images, on which cracks are drawn")
    parser.add_argument("--cracked", nargs="*", type=Path, default=[], help="images with real cracks")
    parser.add_argument("--video", type=Path, help="a clip to use instead of the generated one")
    parser.add_argument("--counts", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache", type=Path, help="keep the photos and stores here, and repeat only the mapping")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    with TemporaryDirectory() as temporary_directory:
        measures[arguments.measure](arguments.cache or Path(temporary_directory), arguments)


if __name__ == "__main__":
    main()
