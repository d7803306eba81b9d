"""`stk.random`, drawing from torch's generator."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dropless.messages import DroplessError
from dropless.sparse import Matrix, to_sparse


def dense_mask(rows: int, cols: int, sparsity: float, blocking: int = 1) -> Tensor:
    """An fp32 matrix of ones in which the share `sparsity` of the blocks, chosen at random, is zero."""
    if not 0 <= sparsity <= 1:
        raise DroplessError(f"sparsity is {sparsity}; it must be between 0 and 1.")
    if rows % blocking or cols % blocking:
        raise DroplessError(f"rows ({rows}) and cols ({cols}) must be multiples of blocking ({blocking}).")
    grid = (rows // blocking, cols // blocking)
    kept = torch.randperm(math.prod(grid)).view(grid) < round(math.prod(grid) * (1 - sparsity))
    return kept.repeat_interleave(blocking, 0).repeat_interleave(blocking, 1).float()


def mask(m: int, n: int, sparsity: float, blocking: int = 1) -> Matrix:
    """`dense_mask` as a sparse fp16 matrix."""
    return to_sparse(dense_mask(m, n, sparsity, blocking).half(), blocking)


def randn(shape: Sequence[int], sparsity: float, blocking: int = 1) -> Matrix:
    """Normal fp16 values in random blocks."""
    ones = mask(math.prod(shape[:-1]), shape[-1], sparsity, blocking)
    return ones.with_data(torch.randn_like(ones.data)).view(*shape)
