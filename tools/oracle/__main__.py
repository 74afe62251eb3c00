"""Writes PyTorch's values and gradients for every op, layer, loss and optimiser.

Run it from the repository's root, in the benchmark's environment:

    bench/.venv/bin/python tools/oracle

Case NAME has the tensors `NAME/input0`…, `NAME/output` and, if it is differentiable,
`NAME/weights`, the gradients `NAME/first0`… of `sum((output² + output) * weights)`, and the
gradients `NAME/second0`… of the sum of their squares. All floats are f64.
"""

import compiled
import functions
import layers
import tensors
import torch
import training
from cases import FIXTURES
from cases import tensors as recorded
from safetensors.torch import save_file

torch.manual_seed(0)
for module in (tensors, functions, layers, training, compiled):
    module.record()
save_file(recorded, FIXTURES / "oracle.safetensors")
for fixture in FIXTURES.iterdir():
    fixture.chmod(0o644)
