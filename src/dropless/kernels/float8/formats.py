"""What an 8-bit matrix is: its values, its scales, and the block of values that each scale covers.

Both operands of a product are stored with its depth as their last axis.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# Rows and columns that share a scale; 0 is the whole axis. A scale is the least power of two at which its block
# fits, with two exceptions:
#   "tensor"   maps the largest value onto the type's largest.
#   "sampled"  leaves HEADROOM over the largest value of every SAMPLE_STEP-th row, so that the cast need not wait for
#              a pass over the rest. A matrix that then does not fit is scaled as by "matrix".
BLOCKS = {
    "tensor": (0, 0),
    "matrix": (0, 0),
    "sampled": (0, 0),
    "row": (1, 0),
    "128x128": (128, 128),
    "1x128": (1, 128),
    "1x32": (1, 32),
}
SAMPLE_STEP, HEADROOM = 64, 8


class Scalings(NamedTuple):
    """Of the experts' operands: names from `BLOCKS`, all with scales that are powers of two."""

    tokens: str  # x and the output's gradient
    rows: str  # A and the gradient of H
    weights: str


class Quantized(NamedTuple):
    """Stands for `data * scale`. A block that held a NaN or an infinity has NaN for its scale and its values."""

    data: Tensor  # [..., rows, columns], contiguous
    scale: Tensor  # [..., blocks of rows, blocks of columns] fp32; the last block of an axis may be short
    scaling: str

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Exact in fp32 and bf16 for scales that are powers of two, unless a value was rounded past the largest."""
        wide = torch.float32 if dtype == torch.float16 else dtype
        values = in_blocks(self.data.to(wide), self.scaling).mul_(self.scale.to(wide)[..., None, :, None])
        limit = torch.finfo(dtype).max
        return from_blocks(values.clamp_(-limit, limit).to(dtype), self.data.shape)


def scale_shape(shape: Sequence[int], scaling: str) -> tuple[int, ...]:
    (*stack, height, width), (rows, columns) = shape, BLOCKS[scaling]
    return *stack, (height + rows - 1) // rows if rows else 1, (width + columns - 1) // columns if columns else 1


def empty_cast(like: Tensor, shape: Sequence[int], scaling: str, dtype: torch.dtype) -> Quantized:
    scale = like.new_empty(scale_shape(shape, scaling), dtype=torch.float32)
    return Quantized(like.new_empty(shape, dtype=dtype), scale, scaling)


def in_blocks(x: Tensor, scaling: str) -> Tensor:
    """[..., blocks of rows, rows in one, blocks of columns, columns in one], padded with zeros."""
    (height, width), (down, across) = x.shape[-2:], scale_shape(x.shape, scaling)[-2:]
    rows, columns = BLOCKS[scaling][0] or height, BLOCKS[scaling][1] or width
    if down * rows != height or across * columns != width:
        x = F.pad(x, (0, across * columns - width, 0, down * rows - height))
    return x.unflatten(-1, (across, columns)).unflatten(-3, (down, rows))


def from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]].contiguous()


def gradient_type(scaling: str) -> torch.dtype:
    """One scale for a whole gradient needs the wider range."""
    return E5M2 if BLOCKS[scaling] == (0, 0) else E4M3
