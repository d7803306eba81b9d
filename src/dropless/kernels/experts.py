"""`apply_experts`, and the operators that run its forward and backward passes on one device."""

from typing import Any

import torch
from torch import Tensor

from dropless.kernels.activation import Activation
from dropless.kernels.backend import announce, backend_for
from dropless.kernels.float8.experts import In8Bits
from dropless.kernels.float8.formats import Quantized, empty_cast, gradient_type
from dropless.kernels.interface import Routes
from dropless.kernels.operands import Adapter, check_operands, operands
from dropless.kernels.operator import operator, shortcut
from dropless.kernels.packed import Packed
from dropless.kernels.passes import Passes, Product, Values, adapter_gradients
from dropless.messages import DroplessError

_FIRST, _SECOND = slice(3, 11), slice(11, 19)  # where the operands hold the two products


def apply_experts(
    x: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: str | Activation = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    gate_up_adapter: Adapter | None = None,
    down_adapter: Adapter | None = None,
    weight_before_experts: bool = False,
    live_pairs: int | None = None,
    gradient_sums: tuple[Tensor | None, Tensor | None] | None = None,
    in_8_bits: In8Bits | None = None,
) -> Tensor:
    """Send each token through its experts, and sum their outputs with the given weights.

    Args:
        x: [T, dim] tokens.
        gate_up: [E, 2 * expert_dim, dim], gate rows first; or [E, expert_dim, dim] for experts with no gate.
        down: [E, dim, expert_dim].
        expert_ids: [T, K] integers; -1 skips a pair. Any other id outside the experts is an error on a CPU. On a
            GPU, where checking would stall the host, it makes that token's output NaN.
        weights: [T, K].
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", "clamped_swiglu" (gpt-oss's), or an `Activation`.
        gate_up_bias: [E, rows of gate_up].
        down_bias: [E, dim].
        interleaved: the rows of `gate_up` are gate, up, gate, up.
        gate_up_adapter: LoRA on `gate_up`.
        down_adapter: LoRA on `down`.
        weight_before_experts: weight each expert's input instead of its output.
        live_pairs: at least the number of pairs that are not skipped. It sizes the buffers; T * K by default.
        gradient_sums: tensors like `gate_up` and `down`, or in fp32. If `x` requires a gradient, the backward
            kernels add the two weight gradients to these, and autograd receives none.
        in_8_bits: given by the modules that `dropless.convert` makes.
    """
    # The kernels would weight a bias along with the input, so there each pair becomes a token, weighted already.
    by_pair = weight_before_experts and (gate_up_bias is not None or down_bias is not None)
    if by_pair:
        check_operands(x, gate_up, down, expert_ids, weights)
        shape, x = weights.shape, (x[:, None] * weights[..., None]).flatten(0, 1).to(x.dtype)
        expert_ids, weights, weight_before_experts = expert_ids.reshape(-1, 1), weights.new_ones(len(x), 1), False
    inputs = operands(
        x, gate_up, down, expert_ids, weights, activation=activation, gate_up_bias=gate_up_bias, down_bias=down_bias,
        interleaved=interleaved, gate_up_adapter=gate_up_adapter, down_adapter=down_adapter,
        weight_before_experts=weight_before_experts, live_pairs=live_pairs, gradient_sums=gradient_sums,
        in_8_bits=in_8_bits,
    )  # fmt: skip
    y = _experts(*inputs)[0]
    return y.unflatten(0, shape).sum(1, dtype=y.dtype) if by_pair else y


def sorted_pairs(x: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: int, num_rows: int) -> Routes:
    if not 0 <= num_rows <= expert_ids.numel() < 2**31:
        raise DroplessError(
            f"expert_ids has {expert_ids.numel()} pairs and live_pairs is {num_rows}; "
            "there must be fewer than 2**31 pairs, and no more live ones than that."
        )
    announce(x)
    return backend_for(x).sort_pairs(expert_ids.contiguous(), weights.contiguous(), num_experts, num_rows)


def _empty_gradient(weight: Tensor, wanted: bool) -> Tensor:
    return weight.new_empty(weight.shape if wanted else (0,))


def _fake_experts(*inputs: Any) -> tuple:
    (x, ids, weights), num_rows = inputs[:3], inputs[_SECOND.stop + 2]
    first, second = Product(*inputs[_FIRST]), Product(*inputs[_SECOND])
    num_experts, h_width, _ = first.weight.shape
    offsets, busiest, tokens, rows = (
        ids.new_empty(shape, dtype=torch.int32) for shape in [num_experts + 1, num_experts, num_rows, ids.shape]
    )
    routes = offsets, busiest, tokens, weights.new_empty(num_rows), rows
    thin = (x.new_empty(0 if a is None else (num_rows, a.shape[1])) for a in (first.a, second.a))
    return x.new_empty(x.shape), x.new_empty(num_rows, h_width), *routes, *thin


@operator(_fake_experts)
def experts(
    x: Tensor, expert_ids: Tensor, weights: Tensor,
    gate_up: Tensor, bias_1: Tensor | None, a_1: Tensor | None, b_1: Tensor | None,
    data_1: Tensor | None, scale_1: Tensor | None, data_t_1: Tensor | None, scale_t_1: Tensor | None,
    down: Tensor, bias_2: Tensor | None, a_2: Tensor | None, b_2: Tensor | None,
    data_2: Tensor | None, scale_2: Tensor | None, data_t_2: Tensor | None, scale_t_2: Tensor | None,
    gate_up_sum: Tensor | None, down_sum: Tensor | None, num_rows: int,
    activation: str, weight_before: bool, interleaved: bool, constants: list[float], scalings: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The output, H, the five parts of the routes, and each product's `thin`, empty with no adapter."""
    passes = Passes(activation, weight_before, interleaved, constants, scalings)
    routes = sorted_pairs(x, expert_ids, weights, gate_up.shape[0], num_rows)
    first = Product(gate_up, bias_1, a_1, b_1, data_1, scale_1)
    second = Product(down, bias_2, a_2, b_2, data_2, scale_2)
    h, a, thin_1 = passes.up(x.contiguous(), first, down.shape[2], routes)
    rows, thin_2 = passes.down(a, second, routes)
    del a
    thin_1, thin_2 = (x.new_empty(0) if thin is None else thin for thin in (thin_1, thin_2))
    return backend_for(x).combine(rows, routes), h, *routes, thin_1, thin_2


def _fake_gradients(product: list, want_weight: bool) -> list[Tensor]:
    """Of the weight, and of those of the bias, A and B that the product has."""
    small = [tensor.new_empty(tensor.shape) for tensor in product[1:4] if tensor is not None]
    return [_empty_gradient(product[0], want_weight), *small]


def _fake_down_backward(dy: Tensor, h: Tensor, routes: list, second: list, _: Any, wanted: bool, *rest: Any) -> list:
    scalings, pairs = Passes(*rest[1:]).scalings, Routes(*routes)
    cast = empty_cast(h, h.shape, scalings.rows, gradient_type(scalings.rows))[:2] if scalings else ()
    return [h.new_empty(h.shape), *cast, pairs.weights.new_empty(pairs.rows.shape), *_fake_gradients(second, wanted)]


@operator(_fake_down_backward)
def experts_down_backward(
    dy: Tensor, h: Tensor, routes: list[Tensor], second: list[Tensor | None], thin: Tensor, want_weight: bool,
    total: Tensor | None,
    activation: str, weight_before: bool, interleaved: bool, constants: list[float], scalings: str,
) -> list[Tensor]:  # fmt: skip
    """The gradient of H, in 8 bits its values and scales too, and the gradients of router weights and `second`."""
    passes = Passes(activation, weight_before, interleaved, constants, scalings)
    pairs, product, dy = Routes(*routes), Product._make(second), dy.contiguous()
    dh, dh_left, a, dweights, dbias, dthin = passes.down_back(dy, product, h.contiguous(), pairs)
    ddown = _empty_gradient(product.weight, want_weight)
    if want_weight or total is not None:
        backend_for(dy).sum_outer_products(dy, a, pairs, ddown if total is None else total.data, total is not None)
    gradients = [dh, *(dh_left[:2] if isinstance(dh_left, Quantized) else ()), dweights, ddown]
    if dbias is not None:
        gradients.append(dbias)
    if dthin is not None:
        gradients += adapter_gradients(a, dy, thin.contiguous(), dthin, pairs, is_first=False)
    return gradients


def _fake_up_backward(x: Tensor, dh: list, routes: list, first: list, _: Any, want_x: bool, *rest: Any) -> list:
    return [_empty_gradient(x, want_x), *_fake_gradients(first, rest[0])]


@operator(_fake_up_backward)
def experts_up_backward(
    x: Tensor, dh: list[Tensor], routes: list[Tensor], first: list[Tensor | None], thin: Tensor, want_x: bool,
    want_weight: bool, total: Tensor | None, scalings: str,
) -> list[Tensor]:  # fmt: skip
    """The gradients of x and of `first`. `dh` is the gradient of H, and in 8 bits its values and scales."""
    backend, passes = backend_for(x), Passes("", False, False, (), scalings)
    pairs, product, x = Routes(*routes), Product._make(first), x.contiguous()
    left: Values = Quantized(dh[1], dh[2], passes.scalings.rows) if passes.scalings else dh[0]
    rows, dthin = passes.up_back(left, product, pairs, want_x)
    dgate_up, add = _empty_gradient(product.weight, want_weight), total is not None
    out = dgate_up if total is None else total.data
    if rows is not None and (want_weight or add):
        dbias = None if product.bias is None else product.bias.new_empty(product.bias.shape)
        dx = backend.combine_and_sum_outer_products(rows, x, dh[0], pairs, out.mT, add, dbias)
    else:
        dx = x.new_empty(0) if rows is None else backend.combine(rows, pairs)
        if want_weight:
            backend.sum_outer_products(x, dh[0], pairs, out.mT, add)
        dbias = None if product.bias is None else backend.gate_up_bias_gradient(dh[0], pairs)
    gradients = [dx, dgate_up] if dbias is None else [dx, dgate_up, dbias]
    if dthin is not None:
        gradients += adapter_gradients(x, dh[0], thin.contiguous(), dthin, pairs, is_first=True)
    return gradients


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    first, second = (Product(*inputs[part])._replace(data=None, scale=None) for part in (_FIRST, _SECOND))
    if not ctx.needs_input_grad[_FIRST][1]:  # a frozen gate_up_bias plays no part in the backward pass
        first = first._replace(bias=None)
    ctx.save_for_backward(inputs[0], *output[1:], *first, *second)
    # Not saved tensors: a hook that offloads those would hand back copies.
    ctx.gate_up_sum, ctx.down_sum, _, *ctx.options = inputs[_SECOND.stop :]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple:
    wanted = ctx.needs_input_grad
    if dy is None:
        return (None,) * len(wanted)
    if torch.is_grad_enabled():
        raise DroplessError("The experts have no second derivative; call backward without create_graph.")
    x, h, *rest = ctx.saved_tensors
    ctx.maybe_clear_saved_tensors()  # so that H is freed half-way, unless the graph is retained
    routes, (thin_1, thin_2), first, second = rest[:5], rest[5:7], rest[7:15], rest[15:]
    results = _down_backward(dy, h, routes, second, thin_2, wanted[_SECOND][0], ctx.down_sum, *ctx.options)
    scalings = ctx.options[-1]
    dh, (dweights, *dsecond) = (results[:3], results[3:]) if scalings else (results[:1], results[1:])
    dsecond = _by_field(second, dsecond)
    del h, rest, second
    dx, *dfirst = _up_backward(x, dh, routes, first, thin_1, wanted[0], wanted[_FIRST][0], ctx.gate_up_sum, scalings)
    gradients = [dx, None, dweights, *_by_field(first, dfirst), *dsecond]
    return tuple(gradients[i] if is_wanted else None for i, is_wanted in enumerate(wanted))


def _by_field(product: list, gradients: list) -> list:
    """The backward operators return gradients only for the fields that a product has."""
    given = iter(gradients)
    return [None if tensor is None else next(given, None) for tensor in product]


_experts = shortcut(experts, _save, _backward)
_down_backward, _up_backward = shortcut(experts_down_backward), shortcut(experts_up_backward)
