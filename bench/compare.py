"""Times Overdub and its peers in turns on the same inputs, checks that they agree, prints a table.

Each contestant is a process that answers one line of JSON with another. All but the one being
timed are stopped, so that no idle thread pool spins on a core that another needs.
"""

import argparse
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
from typing import Any, Self

import numpy as np
import workloads
from safetensors.numpy import load_file
from workloads import Row


class Worker:
    def __init__(self, command: list[str]) -> None:
        # Settings that would hold OpenBLAS back from its best kernels are left out.
        env = {
            name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")
        }
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env)
        self.description: str = self.ask("describe")["text"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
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


@dataclass
class Timing:
    """Median seconds for each layout of the inputs."""

    ours: dict[str, float]
    peer: dict[str, float]
    error: float

    @property
    def ratio(self) -> float:
        return min(self.peer.values()) / min(self.ours.values())


def disagreement(ours: Path, theirs: Path) -> float:
    """The largest relative error of any result."""
    expected, found = load_file(theirs), load_file(ours)
    errors = [np.linalg.norm(found[name] - y) / np.linalg.norm(y) for name, y in expected.items()]
    return float(np.max(errors))


class Arena:
    """One worker for each side and layout, and a folder for their files."""

    def __init__(self, stack: ExitStack, options: argparse.Namespace) -> None:
        threads, peer = str(options.threads), str(Path(__file__).with_name("peer.py"))
        commands = {"ours": [options.worker, threads], "peer": [sys.executable, peer, threads]}
        self.options = options
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.workers = {
            (side, layout): stack.enter_context(Worker(command))
            for layout in ("planar", "channels_last")
            for side, command in commands.items()
        }

    def measure(self, row: Row) -> Timing:
        inputs = str(self.folder / "inputs")
        self.workers["peer", "planar"].ask("make", work=row.work, inputs=inputs)
        workers = {key: worker for key, worker in self.workers.items() if key[1] in row.layouts}
        for (side, layout), worker in workers.items():
            outputs = str(self.folder / f"{side}-{layout}")
            worker.ask("load", work=row.work, layout=layout, inputs=inputs, outputs=outputs)
        theirs = self.folder / "peer-planar"
        errors = [disagreement(self.folder / f"ours-{layout}", theirs) for layout in row.layouts]
        if not all(error <= row.tolerance for error in errors):
            sys.exit(f"{row.name}: our results differ from {row.peer}'s by {errors}")

        times: dict[tuple[str, str], list[float]] = {key: [] for key in workers}
        for _ in range(self.options.rounds):
            for key, worker in workers.items():
                times[key] += worker.ask("time", seconds=self.options.seconds)["times"]
        repeats = row.work.get("repeats", 1)
        ours, peer = (
            {layout: statistics.median(times[side, layout]) / repeats for layout in row.layouts}
            for side in ("ours", "peer")
        )
        return Timing(ours, peer, max(errors))


def duration(seconds: float) -> str:
    return f"{seconds * 1e9:.0f} ns" if seconds < 1e-5 else f"{seconds * 1e3:.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--worker", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run, by name")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for every side")
    parser.add_argument("--rounds", type=int, default=7, help="turns that each side takes")
    parser.add_argument("--seconds", type=float, default=0.2, help="the least length of a turn")
    options = parser.parse_args()

    with ExitStack() as stack:
        arena = Arena(stack, options)
        print("; ".join(arena.workers[side, "planar"].description for side in ("ours", "peer")))
        print("\n| Work | Peer | Peer's time | Ours | Ratio | Ours from planar | Difference |")
        print("|---|---|--:|--:|--:|--:|--:|")
        for row in workloads.main_rows():
            if re.search(options.only, row.name):
                timing = arena.measure(row)
                peer, ours = (duration(min(side.values())) for side in (timing.peer, timing.ours))
                planar = duration(timing.ours["planar"]) if len(row.layouts) > 1 else ""
                cells = [row.name, row.peer, peer, ours, f"{timing.ratio:.2f}×", planar]
                print("|", " | ".join([*cells, f"{timing.error:.0e}"]), "|", flush=True)


if __name__ == "__main__":
    main()
