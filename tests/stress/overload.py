"""Measures a daemon with more live streams than it has CPU time for: its frame rates, latencies and missed cracks."""

import os
import time
from collections import defaultdict
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import cv2
import numpy as np

from tests.support.commands import list_child_pids, run_ffmpeg
from tests.support.daemon_process import start_daemon
from tests.support.rtsp import RtspServer

FPS = GOP_LENGTH = 30
WARM_UP_S = 6


def read_cpu_time_s(pid):
    """Return the user and system time of the process and its workers."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    own_s = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return own_s + sum(map(read_cpu_time_s, list_child_pids(pid)))


def count_found_cracks(flight, events, frame_count):
    """Return how many cracks were found, and how many had their centre in view between the first and the last second.

    The video loops, and a stream starts at an unknown keyframe of it, so the offset with the most matches is used.
    """
    _, labels, _, centres_xy = cv2.connectedComponentsWithStats(
        cv2.dilate(flight.wall_mask, np.ones((25, 25), np.uint8))
    )
    loop_length, results = len(flight.poses), []
    for offset in range(0, loop_length, GOP_LENGTH):
        found, expected = set(), set()
        for event in events:
            loop_index, pose_index = divmod(event.best_frame_index + offset, loop_length)
            points = np.concatenate(event.centreline) @ (1, 1j) - flight.project_points(0, flight.poses[pose_index])
            rows = np.clip(points.imag, 0, labels.shape[0] - 1).astype(int)
            columns = np.clip(points.real, 0, labels.shape[1] - 1).astype(int)
            counts = np.bincount(labels[rows, columns])
            if counts[0] < 0.2 * len(points):
                found |= {(loop_index, label) for label in np.flatnonzero(counts) if label}
        for frame_index in range(FPS, frame_count - FPS):
            loop_index, pose_index = divmod(frame_index + offset, loop_length)
            x = flight.project_points(centres_xy[1:, 0], flight.poses[pose_index]).real
            expected |= {(loop_index, label) for label in 1 + np.flatnonzero((x >= 0) & (x < flight.size_wh[0]))}
        results.append((len(found), len(found & expected), len(expected)))
    return max(results)[1:]


def start_staggered_servers(video_path, directory, count, resources):
    """Return the URLs of `count` streams whose keyframes are spread evenly over the GOP."""
    urls, start_s = [], time.monotonic()
    for index in range(count):
        (server_directory := directory / f"server-{index}").mkdir()
        resources.callback((server := RtspServer(server_directory)).stop)
        time.sleep((start_s + index / count - time.monotonic()) % (GOP_LENGTH / FPS))
        server.publish_video(video_path)
        urls.append(server.url)
    return urls


def measure_overload(
    server, video_path, directory, *, flight, stream_count=8, duration_s=40, has_b_frames=True, is_staggered=False
):
    if not has_b_frames:
        options = f"-c:v libx264 -preset veryfast -b:v 12M -g {GOP_LENGTH} -sc_threshold 0 -bf 0"
        run_ffmpeg("-i", video_path, *options.split(), video_path := directory / "p-frames.mp4")
    frames, cracks, statuses = defaultdict(list), defaultdict(list), {}
    with ExitStack() as resources:
        if is_staggered:
            urls = start_staggered_servers(video_path, directory, stream_count, resources)
        else:
            server.publish_video(video_path)
            urls = [server.url] * stream_count
        daemon = resources.enter_context(start_daemon(directory / "output", *urls))
        daemon.wait_for_event("frame")
        start_s, start_cpu_s = time.monotonic(), read_cpu_time_s(daemon.process.pid)
        for event in daemon.events:
            if (elapsed_s := time.monotonic() - start_s) > duration_s:
                break
            if event.type == "frame" and event.pts_s is not None:
                latency_s = (datetime.now(UTC) - event.captured_at).total_seconds()
                frames[event.source].append((elapsed_s, event.pts_s, latency_s))
            elif event.type == "crack":
                cracks[event.source].append(event)
            elif event.type == "status":
                statuses[event.source] = event
        print(f"the daemon used {(read_cpu_time_s(daemon.process.pid) - start_cpu_s) / duration_s:.2f} cores")
    for source, status in statuses.items():
        elapsed_s, pts_s, latencies_s = np.array(frames[source]).T
        is_steady = elapsed_s > WARM_UP_S
        # The least delayed frame is assumed to have waited only after its decoding.
        delays_s = elapsed_s - pts_s - np.min(elapsed_s - pts_s - latencies_s)
        frame_count = status.frames_analysed + status.frames_dropped
        found_count, crack_count = count_found_cracks(flight, cracks[source], frame_count)
        print(
            f"{is_steady.sum() / (duration_s - WARM_UP_S):.1f} frames/s analysed of {frame_count} frames,"
            f" {status.frames_damaged} damaged, longest gap {np.diff(pts_s[is_steady]).max():.2f} s,"
            f" {found_count} of {crack_count} cracks; p99 latency {np.percentile(latencies_s[is_steady], 99):.2f} s"
            f" from decoding, {np.percentile(delays_s[is_steady], 99):.2f} s from arrival"
        )
