"""What the benchmark measures. Both sides are sent the same description of each row."""

from dataclasses import dataclass, field
from typing import Any

Work = dict[str, Any]


@dataclass(frozen=True)
class Row:
    name: str
    work: Work
    peer: str = "PyTorch"
    # The most that ‖ours - theirs‖ / ‖theirs‖ may be, for each result.
    tolerance: float = 1e-4
    layouts: tuple[str, ...] = field(default=("planar", "channels_last"))


def main_rows() -> list[Row]:
    plain = ("planar",)
    # A value that rounds to the other side of a ReLU or a pooling tie moves a whole gradient term.
    kinks = 2e-2
    return [
        Row("Add two 4-element tensors", {"kind": "add", "repeats": 10_000}, layouts=plain),
        Row("GEMM, 1024³", {"kind": "gemm", "size": 1024}, peer="OpenBLAS", layouts=plain),
        Row(
            "Small CNN, training step, batch 128",
            {"kind": "train", "network": "small_cnn", "input": [128, 1, 28, 28], "classes": 10},
            tolerance=kinks,
        ),
    ]
