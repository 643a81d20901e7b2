"""Compares findings with the ground truth of synthetic H.264 flights over real textures.

    python benchmarks/findings.py TEXTURES... [--cache DIR] [--seed N] [--models DIR]

The benchmark is single-threaded. Its timing is valid only on an otherwise idle core.
"""

import argparse
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from streamer.config import SurveyConfig
from streamer.detection.detector import Detector
from streamer.events import CrackEvent
from streamer.pipeline.processor import FrameProcessor
from streamer.sources.photo import read_photo_luma
from streamer.sources.source import Frame
from streamer.sources.video import VideoFile
from streamer.synthetic.scenarios import MANOEUVRES, Manoeuvre, Scenario, generate_scenario
from streamer.synthetic.trajectories import FRAME_RATE

HD, FULL_HD = (1280, 720), (1920, 1080)
SCENARIO_PARAMETERS: list[tuple[Manoeuvre, tuple[int, int], bool]] = [
    *[(manoeuvre, HD, True) for manoeuvre in MANOEUVRES],
    *[(manoeuvre, FULL_HD, True) for manoeuvre in MANOEUVRES if manoeuvre != "loop"],
    *[(manoeuvre, HD, False) for manoeuvre in MANOEUVRES * 2 if manoeuvre not in ("loop", "long")],
]
"""The (manoeuvre, size_wh, has_cracks) of each flight."""


@dataclass
class FindingCounts:
    counts: Counter[str] = field(default_factory=Counter)
    length_errors: list[float] = field(default_factory=list)
    width_errors_px: list[float] = field(default_factory=list)
    graded_errors_px: list[float] = field(default_factory=list)
    true_widths_px: list[float] = field(default_factory=list)
    inspection_s: float = 0

    def add_scenario(self, scenario: Scenario, events: list[CrackEvent]) -> None:
        end_events = [event for event in events if event.state == "end"]
        matches = {event.id: scenario.match_crack(event.centreline, event.best_frame_index) for event in end_events}
        findings = [event for event in end_events if not event.merged_into]
        self.counts["cracks"] += len(scenario.cracks)
        self.counts["ids"] += sum(crack is not None for crack in matches.values())
        false_positive_key = "false positives" if scenario.cracks else "crack-free false positives"
        self.counts[false_positive_key] += sum(not matches[event.id] for event in findings)
        for crack in scenario.cracks:
            if matched_findings := [event for event in findings if matches[event.id] is crack]:
                self.counts.update(found=1, findings=len(matched_findings))
                event = max(matched_findings, key=lambda event: event.length_px)
                zoom = scenario.flight.poses[event.best_frame_index].zoom
                length_error_px = event.length_px - zoom * crack.length_px
                self.length_errors.append(length_error_px / (zoom * crack.length_px))
                self.counts["length in interval"] += bool(abs(length_error_px) <= event.length_uncertainty_px)
                if (width_px := zoom * crack.width_px) >= 3:
                    self.true_widths_px.append(width_px)
                    for name, errors_px in (("width", self.width_errors_px), ("graded_width", self.graded_errors_px)):
                        errors_px.append(error_px := (getattr(event, f"{name}_px") or np.inf) - width_px)
                        is_in_interval = abs(error_px) <= (getattr(event, f"{name}_uncertainty_px") or 0)
                        is_upper_bound = getattr(event, f"{name}_is_upper_bound")
                        self.counts[f"{name} in interval"] += bool(error_px >= 0 if is_upper_bound else is_in_interval)

    def print_summary(self) -> None:
        counts, found_count = self.counts, max(self.counts["found"], 1)
        errors_px, widths_px = np.abs(self.width_errors_px), np.array(self.true_widths_px)
        minutes = counts["crack-free frames"] / FRAME_RATE / 60
        false_positive_rate = counts["crack-free false positives"] / minutes
        metrics = {
            "cracks found": f"{counts['found']} of {counts['cracks']}, {counts['found'] / counts['cracks']:.1%}",
            "findings per crack": f"{counts['findings'] / found_count:.3f};"
            f" {counts['ids'] / found_count:.3f} with merged ids",
            "false findings per minute": f"{false_positive_rate:.2f} in {minutes:.1f} crack-free minutes;"
            f" {counts['false positives']} in the other flights",
            "length error, median": f"{np.median(np.abs(self.length_errors)):.1%}",
            "true length in the interval": f"{counts['length in interval'] / found_count:.1%}",
            "width error, median": f"{np.median(errors_px):.2f} px, {np.median(errors_px / widths_px):.1%}",
            "width within 0.5 px or 10%": f"{np.mean(errors_px <= np.maximum(0.5, widths_px / 10)):.1%}",
            "true width in the interval": f"{counts['width in interval'] / len(widths_px):.1%}",
            "graded width error, median": f"{np.median(np.abs(self.graded_errors_px)):.2f} px",
            "true width in graded interval": f"{counts['graded_width in interval'] / len(widths_px):.1%}",
            "inspection per 1080p frame": f"{1000 * self.inspection_s / counts['1080p frames']:.2f} ms",
        }
        for name, value in metrics.items():
            print(f"{name:30}{value}")


def inspect_video(video: Path, detector: Detector) -> tuple[list[CrackEvent], float]:
    """Return the crack events of `video`, and the processing time in seconds without decoding and detection."""
    processor, outputs, inspection_s = FrameProcessor("scenario", SurveyConfig(), detector), [], 0.0
    for frame in VideoFile(video).read(threading.Event()):
        if isinstance(frame, Frame):
            preprocessed = processor.schedule_frame(frame)()
            processor.process_frame(preprocessed)
            outputs += processor.pop_outputs()
            preprocessed.timer.end_stage("inspection")
            inspection_s += preprocessed.timer.durations_s["inspection"]
    started_s = time.perf_counter()
    processor.handle_end("source_ended")
    outputs += processor.pop_outputs()
    inspection_s += time.perf_counter() - started_s
    return [output.event for output in outputs if isinstance(output.event, CrackEvent)], inspection_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("textures", nargs="+", type=Path, help="images of crack-free surfaces, used round-robin")
    parser.add_argument("--cache", type=Path, help="directory in which to cache the generated videos")
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--models", type=Path)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    totals = FindingCounts()
    with TemporaryDirectory() as temporary_directory, Detector(arguments.models, "cpu") as detector:
        video_directory = arguments.cache or Path(temporary_directory)
        video_directory.mkdir(parents=True, exist_ok=True)
        flights = zip(SCENARIO_PARAMETERS, cycle(arguments.textures))
        for seed, ((manoeuvre, size_wh, has_cracks), texture) in enumerate(flights, arguments.seed):
            scenario = generate_scenario(manoeuvre, read_photo_luma(texture), size_wh, seed, has_cracks=has_cracks)
            suffix = "" if has_cracks else "-clear"
            video = video_directory / f"{seed}-{manoeuvre}-{size_wh[1]}p-{texture.stem}{suffix}.mp4"
            if not video.exists():
                scenario.flight.write_video(partial_path := video_directory / "partial.mp4")
                partial_path.rename(video)
            events, inspection_s = inspect_video(video, detector)
            previous_counts, frame_count = totals.counts.copy(), len(scenario.flight.poses)
            totals.add_scenario(scenario, events)
            print(f"{video.stem:52}", dict(totals.counts - previous_counts), flush=True)
            if not has_cracks:
                totals.counts["crack-free frames"] += frame_count
            if size_wh == FULL_HD:
                totals.counts["1080p frames"] += frame_count
                totals.inspection_s += inspection_s
    print()
    totals.print_summary()


if __name__ == "__main__":
    main()
