"""The experts' 8-bit products on Hopper's tensor cores: `ragged_rows.cu` with FLOAT8 set.

The kernel loads two 8-bit values as one 16-bit element, so it is told half the depth. What it cannot take is emulated.
"""

from ctypes import c_void_p

import torch
from torch import Tensor

from dropless.kernels.float8 import emulated
from dropless.kernels.float8.formats import BLOCKS, E4M3, E5M2, Quantized, empty_cast, gradient_type
from dropless.kernels.hopper import maps, products, variants
from dropless.kernels.interface import Form, Routes
from dropless.kernels.triton.combine import sum_parts
from dropless.messages import notice


def project_up(
    x: Quantized, gate_up: Quantized, routes: Routes, form: Form, scaling: str, dtype: torch.dtype
) -> tuple[Tensor, Quantized]:
    width = gate_up.data.shape[1] // (1 + form.gated)
    fused = _casts_in_epilogue(scaling, width, form)
    kernel = _kernel("project_up", x, gate_up, width, routes, form, dtype, fused)
    if kernel is None:
        return emulated.project_up(x, gate_up, routes, form, scaling, dtype)
    h = x.data.new_empty(routes.tokens.shape[0], gate_up.data.shape[1], dtype=dtype)
    shape = h.shape[0], width
    a, cast = (None, empty_cast(h, shape, scaling, E4M3)) if fused else (h.new_empty(shape), None)
    scales = _scales(x, gate_up, routes, cast, gathered=True)
    products.launch(kernel, routes, h, right_map=_map(gate_up, width), gathered=x.data, activation=a, float8=scales)
    if a is not None:
        return h, emulated.quantize_rows(a, routes, scaling, E4M3)
    assert cast is not None
    return h, cast


def multiply_rows(rows: Quantized, matrices: Quantized, routes: Routes, dtype: torch.dtype) -> Tensor:
    width = matrices.data.shape[1]
    kernel = _kernel("multiply_rows", rows, matrices, width, routes, None, dtype, False)
    if kernel is None:
        return emulated.multiply_rows(rows, matrices, routes, dtype)
    out = rows.data.new_empty(rows.data.shape[0], width, dtype=dtype)
    left_map, scales = maps.ragged_rows(_in_pairs(rows)), _scales(rows, matrices, routes, None, gathered=False)
    products.launch(kernel, routes, out, left_map=left_map, right_map=_map(matrices, width), float8=scales)
    return out


def project_back(
    dy: Quantized, down: Quantized, h: Tensor, routes: Routes, form: Form, scaling: str
) -> tuple[Tensor, Quantized, Tensor, Tensor]:
    width = down.data.shape[1]
    fused = _casts_in_epilogue(scaling, width, form)
    kernel = _kernel("project_back", dy, down, width, routes, form, h.dtype, fused)
    if kernel is None:
        return emulated.project_back(dy, down, h, routes, form, scaling)
    dh, a, cast = (
        h.new_empty(h.shape),
        h.new_empty(h.shape[0], width),
        empty_cast(h, h.shape, scaling, E4M3) if fused else None,
    )
    parts, h = routes.weights.new_empty(-(-width // 128), h.shape[0]), products.aligned(h)
    products.launch(
        kernel,
        routes,
        dh,
        left_map=maps.ragged_rows(h),
        right_map=_map(down, width),
        gathered=dy.data,
        activation=a,
        h=h,
        parts=parts,
        float8=_scales(dy, down, routes, cast, gathered=True),
    )
    cast = cast or emulated.quantize_rows(dh, routes, scaling, gradient_type(scaling))
    return dh, cast, a, sum_parts(parts, routes)


def _casts_in_epilogue(scaling: str, width: int, form: Form) -> bool:
    return scaling == "1x128" and width % 128 == 0 and form.gated


def _kernel(
    name: str,
    left: Quantized,
    right: Quantized,
    width: int,
    routes: Routes,
    form: Form | None,
    dtype: torch.dtype,
    fused: bool,
) -> c_void_p | None:
    num_experts, columns, depth = right.data.shape
    if left.scaling == "1x32" or not (routes.tokens.shape[0] and depth and width):
        return None
    if depth % 16 or width % 8 or (right.scaling == "128x128" and columns != width and width % 128):
        notice(
            "Hopper's 8-bit kernels need widths that are multiples of 16, and of 128 for float8_blockwise's experts."
        )
        return None
    operands = variants.Float8(left.data.dtype == E5M2, left.scaling == "1x128", BLOCKS[right.scaling], fused)
    variant = variants.ragged_rows(name, dtype == torch.float16, num_experts, depth // 2, width, False, form, operands)
    return products.load(variant, right.data.device.index)


def _in_pairs(matrix: Quantized) -> Tensor:
    return matrix.data.view(torch.int16)


def _map(matrices: Quantized, width: int) -> maps.Map:
    return maps.matrices(_in_pairs(matrices).mT, width)


def _scales(
    left: Quantized, right: Quantized, routes: Routes, cast: Quantized | None, gathered: bool
) -> tuple[Tensor | None, ...]:
    """As the kernel's arguments end: each row's scales, the matrices', and where the epilogue's cast goes."""
    by_row = left.scale
    if BLOCKS[left.scaling][0] == 0:
        by_row = by_row.expand(routes.tokens.shape[0], 1)
    elif gathered:  # Rows past the last expert's have no token.
        by_row = by_row.index_select(0, routes.tokens.clamp(0, by_row.shape[0] - 1))
    return by_row.contiguous(), right.scale, *(cast[:2] if cast else (None, None))
