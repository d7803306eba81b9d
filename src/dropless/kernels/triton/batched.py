"""The batched products of Muon's iteration.

cuBLAS, as torch calls it, first copies the addend to the result, and computes both halves of a symmetric one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropless.kernels.triton.sizes import ceil_div

_TILE, _STEP = 128, 64  # three stages of these fit in 99 KB of shared memory


@triton.jit
def _multiply(
    left: tl.tensor, right: tl.tensor, addend: tl.tensor, out: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    height: tl.tensor, width: tl.tensor, depth: tl.tensor,
    left_down: tl.tensor, left_across: tl.tensor, right_down: tl.tensor, right_across: tl.tensor,
    out_down: tl.tensor, out_across: tl.tensor,
    SYMMETRIC: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    tall, wide = tl.cdiv(height, TILE), tl.cdiv(width, TILE)
    tiles = tall * (tall + 1) // 2 if SYMMETRIC else tall * wide
    matrix, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    top, side = tile % tall, tile // tall
    if SYMMETRIC:  # `side` counts diagonals, which wrap around, so half of them reach each pair of tiles.
        side = (top + side) % tall
    row, column, k = top * TILE + tl.arange(0, TILE), side * TILE + tl.arange(0, TILE), tl.arange(0, STEP)
    in_height, in_width = row[:, None] < height, column[None, :] < width
    left += matrix * height * depth + row[:, None] * left_down + k[None, :] * left_across
    right += matrix * depth * width + k[:, None] * right_down + column[None, :] * right_across
    total = tl.zeros([TILE, TILE], tl.float32)
    for done in range(0, depth, STEP):
        a = tl.load(left, in_height & (k[None, :] < depth - done), other=0.0)
        total = tl.dot(a, tl.load(right, in_width & (k[:, None] < depth - done), other=0.0), total)
        left += STEP * left_across
        right += STEP * right_down

    start, place = matrix * height * width, row[:, None] * out_down + column[None, :] * out_across
    if addend is not None:
        total = alpha * total + beta * tl.load(addend + start + place, in_height & in_width).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    tl.store(out + start + place, result, in_height & in_width)
    if SYMMETRIC and top != side:
        tl.store(out + start + row[:, None] * out_across + column[None, :] * out_down, result, in_height & in_width)


def multiply(
    left: Tensor, right: Tensor, addend: Tensor | None = None, alpha: float = 1, beta: float = 0,
    symmetric: bool = False,
) -> Tensor:  # fmt: skip
    """`left @ right`, or `alpha` times that plus `beta * addend`. Each is contiguous, or so once transposed."""
    (count, height, depth), width = left.shape, right.shape[2]
    out = left.new_empty(count, height, width) if addend is None else torch.empty_like(addend)
    tall, wide = ceil_div(height, _TILE), ceil_div(width, _TILE)
    strides = (stride for matrices in (left, right, out) for stride in matrices.stride()[1:])
    _multiply[(count * (tall * (tall + 1) // 2 if symmetric else tall * wide),)](
        left, right, addend, out, float(alpha), float(beta), height, width, depth, *strides, symmetric, _TILE, _STEP,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    return out
