import re
import shutil

import cv2
import numpy as np
import pytest
import torch

from streamer.detection.backends.cpu import CpuBackend
from streamer.detection.models import ModelRepository
from streamer.detection.networks import load_network
from streamer.detection.preprocessing import preprocess_plane
from streamer.errors import ConfigError, InputError
from streamer.training.datasets import find_examples
from streamer.training.segmenter import create_pretrained_segmenter
from streamer.training.train import select_segmenter_step_count
from streamer.training.training_loop import (
    claim_checkpoint_directory,
    create_muon_config,
    read_completed_steps,
    run_training_loop,
)
from tests.support.commands import run_command
from tests.support.images import generate_wall


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for seed, split in enumerate(["train"] * 4 + ["val", "test", "test"]):
        image, mask = generate_wall((256, 256), ((0, 30 * seed), (256, 200 - 20 * seed)), seed=seed)
        for subdirectory, pixels in (("images", image), ("masks", mask)):
            (directory / split / subdirectory).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(directory / split / subdirectory / f"{seed}.png"), pixels)
    return directory


def measure_centreline_f1(data_directory, model_directory):
    result = run_command("evaluate", data_directory, "--models", model_directory)
    return float(re.search(r"centreline F1 +([\d.]+)", result.stdout)[1])


def test_training_from_scratch_learns_to_detect_cracks(data_directory, tmp_path):
    result = run_command("train", data_directory, "--out", tmp_path, "--steps", 200)
    assert result.returncode == 0, result.stderr
    assert measure_centreline_f1(data_directory, tmp_path) > 0.8


def test_fine_tuning_starts_from_shipped_models(data_directory, tmp_path):
    arguments = "train", data_directory / "train", "--out", tmp_path, "--steps", 2, "--fine-tune"
    result = run_command(*arguments, "--input", "gray")
    assert result.returncode == 0, result.stderr
    # The ONNX exporter and the quantiser print nothing.
    assert result.stdout == ""
    assert len(result.stderr.splitlines()) == 5, result.stderr
    assert ModelRepository.load(tmp_path).cpd.input == "gray"
    conflicting_result = run_command(*arguments)
    assert conflicting_result.returncode == 2
    assert "different settings (input)" in conflicting_result.stderr
    assert measure_centreline_f1(data_directory, tmp_path) > 0.8


def test_segmenter_is_the_mean_of_its_two_cycles(data_directory, tmp_path):
    arguments = "train", data_directory / "train", "--out", tmp_path, "--steps", 1, "--fine-tune"
    assert run_command(*arguments, "--segmenter-steps", 6).returncode == 0
    first, second = (
        torch.load(tmp_path / "progress" / name)["states"][0] for name in ("segmenter.pt", "segmenter-cycle-2.pt")
    )
    assert torch.equal(first["stem.bn.running_mean"], second["stem.bn.running_mean"])
    actual = load_network(ModelRepository.load(tmp_path), "segmenter").state_dict()
    name = "decoder.2.merge.conv.weight"
    # The exported checkpoint has float16 weights.
    assert torch.equal(actual[name].half(), second[name].lerp(first[name], 0.5).half())
    assert not torch.equal(actual[name].half(), second[name].half())


@pytest.mark.parametrize(
    ("requested_count", "cpd_step_count", "fine_tune", "expected"),
    [(None, 60_000, False, 9000), (None, 2000, False, 0), (None, 2000, True, 300), (0, 60_000, True, 0)],
)
def test_new_segmenter_is_trained_only_with_enough_steps(requested_count, cpd_step_count, fine_tune, expected):
    assert select_segmenter_step_count(requested_count, cpd_step_count, fine_tune=fine_tune) == expected


def test_too_few_steps_for_a_new_segmenter_are_refused():
    with pytest.raises(ConfigError, match="0 or at least 1000 without --fine-tune, not 30"):
        select_segmenter_step_count(30, 200, fine_tune=False)


def test_new_segmenter_starts_from_the_encoder_that_the_shipped_one_did():
    layer_name = "blocks.3.5.pw_proj.conv.weight"
    new_weights, shipped_weights = (
        network.get_parameter(layer_name).detach().flatten()
        for network in (create_pretrained_segmenter(), load_network(ModelRepository.load(), "segmenter"))
    )
    assert torch.cosine_similarity(new_weights, shipped_weights, dim=0) > 0.5


def test_shipped_onnx_files_match_their_checkpoints():
    models = ModelRepository.load()
    backend = CpuBackend(models, quantised=False)
    block = preprocess_plane(backend, generate_wall((272, 208), ((0, 0), (272, 208)))[0], models.cpd)[None]
    context = backend.infer("cpd-windows", block)[1]
    inputs_by_network = {
        "cpd-windows": [block],
        "cpd-outline": [block[:, :32, :32].copy(), context[:, 0, 0]],
        "segmenter": [block[:, :192, :256].copy()],
        "cti": [255 * np.eye(64, dtype=np.uint8)[None]],
    }
    for network, inputs in inputs_by_network.items():
        with torch.no_grad():
            outputs = load_network(models, network)(*map(torch.from_numpy, inputs))
        expected = outputs[0] if isinstance(outputs, tuple) else outputs
        np.testing.assert_allclose(backend.infer(network, *inputs)[0], expected, atol=0.05, rtol=0.01)


def test_interrupted_run_resumes_from_checkpoint(tmp_path):
    def train_layer(checkpoint_name, interrupt_at_call=None):
        torch.manual_seed(0)
        layer = torch.nn.Linear(3, 2)
        call_count = 0

        def compute_loss():
            nonlocal call_count
            call_count += 1
            if call_count == interrupt_at_call:
                raise KeyboardInterrupt
            return (layer(torch.eye(3)) - 5).square().mean()

        run_training_loop(layer, compute_loss, create_muon_config({layer: 1}, 600), tmp_path / checkpoint_name)
        return layer.weight.tolist(), call_count

    with pytest.raises(KeyboardInterrupt):
        train_layer("interrupted.pt", interrupt_at_call=550)
    expected_weights, _ = train_layer("uninterrupted.pt")
    assert train_layer("interrupted.pt") == (expected_weights, 100)


def test_missing_or_mismatched_mask_raises_input_error(data_directory, tmp_path):
    directory = shutil.copytree(data_directory / "train", tmp_path / "data")
    cv2.imwrite(str(directory / "masks/0.png"), np.zeros((10, 20), np.uint8))
    with pytest.raises(InputError, match=r"0.png: the mask is 20×10 but its image is 256×256"):
        find_examples(directory, ("train",))[0].read()
    with pytest.raises(InputError, match="would be labelled crack-free"):
        find_examples(directory / "images", ("train",))
    (directory / "masks/1.png").unlink()
    with pytest.raises(InputError, match=r"no mask named 1.png"):
        find_examples(directory, ("train",))


@pytest.mark.parametrize("checkpoint_name", ["network.pt", "features.npy"])
def test_directory_with_checkpoints_rejects_different_settings(tmp_path, checkpoint_name):
    claim_checkpoint_directory(tmp_path, {"seed": 0})
    claim_checkpoint_directory(tmp_path, {"seed": 1})
    (tmp_path / checkpoint_name).touch()
    with pytest.raises(ConfigError, match=r"different settings \(seed\)"):
        claim_checkpoint_directory(tmp_path, {"seed": 2})


def test_corrupt_checkpoint_raises_input_error(tmp_path):
    (tmp_path / "cpd.pt").write_bytes(b"truncated")
    with pytest.raises(InputError, match=r"cpd.pt: the checkpoint is corrupt"):
        read_completed_steps(tmp_path / "cpd.pt")
