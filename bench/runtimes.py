"""The inference peers, ONNX Runtime and OpenVINO, and the files that all sides run."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from workloads import Work

Arrays = dict[str, np.ndarray[Any, Any]]
FOLDER = Path(os.environ.get("CARGO_TARGET_DIR", "target"), "bench-models")


def model_file(name: str) -> Path:
    """MiniLM as it is published, or PyTorch's export of one of torchvision's networks."""
    if "/" in name:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "onnx/model.onnx"))
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        from torchvision.models import get_model

        torch.manual_seed(0)
        network, images = get_model(name), torch.rand(4, 3, 224, 224)
        # The weights are random, so the statistics must be their own for values to stay ordinary.
        for layer in network.modules():
            layer.momentum = None
        for weights in (x for x in network.parameters() if not x.any()):
            torch.nn.init.normal_(weights, std=0.02)
        network(images)
        FOLDER.mkdir(parents=True, exist_ok=True)
        free = ({0: torch.export.Dim("batch")},)
        with redirect_stdout(sys.stderr):
            torch.onnx.export(
                network.eval(), (images,), path, input_names=["x"], dynamic_shapes=free
            )
    return path


def make_inputs(work: Work) -> dict[str, torch.Tensor]:
    if len(shape := work["input"]) == 4:
        return {"x": torch.rand(shape)}
    ones = torch.ones(shape, dtype=torch.int64)
    return {
        "input_ids": torch.randint(30_000, shape),
        "attention_mask": ones,
        "token_type_ids": 0 * ones,
    }


def onnx_runtime(path: str, inputs: Arrays, threads: int) -> Callable[[], Arrays]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for port in onnxruntime.InferenceSession(path).get_inputs():
        for name, size in zip(port.shape, inputs[port.name].shape, strict=True):
            if isinstance(name, str):
                options.add_free_dimension_override_by_name(name, size)
    session = onnxruntime.InferenceSession(path, options)
    names = [port.name for port in session.get_outputs()]
    return lambda: dict(zip(names, session.run(names, inputs), strict=True))


def open_vino(path: str, inputs: Arrays, threads: int) -> Callable[[], Arrays]:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(x.shape) for name, x in inputs.items()})
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"INFERENCE_NUM_THREADS": str(threads), "ENABLE_HYPER_THREADING": "YES"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()

    def step() -> Arrays:
        results = request.infer(inputs, share_inputs=True, share_outputs=True)
        return {port.any_name: y for port, y in results.items()}

    return step


RUNTIMES = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
