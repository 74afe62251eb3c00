"""The rows that time us beside a peer, and hold the two to a target."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

from . import peer_onnx
from .processes import Failure
from .results import Result, Verdict
from .sides import Sides, attempt
from .work import Setup, Work

Seconds = float | Failure
# A single op's time varies little, so it is timed for this fraction of a network's time.
OP_TIME_FRACTION = 0.25


@dataclass
class Rival:
    name: str
    time: Seconds
    # How many times as fast as this rival we must be.
    min_speedup: float | None = None


def duration(seconds: float) -> str:
    return f"{1e3 * seconds:.2f} ms" if seconds >= 1e-3 else f"{1e6 * seconds:.2f} µs"


def compare(ours: Seconds, rivals: list[Rival], rate: Callable[[float], str] | None) -> Result:
    """Shows each side's time, with the `rate` that this amounts to, and our speedup."""

    def figure(time: Seconds) -> str:
        if isinstance(time, Failure):
            return str(time)
        return f"{duration(time)}, {rate(time)}" if rate else duration(time)

    against, targets, are_met = [], [], []
    for rival in rivals:
        against.append(f"{rival.name}: {figure(rival.time)}")
        if rival.min_speedup:
            targets.append(f"{rival.min_speedup:g}× {rival.name}")
        if not isinstance(ours, Failure) and not isinstance(rival.time, Failure):
            speedup = rival.time / ours
            against[-1] += f" (we are {speedup:.2f}×)"
            are_met.append(speedup >= (rival.min_speedup or 0))
    if len(are_met) < len(rivals):
        verdict = Verdict.FAILED
    elif targets:
        verdict = Verdict.PASSED if all(are_met) else Verdict.MISSED
    else:
        verdict = Verdict.NO_TARGET
    return Result(figure(ours), "; ".join(against), ", ".join(targets), verdict)


def our_time(sides: Sides, work: Work) -> Seconds:
    is_resnet = work.name.startswith("resnet")
    return attempt(lambda: sides.our_time(work.name, *work.options(), has_convolutions=is_resnet))


def eager(sides: Sides, work: Work, min_speedup: float | None = None) -> Rival:
    return Rival("PyTorch", attempt(partial(sides.eager_time, work)), min_speedup)


def network(
    work: Work, sides: Sides, over_eager: float | None = None, over_compiled: float | None = None
) -> Result:
    """A network beside eager PyTorch, and beside `torch.compile` if there is a target for that."""
    ours, rivals = our_time(sides, work), [eager(sides, work, over_eager)]
    if over_compiled:
        compiled = attempt(partial(sides.compiled_time, work))
        rivals.append(Rival("torch.compile", compiled, over_compiled))
    unit = "tokens" if "tokens" in work.sizes else "images"
    count = work.sizes["batch"] * work.sizes.get("tokens", 1)
    return compare(ours, rivals, lambda seconds: f"{count / seconds:,.0f} {unit}/s")


def op(work: Work, sides: Sides, rate: Callable[[float], str] | None = None) -> Result:
    sides = replace(sides, seconds=OP_TIME_FRACTION * sides.seconds)
    return compare(our_time(sides, work), [eager(sides, work)], rate)


def compute_bound(work: Work, flops: float, sides: Sides) -> Result:
    return op(work, sides, lambda seconds: f"{flops / seconds / 1e12:.3g} TFLOP/s")


def memory_bound(
    work: Work, passes: int, copy: Work, sides: Sides, min_share: float | None = None
) -> Result:
    """An op that must read or write `passes` tensors of its input's size, as a share of a copy."""
    sides = replace(sides, seconds=OP_TIME_FRACTION * sides.seconds)
    # The images' side counts twice.
    elements = prod(work.sizes.values()) * work.sizes.get("side", 1)
    moved_bytes = passes * elements * work.element_bytes()
    ours, bandwidth = our_time(sides, work), attempt(partial(copy_bandwidth, copy, sides))

    def rate(seconds: float) -> str:
        if isinstance(bandwidth, Failure):
            return f"{moved_bytes / seconds / 1e9:,.0f} GB/s"
        return f"{moved_bytes / seconds / bandwidth:.0%} of a copy"

    result = compare(ours, [eager(sides, work)], rate)
    if isinstance(bandwidth, Failure):
        return replace(result, target=f"no copy: {bandwidth}", verdict=Verdict.FAILED)
    if min_share:
        result.target = f"{min_share:.0%}"
        if not isinstance(ours, Failure) and result.verdict != Verdict.FAILED:
            is_met = moved_bytes / ours >= min_share * bandwidth
            result.verdict = Verdict.PASSED if is_met else Verdict.MISSED
    return result


def copy_bandwidth(copy: Work, sides: Sides) -> float:
    """The bytes that PyTorch's copy reads and writes in a second."""
    return 2 * prod(copy.sizes.values()) * copy.element_bytes() / sides.eager_time(copy)


def bandwidth(copy: Work, sides: Sides) -> Result:
    sides = replace(sides, seconds=OP_TIME_FRACTION * sides.seconds)
    return Result("", f"PyTorch: {copy_bandwidth(copy, sides) / 1e9:,.0f} GB/s")


def onnx_file(work: Work, sides: Sides) -> Path:
    """Exports the network, unless an earlier row has."""
    path = sides.folder / f"{work.name}-{work.sizes['batch']}.onnx"
    if not path.exists():
        sides.call(partial(peer_onnx.export, work, path))
    return path


def onnx(work: Work, sides: Sides) -> Result:
    """An ONNX file beside ONNX Runtime, or else beside the network that it was exported from."""
    path, is_resnet = onnx_file(work, sides), work.name.startswith("resnet")
    ours = attempt(lambda: sides.our_time(path, has_convolutions=is_resnet))

    def in_pytorch(work: Work, setup: Setup) -> float:
        return sides.call(partial(peer_onnx.time_pytorch, work, setup))

    if attempt(lambda: sides.call(partial(peer_onnx.has_onnx_runtime, sides.peer_device))) is True:
        timer = partial(peer_onnx.time_onnx_runtime, work, sides.setups(work)[0], path)
        rival = Rival("ONNX Runtime", attempt(lambda: sides.call(timer)))
    else:
        rival = Rival("PyTorch", attempt(lambda: sides.best_setup(work, in_pytorch)[0]))
    return compare(ours, [rival], None)
