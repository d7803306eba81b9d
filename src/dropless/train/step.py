"""One training step, the same in every layout. Nothing in it makes the host wait for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from dropless.moe.balance import LayerBalance
from dropless.optim import Optimizer
from dropless.parallel import Microbatch, ParallelModel


class StepResult(NamedTuple):
    """Of the global batch: the same on every rank, and still on the device."""

    loss: Tensor
    grad_norm: Tensor  # before clipping
    finite: Tensor  # if not, the step changed nothing
    balance: dict[str, LayerBalance]
    figures: dict[str, Tensor]  # such as a second loss
    rank_loads: Tensor | None  # the mean, and the busiest rank's before and after lending; zeros if no rank lends


def train_step(model: ParallelModel, optimizer: Optimizer, microbatches: Sequence[Microbatch], lr: float) -> StepResult:
    loss = model.forward_backward(microbatches)
    grad_norm = model.gradient_norm()
    finite = loss.isfinite() & grad_norm.isfinite()
    optimizer.step(lr, grad_norm, finite)  # clips, updates and zeroes the gradient sums
    model.gather_weights()
    balance = model.update_balance(move_bias=finite)
    return StepResult(loss, grad_norm, finite, balance, model.figures(), model.rank_loads())
