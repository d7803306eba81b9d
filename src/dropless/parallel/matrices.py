"""Bring each logical matrix whole to one of the ranks that hold parts of it, and hand a result back to them all.

Every rank of a stage works out the same plan from the layout. A matrix that one rank holds alone goes nowhere.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dropless.models.boxes import Box
from dropless.parallel.local import LocalModel
from dropless.parallel.placing import home_of
from dropless.parallel.shards import Piece

ROUND_ELEMENTS = 2**27  # of a rank's share of the parameters that travel together


class Block(NamedTuple):
    """One logical matrix, or that of several experts, and the pieces that each rank has of it."""

    box: Box
    holders: dict[int, list[Piece]]


class _Part(NamedTuple):
    """A box of one of several tensors."""

    tensor: str | tuple[int, int]  # a shard's name, or the shape of a batch's matrices
    box: tuple[int | slice, ...]


class Round:
    """Some parameters whose matrices travel in one all-to-all each way."""

    def __init__(self, model: LocalModel) -> None:
        self.names: list[str] = []
        self._stage, self._replica = model.mesh.stage, model.mesh.replica.size
        self._counts: collections.Counter[tuple[int, int]] = collections.Counter()  # matrices here, by shape
        self._travels = False
        # For the way there and the way back: by peer, the boxes of this rank's shards, and of its batches.
        self._of_shards: list[dict[int, list[_Part]]] = [collections.defaultdict(list) for _ in range(2)]
        self._of_batches: list[dict[int, list[_Part]]] = [collections.defaultdict(list) for _ in range(2)]

    def add(self, name: str, block: Block, worker: int) -> None:
        rank, (*experts, rows, columns) = self._stage.rank, _sizes(block.box)
        shape, first = (rows, columns), self._counts[rows, columns]
        self._travels |= len(block.holders) > 1
        if rank == worker:
            self._counts[shape] += math.prod(experts)
        for holder in block.holders if rank == worker else block.holders.keys() & {rank}:
            for piece in filter(None, (_within(piece, block.box) for piece in block.holders[holder])):
                inside = _shifted(piece.whole, [first - block.box[0].start] * len(experts) + _origin(block.box[-2:]))
                is_source = piece.primary and holder // self._replica == worker // self._replica
                for way in (0, 1) if is_source else (1,):
                    if rank == holder:
                        self._of_shards[way][worker].append(_Part(name, piece.local))
                    if rank == worker:
                        self._of_batches[way][holder].append(_Part(shape, inside if experts else (first, *inside)))

    def transform(self, shards: Mapping[str, Tensor], function: Callable[[Tensor], Tensor]) -> None:
        """Overwrite `shards` with their parts of `function` of the whole matrices, [n, rows, columns]."""
        like = next(iter(shards.values()))
        batches = {shape: like.new_empty(count, *shape) for shape, count in self._counts.items()}
        self._move(_views(shards, self._of_shards[0]), _views(batches, self._of_batches[0]), like)
        for shape in batches:
            batches[shape] = function(batches[shape])
        self._move(_views(batches, self._of_batches[1]), _views(shards, self._of_shards[1]), like)

    def _move(self, sources: dict[int, list[Tensor]], targets: dict[int, list[Tensor]], like: Tensor) -> None:
        for source, target in zip(sources.pop(self._stage.rank, ()), targets.pop(self._stage.rank, ()), strict=True):
            _copy(target, source)
        if not self._travels:
            return
        peers = range(self._stage.size)
        out, back = ([sum(map(Tensor.numel, side.get(peer, ()))) for peer in peers] for side in (sources, targets))
        sent, received = like.new_empty(sum(out)), like.new_empty(sum(back))
        for view, place in _places(sources, sent):
            _copy(place, view)
        dist.all_to_all_single(received, sent, back, out, group=self._stage.group)
        for view, place in _places(targets, received):
            _copy(view, place)


def plan_rounds(model: LocalModel, names: Sequence[str]) -> list[Round]:
    """Each matrix goes to that of its holders which has the least work in the round so far."""
    rounds: list[Round] = []
    known: dict[tuple[str, ...], list[Block]] = {}  # Layers of one kind are cut alike.
    size, work = math.inf, collections.Counter[int]()
    for name in names:
        param = model.params[name]
        if (size := size + param.size) > ROUND_ELEMENTS * model.mesh.replica.size:
            rounds.append(Round(model))
            size, work = param.size, collections.Counter()
        rounds[-1].names.append(name)
        kind = re.sub(r"\.\d+\.", ".", name), repr((param.shape, param.split, param.matrices))
        if kind not in known:
            known[kind] = list(_blocks(model, name))
        for block in known[kind]:
            worker = min(block.holders, key=work.__getitem__)
            work[worker] += math.prod(_sizes(block.box))
            rounds[-1].add(name, block, worker)
    return rounds


def _blocks(model: LocalModel, name: str) -> Iterator[Block]:
    """Experts that have the same holders are cut into as many blocks."""
    param, mesh = model.params[name], model.mesh
    gathered = model.execution.keep_gathered
    pieces = [home_of(name, param, mesh.in_replica(rank), gathered).pieces for rank in range(mesh.replica.size)]
    height, width = param.shape[-2:]
    spans: list[Box] = [()]
    if len(param.shape) == 3:
        edges = sorted({param.shape[0], *(piece.whole[0].start for own in pieces for piece in own)})
        spans = [(slice(*pair),) for pair in itertools.pairwise(edges)]
    row_edges = itertools.accumulate(param.matrices.values() or [height], initial=0)
    for span, rows in itertools.product(spans, itertools.pairwise(row_edges)):
        matrix = slice(*rows), slice(0, width)
        inside = [[piece for piece in own if _within(piece, span + matrix)] for own in pieces]
        holders = {rank: own for rank in range(mesh.stage.size) if (own := inside[rank % len(inside)])}
        if span:
            cuts = {span[0].start + _sizes(span)[0] * part // len(holders) for part in range(len(holders) + 1)}
            yield from (Block((slice(*pair), *matrix), holders) for pair in itertools.pairwise(sorted(cuts)))
        elif holders:
            yield Block(matrix, holders)


def _within(piece: Piece, box: Box) -> Piece | None:
    whole = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(piece.whole, box, strict=True))
    if min(_sizes(whole)) <= 0:
        return None
    offsets = [local.start - side.start for local, side in zip(piece.local, piece.whole, strict=True)]
    return Piece(_shifted(whole, offsets), whole, piece.primary)


def _sizes(box: Box) -> list[int]:
    return [side.stop - side.start for side in box]


def _origin(box: Box) -> list[int]:
    return [-side.start for side in box]


def _shifted(box: Box, offsets: Sequence[int]) -> Box:
    return tuple(slice(side.start + offset, side.stop + offset) for side, offset in zip(box, offsets, strict=True))


def _views(tensors: Mapping, parts: dict[int, list[_Part]]) -> dict[int, list[Tensor]]:
    return {peer: [tensors[part.tensor][part.box] for part in parts[peer]] for peer in sorted(parts)}


def _copy(target: Tensor, source: Tensor) -> None:
    """In words of 8 bytes where the rows allow, since torch copies a strided tensor one element at a time."""
    counts = [n for side in (target, source) for n in (side.storage_offset(), side.shape[-1], *side.stride()[:-1])]
    if target.stride(-1) == source.stride(-1) == 1 and math.gcd(*counts) * source.itemsize % 8 == 0:
        target, source = target.view(torch.int64), source.view(torch.int64)
    target.copy_(source)


def _places(views: dict[int, list[Tensor]], buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each view, and its stretch of `buffer` in its shape."""
    flat = list(itertools.chain(*views.values()))
    for view, place in zip(flat, torch.split(buffer, [view.numel() for view in flat]), strict=True):
        yield view, place.view(view.shape)
