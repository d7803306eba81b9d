"""Where a rank's part of a parameter lies in the tensor that one process would hold."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from dropless.parallel.masters import SplitMaster


class Piece(NamedTuple):
    """One box of a shard: `shard_tensor[local]` is `whole_tensor[whole]`."""

    local: tuple[slice, ...]
    whole: tuple[slice, ...]
    primary: bool  # Over all ranks, the primary pieces cover each element exactly once.


class Run(NamedTuple):
    """Consecutive indices along one dimension of the whole tensor."""

    start: int
    length: int
    primary: bool = True


def even_run(size: int, parts: int, index: int) -> Run:
    """Part `index` of `size` indices. Cuts fall on whole tiles and 8-bit blocks where that costs little balance."""
    tiles = (tile for tile in (128, 32, 8) if size % (tile * parts) == 0 or size >= 16 * tile * parts)
    tile = next(tiles, 1)
    start, stop = (min(size, -(-size // tile) * part // parts * tile) for part in (index, index + 1))
    return Run(start, stop - start)


@dataclass(frozen=True)
class Placement:
    """A local tensor, as the runs of the whole that lie end to end along each of its dimensions."""

    shape: tuple[int, ...]
    runs: tuple[tuple[Run, ...], ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Self:
        return cls(tuple(shape), tuple((Run(0, size),) for size in shape))

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(run.length for run in runs) for runs in self.runs)

    def select(self, dim: int, runs: list[Run]) -> Self:
        return replace(self, runs=(*self.runs[:dim], tuple(runs), *self.runs[dim + 1 :]))

    def chunk(self, dim: int, parts: int, index: int) -> Self:
        """What FSDP leaves to a rank: as `torch.chunk` cuts, with the last parts short or empty."""
        length = -(-self.local_shape[dim] // parts)
        kept, offset = [], 0
        for run in self.runs[dim]:
            low, high = max(index * length, offset), min((index + 1) * length, offset + run.length)
            if low < high:
                kept.append(Run(run.start + low - offset, high - low, run.primary))
            offset += run.length
        return self.select(dim, kept)

    def pieces(self, primary: bool) -> tuple[Piece, ...]:
        """The boxes of the local tensor. `primary` is false on a rank that holds a copy of another's."""
        sides = [
            [
                (slice(end - run.length, end), slice(run.start, run.start + run.length), run.primary)
                for run, end in zip(runs, itertools.accumulate(run.length for run in runs), strict=True)
                if run.length
            ]
            for runs in self.runs
        ]
        boxes = (zip(*box, strict=True) for box in itertools.product(*sides))
        return tuple(Piece(local, whole, primary and all(flags)) for local, whole, flags in boxes)


@dataclass(frozen=True, eq=False)
class Shard:
    """This rank's part of one parameter or buffer. The tensors are plain, contiguous, never moved, and maybe empty."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    pieces: tuple[Piece, ...]  # also those of anything shaped like `master`, such as Adam's moments
    master: Tensor | SplitMaster  # to be read and written by boxes
    gradient: Tensor | None = None  # fp32 or bf16; None if it is not trained
