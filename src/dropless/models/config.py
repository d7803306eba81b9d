"""The sizes and choices that define a model."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal, get_args, get_origin

from dropless.messages import DroplessError

# (least, most) of each whole number. The upper limits lie far above any published model.
LIMITS = {
    "vocab_size": (1, 2**24),
    "dim": (1, 2**17),
    "n_layers": (1, 1024),
    "hidden_dim": (0, 2**20),
    "n_heads": (1, 4096),
    "n_kv_heads": (0, 4096),
    "head_dim": (0, 4096),
    "max_seq_len": (1, 2**30),
    "attention_chunk": (0, 2**30),
    "temperature_span": (1, 2**30),
    "q_lora_rank": (0, 2**17),
    "kv_lora_rank": (0, 2**17),
    "qk_nope_head_dim": (0, 4096),
    "qk_rope_head_dim": (0, 4096),
    "v_head_dim": (0, 4096),
    "rope_original_length": (1, 2**30),
    "num_experts": (0, 2**14),
    "top_k": (1, 2**14),
    "expert_dim": (0, 2**20),
    "shared_experts": (0, 256),
    "n_dense_layers": (0, 1024),
    "groups": (1, 2**14),
    "top_groups": (1, 2**14),
}
_POSITIVE = (
    "rope_factor", "rope_low_freq_factor", "rope_high_freq_factor", "rope_beta_fast", "rope_beta_slow", "route_scale",
)  # fmt: skip


@dataclass(frozen=True)
class ModelConfig:
    """Everything that decides what a model computes. A family is only a habit of setting these."""

    vocab_size: int
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int = 0  # 0: as many as n_heads
    head_dim: int = 0  # 0: dim / n_heads
    hidden_dim: int = 0  # of the dense feed-forward layers
    norm_eps: float = 1e-5
    tie_embeddings: bool = False

    attention_mask: Literal["causal", "document"] = "causal"
    # A learned norm over each head (Qwen3) or over all heads (OLMoE), or a weightless one in RoPE layers (Llama 4).
    qk_norm: Literal["none", "head", "all", "unit"] = "none"
    clip_qkv: float = 0.0  # 0: no clipping
    rope_pattern: tuple[bool, ...] = (True,)  # repeated over the layers; False marks a layer without RoPE
    attention_chunk: int = 0  # layers with RoPE attend within chunks of this many tokens; 0: no chunks
    temperature_scale: float = 0.0  # layers without RoPE sharpen their queries by this ...
    temperature_span: int = 8192  # ... times the logarithm of the position, counted in such spans

    # Latent attention, when kv_lora_rank is not 0. It ignores n_kv_heads and head_dim.
    kv_lora_rank: int = 0
    q_lora_rank: int = 0
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128

    rope_theta: float = 10000.0
    rope_interleaved: bool = False  # rotate neighbours (2i, 2i + 1), not halves (i, i + d/2)
    rope_scaling: Literal["none", "linear", "llama3", "yarn"] = "none"
    rope_factor: float = 1.0
    rope_original_length: int = 8192
    rope_low_freq_factor: float = 1.0  # llama3
    rope_high_freq_factor: float = 4.0
    rope_beta_fast: float = 32.0  # yarn
    rope_beta_slow: float = 1.0
    rope_mscale: float = 0.0
    rope_mscale_all_dim: float = 0.0
    rope_attention_factor: float = 0.0  # 0: derived from the factor and the two mscales

    # Mixture of experts, when num_experts is not 0. The names are dropless.MoE's.
    num_experts: int = 0
    top_k: int = 1
    expert_dim: int = 0
    shared_experts: int = 0
    n_dense_layers: int = 0  # leading layers without experts
    moe_pattern: tuple[bool, ...] = (True,)  # repeated over the layers; False marks a dense one
    score: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False
    route_scale: float = 1.0
    weight_before_experts: bool = False
    groups: int = 1
    top_groups: int = 1
    group_score: Literal["top2", "max"] = "top2"
    aux_loss: float = 0.0
    z_loss: float = 0.0
    bias_rate: float = 0.0

    pad_token_id: int | None = None  # looking this token up sends no gradient to its embedding
    # These three only travel to an export and to generation.
    bos_token_id: int | None = None
    eos_token_ids: tuple[int, ...] = ()
    max_seq_len: int = 4096

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field.name, field.type, getattr(self, field.name)))
        self._check_attention()
        self._check_feed_forward()
        if self.pad_token_id is not None and self.pad_token_id >= self.vocab_size:
            raise DroplessError(f"model.pad_token_id is {self.pad_token_id}, outside the {self.vocab_size} tokens")

    def _check_attention(self) -> None:
        if self.rope_theta <= 1:
            raise DroplessError(f"model.rope_theta is {self.rope_theta}; it must be above 1")
        if self.kv_lora_rank:
            if self.qk_norm != "none" or self.clip_qkv or self.temperature_scale or not all(self.rope_pattern):
                raise DroplessError(
                    "latent attention (model.kv_lora_rank) takes no qk_norm, clip_qkv, temperature_scale or "
                    "rope_pattern; leave those out"
                )
            if not self.v_head_dim:
                raise DroplessError("model.v_head_dim is 0; latent attention needs at least 1")
        elif self.n_heads % self.kv_heads:
            raise DroplessError(
                f"model.n_heads ({self.n_heads}) must be a multiple of model.n_kv_heads ({self.kv_heads})"
            )
        elif not self.head_dim and self.dim % self.n_heads:
            raise DroplessError(
                f"model.dim ({self.dim}) is no multiple of model.n_heads ({self.n_heads}); "
                "change either, or set model.head_dim"
            )
        if self.rope_dim % 2 or not self.rope_dim:
            setting = "qk_rope_head_dim" if self.kv_lora_rank else "head_dim"
            raise DroplessError(f"model.{setting} is {self.rope_dim}; RoPE rotates pairs, so it must be 2, 4, 6, ...")

    def _check_feed_forward(self) -> None:
        moe_layers = len(self.moe_layers)
        if moe_layers < self.n_layers and not self.hidden_dim:
            raise DroplessError("model.hidden_dim is 0, but the model has dense layers; set their width")
        if not moe_layers:
            return
        if not self.expert_dim:
            raise DroplessError(f"model.expert_dim is 0, but model.num_experts is {self.num_experts}; set their width")
        if self.num_experts % self.groups or self.top_groups > self.groups:
            raise DroplessError(
                f"model.groups ({self.groups}) must divide model.num_experts ({self.num_experts}) "
                f"and be at least model.top_groups ({self.top_groups})"
            )
        reachable = self.num_experts // self.groups * self.top_groups
        if self.top_k > reachable:
            raise DroplessError(f"model.top_k is {self.top_k}, but a token can choose among only {reachable} experts")
        if self.top_groups < self.groups == self.num_experts and self.group_score == "top2":
            raise DroplessError("model.group_score is 'top2', but each group has one expert; use 'max' or fewer groups")

    @property
    def kv_heads(self) -> int:
        """Key and value heads as attention sees them."""
        return self.n_heads if self.kv_lora_rank else self.n_kv_heads or self.n_heads

    @property
    def qk_dim(self) -> int:
        """Width of a query or key head."""
        if self.kv_lora_rank:
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.dim // self.n_heads

    @property
    def v_dim(self) -> int:
        """Width of a value head."""
        return self.v_head_dim if self.kv_lora_rank else self.qk_dim

    @property
    def rope_dim(self) -> int:
        """Width of the part of a head that RoPE rotates."""
        return self.qk_rope_head_dim if self.kv_lora_rank else self.qk_dim

    @property
    def moe_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.n_layers) if self.is_moe(layer))

    def is_moe(self, layer: int) -> bool:
        return self.num_experts > 0 and layer >= self.n_dense_layers and self.moe_pattern[layer % len(self.moe_pattern)]

    def uses_rope(self, layer: int) -> bool:
        return self.rope_pattern[layer % len(self.rope_pattern)]


def _checked(name: str, kind: object, value: object) -> object:
    """The value in its field's own type. Configs come from files, so nothing about them is taken on trust."""
    if get_origin(kind) is Literal:
        valid, wanted = value in get_args(kind), "one of " + ", ".join(get_args(kind))
    elif kind is bool:
        valid, wanted = isinstance(value, bool), "true or false"
    elif kind is int:
        least, most = LIMITS[name]
        valid, wanted = type(value) is int and least <= value <= most, f"a whole number from {least} to {most:,}"
    elif kind is float:
        least_float, wanted = (math.ulp(0), "a number above 0") if name in _POSITIVE else (0, "a number, 0 or more")
        if isinstance(value, int | float) and not isinstance(value, bool) and least_float <= value <= 1e30:
            return float(value)
        valid = False
    elif kind == tuple[bool, ...]:
        most = LIMITS["n_layers"][1]
        if isinstance(value, list | tuple) and 0 < len(value) <= most and all(flag in (0, 1) for flag in value):
            return tuple(bool(flag) for flag in value)
        valid, wanted = False, f"a list of 1 to {most} booleans"
    elif kind == tuple[int, ...]:
        if isinstance(value, list | tuple) and all(_is_token(token) for token in value):
            return tuple(value)
        valid, wanted = False, "a list of token ids"
    else:
        valid, wanted = value is None or _is_token(value), "a token id"
    if not valid:
        raise DroplessError(f"model.{name} is {value!r:.80}; it must be {wanted}")
    return value


def _is_token(value: object) -> bool:
    return type(value) is int and 0 <= value < LIMITS["vocab_size"][1]
