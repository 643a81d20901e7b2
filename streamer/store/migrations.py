"""The store's schema, as an ordered list of SQL scripts. `PRAGMA user_version` counts those that have been applied.

A pass is one run over one source, and its id is the `seq` of its `connecting` status. `closed_seq` is the last `seq` of
the last run that ended without a crash.
"""

import sqlite3
import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock

from streamer.errors import ConfigError
from streamer.store.format_1_numbers import Format1Ranking

_CREATE_FORMAT_1 = """
    CREATE TABLE store (id TEXT NOT NULL, closed_seq INTEGER NOT NULL);
    CREATE TABLE events (seq INTEGER PRIMARY KEY, type TEXT NOT NULL, source TEXT NOT NULL, json TEXT NOT NULL);
    CREATE TABLE passes (
        id INTEGER PRIMARY KEY REFERENCES events, source TEXT NOT NULL, provenance TEXT NOT NULL,
        status_seq INTEGER NOT NULL REFERENCES events, is_superseded INTEGER NOT NULL
    );
    CREATE INDEX passes_by_source ON passes (source);
    CREATE TABLE waypoints (pass_id INTEGER NOT NULL REFERENCES passes, json TEXT NOT NULL);
    CREATE TABLE coverage (seq INTEGER PRIMARY KEY REFERENCES events, pass_id INTEGER REFERENCES passes);
    CREATE TABLE cracks (
        id TEXT PRIMARY KEY, seq INTEGER NOT NULL REFERENCES events, evidence_id TEXT NOT NULL,
        is_open INTEGER NOT NULL, pass_id INTEGER REFERENCES passes, review_seq INTEGER REFERENCES events
    );
    CREATE TABLE evidence (
        id TEXT PRIMARY KEY, seq INTEGER NOT NULL REFERENCES events,
        bbox_xyxy TEXT NOT NULL, outline TEXT NOT NULL, jpeg BLOB NOT NULL
    );
    CREATE INDEX evidence_by_age ON evidence (seq, id);
    INSERT INTO store VALUES (generate_uuid(), 0);
"""

_CONVERT_TO_FORMAT_2 = """
    -- Format 1 identified an input by its source name, under which a complete file replaced its truncated copy.
    UPDATE passes SET provenance = json_set(provenance, '$.file.input_id', (
        SELECT coalesce(json_extract(latest.provenance, '$.file.sha256'), 'source:' || latest.source)
        FROM passes AS latest WHERE latest.source = passes.source AND json_extract(latest.provenance, '$.file') NOTNULL
        ORDER BY latest.id DESC LIMIT 1
    )) WHERE json_extract(provenance, '$.file') NOTNULL;
    ALTER TABLE passes ADD COLUMN last_frame TEXT;
    UPDATE passes SET last_frame = latest.json
    FROM (SELECT pass_id, json, max(rowid) FROM waypoints GROUP BY pass_id) AS latest WHERE latest.pass_id = passes.id;
    ALTER TABLE passes ADD COLUMN is_format_1 INTEGER NOT NULL DEFAULT 0;
    UPDATE passes SET is_format_1 = 1;
    CREATE INDEX cracks_by_pass ON cracks (pass_id);
    CREATE TABLE sightings (crack_id TEXT NOT NULL, json TEXT NOT NULL);
    CREATE INDEX sightings_by_crack ON sightings (crack_id);
    CREATE TABLE evidence_neighbours (id TEXT PRIMARY KEY REFERENCES evidence, json TEXT NOT NULL);
    CREATE TRIGGER prune_neighbours AFTER DELETE ON evidence
    BEGIN DELETE FROM evidence_neighbours WHERE id = old.id; END;
    CREATE TABLE reviewed_evidence (id TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE unanalysed_files (
        location TEXT NOT NULL, input_id TEXT NOT NULL, size_bytes INTEGER NOT NULL, json TEXT NOT NULL,
        PRIMARY KEY (location, input_id, size_bytes)
    ) WITHOUT ROWID;
    CREATE INDEX unanalysed_files_by_input ON unanalysed_files (input_id);
    CREATE TABLE open_gaps (
        source TEXT NOT NULL, reason TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (source, reason)
    ) WITHOUT ROWID;
    CREATE INDEX open_cracks ON cracks (seq) WHERE is_open;
    -- An id is never reused, because the registration cache refers to it.
    CREATE TABLE keyframes (
        id INTEGER PRIMARY KEY AUTOINCREMENT, pass_id INTEGER NOT NULL REFERENCES passes, frame_index INTEGER NOT NULL,
        checksum INTEGER NOT NULL, json TEXT NOT NULL
    );
    CREATE INDEX keyframes_by_pass ON keyframes (pass_id, frame_index);
    CREATE TABLE keyframe_images (id INTEGER PRIMARY KEY REFERENCES keyframes, jpeg BLOB NOT NULL);
    CREATE TABLE crack_nodes (
        crack_id TEXT PRIMARY KEY REFERENCES cracks, first_seq INTEGER NOT NULL, nodes BLOB NOT NULL
    );
    CREATE TABLE report_details (json TEXT NOT NULL, logo BLOB);
    INSERT INTO report_details VALUES ('{}', NULL);
    CREATE TABLE number_claims (
        crack_id TEXT NOT NULL, number INTEGER NOT NULL, priority INTEGER NOT NULL, PRIMARY KEY (crack_id, number)
    ) WITHOUT ROWID;
    INSERT INTO number_claims SELECT value, key + 1, 0 FROM json_each((
        SELECT rank_format_1_cracks(crack_json, review_json, pass_id, is_superseded) FROM (
            SELECT crack.json AS crack_json, review.json AS review_json, pass_id, is_superseded
            FROM cracks JOIN passes ON passes.id = pass_id JOIN events AS crack ON crack.seq = cracks.seq
            LEFT JOIN events AS review ON review.seq = review_seq ORDER BY cracks.rowid
        )
    ));
    -- The findings that a reviewer drew or split off, which are not in `cracks`.
    CREATE TABLE added_findings (id TEXT PRIMARY KEY, review_seq INTEGER NOT NULL REFERENCES events) WITHOUT ROWID;
    CREATE TABLE shape_edits (id TEXT PRIMARY KEY, is_active INTEGER NOT NULL, json TEXT NOT NULL);
    CREATE TABLE pinned_keyframes (id INTEGER PRIMARY KEY);
    CREATE TABLE actions (
        id INTEGER PRIMARY KEY, request_id TEXT NOT NULL UNIQUE, reviewer TEXT NOT NULL, state TEXT NOT NULL,
        json TEXT NOT NULL
    );
    CREATE INDEX actions_by_reviewer ON actions (reviewer, state);
"""

MIGRATIONS = [_CREATE_FORMAT_1, _CONVERT_TO_FORMAT_2]
"""The script at index N converts format N to format N + 1. Format 0 is an empty file. Never edit a released script."""


def create_store_lock(directory: Path) -> BaseFileLock:
    """Return the lock that a process must hold to write or migrate. Acquiring it raises `Timeout` if it is held."""
    return FileLock(directory / "store.lock", timeout=0, thread_local=False)


def read_format_version(database: sqlite3.Connection, path: Path) -> int:
    """Raise `ConfigError` if the format is newer than this version supports."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > len(MIGRATIONS):
        raise ConfigError(
            f"{path} was written by a newer crack-streamer (format {version}; this version supports up to "
            f"{len(MIGRATIONS)}). Upgrade crack-streamer"
        )
    return version


def apply_migrations(database: sqlite3.Connection, path: Path) -> None:
    """Apply each missing script in its own transaction. The caller must hold the store lock."""
    database.create_function("generate_uuid", 0, lambda: str(uuid.uuid4()))
    # The type stubs allow only an aggregate with one integer argument and an integer result.
    database.create_aggregate("rank_format_1_cracks", 4, Format1Ranking)  # type: ignore[arg-type]
    for version in range(read_format_version(database, path), len(MIGRATIONS)):
        with database:
            database.executescript(f"BEGIN; {MIGRATIONS[version]}; PRAGMA user_version = {version + 1}")
