"""Writes PyTorch's values and gradients for every op, layer, loss and optimiser.

Run it from the repository's root, in the benchmark's environment:

    bench/.venv/bin/python tools/oracle [FAMILY…]

A family is a module here, and has a file of its own with a seed of its own, so a new case changes
no other family's values.

Case NAME has the tensors `NAME/input0`…, `NAME/output` and, if it is differentiable,
`NAME/weights`, the gradients `NAME/first0`… of `sum((output² + output) * weights)`, and the
gradients `NAME/second0`… of the sum of their squares. All floats are f64.
"""

import importlib
import sys
from pathlib import Path

import torch
from cases import FIXTURES, tensors
from safetensors.torch import save_file

modules = {path.stem for path in Path(__file__).parent.glob("*.py")}
for family in sys.argv[1:] or sorted(modules - {"__main__", "cases"}):
    torch.manual_seed(0)
    tensors.clear()
    importlib.import_module(family).record()
    save_file(tensors, FIXTURES / "oracle" / f"{family}.safetensors")
for fixture in FIXTURES.rglob("*.safetensors"):
    fixture.chmod(0o644)
