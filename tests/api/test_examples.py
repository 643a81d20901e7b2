"""Runs the examples of docs/python.md in order, as one script."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2

from streamer.events import DEFAULT_ENDPOINT
from streamer.messaging.sockets import find_free_endpoint
from tests.support.commands import start_command
from tests.support.images import generate_wall

PAGE = Path(__file__).parents[2] / "docs/python.md"


def test_every_example_prints_a_result(flight_video, tmp_path):
    shutil.copy(flight_video, tmp_path / "flight.mp4")
    cv2.imwrite(str(tmp_path / "wall.jpg"), generate_wall((400, 300), ((200, 0), (200, 300)))[0])
    examples, endpoint = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL), find_free_endpoint()
    (tmp_path / "examples.py").write_text("print('---')\n".join(examples).replace(DEFAULT_ENDPOINT, endpoint))
    daemon_options = "--publish", endpoint, "--out", tmp_path / "daemon", "--wait-for-subscribers", 1
    with start_command("run", tmp_path / "wall.jpg", *daemon_options):
        output = subprocess.check_output([sys.executable, "examples.py"], cwd=tmp_path, text=True, timeout=300)
    outputs = output.split("---\n")
    assert len(outputs) == len(examples) >= 6
    assert all(outputs)
    assert "vertical" in outputs[-1]
    for name in ("crack-1.png", "outlined.png", "site/report.html", "site/coco/annotations/instances_default.json"):
        assert (tmp_path / name).is_file()
