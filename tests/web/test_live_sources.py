import json
import shutil
import signal
import socket

import cv2
import numpy as np
import pytest
import zmq
from selenium.webdriver import Keys

from streamer.events import PreviewEvent, Quality, decode, encode
from streamer.messaging.sockets import find_free_endpoint, get_request_endpoint
from tests.support.commands import find_free_port, run_command, run_ffmpeg, start_command
from tests.support.daemon_process import fetch_url, make_unreachable_url, read_stored_events, start_daemon
from tests.support.dashboard import DashboardPage, start_dashboard

COUNT_RED_PIXELS_JS = """
    const canvas = document.querySelector('.preview canvas');
    if (!canvas) return 0;
    const { data } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((red, index) => index % 4 === 0 && red > data[index + 2] + 100).length;
"""
RENDER_SOURCE_STATE_JS = """
    const [statusAgeMs, previewAgeMs, resolve] = arguments;
    import(new URL('sources.js', location)).then(async ({ renderSources, updatePreview, updateSource }) => {
        const source = { status: { source: 'cam', state: 'live' }, frames_per_s: 30, is_stream: true };
        const image_url = document.createElement('canvas').toDataURL();
        performance.now = () => 0;
        updateSource('0/cam', source, -statusAgeMs);
        await updatePreview('0/cam', { image_url, size_wh: [8, 8], cracks: [], problems: [] }, -previewAgeMs);
        renderSources();
        resolve(document.querySelector('.source .state').textContent);
    });
"""


def read_listed_ids(browser):
    return browser.execute_script("return [...document.querySelectorAll('#findings li')].map(row => row.dataset.id)")


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_frozen_preview_is_marked_stale_and_recovers(rtsp_server, flight_video, browser, tmp_path):
    rtsp_server.publish_video(flight_video)
    with start_daemon(tmp_path, rtsp_server.url, "--mm-per-px", 0.5) as daemon, start_dashboard(daemon.endpoint) as url:
        first_crack = daemon.wait_for_event("crack", state="new")
        browser.get(url)
        browser.wait_for_text(".source:not(.stale)", "frames/s")
        browser.wait_until(lambda: browser.execute_script(COUNT_RED_PIXELS_JS) > 200)
        browser.wait_until(lambda: first_crack.id in read_listed_ids(browser))
        browser.wait_for_element("#target-width-mm").send_keys("0,3")
        browser.wait_for_text(".advice", "Too far to measure 0.3 mm: go 5× closer")
        browser.wait_for_element("#target-width-mm").send_keys(3 * Keys.BACKSPACE, "1,5 mm")
        browser.wait_for_text(".advice", "Close enough")
        assert browser.read_console_errors() == []

        rtsp_server.suspend()
        browser.wait_for_text(".stale .alert", "NOT LIVE")
        rtsp_server.resume()
        browser.wait_for_text(".source:not(.stale) .state", "live")
        daemon.process.kill()
        browser.wait_for_text(".stale .state", "no signal")
        browser.wait_for_text("#daemons", "no answer")
        with start_daemon(tmp_path, rtsp_server.url, endpoint=daemon.endpoint) as restarted_daemon:
            second_crack = restarted_daemon.wait_for_event("crack", state="new")
            browser.wait_for_text(".source:not(.stale) .state", "live")
            browser.wait_until(lambda: {first_crack.id, second_crack.id} <= set(read_listed_ids(browser)))
    assert len(read_listed_ids(browser)) == len(set(read_listed_ids(browser)))


def test_source_with_fresh_previews_stays_live_while_its_statuses_are_delayed(output_directory, browser):
    with start_dashboard(output_directory) as url:
        DashboardPage(browser, url)
        states = [browser.execute_async_script(RENDER_SOURCE_STATE_JS, 10_000, age_ms) for age_ms in (100, 10_000)]
    assert states == ["live", "no signal"]


def test_page_shows_two_daemons_and_warns_of_underexposure(rtsp_server, flight, flight_video, browser, tmp_path):
    run_ffmpeg("-i", flight_video, "-vf", "lutyuv=y=16+val/12", "-g", 15, tmp_path / "dark.mp4")
    rtsp_server.publish_video(tmp_path / "dark.mp4")
    (tmp_path / "flight.srt").write_text(flight.render_subtitles(50))
    with (
        start_daemon(tmp_path / "a", rtsp_server.url) as stream_daemon,
        start_daemon(tmp_path / "b", shutil.copy(flight_video, tmp_path), make_unreachable_url()) as file_daemon,
        start_dashboard(stream_daemon.endpoint, file_daemon.endpoint) as url,
    ):
        browser.get(url)
        browser.wait_for_text(".advice", "Too dark")
        browser.wait_until(lambda: len(browser.select_all(".source")) == 3)

        file_daemon.wait_for_event("status", state="ended")
        page = DashboardPage(browser, url)
        page.click_element("#tabs [name=flight]")
        browser.wait_for_element(".flight-marker")
        # From far away, all findings share one marker.
        browser.wait_until(
            lambda: (
                page.click_element("#flight-map .leaflet-control-zoom-out")
                or "km" in page.get_text("#flight-map .scale-bar")
            )
        )
        browser.wait_until(lambda: len(browser.select_all(".flight-marker")) == 1)
        page.click_element(".flight-marker")
        page.click_element(".finding-menu button:last-child")
        browser.wait_for_element(".flight-marker.selected")
        assert page.is_uncovered("#review [name=accepted]")


def test_run_with_curve_keys_serves_dashboard_after_sources_end(flight_video, browser, tmp_path):
    for name in ("daemon", "client"):
        run_command("keys", tmp_path / name)
    (tmp_path / "a.toml").write_text("curve = {secret_key = 'daemon.key_secret', allowed_clients = ['client.key']}")
    port = find_free_port()
    options = "--config", tmp_path / "a.toml", "--publish", f"tcp://127.0.0.1:{find_free_port()}"
    with start_command("run", flight_video, "--out", tmp_path, "--dashboard", "--port", port, *options) as process:
        next(line for line in process.stderr if "stays open" in line)
        browser.wait_until(lambda: is_port_open(port))
        page = DashboardPage(browser, f"http://127.0.0.1:{port}/", "inspector")
        browser.press_keys("ja")
        page.wait_until_saved()
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == 0
    assert read_stored_events(tmp_path)[-1].decision == "accepted"
    assert not is_port_open(port)


def test_previews_require_explicit_subscription_and_match_their_frame(rtsp_server, flight_video, tmp_path):
    rtsp_server.publish_video(flight_video)
    with (
        start_daemon(tmp_path, rtsp_server.url) as daemon,
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
    ):
        subscriber.rcvtimeo = 20_000
        subscriber.connect(daemon.endpoint)
        subscriber.subscribe("")
        assert {len(subscriber.recv_multipart()) for _ in range(30)} == {2}
        subscriber.subscribe("preview/")
        messages = (subscriber.recv_multipart() for _ in range(99))
        _, body, jpeg = next(message for message in messages if len(message) == 3)
        preview = decode(body)
        frame = daemon.wait_for_event("frame", frame_index=preview.frame_index)
    assert cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_GRAYSCALE).shape[::-1] == preview.size_wh
    assert [crack.centreline for crack in preview.cracks] == [crack.centreline for crack in frame.cracks] != []


def test_invalid_previews_are_logged_once_and_valid_previews_still_arrive():
    endpoint, port = find_free_endpoint(), find_free_port()
    preview = PreviewEvent(
        source="cam",
        frame_index=0,
        size_wh=(8, 8),
        frame_size_wh=(8, 8),
        cracks=[],
        quality=Quality(blur=None, exposure=0.5, damaged=False, problems=[]),
        mm_per_px=None,
        latency_ms=0,
    )
    with (
        zmq.Context() as context,
        context.socket(zmq.XPUB) as publisher,
        context.socket(zmq.ROUTER) as request_socket,
        start_command("dashboard", endpoint, "--port", port) as process,
    ):
        publisher.rcvtimeo, publisher.linger = 20_000, 0
        publisher.bind(endpoint)
        request_socket.bind(get_request_endpoint(endpoint))
        assert "the dashboard is at" in process.stderr.readline()
        response = json.loads(fetch_url(f"http://127.0.0.1:{port}/changes/none/0")[1])
        assert publisher.recv() == b"\x01preview/"
        for parts in ([b"not JSON", b"jpeg"], [b"{}", b"jpeg"], [encode(preview)], [encode(preview), b"jpeg"]):
            publisher.send_multipart([preview.topic, *parts])
        for _ in range(30):
            changes_url = f"http://127.0.0.1:{port}/changes/{response['epoch']}/{response['version']}"
            response = json.loads(fetch_url(changes_url)[1])
            if any(kind == "preview" for kind, *_ in response["changes"]):
                break
        else:
            pytest.fail("the valid preview did not arrive")
        process.terminate()
        assert process.communicate(timeout=20)[1].count("invalid preview") == 1


def test_demo_shows_the_flight_from_its_first_frame_and_then_the_mosaic(browser, tmp_path):
    port = find_free_port()
    with start_command("demo", "--dashboard", "--port", port, "--out", tmp_path) as process:
        try:
            next(line for line in process.stdout if "The flight starts when you open" in line)
            assert not any(event.type == "crack" for event in read_stored_events(tmp_path))
            browser.get(f"http://127.0.0.1:{port}/")
            browser.wait_until(lambda: browser.execute_script(COUNT_RED_PIXELS_JS) > 200)
            next(line for line in process.stdout if "Review the findings" in line)
            browser.wait_for_element("#viewer .leaflet-tile-loaded")
            assert browser.wait_for_element("#tabs [aria-pressed=true]").text == "Mosaic"
        finally:
            process.terminate()
            exit_status = process.wait(30)
    assert (exit_status, is_port_open(port), (tmp_path / "report.html").exists()) == (0, False, True)
