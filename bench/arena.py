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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from workloads import LAYOUTS, Row


class Worker:
    def __init__(self, command: list[str], cache: Path) -> None:
        # Nothing holds OpenBLAS back from its best kernels, and no earlier tuning helps us.
        env = {name: value for name, value in os.environ.items() if "OPENBLAS_" not in name}
        env["OVERDUB_CACHE_DIR"] = str(cache)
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
    """For each layout of the inputs, the time in each round."""

    ours: dict[str, list[float]]
    peer: dict[str, list[float]]
    error: float

    def best(self) -> list[list[float]]:
        """The peer's rounds and ours, each in its better layout."""
        return [min(side.values(), key=statistics.median) for side in (self.peer, self.ours)]


def ratio(slow: list[float], fast: list[float]) -> float:
    """The median over the rounds, within each of which the machine's speed drifts little."""
    return statistics.median(a / b for a, b in zip(slow, fast, strict=True))


def disagreement(ours: Path, theirs: Path) -> float:
    """The largest relative error of any result."""
    expected, found = load_file(theirs), load_file(ours)
    errors = [np.linalg.norm(found[name] - y) / np.linalg.norm(y) for name, y in expected.items()]
    return float(np.max(errors))


class Arena:
    """One worker for each side and layout, and a folder for their files."""

    def __init__(self, stack: ExitStack, ours: str, threads: int) -> None:
        self.stack, self.threads = stack, threads
        self.commands = {
            "ours": [ours],
            "peer": [sys.executable, str(Path(__file__).with_name("peer.py"))],
        }
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.inputs = str(self.folder / "inputs")
        self.workers = {
            (side, layout): self.start(side) for layout in LAYOUTS for side in self.commands
        }

    def start(self, side: str, threads: int | None = None) -> Worker:
        worker = Worker([*self.commands[side], str(threads or self.threads)], self.folder)
        self.stack.callback(worker.close)
        return worker

    def make_inputs(self, row: Row) -> None:
        self.workers["peer", "planar"].ask("make", work=row.work, inputs=self.inputs)

    def load(self, worker: Worker, row: Row, layout: str, outputs: str | None = None) -> None:
        path = outputs and str(self.folder / outputs)
        worker.ask("load", work=row.work, layout=layout, inputs=self.inputs, outputs=path)

    def check(self, row: Row, ours: str, theirs: str) -> float:
        """How far two files of results differ. If that is too far, the benchmark ends."""
        error = disagreement(self.folder / ours, self.folder / theirs)
        if not error <= row.tolerance:
            sys.exit(f"{row.name}: our results differ from the peer's by {error}")
        return error

    def compare(self, row: Row, rounds: int, seconds: float) -> Timing:
        self.make_inputs(row)
        workers = {key: worker for key, worker in self.workers.items() if key[1] in row.layouts}
        for (side, layout), worker in workers.items():
            self.load(worker, row, layout, f"{side}-{layout}")
        errors = [self.check(row, f"ours-{layout}", "peer-planar") for layout in row.layouts]

        times = dict(zip(workers, take_turns([*workers.values()], rounds, seconds), strict=True))
        repeats = row.work.get("repeats", 1)
        ours, peer = (
            {layout: [time / repeats for time in times[side, layout]] for layout in row.layouts}
            for side in ("ours", "peer")
        )
        return Timing(ours, peer, max(errors))


def take_turns(workers: list[Worker], rounds: int, seconds: float) -> list[list[float]]:
    """Each one's median time in each round, for the work that it has loaded."""
    times: list[list[float]] = [[] for _ in workers]
    for _ in range(rounds):
        for worker, samples in zip(workers, times, strict=True):
            samples.append(statistics.median(worker.ask("time", seconds=seconds)["times"]))
    return times
