"""AdamW with clipping and the skipping of non-finite steps, in one pass over each parameter."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dropless.kernels.backend import backend_name
from dropless.optim.rounding import noise, noise_keys, round_stochastically
from dropless.parallel import Shard
from dropless.parallel.masters import SplitMaster
from dropless.parallel.shards import Piece


class _Slot(NamedTuple):
    """One parameter's arguments to an update."""

    master: Tensor | SplitMaster
    gradient: Tensor
    mean: Tensor
    square: Tensor
    keys: tuple[Tensor, Tensor] | None  # for moments in bf16
    steps: Tensor  # [1]
    coefficients: Tensor  # [6]
    eps: float
    weight_decay: float
    l2_penalty: float


class AdamW:
    """torch's `clip_grad_norm_` and `AdamW`, or its `Adam` unless `decoupled`. `no_decay` holds parameters' names.

    As in torch, each parameter counts its own updates, so one that was frozen begins with a first step.
    With `offload`, the moments and the masters' remainders lie in pinned host memory, where the kernel reaches them.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        device: torch.device,
        *,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        max_norm: float,
        no_decay: Collection[str] = (),
        decoupled: bool = True,
        state_dtype: torch.dtype = torch.float32,
        offload: bool = False,
    ) -> None:
        self._betas, self._max_norm = betas, max_norm
        trained = [(shard, shard.gradient) for shard in shards if shard.gradient is not None]
        self._steps = torch.zeros(len(trained), 1, dtype=torch.int64, device=device)  # skipped steps do not count
        self._coefficients = torch.zeros(len(trained), 6, dtype=torch.float32, device=device)
        self._fused = backend_name(self._coefficients) != "reference"
        offload = offload and self._fused and device.type == "cuda"
        place: dict[str, Any] = {"device": "cpu", "pin_memory": True} if offload else {"device": device}
        self._slots: list[_Slot] = []
        self.state: list[Shard] = []
        for (shard, gradient), steps, coefficients in zip(trained, self._steps, self._coefficients, strict=True):
            mean, square = (torch.zeros(gradient.shape, dtype=state_dtype, **place) for _ in range(2))
            if offload and isinstance(shard.master, SplitMaster) and shard.master.remainder is not None:
                shard.master.remainder = shard.master.remainder.cpu().pin_memory()
            self.state += [
                Shard(f"exp_avg/{shard.name}", shard.shape, shard.pieces, mean),
                Shard(f"exp_avg_sq/{shard.name}", shard.shape, shard.pieces, square),
                Shard(f"step/{shard.name}", (1,), (Piece((slice(0, 1),), (slice(0, 1),), _leads(shard)),), steps),
            ]
            if gradient.numel():
                keys = None if state_dtype == torch.float32 else noise_keys(shard)
                decay = 0.0 if shard.name in no_decay else weight_decay
                decays = (decay, 0.0) if decoupled else (0.0, decay)
                self._slots.append(_Slot(shard.master, gradient, mean, square, keys, steps, coefficients, eps, *decays))

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: Tensor, finite: Tensor) -> None:
        self._steps += finite
        (beta1, beta2), steps = self._betas, self._steps.double()
        coefficients = [
            (self._max_norm / (gradient_norm.double() + 1e-6)).clamp(max=1.0).expand_as(steps),
            torch.full_like(steps, 1 - beta1),
            torch.full_like(steps, 1 - beta2),
            lr / (1 - beta1**steps),
            (1 - beta2**steps).rsqrt(),
            torch.full_like(steps, lr),
        ]
        self._coefficients.copy_(torch.where(finite, torch.cat(coefficients, 1), 0.0))  # zeros change nothing
        for slot in self._slots:
            (_fused_update if self._fused else _reference_update)(slot)


def _leads(shard: Shard) -> bool:
    """True on one rank: that which stores the parameter's first element."""
    return any(piece.primary and not any(side.start for side in piece.whole) for piece in shard.pieces)


def _fused_update(slot: _Slot) -> None:
    from dropless.kernels.triton.adamw import adamw_update

    master = slot.master
    weight, remainder = (master.rounded, master.remainder) if isinstance(master, SplitMaster) else (master, None)
    adamw_update(weight, remainder, *slot[1:])


def _reference_update(slot: _Slot) -> None:
    clip, mean_rate, square_rate, step_size, square_correction, lr = slot.coefficients.unbind()
    gradient, mean, square, master = slot.gradient.float(), slot.mean.float(), slot.square.float(), slot.master[()]
    gradient.mul_(clip).nan_to_num_(0.0)  # NaNs are only there in a skipped step
    if slot.l2_penalty:
        gradient.add_(master, alpha=slot.l2_penalty)
    mean.lerp_(gradient, mean_rate)
    square.lerp_(gradient.square_(), square_rate)
    denominator = torch.sqrt(square, out=gradient).mul_(square_correction).add_(slot.eps)
    master.mul_(1 - lr * slot.weight_decay).sub_(torch.div(mean, denominator, out=gradient).mul_(step_size))
    slot.gradient.zero_()
    if isinstance(slot.master, SplitMaster):
        slot.master[()] = master
    if slot.keys is not None:
        bits = noise(slot.keys, slot.steps)
        slot.mean.copy_(round_stochastically(mean, bits))
        slot.square.copy_(round_stochastically(square, bits >> 16))
