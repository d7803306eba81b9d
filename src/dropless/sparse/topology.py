"""Where a block-sparse matrix keeps its blocks: the index tensors, how they are derived and how they are checked."""

from typing import NamedTuple

import torch
from torch import Tensor

from dropless.messages import DroplessError


class Topology(NamedTuple):
    """Blocks are stored row by row. The last three tensors walk the same blocks column by column."""

    row_indices: Tensor  # [blocks]
    column_indices: Tensor  # [blocks]
    offsets: Tensor  # [block rows + 1]: where each row's blocks start
    column_indices_t: Tensor  # [blocks]: each block's row, in column order
    offsets_t: Tensor  # [block columns + 1]: where each column starts in that order
    block_offsets_t: Tensor  # [blocks]: each block's place in storage, in column order


def offsets_of(sorted_indices: Tensor, count: int) -> Tensor:
    """Where each of the values 0 to `count` starts in an ascending tensor."""
    values = torch.arange(count + 1, device=sorted_indices.device)
    return torch.searchsorted(sorted_indices.long().contiguous(), values, out_int32=True)


def column_order(row_indices: Tensor, column_indices: Tensor, block_columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last three tensors of a topology, from the first two."""
    columns, order = column_indices.int().sort(stable=True)
    return row_indices[order], offsets_of(columns, block_columns), order.int()


def check_layout(indices: dict[str, Tensor], blocks: int, block_rows: int, block_columns: int) -> None:
    """Refuse index tensors of the wrong type, length or device."""
    lengths = {"offsets": block_rows + 1, "offsets_t": block_columns + 1}
    for name, index in indices.items():
        length = lengths.get(name, blocks)
        if index.dtype not in (torch.int16, torch.int32, torch.int64):
            raise DroplessError(f"{name} is {index.dtype}; it must be int16, int32 or int64.")
        if index.shape != (length,):
            raise DroplessError(
                f"{name} has shape {tuple(index.shape)}, but {blocks} stored blocks in a grid of "
                f"{block_rows} x {block_columns} need ({length},)."
            )
        if index.device != indices["offsets"].device:
            raise DroplessError(f"{name} is on {index.device} and offsets on {indices['offsets'].device}.")


def check_values(topology: Topology) -> None:
    """Refuse indices that point outside the matrix or contradict each other. This waits for the device, once."""
    rows, columns, offsets, rows_t, offsets_t, order = (index.long() for index in topology)
    block_rows, block_columns = len(offsets) - 1, len(offsets_t) - 1
    places = (rows * block_columns + columns).sort().values
    stored = torch.arange(len(order), device=order.device)
    clamped = order.clamp(0, max(len(order) - 1, 0))
    faults = {
        f"row_indices must lie in 0..{block_rows - 1}": (rows < 0) | (rows >= block_rows),
        f"column_indices must lie in 0..{block_columns - 1}": (columns < 0) | (columns >= block_columns),
        "row_indices must ascend": rows.diff() < 0,
        "offsets must say where each row starts in row_indices": offsets != offsets_of(rows, block_rows),
        "a block is listed twice": places.diff() == 0,
        "block_offsets_t must name each block once": order.sort().values != stored,
        "block_offsets_t must put the blocks in column order": columns[clamped].diff() < 0,
        "column_indices_t must be row_indices in the order of block_offsets_t": rows_t != rows[clamped],
        "offsets_t must say where each column starts": offsets_t != offsets_of(columns[clamped], block_columns),
    }
    found = torch.stack([wrong.any() for wrong in faults.values()]).tolist()
    if any(found):
        raise DroplessError(
            f"The topology does not fit a grid of {block_rows} x {block_columns} blocks: "
            f"{list(faults)[found.index(True)]}."
        )
