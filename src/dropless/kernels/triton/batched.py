"""The batched arithmetic of Muon's iteration.

cuBLAS, as torch calls it, first copies the addend to the result, and computes both halves of a symmetric one. torch
divides by a broadcast number one element at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropless.kernels.triton.sizes import ceil_div

_BLOCK, _STEP, _STAGES = 128, 64, 3  # which fit in 99 KB of shared memory
_SPAN = 4096  # elements that one program divides


@triton.jit
def _multiply(
    left: tl.tensor, right: tl.tensor, addend: tl.tensor, out: tl.tensor, alpha: tl.tensor, beta: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    LEFT_DOWN: tl.constexpr, LEFT_ACROSS: tl.constexpr, RIGHT_DOWN: tl.constexpr, RIGHT_ACROSS: tl.constexpr,
    OUT_DOWN: tl.constexpr, OUT_ACROSS: tl.constexpr,
    SYMMETRIC: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    tall: tl.constexpr = (HEIGHT + BLOCK - 1) // BLOCK
    matrix, tile = (tl.program_id(0) // TILES).to(tl.int64), tl.program_id(0) % TILES
    top, side = tile % tall, tile // tall
    if SYMMETRIC:  # `side` counts diagonals, which wrap around, so half of them reach each pair of tiles.
        side = (top + side) % tall
    row, column = top * BLOCK + tl.arange(0, BLOCK)[:, None], side * BLOCK + tl.arange(0, BLOCK)[None, :]
    in_height, in_width = (row < HEIGHT) | (HEIGHT % BLOCK == 0), (column < WIDTH) | (WIDTH % BLOCK == 0)
    k = tl.arange(0, STEP)
    left += matrix * HEIGHT * DEPTH + row * LEFT_DOWN + k[None, :] * LEFT_ACROSS
    right += matrix * DEPTH * WIDTH + k[:, None] * RIGHT_DOWN + column * RIGHT_ACROSS
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for done in range(0, DEPTH, STEP):
        in_depth = (k < DEPTH - done) | (DEPTH % STEP == 0)
        a = tl.load(left, in_height & in_depth[None, :], other=0.0)
        total = tl.dot(a, tl.load(right, in_width & in_depth[:, None], other=0.0), total)
        left += STEP * LEFT_ACROSS
        right += STEP * RIGHT_DOWN

    start, place, inside = matrix * HEIGHT * WIDTH, row * OUT_DOWN + column * OUT_ACROSS, in_height & in_width
    if addend is not None:
        total = alpha * total + beta * tl.load(addend + start + place, inside).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    tl.store(out + start + place, result, inside)
    if SYMMETRIC and top != side:
        tl.store(out + start + row * OUT_ACROSS + column * OUT_DOWN, result, inside)


@triton.jit
def _divide(matrices: tl.tensor, divisors: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> None:
    spans: tl.constexpr = (SIZE + SPAN - 1) // SPAN
    matrix, place = (tl.program_id(0) // spans).to(tl.int64), tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    matrices += matrix * SIZE + place
    quotient = tl.div_rn(tl.load(matrices, place < SIZE).to(tl.float32), tl.load(divisors + matrix).to(tl.float32))
    tl.store(matrices, quotient.to(matrices.dtype.element_ty), place < SIZE)


def divide_(matrices: Tensor, divisors: Tensor) -> Tensor:
    """Each by its own number. They are contiguous, or so once transposed."""
    size = matrices.shape[1] * matrices.shape[2]
    _divide[(len(matrices) * ceil_div(size, _SPAN),)](matrices, divisors, size, _SPAN, num_warps=8)
    return matrices


def multiply(
    left: Tensor, right: Tensor, addend: Tensor | None = None, alpha: float = 1, beta: float = 0,
    symmetric: bool = False,
) -> Tensor:  # fmt: skip
    """`left @ right`, or `alpha` times that plus `beta * addend`. Each is contiguous, or so once transposed."""
    (count, height, depth), width = left.shape, right.shape[2]
    out = left.new_empty(count, height, width) if addend is None else torch.empty_like(addend)
    tall, wide = ceil_div(height, _BLOCK), ceil_div(width, _BLOCK)
    tiles = tall * (tall + 1) // 2 if symmetric else tall * wide
    strides = (stride for matrices in (left, right, out) for stride in matrices.stride()[1:])
    _multiply[(count * tiles,)](
        left, right, addend, out, float(alpha), float(beta), height, width, depth, *strides, symmetric, tiles,
        _BLOCK, _STEP, num_warps=8, num_stages=_STAGES,
    )  # fmt: skip
    return out
