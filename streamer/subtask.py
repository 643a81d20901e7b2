"""Offloads parts of a sequential job to a thread pool, if that has idle threads."""

from collections.abc import Callable
from concurrent.futures import Executor, Future


class Subtask[Result]:
    """A call that the pool may run ahead of time. If it has not started when its result is needed, it runs inline.

    The caller therefore never waits behind the pool's other jobs. Without an executor, the call runs at once.
    """

    def __init__(self, executor: Executor | None, function: Callable[[], Result]) -> None:
        self._function: Callable[[], Result] | None = function
        if executor:
            self._future = executor.submit(function)
        else:
            self._run_inline(function)

    def get_result(self) -> Result:
        """Return the call's result, or raise its exception. Only one thread may call this."""
        if self._function and self._future.cancel():
            self._run_inline(self._function)
        self._function = None  # Its arguments may include a frame.
        return self._future.result()

    def _run_inline(self, function: Callable[[], Result]) -> None:
        future: Future[Result] = Future()
        future.set_result(function())
        self._future = future
