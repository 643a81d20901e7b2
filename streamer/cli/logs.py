"""Logging to stderr, as plain text or as one JSON object a line."""

import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime

from pythonjsonlogger.core import LogData
from pythonjsonlogger.json import JsonFormatter


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up for each record, because the progress bar replaces it.
        with suppress(OSError):
            sys.stderr.write(f"{self.format(record)}\n")


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + super().format(record)


class _JsonFormatter(JsonFormatter):
    def add_fields(self, log_data: LogData, record: logging.LogRecord, message_dict: LogData) -> None:
        log_data["time"] = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        log_data["level"] = record.levelname.lower()
        super().add_fields(log_data, record, message_dict)


_HANDLER = _StderrHandler()


def start_logging() -> None:
    set_log_format("plain")
    logger = logging.getLogger("streamer")
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Some libraries add a handler to the root logger.
    logging.getLogger("urllib3").setLevel(logging.ERROR)  # Its warnings contain URLs, which may hold credentials.


def set_log_format(name: str | None) -> None:
    _HANDLER.setFormatter(_JsonFormatter() if name == "json" else _PlainFormatter())
