"""The output projection and its cross-entropy as one op that never holds all the logits.

T tokens, V rows of the vocabulary. The forward pass works through the tokens in chunks. It turns each chunk's
logits into their gradient in place and multiplies that out at once, so no product is done twice.
`linear_log_probs` cannot know each token's factor until the backward pass, so it makes the logits again there.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from dropless import torch_private
from dropless.kernels.backend import backend_name
from dropless.messages import DroplessError

IGNORED = -100


def default_chunks(tokens: int, vocab_size: int, device_type: str = "cuda") -> int:
    """Enough chunks that one's logits take about 1.25 GiB in bf16 on a GPU, or 64 MiB in fp32 on a CPU."""
    logits = 2**24 if device_type == "cpu" else 5 * 2**27
    return max(1, -(-tokens // max(256, logits // vocab_size)))


@torch.compiler.disable
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    chunks: int | None = None,
    scale: Tensor | None = None,
    gradient_sum: Tensor | None = None,
    first_row: int = 0,
    combine_lse: Callable[[Tensor], Tensor] | None = None,
    vocab_size: int | None = None,
    softcap: float = 0.0,
) -> Tensor:
    """The fp32 sum of the cross-entropies of `hidden [..., D] @ weight [V, D].T`, over labels other than -100.

    A label outside the vocabulary makes the loss NaN: an error would need a host read.

    scale: an fp32 scalar on the device that multiplies the loss and its gradients.
    gradient_sum: [V, D], in fp32 or the weight's type. The weight's gradient is added to it during this call and
        autograd sees none, so the result must then be sent backward exactly once, with a gradient of 1.
    first_row, combine_lse, vocab_size: for a vocabulary of `vocab_size` split over ranks, of which `weight` starts
        at `first_row`. `combine_lse` maps a chunk's local log-sum-exps to the global ones. Each rank returns the
        loss of the labels in its rows, and its own term of the gradient of `hidden`.
    softcap: unless 0, the logits are `softcap * tanh(product / softcap)`.
    """
    hidden, weight, labels, step = _prepared(hidden, weight, labels, chunks, vocab_size)
    if scale is None:
        scale = torch.ones((), dtype=torch.float32, device=hidden.device)
    options = gradient_sum, first_row, combine_lse, softcap
    loss = _LinearCrossEntropy.apply(hidden, weight, labels, step, scale.float(), *options)
    return loss + torch.where(_stray(labels, vocab_size or len(weight)).any(), torch.nan, 0.0)


@torch.compiler.disable
def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    chunks: int | None = None,
    gradient_sum: Tensor | None = None,
    first_row: int = 0,
    combine_lse: Callable[[Tensor], Tensor] | None = None,
    vocab_size: int | None = None,
    softcap: float = 0.0,
) -> Tensor:
    """Each label's fp32 log-probability, and 0 at -100. The options are `linear_cross_entropy`'s.

    `gradient_sum` is added to in the backward pass. With a split vocabulary, a rank returns 0 for the labels in
    other ranks' rows, and must be sent back the gradient of the ranks' sum.
    """
    hidden, weight, flat, step = _prepared(hidden, weight, labels, chunks, vocab_size)
    log_probs = _LinearLogProbs.apply(hidden, weight, flat, step, gradient_sum, first_row, combine_lse, softcap)
    return log_probs.masked_fill(_stray(flat, vocab_size or len(weight)), torch.nan).view(labels.shape)


def _prepared(
    hidden: Tensor, weight: Tensor, labels: Tensor, chunks: int | None, vocab_size: int | None
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The operands with one row for each token, and the tokens in a chunk."""
    if labels.shape != hidden.shape[:-1]:
        raise DroplessError(f"labels have shape {list(labels.shape)}; these tokens need {list(hidden.shape[:-1])}")
    if chunks is not None and chunks < 1:
        raise DroplessError(f"training.loss_chunks is {chunks}; it must be at least 1")
    device_type, tokens = hidden.device.type, labels.numel()
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    step = max(1, -(-tokens // (chunks or default_chunks(tokens, vocab_size or len(weight), device_type))))
    step += -step % 256 if step > 2048 else 0  # whole tiles for the products
    return hidden.flatten(0, -2), weight, labels.flatten().long(), step


def _stray(labels: Tensor, vocab_size: int) -> Tensor:
    return ((labels < 0) & (labels != IGNORED)) | (labels >= vocab_size)


def _chunks_of_logits(hidden: Tensor, weight: Tensor, step: int, softcap: float) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's logits overwrite the last one's."""
    buffer = hidden.new_empty(min(step, len(hidden)), len(weight))
    for start in range(0, len(hidden), step):
        chunk = slice(start, min(start + step, len(hidden)))
        logits = torch.mm(hidden[chunk], weight.T, out=buffer[: chunk.stop - start])
        yield chunk, logits.div_(softcap).tanh_().mul_(softcap) if softcap else logits


def _to_gradient_(logits: Tensor, labels: Tensor, lse: Tensor | None, scale: Tensor, row: int, cap: float) -> Tensor:
    """Each token's loss. The gradient of the products, before any cap, replaces `logits`."""
    tanh = logits / cap if cap else None
    losses = _cross_entropy_(logits, labels, lse, scale, row, True)
    if tanh is not None:
        torch.ops.aten.tanh_backward.grad_input(logits, tanh, grad_input=logits)
    return losses


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        step: int,
        scale: Tensor,
        gradient_sum: Tensor | None,
        first_row: int,
        combine_lse: Callable[[Tensor], Tensor] | None,
        softcap: float,
    ) -> Tensor:
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        grad_hidden = hidden.new_empty(hidden.shape) if wants_hidden else None
        ctx.summed = wants_weight and gradient_sum is not None
        grad_weight = None
        if wants_weight:
            grad_weight = gradient_sum if ctx.summed else weight.new_zeros(weight.shape, dtype=_sum_type(weight))

        for chunk, logits in _chunks_of_logits(hidden, weight, step, softcap):
            lse = combine_lse(_log_sum_exp(logits)) if combine_lse is not None else None
            if wants_hidden or wants_weight:
                losses[chunk] = _to_gradient_(logits, labels[chunk], lse, scale, first_row, softcap)
            else:
                losses[chunk] = _cross_entropy_(logits, labels[chunk], lse, scale, first_row, False)
            if grad_hidden is not None:
                torch.mm(logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None:
                _add_product(grad_weight, logits.T, hidden[chunk])
            del logits  # so that the buffer is freed before the cast below

        ctx.save_for_backward(grad_hidden, None if ctx.summed or grad_weight is None else grad_weight.to(weight.dtype))
        return losses.sum() * scale

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        if ctx.summed:
            torch_private.assert_on_device(grad == 1, "a loss with a gradient_sum must be scaled through `scale`")
        elif grad_weight is not None:
            grad_weight = grad_weight * grad
        return None if grad_hidden is None else grad_hidden * grad, grad_weight, *[None] * 7


class _LinearLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        step: int,
        gradient_sum: Tensor | None,
        first_row: int,
        combine_lse: Callable[[Tensor], Tensor] | None,
        softcap: float,
    ) -> Tensor:
        losses, lse = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for chunk, logits in _chunks_of_logits(hidden, weight, step, softcap):
            lse[chunk] = _log_sum_exp(logits) if combine_lse is None else combine_lse(_log_sum_exp(logits))
            losses[chunk] = _cross_entropy_(logits, labels[chunk], lse[chunk], lse.new_ones(()), first_row, False)
        ctx.save_for_backward(hidden, weight, labels, lse)
        ctx.step, ctx.gradient_sum, ctx.first_row, ctx.softcap = step, gradient_sum, first_row, softcap
        return 0 - losses  # a minus sign would make -0

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, lse = ctx.saved_tensors
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        grad_hidden = hidden.new_empty(hidden.shape) if wants_hidden else None
        total = ctx.gradient_sum
        if wants_weight and total is None:
            total = weight.new_zeros(weight.shape, dtype=_sum_type(weight))
        # A token's factor goes on the narrow side of each product, so the kernel is plain cross-entropy's.
        factors = -grad.where(labels >= 0, 0)[:, None]
        for chunk, logits in _chunks_of_logits(hidden, weight, ctx.step, ctx.softcap):
            _to_gradient_(logits, labels[chunk], lse[chunk], lse.new_ones(()), ctx.first_row, ctx.softcap)
            if grad_hidden is not None:
                torch.mm(logits, weight, out=grad_hidden[chunk]).mul_(factors[chunk])
            if wants_weight:
                _add_product(total, logits.T, (hidden[chunk] * factors[chunk]).to(hidden.dtype))
        grad_weight = total.to(weight.dtype) if wants_weight and ctx.gradient_sum is None else None
        return grad_hidden, grad_weight, *[None] * 6


def _sum_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype != a.dtype and total.is_cuda:
        _add_product_in_fp32(total, a, b)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))


# An op of ours so that it runs on fake tensors, where addmm's mixed-type form has no rule.
@torch.library.custom_op("dropless::add_product_in_fp32", mutates_args=("total",))
def _add_product_in_fp32(total: Tensor, a: Tensor, b: Tensor) -> None:
    torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


def _in_triton(logits: Tensor) -> bool:
    return logits.numel() > 0 and logits.dtype != torch.float64 and backend_name(logits) != "reference"


@torch.library.custom_op("dropless::log_sum_exp", mutates_args=())
def _log_sum_exp(logits: Tensor) -> Tensor:
    if _in_triton(logits):
        from dropless.kernels.triton import cross_entropy

        return cross_entropy.log_sum_exp(logits)
    return logits.float().logsumexp(1)


@torch.library.custom_op("dropless::cross_entropy_", mutates_args=("logits",))
def _cross_entropy_(
    logits: Tensor, labels: Tensor, lse: Tensor | None, scale: Tensor, first_row: int, gradient: bool
) -> Tensor:
    """Each token's loss, or 0 where its label is not among these rows. With `gradient`, that replaces `logits`."""
    if _in_triton(logits):
        from dropless.kernels.triton import cross_entropy

        return cross_entropy.cross_entropy_(logits, labels, lse, scale, first_row, gradient)
    if not logits.numel():
        return scale.new_zeros(len(logits))
    values = logits.to(_sum_type(logits))
    lse = values.logsumexp(1) if lse is None else lse
    here = (labels >= first_row) & (labels < first_row + logits.shape[1])
    columns = torch.where(here, labels - first_row, 0)[:, None]
    losses = torch.where(here, lse - values.gather(1, columns)[:, 0], 0)
    if gradient:
        values.sub_(lse[:, None]).exp_().scatter_add_(1, columns, -here[:, None].to(values.dtype))
        logits.copy_(values.mul_((scale * (labels >= 0))[:, None]))
    return losses.float()


@_log_sum_exp.register_fake
@_cross_entropy_.register_fake
def _value_per_token(logits: Tensor, *rest: object) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=torch.float32)
