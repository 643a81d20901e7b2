"""A model-based test: after any sequence of operations, each crack of each input is listed once, with its review.

Set CRACK_STATEFUL_STEPS for a longer run.
"""

import os
import shutil
import tempfile
import threading
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from streamer.cli.analyze import analyse_paths
from streamer.cli.export import export_results
from streamer.cli.remove import remove_from_results
from streamer.config import SurveyConfig
from streamer.events import ReviewEvent, StatusEvent
from streamer.pipeline.pipeline import Pipeline
from streamer.pipeline.session import SourceSpec
from streamer.pipeline.writer import EventWriter
from streamer.results import provenance
from streamer.results.layout import SPOOL_DIRECTORY
from streamer.sinks.jsonl import read_event_lines
from streamer.sources.discovery import create_named_sources
from streamer.store.reader import StoreReader
from streamer.store.store import EventRecord, Store
from tests.support.input_files import read_cracks_csv
from tests.support.recordings import CRACK_NAMES, Recording, get_crack_name, set_comment

STEP_COUNT = int(os.environ.get("CRACK_STATEFUL_STEPS", "200"))
STEPS_PER_EXAMPLE = 40
RECORDINGS = [
    Recording(128, ".jpg"),
    Recording(132, ".jpg"),
    Recording(136, ".png"),
    Recording(140, ".mp4", frame_count=6),
    Recording(144, ".mp4", frame_count=6),
]
RECORDINGS_BY_WIDTH = {recording.width_px: recording for recording in RECORDINGS}

cards = st.lists(st.sampled_from(RECORDINGS), min_size=1, max_size=3)
indices = st.integers(0, 9)
kill_points = st.none() | st.integers(0, 12)


class ResultsMachine(RuleBasedStateMachine):
    def __init__(self, detector, parent_directory, step_counts):
        super().__init__()
        self.detector, self.step_counts = detector, step_counts
        self.directory = Path(tempfile.mkdtemp(dir=parent_directory))
        self.card, self.output = self.directory / "card", self.directory / "out"
        self.unique_numbers = count(100)
        self.recordings_by_path = {}
        self.requested_scale = self.requested_every_frame = None
        self.scales = {}
        """The `mm_per_px` of each recording that has a complete result."""
        self.unfinished_recordings = set()
        self.decisions = {}
        self.cracks_with_kept_evidence = set()
        Store(self.output).close()

    def teardown(self):
        shutil.rmtree(self.directory)

    @initialize(recordings=cards)
    def insert_card(self, recordings):
        shutil.rmtree(self.card, ignore_errors=True)
        self.card.mkdir()
        self.recordings_by_path = {
            self.card / f"DJI_{index}{item.suffix}": item for index, item in enumerate(recordings)
        }
        for path, recording in self.recordings_by_path.items():
            path.write_bytes(recording.content)
            os.utime(path, (0, 0))  # A camera without a clock gives every file the same time.

    @rule(recordings=cards)
    def swap_card(self, recordings):
        self.insert_card(recordings)

    @rule(index=indices)
    def rename_file(self, index):
        path = select_item(self.recordings_by_path, index)
        new_path = path.rename(path.with_stem(f"renamed {next(self.unique_numbers)}"))
        self.recordings_by_path[new_path] = self.recordings_by_path.pop(path)

    @rule(index=indices)
    def edit_metadata(self, index):
        set_comment(select_item(self.recordings_by_path, index), str(next(self.unique_numbers)))

    @rule(scale=st.sampled_from([None, 0.25, 0.5]), every_frame=st.none() | st.booleans())
    def change_settings(self, scale, every_frame):
        self.requested_scale, self.requested_every_frame = scale, every_frame

    @rule(kill_point=kill_points)
    def analyse_card(self, kill_point):
        config_path, every_frame = self.directory / "site.toml", self.requested_every_frame
        config_path.write_text("" if every_frame is None else f"survey.every_frame = {str(every_frame).lower()}")
        with self.track_command(kill_point):
            analyse_paths([self.card], self.output, config_path=config_path, mm_per_px=self.requested_scale)
            headers = [header for header, _ in read_event_lines(self.output) if header.seq]
            assert set(Counter(header.source for header in headers if header.state == "connecting").values()) == {1}

    @rule(kill_point=kill_points)
    def run_card(self, kill_point):
        survey = SurveyConfig(self.requested_scale, every_frame=self.requested_every_frame)
        sources = create_named_sources([], map(str, self.recordings_by_path))
        specs = [SourceSpec(name, source, survey) for name, source in sources.items()]
        with (
            self.track_command(kill_point),
            closing(Store(self.output)) as store,
            closing(EventWriter(store, retry_failed_commits=True)) as writer,
        ):
            writer.end_interrupted_run()
            pipeline = Pipeline(self.detector, threading.Event())
            pipeline.add_sources(list(map(writer.register_files(specs), specs)))
            for output in pipeline.iter_outputs():
                writer.submit_output(output)
            writer.finish_run()

    @rule(index=indices, decision=st.sampled_from(["accepted", "rejected", None]))
    def review_crack(self, index, decision):
        findings = {key: finding for key, finding in self.read_findings() if key[0] in self.scales}
        if not findings:
            return
        key = select_item(sorted(findings, key=str), index)
        crack = findings[key].crack
        with closing(Store(self.output)) as store:
            review = ReviewEvent(source=crack.source, crack_id=crack.id, reviewer="inspector", decision=decision)
            store.commit_records([EventRecord(review)])
            if store.reader.read_evidence(crack.evidence_id):
                self.cracks_with_kept_evidence.add(key)
        self.decisions[key] = decision or "unreviewed"

    @rule()
    def prune_evidence(self):
        with closing(Store(self.output, budget_mb=0.001)) as store:
            store.commit_records([EventRecord(StatusEvent(source="other", state="live", location="other"))])
            for key, finding in self.read_findings():
                if key in self.cracks_with_kept_evidence and key[0] in self.scales:
                    assert store.reader.read_evidence(finding.crack.evidence_id)

    @rule(index=indices)
    def remove_input(self, index):
        if self.scales:
            recording = select_item(self.scales, index)
            snapshot = self.read_snapshot()
            (source_pass,) = [item for item in snapshot.current_passes if get_recording(item) == recording]
            remove_from_results(self.output, [source_pass.provenance.file.sha256[:12]])
            del self.scales[recording]

    @rule()
    def export_tables(self):
        export_results(self.output)
        expected = {finding.crack.id: finding.decision for _, finding in self.read_findings()}
        assert {row["id"]: row["decision"] or "unreviewed" for row in read_cracks_csv(self.output)} == expected
        assert not (self.output / SPOOL_DIRECTORY).exists()

    @invariant()
    def each_crack_is_listed_once_with_its_review(self):
        self.step_counts["steps"] += 1
        findings = self.read_findings()
        assert len(dict(findings)) == len(findings)
        assert {key[0] for key, _ in findings} <= self.scales.keys() | self.unfinished_recordings
        actual = {
            key: (finding.decision, finding.crack.mm_per_px) for key, finding in findings if key[0] in self.scales
        }
        assert actual == {
            (recording, name): (self.decisions.get((recording, name), "unreviewed"), scale)
            for recording, scale in self.scales.items()
            for name in CRACK_NAMES
        }

    @contextmanager
    def track_command(self, kill_point):
        """Update the model for a command over the card. A kill restores the files as they were after that commit."""
        crash_image, commit_numbers, commit_records = self.directory / "crash", count(), Store.commit_records
        earlier_scales = {
            get_recording(item): item.provenance.survey.mm_per_px for item in self.read_snapshot().current_passes
        }

        def commit_and_copy(store, records):
            commit_records(store, records)
            # `run` ends interrupted cracks before it records its inputs, and until then a kill leaves no trace of them.
            is_recovery = any(
                getattr(getattr(record, "event", None), "end_reason", None) == "interrupted" for record in records
            )
            if not is_recovery and next(commit_numbers) == kill_point:
                # Another thread may delete the spool directory during the copy.
                shutil.copytree(self.output, crash_image, ignore=shutil.ignore_patterns("*-shm", SPOOL_DIRECTORY))
                (crash_image / SPOOL_DIRECTORY).mkdir()

        with mock.patch.object(Store, "commit_records", commit_and_copy):
            yield
        expected_scales = {
            recording: self.requested_scale or self.scales.get(recording, earlier_scales.get(recording))
            for recording in self.recordings_by_path.values()
        }
        if crash_image.exists():
            shutil.rmtree(self.output)
            crash_image.rename(self.output)
            self.step_counts["kills"] += 1
            self.observe_kill(expected_scales)
        else:
            self.scales |= expected_scales
        self.unfinished_recordings = (self.unfinished_recordings | expected_scales.keys()) - self.scales.keys()

    def observe_kill(self, new_scales):
        """Each file must have its new result, or its earlier one, or be listed as pending."""
        snapshot = self.read_snapshot()
        passes = [item for item in snapshot.current_passes if item.is_complete]
        scales = {get_recording(item): item.provenance.survey.mm_per_px for item in passes}
        pending_locations = {file.location for file in snapshot.unanalysed_files if file.state == "pending"}
        for path, recording in self.recordings_by_path.items():
            if recording not in scales:
                assert str(path) in pending_locations
            elif scales[recording] == new_scales[recording]:
                self.scales[recording] = new_scales[recording]

    def read_snapshot(self):
        with closing(StoreReader(self.output)) as reader:
            return reader.read_snapshot()

    def read_findings(self):
        """Return each finding with its key: the recording and the name of the physical crack."""
        findings = self.read_snapshot().findings
        return [((RECORDINGS_BY_WIDTH[item.crack.size_wh[0]], get_crack_name(item.crack)), item) for item in findings]


def select_item(items, index):
    return list(items)[index % len(items)]


def get_recording(source_pass):
    """Return None for a pass without a frame."""
    return source_pass.last_frame and RECORDINGS_BY_WIDTH[source_pass.last_frame.size_wh[0]]


@pytest.mark.usefixtures("analyse_in_process")
def test_nothing_is_lost_or_doubled(detector, tmp_path, monkeypatch):
    # Hashing the models would take much of each step.
    models_sha256 = provenance.Provenance.from_models(detector.models, SurveyConfig()).models_sha256
    monkeypatch.setattr(provenance, "_compute_models_sha256", lambda models: models_sha256)
    step_counts = Counter()
    run_state_machine_as_test(
        lambda: ResultsMachine(detector, tmp_path, step_counts),
        settings=settings(
            max_examples=STEP_COUNT // STEPS_PER_EXAMPLE,
            stateful_step_count=STEPS_PER_EXAMPLE,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate],  # Thread timing decides what each commit contains, so shrinking is unreliable.
        ),
    )
    print(dict(step_counts))
    assert step_counts["kills"]
