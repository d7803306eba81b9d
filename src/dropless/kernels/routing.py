"""The router's operators: its logits, its choice and the count of that choice."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dropless.kernels.backend import backend_for, backend_name
from dropless.kernels.interface import Choice
from dropless.kernels.operator import on_its_device, operator, untraced
from dropless.messages import DroplessError


def _logit_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (x.dtype, weight.dtype) else torch.float32


@operator(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0], dtype=_logit_dtype(x, weight)))
def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[T, E] logits in fp32, never rounded to the inputs' type: rounding would make ties between experts."""
    dtype = _logit_dtype(x, weight)
    logits = x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)  # autocast leaves calls with `out` alone
    if x.is_cuda and x.dtype == weight.dtype != dtype and x.numel():
        return torch.mm(x, weight.T, out_dtype=dtype, out=logits)
    return torch.mm(x.to(dtype), weight.to(dtype).T, out=logits)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, dlogits: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    return _gradients(ctx, x, weight, dlogits.to(x.dtype), None)


def _gradients(
    ctx: Any, x: Tensor, weight: Tensor, dlogits: Tensor, dx: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    want_x, want_weight = ctx.needs_input_grad[:2]
    dweight = dlogits.t().mm(x) if want_weight else None  # autograd casts it to the weight's type
    if want_x:
        weight = weight if weight.dtype == x.dtype else weight.to(x.dtype)
        dx = dlogits @ weight if dx is None else dx.addmm_(dlogits, weight)
    return dx, dweight


torch.library.register_autograd(router_logits, _backward, setup_context=_save)


def can_route_at_once(x: Tensor, weight: Tensor) -> bool:
    """Whether `route_at_once` may stand in for the separate steps. A compiler fuses those by itself."""
    return untraced(x) and backend_name(x) != "reference" and _logit_dtype(x, weight) == torch.float32


def route_at_once(x: Tensor, weight: Tensor, bias: Tensor, choice: Choice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The chosen experts, their weights, the logits and x again, in two launches.

    The product for the gradient of x is added in place to the gradient of the x that is returned, which saves two
    passes over the tokens. That gradient must be one that nothing else holds.
    """
    expert_ids, weights, logits, shared = _Route.apply(x, weight, bias, choice)
    return expert_ids, weights, logits, x if shared is None else shared


@functools.cache
def _kernels() -> ModuleType:
    return importlib.import_module("dropless.kernels.triton.choice")


@on_its_device
def _route(x: Tensor, weight: Tensor, bias: Tensor, choice: Choice) -> tuple[Tensor, ...]:
    logits = router_logits.implementation(x, weight)
    return logits, *_kernels().choose_and_weigh(logits, bias.contiguous(), choice)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, choice: Choice) -> tuple:
        logits, expert_ids, weights, kept = _route(x, weight, bias, choice)
        ctx.save_for_backward(x, weight, expert_ids, kept)
        ctx.choice = choice
        ctx.set_materialize_grads(False)
        return expert_ids, weights, logits, x.view_as(x) if ctx.needs_input_grad[0] else None

    @staticmethod
    def backward(ctx: Any, _: None, dweights: Tensor | None, more: Tensor | None, dx: Tensor | None) -> tuple:
        x, weight, expert_ids, kept = ctx.saved_tensors
        if dweights is None:
            dlogits = x.new_zeros(x.shape[0], weight.shape[0]) if more is None else more.to(x.dtype)
        elif torch.is_grad_enabled():
            raise DroplessError("The router's weights have no second derivative; call backward without create_graph.")
        else:
            dlogits, more = x.new_empty(x.shape[0], weight.shape[0]), None if more is None else more.contiguous()
            _kernels().weigh_backward(expert_ids, kept, dweights.contiguous(), more, ctx.choice, dlogits)
        return *_gradients(ctx, x, weight, dlogits, dx), None, None


@operator(lambda logits, bias, top_k, *_: logits.new_empty(logits.shape[0], top_k, dtype=torch.int32))
def choose_experts(
    logits: Tensor, bias: Tensor, top_k: int, sigmoid: bool, groups: int, top_groups: int, top2: bool
) -> Tensor:
    """Activation checkpointing should save this result, so that recomputation cannot route differently."""
    return backend_for(logits).choose(logits.contiguous(), bias.contiguous(), top_k, sigmoid, groups, top_groups, top2)


@operator(lambda ids, num_experts: ids.new_empty(ids.shape[0], num_experts, dtype=torch.int32))
def count_experts(expert_ids: Tensor, num_experts: int) -> Tensor:
    """[B, E] occurrences of each expert in each row of `expert_ids`; -1 is not counted."""
    counts = expert_ids.new_zeros(len(expert_ids), num_experts, dtype=torch.int32)
    backend_for(expert_ids).count(expert_ids.contiguous(), counts)
    return counts
