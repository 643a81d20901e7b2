"""Silences a library for this package's calls only, since the program that imports this package may use it too."""

import logging
import traceback


def discard_library_logs(library: str, *caller_modules: str) -> None:
    """Drop each record that `library` logs while a function of `caller_modules` is on the stack."""

    def is_from_other_caller(_: logging.LogRecord) -> bool:
        return not any(frame.f_globals.get("__name__") in caller_modules for frame, _ in traceback.walk_stack(None))

    # A logger's filters do not apply to the records of its children.
    for name in {library, *(name for name in logging.root.manager.loggerDict if name.startswith(f"{library}."))}:
        logging.getLogger(name).addFilter(is_from_other_caller)
