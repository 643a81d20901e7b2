import logging
import warnings
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import streamer
from streamer.detection.backends import filters
from streamer.detection.backends.cpu import CpuBackend
from streamer.detection.models import DEFAULT_MODEL_DIRECTORY, ModelRepository, get_signature
from streamer.detection.networks import load_network
from streamer.detection.preprocessing import preprocess_plane
from streamer.training.export import export_network
from tests.support.images import generate_wall

DEFAULT_MODELS = ModelRepository.load()
PAPER_MODELS = ModelRepository.load(DEFAULT_MODEL_DIRECTORY / "mlp-cnn")
NETWORKS = [*DEFAULT_MODELS.networks, "cpd"]
SHIPPED_FP16_PATHS = sorted(DEFAULT_MODEL_DIRECTORY.rglob("*.fp16.onnx"))


def get_shipped_models(network):
    return PAPER_MODELS if network == "cpd" else DEFAULT_MODELS


def run_checkpoint(network, inputs):
    with torch.no_grad():
        outputs = load_network(get_shipped_models(network), network)(*map(torch.from_numpy, inputs))
    return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else (outputs,))]


def list_uint8_input_consumers(path):
    graph = onnx.load(path).graph
    names = {tensor.name for tensor in graph.input if tensor.type.tensor_type.elem_type == onnx.TensorProto.UINT8}
    return [node.op_type for node in graph.node if names.intersection(node.input)]


def list_quantised_operators(path):
    """For each Conv, Resize and Concat in order: its type, and whether each of its inputs is quantised."""
    graph = onnx.load(path).graph
    dequantised = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    return [
        (node.op_type, [name in dequantised for name in node.input])
        for node in graph.node
        if node.op_type in ("Conv", "Resize", "Concat")
    ]


@pytest.fixture(scope="module")
def sample_inputs():
    image = generate_wall((272, 208), ((0, 0), (272, 208)))[0]
    blocks = preprocess_plane(filters, image, DEFAULT_MODELS.cpd)[None]
    context = run_checkpoint("cpd-windows", [blocks])[1]
    windows = np.lib.stride_tricks.sliding_window_view(blocks[0], (32, 32))[::16, ::16].reshape(-1, 32, 32)
    return {
        "cpd-windows": (blocks,),
        "cpd-outline": (windows, context.reshape(len(windows), -1)),
        "segmenter": (blocks[:, :192, :256].copy(),),
        "cti": (255 * np.eye(64, dtype=np.uint8)[None],),
        "cpd": (windows,),
    }


@pytest.fixture(scope="module")
def export_run(tmp_path_factory, sample_inputs):
    """The shipped checkpoints exported again: the repository of each network, and all warnings and log records."""
    directory = tmp_path_factory.mktemp("exported")
    repositories = {network: replace(get_shipped_models(network), directory=directory) for network in NETWORKS}
    repositories["cpd"] = replace(repositories["cpd"], uses_default_cti=False)
    handler = BufferingHandler(capacity=1000)
    handler.setLevel(logging.WARNING)
    loggers = logging.getLogger(), logging.getLogger("torch.onnx")  # The second does not propagate.
    for logger in loggers:
        logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            for network, models in repositories.items():
                module = load_network(get_shipped_models(network), network)
                export_network(models, network, module, [sample_inputs[network]])
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
    messages = [str(warning) for warning in caught] + [record.getMessage() for record in handler.buffer]
    return repositories, messages


@pytest.fixture
def exported_models(export_run, network):
    return export_run[0][network]


def test_export_emits_no_warnings(export_run):
    assert export_run[1] == []


@pytest.mark.parametrize("path", SHIPPED_FP16_PATHS, ids=lambda path: path.name)
def test_only_cast_consumes_uint8_input_of_shipped_graph(path):
    assert list_uint8_input_consumers(path) == ["Cast"]


@pytest.mark.parametrize("network", NETWORKS)
def test_only_cast_consumes_uint8_input_of_exported_graph(exported_models, network):
    assert list_uint8_input_consumers(exported_models.get_fp16_onnx_path(network)) == ["Cast"]
    # In an INT8 graph, which only the CPU runs, DequantizeLinear is the cast.
    expected = "DequantizeLinear" if network in ("cpd-windows", "cpd-outline") else "Cast"
    assert list_uint8_input_consumers(exported_models.get_cpu_onnx_path(network)) == [expected]


@pytest.mark.parametrize("network", NETWORKS)
def test_exported_files_are_valid_and_contain_no_source_paths(exported_models, network):
    for path in (exported_models.get_fp16_onnx_path(network), exported_models.get_cpu_onnx_path(network)):
        onnx.checker.check_model(path, full_check=True)
        content = path.read_bytes()
        assert bytes(Path(streamer.__file__).parent) not in content
        assert b"stack_trace" not in content


@pytest.mark.parametrize("network", NETWORKS)
def test_exported_weights_are_fp16(exported_models, network):
    graph = onnx.load(exported_models.get_fp16_onnx_path(network)).graph
    assert {weights.data_type for weights in graph.initializer} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("network", NETWORKS)
def test_export_quantises_same_layers_as_shipped_graph(exported_models, network):
    shipped = list_quantised_operators(get_shipped_models(network).get_cpu_onnx_path(network))
    exported = list_quantised_operators(exported_models.get_cpu_onnx_path(network))
    if network == "cpd":
        shipped.remove(("Concat", [False] * 4))  # It assembles a shape, which the export folds into a constant.
    assert exported == shipped


@pytest.mark.parametrize("network", NETWORKS)
def test_fp16_graphs_match_checkpoint(exported_models, network, sample_inputs):
    minimum_inputs = get_signature(exported_models, network).make_example_inputs()
    for models in (exported_models, get_shipped_models(network)):
        backend = CpuBackend(models, quantised=False)
        for inputs in (sample_inputs[network], minimum_inputs):
            expected = run_checkpoint(network, inputs)[0]
            np.testing.assert_allclose(backend.infer(network, *inputs)[0], expected, atol=0.05, rtol=0.01)


@pytest.mark.parametrize("network", NETWORKS)
def test_exported_cpu_graph_approximates_checkpoint(exported_models, network, sample_inputs):
    logits = CpuBackend(exported_models).infer(network, *sample_inputs[network])[0]
    expected = run_checkpoint(network, sample_inputs[network])[0]
    assert np.abs(logits - expected).mean() < 0.05 * np.abs(expected).mean()
