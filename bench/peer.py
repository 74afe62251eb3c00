"""The peers' side of the benchmark: PyTorch and the others, behind the protocol of `arena.py`."""

import json
import sys
import time
from collections.abc import Callable
from importlib.metadata import version

import numpy as np
import published
import runtimes
import threadpoolctl
import torch
from networks import NETWORKS
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from workloads import Work

Tensors = dict[str, Tensor]
Step = Callable[[], Tensors]


def make_inputs(work: Work) -> Tensors:
    torch.manual_seed(0)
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
            return runtimes.make_inputs(work)
        case "train":
            weights = NETWORKS[work["network"]](work["classes"]).state_dict()
            is_text, shape = len(work["input"]) == 2, work["input"]
            x = torch.randint(work["classes"], shape) if is_text else torch.rand(shape)
            labels = torch.randint(work["classes"], [x.numel() if is_text else len(x)])
            return {"x": x, "labels": labels, **weights}
    raise ValueError(f"unknown work {work}")


def laid_out(tensor: Tensor, layout: str) -> Tensor:
    if layout == "planar" or tensor.dim() < 3:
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


def train(work: Work, inputs: Tensors) -> Step:
    x, labels = inputs.pop("x"), inputs.pop("labels")
    network = NETWORKS[work["network"]](work["classes"])
    network.load_state_dict(inputs, assign=True)
    adam = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)

    def step() -> Tensors:
        adam.zero_grad()
        loss = functional.cross_entropy(network(x), labels)
        torch.autograd.backward(loss)
        adam.step()
        gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
        return {"loss": loss, **gradients}

    return step


def onnx(work: Work, inputs: Tensors) -> Step:
    arrays = {name: x.numpy() for name, x in inputs.items()}
    run = runtimes.RUNTIMES[work["runtime"]](work["file"], arrays, torch.get_num_threads())
    return lambda: {name: torch.from_numpy(y) for name, y in run().items()}


STEPS = {step.__name__: step for step in (add, gemm, conv, max_pool, train, onnx)}


def describe() -> str:
    blas = next(
        pool for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"
    )
    others = f"ONNX Runtime {version('onnxruntime')}; OpenVINO {version('openvino')}"
    openblas = f"OpenBLAS {blas['version']} ({blas['architecture']} kernels)"
    return f"PyTorch {torch.__version__}; {openblas}; {others}"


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
            case "model":
                reply["file"] = str(runtimes.model_file(request["name"]))
            case "published":
                torch.manual_seed(0)
                path, inputs = published.MODELS[request["name"]]()
                save_file(inputs, request["inputs"])
                reply["file"] = str(path)
            case "make":
                save_file(make_inputs(request["work"]), request["inputs"])
            case "load":
                inputs = load_file(request["inputs"])
                inputs = {
                    name: laid_out(x.clone(), request["layout"]) for name, x in inputs.items()
                }
                step = STEPS[request["work"]["kind"]](request["work"], inputs)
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
