"""Layers, and files that PyTorch and NumPy wrote."""

from collections.abc import Callable

import numpy as np
import torch
from cases import FIXTURES, any_, case, tensors
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as f
from torch.nn.attention import SDPBackend, sdpa_kernel


def layer(name: str, module: nn.Module, call: Callable[..., Tensor], *inputs: Tensor) -> nn.Module:
    """A case whose inputs go on with the module's parameters, in the order of their names."""
    parameters = dict(sorted(module.double().named_parameters()))

    def function(*values: Tensor) -> Tensor:
        given = dict(zip(parameters, values[len(inputs) :], strict=True))
        return call(
            lambda *x, **named: functional_call(module, given, x, named), *values[: len(inputs)]
        )

    case(name, function, *inputs, *(any_(*p.shape) / 2 for p in parameters.values()))
    return module


def plain(module: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return module(*inputs)


def flat(results: object) -> Tensor:
    """Every tensor of a nested tuple, as one vector."""
    if isinstance(results, Tensor):
        return results.flatten()
    assert isinstance(results, tuple)
    return torch.cat([flat(part) for part in results])


def with_state(module: Callable[..., object], x: Tensor, *state: Tensor) -> Tensor:
    return flat(module(x, state if len(state) > 1 else state[0] if state else None))


def named_layers() -> None:
    deep = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    future = torch.ones(3, 3).triu(1) > 0
    block = nn.TransformerEncoderLayer
    modules = [
        layer("Bilinear", nn.Bilinear(2, 3, 4), plain, any_(2, 3, 2), any_(2, 3, 3)),
        layer("Embedding", nn.Embedding(5, 3, 1), plain, torch.tensor([[1, 4], [4, 0]])),
        layer("Prelu", nn.PReLU(), plain, any_(2, 3)),
        layer("Conv1d", nn.Conv1d(2, 4, 3, 2, groups=2), plain, any_(2, 2, 7)),
        layer("Conv3d", nn.Conv3d(1, 2, 2), plain, any_(1, 1, 3, 2, 3)),
        layer("ConvTranspose1d", nn.ConvTranspose1d(2, 4, 3, 2, 1, 1, 2), plain, any_(2, 2, 3)),
        layer("ConvTranspose2d", nn.ConvTranspose2d(2, 3, 2, 2), plain, any_(1, 2, 2, 3)),
        layer("ConvTranspose3d", nn.ConvTranspose3d(1, 2, 2), plain, any_(1, 1, 2, 1, 2)),
        layer("LayerNorm", nn.LayerNorm(5), plain, any_(2, 5)),
        layer("RmsNorm", nn.RMSNorm(5, 2**-23), plain, any_(2, 5)),
        layer("GroupNorm", nn.GroupNorm(2, 4), plain, any_(2, 4, 3)),
        layer("Rnn", nn.RNN(2, 3, **deep), with_state, any_(2, 3, 2), any_(4, 2, 3)),
        layer(
            "Rnn_relu",
            nn.RNN(2, 3, nonlinearity="relu", batch_first=True),
            with_state,
            any_(2, 3, 2),
        ),
        layer(
            "Lstm", nn.LSTM(2, 3, **deep), with_state, any_(2, 3, 2), any_(4, 2, 3), any_(4, 2, 3)
        ),
        layer("Gru", nn.GRU(2, 3, **deep), with_state, any_(2, 3, 2), any_(4, 2, 3)),
        layer("RnnCell", nn.RNNCell(2, 3), with_state, any_(2, 2)),
        layer("LstmCell", nn.LSTMCell(2, 9), with_state, any_(2, 2), any_(2, 9), any_(2, 9)),
        layer("GruCell", nn.GRUCell(2, 3), with_state, any_(2, 2), any_(2, 3)),
        layer(
            "MultiHeadAttention",
            nn.MultiheadAttention(4, 2, batch_first=True),
            lambda m, q, k, v, seen: m(q, k, v, key_padding_mask=~seen)[0],
            *(
                any_(2, 3, 4),
                any_(2, 5, 4),
                any_(2, 5, 4),
                torch.arange(5) < torch.tensor([[3], [5]]),
            ),
        ),
        layer("TransformerBlock", block(4, 2, 6, 0, batch_first=True), plain, any_(2, 3, 4)),
        layer(
            "TransformerBlock_causal",
            block(4, 2, 6, 0, "gelu", batch_first=True, norm_first=True),
            lambda m, x: m(x, future),
            any_(2, 3, 4),
        ),
    ]
    save_file(nn.Sequential(*modules).float().state_dict(), FIXTURES / "pytorch_layers.safetensors")
    case("InstanceNorm", nn.InstanceNorm1d(3), any_(2, 3, 4))
    case("Parallel", lambda x: torch.cat([x.relu() + x.sin(), x.cos()], 1), any_(2, 3))
    case("Skip", lambda x: torch.cat([x, x + x.sin()], -1), any_(2, 3))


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


def numpy_files() -> None:
    """Each array is -2, -1, 0, 1, 2, 3 as 2×3, cast to its type."""
    ramp = np.arange(-2, 4).reshape(2, 3)
    codes = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "b1"]
    arrays = {code: ramp.astype(code) for code in codes}
    arrays |= {
        "big_f4": ramp.astype(">f4"),
        "big_i2": ramp.astype(">i2"),
        "columns_f8": np.asfortranarray(ramp, "f8"),
    }
    np.savez_compressed(FIXTURES / "numpy.npz", allow_pickle=False, **arrays)
    np.save(FIXTURES / "numpy.npy", arrays["f4"])


def record() -> None:
    with sdpa_kernel(SDPBackend.MATH):
        named_layers()
    batch_norm()
    checkpoint()
    numpy_files()
