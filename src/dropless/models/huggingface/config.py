"""Turn a config.json into a ModelConfig. A field that is left out has transformers' default."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from dropless.messages import DroplessError, notice
from dropless.models.config import LIMITS, ModelConfig
from dropless.models.huggingface.folder import CONFIG, find_folder, read_json

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "llama4_text": "Llama4ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
}
# For each kind of scaling, transformers' keys and ours.
ROPE_KEYS: dict[str, dict[str, str]] = {
    "none": {},
    "linear": {"factor": "rope_factor"},
    "llama3": {
        "factor": "rope_factor",
        "original_max_position_embeddings": "rope_original_length",
        "low_freq_factor": "rope_low_freq_factor",
        "high_freq_factor": "rope_high_freq_factor",
    },
    "yarn": {
        "factor": "rope_factor",
        "original_max_position_embeddings": "rope_original_length",
        "beta_fast": "rope_beta_fast",
        "beta_slow": "rope_beta_slow",
        "mscale": "rope_mscale",
        "mscale_all_dim": "rope_mscale_all_dim",
        "attention_factor": "rope_attention_factor",
    },
}

_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768},
    "qwen3_moe": {"num_key_value_heads": 4, "num_experts_per_tok": 8, "max_position_embeddings": 32768},
    "mixtral": {
        "num_key_value_heads": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "max_position_embeddings": 131072,
    },
    "olmoe": {"num_experts_per_tok": 8, "rms_norm_eps": 1e-5, "pad_token_id": 1, "router_aux_loss_coef": 0.01},
    "llama4_text": {
        "num_key_value_heads": 8, "head_dim": 128, "num_experts_per_tok": 1, "rms_norm_eps": 1e-5, "rope_theta": 5e5,
        "attention_chunk_size": 8192, "use_qk_norm": True, "attn_temperature_tuning": True,
        "max_position_embeddings": 131072,
    },
    "deepseek_v3": {
        "q_lora_rank": 1536, "n_shared_experts": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 3,
        "n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5, "rope_interleave": True,
    },
    "deepseek_v2": {"q_lora_rank": 1536, "n_shared_experts": 2, "max_position_embeddings": 2048},
}  # fmt: skip
# Fields that change the result, with the only values that we compute. Leaving one out is always fine.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "router_jitter_noise": (0,),
    "partial_rotary_factor": (1,),
    "use_sliding_window": (False,),
    "moe_layer_freq": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "per_layer_config": ({},),
}
_HARMLESS = {
    "architectures", "auto_map", "cache_implementation", "dtype", "torch_dtype", "ep_size", "for_llm_compressor",
    "initializer_range", "is_llama_config", "max_window_layers", "model_type", "num_mtp_layers",
    "num_nextn_predict_layers", "output_router_logits", "pretraining_tp", "qk_head_dim", "quantization_config",
    "seq_aux", "sliding_window", "transformers_version", "transformers.js_config", "use_cache",
}  # fmt: skip
_REQUIRED: Any = object()


class _Fields:
    """A JSON object that remembers which of its fields were looked at."""

    def __init__(self, given: dict[str, Any], defaults: dict[str, Any]) -> None:
        self.values, self.unread = defaults | given, set(given)

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        value = self.values.get(key)
        if value is None and default is _REQUIRED:
            raise DroplessError(f"{key} is missing")
        return default if value is None else value

    def count(self, key: str, default: Any = _REQUIRED, most: int = LIMITS["n_layers"][1]) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 1 <= value <= most:
            raise DroplessError(f"{key} is {value!r:.80}; it must be a whole number from 1 to {most:,}")
        return value

    def nonzero(self, key: str) -> Any:
        """A field whose 0 transformers takes as it stands, while our setting's 0 means that there is none."""
        if (value := self.get(key, None)) == 0:
            raise DroplessError(f"{key} is {value!r}, which dropless does not implement; it takes null or more than 0")
        return value

    def listed(self, key: str, default: Any) -> list[Any]:
        value = self.get(key, default)
        if not isinstance(value, list):
            raise DroplessError(f"{key} is {value!r:.80}; it must be a list")
        return value

    def only(self, key: str, *allowed: Any) -> Any:
        value = self.get(key, None)
        if value is not None and value not in allowed:
            wanted = " or ".join(f"{choice!r:.80}" for choice in allowed) or "null"
            raise DroplessError(f"{key} is {value!r:.80}, which dropless does not implement; it computes only {wanted}")
        return value


def read_config(source: str | Path) -> ModelConfig:
    """The config of a Hugging Face folder or hub model. Of the latter, only config.json is fetched."""
    path = find_folder(source, weights=False) / CONFIG
    given = read_json(path)
    try:
        config, unknown = parse_config(given)
    except DroplessError as error:
        raise DroplessError(f"{path}: {error}") from None
    if unknown:
        notice(f"{path} has fields that this architecture does not read: {', '.join(sorted(unknown)):.400}")
    return config


def parse_config(given: dict[str, Any]) -> tuple[ModelConfig, Collection[str]]:
    """The config, and the names of the fields that mean nothing to it."""
    if given.get("model_type") == "llama4" and isinstance(given.get("text_config"), dict):
        given = given["text_config"] | {"model_type": "llama4_text"}
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise DroplessError(f"model_type is {model_type!r:.80}; dropless reads {', '.join(ARCHITECTURES)}")
    fields = _Fields(given, _DEFAULTS[model_type])
    for key, allowed in _FIXED.items():
        fields.only(key, *allowed)
    if not model_type.startswith("qwen3"):  # there, use_sliding_window decides
        fields.only("sliding_window")

    settings = _common(fields) | _rope(fields)
    layers = range(settings["n_layers"])
    if model_type == "llama4_text":
        settings |= _llama4(fields, layers)
    else:
        if any(kind != "full_attention" for kind in fields.listed("layer_types", [])):
            raise DroplessError("layer_types has other layers than full_attention, which dropless does not implement")
        if model_type.startswith("deepseek"):
            settings |= _deepseek(fields, model_type)
        else:
            fields.only("rope_interleaved", False)
            settings |= _llama_like(fields, model_type, layers)
    config = ModelConfig(**settings)
    if model_type == "olmoe" and config.n_heads * config.qk_dim != config.dim:
        raise DroplessError(f"head_dim is {config.qk_dim}, but OLMoE's heads must add up to hidden_size")
    return config, [key for key in fields.unread - _HARMLESS if not key.startswith("_")]


def _common(fields: _Fields) -> dict[str, Any]:
    vocab_size = fields.count("vocab_size", most=LIMITS["vocab_size"][1])
    pad, ends = fields.get("pad_token_id", None), fields.get("eos_token_id", [])
    return {
        "vocab_size": vocab_size,
        "dim": fields.get("hidden_size"),
        "n_layers": fields.count("num_hidden_layers"),
        "n_heads": fields.get("num_attention_heads"),
        "n_kv_heads": fields.get("num_key_value_heads", 0),
        "head_dim": fields.get("head_dim", 0),
        "hidden_dim": fields.get("intermediate_size", 0),
        "norm_eps": fields.get("rms_norm_eps", 1e-6),
        "tie_embeddings": fields.get("tie_word_embeddings", False),
        "max_seq_len": fields.get("max_position_embeddings", 4096),
        "pad_token_id": pad + vocab_size if type(pad) is int and pad < 0 else pad,
        "bos_token_id": fields.get("bos_token_id", None),
        "eos_token_ids": ends if isinstance(ends, list) else [ends],
    }


def _rope(fields: _Fields) -> dict[str, Any]:
    old, new = fields.get("rope_scaling", {}), fields.get("rope_parameters", {})
    if not isinstance(old or new, dict):
        raise DroplessError(f"the RoPE parameters are {old or new!r:.80}; they must be a JSON object")
    rope = _Fields(old or new, {"original_max_position_embeddings": fields.get("max_position_embeddings", 4096)})
    if original_length := fields.get("original_max_position_embeddings", None):
        rope.values["original_max_position_embeddings"] = original_length
    rope.values.setdefault("rope_type", rope.get("type", "default"))
    kind = rope.only("rope_type", "default", "linear", "llama3", "yarn")
    kind = "none" if kind in (None, "default") else kind
    rope.only("partial_rotary_factor", 1)
    rope.only("truncate", True)
    if kind == "yarn":
        rope.nonzero("attention_factor")
    settings = {"rope_scaling": kind, "rope_theta": rope.get("rope_theta", fields.get("rope_theta", 10000.0))}
    for key, setting in ROPE_KEYS[kind].items():
        optional = kind == "yarn" and key != "factor"
        if (value := rope.get(key, None if optional else _REQUIRED)) is not None:
            settings[setting] = value
    if unknown := sorted(key for key in rope.unread if rope.values[key] is not None):
        raise DroplessError(f"the RoPE parameters have {', '.join(unknown):.200}, which dropless does not implement")
    return settings


def _experts(fields: _Fields, width: str) -> dict[str, Any]:
    counts = [fields.get(key, None) for key in ("num_experts", "num_local_experts", "n_routed_experts")]
    if counts == [None] * 3:
        raise DroplessError("the number of experts (num_experts, num_local_experts or n_routed_experts) is missing")
    return {
        "num_experts": next(count for count in counts if count is not None),
        "top_k": fields.get("num_experts_per_tok"),
        "expert_dim": fields.get(width),
        "aux_loss": fields.get("router_aux_loss_coef", fields.get("aux_loss_alpha", 1e-3)),
    }


def _llama_like(fields: _Fields, model_type: str, layers: range) -> dict[str, Any]:
    if model_type in ("llama", "qwen3"):
        return {"qk_norm": "head" if model_type == "qwen3" else "none"}
    if model_type == "mixtral":
        return _experts(fields, "intermediate_size") | {"normalize": True}
    normalize = {"normalize": fields.get("norm_topk_prob", False)}
    if model_type == "olmoe":
        return (
            _experts(fields, "intermediate_size")
            | normalize
            | {"qk_norm": "all", "clip_qkv": fields.nonzero("clip_qkv") or 0}
        )
    step, dense = fields.count("decoder_sparse_step", 1), fields.listed("mlp_only_layers", [])
    pattern = _shortest([(layer + 1) % step == 0 and layer not in dense for layer in layers])
    return _experts(fields, "moe_intermediate_size") | normalize | {"qk_norm": "head", "moe_pattern": pattern}


def _llama4(fields: _Fields, layers: range) -> dict[str, Any]:
    step, interval = fields.count("interleave_moe_layer_step", 1), fields.count("no_rope_layer_interval", 4)
    moe_layers = fields.listed("moe_layers", list(layers[step - 1 :: step]))
    # Despite its name, no_rope_layers holds 1 where a layer has RoPE.
    uses_rope = fields.listed("no_rope_layers", []) or [(layer + 1) % interval != 0 for layer in layers]
    if len(uses_rope) < len(layers):
        raise DroplessError(f"no_rope_layers has {len(uses_rope)} entries for {len(layers)} layers")
    uses_rope, chunk = uses_rope[: len(layers)], fields.get("attention_chunk_size", 0)
    usual = ["chunked_attention" if flag else "full_attention" for flag in uses_rope]
    kinds = fields.listed("layer_types", usual)[: len(layers)]
    if kinds == ["full_attention"] * len(layers):
        chunk = 0
    elif kinds != usual:
        raise DroplessError("layer_types must be chunked_attention in exactly the layers that have RoPE, or in none")
    temperature_scale = fields.get("attn_scale", 0.1)
    return _experts(fields, "intermediate_size") | {
        "hidden_dim": fields.get("intermediate_size_mlp", 16384),
        "moe_pattern": _shortest([layer in moe_layers for layer in layers]),
        "shared_experts": 1,
        "score": "sigmoid",
        "weight_before_experts": True,
        "rope_interleaved": True,
        "rope_pattern": _shortest(uses_rope),
        "attention_chunk": chunk,
        "qk_norm": "unit" if fields.get("use_qk_norm", False) else "none",
        "temperature_scale": temperature_scale if fields.get("attn_temperature_tuning", False) else 0,
        "temperature_span": fields.get("floor_scale", 8192),
    }


def _deepseek(fields: _Fields, model_type: str) -> dict[str, Any]:
    groups = {"groups": fields.get("n_group", 1), "top_groups": fields.get("topk_group", 1)}
    settings = _experts(fields, "moe_intermediate_size") | {
        "n_kv_heads": 0,
        "head_dim": 0,
        "q_lora_rank": fields.get("q_lora_rank", 0),
        "kv_lora_rank": fields.count("kv_lora_rank", 512, most=LIMITS["kv_lora_rank"][1]),
        "qk_nope_head_dim": fields.get("qk_nope_head_dim", 128),
        "qk_rope_head_dim": fields.get("qk_rope_head_dim", 64),
        "v_head_dim": fields.get("v_head_dim", 128),
        "n_dense_layers": fields.get("first_k_dense_replace", 0),
        "shared_experts": fields.get("n_shared_experts", 0),
        "route_scale": fields.get("routed_scaling_factor", 1.0),
    }
    if model_type == "deepseek_v3":
        fields.only("scoring_func", "sigmoid")
        fields.only("topk_method", "noaux_tc")
        return settings | groups | {
            "rope_interleaved": fields.get("rope_interleave", False),
            "score": "sigmoid",
            "normalize": fields.get("norm_topk_prob", False),
            "aux_loss": 0.0,
            "bias_rate": 1e-3,
        }  # fmt: skip
    fields.only("scoring_func", "softmax")
    fields.only("norm_topk_prob", False)  # DeepSeek's own code honours it and transformers does not
    grouped = fields.only("topk_method", "greedy", "group_limited_greedy") == "group_limited_greedy"
    return settings | {"rope_interleaved": True, "group_score": "max"} | (groups if grouped else {})


def _shortest(flags: list[Any]) -> list[Any]:
    """The shortest pattern that gives `flags` when repeated."""
    return next(flags[:period] for period in range(1, len(flags) + 1) if flags[period:] == flags[:-period])
