"""What a row found, and its line in the table."""

from dataclasses import dataclass
from enum import StrEnum

HEADER = "| Row | Overdub | Against | Target | Verdict | Seconds |\n|---|---|---|---|---|--:|"


class Verdict(StrEnum):
    NO_TARGET = ""
    PASSED = "passed"
    # It ran, but fell short of its target.
    MISSED = "MISSED"
    # One side crashed, hung or gave a wrong result.
    FAILED = "FAILED"
    # The machine lacks the device or the cores for it.
    SKIPPED = "skipped"
    OUT_OF_TIME = "NOT RUN"

    def is_success(self) -> bool:
        return self in (Verdict.NO_TARGET, Verdict.PASSED, Verdict.SKIPPED)


@dataclass
class Result:
    ours: str
    against: str = ""
    target: str = ""
    verdict: Verdict = Verdict.NO_TARGET

    def line(self, name: str, seconds: float) -> str:
        cells = [name, self.ours, self.against, self.target, self.verdict, f"{seconds:.0f}"]
        return "| " + " | ".join(cell.replace("|", "/") for cell in cells) + " |"
