"""Runs `reproduce --quick` on the real data, and then its exported models on a video."""

import json

from streamer.synthetic.flight import SyntheticFlight
from tests.support.commands import parse_events, run_command


def reproduce_paper(paper, data_directory, output_directory):
    result = run_command("reproduce", paper, "--data", data_directory, "--out", output_directory, "--quick")
    assert result.returncode == 0, result.stderr
    return json.loads((output_directory / "results.json").read_text())


def analyse_clip(model_directory, directory):
    """Return the `frame` events of a two-frame video."""
    video_path = directory / "clip.mp4"
    SyntheticFlight.generate((320, 240), 2).write_video(video_path)
    result = run_command("analyze", video_path, "--out", directory / "analysis", "--jsonl", "--models", model_directory)
    assert result.returncode == 0, result.stderr
    return parse_events(result.stdout, "frame")


def test_mlp_cnn(real_data, tmp_path):
    results = reproduce_paper("mlp-cnn", real_data, tmp_path)
    plain_rows = {row["network"]: row for row in results["cpd"] if row["condition"] == "plain"}
    assert [sum(counts) for counts in plain_rows["with MLP"]["confusion"]] == [200, 50]
    assert plain_rows["default models"]["F1"] > 0.8
    assert plain_rows["without MLP"]["ACC"] > 0.8
    table_names = "preprocessing", "cpd_networks", "cpd_set_sizes", "cti", "cti_networks", "strides"
    assert [len(results[name]) for name in table_names] == [9, 5, 4, 16, 4, 4]
    assert (tmp_path / "tables.md").read_text().count("\n## ") == 9
    expected_plots = {"preprocessing", "cpd-confusion", "cpd-set-sizes", "cti-confusion", "windows"}
    assert {path.stem for path in tmp_path.glob("*.png")} == expected_plots
    frames = analyse_clip(tmp_path / "models/mlp", tmp_path)
    assert [bool(frame["crack_type"]) for frame in frames] == [True, True]


def test_vgg16(real_data, tmp_path):
    results = reproduce_paper("vgg16", real_data / "classification/metu", tmp_path)
    rows = {(row["input"], row["epochs"]): row for row in results["vgg16"]}
    assert len(rows) == 8
    assert rows["RGB", 20]["AUC"] > 0.9
    assert {path.stem for path in tmp_path.glob("*.png")} == {"inputs", "confusion", "roc"}
    frames = analyse_clip(tmp_path / "models/rgb", tmp_path)
    assert [frame["window_size_px"] for frame in frames] == [227, 227]


def test_invalid_data_or_weights_error_names_path(real_data, tmp_path):
    def run_reproduce(*arguments):
        result = run_command("reproduce", *arguments, "--out", tmp_path / "out", "--quick")
        return result.returncode, result.stderr.strip()

    assert run_reproduce("mlp-cnn", "--data", tmp_path) == (
        1,
        f"error: {tmp_path}: contains neither train/ nor segmentation/crackseg/",
    )
    assert run_reproduce("vgg16", "--data", real_data, "--weights", __file__) == (
        2,
        f"error: {__file__}: the file is missing, or is not a safetensors file of VGG16 weights",
    )
