"""What a checkpoint holds: tensors, under names that no layout changes, and a few counters."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from dropless.parallel.shards import Shard

# A stored tensor's name starts with its part. Parts go to separate files, so the weights can be read alone.
MODEL = "model/"
OPTIMIZER = "optimizer/"
MOMENTS = ("exp_avg", "exp_avg_sq")


class Block(NamedTuple):
    offsets: tuple[int, ...]  # where it starts in the whole tensor
    values: torch.Tensor
    primary: bool = True  # Of the ranks that hold it, one writes it and all load it.


@dataclass(frozen=True)
class Share:
    """This rank's share of one tensor."""

    shape: tuple[int, ...]  # of the whole
    blocks: list[Block]

    def without_replicas(self) -> "Share":
        return Share(self.shape, [block for block in self.blocks if block.primary])

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Share":
        return Share(self.shape, [block._replace(values=change(block.values)) for block in self.blocks])


State = dict[str, Share]


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int = 0
    samples: int = 0  # the position in the data, over all ranks
    tokens: int = 0
    optimizer_steps: int = 0  # skipped steps do not count
    schedule_start: int = 0  # the step after which the learning-rate schedule began
    data: dict[str, Any] = field(default_factory=dict)  # what lets the reader find sample `samples` at once


def training_state(shards: Iterable[Shard], moments: Mapping[str, tuple[torch.Tensor, torch.Tensor]]) -> State:
    """Views of the live master weights, selection biases and Adam moments."""
    state = {}
    for shard in shards:
        state[MODEL + shard.name] = _share(shard, shard.master)
        for kind, moment in zip(MOMENTS, moments.get(shard.name, ()), strict=False):
            state[f"{OPTIMIZER}{kind}/{shard.name}"] = _share(shard, moment)
    return state


def _share(shard: Shard, local: torch.Tensor) -> Share:
    blocks = [
        Block(tuple(side.start for side in piece.whole), local.detach()[piece.local], piece.primary)
        for piece in shard.pieces
    ]
    return Share(tuple(shard.shape), blocks)
