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
from arena import Arena, Timing, ratio, take_turns
from workloads import LAYOUTS, RUNTIMES, Row, Work

Table = Iterator[list[str]]
MANY_THREADS = 16


def duration(seconds: float) -> str:
    if seconds < 1e-5:
        return f"{seconds * 1e9:.0f} ns"
    return f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"


def medians(times: list[list[float]]) -> list[str]:
    return [duration(median(rounds)) for rounds in times]


def verdict(timing: Timing) -> list[str]:
    return [f"**{ratio(*timing.best()):.2f}×**", f"{timing.error:.0e}"]


class Report:
    """Each table is a method that yields its heading, and then its rows."""

    def __init__(self, arena: Arena, options: argparse.Namespace) -> None:
        self.arena, self.options = arena, options
        self.ours = arena.ours[0]
        self.peak: float = max(self.ours.ask("peak")["operations"] for _ in range(100))

    def chosen(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if re.search(self.options.only, row.name)]

    def share(self, row: Row, seconds: float) -> str:
        return f"{row.operations / seconds / self.peak:.0%}" if row.operations else ""

    def compare(self, row: Row, length: float = 1) -> Timing:
        """`length` scales the least length of a turn."""
        return self.arena.compare(row, self.options.rounds, length * self.options.seconds)

    def among_ours(self, row: Row, variants: list[Work]) -> list[list[float]]:
        """Our own times for two variants of a row."""
        row = self.arena.prepare(row)
        for worker, variant in zip(self.arena.ours, variants, strict=True):
            self.arena.load(worker, row.work | variant)
        return take_turns(self.arena.ours, self.options.rounds, self.options.seconds)

    def against(self, peer: str, rows: list[Row], subject: str = "Model") -> Table:
        yield [subject, peer, "Ours", "Ratio", "Difference"]
        for row in self.chosen(rows):
            timing = self.compare(row, 4)
            yield [row.name, *medians(timing.best()), *verdict(timing)]

    def against_runtimes(self, rows: list[Row]) -> Table:
        yield ["Model", *RUNTIMES, "Ours", "Ratio", "Difference"]
        for row in self.chosen(rows):
            timing = self.compare(row, 4)
            times = [*timing.peer.values(), *timing.ours.values()]
            yield [row.name, *medians(times), *verdict(timing)]

    def peers(self) -> Table:
        yield ["Work", "Peer", "Ours", "Ratio", "Difference", "Of peak", "Ours from planar"]
        for row in self.chosen(workloads.main_rows()):
            timing = self.compare(row)
            planar = duration(median(timing.ours["planar"])) if row.ours == LAYOUTS else ""
            share = self.share(row, median(timing.best()[1]))
            yield [row.name, *medians(timing.best()), *verdict(timing), share, planar]

    def research(self) -> Table:
        from research import ROWS

        return self.against("PyTorch", ROWS, "Work")

    def inference(self) -> Table:
        return self.against_runtimes(workloads.inference_rows())

    def quantized(self) -> Table:
        return self.against_runtimes(workloads.quantized_rows())

    def published(self) -> Table:
        return self.against("ONNX Runtime", workloads.published_rows())

    def decoding(self) -> Table:
        return self.against("llama.cpp", workloads.decoding_rows(), "One token")

    def bf16(self) -> Table:
        """The peers are only timed on a processor that has bf16 products."""
        yield ["Work", "Ours in f32", "Ours in bf16", "Ratio", "Peer in bf16", "Ratio"]
        for row in self.chosen(workloads.bf16_rows()):
            times = self.among_ours(row, [{}, {"is_bf16": True}])
            cells = [row.name, *medians(times), f"{ratio(*times):.2f}×"]
            if "bf16" in self.ours.description:
                narrow = replace(row, work=row.work | {"is_bf16": True}, tolerance=2e-1)
                timing = self.compare(narrow, 4)
                yield [*cells, medians(timing.best())[0], verdict(timing)[0]]
            else:
                yield [*cells, "", ""]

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
        for row in self.chosen(workloads.training_rows() + workloads.language_rows()):
            times = self.among_ours(row, [{}, {"is_compiled": True}])
            yield [row.name, *medians(times), f"{ratio(*times):.2f}×"]

    def varying(self) -> Table:
        yield ["SmolLM2-135M", "Eager", "Compiled", "Ratio", "Compilations"]
        for job, name in {"lengths": "Lengths 1 to 50", "decoding": "200 decoding steps"}.items():
            # The first round packs the weights, which both sides then share.
            _, *replies = (
                self.ours.ask("varying", model=workloads.SMOL, job=job)
                for _ in range(1 + self.options.rounds)
            )
            times = [[reply["seconds"][side] for reply in replies] for side in (0, 1)]
            yield [name, *medians(times), f"{ratio(*times):.2f}×", str(replies[-1]["compilations"])]

    def shapes(self) -> Table:
        yield ["100 random layers", "Geometric mean", "Least", "Greatest", "The least is"]
        for name, gradients in [("Forward", False), ("Both", True)]:
            ratios = {}
            layers = workloads.random_layers(self.options.seed)
            for row in self.chosen([layer.row(gradients) for layer in layers]):
                timing = self.compare(row, 1 / 4)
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
            self.arena.prepare(row)
            peaks = [min(self.growth(row, side, x) for x in LAYOUTS) for side in ("peer", "ours")]
            yield [row.name, *(f"{peak / 2**20:.0f} MiB" for peak in peaks)]

    def growth(self, row: Row, side: str, layout: str) -> int:
        """What a few steps add to the memory of a process that has already started up."""
        worker = self.arena.start(side)
        before = worker.peak_bytes()
        self.arena.load(worker, row.work | LAYOUTS[layout])
        take_turns([worker], 2, self.options.seconds)
        peak = worker.peak_bytes()
        worker.close()
        return peak - before

    def threads(self) -> Table:
        yield ["Scaling", "1 thread", f"{self.arena.threads} threads", "Ratio"]
        workers = [self.arena.start("ours", 1), self.ours]
        for row in self.chosen(workloads.training_rows()):
            self.arena.prepare(row)
            for worker in workers:
                self.arena.load(worker, row.work)
            times = take_turns(workers, self.options.rounds, self.options.seconds)
            yield [row.name, *medians(times), f"{ratio(*times):.2f}×"]

    def cores(self) -> Table:
        """How the work is cut up for many threads, from the time of each task on one."""
        yield [f"On {MANY_THREADS} threads", "Serial", "Even", "Extra work", "Loops", "At most"]
        rows = workloads.training_rows() + workloads.language_rows() + workloads.inference_rows()
        alone, divided = self.arena.start("ours", 1), self.arena.start("ours", MANY_THREADS)
        for row in self.chosen(rows + workloads.quantized_rows() + workloads.decoding_rows()):
            row = self.arena.prepare(row)
            for worker in (alone, divided):
                self.arena.load(worker, row.work)
            # The first two runs compile the model and pack its weights.
            runs = [
                [alone.ask("divide", threads=1), divided.ask("divide", threads=MANY_THREADS)]
                for _ in range(2 + self.options.rounds)
            ]
            one, many = (
                min(side, key=lambda run: run["seconds"]) for side in zip(*runs[2:], strict=True)
            )
            serial = many["seconds"] - many["shared"]
            yield [
                row.name,
                f"{serial / many['seconds']:.1%}",
                f"{many['shared'] / MANY_THREADS / many['longest']:.0%}",
                f"{many['seconds'] / one['seconds'] - 1:.0%}",
                f"{many['loops'] // row.work.get('repeats', 1):,}",
                f"{one['seconds'] / (serial + many['longest']):.1f}×",
            ]

    def subnormals(self) -> Table:
        yield ["Our time", "Ordinary weights", "Weights near 1e-40"]
        for row in self.chosen(workloads.convolution_rows()[:1]):
            for worker, scale in zip(self.arena.ours, [1, 1e-40], strict=True):
                self.arena.prepare(replace(row, work=row.work | {"weight_scale": scale}))
                self.arena.load(worker, row.work | LAYOUTS["channels_last"])
            times = take_turns(self.arena.ours, self.options.rounds, self.options.seconds)
            yield [row.name, *medians(times)]

    def algorithms(self) -> Table:
        yield ["Work", "Chosen", "Over tuned", "Plain GEMM", "Best", "Ratio", "Of peak"]
        for row in self.chosen(workloads.convolution_rows() + workloads.classic_rows()):
            self.arena.prepare(row)
            self.arena.load(self.ours, row.work | LAYOUTS["channels_last"])
            passes = self.ours.ask("algorithms")["passes"]
            best = sum(min(each["times"].values()) for each in passes)
            gemm = sum(each["times"]["gemm"] for each in passes)
            chosen = sum(each["times"].get(each["default"], float("inf")) for each in passes)
            names = ", ".join(dict.fromkeys(each["default"] for each in passes))
            cells = [row.name, names, f"+{chosen / best - 1:.0%}", duration(gemm), duration(best)]
            yield [*cells, f"{gemm / best:.1f}×", self.share(row, best)]


TABLES = [
    "peers",
    "research",
    "inference",
    "quantized",
    "published",
    "decoding",
    "bf16",
    "compiling",
    "compiled",
    "varying",
    "shapes",
    "memory",
    "threads",
    "cores",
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
        sides = "; ".join(workers[0].description for workers in (arena.ours, arena.peers))
        print(f"{sides}. The FMA peak is {report.peak / 1e9:.0f} GFLOP/s.")
        for table in (getattr(report, name)() for name in options.tables):
            heading = next(table)
            print(f"\n| {' | '.join(heading)} |\n|---|{'--:|' * (len(heading) - 1)}")
            for cells in table:
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
