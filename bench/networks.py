"""The benchmark's networks in PyTorch, with the parameter names that ours have."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 256
GPT2_WIDTH, GPT2_HEADS = 768, 12


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def small_cnn(classes: int) -> nn.Module:
    layers = OrderedDict[str, nn.Module]()
    for stage, (inputs, outputs) in enumerate([(1, 32), (32, 64)], start=1):
        layers[f"conv{stage}"] = conv(inputs, outputs, 3)
        layers[f"bn{stage}"] = nn.BatchNorm2d(outputs)
        layers[f"relu{stage}"] = nn.ReLU(inplace=True)
        layers[f"pool{stage}"] = nn.MaxPool2d(2)
    layers.update(flatten=nn.Flatten(), fc1=nn.Linear(3136, 128), relu=nn.ReLU(inplace=True))
    layers.update(fc2=nn.Linear(128, classes))
    return nn.Sequential(layers)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        shortcut = [conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(shortcut if stride > 1 else []))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride, width = 2 if outputs == 2 * inputs else 1, outputs // 4
        self.conv1, self.bn1 = conv(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = conv(width, outputs, 1), nn.BatchNorm2d(outputs)
        shortcut = [conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*(shortcut if inputs != outputs else []))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()
        y = self.bn3(self.conv3(y))
        return y.add_(self.downsample(x)).relu_()


def resnet(
    block: Callable[[int, int], nn.Module], depths: list[int], first: int, classes: int
) -> nn.Module:
    layers = OrderedDict[str, nn.Module](conv1=conv(3, 64, 7, 2), bn1=nn.BatchNorm2d(64))
    layers.update(relu=nn.ReLU(inplace=True), maxpool=nn.MaxPool2d(3, 2, 1))
    width = 64
    for stage, depth in enumerate(depths):
        inputs, width = width, first << stage
        blocks = [block(width if number else inputs, width) for number in range(depth)]
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(width, classes))
    return nn.Sequential(layers)


def resnet18(classes: int) -> nn.Module:
    return resnet(Block, [2, 2, 2, 2], 64, classes)


def resnet50(classes: int) -> nn.Module:
    return resnet(Bottleneck, [3, 4, 6, 3], 256, classes)


class Causal(nn.TransformerEncoderLayer):
    def __init__(self) -> None:
        super().__init__(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)

    def forward(self, src: Tensor, *_: object, **__: object) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(src.shape[1])
        return super().forward(src, mask, is_causal=True)


class Outputs(nn.LSTM):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def language_model(classes: int, *body: nn.Module) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(classes, WIDTH), *body, nn.Linear(WIDTH, classes), nn.Flatten(0, 1)
    )


def transformer(classes: int) -> nn.Module:
    return language_model(classes, *(Causal() for _ in range(4)), nn.LayerNorm(WIDTH))


def lstm(classes: int) -> nn.Module:
    return language_model(classes, Outputs(WIDTH, WIDTH, 2, batch_first=True))


class Gpt2Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(GPT2_WIDTH), nn.LayerNorm(GPT2_WIDTH)
        self.query_key_value = nn.Linear(GPT2_WIDTH, 3 * GPT2_WIDTH)
        self.projection = nn.Linear(GPT2_WIDTH, GPT2_WIDTH)
        self.expand = nn.Linear(GPT2_WIDTH, 4 * GPT2_WIDTH)
        self.contract = nn.Linear(4 * GPT2_WIDTH, GPT2_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.query_key_value(self.attention_norm(x)).chunk(3, dim=2)
        query, key, value = (part.unflatten(2, [GPT2_HEADS, -1]).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.contract(functional.gelu(self.expand(self.mlp_norm(x)), approximate="tanh"))


class Gpt2(nn.Module):
    """GPT-2 at its smallest width, with its output layer tied to its table of tokens."""

    def __init__(self, vocabulary: int, context_length: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, GPT2_WIDTH)
        self.positions = nn.Parameter(torch.empty(context_length, GPT2_WIDTH))
        self.blocks = nn.Sequential(*(Gpt2Block() for _ in range(layers)))
        self.norm = nn.LayerNorm(GPT2_WIDTH)
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions)
        return functional.linear(self.norm(x).flatten(0, 1), self.tokens.weight)


def gpt2(classes: int) -> nn.Module:
    return Gpt2(classes, 1024, 12)


def mobilenet_v3(classes: int) -> nn.Module:
    import timm

    return timm.create_model("mobilenetv3_large_100", num_classes=classes)


def convnext_tiny(classes: int) -> nn.Module:
    import timm

    # At the usual 1e-6, the blocks would add too little for their results to be checked.
    return timm.create_model("convnext_tiny", num_classes=classes, ls_init_value=0.1)


NETWORKS: dict[str, Callable[[int], nn.Module]] = {
    build.__name__: build
    for build in (small_cnn, resnet18, resnet50, mobilenet_v3, convnext_tiny)
    + (transformer, gpt2, lstm)
}
