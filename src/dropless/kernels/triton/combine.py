"""From rows in expert order back to tokens. Each sum runs in a fixed order, so results repeat bit for bit."""

import triton
import triton.language as tl
from torch import Tensor

from dropless.kernels.interface import Routes
from dropless.kernels.triton.launch import launch
from dropless.kernels.triton.routing import INVALID
from dropless.kernels.triton.sizes import ceil_div


@triton.jit(do_not_specialize=["T"])
def _combine(
    values: tl.tensor, rows: tl.tensor, out: tl.tensor, T: tl.tensor,
    WIDTH: tl.constexpr, K: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    across: tl.constexpr = (WIDTH + BLOCK_W - 1) // BLOCK_W
    token = (tl.program_id(0) // across).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    column = (tl.program_id(0) % across) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    inside = (token < T) & (column < WIDTH)
    total = tl.zeros([BLOCK_T, BLOCK_W], tl.float32)
    for k in tl.static_range(K):
        row = tl.load(rows + token * K + k, token < T, other=0)
        total += tl.load(values + row.to(tl.int64) * WIDTH + column, inside & (row >= 0), other=0.0).to(tl.float32)
        total += tl.where(row == INVALID, float("nan"), 0.0)
    tl.store(out + token * WIDTH + column, total, inside)


def combine(rows: Tensor, routes: Routes) -> Tensor:
    (num_tokens, top_k), width = routes.rows.shape, rows.shape[1]
    out = rows.new_empty(num_tokens, width)
    block_t, block_w = (2 if top_k >= 4 else 8), 512
    grid = ceil_div(num_tokens, block_t) * ceil_div(width, block_w)
    launch(_combine, (grid, 1), [rows, routes.rows, out], [num_tokens], (width, top_k, block_t, block_w))
    return out


@triton.jit(do_not_specialize=["num_pairs", "num_rows"])
def _sum_parts(
    parts: tl.tensor, rows: tl.tensor, out: tl.tensor, num_pairs: tl.tensor, num_rows: tl.tensor,
    PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + pair, pair < num_pairs, other=-1)
    total = tl.zeros([BLOCK], tl.float32)
    for part in range(PARTS):
        total += tl.load(parts + part * num_rows.to(tl.int64) + row, row >= 0, other=0.0)
    tl.store(out + pair, total, pair < num_pairs)


def sum_parts(parts: Tensor, routes: Routes) -> Tensor:
    """[T, K] sums over the first axis of `parts` [any, P]."""
    out = parts.new_empty(routes.rows.shape)
    (num_parts, num_rows), num_pairs = parts.shape, out.numel()
    grid = ceil_div(num_pairs, 128), 1
    launch(_sum_parts, grid, [parts, routes.rows, out], [num_pairs, num_rows], (num_parts, 128))
    return out
