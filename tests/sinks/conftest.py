from contextlib import closing

import pytest

from tests.support.receivers import Broker, serve_webhook


@pytest.fixture
def webhook():
    with serve_webhook() as server:
        yield server


@pytest.fixture
def broker(tmp_path):
    with closing(Broker(tmp_path)) as broker:
        yield broker
