"""`run` with files: their identity, the queue, and the dashboard's replica of a repeated analysis."""

import asyncio
import shutil
from contextlib import closing

import msgspec

from streamer.events import ReviewEvent
from streamer.messaging.sockets import find_free_endpoint
from streamer.pipeline.writer import EventWriter
from streamer.store.reader import StoreReader
from streamer.store.store import EventRecord, Store
from streamer.web.replica import MAX_ENDED_SOURCES, SnapshotReplica
from streamer.web.view_state import ViewState
from tests.support.commands import run_command
from tests.support.daemon_process import start_daemon
from tests.support.stored_findings import store_photo, write_noise_photo


def read_snapshot(directory):
    with closing(StoreReader(directory)) as reader:
        return reader.read_snapshot()


def test_repeating_run_on_a_renamed_file_keeps_each_finding_once_with_its_review_and_scale(flight_video, tmp_path):
    options = "--out", tmp_path, "--publish", find_free_endpoint()
    assert run_command("run", flight_video, "--mm-per-px", 0.5, *options).returncode == 0
    first_findings = read_snapshot(tmp_path).findings
    crack = first_findings[0].crack
    with closing(Store(tmp_path)) as store, closing(EventWriter(store, retry_failed_commits=False)) as writer:
        writer.write_records(
            [EventRecord(ReviewEvent(source=crack.source, crack_id=crack.id, reviewer="a", decision="rejected"))]
        )
    assert run_command("run", shutil.copy(flight_video, tmp_path / "renamed.mp4"), *options).returncode == 0
    findings = read_snapshot(tmp_path).findings
    assert [finding.decision for finding in findings] == ["rejected"] + ["unreviewed"] * (len(first_findings) - 1)
    assert {(finding.crack.source, finding.crack.mm_per_px) for finding in findings} == {("renamed", 0.5)}


def test_replica_lists_each_finding_once_while_its_file_is_analysed_again(flight_video, tmp_path):
    run_command("run", flight_video, "--out", tmp_path, "--publish", find_free_endpoint())
    first_snapshot = read_snapshot(tmp_path)
    with start_daemon(tmp_path, flight_video) as daemon:
        daemon.wait_for_event("status", sources_left=0)
        assert daemon.process.wait(20) == 0
    connecting, *events, final_status = [event for event in daemon.received_events if event.seq]
    # This is the snapshot that the dashboard loads on `connecting`.
    new_pass = msgspec.structs.replace(read_snapshot(tmp_path).current_passes[0], status=connecting, is_superseded=True)
    first_snapshot.passes[new_pass.id], first_snapshot.last_seq = new_pass, connecting.seq
    replica = SnapshotReplica(0, ViewState())
    replica.load_snapshot(first_snapshot, "mm")
    assert any(event.type == "crack" for event in events)
    assert all(map(replica.apply_event, events))
    assert replica.get_snapshot().findings == first_snapshot.findings != []
    assert not replica.apply_event(final_status)


def test_page_keeps_only_the_last_ended_sources_and_their_previews(tmp_path):
    for index in range(MAX_ENDED_SOURCES + 3):
        store_photo(tmp_path / "out", write_noise_photo(tmp_path / f"{index}.png", index), [])
    snapshot, view_state = read_snapshot(tmp_path / "out"), ViewState()
    keys = [f"0/{source_pass.status.source}" for source_pass in snapshot.passes.values()]
    for key, source_pass in zip(keys, snapshot.passes.values(), strict=True):
        file = msgspec.structs.replace(source_pass.provenance.file, command="run")
        source_pass.provenance = msgspec.structs.replace(source_pass.provenance, file=file)
        view_state.set_entry("preview", key, "image")
    SnapshotReplica(0, view_state).load_snapshot(snapshot, "mm")
    changes = asyncio.run(view_state.wait_for_changes("none", 0, 0))["changes"]
    for expected_kind in ("source", "preview"):
        assert [key for kind, key, value, _ in changes if kind == expected_kind and value] == keys[3:]


def test_files_that_were_queued_when_run_stopped_are_listed_as_pending(flight_video, tmp_path):
    paths = [shutil.copy(flight_video, tmp_path / f"{index:02}.mp4") for index in range(30)]
    with start_daemon(tmp_path, *paths) as daemon:
        daemon.wait_for_event("frame")
        daemon.process.terminate()
        final_status = daemon.wait_for_event("status", sources_left=0)
        assert daemon.process.wait(20) == 0
    assert (final_status.source, final_status.reason) == ("29", "stopped")
    assert {file.path: file.state for file in read_snapshot(tmp_path).unanalysed_files}["29.mp4"] == "pending"
