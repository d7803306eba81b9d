"""Add a contiguous gradient to a sum: element by element, or each of its rows to a chosen row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropless.kernels.triton.launch import launch
from dropless.kernels.triton.sizes import ceil_div

_BLOCK = 2048


@triton.jit
def _add_into(total: tl.tensor, gradient: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < size) + tl.load(gradient + at, at < size).to(tl.float32), at < size)


def add_into(total: Tensor, gradient: Tensor) -> None:
    launch(_add_into, (ceil_div(total.numel(), _BLOCK), 1), [total, gradient], [total.numel()], (_BLOCK,))


@triton.jit
def _add_rows_into(
    total: tl.tensor, gradient: tl.tensor, ordered: tl.tensor, order: tl.tensor, ends: tl.tensor, width: tl.tensor,
    SKIPPED: tl.constexpr, AT_ONCE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each place in the sorted rows. The first of a run of equal ones sums the run."""
    place, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(ordered + place).to(tl.int64)
    if (row != SKIPPED) & (row != tl.load(ordered + place - 1, place > 0, other=-1)):
        end, sums = tl.load(ends + place), tl.zeros((AT_ONCE, BLOCK), tl.float32)
        for start in range(place, end, AT_ONCE):
            at = start + tl.arange(0, AT_ONCE)[:, None]
            source = gradient + tl.load(order + at, at < end, other=0) * width + column
            sums += tl.load(source, (at < end) & (column < width), other=0.0).to(tl.float32)
        target = total + row * width + column
        tl.store(target, tl.load(target, column < width) + tl.sum(sums, 0), column < width)


def add_rows_into(total: Tensor, rows: Tensor, gradient: Tensor, skipped: int | None) -> None:
    (ordered, order), width = rows.sort(stable=True), total.shape[1]
    tensors = [total, gradient, ordered, order, torch.searchsorted(ordered, ordered, right=True, out_int32=True)]
    constants = -1 if skipped is None else skipped, 16, 512
    launch(_add_rows_into, (len(rows), ceil_div(width, 512)), tensors, [width], constants)
