"""The experts' passes in 8 bits, by the scheme of `kernels/experts.py`.

The four products with weights take 8-bit operands. The two weight gradients do not: they sum over rows, and 8-bit
tensor cores would need transposed copies of every gathered token for that.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dropless.kernels import experts as plain
from dropless.kernels.backend import backend_for, backend_name
from dropless.kernels.float8 import blackwell, emulated
from dropless.kernels.float8.casts import cast_weight, quantize_both_ways
from dropless.kernels.float8.formats import Quantized, Scalings, empty_cast, gradient_type
from dropless.kernels.interface import Routes
from dropless.kernels.operator import operator, shortcut


def cast_weights(gate_up: Tensor, down: Tensor, scaling: str, transposed: bool) -> list[Tensor]:
    """The values and scales of gate_up, of its transpose, of down and of its transpose."""
    return [*cast_weight(gate_up, scaling, transposed), *cast_weight(down, scaling, transposed)]


def _products(like: Tensor, scaling: str) -> ModuleType:
    name = backend_name(like)
    if name == "hopper" and like.dtype in (torch.bfloat16, torch.float16):
        return _hopper()
    wants_mx = name != "reference" and scaling == "1x32" and like.dtype == torch.bfloat16
    return blackwell if wants_mx and blackwell.is_available(like.device) else emulated


@functools.cache
def _hopper() -> ModuleType:
    return importlib.import_module("dropless.kernels.hopper.float8")


def _cast(data: Tensor, scale: Tensor, scaling: str) -> Quantized:
    return Quantized(data.contiguous(), scale.contiguous(), scaling)


def _transposed(weight: Tensor, cast: list[Tensor], scaling: str) -> Quantized:
    """The cast that the forward pass left, or else a new one."""
    if cast[0].ndim == 3:
        return _cast(cast[0], cast[1], scaling)
    return quantize_both_ways(weight, scaling, plain=False)[1]


@operator(plain.fake_experts)
def experts_in_8_bits(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up_sum: Tensor | None,
    down_sum: Tensor | None,
    num_rows: int,
    activation: str,
    weight_before: bool,
    first: Tensor,
    first_scale: Tensor,
    first_t: Tensor,
    first_t_scale: Tensor,
    second: Tensor,
    second_scale: Tensor,
    second_t: Tensor,
    second_t_scale: Tensor,
    tokens_scaling: str,
    rows_scaling: str,
    weights_scaling: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """As `experts`, with what `cast_weights` returned and the `Scalings`."""
    routes = plain.sorted_pairs(x, expert_ids, weights, gate_up.shape[0], num_rows)
    products = _products(x, weights_scaling)
    form, scalings = (
        plain.form_of(gate_up, down, activation, weight_before),
        Scalings(tokens_scaling, rows_scaling, weights_scaling),
    )
    h, a = products.project_up(x.contiguous(), _cast(first, first_scale, weights_scaling), routes, form, scalings)
    rows = products.multiply_rows(a, _cast(second, second_scale, weights_scaling), routes, x.dtype)
    del a
    return backend_for(x).combine(rows, routes), h, *routes


def _fake_down_backward(dy: Tensor, down: Tensor, h: Tensor, *rest: Any) -> tuple:
    cast = empty_cast(h, h.shape, rest[-2], gradient_type(rest[-2]))
    return *plain.fake_down_backward(dy, down, h, *rest), *cast[:2]


@operator(_fake_down_backward)
def experts_down_backward_in_8_bits(
    dy: Tensor,
    down: Tensor,
    h: Tensor,
    routes: list[Tensor],
    want_down: bool,
    down_sum: Tensor | None,
    activation: str,
    weight_before: bool,
    cast: list[Tensor],
    tokens_scaling: str,
    rows_scaling: str,
    weights_scaling: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The gradients of H, of the router weights and of `down`, then the values and scales of the first."""
    pairs, dy = Routes(*routes), dy.contiguous()
    products = _products(dy, weights_scaling)
    dh, dh_cast, a, dweights = products.project_back(
        dy,
        _transposed(down, cast, weights_scaling),
        h.contiguous(),
        pairs,
        plain.form_of(h, down, activation, weight_before),
        Scalings(tokens_scaling, rows_scaling, weights_scaling),
    )
    return dh, dweights, plain.down_gradient(dy, a, down, pairs, want_down, down_sum), dh_cast.data, dh_cast.scale


@operator(plain.fake_up_backward)
def experts_up_backward_in_8_bits(
    dh: Tensor,
    gate_up: Tensor,
    x: Tensor,
    routes: list[Tensor],
    want_x: bool,
    want_gate_up: bool,
    gate_up_sum: Tensor | None,
    dh_cast: list[Tensor],
    cast: list[Tensor],
    rows_scaling: str,
    weights_scaling: str,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of `gate_up`."""
    pairs, rows = Routes(*routes), None
    if want_x:
        products = _products(x, weights_scaling)
        left = Quantized(dh_cast[0], dh_cast[1], rows_scaling)
        rows = products.multiply_rows(left, _transposed(gate_up, cast, weights_scaling), pairs, x.dtype)
    return plain.up_gradients(rows, dh, gate_up, x, pairs, want_gate_up, gate_up_sum)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    casts, ctx.scalings = inputs[10:18], inputs[18:]
    plain.save(ctx, inputs[:10], output, *casts[2:4], *casts[6:])


def _backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple:
    unused = (None,) * 11
    if dy is None:
        return (None,) * 10 + unused
    x, gate_up, down, h, *rest = plain.take_saved(ctx)
    routes, first, second = rest[:5], rest[5:7], rest[7:]
    want_x, want_gate_up, want_down = ctx.needs_input_grad[:3]
    gate_up_sum, down_sum = ctx.sums
    dh, dweights, ddown, *dh_cast = _down_backward(
        dy, down, h, routes, want_down, down_sum, *ctx.form, second, *ctx.scalings
    )
    del h, rest, second
    dx, dgate_up = _up_backward(
        dh, gate_up, x, routes, want_x, want_gate_up, gate_up_sum, dh_cast, first, *ctx.scalings[1:]
    )
    return plain.wanted_gradients(ctx, dx, dgate_up, ddown, dweights) + unused


run_experts = shortcut(experts_in_8_bits, _save, _backward)
_down_backward, _up_backward = shortcut(experts_down_backward_in_8_bits), shortcut(experts_up_backward_in_8_bits)
