"""Input files and sidecars that cannot be read."""

import hashlib
import shutil
from contextlib import closing

import cv2
import numpy as np
import pytest
import tifffile

from streamer.errors import InputError
from streamer.events import encode
from streamer.files import compute_sha256
from streamer.store.reader import StoreReader
from tests.support.commands import run_command
from tests.support.input_files import read_cracks_csv, write_photo


def test_compute_sha256_raises_for_unreadable_file(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    assert compute_sha256(tmp_path / "file") == hashlib.sha256(b"content").hexdigest()
    with pytest.raises(InputError, match="missing: No such file"):
        compute_sha256(tmp_path / "missing")


def test_unreadable_files_fail_individually_with_their_causes(tmp_path):
    card = write_photo(tmp_path / "card/valid.jpg").parent
    (card / "empty.mp4").touch()
    (card / "missing.jpg").symlink_to(card / "deleted")
    result = run_command("analyze", card, "--out", tmp_path / "results")
    assert result.returncode == 1
    assert [line for line in result.stderr.splitlines() if line.startswith(("error", "warning"))] == [
        f"error: {card}/empty.mp4: the file is empty",
        f"error: {card}/missing.jpg: No such file or directory",
    ]
    assert [row["source"] for row in read_cracks_csv(tmp_path / "results")] == ["valid"]


def test_unreadable_sidecar_is_not_treated_as_absent(flight_video, tmp_path):
    def analyze_video():
        result = run_command("analyze", tmp_path / "flight.mp4", "--out", tmp_path / "results")
        assert result.returncode == 0, result.stderr
        return result.stderr

    def read_snapshot_json():
        with closing(StoreReader(tmp_path / "results")) as reader:
            return encode(reader.read_snapshot()).decode()

    shutil.copy(flight_video, tmp_path)
    analyze_video()
    assert "sidecar_error" not in read_snapshot_json()
    (tmp_path / "flight.srt").symlink_to(tmp_path / "deleted")
    log = analyze_video()
    assert "flight.srt: No such file" in log
    assert "1 file, 60 frames" in log
    log = analyze_video()
    assert "flight.srt: No such file or directory; flight was analysed without this sidecar" in log
    assert "1 file (1 already analysed), 0 frames" in log
    assert "flight.srt: No such file" in read_snapshot_json()


def test_skipped_pages_are_listed_in_the_report(analyse_in_process, tmp_path, caplog):
    image = cv2.imread(str(write_photo(tmp_path / "a.png")), cv2.IMREAD_GRAYSCALE)
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for page in (image + np.float32(400), image, image + np.float32(500)):
            writer.write(page, metadata=None)
    for _ in range(2):
        assert analyse_in_process(tmp_path / "a.tif", write_masks=True) == 0
        assert "pages 1, 3: one band of float32 values" in (tmp_path / "out/report.html").read_text()
    assert "1 already analysed" in caplog.text
    assert {row["best_frame_index"] for row in read_cracks_csv(tmp_path / "out")} == {"1"}


def test_directory_of_raw_files_alone_gets_a_report(analyse_in_process, tmp_path):
    (tmp_path / "card").mkdir()
    (tmp_path / "card/DJI_0001.DNG").write_bytes(b"II*\0")
    assert analyse_in_process(tmp_path / "card") == 1
    report = (tmp_path / "out/report.html").read_text()
    assert "DJI_0001.DNG" in report
    assert "a raw photo" in report
    assert "No crack was found" not in report
