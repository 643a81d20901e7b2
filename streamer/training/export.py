"""Exports a trained network as three files: a checkpoint, ONNX for the CPU, and FP16 ONNX for TensorRT."""

import ast
import copy
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from safetensors.torch import save
from torch import Tensor, nn

from streamer.arrays import Array
from streamer.detection.models import ModelRepository, ModelSignature, Network, get_signature
from streamer.training.quantise import fold_input_normalisation, quantise_model

_OPSET_VERSION = 18
"""The oldest that torch exports without a version conversion."""
_BATCH_AXES = ("count",)
_IMAGE_AXES = ("count", "height", "width")
_GRID_AXES = ("count", "rows", "columns")
_DYNAMIC_AXES: dict[Network, dict[str, tuple[str, ...]]] = {
    "cpd-windows": {"blocks": _IMAGE_AXES, "logits": _GRID_AXES, "context": _GRID_AXES},
    "segmenter": {"tiles": _IMAGE_AXES, "logits": _IMAGE_AXES},
}
"""The names of each tensor's leading dynamic axes. Tensors that are not listed have `_BATCH_AXES`."""
_INT8_LAYERS: dict[Network, tuple[str, ...]] = {
    "cpd-windows": ("/fine/", "/wide/", "/Resize", "/Concat", "/merge/"),
    "cpd-outline": ("/look/", "/Concat", "/draw/0/", "/draw/1/"),
    "segmenter": ("/stem/", "/blocks/0/", "/blocks/1/", "/decoder/"),
}
"""Prefixes of the node names that `_rename_nodes` assigns. These layers dominate the inference time.

The output layers and the whole CTI would gain little from INT8, and stay in float32.
"""


class _Fp16Wrapper(nn.Module):
    """Computes in FP16 and returns float32. TensorRT takes an engine's precision from the types in the ONNX file."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).half()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = self.module(*inputs)
        return tuple(output.float() for output in (outputs if isinstance(outputs, tuple) else (outputs,)))


def export_network(
    models: ModelRepository,
    network: Network,
    module: nn.Module,
    calibration_batches: Sequence[tuple[Array, ...]] = (),
) -> None:
    """Write the three files of `network`. `calibration_batches` are typical inputs, which set the INT8 ranges."""
    module.eval()
    # The segmenter's checkpoint is stored in half precision, which keeps its three files under 10 MB.
    stored_module = copy.deepcopy(module).half() if network == "segmenter" else module
    models.get_checkpoint_path(network).write_bytes(save(stored_module.state_dict()))
    onnx.save(convert_to_fp16_onnx(models, network, module), models.get_fp16_onnx_path(network))
    cpu_model = _convert_to_onnx(models, network, module)
    if network in _INT8_LAYERS:
        cpu_model = quantise_model(cpu_model, _INT8_LAYERS[network], calibration_batches)
    if network in ("cpd-windows", "cpd-outline"):
        cpu_model = fold_input_normalisation(cpu_model)
    onnx.save(cpu_model, models.get_cpu_onnx_path(network))


def convert_to_fp16_onnx(models: ModelRepository, network: Network, module: nn.Module) -> onnx.ModelProto:
    """Return the model that TensorRT builds an engine from."""
    model = _convert_to_onnx(models, network, _Fp16Wrapper(module))
    _inline_shape_constants(model.graph)
    return model


def _convert_to_onnx(models: ModelRepository, network: Network, module: nn.Module) -> onnx.ModelProto:
    signature = get_signature(models, network)
    axis_names = dict.fromkeys((*signature.inputs, *signature.outputs), _BATCH_AXES) | _DYNAMIC_AXES.get(network, {})
    model = _run_exporter(module, signature, axis_names)
    _rename_dynamic_axes(model.graph, axis_names)
    _move_shape_nodes_after_cast(model.graph)
    _rename_nodes(model.graph)
    _strip_metadata(model.graph)
    return model


def _run_exporter(
    module: nn.Module, signature: ModelSignature, axis_names: dict[str, tuple[str, ...]]
) -> onnx.ModelProto:
    inputs = []
    dynamic_shapes = torch.export.ShapesCollection()
    for name, spec in signature.inputs.items():
        # torch treats an axis of length 1 as static, so use a batch of 2 and a typical size, not the minimum.
        tensor = torch.zeros((2, *spec.opt_shape[1:]), dtype=getattr(torch, spec.dtype))
        dynamic_shapes[tensor] = dict.fromkeys(range(len(axis_names[name])), torch.export.Dim.DYNAMIC)
        inputs.append(tensor)
    with _silence_exporter():
        program = torch.onnx.export(
            torch.export.export(module.eval(), tuple(inputs), dynamic_shapes=dynamic_shapes),
            input_names=list(signature.inputs),
            output_names=list(signature.outputs),
            opset_version=_OPSET_VERSION,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """Hide the exporter's notices that torchvision is absent, and a deprecation warning internal to torch 2.11."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)", FutureWarning)
            yield
    finally:
        logger.setLevel(previous_level)


def _rename_dynamic_axes(graph: onnx.GraphProto, axis_names: dict[str, tuple[str, ...]]) -> None:
    """Replace torch's generated symbols, and drop the intermediate shapes that are expressed in them."""
    for tensor in (*graph.input, *graph.output):
        for axis, name in zip(tensor.type.tensor_type.shape.dim, axis_names[tensor.name], strict=False):
            axis.dim_param = name
    graph.ClearField("value_info")


def _move_shape_nodes_after_cast(graph: onnx.GraphProto) -> None:
    """Make a Cast the only consumer of each uint8 input, because TensorRT documents no other use of that type.

    torch reads a dynamic size from the graph's input even if the module reads it from the result of the cast.
    """
    for tensor in graph.input:
        if tensor.type.tensor_type.elem_type != onnx.TensorProto.UINT8:
            continue
        consumers = [node for node in graph.node if tensor.name in node.input]
        (cast,) = (node for node in consumers if node.op_type != "Shape")
        for node in consumers:
            if node.op_type == "Shape":
                node.input[0] = cast.output[0]
        # ONNX requires topological order.
        graph.node.remove(cast)
        graph.node.insert(0, cast)


def _rename_nodes(graph: onnx.GraphProto) -> None:
    """Name each node after its module path, operator and index, such as `/draw/0/2/Relu_13`."""
    for index, node in enumerate(graph.node):
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        # The scopes are the enclosing modules from the outermost, and then the torch operator.
        module_paths = ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]"))[1:-1]
        attributes = module_paths[-1].split(".") if module_paths else []
        node.name = "/".join(["", *attributes, f"{node.op_type}_{index}"])


def _strip_metadata(graph: onnx.GraphProto) -> None:
    """Remove the exporter's debugging metadata, which includes stack traces with absolute source paths."""
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        element.ClearField("metadata_props")
        element.ClearField("doc_string")


def _inline_shape_constants(graph: onnx.GraphProto) -> None:
    """Turn shapes, axes and Resize scales into Constant nodes, so that every remaining initialiser is FP16."""
    resize_operands = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if tensor.data_type == onnx.TensorProto.INT64 or tensor.name in resize_operands:
            graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
            del graph.initializer[index]
