"""Models of one node, over settings and opsets that ONNX's node tests leave out."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import onnx
from onnx import helper

Array = np.ndarray[Any, Any]
Model = tuple[str, onnx.ModelProto, dict[str, Array]]
draw = np.random.default_rng(0)


def noise(*shape: int) -> Array:
    return draw.standard_normal(shape, np.float32)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def model(
    op: str, inputs: list[Array | None], outputs: int = 1, opset: int = 19, **settings: object
) -> Model:
    """An input that is None is left out."""
    given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = [f"x{i}" * (x is not None) for i, x in enumerate(inputs)]
    attributes: dict[str, Any] = settings
    node = helper.make_node(op, names, [f"y{i}" for i in range(outputs)], **attributes)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    ]
    graph = helper.make_graph(
        [node], op, ports, [*map(helper.make_empty_tensor_value_info, node.output)]
    )
    whole = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    return f"{op} {opset} {settings}", onnx.shape_inference.infer_shapes(whole), given


def windows() -> Iterator[Model]:
    x = noise(2, 4, 8, 7)
    for pad, stride in product(["SAME_UPPER", "SAME_LOWER", "VALID"], [[1, 1], [2, 3]]):
        yield model("Conv", [x, noise(6, 2, 2, 3), noise(6)], auto_pad=pad, strides=stride, group=2)
        yield model(
            "ConvTranspose", [x, noise(4, 3, 4, 3), noise(6)], auto_pad=pad, strides=stride, group=2
        )
        yield model("MaxPool", [x], 2, auto_pad=pad, strides=stride, kernel_shape=[2, 3])
        yield model(
            "AveragePool",
            [x],
            auto_pad=pad,
            strides=stride,
            kernel_shape=[2, 3],
            count_include_pad=1,
        )
    yield model(
        "ConvTranspose",
        [x, noise(4, 3, 3, 3)],
        strides=[2, 3],
        pads=[0, 1, 2, 0],
        output_padding=[1, 2],
    )
    yield model("ConvTranspose", [x, noise(4, 3, 3, 3)], strides=[2, 2], output_shape=[16, 12])
    for ceil, pads in product([0, 1], [[0, 0, 0, 0], [1, 0, 1, 1]]):
        shared = {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": ceil, "pads": pads}
        yield model("MaxPool", [x], 2, 19, storage_order=ceil, dilations=[1, 2], **shared)
        yield model("AveragePool", [x], 1, 19, **shared)
        yield model("LpPool", [x], 1, 19, p=3, **shared)


def recurrent() -> Iterator[Model]:
    lengths = np.array([5, 2, 3], np.int32)
    for (op, gates), direction in product(
        [("RNN", 1), ("GRU", 3), ("LSTM", 4)], ["reverse", "bidirectional"]
    ):
        count, states = 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
        weights = [noise(count, 4 * gates, 6), noise(count, 4 * gates, 4), noise(count, 8 * gates)]
        inputs: list[Array | None] = [noise(5, 3, 6), *weights, lengths]
        inputs += [noise(count, 3, 4) for _ in range(states)] + [noise(count, 12)] * (op == "LSTM")
        variants: dict[str, list[dict[str, Any]]] = {
            "RNN": [{"activations": ["LeakyRelu"] * count, "activation_alpha": [0.3] * count}],
            "GRU": [
                {"linear_before_reset": 1},
                {"activations": ["HardSigmoid", "Softsign"] * count},
            ],
            "LSTM": [{"input_forget": 1}],
        }
        for variant in [{}, {"clip": 0.7}, *variants[op]]:
            yield model(op, inputs, 1 + states, direction=direction, hidden_size=4, **variant)


def resizing() -> Iterator[Model]:
    x = noise(1, 2, 10, 7)
    mappings = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    for mode, mapping in product(["nearest", "linear", "cubic"], mappings):
        shared = {"mode": mode, "coordinate_transformation_mode": mapping}
        yield model("Resize", [x, None, np.array([1, 1, 0.7, 2], np.float32)], 1, 13, **shared)
        yield model("Resize", [x, None, None, ints(1, 2, 23, 3)], 1, 13, **shared)


def shapes() -> Iterator[Model]:
    x, most = noise(3, 4, 5), np.iinfo(np.int64).max
    for start, end, step in [
        (-1, -most, -1),
        (most, 0, -2),
        (1, most, most),
        (3, 1, 1),
        (-9, -9, -1),
    ]:
        yield model("Slice", [x, ints(start), ints(end), ints(-1), ints(step)])
    for mode in ["constant", "edge", "reflect", "wrap"]:
        yield model("Pad", [x, ints(0, 2, -1, 1, 0, 2)], mode=mode)
    yield model("ScatterND", [x, ints(1, 1, -1).reshape(3, 1), noise(3, 4, 5)], reduction="max")
    yield model("Pow", [ints(3, -7, 2), ints(5, 3, 62)])
    yield model("MatMul", [np.arange(6).reshape(2, 3), np.arange(3)])


def older() -> Iterator[Model]:
    x = noise(3, 1, 5)
    yield model("Squeeze", [x], opset=9, axes=[1])
    yield model("Unsqueeze", [x], opset=11, axes=[-1, 0])
    yield model("Split", [x], 2, 11, axis=2, split=[1, 4])
    yield model("Slice", [x], opset=9, starts=[1], ends=[-1], axes=[2])
    yield model("Pad", [x], opset=10, pads=[0, 1, 2, 0, 0, 1], value=1.5)
    yield model("Clip", [x], opset=10, min=-0.5)
    yield model("TopK", [x], 2, 9, k=2)
    yield model("ReduceSum", [x], opset=11, axes=[0, -1], keepdims=0)
    yield model("ReduceMean", [x], opset=13, axes=[2])
    yield model("LogSoftmax", [x], opset=11, axis=0)
    yield model("Dropout", [x], opset=10, ratio=0.5)


def further_models() -> Iterator[Model]:
    for family in (windows, recurrent, resizing, shapes, older):
        yield from family()
