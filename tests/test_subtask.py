import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from streamer.subtask import Subtask


def test_idle_pool_runs_the_call():
    with ThreadPoolExecutor(1) as executor:
        subtask = Subtask(executor, threading.get_ident)
    assert subtask.get_result() != threading.get_ident()


def test_caller_runs_the_call_once_if_the_pool_is_busy():
    thread_ids, is_released = [], threading.Event()
    with ThreadPoolExecutor(1) as executor:
        executor.submit(is_released.wait)
        subtask = Subtask(executor, lambda: thread_ids.append(threading.get_ident()) or 7)
        results = [subtask.get_result(), subtask.get_result()]
        is_released.set()
    assert (results, thread_ids) == ([7, 7], [threading.get_ident()])


@pytest.mark.parametrize("is_pool_busy", [False, True])
def test_exception_is_raised_at_every_read(is_pool_busy):
    is_released = threading.Event()
    with ThreadPoolExecutor(1 if is_pool_busy else 2) as executor:
        executor.submit(is_released.wait, 60)
        subtask = Subtask(executor, lambda: 1 / 0)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                subtask.get_result()
        is_released.set()
