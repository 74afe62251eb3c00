"""Writes what timm's MobileNetV3s compute with seeded random weights, for `crates/networks/tests`.

The test makes the same weights, so only the logits are stored. Run it from the repository's root:

    bench/.venv/bin/python tools/mobilenet.py
"""

import json
from pathlib import Path

import timm
import torch

FIXTURE = Path("crates/networks/tests/fixtures/mobilenet.json")


def noise(like: torch.Tensor, seed: int) -> torch.Tensor:
    """From -1 to 1."""
    index = torch.arange(like.numel()) + 1000 * seed
    return (index * index % 65521 * index % 65521 / 32760 - 1).float().view(like.shape)


def seeded(name: str, like: torch.Tensor, seed: int) -> torch.Tensor:
    if like.dim() > 1:
        return noise(like, seed) * (4 / like[0].numel()) ** 0.5
    return noise(like, seed) * 0.2 + float(name.endswith(("weight", "running_var")))


found = {}
for size in ["small", "large"]:
    model = timm.create_model(f"mobilenetv3_{size}_100", num_classes=8).eval()
    tensors = sorted(item for item in model.state_dict().items() if item[1].is_floating_point())
    for seed, (name, tensor) in enumerate(tensors):
        tensor.copy_(seeded(name, tensor, seed))
    logits = model(noise(torch.empty(2, 3, 96, 64), 0) * torch.tensor([1, 9]).view(2, 1, 1, 1))
    shapes = {name: list(tensor.shape) for name, tensor in tensors}
    found[size] = {"logits": logits.flatten().tolist(), "shapes": shapes}
FIXTURE.write_text(json.dumps(found, separators=(",", ":")) + "\n")
