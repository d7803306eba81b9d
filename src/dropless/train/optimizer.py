"""AdamW over a rank's shards, with clipping and the skipping of non-finite steps, none of which the host waits for."""

from collections.abc import Sequence

import torch

from dropless.kernels.backend import backend_name
from dropless.parallel import Shard
from dropless.patterns import matches
from dropless.train.config import Optimizer


class AdamW:
    """torch's `clip_grad_norm_` and `AdamW` (or `Adam`) in one pass over each parameter.

    The pass also writes the parameter's compute copy and zeroes its gradient sum for the next step.
    """

    def __init__(self, shards: Sequence[Shard], settings: Optimizer, max_norm: float, device: torch.device) -> None:
        self._settings, self._max_norm = settings, max_norm
        self._shards = [shard for shard in shards if shard.gradient is not None]
        self._decayed = {shard.name for shard in self._shards if not matches(shard.name, settings.no_decay)}
        self.moments = {
            shard.name: (torch.zeros_like(shard.master), torch.zeros_like(shard.master)) for shard in self._shards
        }
        self.steps = torch.zeros((), dtype=torch.int64, device=device)  # skipped steps do not count
        copies = (shard.compute for shard in self._shards if shard.compute is not None)
        self._fused = backend_name(next(copies, torch.empty(0, device=device))) != "reference"

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: torch.Tensor, finite: torch.Tensor) -> None:
        """Update the weights, unless `finite` (a boolean on the device) is false."""
        self.steps += finite
        coefficients = self._coefficients(lr, gradient_norm, finite)
        update = _reference_update
        if self._fused:
            from dropless.kernels.triton.adamw import adamw_update as update

        for shard in self._shards:
            if shard.gradient is None or shard.master.numel() == 0:
                continue
            decay = self._settings.weight_decay if shard.name in self._decayed else 0.0
            weight_decay, l2_penalty = (decay, 0.0) if self._settings.name == "AdamW" else (0.0, decay)
            mean, square = self.moments[shard.name]
            update(
                shard.master, shard.gradient, mean, square, shard.compute,
                coefficients, self._settings.eps, weight_decay, l2_penalty,
            )  # fmt: skip

    def _coefficients(self, lr: float, gradient_norm: torch.Tensor, finite: torch.Tensor) -> torch.Tensor:
        """[clip, mean_rate, square_rate, step_size, square_correction, lr] in fp32, or zeros to skip the step."""
        beta1, beta2 = self._settings.beta1, self._settings.beta2
        steps = self.steps.double()
        coefficients = [
            (self._max_norm / (gradient_norm.double() + 1e-6)).clamp(max=1.0),
            torch.full_like(steps, 1 - beta1),
            torch.full_like(steps, 1 - beta2),
            lr / (1 - beta1**steps),
            (1 - beta2**steps).rsqrt(),
            torch.full_like(steps, lr),
        ]
        return torch.where(finite, torch.stack(coefficients), 0.0).float()


def _reference_update(
    master: torch.Tensor,
    gradient: torch.Tensor,
    mean: torch.Tensor,
    square: torch.Tensor,
    copy: torch.Tensor | None,
    coefficients: torch.Tensor,
    eps: float,
    weight_decay: float,
    l2_penalty: float,
) -> None:
    clip, mean_rate, square_rate, step_size, square_correction, lr = coefficients.unbind()
    gradient.mul_(clip).nan_to_num_(0.0)  # NaNs are only there in a skipped step
    if l2_penalty:
        gradient.add_(master, alpha=l2_penalty)
    mean.lerp_(gradient, mean_rate)
    square.lerp_(gradient.square_(), square_rate)
    denominator = torch.sqrt(square, out=gradient).mul_(square_correction).add_(eps)
    master.mul_(1 - lr * weight_decay).sub_(torch.div(mean, denominator, out=gradient).mul_(step_size))
    gradient.zero_()
    if copy is not None:
        copy.copy_(master)
