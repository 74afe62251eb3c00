"""Quantised models: single operators, and small networks from ONNX Runtime's quantisers."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_cases import Array, Model, draw, model, noise
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

Level = type[np.uint8] | type[np.int8]


def levels(dtype: Level, *shape: int) -> Array:
    return np.array(draw.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape), dtype)


def scales(*shape: int) -> Array:
    return np.array(draw.uniform(0.01, 0.02, shape), np.float32)


def grid(dtype: Level = np.uint8) -> list[Array]:
    return [scales(), np.array(levels(dtype) // 4 + 80 * (dtype == np.uint8), dtype)]


def with_weights(case: Model, inputs: int = 1) -> Model:
    """Makes initialisers of all but the first inputs, as in a real file."""
    name, whole, given = case
    for port in [*whole.graph.input][inputs:]:
        whole.graph.initializer.append(numpy_helper.from_array(given.pop(port.name), port.name))
        whole.graph.input.remove(port)
    return f"{name} with weights", whole, given


def standard() -> Iterator[Model]:
    dtypes: list[Level] = [np.uint8, np.int8]
    for dtype, is_shared in product(dtypes, [True, False]):
        zero = levels(dtype) if is_shared else levels(dtype, 19)
        inputs = [levels(np.uint8, 2, 7, 45), levels(dtype, 45, 19), levels(np.uint8), zero]
        yield with_weights(model("MatMulInteger", inputs))
    x, settings = levels(np.uint8, 2, 12, 9, 8), {"pads": [1, 0, 2, 1], "strides": [1, 2]}
    for group in [1, 3, 12]:
        weights, shared = levels(np.uint8, 24, 12 // group, 3, 3), {**settings, "group": group}
        zeros = [levels(np.uint8), levels(np.uint8)]
        yield with_weights(model("ConvInteger", [x, weights, *zeros], 1, 19, **shared))


def microsoft() -> Iterator[Model]:
    def case(
        op: str, inputs: Sequence[Array | None], outputs: int = 1, **settings: object
    ) -> Model:
        return with_weights(model(f"com.microsoft.{op}", inputs, outputs, 19, **settings))

    x, other = (levels(np.uint8, 2, 4, 5, 6) for _ in range(2))
    for op in ["QLinearAdd", "QLinearMul"]:
        yield case(op, [x, *grid(), other, *grid(), *grid()])
    yield case("QLinearSigmoid", [x, *grid(), *grid()])
    yield case("QLinearLeakyRelu", [x, *grid(), *grid()], alpha=0.2)
    yield case("QLinearAveragePool", [x, *grid(), *grid()], kernel_shape=[2, 3], strides=[2, 1])
    yield case("QLinearGlobalAveragePool", [x, *grid(), *grid()])
    yield case("QLinearWhere", [x > 99, x, *grid(), other, *grid(), *grid()])
    yield model("com.microsoft.QLinearConcat", [*grid(), x, *grid(), other, *grid()], axis=1)

    weights, by_column = levels(np.uint8, 40, 24), [scales(24), levels(np.uint8, 24)]
    rows, (scale, zero) = levels(np.uint8, 3, 5, 40), grid()
    yield case("DynamicQuantizeMatMul", [noise(3, 5, 40), weights, *by_column, noise(24)])
    inputs: list[Array | None]
    inputs = [rows, weights, scale, by_column[0], zero, by_column[1], noise(24)]
    yield case("MatMulIntegerToFloat", inputs)
    bias = draw.integers(-999, 999, 24, np.int32)
    yield case("QGemm", [rows[0], scale, zero, weights.T, *by_column, bias], transB=1, alpha=0.5)
    small = np.array(0.002, np.float32)
    inputs = [rows, weights, noise(24), scale, small, None, zero, np.array(128, np.uint8)]
    yield case("QAttention", inputs, num_heads=2)

    for bits, rows_count, (depth, block), zeros in product(
        [4, 8], [1, 9], [(64, 32), (200, 128), (48, 16)], ["none", "packed", "floats"]
    ):
        blocks = -(-depth // block)
        given = {
            "none": None,
            "packed": levels(np.uint8, 21, -(-blocks * bits // 8)),
            "floats": draw.uniform(0, 15, (21, blocks)).astype(np.float32),
        }[zeros]
        weights = levels(np.uint8, 21, blocks, block * bits // 8)
        inputs = [noise(rows_count, depth), weights, scales(21, blocks) / bits, given]
        if (bits, zeros) != (8, "floats"):
            yield case("MatMulNBits", inputs, K=depth, N=21, bits=bits, block_size=block)


def network(
    steps: list[tuple[str, list[str | Array], dict[str, Any]]], x: Array
) -> onnx.ModelProto:
    """Step `i` gives `v{i + 1}` from the value before it, followed by its further inputs."""
    nodes, weights = [], list[onnx.TensorProto]()
    for index, (op, further, settings) in enumerate(steps):
        names = [f"v{index}"]
        for given in further:
            names.append(given if isinstance(given, str) else f"w{len(weights)}")
            weights += [] if isinstance(given, str) else [numpy_helper.from_array(given, names[-1])]
        nodes.append(helper.make_node(op, names, [f"v{index + 1}"], f"n{index}", **settings))
    first = helper.make_tensor_value_info("v0", onnx.TensorProto.FLOAT, x.shape)
    last = helper.make_tensor_value_info(f"v{len(steps)}", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "network", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def networks() -> Iterator[Model]:
    same, x = {"pads": [1, 1, 1, 1]}, noise(2, 3, 12, 12)
    floats = network(
        [
            ("Conv", [noise(16, 3, 3, 3) / 5, noise(16)], same),
            ("Relu", [], {}),
            ("Conv", [noise(16, 1, 3, 3) / 3], {**same, "group": 16}),
            ("Conv", [noise(16, 16, 3, 3) / 12, noise(16)], same),
            ("Add", ["v2"], {}),
            ("Relu", [], {}),
            ("MaxPool", [], {"kernel_shape": [2, 2], "strides": [2, 2]}),
            ("Flatten", [], {}),
            ("Gemm", [noise(20, 576) / 24, noise(20)], {"transB": 1}),
            ("MatMul", [noise(20, 30) / 4], {}),
        ],
        x,
    )

    class Reader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self.batches = iter([{"v0": x}])

        def get_next(self) -> dict[str, Array] | None:
            return next(self.batches, None)

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "floats.onnx"), Path(folder, "levels.onnx")
        onnx.save(floats, source)
        types = [
            (QuantType.QUInt8,) * 2,
            (QuantType.QUInt8, QuantType.QInt8),
            (QuantType.QInt8,) * 2,
        ]
        for form, (activations, weights), is_by_channel in product(
            QuantFormat, types, [False, True]
        ):
            options = {"per_channel": is_by_channel, "weight_type": weights}
            # ONNX Runtime's only kernels for this form saturate unless the weights have 7 bits.
            if (form, activations) == (QuantFormat.QOperator, QuantType.QInt8):
                options["reduce_range"] = True
            quantization.quantize_static(
                source, path, Reader(), form, activation_type=activations, **options
            )
            name = f"network {form} {activations} {weights} {is_by_channel}"
            yield name, onnx.load(path), {"v0": x}
        quantization.quantize_dynamic(source, path, weight_type=QuantType.QUInt8)
        yield "network, dynamic", onnx.load(path), {"v0": x}


def quantized_models() -> Iterator[Model]:
    for family in (standard, microsoft, networks):
        yield from family()
