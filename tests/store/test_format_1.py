"""The findings, reviews, numbers and settings of a format 1 store, in which one crack may be listed several times."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from streamer.batch.removal import remove_inputs
from streamer.config import SurveyConfig
from streamer.errors import ConfigError
from streamer.events import ReviewEvent
from streamer.results.flight_path import Waypoint
from streamer.results.layout import STORE_FILE
from streamer.sources.source import Frame, FrameBuffer
from streamer.sources.video import VideoFile
from streamer.store.catalog import InputCatalog
from streamer.store.migrations import MIGRATIONS
from streamer.store.reader import StoreReader
from streamer.store.store import EventRecord, LastFrameRecord, Store, WaypointRecord
from tests.inspection.inspector_harness import generate_crack
from tests.mapping.survey_store import SURVEY, crop_photo, generate_wall, read_snapshot, store_pass, store_photos
from tests.mapping.test_findings import LONG_CRACK
from tests.support.released import RELEASE_DIRECTORY, copy_released_store, query_store

WALL = generate_wall([LONG_CRACK])
OVERLAPPING_PHOTOS = {f"photo{left}": crop_photo(WALL, left) for left in (100, 150, 200)}
PHOTO, *OTHER_PHOTOS = (
    crop_photo(generate_wall([generate_crack(start, end)]), 0)
    for start, end in ((40 + 40j, 360 + 260j), (40 + 260j, 360 + 40j), (200 + 20j, 210 + 280j))
)
ACCEPTANCE, REJECTION = {"decision": "accepted", "gauge_mm": 2.0}, {"decision": "rejected", "note": "duplicate"}

COPY_TO_FORMAT_1 = """
    INSERT INTO events SELECT * FROM new.events;
    INSERT INTO passes SELECT id, source, json_remove(provenance, '$.file.input_id'), status_seq, 0 FROM new.passes;
    UPDATE passes SET is_superseded = id < (SELECT max(id) FROM passes AS later WHERE later.source = passes.source);
    INSERT INTO waypoints SELECT * FROM new.waypoints;
    INSERT INTO cracks SELECT * FROM new.cracks;
"""
REMOVE_HASHES = "UPDATE passes SET is_superseded = 0, provenance = json_set(provenance, '$.file', NULL);"
EQUATE_HASHES = "UPDATE passes SET provenance = json_set(provenance, '$.file.sha256', 'a');"
INTERRUPT_PASSES = "UPDATE passes SET status_seq = id; DELETE FROM waypoints;"


def convert_to_format_1(directory, script=""):
    """Rewrite the store with only the tables of format 1, and then run `script` on it."""
    new_path = (directory / STORE_FILE).rename(directory / "new.sqlite3")
    with closing(sqlite3.connect(directory / STORE_FILE)) as database:
        database.create_function("generate_uuid", 0, lambda: "store")
        database.execute("ATTACH ? AS new", (str(new_path),))
        database.executescript(f"{MIGRATIONS[0]}; {COPY_TO_FORMAT_1} {script} PRAGMA user_version = 1")


def add_photo(directory, name, image=PHOTO, survey=SURVEY):
    """Return the last event of the photo's only crack."""
    with closing(Store(directory)) as store:
        crack = store_pass(store, name, [Frame(0, FrameBuffer(image), is_photo=True)], survey)[-1]
        frame = Waypoint(frame_index=0, pts_s=None, captured_at=None, size_wh=crack.size_wh, position=None)
        store.commit_records([WaypointRecord(name, frame), LastFrameRecord(name, frame)])
    return crack


def add_review(directory, crack, fields, *, is_action=False):
    """Without `is_action`, the event has only the fields that version 0.1.0 wrote."""
    with closing(Store(directory)) as store:
        review = ReviewEvent(source=crack.source, crack_id=crack.id, reviewer="A", **fields)
        if is_action:
            review = replace(review, action="edit", base_seq=store.last_seq)
        store.commit_records([EventRecord(review)])


def read_reviews(directory):
    return sorted((finding.decision, finding.gauge_mm) for finding in read_snapshot(directory).findings)


@pytest.mark.parametrize("is_reviewed_after_migration", [False, True])
@pytest.mark.parametrize("accepted_index", range(3))
def test_accepted_photo_outranks_its_rejected_duplicates(tmp_path, accepted_index, is_reviewed_after_migration):
    cracks = [add_photo(tmp_path, name, image) for name, image in OVERLAPPING_PHOTOS.items()]
    if is_reviewed_after_migration:
        convert_to_format_1(tmp_path)
    add_review(tmp_path, cracks.pop(accepted_index), ACCEPTANCE, is_action=is_reviewed_after_migration)
    for crack in reversed(cracks):
        add_review(tmp_path, crack, REJECTION, is_action=is_reviewed_after_migration)
    if not is_reviewed_after_migration:
        convert_to_format_1(tmp_path)
    store_photos(tmp_path, OVERLAPPING_PHOTOS)
    assert read_reviews(tmp_path) == [("accepted", 2.0)]


@pytest.mark.parametrize("rejected_indices", [[0], [1], [2], [0, 1], [0, 1, 2]], ids=str)
def test_crack_is_rejected_only_if_it_was_rejected_in_every_photo(tmp_path, rejected_indices):
    cracks = [add_photo(tmp_path, name, image) for name, image in OVERLAPPING_PHOTOS.items()]
    for index in rejected_indices:
        add_review(tmp_path, cracks[index], REJECTION)
    convert_to_format_1(tmp_path)
    store_photos(tmp_path, OVERLAPPING_PHOTOS)
    expected = [("rejected", None)] + [("unreviewed", None)] * (len(rejected_indices) < len(cracks))
    assert read_reviews(tmp_path) == expected


def test_note_on_a_rejected_duplicate_does_not_reject_the_crack(tmp_path):
    cracks = [add_photo(tmp_path, name, image) for name, image in OVERLAPPING_PHOTOS.items()]
    add_review(tmp_path, cracks[0], REJECTION)
    convert_to_format_1(tmp_path)
    store_photos(tmp_path, OVERLAPPING_PHOTOS)
    (rejected,) = read_snapshot(tmp_path).rejected_findings
    add_review(tmp_path, rejected.crack, REJECTION | {"note": "see the other photos"}, is_action=True)
    assert read_reviews(tmp_path) == [("rejected", None), ("unreviewed", None)]
    store_photos(tmp_path, OVERLAPPING_PHOTOS)
    assert read_reviews(tmp_path) == [("rejected", None), ("unreviewed", None)]


def test_rejection_applies_to_photos_that_are_added_later(tmp_path):
    add_review(tmp_path, add_photo(tmp_path, "photo100", OVERLAPPING_PHOTOS["photo100"]), REJECTION)
    convert_to_format_1(tmp_path)
    store_photos(tmp_path, OVERLAPPING_PHOTOS)
    assert read_reviews(tmp_path) == [("rejected", None)]


@pytest.mark.parametrize("duplicate_cause", ["copy", "run"])
@pytest.mark.parametrize("first_index", [0, 1])
@pytest.mark.parametrize(
    ("first_review", "expected"),
    [(ACCEPTANCE, ("accepted", 2.0)), (None, ("unreviewed", None)), (REJECTION, ("rejected", None))],
    ids=["accepted", "unreviewed", "rejected"],
)
def test_rejected_duplicate_of_one_file_replaces_no_review(
    tmp_path, duplicate_cause, first_index, first_review, expected
):
    cracks = [add_photo(tmp_path, name) for name in ("a", "b" if duplicate_cause == "copy" else "a")]
    if first_review:
        add_review(tmp_path, cracks[first_index], first_review)
    add_review(tmp_path, cracks[1 - first_index], REJECTION)
    convert_to_format_1(tmp_path, EQUATE_HASHES if duplicate_cause == "copy" else REMOVE_HASHES)
    if duplicate_cause == "copy":
        assert read_reviews(tmp_path) == [expected]
    add_photo(tmp_path, "a")
    assert read_reviews(tmp_path) == [expected]


def test_action_on_joined_copies_replaces_their_reviews(tmp_path):
    cracks = [add_photo(tmp_path, name) for name in "ab"]
    add_review(tmp_path, cracks[0], ACCEPTANCE)
    convert_to_format_1(tmp_path, EQUATE_HASHES)
    add_review(tmp_path, cracks[1], REJECTION, is_action=True)
    assert read_reviews(tmp_path) == [("rejected", None)]


@pytest.mark.parametrize(("has_same_box", "expected"), [(True, ("rejected", None)), (False, ("accepted", 2.0))])
def test_review_after_a_repeated_analysis_replaces_only_a_review_that_had_moved(tmp_path, has_same_box, expected):
    add_review(tmp_path, old_crack := add_photo(tmp_path, "a"), ACCEPTANCE)
    add_review(tmp_path, add_photo(tmp_path, "a"), REJECTION)
    resize_box = f"""
        UPDATE events SET json = json_set(json, '$.bbox_xyxy[2]', 200)
        WHERE json_extract(json, '$.id') = '{old_crack.id}';
    """
    convert_to_format_1(tmp_path, "" if has_same_box else resize_box)
    assert read_reviews(tmp_path) == [expected]


@pytest.mark.parametrize("script", ["", INTERRUPT_PASSES], ids=["complete", "killed"])
def test_unhashed_pass_is_replaced_only_by_a_pass_with_its_cracks(tmp_path, script):
    kept_crack, _ = (add_photo(tmp_path, "a", image) for image in (OTHER_PHOTOS[0], PHOTO))
    convert_to_format_1(tmp_path, REMOVE_HASHES + script)
    new_crack = add_photo(tmp_path, "a")
    for _ in range(2):
        assert {finding.crack.id for finding in read_snapshot(tmp_path).findings} == {kept_crack.id, new_crack.id}
        with closing(Store(tmp_path)) as store:
            store.mark_complete()


def test_other_photo_at_the_path_of_unhashed_passes_replaces_nothing(tmp_path):
    for image in OTHER_PHOTOS:
        add_photo(tmp_path, "a", image)
    convert_to_format_1(tmp_path, REMOVE_HASHES)
    add_photo(tmp_path, "a")
    assert len(read_snapshot(tmp_path).findings) == 3


@pytest.mark.parametrize("script", ["", INTERRUPT_PASSES], ids=["complete", "killed"])
def test_unhashed_pass_is_replaced_only_by_a_pass_with_a_scale(tmp_path, script):
    old_crack = add_photo(tmp_path, "a")
    convert_to_format_1(tmp_path, REMOVE_HASHES + script)
    add_photo(tmp_path, "a", survey=SurveyConfig())
    assert old_crack.id in [finding.crack.id for finding in read_snapshot(tmp_path).findings]
    add_photo(tmp_path, "a", survey=SurveyConfig(mm_per_px=0.5))
    assert [finding.crack.mm_per_px for finding in read_snapshot(tmp_path).findings] == [0.5]


def test_catalog_warns_instead_of_applying_the_scale_of_an_unhashed_pass(tmp_path, caplog):
    query_store(copy_released_store(tmp_path), REMOVE_HASHES)
    with closing(StoreReader(tmp_path)) as reader:
        catalog = InputCatalog(reader.read_passes().values())
    file = catalog.stat_file(VideoFile(Path("/media/card/flight.mp4")), Path("flight.mp4"))
    assert (catalog.resolve_survey(file, SURVEY), caplog.text) == (SURVEY, "")
    assert catalog.resolve_survey(file, SurveyConfig()) == SurveyConfig()
    assert "flight.mp4: `run` of version 0.1.0 analysed this path with survey.mm_per_px" in caplog.text


def test_unhashed_pass_is_removed_by_the_name_in_the_error(tmp_path):
    cracks = [add_photo(tmp_path, "a", image) for image in OTHER_PHOTOS]
    convert_to_format_1(tmp_path, REMOVE_HASHES + INTERRUPT_PASSES)
    cracks.append(add_photo(tmp_path, "a"))
    with closing(Store(tmp_path)) as store:
        with pytest.raises(ConfigError, match=r"matches 3 inputs.*: pass:1 \(/a, incomplete result of version 0\.1\.0"):
            remove_inputs(store, ["a"])
        remove_inputs(store, ["pass:1"])
    assert {finding.crack.id for finding in read_snapshot(tmp_path).findings} == {crack.id for crack in cracks[1:]}


def test_findings_keep_their_numbers_when_copies_are_joined(tmp_path):
    cracks = [
        add_photo(tmp_path, name, image) for name, image in zip("abcd", [PHOTO, PHOTO, *OTHER_PHOTOS], strict=True)
    ]
    for crack, gauge_mm in zip(cracks, (4, 5, 3, 6), strict=True):
        add_review(tmp_path, crack, {"gauge_mm": gauge_mm, "decision": "rejected" if gauge_mm == 6 else "accepted"})
    convert_to_format_1(tmp_path, EQUATE_HASHES.replace(";", " WHERE source = 'b';"))
    numbers = {finding.crack.source: finding.number for finding in read_snapshot(tmp_path).findings}
    assert numbers == {"b": 1, "c": 3, "d": 4}


def test_truncated_video_is_identified_with_its_complete_copy_in_another_directory(tmp_path):
    path = tmp_path / "flight.mp4"
    path.write_bytes((RELEASE_DIRECTORY / path.name).read_bytes() + b"the remaining frames")
    ((provenance,),) = query_store(copy_released_store(tmp_path), "SELECT provenance FROM passes WHERE id = 1")
    with closing(StoreReader(tmp_path)) as reader:
        catalog = InputCatalog(reader.read_passes().values())
    file = catalog.identify_file(catalog.hash_file(VideoFile(path), Path(path.name)))
    assert file.input_id == json.loads(provenance)["file"]["sha256"]
