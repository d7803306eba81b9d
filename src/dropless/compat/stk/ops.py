"""`stk.ops`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dropless import sparse
from dropless.sparse import Matrix, dds, dsd, mul, sdd

__all__ = ["dds", "dsd", "mul", "ones_like", "row_indices", "sdd", "sum", "to_dense", "to_sparse"]

# stk's conversions cut the graph, and its users count on getting leaves from them.
to_dense = torch.no_grad()(sparse.to_dense)
to_sparse = torch.no_grad()(sparse.to_sparse)


def ones_like(x: Matrix) -> Matrix:
    return x.with_data(torch.ones_like(x.data))


def sum(x: Matrix) -> Tensor:
    return x.data.sum()


def row_indices(shape: Sequence[int], data: Tensor, offsets: Tensor, column_indices: Tensor) -> Tensor:
    """The row of each stored block. As in stk, `shape` and `data` are not needed for that."""
    blocks = torch.arange(len(column_indices), device=offsets.device)
    return torch.searchsorted(offsets[1:].long().contiguous(), blocks, right=True).to(column_indices.dtype)
