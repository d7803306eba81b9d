"""Choose the transformers architecture that computes what a ModelConfig does, and write its config.json."""

import dataclasses
from typing import Any

from dropless.messages import DroplessError
from dropless.models.config import ModelConfig
from dropless.models.huggingface.config import ARCHITECTURES, ROPE_KEYS, parse_config
from dropless.models.unused import LATENT, ROUTING

FORMAT_WITH_BIAS = "deepseek_v3"

_HEADS_DIVIDE_DIM = ("llama", "deepseek_v2")  # or transformers refuses the config, whatever a head's width


def export_type(config: ModelConfig) -> str:
    """The `model_type` of an export: the first whose config.json, read back, means the same as `config`."""
    wanted, misses = _meaning(config), {}
    for model_type in ARCHITECTURES:
        try:
            got = _meaning(parse_config(config_json(config, model_type))[0])
        except DroplessError:
            continue
        misses[model_type] = [key for key in wanted if wanted[key] != got.get(key)]
        if not misses[model_type]:
            if model_type in _HEADS_DIVIDE_DIM and config.dim % config.n_heads:
                raise DroplessError(
                    f"transformers' {model_type} needs model.dim ({config.dim}) to be a multiple of model.n_heads "
                    f"({config.n_heads}), so this model cannot be exported"
                )
            return model_type
    message = "no architecture of transformers computes this model, so it cannot be exported"
    if misses:
        nearest = min(misses, key=lambda model_type: len(misses[model_type]))
        settings = dataclasses.asdict(config)
        culprits = ", ".join(f"model.{key} = {settings[key]!r}" for key in misses[nearest])
        message += f": the nearest, {nearest}, cannot express {culprits}"
    raise DroplessError(message)


def _meaning(config: ModelConfig) -> dict[str, Any]:
    """The settings that decide the logits, in a form that is equal for equal models."""
    uses_rope = [config.uses_rope(layer) for layer in range(config.n_layers)]
    keys = ["vocab_size", "dim", "n_layers", "n_heads", "norm_eps", "tie_embeddings", "qk_norm", "clip_qkv"]
    keys += ["kv_lora_rank", "rope_theta", "rope_interleaved", "rope_scaling", *ROPE_KEYS[config.rope_scaling].values()]
    if config.kv_lora_rank:
        keys += LATENT
    if any(uses_rope):
        keys.append("attention_chunk")
    if not all(uses_rope):
        keys += ["temperature_scale", "temperature_span"]
    if len(config.moe_layers) < config.n_layers:
        keys.append("hidden_dim")
    if config.moe_layers:
        keys += ["num_experts", *ROUTING]
        if config.top_groups < config.groups:
            keys += ["groups", "top_groups", "group_score"]
    return {key: getattr(config, key) for key in keys} | {
        "n_kv_heads": config.kv_heads,
        "head_dim": config.qk_dim,
        "rope_pattern": uses_rope,
        "moe_pattern": config.moe_layers,
    }


def config_json(config: ModelConfig, model_type: str) -> dict[str, Any]:
    ends = list(config.eos_token_ids)
    rope = {"rope_type": "default" if config.rope_scaling == "none" else config.rope_scaling}
    rope |= {
        key: value for key, setting in ROPE_KEYS[config.rope_scaling].items() if (value := getattr(config, setting))
    }
    fields = {
        "architectures": [ARCHITECTURES[model_type]],
        "model_type": model_type,
        "vocab_size": config.vocab_size,
        "hidden_size": config.dim,
        "intermediate_size": config.hidden_dim or config.expert_dim,
        "num_hidden_layers": config.n_layers,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.kv_heads,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tie_embeddings,
        "max_position_embeddings": config.max_seq_len,
        # transformers 5 reads this older spelling too, and transformers 4 and most servers read only this one.
        "rope_theta": config.rope_theta,
        "rope_scaling": None if config.rope_scaling == "none" else rope,
        "pad_token_id": config.pad_token_id,
        "bos_token_id": config.bos_token_id,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
    }
    if model_type.startswith("deepseek"):
        return fields | _deepseek(config, model_type)
    fields["head_dim"] = config.qk_dim
    if model_type in ("llama", "qwen3"):
        return fields
    fields["num_experts_per_tok"] = config.top_k
    if config.aux_loss:
        fields["router_aux_loss_coef"] = config.aux_loss
    if model_type == "qwen3_moe":
        return fields | {
            "num_experts": config.num_experts,
            "moe_intermediate_size": config.expert_dim,
            "norm_topk_prob": config.normalize,
            "mlp_only_layers": [layer for layer in range(config.n_layers) if not config.is_moe(layer)],
        }
    fields["intermediate_size"] = config.expert_dim
    if model_type == "olmoe":
        clip = config.clip_qkv or None
        return fields | {"num_experts": config.num_experts, "norm_topk_prob": config.normalize, "clip_qkv": clip}
    fields["num_local_experts"] = config.num_experts
    return fields | _llama4(config) if model_type == "llama4_text" else fields


def _llama4(config: ModelConfig) -> dict[str, Any]:
    uses_rope = [config.uses_rope(layer) for layer in range(config.n_layers)]
    chunked = config.attention_chunk > 0
    return {
        "intermediate_size_mlp": config.hidden_dim or config.expert_dim,
        "moe_layers": list(config.moe_layers),
        "interleave_moe_layer_step": len(config.moe_pattern),
        "no_rope_layers": [int(flag) for flag in uses_rope],
        "layer_types": ["chunked_attention" if chunked and flag else "full_attention" for flag in uses_rope],
        "attention_chunk_size": config.attention_chunk or config.max_seq_len,  # transformers builds that mask anyway
        "use_qk_norm": config.qk_norm == "unit",
        "attn_temperature_tuning": config.temperature_scale > 0,
        "attn_scale": config.temperature_scale,
        "floor_scale": config.temperature_span,
    }


def _deepseek(config: ModelConfig, model_type: str) -> dict[str, Any]:
    fields = {
        "q_lora_rank": config.q_lora_rank or None,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_nope_head_dim": config.qk_nope_head_dim,
        "qk_rope_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
        "first_k_dense_replace": min(config.moe_layers, default=config.n_layers),
        "n_routed_experts": config.num_experts,
        "num_experts_per_tok": config.top_k,
        "moe_intermediate_size": config.expert_dim,
        "n_shared_experts": config.shared_experts,
        "routed_scaling_factor": config.route_scale,
        "n_group": config.groups,
        "topk_group": config.top_groups,
        "norm_topk_prob": config.normalize and model_type == "deepseek_v3",
    }
    if model_type == "deepseek_v2":
        method = "group_limited_greedy" if config.groups > 1 else "greedy"
        return fields | {"scoring_func": "softmax", "topk_method": method}
    return fields | {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "rope_interleave": config.rope_interleaved,
        "num_nextn_predict_layers": 0,
    }
