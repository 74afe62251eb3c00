"""Exports a network to ONNX, and times ONNX Runtime or PyTorch on it, in child processes.

As in `overdub bench`, the inputs stay on the device, and each call fetches its outputs.
"""

from importlib.util import find_spec
from pathlib import Path

import torch
from networks import NETWORKS
from torch import Tensor, nn

from .peer import configure, median_seconds
from .peer_networks import CLASSES, layout_of
from .work import Setup, Work


def network_and_input(work: Work) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    network, batch = NETWORKS[work.name](CLASSES).eval(), work.sizes["batch"]
    if "tokens" in work.sizes:
        return network, torch.ones(batch, work.sizes["tokens"], dtype=torch.int64)
    return network, torch.rand(batch, 3, 224, 224)


def export(work: Work, path: Path) -> None:
    network, x = network_and_input(work)
    unfinished = path.with_suffix(".partial")
    torch.onnx.export(network, (x,), unfinished, input_names=["x"], external_data=False)
    unfinished.rename(path)


def provider_for(device: str) -> str:
    return "CUDAExecutionProvider" if device.startswith("cuda") else "CPUExecutionProvider"


def has_onnx_runtime(device: str) -> bool:
    """Whether ONNX Runtime is installed, in a build that runs on this device."""
    if not find_spec("onnxruntime"):
        return False
    import onnxruntime

    return provider_for(device) in onnxruntime.get_available_providers()


def time_onnx_runtime(work: Work, setup: Setup, path: Path) -> float:
    import onnxruntime

    device, provider = torch.device(setup.device), provider_for(setup.device)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setup.threads or 0
    settings = {"device_id": device.index or 0, "use_tf32": 0} if device.type == "cuda" else {}
    session = onnxruntime.InferenceSession(path, options, [(provider, settings)])
    if provider not in session.get_providers():
        raise RuntimeError(f"ONNX Runtime couldn't start its {provider}")
    x = network_and_input(work)[1].numpy()
    inputs = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x, device.type, device.index or 0)}

    def run(calls: int) -> None:
        for _ in range(calls):
            session.run(None, inputs)

    return median_seconds(run, setup.seconds)


def time_pytorch(work: Work, setup: Setup) -> float:
    configure(work, setup)
    network, x = network_and_input(work)
    network = network.to(setup.device, memory_format=layout_of(setup))
    x = x.to(setup.device, memory_format=layout_of(setup))

    def run(calls: int) -> None:
        for _ in range(calls):
            network(x).cpu()

    # A network may make tensors of its own, such as a mask.
    with torch.inference_mode(), torch.device(setup.device):
        return median_seconds(run, setup.seconds)
