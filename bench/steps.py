"""A training step in PyTorch, and the f64 reference that our gradients are checked against."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any

import torch
from networks import NETWORKS
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from workloads import Work

Tensors = dict[str, Tensor]


def make_inputs(work: Work) -> Tensors:
    weights = NETWORKS[work["network"]](work["classes"]).state_dict()
    if work.get("is_bf16"):
        # A new ResNet-50 magnifies rounding ten thousand times, which would leave no digit of a
        # gradient in bf16 to check. With small residual branches, it doesn't.
        weights |= {name: 0.1 * w for name, w in weights.items() if name.endswith("bn3.weight")}
    is_text, shape = len(work["input"]) == 2, work["input"]
    x = torch.randint(work["classes"], shape) if is_text else torch.rand(shape)
    labels = torch.randint(work["classes"], [x.numel() if is_text else len(x)])
    return {"x": x, "labels": labels, **weights}


def ramp(x: Tensor, is_below: Tensor, is_above: Tensor) -> Tensor:
    return torch.where(is_below, 0, torch.where(is_above, 1, x / 6 + 0.5))


class SameBranches(TorchFunctionMode):
    """Makes each piecewise function take the piece that it took on our side.

    A value that rounds to the other side of a kink moves a whole term of the gradient. In ResNet-50
    that alone is a difference of 6e-2, which would hide a wrong kernel. With the same pieces, the
    reference differs from us only by rounding.
    """

    def __init__(self, found: Tensors) -> None:
        super().__init__()
        self.kinks: Iterator[Tensor] = (found[f"kink.{number}"] for number in count())

    def __torch_function__(
        self, func: Callable[..., Any], _: object, args: tuple[Any, ...] = (), kwargs: object = None
    ) -> object:
        options = kwargs if isinstance(kwargs, dict) else {}
        match func.__name__:
            case "relu" | "relu_":
                return args[0] * (next(self.kinks) > 0)
            case "hardsigmoid":
                ours = next(self.kinks)
                return ramp(args[0], ours == 0, ours == 1)
            case "hardswish":
                ours = next(self.kinks)
                return args[0] * ramp(args[0], ours == 0, ours >= 3)
            case "max_pool2d":
                options |= {"return_indices": True}
                _, chosen = func(next(self.kinks), *args[1:], **options)
                return args[0].flatten(2).gather(2, chosen.flatten(2)).view(chosen.shape)
        return func(*args, **options)


def train(work: Work, inputs: Tensors) -> Callable[[], Tensors]:
    x, labels = inputs.pop("x"), inputs.pop("labels")
    network = NETWORKS[work["network"]](work["classes"])
    network.load_state_dict(inputs, assign=True)
    mode: AbstractContextManager[object]
    if work.get("is_exact"):
        network, x = network.double(), x.double()
        mode = SameBranches(load_file(work["found"]))
    else:
        mode = torch.autocast("cpu", torch.bfloat16) if work.get("is_bf16") else nullcontext()
    adam = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)

    def loss_of(x: Tensor) -> Tensor:
        with mode:
            return functional.cross_entropy(network(x), labels)

    forward = torch.compile(loss_of, dynamic=False) if work.get("is_compiled") else loss_of

    def step() -> Tensors:
        adam.zero_grad()
        loss = forward(x)
        torch.autograd.backward(loss)
        adam.step()
        gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
        return {"loss": loss, **gradients}

    return step
