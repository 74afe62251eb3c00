"""Models of one node, over settings, opsets and operators that ONNX's node tests leave out."""

from collections.abc import Iterator, Sequence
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


def int32s(*values: int) -> Array:
    return np.array(values, np.int32)


def floats(*values: float) -> Array:
    return np.array(values, np.float32)


def model(
    op: str,
    inputs: Sequence[Array | None],
    outputs: int | list[bool] = 1,
    opset: int = 19,
    **settings: object,
) -> Model:
    """An input that is None is left out, as is an output that is False. `op` may have a domain."""
    given = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = [f"x{i}" * (x is not None) for i, x in enumerate(inputs)]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{i}" * is_wanted for i, is_wanted in enumerate(wanted)]
    domain, _, op_type = op.rpartition(".")
    attributes: dict[str, Any] = settings
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    ]
    untyped = [helper.make_empty_tensor_value_info(name) for name in results if name]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], op, ports, untyped)
    whole = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    shapes = [x if x is None else [*x.shape] for x in inputs]
    return f"{op} {opset} {shapes} {settings}", whole, given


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
            # Without lengths or peepholes, the usual cells run as one fused op.
            plain = [*inputs[:4], None, *inputs[5 : 5 + states]]
            yield model(op, plain, 1 + states, direction=direction, hidden_size=4, **variant)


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
    yield model("Hardmax", [x], opset=11, axis=1)
    yield model("Scatter", [x, ints(4, 0, -2).reshape(3, 1, 1), noise(3, 1, 1)], opset=9, axis=2)
    yield model("ReduceSumSquare", [x], opset=13, axes=[0, 2])
    yield model("LayerNormalization", [x, noise(5), noise(5)], opset=11)
    images = noise(2, 6, 5, 7)
    yield model("GroupNormalization", [images, noise(3), noise(3)], opset=18, num_groups=3)
    for mode in ["nearest", "linear"]:
        yield model("Upsample", [images], opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
        yield model("Upsample", [images, floats(1, 1, 2.5, 3)], opset=9, mode=mode)
        yield model("Resize", [images, floats(1, 1, 0.6, 1.7)], opset=10, mode=mode)
    mapping = "tf_half_pixel_for_nn"
    inputs = [images, floats(), floats(1, 1, 0.6, 2)]
    yield model("Resize", inputs, 1, 11, coordinate_transformation_mode=mapping)


def functions() -> Iterator[Model]:
    """The ends of each function's range, where a careless formula overflows."""
    edges = floats(0, 1e-30, 1e-4, 0.5, 0.99999, 1, 1.00001, 3, 89, 1e20, 3e38, np.inf, np.nan)
    for op in ["Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"]:
        yield model(op, [np.concatenate([edges, -edges])])
    yield model("Det", [noise(2, 3, 5, 5)])
    yield model("LRN", [noise(2, 7, 3, 3)], size=5, alpha=0.3)
    yield model("GlobalLpPool", [noise(2, 3, 4, 5)], p=3)


def signals() -> Iterator[Model]:
    for length, (parts, onesided) in product([12, 16], [(1, 0), (1, 1), (2, 0)]):
        x, size = noise(2, 50, parts), np.array(length)
        yield model("DFT", [x, size], onesided=onesided)
        yield model("DFT", [noise(3, 5, 2, parts), size], axis=1, inverse=1 - onesided)
        yield model("STFT", [x, np.array(5), None, size], onesided=onesided)
    yield model("STFT", [noise(2, 64), np.array(5), noise(20), np.array(20)])


def detection() -> Iterator[Model]:
    images, corners = noise(2, 19, 9, 11), noise(300, 2) * 8 + 8
    boxes = np.concatenate([corners, corners + np.abs(noise(300, 2)) * 9], axis=1)
    sources = draw.integers(0, 2, 300)
    for mode, ratio, opset in product(["avg", "max"], [0, 2], [10, 16]):
        shared = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "mode": mode}
        yield model("RoiAlign", [images, boxes, sources], 1, opset, sampling_ratio=ratio, **shared)
    yield model("RoiAlign", [images, boxes[:0], sources[:0]])
    regions = np.column_stack([sources.astype(np.float32), boxes])[:20]
    yield model("MaxRoiPool", [images, regions], pooled_shape=[3, 2], spatial_scale=0.5)
    for overlap in [0, 0.3, 0.7]:
        settings = [ints(200), floats(overlap), floats(-1)]
        yield model("NonMaxSuppression", [boxes[None], noise(1, 3, 300), *settings])
    for axis, largest in product([0, 1], [0, 1]):
        yield model("TopK", [noise(50, 300).round(1), ints(20)], 2, axis=axis, largest=largest)
    yield model("TopK", [draw.integers(-9, 9, 99), ints(20)], 2)
    yield model("NonZero", [noise(3, 200, 150).round()])
    yield model("NonZero", [floats(0, 0)])
    yield model("Unique", [draw.integers(0, 2, (2, 9, 2))], 4, axis=1, sorted=0)
    offsets, mask = noise(2, 24, 4, 9), noise(2, 12, 4, 9)
    moves = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 0]}
    inputs = [noise(2, 4, 9, 11), noise(6, 2, 3, 2), offsets, noise(6), mask]
    yield model("DeformConv", inputs, 1, 19, group=2, offset_group=2, **moves)


def fused() -> Iterator[Model]:
    """ONNX Runtime's own operators, apart from attention."""
    x, skip, weight, bias = noise(2, 3, 8), noise(2, 3, 8), noise(8), noise(8)
    for op, inputs in [("Gelu", [x]), ("BiasGelu", [x, bias]), ("FastGelu", [x, bias])]:
        yield model(f"com.microsoft.{op}", inputs)
    yield model("com.microsoft.QuickGelu", [x])
    yield model("com.microsoft.QuickGelu", [x], alpha=1.0)

    with_sum = [True, False, False, True]
    yield model("SimplifiedLayerNormalization", [x, weight], opset=14, epsilon=0.1)
    yield model("com.microsoft.SkipLayerNormalization", [x, skip[0], weight])
    yield model("com.microsoft.SkipLayerNormalization", [x, skip, weight, bias, noise(8)], with_sum)
    yield model("com.microsoft.SkipSimplifiedLayerNormalization", [x, skip, weight, bias], with_sum)
    tokens, mask = int32s(4, 0, 2, 1, 1, 3).reshape(2, 3), int32s(1, 1, 0, 1, 1, 1).reshape(2, 3)
    words, places, embed = noise(5, 8), noise(6, 8), "com.microsoft.EmbedLayerNormalization"
    yield model(embed, [tokens, mask, words, places, noise(2, 8), weight, bias, mask], 3)
    yield model(embed, [tokens, None, words, places, None, weight, bias, None, tokens[:1]], 2)

    matmul = "com.microsoft.FusedMatMul"
    yield model(matmul, [x, skip], transB=1, alpha=0.5)
    yield model(matmul, [x, noise(3, 4)], transA=1)
    yield model(
        matmul, [noise(4, 2, 3, 5), noise(6, 2, 3, 5)], transBatchA=1, transBatchB=1, transB=1
    )
    gemm, factors = "com.microsoft.FusedGemm", [x[0], noise(5, 8), noise(5)]
    yield model(gemm, factors, transB=1, activation="Relu")
    yield model(gemm, factors, transB=1, activation="LeakyRelu", activation_alpha=0.2)
    conv, operands = "com.microsoft.FusedConv", [noise(2, 4, 5, 5), noise(6, 2, 3, 3), noise(6)]
    yield model(conv, [*operands, noise(2, 6, 3, 3)], group=2, activation="Relu")
    for name, settings in [("Clip", [0.0, 2.0]), ("HardSigmoid", [0.2, 0.4]), ("LeakyRelu", [0.3])]:
        yield model(conv, operands, group=2, activation=name, activation_params=settings)


def attention() -> Iterator[Model]:
    """Two samples of three tokens, with two heads of four features."""
    x, padding = noise(2, 3, 8), int32s(1, 1, 0, 0, 1, 1).reshape(2, 3)
    op, projection = "com.microsoft.Attention", [x, noise(8, 24), noise(24)]
    by_query = draw.integers(0, 2, (2, 3, 3), np.int32) | int32s(1, 0, 0)
    for mask in [None, int32s(2, 3), int32s(2, 3, 0, 1), padding, by_query]:
        yield model(op, [*projection, mask], num_heads=2)
    yield model(op, [*projection, padding, None, noise(1, 2, 3, 3)], num_heads=2, scale=0.3)
    yield model(op, [*projection, None, noise(2, 2, 2, 5, 4)], 2, num_heads=2, unidirectional=1)
    yield model(op, [x, noise(8, 20), noise(20)], num_heads=2, qkv_hidden_sizes=[8, 8, 4])

    op, three = "com.microsoft.MultiHeadAttention", [x, noise(2, 3, 8), noise(2, 3, 8)]
    past = [noise(2, 2, 5, 4), noise(2, 2, 5, 4)]
    yield model(op, [*three, noise(24), padding, noise(2, 1, 3, 3)], num_heads=2)
    yield model(op, [x, noise(2, 5, 8), noise(2, 5, 6), noise(22), int32s(4, 5)], num_heads=2)
    yield model(op, [x, *past, noise(24)], num_heads=2)
    for is_causal in [0, 1]:
        yield model(op, [*three, None, None, None, *past], 3, num_heads=2, unidirectional=is_causal)
    with_scores = model(op, [*three, None, None, noise(1, 2, 3, 8), *past], 4, num_heads=2)
    # ONNX Runtime can't infer this output's type.
    with_scores[1].graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    yield with_scores

    op, places = "com.microsoft.RotaryEmbedding", ints(0, 1, 2, 5, 3, 4).reshape(2, 3)
    tables = [noise(9, 2), noise(9, 2)]
    for interleaved in [0, 1]:
        yield model(op, [x, places, *tables], interleaved=interleaved)
        yield model(op, [noise(2, 2, 3, 4), ints(4), *tables], interleaved=interleaved)
        partial = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": interleaved}
        yield model(op, [noise(2, 3, 12), places, *tables], 1, 19, **partial)


def group_query(
    tokens: int,
    cached: int | None,
    lengths: list[int],
    further: Sequence[Array | None] = (),
    outputs: int = 3,
    is_packed: bool = False,
    **settings: object,
) -> Model:
    """Four query heads over two key heads, of 16 features. `lengths` counts the new keys too."""
    batch, widths = len(lengths), [128] if is_packed else [64, 32, 32]
    inputs: list[Array | None] = [noise(batch, tokens, width) for width in widths]
    inputs += [None, None] * is_packed
    inputs += [None if cached is None else noise(batch, 2, cached, 16) for _ in range(2)]
    inputs += [int32s(*lengths) - 1, np.array(max(lengths), np.int32), *further]
    op = "com.microsoft.GroupQueryAttention"
    name, whole, given = model(op, inputs, outputs, 19, num_heads=4, kv_num_heads=2, **settings)
    return f"{name} {lengths}", whole, given


def decoding() -> Iterator[Model]:
    angles = noise(20, 8)
    tables: list[Array | None] = [np.cos(angles), np.sin(angles)]
    steps = [
        (5, None, [5, 5]),
        (5, 0, [5, 3]),
        (1, 5, [6, 6]),
        (1, 5, [4, 6]),
        (3, 4, [7]),
        # The cache is a buffer of a fixed size.
        (4, 9, [4]),
        (1, 9, [5, 3]),
    ]
    for step in steps:
        yield group_query(*step)
        yield group_query(*step, tables, do_rotary=1, is_packed=True)
    for step in [(5, 0, [5, 5]), (1, 5, [4, 6])]:
        places, bias = draw.integers(0, 9, (2, step[0])), noise(2, 1, step[0], max(step[2]))
        yield group_query(*step, [*tables, places], do_rotary=1, rotary_interleaved=1)
        yield group_query(*step, local_window_size=2, scale=0.1)
        yield group_query(*step, softcap=1.5, smooth_softmax=1)
        yield group_query(*step, [None, None, None, bias, noise(4)])
        yield group_query(*step, outputs=4, qk_output=2)


def further_models() -> Iterator[Model]:
    standard = (windows, recurrent, resizing, shapes, older, functions, signals, detection)
    for family in (*standard, fused, attention, decoding):
        yield from family()
