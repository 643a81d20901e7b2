"""Measures the pipeline's speed on one video."""

import threading
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from statistics import median

from streamer.config import SurveyConfig
from streamer.detection.detector import Detector
from streamer.events import FrameEvent
from streamer.messaging.publisher import Publisher
from streamer.pipeline.pipeline import Pipeline
from streamer.pipeline.processor import FrameProcessor
from streamer.pipeline.session import SourceSpec
from streamer.sources.decoder import Decoder
from streamer.sources.source import Frame
from streamer.sources.video import VideoFile
from streamer.timing import StageTimer

_STAGE_FRAME_COUNT = 120
"""The number of frames over which the stage durations are averaged."""
_WARM_UP_FRAME_COUNT = 20
"""The inference engines initialise for a frame size during its first frames."""


@dataclass(frozen=True)
class BenchmarkResult:
    frame_count: int
    size_wh: tuple[int, int]
    windows_per_frame: float
    decode_fps: float
    pipeline_fps: float
    stage_durations_ms: dict[str, float]
    detected_fraction: float
    """The fraction of frames on which the detector ran."""


def run_benchmark(video: VideoFile, detector: Detector, round_count: int) -> BenchmarkResult:
    stop_event = threading.Event()
    decode_rates, pipeline_rates = [], []
    with closing(Publisher("tcp://127.0.0.1:*", stop_event)) as publisher:
        stage_durations_ms, detected_fraction = _measure_stage_durations(video, detector, publisher)
        # The two measurements alternate, so that drift in the machine's speed affects both equally.
        for _ in range(round_count):
            decode_rates.append(measure_decode_rate(video))
            start_s, frame_count, window_count = time.perf_counter(), 0, 0
            pipeline = Pipeline(detector, stop_event)
            pipeline.add_sources([SourceSpec("bench", video)])
            for output in pipeline.iter_outputs():
                publisher.publish_event(output.event)
                if isinstance(output.event, FrameEvent):
                    frame_count += 1
                    window_count += len(output.event.windows)
                    size_wh = output.event.size_wh
            pipeline_rates.append(frame_count / (time.perf_counter() - start_s))
    return BenchmarkResult(
        frame_count=frame_count,
        size_wh=size_wh,
        windows_per_frame=window_count / frame_count,
        decode_fps=median(decode_rates),
        pipeline_fps=median(pipeline_rates),
        stage_durations_ms=stage_durations_ms,
        detected_fraction=detected_fraction,
    )


def measure_decode_rate(video: VideoFile) -> float:
    """Return FFmpeg's frames per second on all cores, with no processing of the frames."""
    start_s = time.perf_counter()
    with video.open_container() as container:
        decoder = Decoder(container, video.location)
        decoder.stream.codec_context.thread_count = 0
        frame_count = sum(1 for packet in container.demux(decoder.stream) for _ in decoder.decode_packet(packet))
    return frame_count / (time.perf_counter() - start_s)


def _measure_stage_durations(
    video: VideoFile, detector: Detector, publisher: Publisher
) -> tuple[dict[str, float], float]:
    """Return each stage's mean duration in milliseconds, and the fraction of frames on which the detector ran."""
    processor, timer = FrameProcessor("bench", SurveyConfig(), detector), StageTimer()
    frame_count = detected_count = 0
    timer.durations_s["decode"] = _measure_decode_cpu_s(video)
    for frame in islice(video.read(threading.Event()), _STAGE_FRAME_COUNT):
        if not isinstance(frame, Frame):
            continue
        if frame.index == 0:
            for _ in range(_WARM_UP_FRAME_COUNT):
                detector.detect(
                    frame.buffer.read_bgr() if detector.models.reads_colour else frame.buffer.read_luma(), fast=True
                )
        preprocessed = processor.schedule_frame(frame)()
        result = processor.process_frame(preprocessed)
        processor.pop_outputs()
        preprocessed.timer.end_stage("inspection")
        frame_count += 1
        detected_count += not result.is_propagated
        for stage, duration_s in preprocessed.timer.durations_s.items():
            timer.durations_s[stage] += duration_s
        timer.restart_stage()
        publisher.publish_event(result.build_event("bench"))
        timer.end_stage("publish")
    frame_count = max(frame_count, 1)
    stages = sorted(timer.durations_s, key=lambda stage: stage in ("inspection", "publish"))
    return {stage: 1000 * timer.durations_s[stage] / frame_count for stage in stages}, detected_count / frame_count


def _measure_decode_cpu_s(video: VideoFile) -> float:
    """Wall time would be too low, because the decoder's threads keep running while other stages are timed."""
    start_s = time.process_time()
    deque(islice(video.read(threading.Event()), _STAGE_FRAME_COUNT), maxlen=0)
    return time.process_time() - start_s
