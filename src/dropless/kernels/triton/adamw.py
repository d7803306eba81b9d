"""One pass over a parameter: clip its gradient, update Adam's moments and the master weight, and zero the gradient
sum. Each program takes BLOCK consecutive elements; the pass is bound by memory.

What depends on the gradient's norm is read from the device, so the host never waits. A skipped step is one whose
coefficients are all zero: it leaves every value as it was, and still zeroes the gradient.

`parallel/masters.py` explains the master's two halves, and `optim/rounding.py` the rounding of bf16 moments.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropless.kernels import hashing

_BLOCK = 1024
FIRST, SECOND = map(tl.constexpr, hashing.MULTIPLIERS)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * FIRST
    return (bits ^ ((bits >> 13) & 0x7FFFF)) * SECOND


@triton.jit
def _load(values: tl.tensor, inside: tl.tensor, low_bits: tl.tensor) -> tl.tensor:
    """fp32, or the bits of bf16 with `low_bits` added."""
    loaded = tl.load(values, inside, other=0)
    if loaded.dtype == tl.int16:
        loaded = ((loaded.to(tl.int32) << 16) + low_bits).to(tl.float32, bitcast=True)
    return loaded


@triton.jit
def _store_high_bits(values: tl.tensor, new: tl.tensor, inside: tl.tensor, carry: tl.tensor) -> None:
    tl.store(values, ((new.to(tl.int32, bitcast=True) + carry) >> 16).to(tl.int16), inside)


@triton.jit
def _adamw_kernel(
    weights: tl.tensor, remainders: tl.tensor, gradients: tl.tensor, means: tl.tensor, squares: tl.tensor,
    row_keys: tl.tensor, column_keys: tl.tensor, steps: tl.tensor, coefficients: tl.tensor,
    size: tl.tensor, eps: tl.tensor, weight_decay: tl.tensor, l2_penalty: tl.tensor,
    COLUMNS: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = first + tl.arange(0, BLOCK)
    inside = offsets < size
    clip = tl.load(coefficients)
    mean_rate = tl.load(coefficients + 1)
    square_rate = tl.load(coefficients + 2)
    step_size = tl.load(coefficients + 3)
    square_correction = tl.load(coefficients + 4)
    lr = tl.load(coefficients + 5)

    remainder = 0 if remainders is None else tl.load(remainders + offsets, inside, other=0).to(tl.int32)
    master = _load(weights + offsets, inside, remainder)
    gradient = _load(gradients + offsets, inside, 0)
    mean = _load(means + offsets, inside, 0)
    square = _load(squares + offsets, inside, 0)
    if row_keys is not None:
        start = tl.multiple_of((first % COLUMNS).to(tl.int32), ALIGNED)
        along = start + tl.arange(0, BLOCK)  # from the start of the first element's row
        row_key = tl.load(row_keys + first // COLUMNS + along // COLUMNS, inside, other=0)
        noise = _mix(_mix(row_key + tl.load(steps).to(tl.int32)) + tl.load(column_keys + along % COLUMNS))

    gradient = tl.where(clip > 0, gradient, 0.0) * clip + l2_penalty * master  # 0 * NaN would be NaN
    mean += mean_rate * (gradient - mean)
    square += square_rate * (gradient * gradient - square)
    master *= 1 - lr * weight_decay
    master -= step_size * mean / (tl.sqrt(square) * square_correction + eps)

    # Zeros, even for NaN, that wait for the gradient: a store to a line that is still being loaded halves the rate.
    tl.store(gradients + offsets, tl.minimum(tl.abs(gradient), 0.0), inside)
    if remainders is None:
        tl.store(weights + offsets, master, inside)
    else:
        bits = tl.where(master == master, master.to(tl.int32, bitcast=True), 0x7FC00000)
        _store_high_bits(weights + offsets, bits, inside, 0x8000)
        tl.store(remainders + offsets, bits.to(tl.int16), inside)
    if row_keys is None:
        tl.store(means + offsets, mean, inside)
        tl.store(squares + offsets, square, inside)
    else:
        _store_high_bits(means + offsets, mean, inside, noise & 0xFFFF)
        _store_high_bits(squares + offsets, square, inside, (noise >> 16) & 0xFFFF)


def adamw_update(
    weight: Tensor,
    remainder: Tensor | None,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    keys: tuple[Tensor, Tensor] | None,
    steps: Tensor,
    coefficients: Tensor,
    eps: float,
    weight_decay: float,
    l2_penalty: float,
) -> None:
    """Update contiguous tensors of one shape in place. A bf16 weight has a `remainder`, and bf16 moments `keys`."""
    size, columns = weight.numel(), len(keys[1]) if keys else 1
    _adamw_kernel[(triton.cdiv(size, _BLOCK),)](
        _bits(weight), remainder, *map(_bits, (gradient, mean, square)), *(keys or (None, None)), steps, coefficients,
        size, eps, weight_decay, l2_penalty, columns, math.gcd(columns, _BLOCK), _BLOCK, num_warps=8,
    )  # fmt: skip
    torch.autograd.graph.increment_version(weight)


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int16) if values.dtype == torch.bfloat16 else values
