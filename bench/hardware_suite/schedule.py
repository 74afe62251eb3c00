"""Runs the chosen rows, and prints each one's line as soon as it is known."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import groupby

from . import peer
from .processes import Failure
from .results import HEADER, Result, Verdict
from .rows import Row
from .sides import Sides, attempt


class Schedule:
    def __init__(self, sides: Sides, rows: list[Row], limit: float | None) -> None:
        """A `limit` replaces each row's own limit on the seconds of one process."""
        self.sides, self.rows, self.limit = sides, rows, limit
        self.unusable: dict[str, str] = {}
        self.verdicts: dict[str, Verdict] = {}

    def run(self) -> dict[str, Verdict]:
        self.introduce_devices()
        print(f"\n{HEADER}", flush=True)
        for is_timed, rows in groupby(self.rows, lambda row: row.is_timed):
            if is_timed:
                for row in rows:
                    self.report(row)
            else:
                self.report_together(list(rows))
        return self.verdicts

    def introduce_devices(self) -> None:
        """Prints what each side runs on, and notes the devices that can't be used."""
        print(attempt(lambda: self.sides.call(partial(peer.describe, self.sides.peer_device))))
        for name in dict.fromkeys(self.sides_for(row).device for row in self.rows):
            try:
                [device] = replace(self.sides, device=name).result("devices")
                print(f"Overdub on {device['description']}")
            except Failure as failure:
                print(f"Overdub can't use {name}: {failure}")
                self.unusable[name] = f"{name} can't be used"

    def sides_for(self, row: Row) -> Sides:
        device = row.device or self.sides.device
        peer_device = "cpu" if device == "cpu" else self.sides.peer_device
        limit = self.limit or row.limit
        return replace(
            self.sides, device=device, peer_device=peer_device, threads=row.threads, limit=limit
        )

    def report_together(self, rows: list[Row]) -> None:
        """Runs untimed rows side by side, and meanwhile prepares the later rows on their device."""
        later = [
            row
            for row in self.rows
            if row.device == rows[0].device and self.obstacle(row) is None and row.prepare
        ]
        jobs = [partial(self.report, row) for row in rows]
        jobs += [partial(self.prepare, row) for row in later]
        pool = ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1))
        try:
            for job in [pool.submit(job) for job in jobs]:
                job.result()
        finally:
            # After Ctrl-C, the jobs can't end until the supervisor has stopped their processes.
            pool.shutdown(wait=False, cancel_futures=True)

    def prepare(self, row: Row) -> None:
        """If this fails, the row does the work itself and reports the failure."""
        if row.prepare:
            attempt(partial(row.prepare, self.sides_for(row)))

    def obstacle(self, row: Row) -> Result | None:
        """The result of a row that can't be run, or None if it can."""
        if reason := self.unusable.get(self.sides_for(row).device):
            # The device that the script was given must work, but wgpu's is optional.
            return Result(reason, verdict=Verdict.SKIPPED if row.device else Verdict.FAILED)
        if row.threads and row.threads > (os.cpu_count() or 1):
            return Result("too few CPUs", verdict=Verdict.SKIPPED)
        if self.sides.supervisor.is_out_of_time():
            return Result("", verdict=Verdict.OUT_OF_TIME)
        return None

    def report(self, row: Row) -> None:
        start = time.monotonic()
        try:
            result = self.obstacle(row) or row.measure(self.sides_for(row))
        except Exception as error:
            # Even output that this script can't parse must not cost the other rows.
            reason = str(error) if isinstance(error, Failure) else repr(error)
            result = Result(reason, verdict=Verdict.FAILED)
        if result.verdict == Verdict.FAILED and self.sides.supervisor.is_out_of_time():
            result.verdict = Verdict.OUT_OF_TIME
        self.verdicts[row.name] = result.verdict
        # The summary names the rows that never started, in far less room.
        if result.verdict != Verdict.SKIPPED and (result.ours or result.against):
            sys.stdout.write(result.line(row.name, time.monotonic() - start) + "\n")
            sys.stdout.flush()
