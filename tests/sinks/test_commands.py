"""Tests sinks and rules through the commands, including those of the guide in docs/guide-alert.md."""

import json
import re
import select
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cv2
import pytest
from typer.testing import CliRunner

from streamer.cli.app import create_app
from streamer.config import load_config
from streamer.daemon.settings import DaemonSettings
from streamer.errors import ConfigError
from streamer.events import encode
from streamer.messaging.sockets import find_free_endpoint
from tests.inspection.inspector_harness import generate_crack, generate_flight
from tests.support.commands import find_free_port, parse_events, run_command, start_command
from tests.support.daemon_process import fetch_url, make_unreachable_url, read_stored_events, start_daemon
from tests.support.events import make_crack
from tests.support.images import generate_wall
from tests.support.receivers import SECRET, store_events, wait_until

REPOSITORY_ROOT = Path(__file__).parents[2]


@pytest.fixture
def photo(tmp_path):
    cv2.imwrite(str(path := tmp_path / "wall.jpg"), generate_wall((400, 300), ((200, 0), (200, 300)))[0])
    return path


def list_run_arguments(source, output_directory):
    return "run", source, "--out", output_directory, "--publish", find_free_endpoint()


def test_file_run_delivers_every_stored_event_before_it_exits(webhook, broker, photo, tmp_path):
    broker.start()
    with broker.subscribe() as messages:
        result = run_command(*list_run_arguments(photo, tmp_path), "--webhook", webhook.url, "--mqtt", broker.url)
        stored_events = [json.loads(encode(event)) for event in read_stored_events(tmp_path)]
        wait_until(lambda: len(messages) >= len(stored_events))
    assert result.returncode == 0
    assert webhook.accepted_events == [event for _, event in messages] == stored_events
    assert "crack-streamer/crack/wall" in dict(messages)
    assert SECRET not in result.stderr


def test_file_run_with_a_dead_receiver_fails_and_deliver_sends_its_alerts(webhook, photo, tmp_path):
    webhook.respond = lambda request: 502
    sink_arguments = "--webhook", webhook.url, "--flush-timeout-s", 0.5
    result = run_command(*list_run_arguments(photo, tmp_path), *sink_arguments, "--type", "crack")
    assert result.returncode == 1
    assert re.search(rf"error: sink .*HTTP 502 .*`crack-streamer deliver {tmp_path}`", result.stderr)
    assert SECRET not in result.stderr
    assert run_command("deliver", tmp_path, *sink_arguments).returncode == 1
    webhook.respond = lambda request: 200
    assert run_command("deliver", tmp_path, "--webhook", webhook.url).returncode == 0
    end_seqs = [event.seq for event in read_stored_events(tmp_path) if event.type == "crack" and event.state == "end"]
    assert webhook.accepted_seqs == end_seqs != []
    assert run_command("deliver", tmp_path, "--webhook", webhook.url, "--after-seq", 0).returncode == 0
    assert webhook.accepted_seqs == end_seqs * 2


def test_detection_finishes_while_the_receiver_hangs_and_ctrl_c_ends_the_flush(webhook, photo, tmp_path):
    webhook.respond = lambda request: None
    with start_command(*list_run_arguments(photo, tmp_path), "--webhook", webhook.url, "--flush-timeout-s", 999) as run:
        assert any("waiting for sink" in line for line in run.stderr)
        assert read_stored_events(tmp_path)[-1].state == "ended"
        run.send_signal(signal.SIGINT)
        assert "undelivered events" in run.communicate(timeout=30)[1]
    assert run.returncode == 1


def test_metrics_show_the_backlog_and_sighup_loads_a_new_token(webhook, tmp_path):
    webhook.respond = lambda request: 200 if request.headers["Authorization"] == "Bearer new" else 401
    (tmp_path / "token").write_text(SECRET)
    (tmp_path / "site.toml").write_text(f"[[sinks]]\nname = 'a'\nurl = '{webhook.url}'\ntoken_file = 'token'")
    address = f"127.0.0.1:{find_free_port()}"
    with start_daemon(
        tmp_path, make_unreachable_url(), "--config", tmp_path / "site.toml", "--metrics", address
    ) as daemon:
        daemon.wait_for_event("status", state="stalled")
        wait_until(lambda: "HTTP 401" in fetch_url(f"http://{address}/healthz")[1])
        pages = fetch_url(f"http://{address}/healthz")[1] + fetch_url(f"http://{address}/metrics")[1]
        (tmp_path / "token").write_text("new")
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: webhook.accepted_events)
        log = daemon.stop()
    assert 'crack_streamer_sink_backlog_events{sink="a"} 2.0' in pages
    assert float(re.search(r'sink_lag_seconds\{sink="a"\} (.*)', pages)[1]) > 0
    assert webhook.accepted_seqs == [event.seq for event in read_stored_events(tmp_path)]
    assert (daemon.process.returncode, SECRET in log + pages) == (0, False)


def test_sighup_after_the_last_file_reloads_the_sinks_unless_the_config_is_invalid(webhook, photo, tmp_path):
    def reload_config(text, expected_message):
        config_path.write_text(text)
        process.send_signal(signal.SIGHUP)
        return next(line for line in process.stderr if expected_message in line)

    (config_path := tmp_path / "site.toml").write_text("")
    options = "--config", config_path, "--dashboard", "--port", find_free_port()
    with start_command(*list_run_arguments(photo, tmp_path / "out"), *options) as process:
        next(line for line in process.stderr if "stays open" in line)
        assert not reload_config("log_format = 'json'\n[[sinks]]\nurl = 'bad'", "nothing was reloaded").startswith("{")
        assert webhook.base_url in reload_config(f"[[sinks]]\nurl = '{webhook.url}'", "sending to")


def test_deliver_refuses_an_unknown_grade_in_the_config(webhook, photo, tmp_path):
    assert run_command(*list_run_arguments(photo, tmp_path)).returncode == 0
    (tmp_path / "site.toml").write_text(f"[[sinks]]\nurl = '{webhook.url}'\nrules = [{{grades = ['CS 3']}}]")
    result = run_command("deliver", tmp_path, "--config", tmp_path / "site.toml")
    assert (result.returncode, "the grade 'CS 3' is not one of" in result.stderr) == (2, True)


def test_subscribe_applies_rules_and_resumes_without_repeating_an_alert(tmp_path):
    def make_update(crack_id, grade):
        return make_crack(crack_id, "update", [grade], is_settled=True, mm_per_px=0.25)

    store_events(tmp_path, make_update("a", "CS3"), make_update("b", "CS2"), make_update("c", "CS3"))
    endpoint = find_free_endpoint()
    with start_command("run", make_unreachable_url(), "--out", tmp_path, "--publish", endpoint) as daemon:
        arguments = "--after-seq", 1, "--until-ended", "--grade", "CS3"
        with start_command("subscribe", endpoint, *arguments) as subscriber:
            first_line = subscriber.stdout.readline()
            daemon.terminate()
            output = first_line + subscriber.stdout.read()
    assert [(event["id"], event["seq"]) for event in parse_events(output)] == [("c", 3)]


def test_doctor_reports_each_sink_without_sending_an_event(webhook, broker, tmp_path):
    arguments = "--out", tmp_path, "--publish", find_free_endpoint(), "--backend", "cpu"
    result = run_command("doctor", *arguments, "--webhook", webhook.url, "--mqtt", f"{broker.url}/{SECRET}")
    assert re.search(r"ok +sink webhook-\w+ +http://localhost:\d+: the server responds", result.stdout)
    assert re.search(r"FAIL +sink mqtt-\w+ +mqtt://127.0.0.1:\d+: Connection refused", result.stdout)
    assert (result.returncode, webhook.requests, SECRET in result.stdout + result.stderr) == (1, [], False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no sink"),
        (["--grade", "CS3"], "require --webhook or --mqtt"),
        (["--webhook", f"mqtt://127.0.0.1/{SECRET}"], "--webhook must start with http://"),
        (["--mqtt", "mqtt://127.0.0.1:1", "--type", "frame"], "only stored events"),
        (["--mqtt", "mqtt://127.0.0.1:1", "--type", "mesh"], "unknown event type 'mesh'"),
        (["--mqtt", "mqtt://127.0.0.1:1", "--type", "status", "--grade", "CS3"], "selects cracks"),
        (["--mqtt", "mqtt://127.0.0.1:1", "--min-score", "80"], "--min-score must be from 0 to 1"),
        (["--mqtt", "mqtt://127.0.0.1:1", "--flush-timeout-s", "-1"], "--flush-timeout-s must be"),
        ([f"http://127.0.0.1:1/{SECRET}"], "pass a URL with --webhook"),
    ],
)
def test_invalid_options_are_refused(arguments, cause):
    error = CliRunner().invoke(create_app(), ["deliver", *arguments]).exception
    assert isinstance(error, ConfigError)
    assert (cause in str(error), SECRET in str(error)) == (True, False)


def test_example_config_has_valid_sinks(monkeypatch):
    monkeypatch.setenv("CRACK_STREAMER_SIGNING_KEY", "sixteen-or-more-characters")
    config = load_config(REPOSITORY_ROOT / "configs/alerts.toml")
    assert [sink.kind for sink in DaemonSettings.from_config(config, []).sinks] == ["webhook", "mqtt"]


def test_guide_gives_one_alert_while_the_drone_hovers(rtsp_server, broker, tmp_path):
    crack = generate_crack(500 + 320j, 520 + 580j, width_px=8)
    generate_flight([crack], (0, 500 + 450j), (1, 500 + 450j)).write_video(tmp_path / "hover.mp4")
    rtsp_server.publish_video(tmp_path / "hover.mp4")
    broker.start()
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")
    page = (REPOSITORY_ROOT / "docs/guide-alert.md").read_text().replace("8600", str(find_free_port()))
    page = page.replace("rtsp://127.0.0.1:8554/drone", f"{rtsp_server.url} --publish {find_free_endpoint()}")
    page = re.sub(r"(?m)^ *(python|crack-streamer) ", r"exec \1 ", page.replace("mqtt://127.0.0.1:1883", broker.url))
    page = page.replace("exec python", f"exec {sys.executable}")
    page = page.replace("exec crack-streamer", f"exec {sys.executable} -m streamer")
    create_key, receive, doctor, run, deliver, deliver_to_broker = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)

    @contextmanager
    def start_script(script):
        with subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()

    def run_script(script):
        subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True, timeout=120)

    run_script(create_key)
    with start_script(receive) as receiver:
        run_script(doctor)
        with start_script(run) as daemon:
            assert select.select([receiver.stdout], [], [], 120)[0]
            alert_line = receiver.stdout.readline()
            daemon.send_signal(signal.SIGINT)
            assert daemon.wait(30) == 0
        run_script(deliver)
        receiver.terminate()
        assert receiver.stdout.read() == ""
    with broker.subscribe() as messages:
        run_script(deliver_to_broker)
        [(topic, alert)] = wait_until(lambda: messages)
    assert topic == f"pier/crack/{alert['source']}"
    assert (alert["state"], alert["is_settled"]) == ("update", True)
    assert alert_line.endswith(f"CS3 crack {alert['id']}, {alert['graded_width_mm']:.2f} mm wide\n")
