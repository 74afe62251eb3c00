"""Checks the `overdub` command on real hardware, times it beside PyTorch, and prints one table.

It needs only that binary and PyTorch. docs/hardware.md describes the rows. The exit status is 1 if
a row fails, misses its target, or isn't reached in time.
"""

import argparse
import os
import signal
import sys
import tempfile
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from hardware_suite.processes import Supervisor
from hardware_suite.results import Verdict
from hardware_suite.rows import OP_LIMIT, TINY, Row, Scale, all_rows
from hardware_suite.schedule import Schedule
from hardware_suite.sides import Sides


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("binary", type=Path, nargs="?", help="a release build of the command")
    add("rows", nargs="*", help="names of rows, groups such as op, or patterns such as '*gpt2*'")
    add("--list", action="store_true", help="only print the rows' names")
    add("--device", default="cuda:0", help="as both sides name it (default: %(default)s)")
    add("--wgpu-device", default="wgpu:0", help="for the wgpu rows (default: %(default)s)")
    add("--batch", type=int, help=f"the images in a batch (default: {Scale().batch})")
    add("--sequences", type=int, help=f"GPT-2's batch (default: {Scale().gpt2['batch']})")
    add("--tiny", action="store_true", help="tiny sizes and short timings, to try the script")
    add("--compile-mode", default="reduce-overhead", help="torch.compile's (default: %(default)s)")
    add("--limit", type=float, help="the most seconds for one process (default: by the row)")
    add("--minutes", type=float, default=8, help="the limit on all of it (default: %(default)s)")
    return parser


def matches(row: Row, pattern: str) -> bool:
    return fnmatchcase(row.name, pattern) or fnmatchcase(row.name, f"{pattern}/*")


def choose_rows(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Row]:
    scale = TINY if options.tiny else Scale()
    gpt2 = scale.gpt2 | {"batch": options.sequences or scale.gpt2["batch"]}
    scale = replace(scale, batch=options.batch or scale.batch, gpt2=gpt2)
    rows, patterns = list(all_rows(scale, options.wgpu_device)), options.rows or ["*"]
    for pattern in patterns:
        if not any(matches(row, pattern) for row in rows):
            parser.error(f"no row matches {pattern}; --list shows their names")
    return [row for row in rows if any(matches(row, pattern) for pattern in patterns)]


def summarize(verdicts: dict[str, Verdict]) -> None:
    """Names the rows that need attention, in a form that can be given back to the script."""
    for verdict in (Verdict.SKIPPED, Verdict.OUT_OF_TIME, Verdict.MISSED, Verdict.FAILED):
        if names := [name for name, found in verdicts.items() if found == verdict]:
            print(f"\n{verdict}:", *names)


def main() -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args()
    rows = choose_rows(parser, options)
    if options.list:
        print(*(row.name for row in rows), sep="\n")
        return 0
    if not options.binary or not options.binary.is_file() or not os.access(options.binary, os.X_OK):
        parser.error("give the path of the overdub binary")
    # Exiting by an exception ends the children and deletes the folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    supervisor = Supervisor(60 * options.minutes)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        sides = Sides(
            supervisor,
            options.binary.resolve(),
            Path(folder),
            device=options.device,
            peer_device=options.device,
            compile_mode=options.compile_mode,
            seconds=0.1 if options.tiny else 2,
            limit=options.limit or OP_LIMIT,
        )
        try:
            verdicts = Schedule(sides, rows, options.limit).run()
        finally:
            supervisor.stop()
    summarize(verdicts)
    return int(not all(verdict.is_success() for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
