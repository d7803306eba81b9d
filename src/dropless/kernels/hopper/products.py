"""The Hopper back end: the products in CUDA C++, and Triton for everything else and for what they cannot take."""

import functools
import struct
from ctypes import c_void_p
from typing import Any

import torch
import triton
from torch import Tensor

from dropless.kernels.hopper import compiler, counters, driver, maps, variants
from dropless.kernels.interface import NOTHING, Addend, Form, Routes
from dropless.kernels.triton import products as portable
from dropless.kernels.triton.combine import combine, sum_parts
from dropless.messages import notice

choose, count, sort_pairs = portable.choose, portable.count, portable.sort_pairs
gate_up_bias_gradient, down_bias_gradients = portable.gate_up_bias_gradient, portable.down_bias_gradients
multiply_thin, sum_thin_products = portable.multiply_thin, portable.sum_thin_products

# As in pipeline.cuh.
_THREADS = 384
_SHARED_BYTES = 4 * 6 * 8192 + 8 * 4096 + 256
_ARGUMENTS = struct.Struct("<128s128s10QI4x3Q2i5Q32x128s128s")
_DTYPES = (torch.bfloat16, torch.float16)
_MOST_ELEMENTS = 2**35


def project_up(
    x: Tensor, gate_up: Tensor, routes: Routes, form: Form, addend: Addend = NOTHING
) -> tuple[Tensor, Tensor]:
    width = gate_up.shape[1] // (1 + form.gated)
    kernel, operands = _rows_kernel("project_up", gate_up.mT, width, routes, form, addend)
    if kernel is None:
        return portable.project_up(x, gate_up, routes, form, addend)
    h, a = x.new_empty(routes.tokens.shape[0], gate_up.shape[1]), x.new_empty(routes.tokens.shape[0], width)
    launch(kernel, routes, h, gathered=aligned(x), activation=a, **operands)
    return h, a


def multiply_rows(rows: Tensor, matrices: Tensor, routes: Routes, addend: Addend = NOTHING) -> Tensor:
    width = matrices.shape[2]
    kernel, operands = _rows_kernel("multiply_rows", matrices, width, routes, None, addend)
    if kernel is None:
        return portable.multiply_rows(rows, matrices, routes, addend)
    out = rows.new_empty(rows.shape[0], width)
    launch(kernel, routes, out, left_map=maps.ragged_rows(rows), **operands)
    return out


def project_back(
    dy: Tensor, down: Tensor, h: Tensor, routes: Routes, form: Form, addend: Addend = NOTHING
) -> tuple[Tensor, Tensor, Tensor]:
    width = down.shape[2]
    kernel, operands = _rows_kernel("project_back", down, width, routes, form, addend)
    if kernel is None:
        return portable.project_back(dy, down, h, routes, form, addend)
    dh, a = h.new_empty(h.shape), h.new_empty(h.shape[0], width)
    parts = routes.weights.new_empty(-(-width // 128), h.shape[0])
    launch(kernel, routes, dh, gathered=aligned(dy), activation=a, h=aligned(h), parts=parts, **operands)
    return dh, a, sum_parts(parts, routes)


def sum_outer_products(
    by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool, optional: bool = False
) -> None:
    kernel = _depth_kernel(by_row.dtype, routes, out, add, 0, optional=optional)
    if kernel is None:
        portable.sum_outer_products(by_token, by_row, routes, out, add)
    else:
        launch(kernel, routes, out, right_map=maps.ragged_rows(by_row), gathered=aligned(by_token))


def combine_and_sum_outer_products(
    rows: Tensor, by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool,
    row_sums: Tensor | None = None,
) -> Tensor:  # fmt: skip
    num_tokens, top_k = routes.rows.shape
    # The product's stages for each step of the sum (combine.cuh). With fewer than two, loads would stall the product.
    stages = by_row.numel() // max(1, 1024 * num_tokens * -(-top_k // 4))
    # With an odd number of strips, one warpgroup is free to sum the rows (ragged_depth.cu).
    sums_rows = row_sums is not None and -(-out.shape[1] // 64) % 2 == 1
    kernel = _depth_kernel(by_row.dtype, routes, out, add, top_k, sums_rows) if stages >= 2 else None
    if row_sums is not None and (kernel is None or not sums_rows):
        row_sums.copy_(gate_up_bias_gradient(by_row, routes))
    if kernel is None:
        sum_outer_products(by_token, by_row, routes, out, add)
        return combine(rows, routes)
    combined = rows.new_empty(by_token.shape)
    launch(
        kernel,
        routes,
        out,
        right_map=maps.ragged_rows(by_row),
        gathered=aligned(by_token),
        activation=row_sums,
        combining=(rows, combined),
        period=max(2, stages * 7 // 8),
    )
    return combined


def _depth_kernel(
    dtype: torch.dtype, routes: Routes, out: Tensor, add: bool, choices: int, sums_rows: bool = False,
    optional: bool = False,
) -> c_void_p | None:  # fmt: skip
    num_experts, height, width = out.shape
    transposed = not out.is_contiguous()
    dense = (out.mT if transposed else out).is_contiguous() and out.data_ptr() % 16 == 0
    if dtype not in _DTYPES or not dense or not _suits(routes, height, width):
        return None
    switches = transposed, add, choices, sums_rows, optional, out.dtype == dtype
    variant = variants.ragged_depth(dtype == torch.float16, num_experts, height, width, *switches)
    return load(variant, out.get_device())


def _suits(routes: Routes, height: int, width: int) -> bool:
    if (height | width) % 8:
        notice("The Hopper kernels need widths that are multiples of 8, so these experts run on the Triton kernels.")
        return False
    return height * width > 0 and has_rows_in_reach(routes, height, width)


def has_rows_in_reach(routes: Routes, height: int, width: int) -> bool:
    """The kernels number 16-byte pieces in 32 bits. H may be twice `width` wide."""
    num_rows = routes.tokens.shape[0]
    if max(num_rows, routes.rows.shape[0]) * max(height, 2 * width) >= _MOST_ELEMENTS:
        notice("With an activation of 32 GiB or more, these experts run on slower kernels than the Hopper ones.")
        return False
    return num_rows > 0


def _rows_kernel(
    name: str, matrices: Tensor, width: int, routes: Routes, form: Form | None, addend: Addend
) -> tuple[c_void_p | None, dict[str, Any]]:
    """The kernel if it can run, and `launch`'s arguments for the matrices [E, depth, columns] and the addend."""
    num_experts, depth, columns = matrices.shape
    if matrices.dtype not in _DTYPES or not _suits(routes, depth, width):
        return None, {}
    expert_step, depth_step, column_step = matrices.stride()
    step = depth_step if column_step == 1 else column_step
    if 1 not in (depth_step, column_step) or not (expert_step and step) or (expert_step | step) % 8:
        matrices, column_step = matrices.new_empty(matrices.shape).copy_(matrices), 1
    run = columns if form and form.interleaved else width  # the columns that a map takes as one axis
    operands: dict[str, Any] = {"right_map": maps.matrices(matrices, run), "bias": addend.bias}
    across, rank = column_step == 1, 0
    if addend.rows is not None and addend.matrices is not None:  # more of the depth, so laid out as the rest of it
        rank = addend.rows.shape[1]
        strides = (rank * columns, columns, 1) if across else (rank * columns, 1, rank)
        thin = matrices.new_empty_strided((num_experts, rank, columns), strides).copy_(addend.matrices)
        operands["thin_maps"] = maps.ragged_rows(addend.rows), maps.matrices(thin, run)
    float16, bias = matrices.dtype == torch.float16, addend.bias is not None
    variant = variants.ragged_rows(name, float16, num_experts, depth, width, across, form, None, bias, rank)
    return load(variant, matrices.get_device()), operands


@functools.cache
def load(variant: variants.Variant, device: int) -> c_void_p | None:
    try:
        return driver.load(compiler.cubin(variant.file, dict(variant.constants)), variant.name, device, _SHARED_BYTES)
    except compiler.Unavailable as reason:
        notice(f"The Hopper kernels cannot run here, so the slower Triton kernels take over: {reason}")
        return None


def aligned(rows: Tensor) -> Tensor:
    return rows.clone() if rows.data_ptr() % 16 else rows


def launch(
    kernel: c_void_p,
    routes: Routes,
    out: Tensor,
    *,
    right_map: maps.Map,
    left_map: maps.Map | None = None,
    gathered: Tensor | None = None,
    activation: Tensor | None = None,
    h: Tensor | None = None,
    parts: Tensor | None = None,
    combining: tuple[Tensor, Tensor] | None = None,
    period: int = 0,
    float8: tuple[Tensor | None, ...] = (None,) * 4,
    bias: Tensor | None = None,
    thin_maps: tuple[maps.Map, maps.Map] | None = None,
) -> None:
    bias = None if bias is None else aligned(bias.contiguous())
    device = out.get_device()
    driver.use_device(device)
    stream = triton.runtime.driver.active.get_current_stream(device)
    counter = counters.counter(device, stream)
    own_counter = routes.offsets.new_zeros(1) if counter is None else None
    argument = _ARGUMENTS.pack(
        _encode(left_map) if left_map else b"",
        _encode(right_map),
        counter if own_counter is None else own_counter.data_ptr(),
        *[0 if tensor is None else tensor.data_ptr() for tensor in (gathered, *routes[:4], out, activation, h, parts)],
        routes.tokens.shape[0],
        *((combining[0].data_ptr(), routes.rows.data_ptr(), combining[1].data_ptr()) if combining else (0, 0, 0)),
        routes.rows.shape[0],
        period,
        *(0 if tensor is None else tensor.data_ptr() for tensor in (*float8, bias)),
        *(map(_encode, thin_maps) if thin_maps else (b"", b"")),
    )
    driver.launch(kernel, _blocks(device), _THREADS, _SHARED_BYTES, stream, argument)


def _encode(operand: maps.Map) -> bytes:
    return driver.tensor_map(operand.tensor.data_ptr(), operand.sizes, operand.byte_strides)


@functools.cache
def _blocks(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count // 2 * 2
