"""Inputs and comparisons for the block-sparse and compatibility tests."""

import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from dropless import sparse


class Target(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype


TARGETS = [
    pytest.param(Target("reference", "cpu", torch.float32), id="reference"),
    pytest.param(
        Target("triton", "cpu", torch.float32),
        id="interpreter",
        marks=pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off beside a GPU"),
    ),
    pytest.param(Target("", "cuda", torch.bfloat16), id="gpu", marks=pytest.mark.gpu),
]


def on(target):
    return mock.patch.dict(os.environ, DROPLESS_BACKEND=target.backend)


def assert_near(result, expected, dtype, roundings=1):
    """Every element is within `roundings` units of rounding, at the size of the largest one."""
    unit = 1e-5 if dtype == torch.float32 else torch.finfo(dtype).eps
    result, expected = result.detach().double().cpu(), expected.detach().double().cpu()
    largest = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(result, expected, rtol=0, atol=roundings * unit * largest)


def buried(values, layout="rows"):
    """A copy of a matrix at an odd offset inside a buffer of NaN."""
    if layout == "columns":
        return buried(values.t()).t()
    (height, width), gap = values.shape, 2 if layout == "spaced" else 1
    buffer = values.new_full((height + 2, gap * width + 35), torch.nan)
    return buffer[1 : height + 1, 3 : 3 + gap * width : gap].copy_(values).detach()


def random_matrix(grid, blocking, density, target, transposed=False):
    """A sparse matrix built by hand, and the mask of its elements."""
    kept = torch.rand(grid) < density
    rows, columns = kept.nonzero(as_tuple=True)
    offsets = torch.cat([torch.zeros(1), kept.sum(1).cumsum(0)]).int()
    data = torch.randn(len(rows), blocking, blocking).to(target.dtype)
    size = (grid[0] * blocking, grid[1] * blocking)
    matrix = sparse.Matrix(size, data, rows.short(), columns.short(), offsets).to(target.device)
    mask = kept.repeat_interleave(blocking, 0).repeat_interleave(blocking, 1)
    return (matrix.t(), mask.t()) if transposed else (matrix, mask)
