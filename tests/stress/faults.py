"""Measures a real daemon under faults and load, with mediamtx on loopback as its source.

python -m tests.stress.faults kills outages reconnects one-stream four-streams eight-streams soak

`eight-streams` reads one stream eight times, so that all keyframes coincide. The flight of the other scenarios, and of
`eight-streams-cuts`, repeats every 8 s.
`kills-worker`, `outages-worker` and `reconnects-worker` read the stream in a worker process.
"""

import argparse
import random
import sqlite3
import time
from collections import Counter, defaultdict
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import zmq

from streamer.events import decode
from streamer.messaging.sockets import find_free_endpoint
from streamer.results.layout import STORE_FILE
from streamer.synthetic.flight import SyntheticFlight
from tests.stress.overload import measure_overload
from tests.support.commands import list_child_pids, start_command
from tests.support.daemon_process import read_stored_events, start_daemon
from tests.support.rtsp import RtspServer

SMALL_WH, FULL_HD_WH = (640, 360), (1920, 1080)
WORKER_OPTIONS = "--workers", 1


def measure_duration_s(function, *arguments, **options):
    started_s = time.monotonic()
    function(*arguments, **options)
    return time.monotonic() - started_s


def format_resource_usage(daemon):
    """Sum over the daemon and its workers."""
    memory_mb = thread_count = descriptor_count = 0
    for pid in (daemon.process.pid, *list_child_pids(daemon.process.pid)):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        memory_mb += int(status["VmRSS"].split()[0]) * 1024 / 1e6
        thread_count += int(status["Threads"])
        descriptor_count += len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return f"{memory_mb:.0f} MB, {thread_count} threads, {descriptor_count} descriptors"


def measure_kills(server, video_path, output_directory, *options, kill_count=50):
    """Send SIGKILL at random times, and compare the store with the published events."""
    server.publish_video(video_path)
    rng, endpoint, published_cracks = random.Random(0), find_free_endpoint(), []
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.connect(endpoint)
        subscriber.subscribe("crack/")
        for kill_index in range(kill_count):
            with start_command("run", server.url, *options, "--publish", endpoint, "--out", output_directory):
                if kill_index % 2:  # Otherwise every kill could precede the first crack on a busy machine.
                    assert subscriber.poll(60_000)
                time.sleep(rng.uniform(0, 4))
            while subscriber.poll(50):
                published_cracks.append(decode(subscriber.recv_multipart()[1]))
            with closing(sqlite3.connect(output_directory / STORE_FILE)) as database:
                assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    with start_daemon(output_directory, server.url, *options) as daemon:
        daemon.wait_for_event("frame")
        daemon.stop()
    events = read_stored_events(output_directory)
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    stored_cracks = [event for event in events if event.type == "crack"]
    unstored_count = sum(crack not in stored_cracks for crack in published_cracks)
    end_counts = Counter(crack.id for crack in stored_cracks if crack.state == "end")
    crack_ids = {crack.id for crack in stored_cracks}
    print(f"{kill_count} kills: {len(published_cracks)} crack events published, {unstored_count} not stored")
    print(f"{sum(crack.end_reason == 'interrupted' for crack in stored_cracks)} cracks with end_reason=interrupted")
    print(f"{sum(end_counts[crack_id] != 1 for crack_id in crack_ids)} cracks without exactly one end event")


def measure_outages(server, video_path, output_directory, *options, durations_s=(0, 3, 6, 9, 12)):
    server.publish_video(video_path)
    faults = {
        "killed": (server.stop, lambda: server.publish_video(video_path)),
        "suspended": (server.suspend, server.resume),
    }
    with start_daemon(output_directory, server.url, *options) as daemon:
        daemon.wait_for_event("frame")
        for name, (start_outage, end_outage) in faults.items():
            detection_times_s, recovery_times_s = [], []
            for duration_s in durations_s:
                start_outage()
                detection_times_s.append(measure_duration_s(daemon.wait_for_event, "status", state="stalled"))
                time.sleep(duration_s)
                end_outage()
                recovery_times_s.append(measure_duration_s(daemon.wait_for_event, "status", state="live"))
            print(
                f"server {name} {len(durations_s)} times: stalled within {max(detection_times_s):.1f} s,"
                f" live again within {max(recovery_times_s):.1f} s"
            )
        server.suspend()
        time.sleep(0.5)
        print(f"SIGTERM in a blocked read: {measure_duration_s(daemon.stop):.1f} s")


def measure_reconnects(server, video_path, output_directory, *options, reconnect_count=200):
    with start_daemon(output_directory, server.url, *options) as daemon:
        for reconnect_index in range(reconnect_count + 1):
            server.publish_video(video_path)
            daemon.wait_for_event("status", state="live")
            daemon.wait_for_event("frame")
            if reconnect_index % (reconnect_count // 4) == 0:
                print(f"after {reconnect_index} reconnects: {format_resource_usage(daemon)}")
            server.stop()
            daemon.wait_for_event("status", state="stalled")


def measure_load(server, video_path, output_directory, stream_count, duration_min):
    """Measure latency at one subscriber, while a second subscriber never reads."""
    server.publish_video(video_path)
    latencies_ms, statuses = defaultdict(list), {}
    with (
        start_daemon(output_directory, *[server.url] * stream_count) as daemon,
        zmq.Context() as context,
        context.socket(zmq.SUB) as stalled_subscriber,
    ):
        stalled_subscriber.connect(daemon.endpoint)
        stalled_subscriber.subscribe("")
        for quarter in range(1, 5):
            deadline_s = time.monotonic() + 60 * duration_min / 4
            while time.monotonic() < deadline_s:
                event = next(daemon.events)
                if event.type == "frame":
                    latencies_ms[event.source].append(1000 * (datetime.now(UTC) - event.captured_at).total_seconds())
                elif event.type == "status":
                    statuses[event.source] = event
            print(f"after {quarter * duration_min / 4:g} min: {format_resource_usage(daemon)}")
    for source, status in statuses.items():
        frame_count = status.frames_analysed + status.frames_dropped
        median_ms, p99_ms = np.percentile(latencies_ms[source], (50, 99))
        print(
            f"{source}: {frame_count} frames, {status.frames_dropped / frame_count:.2%} dropped,"
            f" {status.reconnects} reconnects;"
            f" latency median {median_ms:.0f} ms, p99 {p99_ms:.0f} ms, max {max(latencies_ms[source]):.0f} ms"
        )


SCENARIOS = {
    "kills": (measure_kills, SMALL_WH),
    "outages": (measure_outages, SMALL_WH),
    "reconnects": (measure_reconnects, SMALL_WH),
    "kills-worker": (measure_kills, SMALL_WH, *WORKER_OPTIONS),
    "outages-worker": (measure_outages, SMALL_WH, *WORKER_OPTIONS),
    "reconnects-worker": (measure_reconnects, SMALL_WH, *WORKER_OPTIONS),
    "one-stream": (partial(measure_load, stream_count=1, duration_min=2), FULL_HD_WH),
    "four-streams": (partial(measure_load, stream_count=4, duration_min=1), FULL_HD_WH),
    "eight-streams": (measure_overload, FULL_HD_WH),
    "eight-streams-staggered": (partial(measure_overload, is_staggered=True), FULL_HD_WH),
    "eight-streams-no-b-frames": (partial(measure_overload, has_b_frames=False), FULL_HD_WH),
    "eight-streams-cuts": (measure_overload, FULL_HD_WH),
    "soak": (partial(measure_load, stream_count=1, duration_min=20), FULL_HD_WH),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS)
    for name in parser.parse_args().scenarios:
        print(f"== {name}")
        run_scenario, size_wh, *options = SCENARIOS[name]
        with TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            is_continuous = name.startswith("eight-streams") and name != "eight-streams-cuts"
            flight = SyntheticFlight.generate(size_wh, 1500 if is_continuous else 240)
            flight.write_video(directory / "flight.mp4")
            if name.startswith("eight-streams"):
                run_scenario = partial(run_scenario, flight=flight)
            server = RtspServer(directory)
            try:
                run_scenario(server, directory / "flight.mp4", directory, *options)
            finally:
                server.stop()


if __name__ == "__main__":
    main()
