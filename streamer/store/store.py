"""Writes to the SQLite store in an output directory. One process at a time may do so."""

import sqlite3
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from streamer.errors import ConfigError, OutputError, StoreInUseError
from streamer.events import CoverageEvent, CrackEvent, Event, ReviewEvent, StatusEvent, encode
from streamer.files import format_path
from streamer.inspection.evidence import Evidence
from streamer.inspection.keyframe import Keyframe
from streamer.results.flight_path import Waypoint
from streamer.results.layout import STORE_FILE
from streamer.results.provenance import Provenance
from streamer.results.sightings import Sighting
from streamer.results.snapshot import UnanalysedFile
from streamer.results.source_pass import group_by_input, is_finishing_status, select_current_pass
from streamer.store.migrations import apply_migrations, create_store_lock, read_format_version
from streamer.store.pruning import ImagePruner
from streamer.store.reader import StoreReader
from streamer.store.review_records import ReviewRecord, write_review_record

_LATEST_PASS_ID = "(SELECT max(id) FROM passes WHERE source = :source)"
_UPSERT_CRACK = f"""
    INSERT INTO cracks VALUES (:id, :seq, :evidence_id, :is_open, {_LATEST_PASS_ID}, NULL)
    ON CONFLICT (id) DO UPDATE SET seq = :seq, evidence_id = :evidence_id, is_open = :is_open
"""
_UPSERT_NODES = "INSERT INTO crack_nodes VALUES (?, ?, ?) ON CONFLICT (crack_id) DO UPDATE SET nodes = excluded.nodes"
_INSERT_KEYFRAME = f"INSERT INTO keyframes VALUES (NULL, {_LATEST_PASS_ID}, :index, :checksum, :json)"
_DELETE_UNANALYSED_FILE = f"""
    WITH file (id, size) AS (
        SELECT json_extract(provenance, '$.file.input_id'), json_extract(provenance, '$.file.size_bytes')
        FROM passes WHERE id = {_LATEST_PASS_ID}
    )
    DELETE FROM unanalysed_files WHERE input_id = (SELECT id FROM file)
    OR (location = :location AND input_id = '' AND size_bytes IN (0, (SELECT size FROM file)))
"""
_HAS_ONLY_FORMAT_1_PASSES = "SELECT min(is_format_1) FROM passes"


class EventRecord(NamedTuple):
    event: Event
    evidence: Evidence | None = None
    provenance: Provenance | None = None
    """Set on the status event that starts a pass."""
    nodes: bytes | None = None
    """Replaces the stored geometry of a crack."""


class KeyframeRecord(NamedTuple):
    source: str
    keyframe: Keyframe
    jpeg: bytes | None


class WaypointRecord(NamedTuple):
    source: str
    waypoint: Waypoint


class LastFrameRecord(NamedTuple):
    source: str
    frame: Waypoint


class OpenGapRecord(NamedTuple):
    """It is deleted when a coverage event with its source and reason is stored."""

    gap: CoverageEvent


class UnanalysedFileRecord(NamedTuple):
    """It is deleted when a pass over `input_id`, or else over its location and size, has finished."""

    file: UnanalysedFile
    size_bytes: int | None
    """Distinguishes the files that different cards had at one location."""
    input_id: str | None = None


class MovedFileRecord(NamedTuple):
    """Updates the path and time stamps of the file that a pass has read."""

    pass_id: int
    provenance: Provenance


type StoreRecord = (
    EventRecord
    | KeyframeRecord
    | WaypointRecord
    | LastFrameRecord
    | OpenGapRecord
    | Sighting
    | UnanalysedFileRecord
    | MovedFileRecord
    | ReviewRecord
)


class Store:
    """A commit survives a crash of this process. With `fsync`, which is slower, it also survives a power failure."""

    def __init__(self, directory: Path, *, budget_mb: float | None = None, fsync: bool = False) -> None:
        self.stream_keyframe_budget_mb: float | None = None
        """Limits only the keyframe images of streams. It never removes evidence, or a keyframe that a review uses."""
        self.path = directory / STORE_FILE
        self._budget_bytes = budget_mb and budget_mb * 1e6
        with ExitStack() as resources:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                resources.enter_context(create_store_lock(directory))
                self._database = resources.enter_context(closing(sqlite3.connect(self.path, check_same_thread=False)))
                self._configure_database(fsync)
                self.reader = resources.enter_context(closing(StoreReader(directory)))
                self.first_seq: int = self._database.execute("SELECT closed_seq + 1 FROM store").fetchone()[0]
                if self._database.execute(_HAS_ONLY_FORMAT_1_PASSES).fetchone()[0]:
                    self.reader.read_snapshot()  # Numbers the findings that 0.1.0 did not, before any is added.
            except Timeout:
                raise StoreInUseError(
                    f"{directory} is in use by another crack-streamer process; choose a different --out"
                ) from None
            except FileExistsError:
                raise ConfigError(f"cannot write to {directory}: it is a file, but --out must be a directory") from None
            except OSError as error:
                raise ConfigError(f"cannot write to {directory}: {error.strerror}") from None
            except sqlite3.Error as error:
                raise ConfigError(f"{self.path}: {error}") from None
            self.id, self.last_seq = self.reader.id, self.reader.read_last_seq()
            self._pruner = ImagePruner(self._database, self.path)
            self._resources = resources.pop_all()

    def commit_records(self, records: Sequence[StoreRecord]) -> None:
        """Store the records in one transaction, and give each event the next `seq`.

        Raises `OutputError` if the transaction fails. Nothing is then stored, and no event has a `seq`.
        """
        seq = self.last_seq
        try:
            with self._open_transaction():
                for record in records:
                    if isinstance(record, EventRecord):
                        seq = (seq or 0) + 1
                        self.stamp_event(record.event, seq=seq, last_seq=seq)
                    self._write_record(record)
                if self.stream_keyframe_budget_mb:
                    self._pruner.prune_stream_keyframes(self.stream_keyframe_budget_mb * 1e6)
                if self._budget_bytes and any(isinstance(record, EventRecord | KeyframeRecord) for record in records):
                    self._pruner.prune_images(self._budget_bytes)
        except OutputError:
            for record in records:
                if isinstance(record, EventRecord):
                    record.event.seq = None
            raise
        self.last_seq = seq

    def stamp_event(self, event: Event, *, seq: int | None, last_seq: int | None) -> None:
        """Set the fields from which a subscriber detects missed events."""
        event.store_id, event.seq = self.id, seq
        if isinstance(event, StatusEvent):
            event.first_seq, event.last_seq = self.first_seq, last_seq

    def mark_complete(self) -> None:
        """Record that every source has ended, so that the next run's `first_seq` follows this run's last event."""
        replaced_pass_ids, all_passes = [], self.reader.read_passes().values()
        identified_rows = [
            (_encode_json(item.provenance), item.id) for item in all_passes if item.is_unhashed and item.provenance.file
        ]
        for passes in group_by_input(all_passes).values():
            current_pass = select_current_pass(passes)
            replaced_pass_ids += [source_pass.id for source_pass in passes if source_pass is not current_pass]
        with self._open_transaction():
            # Readers then need not compare the cracks of these passes again.
            self._database.executemany("UPDATE passes SET provenance = ? WHERE id = ?", identified_rows)
            self._delete_keyframes(replaced_pass_ids)
            self._database.execute("UPDATE store SET closed_seq = ?", (self.last_seq or 0,))

    def remove_inputs(self, pass_ids: Collection[int], locations: Iterable[str]) -> None:
        """Exclude the passes, and the unanalysed files at `locations`, from the results. No event is deleted."""
        with self._open_transaction():
            self._database.executemany("UPDATE passes SET is_superseded = 1 WHERE id = ?", zip(pass_ids))
            self._database.executemany("DELETE FROM unanalysed_files WHERE location = ?", zip(locations))
            self._delete_keyframes(pass_ids)

    def close(self) -> None:
        self._resources.close()

    def _configure_database(self, fsync: bool) -> None:
        if read_format_version(self._database, self.path) == 0:
            self._database.execute("PRAGMA auto_vacuum = FULL")  # Lets pruning shrink the file.
        self._database.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        apply_migrations(self._database, self.path)

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except sqlite3.Error as error:
            raise OutputError(f"{self.path}: {error}") from None

    def _write_record(self, record: StoreRecord) -> None:
        execute = self._database.execute
        match record:
            case EventRecord():
                self._insert_event(record)
            case KeyframeRecord(source, keyframe, jpeg):
                values = {"source": source, "index": keyframe.frame_index, "json": _encode_json(keyframe)}
                cursor = execute(_INSERT_KEYFRAME, values | {"checksum": zlib.crc32(jpeg or b"")})
                if jpeg:
                    self._pruner.added_keyframe_bytes += len(jpeg)
                    execute("INSERT INTO keyframe_images VALUES (?, ?)", (cursor.lastrowid, jpeg))
            case WaypointRecord(source, waypoint):
                row = {"source": source, "json": _encode_json(waypoint)}
                execute(f"INSERT INTO waypoints VALUES ({_LATEST_PASS_ID}, :json)", row)
            case LastFrameRecord(source, frame):
                row = {"source": source, "json": _encode_json(frame)}
                execute(f"UPDATE passes SET last_frame = :json WHERE id = {_LATEST_PASS_ID}", row)
            case OpenGapRecord(gap):
                execute(
                    "INSERT OR REPLACE INTO open_gaps VALUES (?, ?, ?)", (gap.source, gap.reason, _encode_json(gap))
                )
            case Sighting():
                execute("INSERT INTO sightings VALUES (?, ?)", (record.crack_id, _encode_json(record)))
            case UnanalysedFileRecord(file, size_bytes, input_id):
                file_row = file.location, input_id or "", size_bytes or 0, _encode_json(file)
                execute("INSERT OR REPLACE INTO unanalysed_files VALUES (?, ?, ?, ?)", file_row)
            case MovedFileRecord(pass_id, provenance):
                execute("UPDATE passes SET provenance = ? WHERE id = ?", (_encode_json(provenance), pass_id))
                # `run` records a file as pending before it is hashed, so it may have been this one.
                assert provenance.file and provenance.file.local_path  # noqa: PT018
                execute(
                    "DELETE FROM unanalysed_files WHERE location = ? AND input_id = '' AND size_bytes = ?",
                    (format_path(provenance.file.local_path), provenance.file.size_bytes),
                )
            case _:
                write_review_record(self._database, record)

    def _insert_event(self, record: EventRecord) -> None:
        (event, evidence, provenance, nodes), execute = record, self._database.execute
        keys = {"seq": event.seq, "source": event.source}
        execute("INSERT INTO events VALUES (?, ?, ?, ?)", (event.seq, event.type, event.source, _encode_json(event)))
        if provenance:
            row = keys | {"provenance": _encode_json(provenance)}
            execute("INSERT INTO passes VALUES (:seq, :source, :provenance, :seq, 0, NULL, 0)", row)
        match event:
            case StatusEvent():
                execute(f"UPDATE passes SET status_seq = :seq WHERE id = {_LATEST_PASS_ID}", keys)
                if is_finishing_status(event):
                    execute(_DELETE_UNANALYSED_FILE, keys | {"location": event.location})
            case CrackEvent() if event.drawn_by:
                pass  # Its shape edit is what makes it a finding.
            case CrackEvent():
                crack = {"id": event.id, "evidence_id": event.evidence_id, "is_open": event.state != "end"}
                execute(_UPSERT_CRACK, keys | crack)
                if nodes is not None:
                    execute(_UPSERT_NODES, (event.id, event.seq, nodes))
            case ReviewEvent():
                if not execute("UPDATE cracks SET review_seq = ? WHERE id = ?", (event.seq, event.crack_id)).rowcount:
                    execute("INSERT OR REPLACE INTO added_findings VALUES (?, ?)", (event.crack_id, event.seq))
                execute(
                    "INSERT OR IGNORE INTO reviewed_evidence SELECT evidence_id FROM cracks WHERE id = ?",
                    (event.crack_id,),
                )
            case CoverageEvent():
                execute(f"INSERT INTO coverage VALUES (:seq, {_LATEST_PASS_ID})", keys)
                execute("DELETE FROM open_gaps WHERE source = ? AND reason = ?", (event.source, event.reason))
            case _:
                raise TypeError(f"events of type {event.type!r} cannot be stored")
        if evidence:
            geometry = _encode_json(evidence.bbox_xyxy), _encode_json(evidence.outline)
            execute("INSERT INTO evidence VALUES (?, ?, ?, ?, ?)", (evidence.id, event.seq, *geometry, evidence.jpeg))
            if neighbours := evidence.neighbours:
                execute("INSERT INTO evidence_neighbours VALUES (?, ?)", (evidence.id, _encode_json(neighbours)))

    def _delete_keyframes(self, pass_ids: Collection[int]) -> None:
        """A keyframe that a shape edit refers to is kept."""
        keyframe_ids = "(SELECT id FROM keyframes WHERE pass_id = ? AND id NOT IN pinned_keyframes)"
        for table in ("keyframe_images", "keyframes"):
            self._database.executemany(f"DELETE FROM {table} WHERE id IN {keyframe_ids}", zip(pass_ids))


def _encode_json(value: object) -> str:
    return encode(value).decode()
