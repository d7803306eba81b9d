"""Muon, scaled so that AdamW's learning rate and weight decay suit it (arXiv 2502.16982)."""

import math
import re
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

from dropless.kernels.backend import backend_name
from dropless.parallel import ParallelModel, Shard
from dropless.parallel.masters import SplitMaster, join, split
from dropless.parallel.matrices import plan_rounds

# Keller Jordan's quintic Newton-Schulz iteration, as torch has it.
_A, _B, _C, _ITERATIONS = 3.4445, -4.775, 2.0315, 5


def suits_muon(name: str, shape: tuple[int, ...]) -> bool:
    """Whether this parameter holds the matrices of a hidden layer."""
    return len(shape) == 2 + (".experts." in name) and not re.search(r"^output\.|embed|router|bias$|\.table$", name)


def muon_shards(model: ParallelModel) -> list[Shard]:
    """The trained ones that suit it. An edit may add an embedding under any name."""
    tables = {f"{name}.weight" for name, module in model.module.named_modules() if isinstance(module, nn.Embedding)}
    trained = (shard for shard in model.shards if shard.gradient is not None and shard.name not in tables)
    return [shard for shard in trained if suits_muon(shard.name, shard.shape)]


class Muon:
    """torch's `Muon` with `adjust_lr_fn="match_rms_adamw"`, on each logical matrix of `shards`, after clipping.

    A `compiler` may fuse the two passes over the elements.
    """

    def __init__(
        self,
        model: ParallelModel,
        shards: Collection[Shard],
        *,
        momentum: float,
        weight_decay: float,
        max_norm: float,
        no_decay: Collection[str] = (),
        compiler: Callable[[Callable], Callable] | None = None,
    ) -> None:
        self._momentum, self._max_norm = momentum, max_norm
        self._slots: dict[str, tuple[list[Tensor], Tensor, Tensor, float]] = {}
        self.state: list[Shard] = []
        for shard in shards:
            master, gradient = shard.master, shard.gradient
            assert gradient is not None
            halves = [master.rounded, master.remainder] if isinstance(master, SplitMaster) else [master]
            mean = torch.zeros_like(gradient, dtype=torch.float32)
            decay = 0.0 if shard.name in no_decay else weight_decay
            self._slots[shard.name] = [half for half in halves if half is not None], gradient, mean, decay
            self.state.append(Shard(f"momentum_buffer/{shard.name}", shard.shape, shard.pieces, mean))
        self._rounds = plan_rounds(model, list(self._slots))
        self._direction = compiler(_direction) if compiler else _direction
        self._move = compiler(_move) if compiler else _move
        if model.graphs is not None:  # About five bf16 copies of a round; or five in 32 bits, where nothing is fused.
            sizes = (sum(self._slots[name][1].numel() for name in together.names) for together in self._rounds)
            model.graphs.leave_room((10 if compiler else 20) * max(sizes, default=0))

    @torch.no_grad()
    def step(self, lr: float, gradient_norm: Tensor, finite: Tensor) -> None:
        clip = (self._max_norm / (gradient_norm + 1e-6)).clamp(max=1.0).where(finite, 0.0).float()
        rate, step_size = finite * (1 - self._momentum), finite * lr  # zeros change nothing
        for together in self._rounds:
            updates = {}
            for name in together.names:
                _, gradient, mean, _ = self._slots[name]
                updates[name] = self._direction(_flat(gradient), _flat(mean), clip, rate).view(gradient.shape)
            together.transform(updates, orthogonalize)
            for name, update in updates.items():
                halves, _, _, decay = self._slots[name]
                self._move(_flat(update), step_size, step_size * decay, *map(_flat, halves))


def orthogonalize(matrices: Tensor) -> Tensor:
    """[n, rows, columns] in bf16, which it overwrites. The results have the RMS of AdamW's updates, about 0.2."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    divide: Callable[[Tensor, Tensor], Tensor] = Tensor.div_
    iterate = _iterate
    if x.is_cuda and backend_name(x) != "reference":
        from dropless.kernels.triton.batched import divide_

        divide, iterate = divide_, _iterate_in_triton
    x = divide(x, torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7))
    for scale in [1.0] * (_ITERATIONS - 1) + [0.2 * math.sqrt(x.shape[2])]:
        x = iterate(x, scale)
    return x.mT if tall else x


def _iterate_in_triton(x: Tensor, scale: float) -> Tensor:
    from dropless.kernels.triton.batched import multiply

    gram = multiply(x, x.mT, symmetric=True)
    return multiply(multiply(gram, gram.mT, gram, _C, _B, symmetric=True), x, x, scale, _A * scale)


def _iterate(x: Tensor, scale: float) -> Tensor:
    x = x.float()  # with the same roundings: a CPU with no bf16 instructions multiplies that ten times as fast
    gram = (x @ x.mT).bfloat16().float()
    factor = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C).bfloat16().float()
    return torch.baddbmm(x, factor, x, beta=_A * scale, alpha=scale).bfloat16()


def _flat(tensor: Tensor) -> Tensor:
    """Detached, since the compiler would otherwise make a variant for each shape that is viewed."""
    return tensor.view(-1).detach()


def _direction(gradient: Tensor, mean: Tensor, clip: Tensor, rate: Tensor) -> Tensor:
    """Nesterov's, and the gradient is zeroed."""
    clipped = gradient.float().mul_(clip).nan_to_num_(0.0)  # NaNs are only there in a skipped step
    direction = clipped.lerp_(mean.lerp_(clipped, rate), 1 - rate).bfloat16()
    gradient.zero_()
    return direction


def _move(update: Tensor, step_size: Tensor, decay: Tensor, weight: Tensor, remainder: Tensor | None = None) -> None:
    if remainder is None:
        weight.mul_(1 - decay).addcmul_(update, -step_size)
    else:
        rounded, rest = split(join(weight, remainder.to(weight.device)).mul_(1 - decay).addcmul_(update, -step_size))
        weight.copy_(rounded)
        remainder.copy_(rest)
