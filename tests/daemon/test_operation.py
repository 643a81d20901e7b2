import json
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from streamer.config import Config
from streamer.daemon.health import HealthMonitor
from streamer.daemon.metrics import Metrics
from streamer.daemon.service import Daemon
from streamer.daemon.settings import DaemonSettings
from streamer.events import CoverageEvent, StatusEvent
from streamer.messaging.sockets import find_free_endpoint
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.pipeline import Pipeline
from streamer.web.server import WebServer
from tests.support.commands import COMMAND, find_free_port, run_command, run_ffmpeg, start_command
from tests.support.daemon_process import fetch_url, make_unreachable_url, read_stored_events, start_daemon
from tests.support.requirements import skip_unless
from tests.support.rtsp import PASSWORD

UNIT_PATHS = sorted((Path(__file__).parents[2] / "systemd").glob("*.service"))


def write_source_config(config, **urls):
    config.write_text("".join(f"[[sources]]\nname = '{name}'\nurl = '{url}'\n" for name, url in urls.items()))


def test_sighup_adds_and_removes_sources_without_restarting_others(rtsp_server, flight_video, tmp_path):
    rtsp_server.publish_video(flight_video)
    write_source_config(config := tmp_path / "site.toml", kept=rtsp_server.url, deleted=rtsp_server.url)
    with start_daemon(tmp_path, "--config", config) as daemon:
        crack = daemon.wait_for_event("crack", source="deleted", state="new")
        config.write_text("sourcs = []")
        daemon.process.send_signal(signal.SIGHUP)
        assert "sourcs" in next(line for line in daemon.process.stderr if "nothing was reloaded" in line)
        write_source_config(config, kept=rtsp_server.url, added=rtsp_server.url, unreachable=make_unreachable_url())
        daemon.process.send_signal(signal.SIGHUP)
        assert daemon.wait_for_event("status", source="deleted", state="ended").reason == "removed"
        daemon.wait_for_event("frame", source="added")
        daemon.wait_for_event("frame", source="kept")
        daemon.stop()
    events = read_stored_events(tmp_path)
    states = [event.state for event in events if (event.type, event.source) == ("status", "kept")]
    assert states == ["connecting", "live", "ended"]
    assert [event.state for event in events if event.type == "crack" and event.id == crack.id][-1] == "end"


def test_sigterm_during_blocked_read_ends_and_stores_open_cracks(rtsp_server, flight_video, tmp_path):
    rtsp_server.publish_video(flight_video)
    with start_daemon(tmp_path, rtsp_server.url) as daemon:
        daemon.wait_for_event("crack", state="new")
        rtsp_server.suspend()
        daemon.wait_for_event("status")
        daemon.stop()
        assert daemon.process.returncode == 0
    latest_events = {event.id: event for event in read_stored_events(tmp_path) if event.type == "crack"}
    assert {event.state for event in latest_events.values()} == {"end"}
    assert "stopped" in {event.end_reason for event in latest_events.values()}


def test_reconnect_at_new_resolution_is_reflected_in_metrics_and_logs(rtsp_server, flight_video, tmp_path, monkeypatch):
    run_ffmpeg("-i", flight_video, "-s", "480x270", "-g", 15, "-preset", "ultrafast", tmp_path / "small.mp4")
    monkeypatch.setenv("CRACK_STREAMER_PASSWORD", PASSWORD)
    rtsp_server.publish_video(flight_video)
    url, address = rtsp_server.url.replace(PASSWORD, "{password}"), f"127.0.0.1:{find_free_port()}"
    with start_daemon(tmp_path, url, "--metrics", address, "--log-format", "json") as daemon:
        daemon.wait_for_event("frame", size_wh=(640, 360))
        rtsp_server.stop()
        daemon.wait_for_event("status", state="stalled")
        assert fetch_url(f"http://{address}/healthz")[0] == 200
        rtsp_server.publish_video(tmp_path / "small.mp4")
        daemon.wait_for_event("frame", size_wh=(480, 270))
        status = daemon.wait_for_event("status", state="live")
        daemon.wait_for_event("frame")
        metrics_text, log = fetch_url(f"http://{address}/metrics")[1], daemon.stop()
    samples = [sample for family in text_string_to_metric_families(metrics_text) for sample in family.samples]
    values = {sample.name.removeprefix("crack_streamer_"): sample.value for sample in samples}
    assert values["reconnects_total"] == status.reconnects == 1
    assert values["latency_seconds_count"] >= values["frames_analysed_total"] >= status.frames_analysed > 1
    assert {"filter", "inspection"} < {sample.labels.get("stage") for sample in samples}
    assert {json.loads(line)["level"] for line in log.splitlines()} == {"info", "warning"}
    assert "stalled" in [event.reason for event in daemon.received_events if event.type == "coverage"]
    assert PASSWORD not in metrics_text + log + repr(daemon.received_events) + (tmp_path / "store.sqlite3").read_text(
        "latin-1"
    )


def test_each_source_has_its_own_scale_and_ignored_regions(flight_video, tmp_path):
    (config := tmp_path / "site.toml").write_text(
        f"[[sources]]\nname = 'scaled'\nurl = '{flight_video}'\nsurvey.mm_per_px = 0.5\n"
        f"[[sources]]\nname = 'masked'\nurl = '{flight_video}'\nsurvey.ignore = [[0, 0, 1, 0.5]]\n"
    )
    with start_daemon(tmp_path, "--config", config) as daemon:
        daemon.wait_for_event("status", sources_left=0)
    scaled, masked = (
        [event for event in daemon.received_events if (event.type, event.source) == ("crack", name)]
        for name in ("scaled", "masked")
    )
    assert ({crack.mm_per_px for crack in scaled}, {crack.mm_per_px for crack in masked}) == ({0.5}, {None})
    assert min(crack.bbox_xyxy[1] for crack in scaled) < 180 <= min(crack.bbox_xyxy[1] for crack in masked)


@pytest.mark.parametrize("is_abstract", [False, True])
def test_systemd_receives_ready_watchdog_and_stopping_notifications(tmp_path, monkeypatch, is_abstract):
    socket_path = str(tmp_path / "n")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{socket_path}" if is_abstract else socket_path)
        systemd.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", f"@{socket_path}" if is_abstract else socket_path)
        with start_daemon(tmp_path, make_unreachable_url()) as daemon:
            assert systemd.recv(999) == b"READY=1"
            assert {systemd.recv(999) for _ in range(4)} == {b"STATUS=0 of 1 sources live\nWATCHDOG=1"}
            daemon.process.terminate()
            assert b"STOPPING=1" in (systemd.recv(999) for _ in range(20))


def test_watchdog_pings_continue_whichever_source_ends(tmp_path, monkeypatch, flight_video):
    write_source_config(config := tmp_path / "site.toml", first=flight_video, second=(url := make_unreachable_url()))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "n"))
        systemd.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "n"))
        with start_daemon(tmp_path, "--config", config) as daemon:
            daemon.wait_for_event("status", source="first", state="ended")
            # The socket queues at most 10 earlier datagrams by default.
            assert [systemd.recv(999) for _ in range(14)][-1] == b"STATUS=0 of 2 sources live\nWATCHDOG=1"
            write_source_config(config, second=url)
            daemon.process.send_signal(signal.SIGHUP)
            assert b"STATUS=0 of 1 sources live\nWATCHDOG=1" in (systemd.recv(999) for _ in range(20))


def test_watchdog_is_pinged_while_waiting_for_subscribers(tmp_path, monkeypatch, flight_video):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "n"))
        systemd.settimeout(30)
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "n"))
        options = "--out", tmp_path, "--publish", find_free_endpoint(), "--wait-for-subscribers", 1
        with start_command("run", flight_video, *options):
            assert [systemd.recv(999) for _ in range(2)] == [b"READY=1", b"STATUS=0 of 1 sources live\nWATCHDOG=1"]


def test_health_and_metrics_keep_only_the_latest_finished_sources():
    health = HealthMonitor()
    metrics = Metrics(health)
    gap = CoverageEvent(**dict.fromkeys(CoverageEvent.__struct_fields__) | {"reason": "failed"})
    health.observe_status(StatusEvent(source="stream", state="stalled", location=""))
    for name in map(str, range(300)):
        metrics.observe_output(PipelineOutput(replace(gap, source=name)))
        health.observe_status(status := StatusEvent(source=name, state="failed", location=""))
        metrics.observe_output(PipelineOutput(status))
    address = f"127.0.0.1:{find_free_port()}"
    with closing(WebServer(metrics.app, address, None)):
        families = text_string_to_metric_families(fetch_url(f"http://{address}/metrics")[1])
    names = {sample.labels.get("source", "stream") for family in families for sample in family.samples}
    assert names == set(health.sources) == {"stream", *map(str, range(200, 300))}


def test_failed_stream_is_a_problem_until_a_reload_however_many_files_end():
    health = HealthMonitor()
    health.observe_status(StatusEvent(source="north", state="failed", reason="out of memory", location="rtsp://cam"))
    for name in map(str, range(300)):
        health.observe_status(StatusEvent(source=name, state="failed", location=f"{name}.mp4"))
    assert health.find_problems() == ["north has failed (out of memory); a reload starts it again"]
    assert not health.find_hangs()
    assert health.pop_failed_streams() == {"north"}
    assert not health.find_problems()


def test_silence_is_a_hang_only_while_the_pipeline_runs():
    now_s = 0
    health = HealthMonitor(lambda: now_s)
    now_s += 60
    assert not health.find_hangs()
    for observe, expects_hang in [(health.observe_heartbeat, True), (health.observe_pipeline_end, False)]:
        observe()
        now_s += 60
        assert bool(health.find_hangs()) == expects_hang


@pytest.mark.parametrize(
    ("state", "frames_per_s", "expects_hang"), [("live", 30, False), ("live", 0, True), ("stalled", 0, False)]
)
def test_hang_is_detected_when_live_source_has_no_frames_or_status_stops(state, frames_per_s, expects_hang):
    now_s = 0
    health = HealthMonitor(lambda: now_s)
    while now_s < 40:
        now_s += 1
        health.observe_status(StatusEvent(source="cam", state=state, location="", frames_analysed=now_s * frames_per_s))
    assert bool(health.find_hangs()) == expects_hang
    now_s += 11
    assert "no status event" in health.find_hangs()[0]


@pytest.mark.parametrize("unit", UNIT_PATHS, ids=lambda unit: unit.name)
def test_systemd_units_are_valid_and_hardened(unit, tmp_path):
    skip_unless(shutil.which("systemd-analyze"), "systemd-analyze must be on PATH")
    install_prefix = Path(COMMAND[0]).parents[1]
    (unit_copy := tmp_path / unit.name).write_text(unit.read_text().replace("/opt/crack-streamer", str(install_prefix)))
    result = subprocess.run(["systemd-analyze", "verify", unit_copy], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "OOMPolicy=continue" in unit.read_text().splitlines()
    subprocess.run(["systemd-analyze", "security", "--offline=true", "--threshold=30", unit_copy], check=True)


def test_template_unit_differs_from_plain_unit_only_by_instance_name():
    plain, template = (unit.read_text().splitlines() for unit in UNIT_PATHS)
    changed_lines = [line for line, plain_line in zip(template, plain, strict=True) if line != plain_line]
    assert [line for line in changed_lines if "%i" not in line] == []


def test_doctor_passes_valid_setup(flight_video, tmp_path):
    options = "--out", tmp_path / "new", "--publish", find_free_endpoint(), "--mm-per-px", 0.5
    (token_path := tmp_path / "token").write_text("a-token-of-16-characters")
    options += "--metrics", f"127.0.0.1:{find_free_port()}", "--token-file", token_path
    result = run_command("doctor", flight_video, *options)
    assert result.returncode == 0
    assert "640×360, no position, 0.50 mm per pixel" in result.stdout
    assert not (tmp_path / "new").exists()


def test_doctor_reports_each_failure_with_fix(tmp_path):
    with start_daemon(tmp_path, make_unreachable_url()) as daemon:
        daemon.wait_for_event("status")
        options = "--out", tmp_path, "--publish", daemon.endpoint, "--models", tmp_path
        result = run_command("doctor", make_unreachable_url(), *options)
    failures = {line.split()[1]: line for line in result.stdout.splitlines() if line.startswith("FAIL")}
    assert result.returncode == 1
    fixes = {"source": "drone is sending", "models": "cpd.json", "ports": "--publish", "disk": "--out"}
    assert [check for check, fix in fixes.items() if fix not in failures[check]] == []


def test_reload_restarts_a_failed_stream(detector, tmp_path):
    class FailingOnceStream:
        location, live, read_count = "rtsp://camera", True, 0

        def read(self, stop_event):
            self.read_count += 1
            if self.read_count == 1:
                raise MemoryError
            yield from ()

    def reload_after_failure(output):
        if output.is_final:
            final_states.append(output.event.state)
            if output.event.state == "failed":
                daemon.reload_event.set()

    config, final_states = Config(out=str(tmp_path), publish=find_free_endpoint()), []
    settings = DaemonSettings(config, {"a": FailingOnceStream()}, {"a": config.survey})
    with closing(Daemon(settings, threading.Event(), paced=False)) as daemon:
        daemon.run_pipeline(Pipeline(detector, threading.Event()), lambda: settings, reload_after_failure)
    assert final_states == ["failed", "ended"]
