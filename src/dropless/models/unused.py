"""Which settings of a ModelConfig belong to parts that its model does not have."""

from dropless.models.config import ModelConfig
from dropless.models.huggingface.config import ROPE_KEYS

LATENT = ("q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
ROUTING = ("top_k", "expert_dim", "shared_experts", "score", "normalize", "route_scale", "weight_before_experts")


def unused_settings(config: ModelConfig) -> dict[str, str]:
    """Each such setting, and why it has no effect."""
    scaling = {setting for keys in ROPE_KEYS.values() for setting in keys.values()}
    unused = dict.fromkeys(
        sorted(scaling.difference(ROPE_KEYS[config.rope_scaling].values())),
        f"model.rope_scaling is {config.rope_scaling!r}",
    )
    if config.kv_lora_rank:
        unused |= dict.fromkeys(("n_kv_heads", "head_dim"), "the model has latent attention")
    else:
        unused |= dict.fromkeys(LATENT, "model.kv_lora_rank is 0, so the model has no latent attention")
    if all(map(config.uses_rope, range(config.n_layers))):
        unused |= dict.fromkeys(("temperature_scale", "temperature_span"), "every layer has RoPE")
    if len(config.moe_layers) == config.n_layers:
        unused["hidden_dim"] = "no layer is dense; an expert's width is model.expert_dim"
    if not config.moe_layers:
        unused |= dict.fromkeys((*ROUTING, "groups", "top_groups", "group_score"), "no layer has experts")
    elif config.top_groups == config.groups:
        unused["group_score"] = "model.top_groups is model.groups, so every group is open"
    return unused
