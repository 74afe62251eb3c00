"""Rotary embeddings, the blocks of decoders, and low-rank adapters."""

from collections.abc import Callable

import torch
from cases import FIXTURES, any_, case
from layers import layer
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as f
from torch.nn.attention import SDPBackend, sdpa_kernel


def rotated(x: Tensor, positions: Tensor, features: int, is_interleaved: bool = False) -> Tensor:
    """Each pair as a complex number, times `exp(i × angle)`, with a base of 100."""
    half = features // 2
    angles = positions[..., None, :, None] * 100 ** (-torch.arange(half).double() / half)
    turned, rest = x[..., :features], x[..., features:]
    members = (turned[..., ::2], turned[..., 1::2]) if is_interleaved else turned.chunk(2, -1)
    product = torch.complex(*members) * torch.exp(1j * angles)
    pairs = torch.stack([product.real, product.imag], -1 if is_interleaved else -2)
    return torch.cat([pairs.flatten(-2), rest], -1)


def rotary() -> None:
    case("rotary", lambda x: rotated(x, torch.arange(5, 8), 6), any_(2, 2, 3, 6))
    positions = torch.tensor([[0, 1, 2], [9, 4, 4]])
    case("rotary_partial", lambda x, at: rotated(x, at, 4), any_(2, 2, 3, 7), positions)
    case("rotary_interleaved", lambda x, at: rotated(x, at, 4, True), any_(2, 2, 3, 6), any_(3))


def llama_block(x: Tensor, seen: Tensor, *weights: Tensor) -> Tensor:
    """Four query heads and two key heads of four features. The weights are in order of name."""
    first_norm, down, gate, up, second_norm, k, o, q, v = weights
    normalized, positions = f.rms_norm(x, [3], first_norm, 1e-6), torch.arange(x.shape[1])
    query, key, value = (
        (normalized @ w.T).unflatten(2, (-1, 4)).transpose(1, 2) for w in (q, k, v)
    )
    mask = (positions[:, None] >= positions) & seen[:, None, None]
    query, key = rotated(query, positions, 4), rotated(key, positions, 4)
    mixed = f.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    x = x + mixed.transpose(1, 2).flatten(2) @ o.T
    normalized = f.rms_norm(x, [3], second_norm, 1e-6)
    return x + (f.silu(normalized @ gate.T) * (normalized @ up.T)) @ down.T


def blocks() -> None:
    def masked(block: Callable[..., Tensor], x: Tensor, memory: Tensor, seen: Tensor) -> Tensor:
        return block(x, memory, torch.ones(3, 3).triu(1) > 0, memory_key_padding_mask=~seen)

    seen = torch.arange(5) < torch.tensor([[3], [5]])
    block = nn.TransformerDecoderLayer(4, 2, 6, 0, batch_first=True)
    layer("TransformerDecoderBlock", block, lambda m, *x: m(*x), any_(2, 3, 4), any_(2, 5, 4))
    save_file(block.float().state_dict(), FIXTURES / "pytorch_decoder.safetensors")
    block = nn.TransformerDecoderLayer(4, 2, 6, 0, "gelu", batch_first=True, norm_first=True)
    layer("TransformerDecoderBlock_cached", block, masked, any_(2, 3, 4), any_(2, 5, 4), seen)

    seen = torch.tensor([[True, True, True], [True, False, True]])
    shapes = [(3,), (3, 5), (5, 3), (5, 3), (3,), (8, 3), (3, 16), (16, 3), (8, 3)]
    case("LlamaBlock", llama_block, any_(2, 3, 3), seen, *(any_(*shape) / 2 for shape in shapes))


def adapted(x: Tensor, bias: Tensor, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """Equation 3 of "LoRA: Low-Rank Adaptation of Large Language Models", with an alpha of 3."""
    return f.linear(x, weight, bias) + 3 / 2 * x @ a.T @ b.T


def record() -> None:
    rotary()
    with sdpa_kernel(SDPBackend.MATH):
        blocks()
    for name in ("lora", "lora_merged"):
        case(name, adapted, any_(2, 2, 3), any_(4), any_(2, 3) / 2, any_(4, 2) / 2, any_(4, 3))
