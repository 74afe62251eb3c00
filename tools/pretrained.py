"""Writes what PyTorch computes with three pretrained models, for `examples/tests`.

It needs timm and transformers, as well as what the benchmark installs. To keep the file small, only
every STEPth of GPT-2's logits is stored. Run it from the repository's root:

    bench/.venv/bin/python tools/pretrained.py [STEP]
"""

import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

FIXTURE = Path("examples/tests/pretrained.safetensors")
torch.set_grad_enabled(False)

images = (torch.arange(2 * 3 * 224 * 224).double() ** 1.5 / 9000).sin().float().view(2, 3, 224, 224)
found = {
    name: timm.create_model(f"{name}.a1_in1k", pretrained=True).eval()(images)
    for name in ["resnet18", "resnet50"]
}
gpt2 = "distilbert/distilgpt2"
tokens = AutoTokenizer.from_pretrained(gpt2)(
    "The capital of France is", return_tensors="pt"
).input_ids
model, step = AutoModelForCausalLM.from_pretrained(gpt2).eval(), int([*sys.argv, "16"][1])
found |= {"tokens": tokens[0], "gpt2": model(tokens).logits[0, :, ::step].contiguous()}
text = AutoTokenizer.from_pretrained(gpt2).decode(
    model.generate(tokens, max_new_tokens=20, do_sample=False)[0]
)
found["greedy_text"] = torch.tensor([*str(text).encode()], dtype=torch.uint8)
save_file(found, FIXTURE)
FIXTURE.chmod(0o644)
