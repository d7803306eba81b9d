"""The router's operators: its logits, its choice and the count of that choice."""

from typing import Any

import torch
from torch import Tensor

from dropless.kernels.backend import backend_for
from dropless.kernels.operator import operator, shortcut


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


def _backward(ctx: Any, dlogits: Tensor, dx: Tensor | None = None) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    dlogits = dlogits.to(x.dtype)
    want_x, want_weight = ctx.needs_input_grad
    dweight = dlogits.T.mm(x) if want_weight else None  # autograd casts it to the weight's type
    if want_x:
        dx = dlogits @ weight.to(x.dtype) if dx is None else dx.addmm_(dlogits, weight.to(x.dtype))
    return dx, dweight


torch.library.register_autograd(router_logits, _backward, setup_context=_save)
_plain_logits = shortcut(router_logits)


class LogitsAndTokens(torch.autograd.Function):
    """`router_logits`, and x again. The product for x's gradient is added in place to the gradient of that x.

    That saves two passes over the tokens. The gradient must be one that nothing else holds.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, weight)
        return _plain_logits(x, weight), x.view_as(x)

    backward = staticmethod(_backward)  # type: ignore[assignment]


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
