"""Static INT8 quantisation for the CPU back end."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.utils import Extractor

from streamer.arrays import Array
from streamer.detection.networks import PIXEL_CENTRE, PIXEL_SCALE


class _CalibrationDataReader:
    def __init__(self, model: onnx.ModelProto, batches: Sequence[tuple[Array, ...]]) -> None:
        input_names = [tensor.name for tensor in model.graph.input]
        self._inputs = (dict(zip(input_names, batch, strict=True)) for batch in batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._inputs, None)


def quantise_model(
    model: onnx.ModelProto, node_prefixes: tuple[str, ...], calibration_batches: Sequence[tuple[Array, ...]]
) -> onnx.ModelProto:
    """Quantise the nodes whose names start with one of `node_prefixes`, with ranges from `calibration_batches`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when ONNX Runtime is first imported.
    from onnxruntime.quantization import QuantType, quantize_static

    with TemporaryDirectory() as directory:
        float_path, int8_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, float_path)
        logging.disable(logging.WARNING)  # The quantiser logs usage hints to the root logger.
        try:
            quantize_static(
                float_path,
                int8_path,
                _CalibrationDataReader(model, calibration_batches),
                op_types_to_quantize=["Conv", "Relu", "Resize", "Concat"],
                per_channel=True,
                # Without VNNI, x86 sums pairs of products in 16 bits, which 8-bit weights overflow.
                reduce_range=True,
                activation_type=QuantType.QUInt8,
                nodes_to_exclude=[node.name for node in model.graph.node if not node.name.startswith(node_prefixes)],
                extra_options={"QuantizeBias": False, "CalibMovingAverage": True, "CalibMovingAverageConstant": 0.1},
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(int8_path)


def fold_input_normalisation(model: onnx.ModelProto) -> onnx.ModelProto:
    """Fold `PIXEL_CENTRE` and `PIXEL_SCALE` into the first convolution.

    The uint8 pixels are then its quantised input. Otherwise they are converted to float32 and back, which takes as
    long as all the convolutions.
    """
    graph = model.graph
    constants = {constant.name: numpy_helper.to_array(constant) for constant in graph.initializer}
    stem = next(node for node in graph.node if node.op_type == "Conv")
    dequantise_weights = next(node for node in graph.node if node.output[0] == stem.input[1])
    int8_weights = constants[dequantise_weights.input[0]]
    weight_scales = constants[dequantise_weights.input[1]] * np.float32(PIXEL_SCALE)
    # Use the quantised weights, or their rounding error would be multiplied by PIXEL_CENTRE.
    bias_offsets = PIXEL_CENTRE * weight_scales * int8_weights.sum(axis=(1, 2, 3), dtype=np.float32)
    new_constants = {
        "stem_weight_scales": weight_scales,
        "stem_bias": constants[stem.input[2]] - bias_offsets,
        "input_scale": np.array(1, np.float32),
        "input_zero_point": np.array(0, np.uint8),
        "packed_shape": np.array([0, 0, -1, 4], np.int64),
    }
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in new_constants.items())
    stem.input[0], stem.input[2] = "packed_nchw", "stem_bias"
    dequantise_weights.input[1] = "stem_weight_scales"
    input_nodes = [
        helper.make_node("DequantizeLinear", [graph.input[0].name, "input_scale", "input_zero_point"], ["pixels"]),
        helper.make_node("Reshape", ["pixels", "packed_shape"], ["packed_nhwc"]),
        helper.make_node("Transpose", ["packed_nhwc"], ["packed_nchw"], perm=(0, 3, 1, 2)),
    ]
    for index, node in enumerate(input_nodes):
        graph.node.insert(index, node)
    # Extracting the whole graph removes the nodes that are now unused.
    input_names, output_names = [tensor.name for tensor in graph.input], [tensor.name for tensor in graph.output]
    return Extractor(model).extract_model(input_names, output_names)
