"""Decoding a Llama model with llama.cpp, which pip builds for this processor."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from models import kept
from safetensors.torch import load_file
from torch import Tensor
from workloads import Work

VOCABULARY = 49_152


def write_gguf(model: str, bits: int, path: Path) -> None:
    import gguf

    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    layers, width = config["num_hidden_layers"], config["hidden_size"]
    features = width // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    narrow = {16: gguf.GGMLQuantizationType.F16, 8: gguf.GGMLQuantizationType.Q8_0}[bits]
    for name, weights in load_file(hf_hub_download(model, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its rotation pairs neighbouring features, and not one from each half of a head.
            weights = weights.view(-1, 2, features // 2, width).transpose(1, 2).flatten(0, 2)
        kind = narrow if weights.dim() == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(weights.float().numpy(), kind)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def model_file(work: Work) -> Path:
    name = f"{Path(work['model']).name}-{work['bits']}"
    return kept(name, lambda path: write_gguf(work["model"], work["bits"], path), ".gguf")


def decode(work: Work, inputs: dict[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
    """Feeds the tokens one at a time from an empty cache, as `llama-bench` does."""
    import llama_cpp
    from llama_cpp import _internals, _logger

    _logger.set_verbose(False)
    llama_cpp.llama_backend_init()
    weights = _internals.LlamaModel(
        path_model=work["file"], params=llama_cpp.llama_model_default_params(), verbose=False
    )
    options = llama_cpp.llama_context_default_params()
    options.n_ctx, options.flash_attn_type = 256, int(work["has_flash_attention"])
    options.n_threads = options.n_threads_batch = torch.get_num_threads()
    context = _internals.LlamaContext(model=weights, params=options, verbose=False)
    tokens = [(llama_cpp.llama_token * 1)(token) for token in inputs["tokens"].tolist()]

    def step() -> dict[str, Tensor]:
        context.kv_cache_clear()
        for token in tokens:
            if llama_cpp.llama_decode(context.ctx, llama_cpp.llama_batch_get_one(token, 1)):
                raise RuntimeError("llama.cpp could not decode a token")
        logits = np.ctypeslib.as_array(context.get_logits(), [VOCABULARY])
        return {"logits": torch.from_numpy(logits.copy())}

    return step
