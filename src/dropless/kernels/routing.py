"""The router's operators: its logits, its choice and the count of that choice."""

from typing import Any

import torch
from torch import Tensor

from dropless.kernels.backend import backend_for
from dropless.kernels.operator import operator


def _logit_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)


@operator(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0], dtype=_logit_dtype(x, weight)))
def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """[T, E] logits in fp32, never rounded to the inputs' type: rounding would make ties between experts."""
    dtype = _logit_dtype(x, weight)
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and x.dtype == weight.dtype != dtype and x.numel():
            return torch.mm(x, weight.T, out_dtype=dtype)
        return x.to(dtype) @ weight.to(dtype).T


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, dlogits: Tensor) -> tuple[Tensor | None, Tensor | None]:
    x, weight = ctx.saved_tensors
    dlogits = dlogits.to(x.dtype)
    want_x, want_weight = ctx.needs_input_grad
    return dlogits @ weight.to(x.dtype) if want_x else None, (dlogits.T @ x).to(weight.dtype) if want_weight else None


torch.library.register_autograd(router_logits, _backward, setup_context=_save)


@operator(lambda logits, bias, top_k, *_: logits.new_empty(logits.shape[0], top_k, dtype=torch.int32))
def choose_experts(
    logits: Tensor, bias: Tensor, top_k: int, sigmoid: bool, groups: int, top_groups: int, top2: bool
) -> Tensor:
    """Activation checkpointing should save this result, so that recomputation cannot route differently."""
    return backend_for(logits).choose(logits.contiguous(), bias.contiguous(), top_k, sigmoid, groups, top_groups, top2)


@operator(lambda ids, num_experts: ids.new_empty(ids.shape[0], num_experts, dtype=torch.int32))
def count_experts(expert_ids: Tensor, num_experts: int) -> Tensor:
    """[B, E] occurrences of each expert in each row of `expert_ids`; -1 is not counted."""
    return backend_for(expert_ids).count(expert_ids.contiguous(), num_experts)
