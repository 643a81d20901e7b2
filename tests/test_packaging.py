import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.commands import parse_events

CHECKOUT = Path(__file__).parents[1]


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(
        CHECKOUT, directory / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    run_pip("wheel", "--no-deps", "--wheel-dir", directory, source)
    return next(directory.glob("*.whl"))


def test_wheel_contains_one_package_with_every_module_kernel_and_model(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        f"{prefix}{path.relative_to(CHECKOUT).as_posix()}"
        for directory, prefix in (("streamer", ""), ("kernels", "streamer/"), ("engines", "streamer/"))
        for path in (CHECKOUT / directory).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert names == expected
    assert sum(path.stat().st_size for path in (CHECKOUT / "engines").iterdir()) < 15e6


def test_wheel_installed_outside_the_checkout_runs_without_torch(wheel, flight_video, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    run_pip("--python", tmp_path / "env/bin/python", "install", "--no-compile", wheel)
    assert not list((tmp_path / "env").glob("lib/*/site-packages/torch*"))

    def run_installed(*arguments):
        return subprocess.run(
            [tmp_path / "env/bin/crack-streamer", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    frames = parse_events(run_installed("analyze", flight_video, "--out", "out", "--jsonl").stdout, "frame")
    assert len(frames) == 60
    assert frames[0]["cracks"]
    assert "<article" in (tmp_path / "out/report.html").read_text()
    assert list((tmp_path / "env").glob("lib/*/site-packages/streamer/web/static/main.js"))
    script = "import streamer; print(streamer.open_results('out').findings[0].plot().ndim)"
    assert subprocess.check_output([tmp_path / "env/bin/python", "-c", script], cwd=tmp_path, text=True) == "3\n"
    result = run_installed("train", ".", "--out", "models")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert ".[train]" in result.stderr
