"""Grouped-query and latent attention. Heads are [B, S, H, d] throughout."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dropless.kernels.attention import KeyRanges, attend
from dropless.models.config import Layer, ModelConfig
from dropless.models.norm import rms_norm
from dropless.models.positions import AttentionInputs
from dropless.models.rope import rotate, softmax_scale
from dropless.params import Normal, Split, declare, linear
from dropless.ranks import ALONE

# DeepSeek's norms of the two latents keep this value whatever the config's other norms use.
_LATENT_NORM_EPS = 1e-6


def attention(config: ModelConfig, layer: Layer) -> nn.Module:
    return (LatentAttention if config.kv_lora_rank else GroupedQueryAttention)(config, layer)


def copies_values(config: ModelConfig, layer: Layer) -> bool:
    """Whether only a view of the values would keep the whole projection until the backward pass."""
    plain = config.qk_norm == config.attention_gate == "none" and not (config.clip_qkv or config.value_norm)
    return plain and layer.rope and not config.kv_lora_rank


class Attention(nn.Module):
    """What both kinds do once they have their heads.

    Tensor ranks split the heads. Context ranks keep their own queries, and gather all keys and values.
    """

    supports = ("tensor", "context", "cache")

    def __init__(self, config: ModelConfig, layer: Layer) -> None:
        super().__init__()
        self.n_heads, self.n_kv_heads = config.n_heads, config.kv_heads
        self.uses_rope, self.interleaved = layer.rope, config.rope_interleaved
        self.chunked, self.windowed = layer.chunk > 0, layer.window > 0
        self.scale = softmax_scale(config)
        self.ranks = ALONE
        # In training, sees the queries, keys, mask and scale, and returns the queries: for QK-clip.
        self.watch: Callable[[Tensor, Tensor, KeyRanges | None, float], Tensor] | None = None
        self.out = linear(
            self.n_heads * config.v_dim, config.dim, Normal(by_depth=True), split=Split(1, (self.n_heads,))
        )
        self.sinks = self.out_bias = None
        if config.attention_sinks:
            self.sinks = nn.Parameter(torch.empty(self.n_heads))
            declare(self, "sinks", 0.0, split=Split(0, (self.n_heads,)))
        if config.attention_bias == "all":  # It lies outside `out`, where every tensor rank would add it.
            self.out_bias = nn.Parameter(torch.empty(config.dim))
            declare(self, "out_bias", 0.0)

    def heads(self, x: Tensor, inputs: AttentionInputs) -> tuple[Tensor, ...]:
        """Queries, keys and values; then the logits of the result's gate, if there is one."""
        raise NotImplementedError

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        q, k, v, *gate = self.heads(self.ranks.gather_tokens(x), inputs)
        if self.ranks.context > 1:  # both in one collective
            whole = self.ranks.gather_context(torch.cat([k, v], dim=-1))
            k, v = whole[..., : k.shape[-1]].contiguous(), whole[..., k.shape[-1] :].contiguous()
        if inputs.cache is not None:
            k, v = inputs.cache.extend(self, k, v)
        mask = inputs.local_mask if self.chunked or self.windowed else inputs.mask
        if self.watch is not None and self.training:
            q = self.watch(q, k, mask, self.scale)
        mixed = attend(q, k, v, mask, self.scale, fixed_shapes=inputs.cache is None, sinks=self.sinks)
        if gate:
            mixed = mixed * gate[0].sigmoid()
        y = self.ranks.scatter_tokens(self.out(mixed.flatten(2)))
        return y if self.out_bias is None else y + self.out_bias.to(y.dtype)

    def rotate(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        cos, sin = inputs.window_rope if self.windowed and inputs.window_rope is not None else inputs.rope
        return rotate(x, cos, sin, self.interleaved)


class GroupedQueryAttention(Attention):
    """The rows of `qkv` are all queries, then all keys, then all values. A fused gate follows each head's query."""

    def __init__(self, config: ModelConfig, layer: Layer) -> None:
        super().__init__(config, layer)
        self.head_dim, self.qk_norm, self.value_norm = config.qk_dim, config.qk_norm, config.value_norm
        self.eps, self.clip, self.centered = config.norm_eps, config.clip_qkv, config.centered_norms
        self.fused_gate, self.copies_values = config.attention_gate == "fused", copies_values(config, layer)
        heads = {"q": self.n_heads, "k": self.n_kv_heads, "v": self.n_kv_heads}
        if config.keys_as_values and not layer.window:
            del heads["v"]
        rows = {name: count * self.head_dim for name, count in heads.items()}
        matrices = rows | {"q": rows["q"] * (1 + self.fused_gate)}
        biased = config.attention_bias != "none"
        self.qkv = linear(config.dim, matrices, split=Split(0, tuple(heads.values())), bias=biased)
        self.gate = None
        if config.attention_gate == "separate":
            self.gate = linear(config.dim, rows["q"], split=Split(0, (self.n_heads,)))
        if self.qk_norm in ("head", "rotated"):
            self.q_norm, self.k_norm = rms_norm(config, self.head_dim), rms_norm(config, self.head_dim)
        elif self.qk_norm == "all":
            self.q_norm, self.k_norm = rms_norm(config, rows["q"]), rms_norm(config, rows["k"])
            declare(self.q_norm, "weight", split=Split(0, (self.n_heads,)))
            declare(self.k_norm, "weight", split=Split(0, (self.n_kv_heads,)))

    def heads(self, x: Tensor, inputs: AttentionInputs) -> tuple[Tensor, ...]:
        q, k, v, *gate = self._project(x)
        if self.value_norm:
            v = F.rms_norm(v, (self.head_dim,), eps=self.eps).to(v.dtype)
        if self.qk_norm == "head":
            q, k = self.q_norm(q), self.k_norm(k)
        elif self.qk_norm == "all":
            q, k = self._norm_all_heads(q, self.q_norm.weight), self._norm_all_heads(k, self.k_norm.weight)
        if self.clip:
            q, k, v = (part.clamp(-self.clip, self.clip) for part in (q, k, v))
        if self.uses_rope:
            q, k = self.rotate(q, inputs), self.rotate(k, inputs)
            if self.qk_norm == "unit":  # after the rotation, so it undoes YaRN's amplitude
                q, k = (F.rms_norm(part, (self.head_dim,), eps=self.eps) for part in (q, k))
        elif inputs.temperature is not None:
            q = (q * inputs.temperature).to(q.dtype)
        if self.qk_norm == "rotated":
            q, k = self.q_norm(q), self.k_norm(k)
        # Under autocast the norms return fp32.
        return q.to(v.dtype), k.to(v.dtype), v, *gate

    def _project(self, x: Tensor) -> tuple[Tensor, ...]:
        qkv = self.qkv(x).unflatten(-1, (-1, self.head_dim))
        queries = self.n_heads // self.ranks.tensor * (1 + self.fused_gate)
        keys = self.n_kv_heads // math.gcd(self.n_kv_heads, self.ranks.tensor)  # on this rank; see `Split`
        q, k, v = qkv.split([queries, keys, qkv.shape[2] - queries - keys], dim=2)
        v = v if v.shape[2] else k
        v = v.contiguous() if self.copies_values else v
        if self.fused_gate:
            q, gate = q.unflatten(2, (-1, 2)).unbind(3)
            return q, k, v, gate
        return (q, k, v) if self.gate is None else (q, k, v, self.gate(x).view_as(q))

    def _norm_all_heads(self, x: Tensor, weight: Tensor) -> Tensor:
        mean_square = x.float().square().mean((2, 3), keepdim=True)
        if self.ranks.tensor > 1:
            mean_square = self.ranks.sum_over_tensor(mean_square) / self.ranks.tensor
        weight = 1 + weight.float() if self.centered else weight
        return (x * torch.rsqrt(mean_square + self.eps) * weight.view(-1, self.head_dim)).to(x.dtype)


class LatentAttention(Attention):
    """DeepSeek's: heads are expanded from a low-rank latent, and all share one rotated key.

    The rows of `q_up` and `kv_up` go head by head. Without a query rank, `q_up` reads x itself.
    """

    def __init__(self, config: ModelConfig, layer: Layer) -> None:
        super().__init__(config, layer)
        self.q_rank, self.kv_rank = config.q_lora_rank, config.kv_lora_rank
        self.plain_dim, self.rope_dim, self.v_dim = config.qk_nope_head_dim, config.rope_dim, config.v_dim
        by_head = Split(0, (self.n_heads,))
        if self.q_rank:
            self.q_down = linear(config.dim, self.q_rank)
            self.q_norm = nn.RMSNorm(self.q_rank, _LATENT_NORM_EPS)
        self.q_up = linear(self.q_rank or config.dim, self.n_heads * config.qk_dim, split=by_head)
        self.kv_down = linear(config.dim, self.kv_rank + self.rope_dim)
        self.kv_norm = nn.RMSNorm(self.kv_rank, _LATENT_NORM_EPS)
        self.kv_up = linear(self.kv_rank, self.n_heads * (self.plain_dim + self.v_dim), split=by_head)

    def heads(self, x: Tensor, inputs: AttentionInputs) -> tuple[Tensor, ...]:
        heads = self.n_heads // self.ranks.tensor
        q = self.q_up(self.q_norm(self.q_down(x)) if self.q_rank else x).unflatten(-1, (heads, -1))
        q_plain, q_rope = q.split([self.plain_dim, self.rope_dim], dim=-1)
        latent, k_rope = self.kv_down(x).split([self.kv_rank, self.rope_dim], dim=-1)
        kv = self.kv_up(self.kv_norm(latent)).unflatten(-1, (heads, -1))
        k_plain, v = kv.split([self.plain_dim, self.v_dim], dim=-1)
        k_rope = self.rotate(k_rope[:, :, None], inputs).expand(-1, -1, heads, -1)
        return torch.cat([q_plain, self.rotate(q_rope, inputs)], -1), torch.cat([k_plain, k_rope], -1), v
