"""MXFP8 as the Open Compute Project's microscaling formats define it, and its scales as Blackwell reads them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dropless.kernels.float8.formats import E4M3, from_blocks, in_blocks
from dropless.messages import DroplessError

_BIAS, _NAN = 127, 255  # of an e8m0 scale


def to_mxfp8(x: Tensor, rounding: str = "rceil") -> tuple[Tensor, Tensor]:
    """e4m3 values shaped like `x`, and an e8m0 scale for each 32 along the last axis, with torchao's bits.

    "rceil" takes the least power of two at which a block fits. "floor" takes 2 ** (floor(log2(largest)) - 8), and
    clips what is then above 448. A last block that is short is scaled by the values that it has.
    """
    if rounding not in ("rceil", "floor"):
        raise DroplessError(f"rounding is {rounding!r}; use 'rceil' or 'floor'.")
    if x.ndim == 0 or not x.is_floating_point():
        raise DroplessError(f"x is {x.dtype} {list(x.shape)}; it must hold floats and have at least one axis.")
    rows = x.detach().float()[..., None, :]
    blocks, limit = in_blocks(rows, "1x32"), torch.finfo(E4M3).max
    largest = blocks.abs().amax(-1, keepdim=True)
    if rounding == "rceil":
        exponent = (largest / limit).log2().ceil().clamp(-_BIAS, _BIAS).nan_to_num(_NAN - _BIAS).int() + _BIAS
        values = blocks * torch.where(exponent == 0, 1.0, (_BIAS - exponent.float()).exp2())
    else:
        exponent = ((largest.view(torch.int32) >> 23 & 255) - 8).clamp(min=0).masked_fill(largest.isnan(), _NAN)
        values = blocks / (exponent.clamp(min=1) << 23).view(torch.float32)
    data = from_blocks(values.clamp(-limit, limit), rows.shape)[..., 0, :].to(E4M3)
    return data, exponent[..., 0, 0, :, 0].to(torch.uint8).contiguous().view(torch.float8_e8m0fnu)


def swizzle(scale: Tensor) -> Tensor:
    """fp32 powers of two [..., rows, columns] -> e8m0 [..., any], padded to tiles of 128 by 4.

    Tiles follow each other row by row. Inside one, row r and column c lie at r % 32 * 16 + r // 32 * 4 + c.
    """
    exponents = (scale.view(torch.int32) >> 23).to(torch.uint8)
    padded = F.pad(exponents, (0, -scale.shape[-1] % 4, 0, -scale.shape[-2] % 128))
    tiles = padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32))
    return tiles.transpose(-4, -2).flatten(-5).view(torch.float8_e8m0fnu)
