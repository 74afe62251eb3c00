"""Running the contestants in turns on the same inputs, and checking that they agree.

Each is a process that answers one line of JSON with another. All but the one being timed are
stopped, so that no idle thread pool spins on a core that another needs.
"""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from workloads import Row, Work

# By default glibc gives large blocks back to the system, and PyTorch then pays for page faults in
# every step. These settings keep them, which is the peers at their fastest.
KEEP_MEMORY = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"}


class Worker:
    def __init__(self, command: list[str], cache: Path, keeps_memory: bool = False) -> None:
        # Nothing holds OpenBLAS back from its best kernels, and no earlier tuning helps us.
        env = {name: value for name, value in os.environ.items() if "OPENBLAS_" not in name}
        env |= {"OVERDUB_CACHE_DIR": str(cache)} | (KEEP_MEMORY if keeps_memory else {})
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)
        self.description: str = self.ask("describe")["text"]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def ask(self, action: str, **arguments: object) -> dict[str, Any]:
        assert self.process.stdin and self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps({"do": action, **arguments}), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"{self.process.args!r} failed at {action} {arguments}")
        self.process.send_signal(signal.SIGSTOP)
        reply: dict[str, Any] = json.loads(line)
        return reply

    def peak_bytes(self) -> int:
        """The most memory that it has had resident, as Linux reports it."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])


@dataclass
class Timing:
    """For each variant of each side, the time in each round."""

    ours: dict[str, list[float]]
    peer: dict[str, list[float]]
    error: float

    def best(self) -> list[list[float]]:
        """The peer's rounds and ours, each in its fastest variant."""
        return [min(side.values(), key=statistics.median) for side in (self.peer, self.ours)]


def ratio(slow: list[float], fast: list[float]) -> float:
    """The median over the rounds, within each of which the machine's speed drifts little."""
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def disagreement(ours: Path, theirs: Path) -> tuple[float, str]:
    """The largest relative error of any result, and that result's name."""
    expected, found = load_file(theirs), load_file(ours)
    norms = {name: float(np.linalg.norm(y)) for name, y in expected.items()}
    # A batch norm cancels the gradient of a bias or a scale before it, and an error can't be
    # relative to nothing.
    floor = 1e-1 * statistics.median(norms.values())
    errors = {
        name: float(np.linalg.norm(found[name] - y)) / max(norms[name], floor)
        for name, y in expected.items()
    }
    worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
    return errors[worst], worst


class Arena:
    """Two workers for each side, and a folder for their files."""

    def __init__(self, stack: ExitStack, ours: str, threads: int) -> None:
        self.stack, self.threads = stack, threads
        self.commands = {
            "ours": [ours],
            "peer": [sys.executable, str(Path(__file__).with_name("peer.py"))],
        }
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.inputs = str(self.folder / "inputs")
        self.ours = [self.start("ours") for _ in range(2)]
        self.peers = [self.start("peer", keeps_memory=True) for _ in range(2)]

    def start(self, side: str, threads: int | None = None, keeps_memory: bool = False) -> Worker:
        command = [*self.commands[side], str(threads or self.threads)]
        worker = Worker(command, self.folder, keeps_memory)
        self.stack.callback(worker.close)
        return worker

    def prepare(self, row: Row) -> Row:
        """Has the peer write the row's inputs and any model file, which the result then names."""
        made = self.peers[0].ask("make", name=row.name, work=row.work, inputs=self.inputs)
        return replace(row, work=row.work | made)

    def load(self, worker: Worker, work: Work, outputs: Path | None = None) -> None:
        worker.ask("load", work=work, inputs=self.inputs, outputs=outputs and str(outputs))

    def check(self, row: Row, worker: Worker, variant: Work) -> float:
        """Loads our worker, and returns its error. If that is too large, the benchmark ends."""
        found, expected = self.folder / "found", self.folder / "expected"
        self.load(worker, row.work | variant, found)
        reference = row.reference or next(iter(row.theirs.values()))
        self.load(self.peers[0], row.work | reference | {"found": str(found)}, expected)
        error, name = disagreement(found, expected)
        if not error <= row.tolerance:
            sys.exit(f"{row.name}: our `{name}` differs from the expected one by {error}")
        return error

    def compare(self, row: Row, rounds: int, seconds: float) -> Timing:
        row = self.prepare(row)
        ours, peers = self.ours[: len(row.ours)], self.peers[: len(row.theirs)]
        errors = [self.check(row, *pair) for pair in zip(ours, row.ours.values(), strict=True)]
        for worker, variant in zip(peers, row.theirs.values(), strict=True):
            self.load(worker, row.work | variant)

        repeats = row.work.get("repeats", 1)
        times = [[t / repeats for t in each] for each in take_turns(ours + peers, rounds, seconds)]
        return Timing(
            dict(zip(row.ours, times[: len(ours)], strict=True)),
            dict(zip(row.theirs, times[len(ours) :], strict=True)),
            max(errors),
        )


def take_turns(workers: list[Worker], rounds: int, seconds: float) -> list[list[float]]:
    """Each one's median time in each round, for the work that it has loaded."""
    times: list[list[float]] = [[] for _ in workers]
    for _ in range(rounds):
        for worker, samples in zip(workers, times, strict=True):
            samples.append(statistics.median(worker.ask("time", seconds=seconds)["times"]))
    return times
