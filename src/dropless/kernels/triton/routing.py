"""Count the chosen experts, and sort the (token, expert) pairs by expert.

The sort is a stable counting sort in three launches: count each chunk of pairs, scan each expert's counts
over the chunks, and place each pair. Comparisons are summed along their first axis, which lies within a thread.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropless.kernels import interface
from dropless.kernels.interface import Routes
from dropless.kernels.triton.launch import launch
from dropless.kernels.triton.sizes import ceil_div, power_of_two

SKIPPED = tl.constexpr(interface.SKIPPED)
INVALID = tl.constexpr(interface.INVALID)
CHUNK = tl.constexpr(128)


@triton.jit
def _load_ids(ids: tl.tensor, pair: tl.tensor, num_pairs: tl.tensor, E: tl.constexpr) -> tl.tensor:
    expert = tl.load(ids + pair, pair < num_pairs, other=0).to(tl.int64)
    expert = tl.where((expert < SKIPPED) | (expert >= E), INVALID, expert)
    return tl.where(pair < num_pairs, expert, SKIPPED).to(tl.int32)


@triton.jit(do_not_specialize=["length", "parts"])
def _count(
    ids: tl.tensor, counts: tl.tensor, length: tl.tensor, parts: tl.tensor,
    E: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, part = (tl.program_id(0) // parts).to(tl.int64), tl.program_id(0) % parts
    chosen = _load_ids(ids + row * length, part * BLOCK + tl.arange(0, BLOCK), length, E)
    total = tl.histogram(tl.where(chosen >= 0, chosen, E), BINS).to(counts.dtype.element_ty)
    expert = tl.arange(0, BINS)
    tl.atomic_add(counts + row * E + expert, total, expert < E, sem="relaxed")


def count(expert_ids: Tensor, counts: Tensor) -> None:
    (rows, length), num_experts = expert_ids.shape, counts.shape[1]
    block = 4096  # few programs, since they all add to the same counts
    parts, bins = ceil_div(length, block), max(32, power_of_two(num_experts + 1))
    launch(_count, (rows * parts, 1), [expert_ids, counts], [length, parts], (num_experts, bins, block), warps=16)


@triton.jit(do_not_specialize=["num_pairs", "num_chunks"])
def _count_chunks(
    ids: tl.tensor, table: tl.tensor, num_pairs: tl.tensor, num_chunks: tl.tensor,
    E: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    chunk = tl.program_id(0)
    expert = tl.program_id(1) * BLOCK_E + tl.arange(0, BLOCK_E)
    chosen = _load_ids(ids, chunk * CHUNK + tl.arange(0, CHUNK), num_pairs, E)
    total = tl.sum((chosen[:, None] == expert[None, :]).to(tl.int32), 0)
    tl.store(table + E + expert.to(tl.int64) * num_chunks + chunk, total, expert < E)


@triton.jit(do_not_specialize=["num_chunks"])
def _scan_chunks(table: tl.tensor, num_chunks: tl.tensor, E: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """`table` is [E] totals, written here, and then [E, chunks] counts, which become the counts before each chunk."""
    expert = tl.program_id(0)
    counts = table + E + expert.to(tl.int64) * num_chunks
    total = 0
    for start in range(0, num_chunks, BLOCK):
        chunk = start + tl.arange(0, BLOCK)
        here = tl.load(counts + chunk, chunk < num_chunks, other=0)
        tl.store(counts + chunk, total + tl.cumsum(here, 0) - here, chunk < num_chunks)
        total += tl.sum(here, 0)
    tl.store(table + expert, total)


@triton.jit(do_not_specialize=["num_pairs", "num_chunks", "num_rows"])
def _place_pairs(
    ids: tl.tensor, weights: tl.tensor, table: tl.tensor, offsets: tl.tensor, busiest: tl.tensor, tokens: tl.tensor,
    row_weights: tl.tensor, rows: tl.tensor, num_pairs: tl.tensor, num_chunks: tl.tensor, num_rows: tl.tensor,
    E: tl.constexpr, K: tl.constexpr, ALL_E: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    every = tl.arange(0, ALL_E)
    totals = tl.load(table + every, every < E, other=0)
    if program <= E:
        tl.store(offsets + program, tl.minimum(tl.sum(tl.where(every < program, totals, 0), 0), num_rows))
    if program < E:
        own = tl.load(table + program)
        ahead = (totals > own) | ((totals == own) & (every < program))
        tl.store(busiest + tl.sum(ahead.to(tl.int32), 0), program)

    lane = tl.arange(0, CHUNK)
    pair = program * CHUNK + lane
    chosen = _load_ids(ids, pair, num_pairs, E)
    live = chosen >= 0
    row = tl.gather(tl.cumsum(totals, 0) - totals, tl.maximum(chosen, 0), 0)
    row += tl.load(table + E + chosen.to(tl.int64) * num_chunks + program, live, other=0)
    row += tl.sum(((chosen[:, None] == chosen[None, :]) & (lane[:, None] < lane[None, :])).to(tl.int32), 0)
    placed = live & (row < num_rows)
    tl.store(rows + pair, tl.where(placed, row, tl.where(live, INVALID, chosen)), pair < num_pairs)
    tl.store(tokens + row, pair // K, placed)
    tl.store(row_weights + row, tl.load(weights + pair, placed), placed)


def sort_pairs(expert_ids: Tensor, weights: Tensor, num_experts: int, num_rows: int) -> Routes:
    num_pairs = expert_ids.numel()
    num_chunks = ceil_div(num_pairs, CHUNK.value)
    int32 = expert_ids if expert_ids.dtype == torch.int32 else expert_ids.new_empty(0, dtype=torch.int32)
    table = int32.new_empty(num_experts * (1 + num_chunks))
    offsets, busiest, tokens = int32.new_empty(num_experts + 1), int32.new_empty(num_experts), int32.new_empty(num_rows)
    routes = Routes(offsets, busiest, tokens, weights.new_empty(num_rows), int32.new_empty(expert_ids.shape))
    block_e = min(128, power_of_two(num_experts))
    grid = num_chunks, ceil_div(num_experts, block_e)
    launch(_count_chunks, grid, [expert_ids, table], [num_pairs, num_chunks], (num_experts, block_e))
    launch(_scan_chunks, (num_experts, 1), [table], [num_chunks], (num_experts, 2048))
    grid = max(num_chunks, num_experts + 1), 1
    constants = num_experts, max(expert_ids.shape[1], 1), power_of_two(num_experts + 1)
    launch(_place_pairs, grid, [expert_ids, weights, table, *routes], [num_pairs, num_chunks, num_rows], constants)
    return routes
