"""Compares Overdub with its peers, and prints the tables of docs/performance.md."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from statistics import geometric_mean, median

import workloads
from arena import Arena, ratio, take_turns
from workloads import LAYOUTS, Row

Table = Iterator[list[str]]


def duration(seconds: float) -> str:
    if seconds < 1e-5:
        return f"{seconds * 1e9:.0f} ns"
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"


class Report:
    """Each table is a method that yields its heading, and then its rows."""

    def __init__(self, arena: Arena, options: argparse.Namespace) -> None:
        self.arena, self.options = arena, options
        self.ours = arena.workers["ours", "channels_last"]
        self.peak: float = max(self.ours.ask("peak")["operations"] for _ in range(100))

    def chosen(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if re.search(self.options.only, row.name)]

    def share(self, row: Row, seconds: float) -> str:
        return f"{row.operations / seconds / self.peak:.0%}" if row.operations else ""

    def peers(self) -> Table:
        yield ["Work", "Peer", "Ours", "Ratio", "Of peak", "Ours from planar", "Difference"]
        for row in self.chosen(workloads.main_rows()):
            timing = self.arena.compare(row, self.options.rounds, self.options.seconds)
            peer, ours = map(median, timing.best())
            name = row.name if row.peer == "PyTorch" else f"{row.name}, against {row.peer}"
            planar = duration(median(timing.ours["planar"])) if len(row.layouts) > 1 else ""
            cells = [name, duration(peer), duration(ours), f"**{ratio(*timing.best()):.2f}×**"]
            yield [*cells, self.share(row, ours), planar, f"{timing.error:.0e}"]

    def inference(self) -> Table:
        runtimes = ["ONNX Runtime", "OpenVINO"]
        yield ["Model", *runtimes, "Ours", "Ratio", "Difference"]
        peers = [self.arena.workers["peer", layout] for layout in LAYOUTS]
        for row in self.chosen(workloads.inference_rows()):
            work = row.work | peers[0].ask("model", name=row.work["model"])
            self.arena.make_inputs(row)
            for worker, side in zip([*peers, self.ours], [*runtimes, "ours"], strict=True):
                self.arena.load(worker, replace(row, work=work | {"runtime": side}), "planar", side)
            error = self.arena.check(row, "ours", runtimes[0])
            *theirs, ours = take_turns(
                [*peers, self.ours], self.options.rounds, 4 * self.options.seconds
            )
            times = [duration(median(side)) for side in [*theirs, ours]]
            yield [
                row.name,
                *times,
                f"**{ratio(min(theirs, key=median), ours):.2f}×**",
                f"{error:.0e}",
            ]

    def published(self) -> Table:
        yield ["Model", "ONNX Runtime", "Ours", "Ratio", "Difference"]
        peer = self.arena.workers["peer", "planar"]
        for row in self.chosen(workloads.published_rows()):
            work = row.work | peer.ask("published", name=row.name, inputs=self.arena.inputs)
            for worker, side in [(peer, "ONNX Runtime"), (self.ours, "ours")]:
                self.arena.load(worker, replace(row, work=work | {"runtime": side}), "planar", side)
            error = self.arena.check(row, "ours", "ONNX Runtime")
            times = take_turns([peer, self.ours], self.options.rounds, 4 * self.options.seconds)
            durations = [duration(median(side)) for side in times]
            yield [row.name, *durations, f"**{ratio(*times):.2f}×**", f"{error:.0e}"]

    def compiling(self) -> Table:
        yield ["Compiling", "1,000 ops", "10,000 ops", "Ratio"]
        for shape in ["deep", "wide", "gradient"]:
            few, many = zip(
                *(
                    [
                        self.ours.ask("compile", shape=shape, ops=ops)["seconds"]
                        for ops in (1000, 10_000)
                    ]
                    for _ in range(self.options.rounds)
                ),
                strict=True,
            )
            yield [
                shape.capitalize(),
                *(duration(median(x)) for x in (few, many)),
                f"{ratio([*many], [*few]):.1f}×",
            ]

    def compiled(self) -> Table:
        yield ["Our time", "Eager", "Compiled", "Ratio"]
        workers = [self.ours, self.arena.workers["ours", "planar"]]
        for row in self.chosen(workloads.training_rows() + workloads.language_rows()):
            self.arena.make_inputs(row)
            for worker, compiled in zip(workers, [False, True], strict=True):
                self.arena.load(
                    worker, replace(row, work=row.work | {"compiled": compiled}), "planar"
                )
            times = take_turns(workers, self.options.rounds, self.options.seconds)
            yield [row.name, *(duration(median(side)) for side in times), f"{ratio(*times):.2f}×"]

    def varying(self) -> Table:
        yield ["SmolLM2-135M", "Eager", "Compiled", "Ratio", "Compilations"]
        for job, name in {"lengths": "Lengths 1 to 50", "decoding": "200 decoding steps"}.items():
            # The first round packs the weights, which both sides then share.
            _, *replies = (
                self.ours.ask("varying", model=workloads.SMOL, job=job)
                for _ in range(1 + self.options.rounds)
            )
            times = [[reply["seconds"][side] for reply in replies] for side in (0, 1)]
            durations = [duration(median(side)) for side in times]
            yield [name, *durations, f"{ratio(*times):.2f}×", str(replies[-1]["compilations"])]

    def shapes(self) -> Table:
        yield ["100 random layers", "Geometric mean", "Least", "Greatest", "The least is"]
        for name, gradients in [("Forward", False), ("Both", True)]:
            ratios = {}
            layers = workloads.random_layers(self.options.seed)
            for row in self.chosen([layer.row(gradients) for layer in layers]):
                timing = self.arena.compare(row, self.options.rounds, self.options.seconds / 4)
                ratios[row.name] = ratio(*timing.best())
                ours = duration(median(timing.best()[1]))
                print(f"{ratios[row.name]:5.2f}× {ours:>9}  {row.name}", file=sys.stderr)
            if ratios:
                summary = [f(ratios.values()) for f in (geometric_mean, min, max)]
                worst = min(ratios, key=ratios.__getitem__).partition(":")[0]
                yield [name, *(f"{value:.2f}×" for value in summary), worst]

    def memory(self) -> Table:
        yield ["Peak memory", "PyTorch", "Ours"]
        for row in self.chosen(workloads.training_rows()):
            self.arena.make_inputs(row)
            peaks = [min(self.growth(row, side, x) for x in LAYOUTS) for side in ("peer", "ours")]
            yield [row.name, *(f"{peak / 2**20:.0f} MiB" for peak in peaks)]

    def growth(self, row: Row, side: str, layout: str) -> int:
        """What a few steps add to the memory of a process that has already started up."""
        worker = self.arena.start(side)
        before = worker.peak_bytes()
        self.arena.load(worker, row, layout)
        take_turns([worker], 2, self.options.seconds)
        peak = worker.peak_bytes()
        worker.close()
        return peak - before

    def threads(self) -> Table:
        yield ["Scaling", "1 thread", f"{self.arena.threads} threads", "Ratio"]
        workers = [self.arena.start("ours", 1), self.ours]
        for row in self.chosen(workloads.training_rows()):
            self.arena.make_inputs(row)
            for worker in workers:
                self.arena.load(worker, row, "planar")
            one, many = take_turns(workers, self.options.rounds, self.options.seconds)
            yield [
                row.name,
                *(duration(median(x)) for x in (one, many)),
                f"{ratio(one, many):.2f}×",
            ]

    def subnormals(self) -> Table:
        yield ["Our time", "Ordinary weights", "Weights near 1e-40"]
        workers = [self.ours, self.arena.workers["ours", "planar"]]
        for row in self.chosen(workloads.convolution_rows()[:1]):
            for worker, scale in zip(workers, [1, 1e-40], strict=True):
                self.arena.make_inputs(replace(row, work=row.work | {"weight_scale": scale}))
                self.arena.load(worker, row, "channels_last")
            times = take_turns(workers, self.options.rounds, self.options.seconds)
            yield [row.name, *(duration(median(side)) for side in times)]

    def algorithms(self) -> Table:
        yield ["Work", "Chosen", "Over tuned", "Plain GEMM", "Best", "Ratio", "Of peak"]
        for row in self.chosen(workloads.convolution_rows() + workloads.classic_rows()):
            self.arena.make_inputs(row)
            self.arena.load(self.ours, row, "channels_last")
            passes = self.ours.ask("algorithms")["passes"]
            best = sum(min(each["times"].values()) for each in passes)
            gemm = sum(each["times"]["gemm"] for each in passes)
            chosen = sum(each["times"].get(each["default"], float("inf")) for each in passes)
            names = ", ".join(dict.fromkeys(each["default"] for each in passes))
            cells = [row.name, names, f"+{chosen / best - 1:.0%}", duration(gemm), duration(best)]
            yield [*cells, f"{gemm / best:.1f}×", self.share(row, best)]


TABLES = [
    "peers",
    "inference",
    "published",
    "compiling",
    "compiled",
    "varying",
    "shapes",
    "memory",
    "threads",
    "subnormals",
    "algorithms",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("--worker", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--only", default="", metavar="REGEX", help="the rows to run, by name")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for every side")
    parser.add_argument("--rounds", type=int, default=11, help="turns that each side takes")
    parser.add_argument("--seconds", type=float, default=0.03, help="the least length of a turn")
    parser.add_argument("--seed", type=int, default=0, help="of the random layers")
    options = parser.parse_args()

    with ExitStack() as stack:
        arena = Arena(stack, options.worker, options.threads)
        report = Report(arena, options)
        sides = "; ".join(arena.workers[side, "planar"].description for side in ("ours", "peer"))
        print(f"{sides}. The FMA peak is {report.peak / 1e9:.0f} GFLOP/s.")
        for table in (getattr(report, name)() for name in options.tables):
            heading = next(table)
            print(f"\n| {' | '.join(heading)} |\n|---|{'--:|' * (len(heading) - 1)}")
            for cells in table:
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
