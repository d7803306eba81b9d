"""Shapes, parameter counts and arithmetic of a model, from its config alone."""

import math

from dropless.models.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]


def state_shapes(config: ModelConfig) -> Shapes:
    """The shape of every entry of the whole model's state_dict: its parameters and selection biases."""
    shapes: Shapes = {"embedding.weight": (config.vocab_size, config.dim)}
    for layer in range(config.n_layers):
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in block_shapes(config, layer).items()}
    shapes["norm.weight"] = (config.dim,)
    if not config.tie_embeddings:
        shapes["output.weight"] = (config.vocab_size, config.dim)
    return shapes


def block_shapes(config: ModelConfig, layer: int) -> Shapes:
    dim, experts = config.dim, config.num_experts
    shapes: Shapes = {"attention_norm.weight": (dim,), "feed_forward_norm.weight": (dim,)}
    shapes |= {f"attention.{name}.weight": shape for name, shape in _attention_shapes(config).items()}
    if config.is_moe(layer):
        shapes["moe.router.weight"] = (experts, dim)
        shapes["moe.router.selection_bias"] = (experts,)
        shapes["moe.experts.gate_up"] = (experts, 2 * config.expert_dim, dim)
        shapes["moe.experts.down"] = (experts, dim, config.expert_dim)
        dense, hidden = "moe.shared_experts", config.shared_experts * config.expert_dim
    else:
        dense, hidden = "feed_forward", config.hidden_dim
    if hidden:
        shapes |= {f"{dense}.gate_up.weight": (2 * hidden, dim), f"{dense}.down.weight": (dim, hidden)}
    return shapes


def _attention_shapes(config: ModelConfig) -> Shapes:
    dim, queries, keys = config.dim, config.n_heads * config.qk_dim, config.kv_heads * config.qk_dim
    shapes: Shapes = {"out": (dim, config.n_heads * config.v_dim)}
    if not config.kv_lora_rank:
        shapes["qkv"] = (queries + 2 * keys, dim)
        if config.qk_norm == "head":
            shapes |= {"q_norm": (config.qk_dim,), "k_norm": (config.qk_dim,)}
        elif config.qk_norm == "all":
            shapes |= {"q_norm": (queries,), "k_norm": (keys,)}
        return shapes
    if config.q_lora_rank:
        shapes |= {"q_down": (config.q_lora_rank, dim), "q_norm": (config.q_lora_rank,)}
    return shapes | {
        "q_up": (queries, config.q_lora_rank or dim),
        "kv_down": (config.kv_lora_rank + config.qk_rope_head_dim, dim),
        "kv_norm": (config.kv_lora_rank,),
        "kv_up": (config.n_heads * (config.qk_nope_head_dim + config.v_dim), config.kv_lora_rank),
    }


def count_parameters(config: ModelConfig) -> int:
    return sum(math.prod(shape) for name, shape in state_shapes(config).items() if not name.endswith("selection_bias"))


def count_active_parameters(config: ModelConfig) -> int:
    """Parameters that one token meets, embeddings included."""
    idle_experts = len(config.moe_layers) * (config.num_experts - config.top_k)
    return count_parameters(config) - idle_experts * 3 * config.expert_dim * config.dim


def flops_per_token(config: ModelConfig, seq_len: int) -> int:
    """Forward and backward, counted as is usual for MFU: attention gets no credit for its mask."""
    looked_up = 0 if config.tie_embeddings else config.vocab_size * config.dim
    attention = config.n_layers * config.n_heads * (config.qk_dim + config.v_dim) * seq_len
    return 6 * (count_active_parameters(config) - looked_up + attention)
