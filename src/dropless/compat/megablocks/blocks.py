"""Lays routed tokens out as MegaBlocks does: sorted by expert, with each expert's rows padded to whole blocks."""

from collections.abc import Callable

import torch
from torch import Tensor

from dropless.sparse import Matrix


def count_tokens(expert_ids: Tensor, experts: int) -> Tensor:
    """Tokens for each expert, as int32. Unlike `bincount`, this does not wait for the device."""
    ids = expert_ids.flatten().long()
    return ids.new_zeros(experts).scatter_add_(0, ids, torch.ones_like(ids)).int()


def run_in_blocks(
    mlp: Callable[[Tensor, Matrix], Tensor],
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    experts: int,
    features: int,
    blocking: int,
) -> Tensor:
    """Each token's weighted sum of `mlp`'s rows for its experts. x is [T, d], ids and weights [T, K]; id -1 is none."""
    # Pairs without an expert form one more group, which all goes to one spare row after the last block.
    groups = torch.where(expert_ids < 0, experts, expert_ids).flatten().long()
    counts = count_tokens(groups, experts + 1).long()
    block_counts = (counts[:-1] + blocking - 1) // blocking
    expert_of_block_row = torch.repeat_interleave(block_counts)
    rows = len(expert_of_block_row) * blocking

    padding = block_counts * blocking - counts[:-1]
    padding_before = torch.cat([padding.new_zeros(1), padding.cumsum(0)])
    sorted_place = groups.argsort(stable=True).argsort()
    row_of_pair = (sorted_place + padding_before[groups]).clamp(max=rows).view(expert_ids.shape)

    padded = x.new_zeros(rows + 1, x.shape[1]).index_put((row_of_pair,), x[:, None])
    y = mlp(padded[:rows], _topology(expert_of_block_row, experts, features, blocking, x.dtype))
    y_of_pair = torch.nn.functional.pad(y, (0, 0, 0, 1))[row_of_pair]
    return (y_of_pair * weights[..., None]).sum(1).to(y.dtype)


def _topology(expert_of_block_row: Tensor, experts: int, features: int, blocking: int, dtype: torch.dtype) -> Matrix:
    """Each row of blocks stores the columns of its own expert."""
    block_rows, per_row, device = len(expert_of_block_row), features // blocking, expert_of_block_row.device
    blocks = torch.arange(block_rows * per_row, device=device)
    row_indices = blocks // per_row
    column_indices = expert_of_block_row[row_indices] * per_row + blocks % per_row
    offsets = torch.arange(block_rows + 1, device=device) * per_row
    data = torch.empty(len(blocks), blocking, blocking, dtype=dtype, device="meta")
    size = (block_rows * blocking, experts * features)
    return Matrix(size, data, row_indices.int(), column_indices.int(), offsets.int())
