"""Writes peft's losses and gradients for the two models of `tools/llama.py`, for `examples/tests`.

It needs peft, as well as what the benchmark installs. Run it from the repository's root:

    bench/.venv/bin/python tools/lora.py
"""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import LlamaForCausalLM

FOLDER = Path("examples/tests/llama")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# To keep the file small, only every STEPth number of SmolLM2's gradient is stored.
STEP = 97


def loss_and_gradient(model: nn.Module, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient is one vector, with the adapters in the order of their names."""
    loss = model(tokens, labels=tokens).loss
    trained = [weight for _, weight in sorted(model.named_parameters()) if weight.requires_grad]
    return loss.detach(), torch.cat([g.flatten() for g in torch.autograd.grad(loss, trained)])


torch.manual_seed(0)
given, found = load_file(FOLDER / "expected.safetensors"), dict[str, Tensor]()

# Both matrices of these adapters are random, as they are after training.
config = LoraConfig(
    r=2, lora_alpha=3, target_modules=["k_proj", "down_proj"], init_lora_weights=False
)
tiny = get_peft_model(LlamaForCausalLM.from_pretrained(FOLDER), config)
save_file(get_peft_model_state_dict(tiny), FOLDER / "adapter_model.safetensors")
found["tiny_loss"], found["tiny_gradient"] = loss_and_gradient(tiny, given["tiny_tokens"])
found["tiny_logits"] = tiny.merge_and_unload()(given["tiny_tokens"]).logits.detach()

# The first step with peft's defaults. Each A is from a formula that the test repeats.
smol = get_peft_model(LlamaForCausalLM.from_pretrained(SMOL, dtype=torch.float32), LoraConfig())
for name, weight in smol.named_parameters():
    if "lora_A" in name:
        weight.data = ((torch.arange(weight.numel()) ** 2 % 101 - 50) / 1200).view(weight.shape)
found["smol_loss"], gradient = loss_and_gradient(smol, given["smol_tokens"])
found["smol_gradient"] = gradient[::STEP].contiguous()

save_file(found, FOLDER / "peft.safetensors")
for file in FOLDER.iterdir():
    file.chmod(0o644)
