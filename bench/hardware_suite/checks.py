"""The rows that check results, and time nothing."""

import re
import sys
from dataclasses import replace

from . import data_sets
from .results import Result, Verdict
from .sides import Sides


def checked(ours: str, against: str, target: str, is_right: bool) -> Result:
    return Result(ours, against, target, Verdict.PASSED if is_right else Verdict.FAILED)


def conformance(sides: Sides) -> Result:
    [device] = sides.result("devices", "--check")
    check = device["check"]
    for failure in check["failed"]:
        print(f"{sides.device}: {failure}", file=sys.stderr)
    for path in device["dropped"]:
        print(f"{sides.device} dropped {path['name']}: {path['reason']}", file=sys.stderr)
    figure = f"{check['passed']} passed, {len(check['failed'])} failed"
    figure += f", {len(device['dropped'])} fast paths dropped"
    figure += "".join(f", no {dtype}" for dtype in check["lacking"])
    # Only wgpu's devices may lack a type.
    is_complete = not check["lacking"] or sides.device.startswith("wgpu")
    return checked(figure, "the CPU", "none fails", is_complete and not check["failed"])


def demo(sides: Sides) -> Result:
    accuracy = sides.result("demo")["accuracy"]
    return checked(f"{accuracy:.1%} accuracy", "", "87%", accuracy >= 0.87)


def detector(sides: Sides) -> Result:
    """The mean loss of one short epoch, from the same random weights as on the CPU."""
    folder = sides.folder / f"squares-{sides.device}"
    data_sets.write_squares(folder / "data")

    def loss_on(device: str, model: str) -> float:
        options = ["--from-scratch", "--epochs", 1, "--out", folder / model]
        progress = replace(sides, device=device).run("train", folder / "data", *options).progress
        return float(re.findall(r"loss ([\d.]+)", "\n".join(line for _, line in progress))[-1])

    ours, expected = loss_on(sides.device, "ours"), loss_on("cpu", "expected")
    is_close = abs(ours / expected - 1) < 0.05
    return checked(f"loss {ours:.4f}", f"{expected:.4f} on the CPU", "within 5%", is_close)
