"""What the benchmark measures. Both sides are sent the same description of each row."""

import math
import random
from dataclasses import dataclass
from typing import Any

Work = dict[str, Any]
LAYOUTS = ("planar", "channels_last")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Row:
    name: str
    work: Work
    peer: str = "PyTorch"
    # The most that ‖ours - theirs‖ / ‖theirs‖ may be, for each result.
    tolerance: float = 1e-4
    layouts: tuple[str, ...] = LAYOUTS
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
        return Row(name, work, operations=passes * 2 * self.batch * math.prod(size + weight))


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
    # A value that rounds to the other side of a ReLU or a pooling tie moves a whole gradient term.
    kinks = 2e-2
    small = {"kind": "train", "network": "small_cnn", "input": [128, 1, 28, 28], "classes": 10}
    resnet = {"kind": "train", "network": "resnet18", "input": [16, 3, 224, 224], "classes": 1000}
    deep = resnet | {"network": "resnet50", "input": [8, 3, 224, 224]}
    return [
        Row("Small CNN, training step, batch 128", small, tolerance=kinks),
        Row("ResNet-18, training step, batch 16, 224×224", resnet, tolerance=kinks),
        # At this depth, PyTorch's own gradients differ by 6e-2 between its two layouts.
        Row("ResNet-50, training step, batch 8, 224×224", deep, tolerance=1e-1),
    ]


def language_rows() -> list[Row]:
    work = {"kind": "train", "input": [16, 128], "classes": 256}
    names = {"transformer": "Transformer of 4 layers", "lstm": "LSTM of 2 layers"}
    size = "training step, width 256, batch 16, 128 tokens"
    return [
        Row(f"{name}, {size}", work | {"network": network}, layouts=("planar",))
        for network, name in names.items()
    ]


def main_rows() -> list[Row]:
    plain, gemm = ("planar",), {"kind": "gemm", "size": 1024}
    return [
        *training_rows(),
        *language_rows(),
        *convolution_rows(),
        Row("2×2 max pool of 100×10×100×100", {"kind": "max_pool", "input": [100, 10, 100, 100]}),
        Row("GEMM, 1024³", gemm, peer="OpenBLAS", layouts=plain, operations=2 * 1024**3),
        Row("Add two 4-element tensors", {"kind": "add", "repeats": 10_000}, layouts=plain),
    ]


def published_rows() -> list[Row]:
    from published import MODELS

    # Speech sums a frequency into phases of thousands of radians, which magnifies any rounding.
    speech = {"Piper": 1e-3, "Kokoro": 1e-2}

    def tolerance(name: str) -> float:
        return next((limit for start, limit in speech.items() if name.startswith(start)), 1e-4)

    return [Row(name, {"kind": "onnx"}, tolerance=tolerance(name)) for name in MODELS]


def inference_rows() -> list[Row]:
    image = [3, 224, 224]
    models = [
        ("ResNet-18", "resnet18", image),
        ("ResNet-50", "resnet50", image),
        ("MobileNetV2", "mobilenet_v2", image),
        ("MiniLM, 128 tokens", "Xenova/all-MiniLM-L6-v2", [128]),
        ("ViT-B/32", "vit_b_32", image),
    ]
    return [
        Row(f"{name}, batch {batch}", {"kind": "onnx", "model": model, "input": [batch, *shape]})
        for name, model, shape in models
        for batch in (1, 16)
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
