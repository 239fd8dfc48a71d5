"""The decoder, which is Hugging Face's Qwen3, and its loss on packed histories."""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Qwen3Config, Qwen3ForCausalLM

from tpurec.generative import DEPTH

_HEAD_DIM = 64
"""The engines have attention kernels for only a few sizes."""


def build_decoder(
    codebook_size: int, width: int, max_history: int, num_layers: int, dropout: float
) -> Qwen3ForCausalLM:
    """The token after all codes is never written, but the engines want one that ends a text."""
    heads, end = max(1, width // _HEAD_DIM), DEPTH * codebook_size
    config = Qwen3Config(
        vocab_size=end + 1,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=num_layers,
        num_attention_heads=heads,
        num_key_value_heads=heads,
        head_dim=_HEAD_DIM,
        max_position_embeddings=max(256, DEPTH * max_history + 64),  # engines keep some in reserve
        eos_token_id=end,
        pad_token_id=end,
    )
    decoder = Qwen3ForCausalLM(config)
    # Qwen3 has dropout only in attention, and would soon know a log by heart.
    branches = (
        own for layer in decoder.model.layers for own in (layer.self_attn.o_proj, layer.mlp)
    )
    for module in (decoder.model.embed_tokens, *branches):
        module.register_forward_hook(functools.partial(_drop, dropout))
    return decoder


def _drop(share: float, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return functional.dropout(output, share, module.training)


def decoder_loss(decoder: Qwen3ForCausalLM, tokens: Tensor, positions: Tensor) -> tuple[Tensor]:
    """The mean cross entropy of an item, over all that follow another.

    Args:
        tokens: [rows, length, 3]. A row may hold several histories.
        positions: [rows, length], which count from 0 in each history. Padding has 0.
    """
    is_target = (positions > 0)[:, :, None].expand_as(tokens).flatten(1)[:, 1:]
    positions = (DEPTH * positions[:, :, None] + torch.arange(DEPTH)).flatten(1)[:, :-1]
    tokens, places = tokens.flatten(1).long(), torch.arange(positions.shape[1])
    distances = places[:, None] - places
    is_visible = ((distances >= 0) & (distances <= positions[:, :, None]))[:, None]
    logits = decoder(tokens[:, :-1], is_visible, positions, use_cache=False).logits
    losses = functional.cross_entropy(
        logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
    )
    return (DEPTH * losses.where(is_target.flatten(), 0).sum() / is_target.sum().clamp(min=1),)
