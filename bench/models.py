"""The ONNX files that all sides run. Those that have to be made are kept in FOLDER."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

FOLDER = Path(os.environ.get("CARGO_TARGET_DIR", "target"), "bench-models")


def kept(name: str, write: Callable[[Path], object], suffix: str = ".onnx") -> Path:
    path = FOLDER / f"{name}{suffix}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with torch.random.fork_rng(), redirect_stdout(sys.stderr):
            torch.manual_seed(0)
            write(path)
    return path


def make_inputs(shape: list[int]) -> dict[str, Tensor]:
    if len(shape) > 2:
        return {"x": torch.rand(shape)}
    ones = torch.ones(shape, dtype=torch.int64)
    return {
        "input_ids": torch.randint(30_000, shape),
        "attention_mask": ones,
        "token_type_ids": 0 * ones,
    }


def export_torchvision(name: str, path: Path) -> None:
    from torchvision.models import get_model

    options = {"weights_backbone": None} if name.startswith("deeplab") else {}
    network, images = get_model(name, **options), torch.rand(4, 3, 224, 224)
    # The weights are random, so the statistics must be their own for values to stay ordinary.
    for layer in network.modules():
        layer.momentum = None
    for weights in (x for x in network.parameters() if not x.any()):
        nn.init.normal_(weights, std=0.02)
    network(images)
    free = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(network.eval(), (images,), path, input_names=["x"], dynamic_shapes=free)


def export_lstm(path: Path) -> None:
    network = nn.LSTM(256, 256, 2, batch_first=True, bidirectional=True).eval()
    torch.onnx.export(network, (torch.rand(1, 128, 256),), path, input_names=["x"], dynamo=False)


def quantize_statically(name: str, path: Path) -> None:
    """This writes the QDQ form, from which both peers reach their int8 kernels."""
    from onnxruntime import quantization

    batches = ({"x": make_inputs([1, 3, 224, 224])["x"].numpy()} for _ in range(8))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return next(batches, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model_file(name), path, Reader(), per_channel=True, activation_type=unsigned
    )


def quantize_dynamically(name: str, path: Path) -> None:
    """This is the form in which transformers are published in int8, and ONNX Runtime's fastest."""
    from onnxruntime import quantization

    quantization.quantize_dynamic(model_file(name), path, ["MatMul"], per_channel=True)


def model_file(name: str) -> Path:
    """MiniLM as it is published, PyTorch's export of a network, or either of those in int8."""
    match name.split("-"):
        case ["minilm"]:
            return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        case ["bidirectional_lstm"]:
            return kept(name, export_lstm)
        case [source, "static"]:
            return kept(name, lambda path: quantize_statically(source, path))
        case [source, "dynamic"]:
            return kept(name, lambda path: quantize_dynamically(source, path))
    return kept(name, lambda path: export_torchvision(name, path))
