"""A subprocess that exchanges pickled messages with its parent, through its standard input and output.

`multiprocessing` is not used, because its children import the main script again. That would repeat a call to
`streamer.analyze` in a script without a `__main__` guard. It also refuses to start children from a daemonic process.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from streamer.errors import StreamerError
from streamer.process_settings import configure_process


class WorkerError(StreamerError):
    """A worker failed because of its own input. The other inputs can still be analysed."""


class ParentConnection:
    """The child's end of the pipes. Any thread may use it. The child exits as soon as either pipe is closed."""

    def __init__(self) -> None:
        self._messages: SimpleQueue[Any] = SimpleQueue()
        self._output, self._output_lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
        os.dup2(2, 1)  # Output from a library must not corrupt the messages.
        threading.Thread(target=self._read_messages, name="parent", daemon=True).start()

    def receive_message(self) -> Any:
        return self._messages.get()

    def send_message(self, message: object) -> None:
        """Blocks while the parent is not reading."""
        data = pickle.dumps(message)
        with self._output_lock:
            try:
                self._output.write(data)
                self._output.flush()
            except OSError:
                os._exit(1)

    def _read_messages(self) -> None:
        try:
            while True:
                self._messages.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(1)


class WorkerProcess:
    """Runs `entry_point` in a child, which never outlives this process. Its command line holds no arguments."""

    def __init__(self, entry_point: Callable[[ParentConnection], object]) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}  # noqa: PTH100
        command = [sys.executable, "-P", "-c", f"from {__name__} import run_child; run_child()"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.pid = self._process.pid
        self.send_message(entry_point)

    def send_message(self, message: object) -> None:
        """If the child has died, the message is discarded, and `receive_message` reports that."""
        assert self._process.stdin
        data = pickle.dumps(message)
        with suppress(OSError, ValueError):
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def receive_message(self) -> Any:
        """Raises `EOFError` if the child has died."""
        assert self._process.stdout
        try:
            return pickle.load(self._process.stdout)
        except (OSError, ValueError, pickle.UnpicklingError):  # The pipe is closed, or the message is truncated.
            raise EOFError from None

    def kill(self) -> int:
        """Return the exit status, which is minus the signal's number if one ended the child. Any thread may call it."""
        self._process.kill()
        with suppress(BrokenPipeError), self._process:  # This closes the pipes.
            pass
        return self._process.wait()


def serve_calls(connection: ParentConnection) -> None:
    """An entry point that calls each function that it receives, and replies with the result or a `StreamerError`."""
    while True:
        function = connection.receive_message()
        try:
            connection.send_message(function())
        except Exception as error:  # noqa: BLE001 - It must end only this call.
            connection.send_message(_convert_error(error))


def run_child() -> None:
    configure_process()
    # A terminal or a service manager signals the whole process group, and the parent then stops its workers in order.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    connection = ParentConnection()
    try:
        connection.receive_message()(connection)
    except Exception as error:  # noqa: BLE001 - A traceback on stderr could contain a stream's URL.
        connection.send_message(_convert_error(error))
    os._exit(1)


def _convert_error(error: Exception) -> StreamerError:
    """Return an error that can be pickled, and whose message holds no credentials."""
    return error if isinstance(error, StreamerError) else WorkerError(f"its worker failed with {type(error).__name__}")
