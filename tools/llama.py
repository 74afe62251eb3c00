"""Writes a tiny random Llama, and PyTorch's logits for it and SmolLM2, for `examples/tests`.

It needs transformers, as well as what the benchmark installs. Run it from the repository's root:

    bench/.venv/bin/python tools/llama.py
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

FOLDER = Path("examples/tests/llama")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The river rises in the hills to the north, and flows past three towns, a ruined mill and"
    " a long stone bridge before it reaches the sea at the end of its journey."
)
# To keep the file small, only every STEPth of SmolLM2's logits is stored.
STEP = 256

torch.set_grad_enabled(False)
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=23,
    hidden_size=24,
    intermediate_size=20,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    tie_word_embeddings=False,
)
tiny = LlamaForCausalLM(config).eval()
for name, parameter in tiny.named_parameters():
    parameter.normal_(1.0 if "norm" in name else 0.0, 0.3)
tiny.save_pretrained(FOLDER)
(FOLDER / "generation_config.json").unlink()
tiny_tokens = torch.randint(config.vocab_size, (2, 9))

smol = LlamaForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
smol_tokens = AutoTokenizer.from_pretrained(SMOL)(TEXT, return_tensors="pt").input_ids[:, :32]
found = {
    "tiny_tokens": tiny_tokens,
    "tiny_logits": tiny(tiny_tokens).logits,
    "smol_tokens": smol_tokens.contiguous(),
    "smol_logits": smol(smol_tokens).logits[..., ::STEP].contiguous(),
}
save_file(found, FOLDER / "expected.safetensors")
for file in FOLDER.iterdir():
    file.chmod(0o644)
