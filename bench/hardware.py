"""Checks the `overdub` command on a real GPU, times it beside PyTorch, and prints one table.

It needs only that binary and PyTorch. The exit status is 1 if a check fails.
"""

import argparse
import json
import os
import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from networks import resnet18, resnet50
from torch.nn import functional

NETWORKS = {"resnet18": resnet18, "resnet50": resnet50}
ROUNDS = 2
SIDE = 96


@dataclass
class Row:
    name: str
    ours: str
    against: str = ""
    # None is for a figure that has no target.
    passed: bool | None = None


@dataclass
class Overdub:
    binary: Path
    device: str
    folder: Path
    deadline: float

    def run(self, *arguments: object, device: str | None = None) -> tuple[Any, str]:
        """What it prints as JSON, and its progress. Its caches start empty."""
        command = [self.binary, *arguments, "--json", "--device", device or self.device]
        done = subprocess.run(
            [str(part) for part in command],
            capture_output=True,
            text=True,
            env=os.environ | {"OVERDUB_CACHE_DIR": str(self.folder / "cache")},
            timeout=max(self.deadline - time.monotonic(), 1),
        )
        if not done.stdout:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2] or done.returncode)
        return json.loads(done.stdout), done.stderr


def conformance(overdub: Overdub) -> Row:
    [device], _ = overdub.run("devices", "--check")
    check = device["check"]
    print(device["description"], *check["failed"], sep="\n", file=sys.stderr)
    figure = f"{check['passed']} passed, {len(check['failed'])} failed"
    return Row("", figure, "the CPU", not check["failed"] and not check["lacking"])


def demo(overdub: Overdub) -> Row:
    accuracy = overdub.run("demo")[0]["accuracy"]
    return Row("", f"{accuracy:.1%}", "at least 87%", accuracy >= 0.87)


def write_squares(folder: Path) -> None:
    """BMP files, each with a red or a blue square, and a table of their boxes."""
    folder.mkdir()
    lines = ["file,label,xmin,ymin,xmax,ymax"]
    for number in range(64):
        left, top, side = number * 7 % 50, number * 11 % 50, 20 + number % 23
        label, colour = [("red", (20, 20, 220)), ("blue", (220, 20, 20))][number % 2]
        pixels = b"".join(
            bytes(colour if 0 <= x - left < side and 0 <= y - top < side else (x, 100 + y, y))
            for y in reversed(range(SIDE))
            for x in range(SIDE)
        )
        header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, SIDE, SIDE, 1, 24)
        (folder / f"{number}.bmp").write_bytes(header + pixels)
        lines.append(f"{number}.bmp,{label},{left},{top},{left + side},{top + side}")
    (folder / "boxes.csv").write_text("\n".join(lines))


def detector(overdub: Overdub) -> Row:
    """The mean loss of one short epoch, from the same random weights."""
    data = overdub.folder / "squares"
    write_squares(data)
    losses = []
    for number, device in enumerate([overdub.device, "cpu"]):
        options = ["--from-scratch", "--epochs", 1, "--out", overdub.folder / f"model{number}"]
        _, progress = overdub.run("train", data, *options, device=device)
        losses.append(float(re.findall(r"loss ([\d.]+)", progress)[-1]))
    ours, expected = losses
    return Row("", f"{ours:.4f}", f"{expected:.4f} on the CPU", abs(ours / expected - 1) < 0.05)


@dataclass
class Work:
    network: str
    trains: bool
    precision: str
    batch: int

    def __str__(self) -> str:
        return f"{self.network} {'training' if self.trains else 'inference'}, {self.precision}"

    def arguments(self) -> list[str]:
        precision = ["--tf32"] if self.precision == "tf32" else ["--dtype", self.precision]
        options = ["--size", f"batch={self.batch}", *precision]
        return [self.network, *options, *(["--train"] if self.trains else [])]

    def in_pytorch(self, device: torch.device, layout: torch.memory_format) -> Callable[[], float]:
        """One step, which waits for its result, as ours does."""
        is_narrow = self.precision == "bf16"
        dtype = torch.bfloat16 if is_narrow and not self.trains else torch.float32
        network = NETWORKS[self.network](1000).to(device, dtype, memory_format=layout)
        images = torch.randn(self.batch, 3, 224, 224).to(device, dtype, memory_format=layout)
        labels = torch.randint(1000, [self.batch], device=device)
        descent = torch.optim.SGD(network.train(self.trains).parameters(), 1e-3, 0.9, fused=True)

        def step() -> float:
            if not self.trains:
                with torch.inference_mode():
                    return float(network(images).float().mean())
            descent.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=is_narrow):
                loss = functional.cross_entropy(network(images), labels)
            loss.backward()
            descent.step()
            return float(loss.detach())

        return step


def median_ms(step: Callable[[], float]) -> float:
    times: list[float] = []
    while len(times) < 5 or sum(times[2:]) < 1:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[2:])


def race(overdub: Overdub, work: Work) -> Row:
    """Both sides tune first, and PyTorch has the better of its two layouts."""
    precision = "tf32" if work.precision == "tf32" else "ieee"
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = precision
    torch.backends.cudnn.benchmark = True
    device = torch.device(overdub.device)
    layouts = [torch.contiguous_format, torch.channels_last]
    steps = [work.in_pytorch(device, layout) for layout in layouts]
    overdub.run("tune", *work.arguments())
    ours = theirs = float("inf")
    for _ in range(ROUNDS):
        theirs = min(theirs, *map(median_ms, steps))
        torch.cuda.empty_cache()
        ours = min(ours, overdub.run("bench", *work.arguments())[0]["median_ms"])
    has_target = work.network == "resnet50" and work.trains
    against = f"{theirs:.1f} ms in PyTorch, {theirs / ours:.2f} times ours"
    return Row("", f"{ours:.1f} ms", against, ours <= theirs if has_target else None)


def attempt(name: str, check: Callable[[], Row]) -> Row:
    """One failure doesn't cost the other rows."""
    try:
        row = check()
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        row = Row("", str(error).partition("\n")[0], passed=False)
    row.name = name
    print(f"{name}: {row.ours}", file=sys.stderr)
    return row


def rows(overdub: Overdub, batch: int) -> Iterator[Row]:
    # These aren't timed, and spend most of their time compiling kernels.
    checks = {"Conformance": conformance, "Demo's accuracy": demo, "Detector's loss": detector}
    with ThreadPoolExecutor(len(checks)) as pool:
        yield from pool.map(attempt, checks, [partial(check, overdub) for check in checks.values()])
    works = [Work("resnet50", True, "tf32", batch)] + [
        Work(network, trains, precision, batch)
        for network in reversed(NETWORKS)
        for trains in (True, False)
        for precision in ("f32", "bf16")
    ]
    for work in works:
        yield attempt(str(work), partial(race, overdub, work))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="a release build of the command")
    parser.add_argument("--device", default="cuda:0", help="as both sides name it")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=8, help="the limit on all of it")
    options, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        deadline = start + 60 * options.minutes
        overdub = Overdub(options.binary.resolve(), options.device, Path(folder), deadline)
        try:
            overdub.run("devices")
        except (OSError, RuntimeError) as error:
            parser.exit(1, f"{error}\n")
        table = list(rows(overdub, options.batch))
    minutes = (time.monotonic() - start) / 60
    limit = f"under {options.minutes:g}"
    table.append(Row("Minutes in all", f"{minutes:.1f}", limit, minutes < options.minutes))
    print(f"| Check, at batch {options.batch} | Overdub | Against | |\n|---|---|---|---|")
    for row in table:
        verdict = {True: "passed", False: "FAILED", None: ""}[row.passed]
        print(f"| {row.name} | {row.ours} | {row.against} | {verdict} |")
    return int(any(row.passed is False for row in table))


if __name__ == "__main__":
    sys.exit(main())
