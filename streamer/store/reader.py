"""Reads a store, also while another process writes to it."""

import os
import sqlite3
import textwrap
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, cast

import numpy as np
from filelock import Timeout
from msgspec import DecodeError, Raw
from msgspec.json import decode

from streamer.arrays import Ints
from streamer.errors import ConfigError, InputError, StoreInUseError
from streamer.events import Box, CoverageEvent, CrackEvent, Outline, ReviewEvent, StatusEvent
from streamer.files import format_path
from streamer.inspection.evidence import Evidence
from streamer.inspection.keyframe import STORED_NODE_DTYPE, Keyframe
from streamer.mapping.links import StoredKeyframe
from streamer.results.evidence_clips import clip_outline, parse_evidence_id
from streamer.results.flight_path import Waypoint
from streamer.results.input_names import assign_unicode_slugs, assign_unique_names
from streamer.results.inspection_state import InspectionState
from streamer.results.layout import STORE_FILE
from streamer.results.mapped_findings import StoredGeometry
from streamer.results.matching import CrackGeometry
from streamer.results.numbering import Claim
from streamer.results.provenance import Provenance
from streamer.results.sightings import Sighting
from streamer.results.snapshot import Finding, InspectionSnapshot, SourcePass, UnanalysedFile
from streamer.store.inspection_loader import InspectionLoader, KeyframeRow
from streamer.store.migrations import MIGRATIONS, apply_migrations, create_store_lock, read_format_version
from streamer.store.number_table import SELECT_CLAIMS, NumberTable
from streamer.store.review_reader import ReviewReader
from streamer.store.unhashed_passes import identify_unhashed_passes

_MAX_ERROR_CHARACTERS = 120
_SELECT_PASSES = """
    SELECT id, provenance, json, is_superseded, last_frame, is_format_1 FROM passes JOIN events ON seq = status_seq
"""
_SELECT_LAST_STREAM_FRAME = """
    SELECT last_frame FROM passes JOIN events ON seq = status_seq
    WHERE passes.source = ? AND last_frame NOTNULL AND NOT is_superseded AND json_extract(json, '$.location') LIKE '%://%'
    ORDER BY id DESC LIMIT 1
"""
_SELECT_KEYFRAMES = """
    SELECT id, pass_id, json, checksum, id IN (SELECT id FROM keyframe_images), id IN pinned_keyframes
    FROM keyframes ORDER BY id
"""
_SELECT_EVIDENCE_OUTLINES = """
    SELECT bbox_xyxy, CAST(outline AS BLOB), json FROM evidence LEFT JOIN evidence_neighbours USING (id) WHERE id = ?
"""
_SELECT_COVERAGE = "SELECT pass_id, json FROM coverage JOIN events USING (seq) ORDER BY seq"
_SELECT_FINDINGS = """
    SELECT crack.json, pass_id, review.json FROM cracks
    JOIN events AS crack ON crack.seq = cracks.seq LEFT JOIN events AS review ON review.seq = review_seq
"""


class StoreReader:
    """Opening a store in an older format migrates it, or a temporary copy of it if it is read-only."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / STORE_FILE
        if not self.path.is_file():
            raise ConfigError(f"{directory} contains no {STORE_FILE}; pass the --out directory of `run` or `analyze`")
        try:
            with ExitStack() as on_failure:
                self._database = on_failure.enter_context(closing(_connect_to_store(self.path)))
                if 0 < (version := read_format_version(self._database, self.path)) < len(MIGRATIONS):
                    self._migrate_store(version)
                self.id: str = self._fetch_store_id()
                on_failure.pop_all()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise ConfigError(f"{self.path}: {_summarise_error(error)}") from None
        self.numbers = NumberTable(self._database)
        self.reviews = ReviewReader(self._fetch_rows, self._decode_json)

    def read_last_seq(self) -> int | None:
        return cast(int | None, self._fetch_rows("SELECT max(seq) FROM events")[0][0])

    def has_detections_after(self, seq: int) -> bool:
        """True if an event other than a review follows `seq`."""
        return bool(self._fetch_rows("SELECT 1 FROM events WHERE seq > ? AND type != 'review' LIMIT 1", seq))

    def has_cracks(self) -> bool:
        return bool(self._fetch_rows("SELECT 1 FROM cracks LIMIT 1"))

    def read_event_json(self, after_seq: int, limit: int) -> list[str]:
        """Return the JSON of up to `limit` events that follow `after_seq`, in order."""
        rows = self._fetch_rows("SELECT json FROM events WHERE seq > ? ORDER BY seq LIMIT ?", after_seq, limit)
        return [text for (text,) in rows]

    def read_open_cracks(self) -> list[CrackEvent]:
        """Return the latest event of each crack that has no `end` event."""
        rows = self._fetch_rows("SELECT json FROM cracks JOIN events USING (seq) WHERE is_open ORDER BY seq")
        return [self._decode_json(text, CrackEvent) for (text,) in rows]

    def read_open_gaps(self) -> list[CoverageEvent]:
        return [self._decode_json(text, CoverageEvent) for (text,) in self._fetch_rows("SELECT json FROM open_gaps")]

    def read_evidence(self, evidence_id: str) -> Evidence | None:
        stored_id, clips = parse_evidence_id(evidence_id)
        rows = self._fetch_rows("SELECT bbox_xyxy, outline, jpeg FROM evidence WHERE id = ?", stored_id)
        for box, text, jpeg in rows:
            bbox_xyxy, outline = self._decode_json(box, tuple[int, int, int, int]), self._decode_json(text, Outline)
            if clips:
                outline = [polygon.tolist() for polygon in clip_outline(list(map(np.array, outline)), bbox_xyxy, clips)]
            return Evidence(evidence_id, bbox_xyxy, outline, jpeg)
        return None

    def read_keyframe_jpeg(self, keyframe_id: int) -> bytes | None:
        """Return None if the image was deleted to stay within `disk_budget_mb`, or could not be stored."""
        rows = self._fetch_rows("SELECT jpeg FROM keyframe_images WHERE id = ?", keyframe_id)
        return rows[0][0] if rows else None

    def read_evidence_outlines(self, evidence_id: str) -> tuple[Box, list[Ints], dict[str, list[Ints]]] | None:
        """Return the evidence's `bbox_xyxy`, `outline` and `neighbours`, with each polygon as an array."""
        stored_id, clips = parse_evidence_id(evidence_id)
        for box, outline, neighbours in self._fetch_rows(_SELECT_EVIDENCE_OUTLINES, stored_id):
            texts = self._decode_json(neighbours, dict[str, Raw]) if neighbours else {}
            try:
                outlines = {crack_id: _parse_outline(bytes(text)) for crack_id, text in texts.items()}
                bbox_xyxy = self._decode_json(box, tuple[int, int, int, int])
                return bbox_xyxy, clip_outline(_parse_outline(outline), bbox_xyxy, clips), outlines
            except ValueError:
                raise self._make_damage_error(f"evidence {evidence_id} has an invalid outline") from None
        return None

    def read_evidence_jpeg(self, evidence_id: str) -> bytes | None:
        rows = self._fetch_rows("SELECT jpeg FROM evidence WHERE id = ?", parse_evidence_id(evidence_id)[0])
        return rows[0][0] if rows else None

    def read_logo(self) -> bytes | None:
        """Return the PNG or JPEG file that was stored with the report details."""
        rows = self._fetch_rows("SELECT logo FROM report_details")
        return rows[0][0] if rows else None

    def read_stored_finding(self, crack_id: str) -> Finding | None:
        """Return a crack's latest event with its own latest review, whatever has become of it since."""
        rows = self._fetch_rows(f"{_SELECT_FINDINGS} WHERE cracks.id = ?", crack_id)
        return self._decode_finding(*rows[0]) if rows else None

    def read_last_stream_frame(self, source: str) -> Waypoint | None:
        rows = self._fetch_rows(_SELECT_LAST_STREAM_FRAME, source)
        return self._decode_json(rows[0][0], Waypoint) if rows else None

    def read_passes(self, source: str | None = None) -> dict[int, SourcePass]:
        """Return the passes by id, without waypoints and coverage events.

        `is_superseded` is set only on those that were removed, or replaced in a format 1 store. `select_current_pass`
        chooses among the others.
        """
        if source is None:
            rows = self._fetch_rows(f"{_SELECT_PASSES} ORDER BY id")
        else:
            rows = self._fetch_rows(f"{_SELECT_PASSES} WHERE passes.source = ? ORDER BY id", source)
        passes = {}
        for pass_id, provenance, status, is_superseded, last_frame, is_format_1 in rows:
            passes[pass_id] = source_pass = SourcePass(
                pass_id,
                self._decode_json(provenance, Provenance),
                self._decode_json(status, StatusEvent),
                bool(is_superseded),
                last_frame=last_frame and self._decode_json(last_frame, Waypoint),
                is_format_1=bool(is_format_1),
            )
            if source_pass.provenance.file:
                source_pass.status.location = format_path(source_pass.local_path)
        identify_unhashed_passes(passes.values(), self._read_geometries)
        assign_unique_names(passes.values())
        assign_unicode_slugs(passes.values())
        return passes

    def read_unanalysed_files(self) -> list[UnanalysedFile]:
        """Return the pending files, and those that were skipped without being opened."""
        rows = self._fetch_rows("SELECT json FROM unanalysed_files")
        return [self._decode_json(text, UnanalysedFile) for (text,) in rows]

    def read_snapshot(self, is_cancelled: Callable[[], bool] = lambda: False) -> InspectionSnapshot:
        """Return one numbered finding for each physical crack, after registering the keyframes that are new.

        Registration stops when `is_cancelled` returns True. The cracks in the other keyframes are then listed once for
        each view, and no number is stored.
        """
        return self.read_inspection(is_cancelled).build_snapshot()

    def read_detections(self, is_cancelled: Callable[[], bool], max_new_keyframe_count: int) -> InspectionSnapshot:
        """Return the findings without numbers or shape edits. Registration also stops at `max_new_keyframe_count`."""
        return self._read_contents().load_detections(is_cancelled, max_new_keyframe_count).snapshot

    def read_inspection(self, is_cancelled: Callable[[], bool] = lambda: False) -> InspectionState:
        """Return what `read_snapshot` is built from, to which a daemon applies further actions."""
        return self._read_contents().load_state(self.numbers, is_cancelled)

    def close(self) -> None:
        self._database.close()

    def _read_contents(self) -> InspectionLoader:
        with self._database:
            self._fetch_rows("BEGIN")  # One read transaction isolates these queries from concurrent commits.
            geometries = {
                crack_id: StoredGeometry(first_seq, self._check_nodes(nodes))
                for crack_id, first_seq, nodes in self._fetch_rows("SELECT * FROM crack_nodes WHERE length(nodes)")
            }
            passes, cracks = self._read_passes_and_cracks()
            for finding in cracks:
                if finding.crack.id in geometries:  # The daemon merged it as a returning crack, so it is still a view.
                    finding.crack.merged_into = None
            snapshot = InspectionSnapshot.from_findings(
                self.id, self.read_last_seq(), passes, cracks, self.read_unanalysed_files(), self._read_sightings
            )
            snapshot.details = self.reviews.read_details()
            keyframe_rows = [
                KeyframeRow(StoredKeyframe(key, pass_id, self._decode_json(text, Keyframe)), *values)
                for key, pass_id, text, *values in self._fetch_rows(_SELECT_KEYFRAMES)
                if pass_id in snapshot.passes
            ]
            return InspectionLoader(
                directory=self.path.parent,
                read_jpeg=self.read_keyframe_jpeg,
                read_sightings=self._read_sightings,
                views=snapshot,
                cracks=cracks,
                geometries=geometries,
                keyframe_rows=keyframe_rows,
                claims=list(map(Claim._make, self._fetch_rows(SELECT_CLAIMS))),
                added_reviews=self.reviews.read_added_reviews(),
                shape_edits=self.reviews.read_shape_edits(),
            )

    def _read_passes_and_cracks(self) -> tuple[dict[int, SourcePass], list[Finding]]:
        passes = self.read_passes()
        try:
            for pass_id, text in self._fetch_rows("SELECT pass_id, json FROM waypoints ORDER BY rowid"):
                passes[pass_id].waypoints.append(self._decode_json(text, Waypoint))
            for pass_id, text in self._fetch_rows(_SELECT_COVERAGE):
                passes[pass_id].coverage.append(self._decode_json(text, CoverageEvent))
            rows = self._fetch_rows(_SELECT_FINDINGS)
            return passes, [self._decode_finding(crack, passes[pass_id].id, review) for crack, pass_id, review in rows]
        except KeyError as error:
            raise self._make_damage_error(f"pass {error} is missing") from None

    def _decode_finding(self, crack: str, pass_id: int, review: str | None) -> Finding:
        review_event = self._decode_json(review, ReviewEvent) if review else None
        return Finding(self._decode_json(crack, CrackEvent), pass_id, review_event)

    def _check_nodes(self, nodes: object) -> bytes:
        if not isinstance(nodes, bytes) or len(nodes) % STORED_NODE_DTYPE.itemsize:
            raise self._make_damage_error("a crack's geometry is invalid")
        return nodes

    def _fetch_store_id(self) -> str:
        for (store_id,) in self._database.execute("SELECT id FROM store").fetchall():
            return str(store_id)
        raise self._make_damage_error("it has no id")

    def _read_geometries(self, pass_id: int) -> list[CrackGeometry]:
        rows = self._fetch_rows("SELECT json FROM cracks JOIN events USING (seq) WHERE pass_id = ?", pass_id)
        cracks = (self._decode_json(text, CrackEvent) for (text,) in rows)
        return [CrackGeometry(crack, self._read_sightings) for crack in cracks if not crack.merged_into]

    def _read_sightings(self, crack_id: str) -> list[Sighting]:
        rows = self._fetch_rows("SELECT json FROM sightings WHERE crack_id = ?", crack_id)
        return [self._decode_json(text, Sighting) for (text,) in rows]

    def _migrate_store(self, version: int) -> None:
        if not _is_writable(self.path):
            # SQLite keeps a database with an empty name in a temporary file, and deletes that on closing.
            with closing(self._database) as original:
                self._database = sqlite3.connect("", check_same_thread=False)
                original.backup(self._database)
            apply_migrations(self._database, self.path)
            return
        try:
            with create_store_lock(self.path.parent):
                apply_migrations(self._database, self.path)
        except Timeout:
            raise StoreInUseError(
                f"{self.path} has format {version} and is in use by a running daemon of an older crack-streamer; "
                "stop that daemon, so that the store can be migrated"
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot migrate {self.path} from format {version}: {error.strerror}") from None

    def _fetch_rows(self, query: str, *parameters: object) -> list[Any]:
        try:
            return self._database.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise InputError(f"{self.path}: {_summarise_error(error)}") from None
        except UnicodeDecodeError:  # SQLite's own error message quotes the damaged bytes.
            raise self._make_damage_error("a value is not UTF-8") from None

    def _decode_json[T](self, text: str, value_type: type[T]) -> T:
        try:
            return decode(text, type=value_type)
        except (DecodeError, UnicodeDecodeError, TypeError) as error:
            raise self._make_damage_error(
                f"invalid {getattr(value_type, '__name__', 'value')}: {_summarise_error(error)}"
            ) from None

    def _make_damage_error(self, cause: str) -> InputError:
        return InputError(f"{self.path} is damaged ({cause}); restore it from a backup, or analyse into a new --out")


def _parse_outline(text: bytes) -> list[Ints]:
    """Parse compact JSON. Decoding it to nested lists first would take four times as long."""
    polygons = text.split(b"]],[[") if text != b"[]" else []
    return [np.fromstring(polygon.translate(None, b"[]"), np.int32, sep=",").reshape(-1, 2) for polygon in polygons]


def _summarise_error(error: Exception) -> str:
    """An error message may quote a whole stored value."""
    return textwrap.shorten(str(error), _MAX_ERROR_CHARACTERS)


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def _connect_to_store(path: Path) -> sqlite3.Connection:
    """Reading in WAL mode creates files, unless the database is declared immutable or those files exist already."""
    is_immutable = not os.access(path.parent, os.W_OK) and not path.with_name(f"{path.name}-wal").exists()
    return sqlite3.connect(f"{path.absolute().as_uri()}?immutable={is_immutable:d}", uri=True, check_same_thread=False)
