"""The two block-sparse products: dense x dense sampled at stored blocks, and stored blocks x dense.

One program of four warps makes one output tile, summing in fp32 in a fixed order; there are no barriers or atomics.
A block is covered by square tiles of 16 to 128. Loads are masked wherever a size is no multiple of the tile, so any
inner size is right. Block indices are trusted: `dropless.sparse.Matrix` checks them when it is built.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _sampled_kernel(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, row_indices: tl.tensor, column_indices: tl.tensor,
    depth: tl.tensor, left_row_stride: tl.tensor, left_depth_stride: tl.tensor, right_depth_stride: tl.tensor,
    right_column_stride: tl.tensor,
    BLOCK: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (BLOCK + TILE - 1) // TILE
    program = tl.program_id(0).to(tl.int64)
    block = program // (TILES * TILES)
    rows = program // TILES % TILES * TILE + tl.arange(0, TILE)
    columns = program % TILES * TILE + tl.arange(0, TILE)
    row_mask = ((rows < BLOCK) | (BLOCK % TILE == 0))[:, None]
    column_mask = ((columns < BLOCK) | (BLOCK % TILE == 0))[None, :]

    left += (tl.load(row_indices + block).to(tl.int64) * BLOCK + rows)[:, None] * left_row_stride
    right += (tl.load(column_indices + block).to(tl.int64) * BLOCK + columns)[None, :] * right_column_stride
    inner = tl.arange(0, STEP)
    left += inner.to(tl.int64)[None, :] * left_depth_stride
    right += inner.to(tl.int64)[:, None] * right_depth_stride

    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, STEP):
        live = inner < depth - start
        a = tl.load(left, row_mask & live[None, :], 0.0)
        b = tl.load(right, live[:, None] & column_mask, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += tl.full((), STEP, tl.int64) * left_depth_stride
        right += tl.full((), STEP, tl.int64) * right_depth_stride
    out += (block * BLOCK + rows)[:, None] * BLOCK + columns[None, :]
    tl.store(out, total.to(out.dtype.element_ty), row_mask & column_mask)


@triton.jit
def _sparse_kernel(
    blocks: tl.tensor, dense: tl.tensor, out: tl.tensor, offsets: tl.tensor, column_indices: tl.tensor,
    order: tl.tensor, width: tl.tensor, dense_depth_stride: tl.tensor, dense_column_stride: tl.tensor,
    TRANSPOSED: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (BLOCK + TILE - 1) // TILE
    STEPS: tl.constexpr = (BLOCK + STEP - 1) // STEP
    # Neighbouring programs share a row of blocks, which then stays in the L2 cache.
    program = tl.program_id(0).to(tl.int64)
    column_tiles = tl.cdiv(width, TILE)
    block_row = program // column_tiles // TILES
    rows = program // column_tiles % TILES * TILE + tl.arange(0, TILE)
    columns = program % column_tiles * TILE + tl.arange(0, TILE)
    row_mask = ((rows < BLOCK) | (BLOCK % TILE == 0))[:, None]
    column_mask = (columns < width)[None, :]

    inner = tl.arange(0, STEP)
    if TRANSPOSED:
        blocks += rows[:, None] + inner[None, :] * BLOCK
    else:
        blocks += rows[:, None] * BLOCK + inner[None, :]
    dense += inner.to(tl.int64)[:, None] * dense_depth_stride + columns[None, :] * dense_column_stride
    first = tl.load(offsets + block_row).to(tl.int64)
    count = (tl.load(offsets + block_row + 1) - first).to(tl.int32)

    # One flat loop over blocks and steps, since Triton pipelines only the innermost loop.
    total = tl.zeros((TILE, TILE), tl.float32)
    for step in range(count * STEPS):
        entry = first + step // STEPS
        start = step % STEPS * STEP
        live = (inner < BLOCK - start) | (BLOCK % STEP == 0)
        if TRANSPOSED:
            block_start = (tl.load(order + entry).to(tl.int64) * BLOCK + start) * BLOCK
        else:
            block_start = entry * BLOCK * BLOCK + start
        dense_start = (tl.load(column_indices + entry).to(tl.int64) * BLOCK + start) * dense_depth_stride
        a = tl.load(blocks + block_start, row_mask & live[None, :], 0.0)
        b = tl.load(dense + dense_start, live[:, None] & column_mask, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    out += (block_row * BLOCK + rows)[:, None] * width + columns[None, :]
    tl.store(out, total.to(out.dtype.element_ty), row_mask & column_mask)


def _tiling(blocking: int, dtype: torch.dtype) -> dict[str, Any]:
    """Three buffers of these sizes fit in 99 KiB of shared memory, which every GPU since Ampere has."""
    tile, step = (64, 32) if dtype == torch.float32 else (128, 64)
    cover = max(16, triton.next_power_of_2(blocking))
    return {"BLOCK": blocking, "TILE": min(tile, cover), "STEP": min(step, cover), "num_warps": 4}


def sampled_product(left: Tensor, right: Tensor, row_indices: Tensor, column_indices: Tensor, blocking: int) -> Tensor:
    """The listed blocks of `left @ right`, as [blocks, blocking, blocking]."""
    out = left.new_empty(len(row_indices), blocking, blocking)
    tiling = _tiling(blocking, left.dtype)
    programs = len(out) * triton.cdiv(blocking, tiling["TILE"]) ** 2
    with torch.cuda.device_of(left):
        _sampled_kernel[(programs,)](
            left, right, out, row_indices, column_indices, left.shape[1], *left.stride(), *right.stride(),
            num_stages=3, **tiling,
        )  # fmt: skip
    return out


def sparse_product(
    blocks: Tensor, dense: Tensor, offsets: Tensor, column_indices: Tensor, order: Tensor | None
) -> Tensor:
    """Compressed rows of blocks times `dense`. With `order`, entry i is the transpose of `blocks[order[i]]`."""
    blocking, block_rows, width = blocks.shape[-1], len(offsets) - 1, dense.shape[1]
    out = dense.new_empty(block_rows * blocking, width)
    tiling = _tiling(blocking, dense.dtype)
    programs = block_rows * triton.cdiv(blocking, tiling["TILE"]) * triton.cdiv(width, tiling["TILE"])
    with torch.cuda.device_of(dense):
        # Half of the stages go to fetching the indices, so five give three buffers.
        _sparse_kernel[(programs,)](
            blocks.contiguous(), dense, out, offsets, column_indices, order, width, *dense.stride(),
            TRANSPOSED=order is not None, num_stages=5, **tiling,
        )  # fmt: skip
    return out
