"""The two sides of a comparison: the `overdub` command, and its peers."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from . import peer
from .processes import Failure, Finished, Supervisor
from .work import Setup, Work

T = TypeVar("T")


@dataclass(frozen=True)
class Sides:
    """Runs either side for one row."""

    supervisor: Supervisor
    binary: Path
    # For data, models and our caches, which start empty.
    folder: Path
    device: str
    peer_device: str
    compile_mode: str
    # How long to time a network for, after warming up.
    seconds: float
    # The most seconds that one process may take.
    limit: float
    threads: int | None = None
    # The peer's times so far. Rows on different devices of ours share some.
    peer_times: dict[str, float] = field(default_factory=dict)

    def run(self, *arguments: object) -> Finished:
        options = ["--json", "--device", self.device]
        options += ["--threads", str(self.threads)] if self.threads else []
        command = [str(part) for part in (self.binary, *arguments, *options)]
        environment = {"OVERDUB_CACHE_DIR": str(self.folder / "cache")}
        return self.supervisor.command(command, environment, self.limit)

    def result(self, *arguments: object) -> Any:  # noqa: ANN401, since it is JSON
        """Runs the command, and returns the JSON that it prints."""
        return json.loads(self.run(*arguments).output)

    def call(self, function: Callable[[], T]) -> T:
        return self.supervisor.call(function, self.limit)

    def our_time(self, model: object, *options: str, has_convolutions: bool = False) -> float:
        """The seconds for one call. Like PyTorch, we first measure cuDNN's algorithms."""
        if has_convolutions and self.device.startswith("cuda"):
            try:
                self.run("tune", model, *options)
            except Failure as failure:
                print(f"{model} is timed without tuning: {failure}", file=sys.stderr)
        result = self.result("bench", model, *options, "--duration", self.seconds)
        return float(result["median_ms"]) / 1e3

    def setups(self, work: Work) -> list[Setup]:
        """The ways in which eager PyTorch may be fastest, with the likeliest first."""
        plain = Setup(self.peer_device, self.seconds, self.threads)
        if work.name.startswith("resnet"):
            return [replace(plain, channels_last=True), plain]
        has_cudnn_attention = self.peer_device.startswith("cuda") and work.precision == "bf16"
        if work.name in ("gpt2", "attention") and has_cudnn_attention:
            return [replace(plain, cudnn_attention=True), plain]
        return [plain]

    def peer_time(self, work: Work, setup: Setup) -> float:
        """PyTorch's seconds for one call."""
        key = repr((work, setup))
        if key not in self.peer_times:
            self.peer_times[key] = self.call(partial(peer.time_work, work, setup))
        return self.peer_times[key]

    def best_setup(self, work: Work, timer: Callable[[Work, Setup], float]) -> tuple[float, Setup]:
        """The shortest time of any setup, with that setup. It fails only if they all do."""
        outcomes = [(attempt(partial(timer, work, setup)), setup) for setup in self.setups(work)]
        times = [(time, setup) for time, setup in outcomes if not isinstance(time, Failure)]
        if not times:
            raise Failure(outcomes[-1][0])
        for outcome, setup in outcomes:
            if isinstance(outcome, Failure):
                print(f"PyTorch's {work.name} failed with {setup}: {outcome}", file=sys.stderr)
        return min(times, key=lambda pair: pair[0])

    def eager_time(self, work: Work) -> float:
        return self.best_setup(work, self.peer_time)[0]

    def compiled_time(self, work: Work) -> float:
        """The time under `torch.compile`, with the setup that was fastest eagerly."""
        _, setup = self.best_setup(work, self.peer_time)
        return self.peer_time(work, replace(setup, compile_mode=self.compile_mode))

    def fill_compile_cache(self, work: Work) -> None:
        """Compiles the likeliest setup. Other work shares the device, so its time is ignored."""
        setup = replace(self.setups(work)[0], compile_mode=self.compile_mode, seconds=0)
        self.call(partial(peer.time_work, work, setup))


def attempt(measure: Callable[[], T]) -> T | Failure:
    """Returns a failure in place of raising it, so that the other side is still measured."""
    try:
        return measure()
    except Failure as failure:
        return failure
