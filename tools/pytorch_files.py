"""Writes small files with `torch.save`, for the tests of our reader.

Run it from the repository's root, in the benchmark's environment:

    bench/.venv/bin/python tools/pytorch_files.py
"""

import math
import pickle
import zipfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch import nn

FOLDER = Path("crates/overdub/tests/fixtures/pytorch")
# The tests have these names too.
TYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "int8", "uint8", "bool"]


def save(value: object, name: str, *, legacy: bool = False, protocol: int = 2) -> None:
    torch.save(
        value, FOLDER / name, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy
    )


def ramp() -> torch.Tensor:
    """0 to 5, as 2×3."""
    return torch.arange(6.0).reshape(2, 3)


def checkpoint() -> None:
    """A checkpoint as a training script leaves it, with a batch and the model's logits for that."""
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 3))
    ).to(memory_format=torch.channels_last)
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.125, 0.9), torch.randn(3, 2, 4, 4)
    model(batch).square().mean().backward()
    optimizer.step()
    everything = {
        "model": nn.DataParallel(model).state_dict(),
        "optimizer": optimizer.state_dict(),
        "epoch": 3,
        "batch": batch,
        "logits": model.eval()(batch).detach(),
    }
    # A file from a GPU differs only in this tag on each storage.
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        save(everything, "checkpoint.pth")


def kinds() -> dict[str, object]:
    """Every kind of tensor and of plain data."""
    base, labelled, parameter = torch.arange(12.0), ramp(), nn.Parameter(ramp())
    pairs = torch.view_as_complex(ramp().reshape(3, 2))
    for tensor in (labelled, parameter):
        vars(tensor)["label"] = "a tensor's own attribute"
    return {
        "types": {name: ramp().to(getattr(torch, name)) for name in TYPES},
        "wrapped": [nn.Parameter(ramp()), (parameter, labelled), {7: ramp()}],
        "complex": [pairs, pairs.to(torch.complex128)[1:], pairs.conj()],
        "views": {
            "base": base,
            "strided": base[3::4],
            "transposed": base.reshape(3, 4)[1:, :2].T,
            "repeated": base[5:7].expand(2, 2),
            "overlapping": base[:4].unfold(0, 3, 1),
            "negated": torch._neg_view(base[1:3]),
            "scalar": base[9],
            "empty": torch.zeros(0, 3),
        },
        "unsupported": {
            "int16": ramp().short(),
            "float8_e4m3fn": ramp().to(torch.float8_e4m3fn),
            "qint8": torch.quantize_per_tensor(ramp(), 0.5, 0, torch.qint8),
            "sparse": ramp().to_sparse(),
            "meta": ramp().to("meta"),
        },
        "plain": {"large": -(2**70), "rate": 1e-3, "done": True, "name": "café", "none": None},
        "ignored": [b"bytes", {1, 2}, Counter([1]), 2**200, torch.float16, torch.device("cpu")],
    }


def language_model() -> None:
    """A tied embedding and head, as one file and as two shards."""
    model = nn.Sequential(nn.Embedding(2, 3, _weight=ramp()), nn.Linear(3, 2))
    model[1].weight, model[1].bias = model[0].weight, nn.Parameter(torch.ones(2))
    weights = model.state_dict()
    save(weights, "tied.bin")
    save({name: weights[name] for name in ("0.weight", "1.weight")}, "shard-1.bin")
    save({"1.bias": weights["1.bias"]}, "shard-2.bin", legacy=True)


class Root:
    """Unpickles as `math.sqrt(4)`."""

    def __reduce__(self) -> tuple[object, ...]:
        return math.sqrt, (4,)


class Net(nn.Linear):
    """A model whose class isn't PyTorch's."""


def refused() -> None:
    save({"weight": ramp(), "root": Root()}, "call.pt")
    save({"weight": ramp(), "root": Root()}, "call-legacy.pt", legacy=True, protocol=4)
    save(Net(1, 1), "model.pt")
    # The legacy form would record the class's source file.
    with mock.patch("torch.serialization.get_source_lines_and_file", return_value=([], 0, "")):
        save(Net(1, 1), "model-legacy.pt", legacy=True)
    # PyTorch no longer writes TorchScript. It knows such a file by this member.
    save(ramp(), "script.pt")
    with zipfile.ZipFile(FOLDER / "script.pt", "a") as archive:
        archive.writestr(zipfile.ZipInfo("script/constants.pkl"), pickle.dumps((), 2))


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    torch.manual_seed(0)
    checkpoint()
    for protocol in (2, 5):
        save(kinds(), f"zip-{protocol}.pt", protocol=protocol)
    for protocol in (3, 4):
        save(kinds(), f"legacy-{protocol}.pt", legacy=True, protocol=protocol)
    save(ramp(), "bare.pt")
    language_model()
    refused()
    torch.serialization.set_crc32_options(False)
    save([ramp().T, nn.Parameter(ramp().half())], "no-checksums.pt")


if __name__ == "__main__":
    main()
