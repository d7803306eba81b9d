"""Cross-entropy of logits [T, V], replaced in place by their gradient.

One program takes one token. A first pass over its row finds the log-sum-exp; the second runs backwards, so that it
starts with what the L2 cache saw last, and writes scale * (softmax - one-hot).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)  # `tl.exp` spends three more instructions on subnormal results


@triton.jit
def _block(BLOCK: tl.constexpr) -> tl.tensor:
    """A block's columns as [groups, 4, 8], with a group of 32 for each thread."""
    group, load = tl.arange(0, BLOCK // 32)[:, None, None], tl.arange(0, 4)[None, :, None]
    return load * (BLOCK // 4) + group * 8 + tl.arange(0, 8)[None, None, :]


@triton.jit
def _row_log_sum_exp(row: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Each group has its own maximum and sum, which stay within a warp, so that the loop needs no barrier."""
    largest = tl.full((BLOCK // 32,), -1e30, tl.float32)  # finite, so that a block of -inf adds 0 and not NaN
    total = tl.zeros((BLOCK // 32,), tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + _block(BLOCK)
        logits = tl.load(row + column, column < columns, other=float("-inf")).to(tl.float32)
        new_largest = tl.maximum(largest, tl.max(tl.max(logits, 2), 1))
        total = total * _exp(largest - new_largest) + tl.sum(tl.sum(_exp(logits - new_largest[:, None, None]), 2), 1)
        largest = new_largest
    top = tl.max(largest)
    return top + tl.log(tl.sum(total * _exp(largest - top)))


@triton.jit
def log_sum_exp_kernel(logits_ptr: tl.tensor, lse_ptr: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    tl.store(lse_ptr + token, _row_log_sum_exp(logits_ptr + token * columns, columns, BLOCK))


@triton.jit(do_not_specialize=["first_row"])
def cross_entropy_kernel(
    logits_ptr: tl.tensor, labels_ptr: tl.tensor, lse_ptr: tl.tensor, scale_ptr: tl.tensor, losses_ptr: tl.tensor,
    columns: tl.tensor, first_row: tl.tensor,
    GRADIENT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = logits_ptr + token * columns
    label = tl.load(labels_ptr + token)
    here = (label >= first_row) & (label - first_row < columns)
    target = tl.where(here, label - first_row, -1).to(tl.int32)
    target_logit = tl.load(row + target, here, other=0.0).to(tl.float32)
    lse = _row_log_sum_exp(row, columns, BLOCK) if lse_ptr is None else tl.load(lse_ptr + token)
    tl.store(losses_ptr + token, tl.where(here, lse - target_logit, 0.0))
    if GRADIENT:
        tl.debug_barrier()  # the target's logit is read before another warp overwrites it
        scale = tl.where(label >= 0, tl.load(scale_ptr), 0.0)
        blocks = tl.cdiv(columns, BLOCK)
        for block in range(blocks):
            column = (blocks - 1 - block) * BLOCK + _block(BLOCK)
            logits = tl.load(row + column, column < columns, other=0.0, eviction_policy="evict_first")
            gradient = _exp(logits.to(tl.float32) - lse) * scale
            tl.store(row + column, gradient.to(logits.dtype), column < columns, eviction_policy="evict_first")
        tl.debug_barrier()  # the target's own store comes last
        tl.store(row + target, ((_exp(target_logit - lse) - 1) * scale).to(logits_ptr.dtype.element_ty), here)


def tile(columns: int) -> dict[str, int]:
    # Many warps to a row keep few rows in flight, so that the second pass finds them in the cache.
    most_warps = 16 if torch.version.hip else 32  # A program has up to 1,024 threads, and AMD's warps have up to 64.
    if columns % 16:  # Rows are then read an element at a time, which takes more registers than 32 warps have.
        most_warps = 16
    warps = min(max(triton.next_power_of_2(columns) // 4096, 1), most_warps)
    return {"BLOCK": 1024 * warps, "num_warps": warps}


def log_sum_exp(logits: Tensor) -> Tensor:
    tokens, columns = logits.shape
    lse = logits.new_empty(tokens, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        log_sum_exp_kernel[(tokens,)](logits.contiguous(), lse, columns, **tile(columns))
    return lse


def cross_entropy_(
    logits: Tensor, labels: Tensor, lse: Tensor | None, scale: Tensor, first_row: int, gradient: bool
) -> Tensor:
    assert logits.is_contiguous()
    tokens, columns = logits.shape
    losses = logits.new_empty(tokens, dtype=torch.float32)
    lse = None if lse is None else lse.contiguous()
    with torch.cuda.device_of(logits):
        cross_entropy_kernel[(tokens,)](
            logits, labels.contiguous(), lse, scale, losses, columns, first_row, gradient, **tile(columns)
        )
    return losses
