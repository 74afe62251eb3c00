"""Writes PyTorch's values and gradients for every op, which the Rust tests are checked against.

Run it from the repository's root, in the benchmark's environment:

    bench/.venv/bin/python tools/oracle.py

Case NAME has the tensors `NAME/input0`…, `NAME/output` and, if it is differentiable,
`NAME/weights`, the gradients `NAME/first0`… of `sum((output² + output) * weights)`, and the
gradients `NAME/second0`… of the sum of their squares. All floats are f64.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as f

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


def case(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> None:
    floats = {i: x.requires_grad_() for i, x in enumerate(inputs) if x.is_floating_point()}
    output = function(*inputs)
    found = {"output": output} | {f"input{i}": x for i, x in enumerate(inputs)}
    if floats and output.is_floating_point():
        found["weights"] = weights = any_(*output.shape)
        first = gradients(((output * output + output) * weights).sum(), [*floats.values()])
        second = gradients(torch.stack([(g * g).sum() for g in first]).sum(), [*floats.values()])
        for i, a, b in zip(floats, first, second, strict=True):
            found |= {f"first{i}": a, f"second{i}": b}
    tensors.update({f"{name}/{key}": x.detach().clone().contiguous() for key, x in found.items()})


def elementwise() -> None:
    for name in ["neg", "abs", "sign", "relu"]:
        case(name, getattr(torch, name), tied(3, 5))
        case(f"{name}_i32", getattr(torch, name), tied(7).int())
    for name in ["exp", "sin", "cos", "tanh", "erf", "floor"]:
        case(name, getattr(torch, name), any_(3, 5))
    for name in ["log", "sqrt"]:
        case(name, getattr(torch, name), positive(3, 5))
    for name in ["add", "sub", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"]:
        case(name, getattr(torch, name), tied(2, 1, 5), tied(3, 1))
        case(f"{name}_i64", getattr(torch, name), tied(2, 4).long(), tied(4).long())
    case("div", torch.div, any_(2, 1, 5), positive(3, 1))
    case("pow", torch.pow, positive(2, 3), any_(3))
    case("pow_scalar", lambda x: x**3, tied(8))
    case("scalars", lambda x: (2.0 - x) * 3 + 1.5 / x, positive(4))
    case("select", torch.where, tied(3, 1) > 0, any_(2, 3, 4), any_(4))
    case("cast_to_i32", lambda x: (x * 3).int(), any_(9))
    case("cast_to_bool", lambda x: x.bool(), tied(9))
    case("cast_from_u8", lambda x, y: x.double() * y, torch.tensor([0, 7, 255]).byte(), any_(3))


def views_and_indexing() -> None:
    case("reshape", lambda x: x.permute(2, 0, 1).reshape(6, 4), any_(2, 3, 4))
    case("flatten", lambda x: x.unsqueeze(-1).transpose(0, 2).flatten(1), any_(2, 3, 4))
    case("squeeze", lambda x: x.squeeze(1), any_(2, 1, 4))
    case("broadcast_to", lambda x: x.expand(2, 3, 4), any_(3, 1))
    case("slice", lambda x: x[1:, :, 1:6:2], any_(3, 2, 7))
    case("flip", lambda x: x.flip(0, 2), any_(3, 2, 4))
    case("stop_gradient", lambda x: x * x.detach(), any_(4))
    case("gather", lambda x, i: x.gather(1, i), any_(2, 4, 3), torch.randint(4, (2, 5, 3)))
    case("index_select", lambda x, i: x[:, i], any_(2, 4, 3), torch.randint(4, (2, 3)))
    zeros = torch.zeros(2, 4, 3).double()
    case(
        "scatter",
        lambda x, i: zeros.scatter_add(1, i, x),
        any_(2, 5, 3),
        torch.randint(4, (2, 5, 3)),
    )


def reductions_and_products() -> None:
    case("sum", lambda x: x.sum((0, 2)), any_(2, 3, 4, 2))
    case("sum_bool", lambda x: x.sum(), tied(9) > 0)
    case("mean", lambda x: x.mean(-1, keepdim=True), any_(2, 3, 4))
    case("prod", lambda x: x.prod(1), tied(6, 5))
    case("max", lambda x: x.amax((1, 2)), tied(3, 2, 4))
    case("min", lambda x: x.amin(0), tied(5, 4))
    case("norm", lambda x: x.norm(dim=1), any_(3, 4))
    case("argmax", lambda x: x.argmax(1), tied(3, 6, 2))
    case("argmin", lambda x: x.argmin(-1), tied(4, 6))
    case("softmax", lambda x: x.softmax(1), any_(2, 5, 3))
    case("log_softmax", lambda x: x.log_softmax(-1), any_(3, 5))
    case("cross_entropy", f.cross_entropy, any_(5, 4), torch.tensor([3, 0, -100, 1, 3]))
    case("cross_entropy_pixels", f.cross_entropy, any_(2, 4, 3), torch.randint(4, (2, 3)))
    case("matmul", torch.matmul, any_(3, 4), any_(4, 5))
    case("matmul_batched", torch.matmul, any_(2, 1, 3, 4), any_(3, 4, 2))
    case("matmul_tall", torch.matmul, any_(2, 3, 4), any_(4, 2))
    case("matmul_row", torch.matmul, any_(4), any_(2, 4, 3))
    case("matmul_column", torch.matmul, any_(2, 3, 4), any_(4))
    case("matmul_dot", torch.matmul, any_(4), any_(4))
    case("linear", f.linear, any_(2, 3, 4), any_(5, 4), any_(5))


def convolution_and_pooling() -> None:
    case("conv1d", lambda x, w: f.conv1d(x, w, None, 3, 2, 2), any_(2, 3, 11), any_(4, 3, 3))
    case(
        "conv2d",
        lambda x, w, b: f.conv2d(x, w, b, 1, 1),
        any_(2, 3, 5, 4),
        any_(4, 3, 3, 3),
        any_(4),
    )
    x, w = any_(2, 4, 7, 6), any_(6, 2, 3, 2)
    case("conv2d_grouped", lambda x, w: f.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2), x, w)
    x, w = any_(1, 3, 6, 6), any_(3, 1, 3, 3)
    case("conv2d_depthwise", lambda x, w: f.conv2d(x, w, None, 2, 1, 1, 3), x, w)
    x, w = any_(1, 2, 4, 5), any_(3, 2, 2, 3)
    case("conv2d_uneven_flipped", lambda x, w: f.conv2d(f.pad(x, (2, 0, 0, 1)), w.flip(2, 3)), x, w)
    case(
        "conv3d", lambda x, w: f.conv3d(x, w, None, 2, 1), any_(1, 2, 4, 3, 5), any_(3, 2, 2, 3, 2)
    )
    x, w = any_(2, 4, 3, 4), any_(4, 3, 3, 2)
    case(
        "conv_transpose", lambda x, w: f.conv_transpose2d(x, w, None, (2, 3), 1, (1, 2), 2, 2), x, w
    )
    case("max_pool1d", lambda x: f.max_pool1d(x, 3, 2, 1, 2), any_(2, 3, 10))
    case("max_pool2d", lambda x: f.max_pool2d(x, 3, 2, 1, ceil_mode=True), tied(2, 5, 6, 7))
    case("max_pool3d", lambda x: f.max_pool3d(x, (2, 1, 2)), tied(1, 2, 4, 3, 5))
    case("avg_pool1d", lambda x: f.avg_pool1d(x, 3), any_(2, 3, 10))
    case("avg_pool2d", lambda x: f.avg_pool2d(x, 3, 2, 1, True), any_(2, 5, 6, 7))
    case("avg_pool3d", lambda x: f.avg_pool3d(x, 3, 2, 1, True, False), any_(1, 2, 4, 3, 6))


def batch_norm() -> None:
    def train(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return f.batch_norm(x, None, None, weight, bias, True)

    def evaluate(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """After one batch of training, on the same batch."""
        mean, variance = torch.zeros(3).double(), torch.ones(3).double()
        f.batch_norm(x.detach(), mean, variance, None, None, True)
        return f.batch_norm(x, mean, variance, weight, bias, False)

    case("batch_norm", train, any_(3, 3, 2, 4), any_(3), any_(3))
    case("batch_norm_features", train, any_(6, 3), any_(3), any_(3))
    case("batch_norm_relu", lambda *inputs: train(*inputs).relu(), any_(3, 3, 5), any_(3), any_(3))
    case("batch_norm_running", evaluate, any_(3, 3, 2, 4), any_(3), any_(3))


def optimisers() -> None:
    """Ten steps down `sum((w - target)⁴)`, on a one-cycle schedule that peaks at 0.02."""
    makers: dict[str, Callable[[list[Tensor]], torch.optim.Optimizer]] = {
        "sgd": lambda w: torch.optim.SGD(w),
        "sgd_momentum": lambda w: torch.optim.SGD(w, momentum=0.9),
        "adam": lambda w: torch.optim.Adam(w),
        "adam_tuned": lambda w: torch.optim.Adam(w, betas=(0.5, 0.9), eps=0.1),
    }
    for name, make in makers.items():
        start, target = any_(2, 3), any_(2, 3)
        weights = start.clone().requires_grad_()
        optimiser = make([weights])
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, 10, cycle_momentum=False)
        for _ in range(10):
            optimiser.zero_grad()
            torch.autograd.backward(((weights - target) ** 4).sum())
            optimiser.step()
            cycle.step()
        found = {"input0": start, "input1": target, "output": weights.detach()}
        tensors.update({f"{name}/{key}": x for key, x in found.items()})


def checkpoint() -> None:
    """A state dict as PyTorch saves it, and what that model computes."""
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.5), nn.Linear(4, 3)),
    )
    x = any_(3, 2, 7, 7)
    model(x.float())
    save_file(model.state_dict(), FIXTURES / "pytorch_model.safetensors")
    tensors.update({"checkpoint/input0": x, "checkpoint/output": model.eval().double()(x).detach()})


if __name__ == "__main__":
    torch.manual_seed(0)
    elementwise()
    views_and_indexing()
    reductions_and_products()
    convolution_and_pooling()
    batch_norm()
    optimisers()
    checkpoint()
    save_file(tensors, FIXTURES / "oracle.safetensors")
