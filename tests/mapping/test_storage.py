"""The keyframes in the store, the registration cache, and cracks that return to a stream."""

import threading
from contextlib import closing

import pytest

from streamer.batch.removal import remove_inputs
from streamer.mapping import features, surface_map
from streamer.pipeline import returning_cracks
from streamer.pipeline.output import PipelineOutput
from streamer.pipeline.returning_cracks import ReturningCrackMatcher
from streamer.store.registration_cache import REGISTRATION_FILE
from streamer.store.store import EventRecord, Store
from tests.mapping.survey_store import build_connecting_output, read_snapshot, store_pass, store_photos
from tests.mapping.test_findings import PHOTOS, WALL, iter_pan_frames
from tests.support.released import query_store


def count_rows(directory, table):
    return query_store(directory, f"SELECT count(*) FROM {table}")[0][0]


def test_registration_is_not_repeated_and_needs_no_lock(tmp_path, monkeypatch):
    store_photos(tmp_path, PHOTOS)
    with closing(Store(tmp_path)):
        expected = read_snapshot(tmp_path)
    monkeypatch.setattr(features, "detect_keypoints", lambda *arguments, **options: pytest.fail("registered again"))
    monkeypatch.setattr(surface_map, "fit_planes", lambda *arguments: pytest.fail("solved again"))
    assert len(expected.findings) == 2
    assert read_snapshot(tmp_path) == expected


@pytest.mark.parametrize("is_writable", [True, False])
def test_unusable_cache_changes_no_finding(tmp_path, is_writable):
    store_photos(tmp_path, PHOTOS)
    if is_writable:
        (tmp_path / REGISTRATION_FILE).write_bytes(b"not a database" * 100)
    else:
        (tmp_path / REGISTRATION_FILE).mkdir()
    assert [len(finding.views) for finding in read_snapshot(tmp_path).findings] == [4, 2]


def test_keyframes_are_deleted_with_their_input_and_with_a_replaced_pass(tmp_path):
    store_photos(tmp_path, PHOTOS)
    read_snapshot(tmp_path)
    store_photos(tmp_path, {"photo0": PHOTOS["photo0"]})
    assert count_rows(tmp_path, "keyframe_images") == 4
    with closing(Store(tmp_path)) as store:
        remove_inputs(store, ["photo600"])
    assert count_rows(tmp_path, "keyframes") == count_rows(tmp_path, "keyframe_images") == 3
    assert [len(surface.keyframes) for surface in read_snapshot(tmp_path).surfaces] == [3]


def test_disk_budget_prunes_keyframe_images_before_evidence_and_keeps_their_links(tmp_path):
    store_photos(tmp_path, PHOTOS)
    expected, evidence_count = read_snapshot(tmp_path).findings, count_rows(tmp_path, "evidence")
    with closing(Store(tmp_path, budget_mb=(tmp_path / "store.sqlite3").stat().st_size / 1e6 - 0.03)) as store:
        output = build_connecting_output("next")
        store.commit_records([EventRecord(output.event, provenance=output.provenance)])
    assert count_rows(tmp_path, "keyframe_images") < 4
    assert count_rows(tmp_path, "evidence") == evidence_count
    assert read_snapshot(tmp_path).findings == expected


def test_hover_stores_one_keyframe_and_its_crack_is_counted_once_across_restarts(tmp_path):
    for left in (0, 10, 20):
        with closing(Store(tmp_path)) as store:
            store_pass(store, "drone", iter_pan_frames(WALL, [left] * 12), is_stream=True)
    assert count_rows(tmp_path, "keyframes") == 3
    assert [len(finding.views) for finding in read_snapshot(tmp_path).findings] == [3]


def test_returning_crack_ends_as_merged_and_still_adds_its_length(tmp_path, monkeypatch):
    has_matched, find_originals = threading.Event(), returning_cracks._find_originals

    def find_and_notify(snapshot):
        has_matched.set()
        return find_originals(snapshot)

    monkeypatch.setattr(returning_cracks, "_find_originals", find_and_notify)
    with closing(Store(tmp_path)) as store:
        original = store_pass(store, "drone", iter_pan_frames(WALL[:170], [0] * 12), is_stream=True)[-1]
        returned = store_pass(store, "drone", iter_pan_frames(WALL[:170], [150] * 12), is_stream=True, is_open=True)[-1]
        with closing(ReturningCrackMatcher(tmp_path)) as matcher:
            matcher.observe_output(build_connecting_output("drone", is_stream=True))
            matcher.observe_output(PipelineOutput(returned, nodes=b"nodes"))
            assert has_matched.wait(60)
        returned.state, returned.end_reason = "end", "stopped"
        matcher.mark_output(PipelineOutput(returned))
        store.commit_records([EventRecord(returned)])
    assert (returned.end_reason, returned.merged_into, returned.same_as) == ("merged", original.id, original.id)
    (finding,) = read_snapshot(tmp_path).findings
    assert finding.crack.id == original.id
    assert finding.crack.length_px > original.length_px + 120
