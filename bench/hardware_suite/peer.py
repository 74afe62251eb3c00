"""Times PyTorch as `overdub bench` times us. All of this runs in child processes."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import peer_networks, peer_ops
from .work import Setup, Work

WARM_UP_CALLS = 5
MIN_RUNS = 3
# A run is made long enough to take this fraction of the whole time.
RUN_FRACTION = 0.1


def describe(device: str) -> str:
    hardware = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    return f"PyTorch {torch.__version__} on {hardware}, with {os.cpu_count()} CPUs"


def configure(work: Work, setup: Setup) -> None:
    if setup.threads:
        torch.set_num_threads(setup.threads)
    if setup.device.startswith("cuda"):
        torch.cuda.set_device(torch.device(setup.device).index or 0)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = work.precision != "f32"
        torch.set_float32_matmul_precision("highest" if work.precision == "f32" else "high")
    if setup.compile_mode:
        # The cache may have been filled while other work shared the device. Its code is good, but
        # its choices among kernels must be measured again.
        from torch._inductor import config

        config.autotune_local_cache = False


def median_seconds(run: Callable[[int], object], seconds: float) -> float:
    """The median time of one call, given a function that makes so many calls and waits for them."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        run(calls)
        return time.perf_counter() - start

    for _ in range(WARM_UP_CALLS):
        run(1)
    calls = 1
    while timed(calls) < RUN_FRACTION * seconds:
        calls *= 2
    times: list[float] = []
    while len(times) < MIN_RUNS or sum(times) < seconds:
        times.append(timed(calls))
    return statistics.median(times) / calls


def time_work(work: Work, setup: Setup) -> float:
    configure(work, setup)
    builders = peer_networks.WORKLOADS | peer_ops.WORKLOADS
    step = builders[work.name](work, setup)

    def run(calls: int) -> None:
        for _ in range(calls - 1):
            step()
        wait_for(step())

    attention = sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if setup.cudnn_attention else nullcontext()
    with attention, torch.inference_mode(not work.trains and work.name != "adamw"):
        return median_seconds(run, setup.seconds)


def wait_for(result: Tensor) -> None:
    """Reads one element, which waits for all the work that was queued before it."""
    result[(0,) * result.dim()].item()
