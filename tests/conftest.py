import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from streamer import Detector
from streamer.synthetic.flight import SyntheticFlight
from tests.support.browser import start_chromium
from tests.support.requirements import skip_unless
from tests.support.rtsp import RtspServer

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# Hypothesis also draws the constants of every imported source module, so the examples would depend on the test order.
providers.is_local_module_file = lambda path: False

# OpenMP threads busy-wait, which makes training many times slower when other tests run in parallel.
os.environ["OMP_NUM_THREADS"] = "1"

REPOSITORY_ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True, scope="session")
def _isolated_user_directories(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("XDG_STATE_HOME", "XDG_CACHE_HOME"):
            patch.setenv(variable, str(tmp_path_factory.mktemp("user")))
        yield


@pytest.fixture(scope="session")
def detector():
    with Detector(backend="cpu") as detector:
        yield detector


@pytest.fixture(scope="session")
def flight():
    return SyntheticFlight.generate((640, 360), 60, seed=3)


@pytest.fixture(scope="session")
def flight_video(flight, tmp_path_factory):
    path = tmp_path_factory.mktemp("flight") / "flight.mp4"
    flight.write_video(path)
    return path


@pytest.fixture(scope="session")
def real_data():
    directory = Path(os.environ.get("CRACK_DATA", REPOSITORY_ROOT.parent / "shared" / "data"))
    skip_unless(directory.is_dir(), "the real crack data is missing: set CRACK_DATA (see docs/training.md)")
    return directory


@pytest.fixture
def rtsp_server(tmp_path):
    skip_unless(shutil.which("mediamtx") and shutil.which("ffmpeg"), "mediamtx and ffmpeg must be on PATH")
    server = RtspServer(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def browser():
    with start_chromium() as browser:
        yield browser
