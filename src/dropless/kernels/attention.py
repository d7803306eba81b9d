"""Attention over heads [B, S, H, d], plainly causal or with a range of keys for each query.

Documents, chunks, a split sequence and a cache all come down to such ranges.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dropless.kernels.backend import backend_name
from dropless.kernels.operator import operator


class KeyRanges(NamedTuple):
    """int32 tensors whose first size is B or 1. All bounds are inclusive, and never fall along a row."""

    first_key: Tensor  # [B, Q]
    last_key: Tensor
    first_query: Tensor  # [B, S]: the same mask, seen from each key
    last_query: Tensor


def key_ranges(first_key: Tensor, last_key: Tensor, keys: int) -> KeyRanges:
    """The mask in which query i sees keys `first_key[b, i]` to `last_key[i]`, out of `keys`."""
    first_key, last_key = (bound.int().contiguous() for bound in torch.broadcast_tensors(first_key, last_key))
    key = torch.arange(keys, dtype=torch.int32, device=first_key.device).repeat(len(first_key), 1)
    first_query = torch.searchsorted(last_key, key, out_int32=True)
    last_query = torch.searchsorted(first_key, key, out_int32=True, right=True) - 1
    return KeyRanges(first_key, last_key, first_query, last_query)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: KeyRanges | None, scale: float, fixed_shapes: bool = True) -> Tensor:
    """Softmax attention [B, Q, H, d_v]; k and v may have fewer heads than q. With no mask it is causal.

    `fixed_shapes` says that the same sizes will come again, so that building a kernel for them pays.
    """
    if (
        mask is not None
        and fixed_shapes
        and q.is_cuda
        and q.dtype.itemsize == 2
        and max(q.shape[-1], v.shape[-1]) <= 256
    ):
        return ranged_attention(q, k, v, *mask, scale)[0]
    dense = None if mask is None else _dense_mask(mask.first_key, mask.last_key, k.shape[1])
    v_dim = v.shape[-1]
    if not q.is_cuda and v_dim < q.shape[-1]:
        v = F.pad(v, (0, q.shape[-1] - v_dim))  # unequal widths would make a CPU keep all the scores
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *backends] if fixed_shapes else backends, set_priority=True):
        out = F.scaled_dot_product_attention(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            dense,
            is_causal=dense is None,
            scale=scale,
            enable_gqa=q.shape[2] != k.shape[2],
        )
    return out.transpose(1, 2)[..., :v_dim]


def _dense_mask(first_key: Tensor, last_key: Tensor, keys: int) -> Tensor:
    key = torch.arange(keys, device=first_key.device)
    return (key >= first_key[:, None, :, None]) & (key <= last_key[:, None, :, None])


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    return q.new_empty(batch, queries, heads, v.shape[-1]), q.new_empty(batch, heads, queries, dtype=torch.float32)


@operator(_empty_results)
def ranged_attention(
    q: Tensor, k: Tensor, v: Tensor, first_key: Tensor, last_key: Tensor, first_query: Tensor, last_query: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and the base-2 log-sum-exp [B, H, Q]. Its cost follows the mask, and it reads nothing on the host."""
    if _in_triton(q):
        from dropless.kernels.triton import attention

        return attention.forward(scale, *_packed(q, k, v, first_key, last_key))
    scores = _scores(q, k, first_key, last_key, scale)
    out = torch.einsum("bhqs,bshd->bqhd", scores.softmax(-1), _per_query_head(v, q))
    return out.to(q.dtype).contiguous(), scores.logsumexp(-1).contiguous() / math.log(2)


@operator(lambda q, k, v, *_: tuple(tensor.new_empty(tensor.shape) for tensor in (q, k, v)))
def ranged_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, first_key: Tensor, last_key: Tensor, first_query: Tensor, last_query: Tensor,
    out: Tensor, lse: Tensor, d_out: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    if _in_triton(q):
        from dropless.kernels.triton import attention

        return attention.backward(
            scale, *_packed(q, k, v, first_key, last_key, first_query, last_query, out, lse, d_out)
        )
    weights = _scores(q, k, first_key, last_key, scale).softmax(-1)
    d_weights = torch.einsum("bqhd,bshd->bhqs", d_out.float(), _per_query_head(v, q))
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * scale
    dq = torch.einsum("bhqs,bshd->bqhd", d_scores, _per_query_head(k, q))
    dk, dv = (
        torch.einsum("bhqs,bqhd->bshd", left, right.float()).unflatten(2, (k.shape[2], -1)).sum(3)
        for left, right in ((d_scores, q), (weights, d_out))
    )
    return dq.to(q.dtype).contiguous(), dk.to(k.dtype).contiguous(), dv.to(v.dtype).contiguous()


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple:
    return *ranged_attention_backward(*ctx.saved_tensors, d_out, ctx.scale), *[None] * 5


torch.library.register_autograd(ranged_attention, _backward, setup_context=_save)


def _in_triton(q: Tensor) -> bool:
    return q.numel() > 0 and backend_name(q) != "reference"


def _packed(q: Tensor, *others: Tensor) -> list[Tensor]:
    """Contiguous, and with a row for each sequence."""
    return [tensor.expand(len(q), *tensor.shape[1:]).contiguous() for tensor in (q, *others)]


def _per_query_head(x: Tensor, q: Tensor) -> Tensor:
    return x.float().repeat_interleave(q.shape[2] // x.shape[2], dim=2)


def _scores(q: Tensor, k: Tensor, first_key: Tensor, last_key: Tensor, scale: float) -> Tensor:
    scores = torch.einsum("bqhd,bshd->bhqs", q.float(), _per_query_head(k, q)) * scale
    return scores.masked_fill(~_dense_mask(first_key, last_key, k.shape[1]), -math.inf)
