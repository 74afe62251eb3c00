"""Recording one function's value and derivatives."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

FIXTURES = Path("crates/overdub/tests/fixtures")
tensors: dict[str, Tensor] = {}


def any_(*shape: int) -> Tensor:
    """Values that f32 holds exactly, so both precisions start from the same numbers."""
    return torch.randn(shape, dtype=torch.float32).double()


def positive(*shape: int) -> Tensor:
    return (any_(*shape).abs() + 0.25).float().double()


def tied(*shape: int) -> Tensor:
    """Small whole numbers, among which ties and zeros are common."""
    return torch.randint(-2, 3, shape).double()


def gradients(loss: Tensor, inputs: list[Tensor]) -> list[Tensor]:
    if not loss.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return list(torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True))


def case(name: str, function: Callable[..., Tensor], *inputs: Tensor, twice: bool = True) -> None:
    """Without `twice`, for what PyTorch can differentiate only once."""
    floats = {i: x.requires_grad_() for i, x in enumerate(inputs) if x.is_floating_point()}
    output = function(*inputs)
    found = {"output": output} | {f"input{i}": x for i, x in enumerate(inputs)}
    if floats and output.is_floating_point():
        found["weights"] = weights = any_(*output.shape)
        first = gradients(((output * output + output) * weights).sum(), [*floats.values()])
        found |= {f"first{i}": g for i, g in zip(floats, first, strict=True)}
        if twice:
            total = torch.stack([(g * g).sum() for g in first]).sum()
            second = gradients(total, [*floats.values()])
            found |= {f"second{i}": g for i, g in zip(floats, second, strict=True)}
    tensors.update({f"{name}/{key}": x.detach().clone().contiguous() for key, x in found.items()})
