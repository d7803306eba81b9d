"""Rotary position embeddings, with linear, Llama 3 and YaRN scaling."""

import math

import torch
from torch import Tensor

from dropless.models.config import ModelConfig


def rope_tables(config: ModelConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """fp32 cosines and sines [B, S, 1, rope_dim / 2] for positions [B, S]."""
    angles = positions[:, :, None, None].float() * _frequencies(config, positions.device)
    if config.rope_scaling != "yarn":
        return angles.cos(), angles.sin()
    amplitude = _yarn_amplitude(config)
    return angles.cos() * amplitude, angles.sin() * amplitude


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the front of x [B, S, H, d] in fp32. The result is always in halves: a dot product cannot tell."""
    if (width := 2 * cos.shape[-1]) < x.shape[-1]:
        return torch.cat([rotate(x[..., :width], cos, sin, interleaved), x[..., width:]], -1)
    first, second = x.float().unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.float().chunk(2, -1)
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)], -1)


def softmax_scale(config: ModelConfig) -> float:
    scale = config.attention_scale or config.qk_dim**-0.5
    if config.kv_lora_rank and config.rope_scaling == "yarn":
        # Latent attention rotates only part of a head, so YaRN's correction is made here, for all of it.
        scale *= _yarn_gain(config.rope_factor, config.rope_mscale_all_dim) ** 2
    return scale


def _frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    pairs = torch.arange(config.rope_dim // 2, dtype=torch.float32, device=device)
    plain = 1 / config.rope_theta ** (2 * pairs / config.rope_dim)
    if config.rope_scaling == "none":
        return plain
    if config.rope_scaling == "proportional":
        return plain * (pairs < config.rope_fraction * config.rope_dim // 2)
    slowed = plain / config.rope_factor
    if config.rope_scaling == "linear":
        return slowed
    # Both schemes keep the pairs that turn often within the original context, slow the others, and blend between.
    if config.rope_scaling == "llama3":
        turns = plain * (config.rope_original_length / (2 * math.pi))
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
    else:
        first, last = (_pair_that_turns(turns, config) for turns in (config.rope_beta_fast, config.rope_beta_slow))
        if config.rope_truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, config.rope_dim - 1)
        kept = 1 - ((pairs - first) / (last - first or 1e-3)).clamp(0, 1)
    return plain * kept + slowed * (1 - kept)


def _pair_that_turns(turns: float, config: ModelConfig) -> float:
    return config.rope_dim / 2 * math.log(config.rope_original_length / (2 * math.pi * turns), config.rope_theta)


def _yarn_gain(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _yarn_amplitude(config: ModelConfig) -> float:
    if config.rope_attention_factor:
        return config.rope_attention_factor
    factor = config.rope_factor
    if config.rope_mscale and config.rope_mscale_all_dim:
        return _yarn_gain(factor, config.rope_mscale) / _yarn_gain(factor, config.rope_mscale_all_dim)
    return _yarn_gain(factor, 1)
