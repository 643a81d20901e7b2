"""The shipped models reproduce the figures in their model card."""

import re
from pathlib import Path
from statistics import mean

import pytest

from streamer.training.datasets import SPLITS, find_examples
from streamer.training.evaluation import evaluate_detector

MODEL_CARD = (Path(__file__).parents[1] / "engines/README.md").read_text()
TABLE_ROWS = re.findall(r"^\| `(\S+)` \| (test|all) \| \d+ \| ([\w ]+) \| ([\d.]+) \|", MODEL_CARD, re.MULTILINE)
HELD_OUT_DATASETS = ["deepcrack", "rissbilder", "cfd", "bridge_deck", "bridge_drone", "road_mesh"]


@pytest.fixture(scope="module")
def results_by_dataset(detector, real_data):
    """The metrics and the image count of each data set in the model card."""
    results = {}
    for dataset, split in {row[:2] for row in TABLE_ROWS}:
        examples = find_examples(real_data / dataset, SPLITS if split == "all" else (split,))
        results[dataset] = evaluate_detector(detector, examples).counts.compute_metrics(), len(examples)
    return results


@pytest.mark.parametrize(("dataset", "split", "metric", "expected"), TABLE_ROWS)
def test_metric_matches_model_card(results_by_dataset, dataset, split, metric, expected):
    metrics, image_count = results_by_dataset[dataset]
    # Rounding differs between CPUs, which can change the result for one image whose score is at a threshold.
    tolerance = max(0.01, 1.01 / image_count) if metric.endswith("flagged") else 0.01
    assert metrics[metric] == pytest.approx(float(expected), abs=tolerance)


def test_mean_held_out_f1_matches_model_card_and_exceeds_baseline(results_by_dataset):
    mean_f1 = mean(results_by_dataset[f"segmentation/{name}"][0]["centreline F1"] for name in HELD_OUT_DATASETS)
    assert mean_f1 >= 0.87
    assert mean_f1 == pytest.approx(float(re.search(r"\*\*([\d.]+)\*\* as photos", MODEL_CARD)[1]), abs=0.005)


def test_mean_held_out_f1_of_video_frames_matches_model_card_and_exceeds_baseline(detector, real_data):
    splits = {name: ("test",) if name == "deepcrack" else SPLITS for name in HELD_OUT_DATASETS}
    datasets = [find_examples(real_data / "segmentation" / name, splits[name]) for name in HELD_OUT_DATASETS]
    mean_f1 = mean(evaluate_detector(detector, examples, fast=True).counts.centreline.f1 for examples in datasets)
    assert mean_f1 >= 0.845
    assert mean_f1 == pytest.approx(float(re.search(r"\*\*([\d.]+)\*\* as video", MODEL_CARD)[1]), abs=0.005)
