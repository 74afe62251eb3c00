"""The peers' side of the benchmark: PyTorch and the others, behind the protocol of `arena.py`."""

import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import decoding
import models
import numpy as np
import published
import research
import runtimes
import steps
import threadpoolctl
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from workloads import Work

Tensors = dict[str, Tensor]
Step = Callable[[], Tensors]


def make_inputs(work: Work) -> Tensors:
    match work["kind"]:
        case "add":
            return {"a": torch.randn(4), "b": torch.randn(4)}
        case "gemm":
            return {name: torch.randn(work["size"], work["size"]) for name in "ab"}
        case "conv":
            inputs = {name: torch.randn(shape) for name, shape in work["shapes"].items()}
            return inputs | {"w": inputs["w"] * work.get("weight_scale", 1)}
        case "max_pool":
            return {"x": torch.randn(work["input"])}
        case "onnx":
            return models.make_inputs(work["input"])
        case "train":
            return steps.make_inputs(work)
        case "research":
            return research.make_inputs(work)
        case "decode":
            return {"tokens": torch.randint(decoding.VOCABULARY, [work["repeats"]])}
    raise ValueError(f"unknown work {work}")


def laid_out(tensor: Tensor, layout: str | None) -> Tensor:
    if layout != "channels_last" or tensor.dim() < 3:
        return tensor
    if tensor.dim() == 3:
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    # Unlike `contiguous`, this also changes the strides of an image with one channel.
    return tensor.to(
        memory_format=torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    )


def add(work: Work, inputs: Tensors) -> Step:
    a, b, repeats = inputs["a"], inputs["b"], range(work["repeats"] - 1)

    def step() -> Tensors:
        with torch.inference_mode():
            for _ in repeats:
                torch.add(a, b)
            return {"y": torch.add(a, b)}

    return step


def gemm(work: Work, inputs: Tensors) -> Step:
    a, b = inputs["a"].numpy(), inputs["b"].numpy()
    product = np.empty_like(a)
    return lambda: {"y": torch.from_numpy(np.matmul(a, b, out=product))}


def conv(work: Work, inputs: Tensors) -> Step:
    x, w = (inputs[name].requires_grad_(work["gradients"]) for name in "xw")
    convolve = getattr(functional, f"conv{x.dim() - 2}d")

    def step() -> Tensors:
        y = convolve(x, w, None, work["stride"], work["padding"], 1, work["groups"])
        if not work["gradients"]:
            return {"y": y}
        dx, dw = torch.autograd.grad(y, (x, w), inputs["dy"])
        return {"y": y, "dx": dx, "dw": dw}

    return step


def max_pool(work: Work, inputs: Tensors) -> Step:
    return lambda: {"y": functional.max_pool2d(inputs["x"], 2)}


def onnx(work: Work, inputs: Tensors) -> Step:
    arrays = {name: x.numpy() for name, x in inputs.items()}
    run = runtimes.RUNTIMES[work["runtime"]](work, arrays, torch.get_num_threads())
    return lambda: {name: torch.from_numpy(y) for name, y in run().items()}


STEPS: dict[str, Callable[[Work, Tensors], Step]] = {
    step.__name__: step
    for step in (add, gemm, conv, max_pool, onnx, steps.train, decoding.decode, research.research)
}


def make(name: str, work: Work) -> tuple[Tensors, Path | None]:
    """A row's inputs, and its model's file if it has one."""
    torch.manual_seed(0)
    if name in published.MODELS:
        path, inputs = published.MODELS[name]()
        return inputs, path
    if work["kind"] == "decode":
        return make_inputs(work), decoding.model_file(work)
    return make_inputs(work), models.model_file(work["model"]) if "model" in work else None


def describe() -> str:
    blas = next(
        pool for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"
    )
    others = f"ONNX Runtime {version('onnxruntime')}; OpenVINO {version('openvino')}"
    openblas = f"OpenBLAS {blas['version']} ({blas['architecture']} kernels)"
    llama = f"llama.cpp from llama-cpp-python {version('llama-cpp-python')}"
    return f"PyTorch {torch.__version__}; {openblas}; {others}; {llama}"


def times_of(step: Step, seconds: float) -> list[float]:
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def serve(threads: int) -> None:
    torch.set_num_threads(threads)
    threadpoolctl.threadpool_limits(threads, user_api="blas")
    # The first optimiser imports much of PyTorch, which would count as the first row's memory.
    torch.optim.Adam([torch.zeros(1, requires_grad=True)], fused=True).step()
    step: Step = dict
    for line in sys.stdin:
        request, reply = json.loads(line), dict[str, object]()
        match request["do"]:
            case "describe":
                reply["text"] = describe()
            case "make":
                inputs, path = make(request["name"], request["work"])
                save_file(inputs, request["inputs"])
                reply = {"file": str(path)} if path else {}
            case "load":
                work, step = request["work"], dict
                inputs = load_file(request["inputs"])
                inputs = {
                    name: laid_out(x.clone(), work.get("layout")) for name, x in inputs.items()
                }
                step = STEPS[work["kind"]](work, inputs)
                del inputs
                if request["outputs"]:
                    results = {name: y.detach().contiguous() for name, y in step().items()}
                    save_file(results, request["outputs"])
            case "time":
                times_of(step, request["seconds"])
                reply["times"] = times_of(step, request["seconds"])
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
