"""The Triton back end: allocates results, chooses tiles and launches the kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from dropless.kernels.interface import NOTHING, Addend, Form, Routes
from dropless.kernels.triton import ragged
from dropless.kernels.triton.bias import down_bias_gradients, gate_up_bias_gradient
from dropless.kernels.triton.choice import choose
from dropless.kernels.triton.combine import combine, sum_parts
from dropless.kernels.triton.routing import count, sort_pairs
from dropless.kernels.triton.sizes import ceil_div, power_of_two

__all__ = [
    "choose", "combine", "combine_and_sum_outer_products", "count", "down_bias_gradients", "gate_up_bias_gradient",
    "multiply_rows", "multiply_thin", "project_back", "project_up", "sort_pairs", "sum_outer_products",
    "sum_thin_products",
]  # fmt: skip


def project_up(
    x: Tensor, gate_up: Tensor, routes: Routes, form: Form, addend: Addend = NOTHING
) -> tuple[Tensor, Tensor]:
    width = gate_up.shape[1] // (1 + form.gated)
    h, a = x.new_empty(len(routes.tokens), gate_up.shape[1]), x.new_empty(len(routes.tokens), width)
    grid, constants = _row_tiles(gate_up.mT, width, routes, _tile(x, 128))
    ragged.project_up[grid](
        x, gate_up, h, a, routes.offsets, routes.tokens, routes.weights, *gate_up.mT.stride(), *_arguments(addend),
        *form, **constants,
    )  # fmt: skip
    return h, a


def multiply_rows(rows: Tensor, matrices: Tensor, routes: Routes, addend: Addend = NOTHING) -> Tensor:
    return _multiply(rows, None, matrices, routes, addend, _tile(rows, 256))


def multiply_thin(values: Tensor, matrices: Tensor, routes: Routes, by_token: bool) -> Tensor:
    tokens = routes.tokens if by_token else None
    return _multiply(values, tokens, matrices, routes, NOTHING, _thin_tile(values, matrices.shape[2]))


def _multiply(
    values: Tensor, tokens: Tensor | None, matrices: Tensor, routes: Routes, addend: Addend, tile: dict[str, Any]
) -> Tensor:
    out = values.new_empty(len(routes.tokens), matrices.shape[2])
    grid, constants = _row_tiles(matrices, matrices.shape[2], routes, tile)
    ragged.multiply_rows[grid](
        values, matrices, out, routes.offsets, tokens, routes.weights, *matrices.stride(), *_arguments(addend),
        **constants,
    )  # fmt: skip
    return out


def project_back(
    dy: Tensor, down: Tensor, h: Tensor, routes: Routes, form: Form, addend: Addend = NOTHING
) -> tuple[Tensor, Tensor, Tensor]:
    width = down.shape[2]
    grid, constants = _row_tiles(down, width, routes, _tile(down, 64))
    dh, a = h.new_empty(h.shape), h.new_empty(len(h), width)
    parts = routes.weights.new_empty(ceil_div(width, constants["BLOCK_N"]), len(h))
    ragged.project_back[grid](
        dy, down, h, dh, a, parts, routes.offsets, routes.tokens, routes.weights, len(h), *down.stride(),
        *_arguments(addend)[1:], *form, **constants,
    )  # fmt: skip
    return dh, a, sum_parts(parts, routes)


def sum_outer_products(
    by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool, optional: bool = False
) -> None:
    _sum_products(by_token, routes.tokens, by_row, routes, out, add, _tile(by_row, 128 if add else 256))


def sum_thin_products(values: Tensor, thin: Tensor, routes: Routes, out: Tensor, by_token: bool) -> None:
    _sum_products(
        values, routes.tokens if by_token else None, thin, routes, out, False, _thin_tile(thin, thin.shape[1])
    )


def _sum_products(
    values: Tensor, tokens: Tensor | None, by_row: Tensor, routes: Routes, out: Tensor, add: bool, tile: dict[str, Any]
) -> None:
    num_experts, height, width = out.shape
    grid = num_experts * ceil_div(height, tile["BLOCK_M"]) * ceil_div(width, tile["BLOCK_N"])
    ragged.sum_outer_products[(grid,)](
        values, by_row, out, routes.offsets, routes.busiest, tokens, *out.stride(), add, height, width, **tile
    )


def combine_and_sum_outer_products(
    rows: Tensor, by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool,
    row_sums: Tensor | None = None,
) -> Tensor:  # fmt: skip
    sum_outer_products(by_token, by_row, routes, out, add)
    if row_sums is not None:
        row_sums.copy_(gate_up_bias_gradient(by_row, routes))
    return combine(rows, routes)


def _arguments(addend: Addend) -> tuple[Tensor | int | None, ...]:
    rank = 0 if addend.rows is None else addend.rows.shape[1]
    return *(None if tensor is None else tensor.contiguous() for tensor in addend), rank


def _row_tiles(matrices: Tensor, width: int, routes: Routes, tile: dict[str, Any]) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, enough for any split of the rows between the experts, and the kernel's constants."""
    num_experts, depth, _ = matrices.shape
    group = ragged.GROUP.value
    row_tiles = min(len(routes.tokens) // tile["BLOCK_M"] + num_experts, len(routes.tokens))
    grid = ceil_div(row_tiles, group) * group * ceil_div(width, tile["BLOCK_N"])
    sizes = {"E": num_experts, "DEPTH": depth, "WIDTH": width, "ALL_E": power_of_two(num_experts)}
    return (grid,), sizes | tile


def _tile(operand: Tensor, widest: int) -> dict[str, Any]:
    """`widest` is the most columns for which the kernel's epilogue fits in registers."""
    if operand.dtype == torch.float32:
        precision = "tf32" if operand.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"
        return {"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 32, "PRECISION": precision, "num_warps": 4, "num_stages": 2}
    roomy = _shared_memory(operand.device) >= 160 << 10
    return {
        "BLOCK_M": 128,
        "BLOCK_N": widest if roomy else min(widest, 128),
        "BLOCK_K": 64 if roomy else 32,
        "PRECISION": None,
        "num_warps": 8,
        "num_stages": 3,
    }


def _thin_tile(operand: Tensor, rank: int) -> dict[str, Any]:
    """These products only move memory, so their programs are small enough for several to share a multiprocessor."""
    tile = _tile(operand, 64) | {"BLOCK_M": 64, "BLOCK_N": min(max(power_of_two(rank), 16), 64), "num_warps": 4}
    return tile if operand.dtype == torch.float32 else tile | {"BLOCK_K": 64, "num_stages": 4}


@functools.cache
def _shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    return getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 0)
