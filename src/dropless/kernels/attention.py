"""Attention over heads [B, S, H, d], plainly causal or with a range of keys for each query.

Documents, chunks, a split sequence and a cache all come down to such ranges.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


class KeyRanges(NamedTuple):
    """Contiguous int32 tensors whose first size is B or 1. All bounds are inclusive and never fall along a row."""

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
    dense = None
    if mask is not None:
        key = torch.arange(k.shape[1], device=k.device)
        dense = (key >= mask.first_key[:, None, :, None]) & (key <= mask.last_key[:, None, :, None])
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
