"""Signal handling for `run` and `analyze`."""

import signal

from streamer.pipeline.monitor import OutputMonitor


class RunMonitor(OutputMonitor):
    def install_signal_handlers(self) -> None:
        """Make the first SIGINT or SIGTERM set `stop_event`. A repeat of that signal terminates the process."""

        def request_stop(signal_number: int, _: object) -> None:
            signal.signal(signal_number, signal.SIG_DFL)
            self.stop_event.set()

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, request_stop)

    def restore_signal_handlers(self) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
