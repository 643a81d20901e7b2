"""Keeps the results of registration, and the findings measured from them, so that no command repeats that work.

The cache is a separate SQLite file, because `export` must extend it while a daemon holds the store's lock. It can be
deleted at any time, at the cost of the links between keyframes whose images have been pruned.
"""

import logging
import sqlite3
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from streamer.mapping.linker import LinkedKeyframe
from streamer.mapping.links import KeyframeLink

log = logging.getLogger(__name__)

REGISTRATION_FILE = "registration.sqlite3"
_FORMAT_VERSION = 1
"""Increase it to discard existing caches."""
_BUSY_TIMEOUT_S = 30
_CREATE_TABLES = f"""
    PRAGMA auto_vacuum = FULL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS keyframes (
        id INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, links BLOB NOT NULL, signature BLOB NOT NULL
    );
    CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, content BLOB NOT NULL);
    PRAGMA user_version = {_FORMAT_VERSION};
    COMMIT;
"""


class RegistrationCache:
    """If the file cannot be written, as on a full or read-only disk, new results last only until `close`."""

    def __init__(self, directory: Path, checksums: Mapping[int, int], pruned_ids: Collection[int]) -> None:
        """`checksums` has every keyframe of the store, by id. `pruned_ids` are those without an image."""
        self._pruned_ids = pruned_ids
        self._path, self._checksums = directory / REGISTRATION_FILE, checksums
        self.links: dict[int, list[KeyframeLink]] = {}
        """For each registered keyframe, its links to those with a lower id."""
        self._used_keys: set[str] = set()
        self._database: sqlite3.Connection | None = None
        if len(checksums) < 2:  # There is nothing to register, so no file is created.
            return
        try:
            self._load_links()
        except sqlite3.OperationalError as error:
            log.debug("%s: %s", self._path, error)
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            log.warning("%s is damaged or outdated (%s), so the keyframes are registered again", self._path, error)
            self.close()
            with suppress(OSError, sqlite3.Error, msgspec.DecodeError):
                self._path.unlink()
                self._load_links()

    def list_links(self) -> list[KeyframeLink]:
        return [link for keyframe_id in sorted(self.links) for link in self.links[keyframe_id]]

    def read_signatures(self) -> dict[int, bytes]:
        rows = self._execute("SELECT id, signature FROM keyframes")
        return dict.fromkeys(self.links, b"") | {key: signature for key, signature in rows if key in self.links}

    def add_keyframe(self, result: LinkedKeyframe) -> None:
        self.links[result.id] = result.links
        row = result.id, self._checksums[result.id], msgspec.msgpack.encode(result.links), result.signature
        self._execute("INSERT OR REPLACE INTO keyframes VALUES (?, ?, ?, ?)", *row)

    def get_result[T](self, result_type: type[T], key: str, compute_result: Callable[[], T]) -> T:
        """Call `compute_result` unless its result is cached. `key` must be a hash of all that it depends on."""
        self._used_keys.add(key)
        for (content,) in self._execute("SELECT content FROM results WHERE key = ?", key):
            with suppress(msgspec.DecodeError):
                return msgspec.msgpack.decode(content, type=result_type)
        content = msgspec.msgpack.encode(compute_result())
        self._execute("INSERT OR REPLACE INTO results VALUES (?, ?)", key, content)
        return msgspec.msgpack.decode(content, type=result_type)

    def remove_unused_entries(self) -> None:
        """Delete the results that were not requested, and the signatures of keyframes without an image."""
        for (key,) in self._execute("SELECT key FROM results"):
            if key not in self._used_keys:
                self._execute("DELETE FROM results WHERE key = ?", key)
        for (keyframe_id,) in self._execute("SELECT id FROM keyframes WHERE length(signature)"):
            if keyframe_id in self._pruned_ids:
                self._execute("UPDATE keyframes SET signature = x'' WHERE id = ?", keyframe_id)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _load_links(self) -> None:
        self._database = sqlite3.connect(self._path, timeout=_BUSY_TIMEOUT_S, autocommit=True)
        self._database.execute("PRAGMA synchronous = OFF")
        if (version := self._database.execute("PRAGMA user_version").fetchone()[0]) == 0:
            self._database.executescript(_CREATE_TABLES)
        elif version != _FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"format {version}")
        rows = self._database.execute("SELECT id, checksum, links FROM keyframes").fetchall()
        valid_ids = {key for key, checksum, _ in rows if self._checksums.get(key) == checksum}
        last_id = max(self._checksums)
        for key, _, content in rows:
            links = msgspec.msgpack.decode(content, type=list[KeyframeLink])
            valid_links = [link for link in links if link.source_id in valid_ids]
            # A keyframe that has lost a neighbour is registered again, since it may have reached others through that.
            if key in valid_ids and (len(valid_links) == len(links) or key in self._pruned_ids):
                self.links[key] = valid_links
            elif key <= last_id:  # A higher id may have been added by a process that read the store later.
                self._execute("DELETE FROM keyframes WHERE id = ?", key)

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        try:
            return self._database.execute(statement, parameters).fetchall() if self._database else []
        except sqlite3.Error as error:
            log.debug("%s: %s", self._path, error)
            return []
