"""The experts' forward and backward passes, over any back end.

The scheme is SonicMoE's (arXiv 2512.14080): tokens are gathered inside the products, and only x and H are kept.
Shapes are named in `interface.py`.
"""

from typing import Any

import torch
from torch import Tensor

from dropless.kernels.backend import announce, backend_for
from dropless.kernels.interface import ACTIVATIONS, Form, Routes
from dropless.kernels.operator import operator, shortcut
from dropless.messages import DroplessError


def apply_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    weight_before_experts: bool = False,
    live_pairs: int | None = None,
    gradient_sums: tuple[Tensor | None, Tensor | None] | None = None,
) -> Tensor:
    """Send each token through its experts, and sum their outputs with the given weights.

    Args:
        x: [T, dim] tokens.
        gate_up: [E, 2 * expert_dim, dim], gate rows first; or [E, expert_dim, dim] for experts with no gate.
        down: [E, dim, expert_dim].
        expert_ids: [T, K] integers; -1 skips a pair. Any other id outside the experts is an error on a CPU. On a
            GPU, where checking would stall the host, it makes that token's output NaN.
        weights: [T, K].
        activation: "silu", "gelu", "gelu_tanh" or "relu".
        weight_before_experts: weight each expert's input instead of its output.
        live_pairs: at least the number of pairs that are not skipped. It sizes the buffers; T * K by default.
        gradient_sums: fp32 tensors like `gate_up` and `down`. If `x` requires a gradient, the backward kernels
            add the two weight gradients to these, and autograd receives none.
    """
    options = activation, weight_before_experts, live_pairs, gradient_sums
    return _experts(*operands(x, gate_up, down, expert_ids, weights, *options))[0]


def operands(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    activation: str,
    weight_before: bool,
    live_pairs: int | None,
    gradient_sums: tuple[Tensor | None, Tensor | None] | None,
) -> tuple:
    """The arguments of `apply_experts`, checked and cast, as the operator `experts` takes them."""
    _check(x, gate_up, down, expert_ids, weights, activation)
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        x, gate_up, down = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (x, gate_up, down))
    if not x.dtype == gate_up.dtype == down.dtype:
        raise DroplessError(
            f"x is {x.dtype}, gate_up {gate_up.dtype} and down {down.dtype}; cast them to one type, or use autocast."
        )
    # The operators that add to the sums do not declare it: a declared write would make the compiler copy them.
    # They are kept alive by the gradient of x, so without that gradient the ordinary path is taken.
    gate_up_sum, down_sum = gradient_sums if gradient_sums is not None and x.requires_grad else (None, None)
    gate_up, gate_up_sum = _divert_gradient(gate_up, gate_up_sum)
    down, down_sum = _divert_gradient(down, down_sum)
    if weights.dtype != (wide := torch.float64 if x.dtype == torch.float64 else torch.float32):
        weights = weights.to(wide)
    num_rows = expert_ids.numel() if live_pairs is None else live_pairs
    return x, gate_up, down, expert_ids, weights, gate_up_sum, down_sum, num_rows, activation, weight_before


def _check(x: Tensor, gate_up: Tensor, down: Tensor, expert_ids: Tensor, weights: Tensor, activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise DroplessError(f"activation is {activation!r}; use one of {', '.join(ACTIVATIONS)}.")
    if x.ndim != 2 or expert_ids.ndim != 2 or expert_ids.shape != weights.shape or expert_ids.shape[0] != x.shape[0]:
        raise DroplessError(
            f"x is {list(x.shape)}, expert_ids {list(expert_ids.shape)} and weights {list(weights.shape)}; "
            "they must be [T, dim], [T, K] and [T, K]."
        )
    if not (
        gate_up.ndim == down.ndim == 3
        and gate_up.shape[0] == down.shape[0] > 0
        and gate_up.shape[2] == down.shape[1] == x.shape[1]
        and (gate_up.shape[1] == 2 * down.shape[2] or gate_up.shape[1] == down.shape[2])
    ):
        raise DroplessError(
            f"gate_up is {list(gate_up.shape)} and down {list(down.shape)}; for tokens of width {x.shape[1]} they "
            f"must be [E, 2 * expert_dim, {x.shape[1]}] and [E, {x.shape[1]}, expert_dim], with E at least 1."
        )
    if not x.is_floating_point() or expert_ids.is_floating_point():
        raise DroplessError(f"x is {x.dtype} and expert_ids {expert_ids.dtype}; they must hold floats and integers.")
    if not x.device == gate_up.device == down.device == expert_ids.device == weights.device:
        raise DroplessError(
            f"x is on {x.device}, gate_up on {gate_up.device}, down on {down.device}, expert_ids on "
            f"{expert_ids.device} and weights on {weights.device}; move them to one device."
        )


def _divert_gradient(weight: Tensor, total: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if total is None or not weight.requires_grad:
        return weight, None
    if total.shape != weight.shape or total.dtype != torch.float32 or total.device != weight.device:
        raise DroplessError(
            f"A gradient sum is {total.dtype} {list(total.shape)} on {total.device}; "
            f"it must be torch.float32 {list(weight.shape)} on {weight.device}."
        )
    return weight.detach(), total


def form_of(h: Tensor, down: Tensor, activation: str, weight_before: bool) -> Form:
    return Form(activation, h.shape[1] != down.shape[2], weight_before)


def _empty_gradient(weight: Tensor, wanted: bool) -> Tensor:
    return weight.new_empty(weight.shape if wanted else (0,))


def sorted_pairs(x: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: int, num_rows: int) -> Routes:
    if not 0 <= num_rows <= expert_ids.numel() < 2**31:
        raise DroplessError(
            f"expert_ids has {expert_ids.numel()} pairs and live_pairs is {num_rows}; "
            "there must be fewer than 2**31 pairs, and no more live ones than that."
        )
    announce(x)
    return backend_for(x).sort_pairs(expert_ids.contiguous(), weights.contiguous(), num_experts, num_rows)


def fake_experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> tuple:
    num_experts, num_rows = gate_up.shape[0], rest[2]
    offsets, busiest, tokens, rows = (
        ids.new_empty(shape, dtype=torch.int32) for shape in [num_experts + 1, num_experts, num_rows, ids.shape]
    )
    h = x.new_empty(num_rows, gate_up.shape[1])
    return x.new_empty(x.shape), h, offsets, busiest, tokens, weights.new_empty(num_rows), rows


@operator(fake_experts)
def experts(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, H, and the five parts of the routes."""
    backend, routes = backend_for(x), sorted_pairs(x, expert_ids, weights, gate_up.shape[0], num_rows)
    h, a = backend.project_up(x.contiguous(), gate_up, routes, form_of(gate_up, down, activation, weight_before))
    rows = backend.multiply_rows(a, down.mT, routes)
    del a
    return backend.combine(rows, routes), h, *routes


def fake_down_backward(dy: Tensor, down: Tensor, h: Tensor, routes: list[Tensor], wanted: bool, *_: Any) -> tuple:
    pairs = Routes(*routes)
    return h.new_empty(h.shape), pairs.weights.new_empty(pairs.rows.shape), _empty_gradient(down, wanted)


@operator(fake_down_backward)
def experts_down_backward(
    dy: Tensor,
    down: Tensor,
    h: Tensor,
    routes: list[Tensor],
    want_down: bool,
    down_sum: Tensor | None,
    activation: str,
    weight_before: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of H, of the router weights and of `down`."""
    backend, pairs, dy = backend_for(dy), Routes(*routes), dy.contiguous()
    dh, a, dweights = backend.project_back(dy, down, h.contiguous(), pairs, form_of(h, down, activation, weight_before))
    return dh, dweights, down_gradient(dy, a, down, pairs, want_down, down_sum)


def down_gradient(
    dy: Tensor, a: Tensor, down: Tensor, pairs: Routes, want_down: bool, down_sum: Tensor | None
) -> Tensor:
    backend, ddown = backend_for(dy), _empty_gradient(down, want_down)
    if down_sum is not None:
        backend.sum_outer_products(dy, a, pairs, down_sum.data, add=True)
    elif want_down:
        backend.sum_outer_products(dy, a, pairs, ddown, add=False)
    return ddown


def fake_up_backward(dh: Tensor, gate_up: Tensor, x: Tensor, routes: Any, want_x: bool, wanted: bool, *_: Any) -> tuple:
    return _empty_gradient(x, want_x), _empty_gradient(gate_up, wanted)


@operator(fake_up_backward)
def experts_up_backward(
    dh: Tensor,
    gate_up: Tensor,
    x: Tensor,
    routes: list[Tensor],
    want_x: bool,
    want_gate_up: bool,
    gate_up_sum: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of `gate_up`."""
    pairs = Routes(*routes)
    rows = backend_for(x).multiply_rows(dh, gate_up, pairs) if want_x else None
    return up_gradients(rows, dh, gate_up, x, pairs, want_gate_up, gate_up_sum)


def up_gradients(
    rows: Tensor | None,
    dh: Tensor,
    gate_up: Tensor,
    x: Tensor,
    pairs: Routes,
    want_gate_up: bool,
    gate_up_sum: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """`rows` are the terms of the gradient of x, if that is wanted."""
    backend = backend_for(x)
    dgate_up, add = _empty_gradient(gate_up, want_gate_up), gate_up_sum is not None
    out = dgate_up if gate_up_sum is None else gate_up_sum.data
    if rows is None:
        if want_gate_up:
            backend.sum_outer_products(x.contiguous(), dh, pairs, out.mT, add)
        return x.new_empty(0), dgate_up
    if want_gate_up or add:
        return backend.combine_and_sum_outer_products(rows, x.contiguous(), dh, pairs, out.mT, add), dgate_up
    return backend.combine(rows, pairs), dgate_up


def save(ctx: Any, inputs: tuple, output: tuple, *more: Tensor) -> None:
    x, gate_up, down, _, _, gate_up_sum, down_sum, _, *ctx.form = inputs
    ctx.save_for_backward(x, gate_up, down, *output[1:], *more)
    # Not saved tensors: a hook that offloads those would hand back copies.
    ctx.sums = gate_up_sum, down_sum
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def take_saved(ctx: Any) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():
        raise DroplessError("The experts have no second derivative; call backward without create_graph.")
    saved = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()  # so that H is freed half-way, unless the graph is retained
    return saved


def wanted_gradients(ctx: Any, dx: Tensor, dgate_up: Tensor, ddown: Tensor, dweights: Tensor) -> tuple:
    gradients = zip((dx, dgate_up, ddown, None, dweights), ctx.needs_input_grad[:5], strict=True)
    return *(gradient if wanted else None for gradient, wanted in gradients), *(None,) * 5


def _backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple:
    if dy is None:
        return (None,) * 10
    x, gate_up, down, h, *routes = take_saved(ctx)
    want_x, want_gate_up, want_down = ctx.needs_input_grad[:3]
    gate_up_sum, down_sum = ctx.sums
    dh, dweights, ddown = _down_backward(dy, down, h, routes, want_down, down_sum, *ctx.form)
    del h
    dx, dgate_up = _up_backward(dh, gate_up, x, routes, want_x, want_gate_up, gate_up_sum)
    return wanted_gradients(ctx, dx, dgate_up, ddown, dweights)


_experts = shortcut(experts, save, _backward)
_down_backward, _up_backward = shortcut(experts_down_backward), shortcut(experts_up_backward)
