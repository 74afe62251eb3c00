"""Times ResNet-18's training on one and two one-thread ranks, beside DistributedDataParallel.

    cargo build --release -p overdub-bench --bin ranks --features mpi
    bench/.venv/bin/python bench/ranks.py target/release/ranks

It needs Open MPI, and the environment that bench/run makes.
Both sides are started by `mpirun`, with each rank bound to a core, and take turns.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import Any

from arena import KEEP_MEMORY

BATCH = 32
WARM_UP = 2
# Bytes a second and seconds a message.
NETWORKS = {"10 Gbit/s Ethernet": (1.25e9, 50e-6), "100 Gbit/s InfiniBand": (12.5e9, 2e-6)}


def peer(batch: int, steps: int, meeting: str) -> None:
    """PyTorch over Gloo, with channels last and fused Adam. Its batch norm is each rank's own."""
    import torch
    from networks import resnet18

    rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    torch.set_num_threads(1)
    network = resnet18(1000).to(memory_format=torch.channels_last)
    if size > 1:
        torch.distributed.init_process_group(
            "gloo", f"file://{meeting}", rank=rank, world_size=size
        )
        network = torch.nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    adam = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)
    x = torch.randn(batch // size, 224, 224, 3).permute(0, 3, 1, 2)
    labels = torch.arange(batch // size)
    times = []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        adam.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(network(x), labels))
        adam.step()
        times.append(time.perf_counter() - start)
    if size > 1:
        torch.distributed.destroy_process_group()
    if rank == 0:
        print(json.dumps({"times": times[WARM_UP:]}))


def launch(ranks: int, command: list[str], settings: dict[str, str]) -> dict[str, Any]:
    launcher = ["mpirun", "-n", str(ranks), "--allow-run-as-root", "--bind-to", "core"]
    for setting in ("pml ob1", "btl self,vader", "oob_tcp_if_include lo", "plm isolated"):
        launcher += ["--mca", *setting.split()]
    env = os.environ | {"OVERDUB_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | settings
    output = subprocess.run(launcher + command, env=env, stdout=subprocess.PIPE, check=True)
    result: dict[str, Any] = json.loads(output.stdout)
    return result


def estimate(alone: float, step: float, sent: int, norms: int) -> None:
    """Each node does what one of two ranks does here, and then waits for the network."""
    print(f"\nAn estimate, from a step of {step:.2f} s and {sent / 1e6:.1f} MB of gradients:\n")
    print("| Nodes | " + " | ".join(NETWORKS) + " |\n|---:|" + "---:|" * len(NETWORKS))
    for nodes in (2, 8, 64):
        # A ring for each bucket of 4 MiB, and a meeting and a tree for each small exchange.
        ring = 2 * (nodes - 1) * math.ceil(sent / 2**22)
        trees = 2 * 2 * math.log2(nodes) * (3 * norms + 3)
        waits = [
            2 * (nodes - 1) / nodes * sent / speed + (ring + trees) * latency
            for speed, latency in NETWORKS.values()
        ]
        print(
            f"| {nodes} | " + " | ".join(f"{nodes * alone / (step + w):.1f}×" for w in waits) + " |"
        )


def main() -> None:
    if sys.argv[1:2] == ["--peer"]:
        return peer(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ours", help="the program `ranks`")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    # Each is a side, its ranks and our options.
    runs = {
        "Overdub, one rank": ("ours", 1, ""),
        "Overdub, two ranks": ("ours", 2, ""),
        "Overdub, two ranks, no overlap": ("ours", 2, "after"),
        "Overdub, two ranks, no overlap, local batch norm": ("ours", 2, "local after"),
        "PyTorch, one rank": ("peer", 1, ""),
        "PyTorch, DistributedDataParallel on two ranks": ("peer", 2, ""),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    facts: dict[str, Any] = {}
    for _ in range(arguments.rounds):
        for name, (side, ranks, options) in runs.items():
            with tempfile.TemporaryDirectory() as folder:
                work = [str(BATCH), str(arguments.steps)]
                theirs = [sys.executable, __file__, "--peer", *work, f"{folder}/meeting"]
                ours = [arguments.ours, *work, *options.split()]
                command, settings = (ours, {}) if side == "ours" else (theirs, KEEP_MEMORY)
                facts |= launch(ranks, command, settings)
            times[name].append(median(facts["times"]))

    print("| | Images a second | Against one rank | In the worst and the best round |")
    print("|---|--:|--:|--:|")
    alone = {side: times[name] for name, (side, ranks, _) in runs.items() if ranks == 1}
    for name, (side, ranks, _) in runs.items():
        each = [one / together for one, together in zip(alone[side], times[name], strict=True)]
        gains = f"{median(each):.2f} | {min(each):.2f}, {max(each):.2f}" if ranks > 1 else "|"
        print(f"| {name} | {BATCH / median(times[name]):.1f} | {gains} |")
    step = median(times["Overdub, two ranks"])
    estimate(median(alone["ours"]) / 2, step, facts["bytes"], facts["norms"])


if __name__ == "__main__":
    main()
