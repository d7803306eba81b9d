"""Cast matrices to 8 bits, as they are and transposed: 8-bit tensor cores cannot transpose an operand."""

import functools
from typing import Any

import torch
from torch import Tensor

from dropless.kernels.backend import backend_name
from dropless.kernels.float8.formats import (
    BLOCKS,
    E4M3,
    HEADROOM,
    SAMPLE_STEP,
    Quantized,
    from_blocks,
    in_blocks,
    scale_shape,
)
from dropless.kernels.operator import operator

_LEAST_MAGNITUDE = 1e-12  # that "tensor" scales by, as in torchao


def quantize(x: Tensor, scaling: str, dtype: torch.dtype = E4M3) -> Quantized:
    return quantize_both_ways(x, scaling, dtype, transposed=False)[0]


def quantize_both_ways(
    x: Tensor, scaling: str, dtype: torch.dtype = E4M3, *, plain: bool = True, transposed: bool = True
) -> tuple[Quantized, Quantized]:
    """The casts of `x` and of `x.mT`, from one reading of it. One that is not asked for is empty."""
    x = x.detach()
    # Outside the operator, so that the compiler can fold this pass into the kernel that makes x.
    largest = _largest(x) if scaling in ("tensor", "matrix") and (plain or transposed) else None
    data, scale, data_t, scale_t = cast_to_8_bits(x, largest, scaling, dtype, plain, transposed)
    return Quantized(data, scale, scaling), Quantized(data_t, scale_t, scaling)


def _fake_cast(x: Tensor, _: Any, scaling: str, dtype: torch.dtype, plain: bool, transposed: bool) -> tuple:
    parts = []
    for shape, wanted in ((x.shape, plain), (x.mT.shape, transposed)):
        parts.append(x.new_empty(shape if wanted else (0,), dtype=dtype))
        parts.append(x.new_empty(scale_shape(shape, scaling) if wanted else (0,), dtype=torch.float32))
    return tuple(parts)


@operator(_fake_cast)
def cast_to_8_bits(
    x: Tensor, largest: Tensor | None, scaling: str, dtype: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The values and scales of x, then those of its transpose. `largest` is each matrix's, where that is needed."""
    parts = list(_fake_cast(x, largest, scaling, dtype, plain, transposed))
    if x.numel() == 0 or not (plain or transposed):
        for scale in parts[1::2]:
            scale.fill_(1)
    elif _has_kernel(x):
        from dropless.kernels.triton.casts import cast_into

        cast_into(x, largest, scaling, parts[:2] if plain else None, parts[2:] if transposed else None)
    else:
        if scaling == "sampled":
            guess, largest = _largest(x[..., ::SAMPLE_STEP, :]).float() * HEADROOM, _largest(x)
            largest = guess.where(largest * _multiplier(guess, scaling, dtype) <= torch.finfo(dtype).max, largest)
        if plain:
            parts[:2] = _cast(x, largest, scaling, dtype)
        if transposed:
            parts[2:] = _cast(x.mT, largest, scaling, dtype)
    return parts[0], parts[1], parts[2], parts[3]


def _cast(x: Tensor, largest: Tensor | None, scaling: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    blocks, limit = in_blocks(x.float(), scaling), torch.finfo(dtype).max
    if BLOCKS[scaling] != (0, 0) or largest is None:
        largest = blocks.abs().amax((-3, -1))
    multiplier = _multiplier(largest.float(), scaling, dtype)
    values = (blocks * multiplier[..., None, :, None]).clamp_(-limit, limit)
    return from_blocks(values, x.shape).to(dtype), multiplier.reciprocal().contiguous()


def _multiplier(largest: Tensor, scaling: str, dtype: torch.dtype) -> Tensor:
    """The reciprocal of the scale."""
    limit = torch.finfo(dtype).max
    if scaling == "tensor":
        multiplier = torch.full_like(largest, limit) / largest.clamp(min=_LEAST_MAGNITUDE)
    else:
        # Both types' limits are 1.75 times a power of two. The sum carries where the mantissa is above that.
        exponent = ((largest.view(torch.int32) + 0x1FFFFF) >> 23) - (int(limit).bit_length() - 1)
        multiplier = ((254 - exponent.clamp(min=1)) << 23).view(torch.float32)
    return multiplier.where(largest.isfinite(), torch.nan)


def _largest(x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and x.is_cuda and x.numel():
        return torch.linalg.vector_norm(x, torch.inf, (-2, -1), keepdim=True)  # in one pass
    if x.shape[-1] == 0 or x.shape[-2] == 0:
        return x.new_zeros(*x.shape[:-2], 1, 1)
    return x.abs().amax((-2, -1), keepdim=True)


def _has_kernel(x: Tensor) -> bool:
    return has_float8(x.device) and backend_name(x) != "reference"


@functools.cache
def has_float8(device: torch.device) -> bool:
    """NVIDIA's GPUs convert and multiply 8-bit floats from Ada on."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)
