import re

import pytest

from tests.support.commands import run_command


def test_demo_prints_subscriber_events_and_writes_report(tmp_path):
    result = run_command("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(r"frame +0 at +0.00 s: \d cracks?, vertical", result.stdout)
    assert re.search(r"crack \w{8} end: vertical, \d+ mm long, .* mm wide", result.stdout)
    assert "ended: 240 analysed, 0 dropped" in result.stdout
    report = (tmp_path / "runs/demo/report.html").read_text()
    assert report.count("<article") == len(re.findall(r"end: \w+, \d+ mm long", result.stdout))
    assert "Flight path" in report


def test_bench_prints_rate_ratio_and_every_stage(flight_video):
    stdout = run_command("bench", flight_video, "--rounds", 1).stdout
    figures = {name: float(value) for name, value in re.findall(r"^([a-zA-Z ]+?) {2,}([\d.]+)", stdout, re.MULTILINE)}
    assert figures["ratio"] == pytest.approx(figures["whole pipeline"] / figures["decoding alone"], abs=0.002)
    assert list(figures)[3:] == [
        "decode",
        "filter",
        "CPD windows",
        "CPD outlines",
        "centrelines",
        "CTI",
        "segmenter",
        "inspection",
        "publish",
    ]
    assert all(value > 0 for value in figures.values())
