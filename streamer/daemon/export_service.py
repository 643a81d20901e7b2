"""Renders the file that an `export` request names, with the latest reviews."""

import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from streamer.config import Units
from streamer.errors import InputError, OutputError
from streamer.events import encode
from streamer.results.inspection_state import InspectionState
from streamer.results.layout import SURFACES_DIRECTORY
from streamer.store.reader import StoreReader

SNAPSHOT_NAME, _LOGO_NAME = "inspection.json", "logo"


class UnknownExportError(InputError):
    """The client has asked for a file that does not exist."""


def read_report_units(reader: StoreReader) -> Units:
    from streamer.exports.report_settings import read_saved_settings

    return reader.reviews.read_details().units or read_saved_settings(reader.path.parent).units


@dataclass(frozen=True)
class ExportService:
    directory: Path
    stop_event: threading.Event
    observe_state: Callable[[InspectionState], object]
    """Receives the state behind each inspection.json, which is what reviewers then act on."""

    def render_file(self, name: str) -> bytes:
        with closing(StoreReader(self.directory)) as reader:
            content = self._render_snapshot(reader) if name == SNAPSHOT_NAME else self._render_document(reader, name)
        if self.stop_event.is_set():
            raise OutputError("the daemon is stopping")
        return content

    def _render_snapshot(self, reader: StoreReader) -> bytes:
        state = reader.read_inspection(self.stop_event.is_set)
        snapshot = state.build_snapshot()
        if not self.stop_event.is_set():
            self.observe_state(state)
        return encode(snapshot)

    def _render_document(self, reader: StoreReader, name: str) -> bytes:
        # Most daemons never need the templates.
        from streamer.exports.documents import DOCUMENTS, PDF_FILE
        from streamer.exports.mosaics import MosaicSheet
        from streamer.exports.report import render_pdf
        from streamer.exports.surface_plans import list_surface_plans

        if name == _LOGO_NAME:
            if (logo := reader.read_logo()) is None:
                raise UnknownExportError("no logo is stored")
            return logo
        if name not in (*DOCUMENTS, PDF_FILE) and not name.startswith(f"{SURFACES_DIRECTORY}/"):
            names = ", ".join([*DOCUMENTS, PDF_FILE, SNAPSHOT_NAME, _LOGO_NAME])
            raise UnknownExportError(f"an export's name must be one of {names} or {SURFACES_DIRECTORY}/<surface>.jpg")
        snapshot = reader.read_snapshot(self.stop_event.is_set)
        if name == PDF_FILE:
            return render_pdf(snapshot, reader)
        if name in DOCUMENTS:
            return "".join(
                takewhile(lambda _: not self.stop_event.is_set(), DOCUMENTS[name](snapshot, reader))
            ).encode()
        for plan in list_surface_plans(snapshot):
            if name == f"{SURFACES_DIRECTORY}/{plan.surface.name}.jpg":
                return MosaicSheet(plan, snapshot, reader, read_report_units(reader)).load_jpeg()
        raise UnknownExportError("no surface has this name")
