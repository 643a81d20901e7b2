"""Deletes images from a store to keep it within its disk budgets. Events are never deleted."""

import logging
import math
import sqlite3
from pathlib import Path

log = logging.getLogger(__name__)

_SELECT_EVIDENCE_IN_PRUNING_ORDER = """
    WITH RECURSIVE reviewed_cracks (id) AS (
        SELECT id FROM cracks WHERE review_seq NOTNULL
        UNION SELECT json_extract(json, '$.merged_into')
        FROM reviewed_cracks JOIN cracks USING (id) JOIN events USING (seq)
    ), inputs (pass_id, input_id, is_complete) AS MATERIALIZED (
        SELECT id, json_extract(provenance, '$.file.input_id'),
            json_extract(json, '$.state') = 'ended' AND json_extract(json, '$.reason') ISNULL
        FROM passes JOIN events ON seq = status_seq
    ), reviewed_passes AS (SELECT * FROM inputs WHERE pass_id IN (SELECT pass_id FROM cracks WHERE review_seq NOTNULL)),
    inheriting_passes AS (
        SELECT inputs.pass_id FROM inputs JOIN reviewed_passes USING (input_id)
        WHERE inputs.pass_id != reviewed_passes.pass_id AND NOT EXISTS (
            SELECT * FROM inputs AS later
            WHERE later.input_id = inputs.input_id AND later.pass_id > inputs.pass_id AND later.is_complete
        )
    )
    SELECT id, id IN (SELECT evidence_id FROM cracks) AS is_latest FROM evidence
    WHERE id NOT IN reviewed_evidence AND id NOT IN (
        SELECT evidence_id FROM cracks WHERE id IN reviewed_cracks OR pass_id IN inheriting_passes
    ) ORDER BY is_latest, seq
"""
"""First the evidence that a better view has replaced, and then the oldest.

It excludes the evidence that a reviewer saw, and the latest evidence of each crack that has a review or may inherit
one, from a merged part or from another pass over its file.
"""
_SELECT_KEYFRAME_IMAGES_IN_PRUNING_ORDER = """
    SELECT 'keyframe_images', id FROM keyframe_images WHERE id NOT IN pinned_keyframes ORDER BY id
"""
_SELECT_STREAM_KEYFRAME_IMAGES = """
    SELECT id, length(jpeg) FROM keyframe_images JOIN keyframes USING (id)
    WHERE id NOT IN pinned_keyframes AND pass_id IN (
        SELECT id FROM passes WHERE json_extract(provenance, '$.file') ISNULL
    ) ORDER BY id DESC
"""
_PRUNE_TARGET_FRACTION = 0.95
"""Pruning stops at this fraction of the disk budget, so that the next commit does not have to prune again."""


class ImagePruner:
    """Its methods run within the transaction of a commit."""

    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self.added_keyframe_bytes = math.inf
        """The bytes that were stored since the streams' keyframes were last checked."""
        self._database, self._path = database, path
        self._has_logged_budget_warning = False

    def prune_stream_keyframes(self, budget_bytes: float) -> None:
        """Delete the streams' oldest keyframe images beyond `budget_bytes`, each time 1% of that has been added."""
        if self.added_keyframe_bytes < 0.01 * budget_bytes:
            return
        self.added_keyframe_bytes = total_bytes = 0
        for image_id, size_bytes in self._database.execute(_SELECT_STREAM_KEYFRAME_IMAGES).fetchall():
            total_bytes += size_bytes
            if total_bytes > budget_bytes:
                self._database.execute("DELETE FROM keyframe_images WHERE id = ?", (image_id,))

    def prune_images(self, budget_bytes: float) -> None:
        """Delete replaced evidence, then the oldest keyframe images, and only then the evidence of findings."""
        if self._read_used_bytes() <= budget_bytes:
            return
        evidence = self._database.execute(_SELECT_EVIDENCE_IN_PRUNING_ORDER).fetchall()
        for table, image_id in (
            *(("evidence", evidence_id) for evidence_id, is_latest in evidence if not is_latest),
            *self._database.execute(_SELECT_KEYFRAME_IMAGES_IN_PRUNING_ORDER).fetchall(),
            *(("evidence", evidence_id) for evidence_id, is_latest in evidence if is_latest),
        ):
            self._database.execute(f"DELETE FROM {table} WHERE id = ?", (image_id,))
            if self._read_used_bytes() <= _PRUNE_TARGET_FRACTION * budget_bytes:
                return
        if not self._has_logged_budget_warning:
            self._has_logged_budget_warning = True
            log.warning(
                "%s: the events and reviewed evidence exceed disk_budget_mb, so no other evidence images are kept",
                self._path,
            )

    def _read_used_bytes(self) -> int:
        page_count, free_page_count, page_size = (
            self._database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((page_count - free_page_count) * page_size)
