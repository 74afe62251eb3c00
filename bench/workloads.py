"""What the benchmark measures. Both sides are sent the same description of each row."""

import math
import random
from dataclasses import dataclass, field, replace
from typing import Any

Work = dict[str, Any]
# The ways in which one side may do a row's work, by name. Each holds settings to add to the work.
Variants = dict[str, Work]

IMAGE = [3, 224, 224]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS: Variants = {layout: {"layout": layout} for layout in ("planar", "channels_last")}
PLAIN: Variants = {"planar": {}}
RUNTIMES: Variants = {name: {"runtime": name} for name in ("ONNX Runtime", "OpenVINO")}


@dataclass(frozen=True)
class Row:
    name: str
    work: Work
    # Each side is timed in all of its variants, and the fastest counts.
    ours: Variants = field(default_factory=PLAIN.copy)
    theirs: Variants = field(default_factory=PLAIN.copy)
    # The settings with which the peer makes the expected results, if not its first variant's.
    reference: Work | None = None
    # The most that ‖ours - expected‖ / ‖expected‖ may be, for each result.
    tolerance: float = 1e-4
    # The floating-point operations of the direct method.
    operations: int = 0


@dataclass(frozen=True)
class Layer:
    """A convolution with "same" padding, unless another is given."""

    batch: int
    size: tuple[int, ...]
    channels: tuple[int, int]
    kernel: int
    stride: int = 1
    groups: int = 1
    padding: int | None = None
    label: str = ""

    def row(self, gradients: bool) -> Row:
        (inputs, outputs), axes = self.channels, len(self.size)
        padding = self.kernel // 2 if self.padding is None else self.padding
        size = [(n + 2 * padding - self.kernel) // self.stride + 1 for n in self.size]
        weight = [outputs, inputs // self.groups] + [self.kernel] * axes
        work = {
            "kind": "conv",
            "shapes": {
                "x": [self.batch, inputs, *self.size],
                "w": weight,
                "dy": [self.batch, outputs, *size],
            },
            "stride": self.stride,
            "padding": padding,
            "groups": self.groups,
            "gradients": gradients,
        }
        parts = [
            "×".join([str(self.kernel)] * axes) + (f" stride {self.stride}" * (self.stride > 1)),
            f"batch {self.batch}",
            "×".join(map(str, self.size)),
            f"{inputs}→{outputs}" + (f" in {self.groups} groups" * (self.groups > 1)),
        ]
        name = f"{self.label}{', '.join(parts)}: {'both' if gradients else 'forward'}"
        passes = 3 if gradients else 1
        operations = passes * 2 * self.batch * math.prod(size + weight)
        return Row(name, work, LAYOUTS, LAYOUTS, operations=operations)


def convolution_rows() -> list[Row]:
    stages = [(56, 64), (28, 128), (14, 256), (7, 512)]
    layers = [Layer(16, (size, size), (c, c), 3) for size, c in stages] + [
        Layer(16, (27, 27), (64, 192), 5),
        Layer(16, (32, 32), (64, 64), 11),
        Layer(16, (224, 224), (3, 64), 7, stride=2),
        Layer(16, (56, 56), (256, 64), 1),
        Layer(16, (56, 56), (144, 144), 3, groups=144),
    ]
    single = [Layer(1, (size, size), (c, c), 3).row(False) for size, c in stages]
    return [layer.row(gradients) for layer in layers for gradients in (False, True)] + single


def training_rows() -> list[Row]:
    def row(name: str, network: str, batch: int, image: list[int], classes: int) -> Row:
        work = {"kind": "train", "network": network, "input": [batch, *image], "classes": classes}
        side = f", {image[1]}×{image[2]}" * (image == IMAGE)
        name = f"{name}, training step, batch {batch}{side}"
        return Row(name, work, LAYOUTS, LAYOUTS, reference={"is_exact": True}, tolerance=2e-3)

    return [
        row("Small CNN", "small_cnn", 128, [1, 28, 28], 10),
        row("ResNet-18", "resnet18", 16, IMAGE, 1000),
        row("ResNet-50", "resnet50", 8, IMAGE, 1000),
        row("MobileNetV3", "mobilenet_v3", 16, IMAGE, 1000),
        row("ConvNeXt-T", "convnext_tiny", 4, IMAGE, 1000),
    ]


def language_rows() -> list[Row]:
    def row(name: str, network: str, batch: int, tokens: int, classes: int = 256) -> Row:
        work = {"kind": "train", "network": network, "input": [batch, tokens], "classes": classes}
        return Row(f"{name}, training step, batch {batch}, {tokens:,} tokens", work)

    return [
        row("Transformer", "transformer", 16, 128),
        row("Transformer", "transformer", 2, 1024),
        row("GPT-2 124M", "gpt2", 1, 1024, 50_257),
        row("LSTM", "lstm", 16, 128),
    ]


def compiled(row: Row) -> Row:
    """The row with our side compiled, against the better of eager and compiled PyTorch."""
    ours: Variants = {"compiled": {"is_compiled": True}}
    return replace(row, name=f"{row.name}, compiled", ours=ours, theirs=PLAIN | ours)


def main_rows() -> list[Row]:
    pool = {"kind": "max_pool", "input": [100, 10, 100, 100]}
    *transformers, lstm = language_rows()
    return [
        *training_rows(),
        *(each for row in transformers for each in (row, compiled(row))),
        lstm,
        *convolution_rows(),
        Row("2×2 max pool of 100×10×100×100", pool, LAYOUTS, LAYOUTS),
        Row("GEMM, 1024³, against OpenBLAS", {"kind": "gemm", "size": 1024}, operations=2 << 30),
        Row("Add two 4-element tensors", {"kind": "add", "repeats": 10_000}),
    ]


def published_rows() -> list[Row]:
    from published import MODELS

    # Speech sums a frequency into phases of thousands of radians, which magnifies any rounding.
    speech = {"Piper": 1e-3, "Kokoro": 1e-2}

    def tolerance(name: str) -> float:
        return next((limit for start, limit in speech.items() if name.startswith(start)), 1e-4)

    work = {"kind": "onnx", "runtime": "ONNX Runtime"}
    return [Row(name, work, tolerance=tolerance(name)) for name in MODELS]


def onnx_row(name: str, model: str, shape: list[int]) -> Row:
    work = {"kind": "onnx", "model": model, "input": shape}
    return Row(f"{name}, batch {shape[0]}", work, theirs=RUNTIMES)


def inference_rows() -> list[Row]:
    models = [
        ("ResNet-18", "resnet18", IMAGE, [1, 16]),
        ("ResNet-50", "resnet50", IMAGE, [1, 16]),
        ("MobileNetV2", "mobilenet_v2", IMAGE, [1, 16]),
        ("EfficientNet-B0", "efficientnet_b0", IMAGE, [1]),
        ("DeepLabV3-MobileNet", "deeplabv3_mobilenet_v3_large", IMAGE, [1]),
        ("MiniLM, 128 tokens", "minilm", [128], [1, 16]),
        ("ViT-B/32", "vit_b_32", IMAGE, [1, 16]),
        ("Bidirectional LSTM, 128 steps", "bidirectional_lstm", [128, 256], [1]),
    ]
    return [
        onnx_row(name, model, [batch, *shape])
        for name, model, shape, batches in models
        for batch in batches
    ]


def quantized_rows() -> list[Row]:
    rows = [
        onnx_row("ResNet-50, static int8", "resnet50-static", [1, *IMAGE]),
        onnx_row("MiniLM, dynamic int8, 128 tokens", "minilm-dynamic", [1, 128]),
    ]
    # A value that rounds to the next level moves everything after it by a little, and so makes more
    # values do the same. Two right implementations differ about as much as either does from f32.
    reference = {"runtime": "ONNX Runtime", "is_exact": True}
    return [replace(row, reference=reference, tolerance=2e-1) for row in rows]


def bf16_rows() -> list[Row]:
    """The rows that are also timed with bf16 products."""
    starts = ("ResNet-50", "MobileNetV2", "MiniLM")
    running = [r for r in inference_rows() if r.name.startswith(starts) and r.work["input"][0] == 1]
    training = [training_rows()[2], language_rows()[0]]
    return [replace(row, theirs={"OpenVINO": RUNTIMES["OpenVINO"]}) for row in running] + training


def decoding_rows() -> list[Row]:
    theirs: Variants = {f"flash {flash}": {"has_flash_attention": flash} for flash in (False, True)}
    work = {"kind": "decode", "model": SMOL, "repeats": 128}
    # llama.cpp rounds the activations too, to the width of the weights.
    return [
        Row(f"SmolLM2-135M, {bits}-bit weights", work | {"bits": bits}, PLAIN, theirs, None, limit)
        for bits, limit in [(16, 1e-2), (8, 5e-2)]
    ]


def random_layers(seed: int) -> list[Layer]:
    """A hundred layers of 1 to 3 dimensions, each of 10 million to 2 billion operations."""
    draw, layers = random.Random(seed), list[Layer]()
    while len(layers) < 100:
        axes = [1, 2, 2, 2, 3][len(layers) % 5]
        least, most = {1: (50, 4000), 2: (7, 120), 3: (5, 33)}[axes]
        groups = draw.choice([1, 1, 1, 1, 1, 1, 2, 3, 4, 8, 0, 0])
        if groups:
            inputs, outputs = (groups * draw.randint(1, 200 // groups) for _ in range(2))
        else:
            groups = inputs = outputs = draw.randint(8, 300)
        layer = Layer(
            batch=draw.choice([1, 2, 3, 5, 8, 16, 32]),
            size=tuple(draw.randint(least, most) for _ in range(axes)),
            channels=(inputs, outputs),
            kernel=draw.choice({1: [1, 3, 5, 7, 9, 15], 2: [1, 3, 3, 3, 5, 7], 3: [1, 3, 3]}[axes]),
            stride=draw.choice([1, 1, 1, 2, 2, 3]),
            groups=groups,
        )
        row = layer.row(False)
        elements = max(math.prod(shape) for shape in row.work["shapes"].values())
        if 1e7 <= row.operations <= 2e9 and elements <= 2e7:
            layers.append(layer)
    return layers


def classic_rows() -> list[Row]:
    """The layers of AlexNet and VGG-A that have stride 1."""
    alexnet = [(27, 64, 192, 5), (13, 192, 384, 3), (13, 384, 256, 3), (13, 256, 256, 3)]
    vgg = [(224, 3, 64), (112, 64, 128), (56, 128, 256), (56, 256, 256), (28, 256, 512)]
    vgg += [(28, 512, 512), (14, 512, 512)]
    layers = [Layer(16, (n, n), (a, b), k, label="AlexNet ") for n, a, b, k in alexnet]
    layers += [Layer(16, (n, n), (a, b), 3, label="VGG-A ") for n, a, b in vgg]
    return [layer.row(False) for layer in layers]
