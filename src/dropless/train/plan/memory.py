"""A rank's peak memory, found by walking through its backward pass.

It is what `torch.cuda.max_memory_allocated` reports. The peak comes in the loss, in some block, or when FSDP reduces
a gradient, and each of those moments is added up from the tensors that are alive at it.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dropless.kernels.cross_entropy import default_chunks
from dropless.parallel.matrices import ROUND_ELEMENTS
from dropless.train.plan.activations import block_activations, mailbox_bytes
from dropless.train.plan.schedule import Stage, distinct_ranks, worst_moments
from dropless.train.plan.setup import Setup
from dropless.train.plan.weights import Unit, block_units, end_unit, spare_slots_bytes, unpacked_bytes

_CUBLAS_WORKSPACES = 64 * 2**20  # one for the forward pass's thread, and one for the backward pass's


class Memory(NamedTuple):
    """Bytes, at the moment when their sum is largest."""

    weights: float  # masters, frozen weights, and the 8-bit copies of those that FSDP does not own
    gradients: float
    optimizer: float
    activations: float
    communication: float  # what FSDP has gathered or is about to reduce, and the buffers that receive tokens
    scratch: float  # of the block or the loss that is running

    @property
    def total(self) -> float:
        return sum(self)


class _Passing(NamedTuple):
    activations: float
    communication: float
    scratch: float


def peak_memory(setup: Setup, load: float = 1, pipeline_rank: int | None = None, in_graph: bool = False) -> Memory:
    """Of the fullest rank, or of the first or last one of a pipeline. `load` is as in `block_activations`.

    Passes that are `in_graph` keep their memory while the optimizer works.
    """
    ranks = distinct_ranks(setup.kinds, setup.layout, setup.model.mtp_layers).items()
    peaks = (_rank_peak(setup, stages, rank, load, in_graph) for stages, rank in ranks if pipeline_rank in (None, rank))
    return max(peaks, key=sum)


def state_bytes(setup: Setup) -> float:
    """What an average rank holds between steps: quick to find, and less than its peak."""
    blocks = collections.Counter(setup.kinds).items()
    in_blocks = sum(count * sum(_state(setup, block_units(setup, kind))) for kind, count in blocks)
    return (in_blocks + sum(_state(setup, [end_unit(setup, True, True)]))) / setup.layout.pipeline


def _state(setup: Setup, units: Sequence[Unit]) -> tuple[float, float, float]:
    """An fp32 master is its 16-bit compute copy and a remainder, which only its owner has. FSDP keeps them as one."""
    size = setup.execution.dtype.itemsize
    owned = sum(unit.owned for unit in units)
    matrices = sum(unit.matrices for unit in units) * setup.muon
    optimizer = 4 * matrices + (0 if setup.offloaded else setup.moment_bytes * (owned - matrices))
    owned -= sum(unit.owned - unit.matrices * setup.muon for unit in units if unit.ranks == 1) * setup.offloaded
    weights = size * sum(unit.size / unit.ranks for unit in units) + (4 - size) * owned
    narrow = setup.execution.sum_dtype.itemsize
    return weights, sum((4 if unit.ranks > 1 else narrow) * unit.trained / unit.ranks for unit in units), optimizer


def _rank_peak(setup: Setup, stages: Sequence[Stage], rank: int, load: float, in_graph: bool) -> Memory:
    walks = [_Walk(setup, stage, load) for stage in stages]
    moments = walks[0].backward() if setup.layout.pipeline == 1 else _in_pipeline(setup, walks, rank)
    every = [unit for walk in walks for unit in walk.units]
    # Muon holds about five bf16 copies of the matrices that it works on together.
    matrices = [unit.matrices * setup.muon for unit in every]
    updating = 10 * max(min(sum(matrices), ROUND_ELEMENTS), *matrices)
    passing = max(moments, key=sum)
    if in_graph:  # Muon keeps a graph only if twice as much is free, unless its update is compiled.
        passing = passing._replace(scratch=passing.scratch + updating * (1 if setup.execution.compile else 2))
    activations, communication, scratch = max(passing, _Passing(0, 0, updating), key=sum)
    weights, gradients, optimizer = _state(setup, every)
    model, looked_up = setup.model, "embedding.weight" in setup.execution.freeze and not setup.model.tie_embeddings
    if setup.offloaded and looked_up and setup.layout.world_size == 1:
        weights -= model.vocab_size * model.dim * setup.slice.itemsize
    if setup.recipe:  # Weights that FSDP does not own are cast once a step, to 8 bits in two layouts.
        uncast = 2 if setup.slice.spared_experts else setup.slice.peer  # Peer dispatch keeps one layout.
        held = (unit for walk in walks for _, units in walk.blocks for unit in units if unit.ranks == 1)
        weights += sum(2 * unit.size - uncast * unit.experts for unit in held)
    communication += mailbox_bytes(setup.slice) + spare_slots_bytes(setup)
    return Memory(weights, gradients, optimizer, activations, communication, scratch + _CUBLAS_WORKSPACES)


def _in_pipeline(setup: Setup, walks: Sequence["_Walk"], rank: int) -> Iterator[_Passing]:
    """Until a schedule ends, torch leaves FSDP's weights gathered and sums their whole gradients in fp32."""
    layout, microbatches = setup.layout, setup.local_batch // setup.microbatch
    # Every microbatch has its own buffers, for the activations and the gradients that it receives.
    buffers = microbatches * sum(walk.stream * (2 - walk.stage.first - walk.stage.last) for walk in walks)
    sums = [4 * _sharded(walk.units).trained for walk in walks]
    gathered = [setup.slice.itemsize * _sharded(walk.units).size for walk in walks]
    worst = [max(walk.backward(), key=sum) for walk in walks]
    for moment in worst_moments(layout.schedule, layout.pipeline, rank, len(walks), microbatches):
        waiting = sum(count * walk.kept for count, walk in zip(moment.waiting, walks, strict=True))
        held = (
            buffers + sum(gathered) + sum(size for size, is_there in zip(sums, moment.summing, strict=True) if is_there)
        )
        activations, communication, scratch = worst[moment.stage]
        yield _Passing(waiting - walks[moment.stage].kept + activations, held + communication, scratch)
    largest = max((unit.trained for walk in walks for unit in walk.units if unit.ranks > 1), default=0)
    yield _Passing(0, buffers + sum(gathered) + sum(sums) + max(0, 4 - setup.slice.itemsize) * largest, 0)


class _Walk:
    """One microbatch in one stage."""

    def __init__(self, setup: Setup, stage: Stage, load: float) -> None:
        self.setup, self.stage, on = setup, stage, setup.slice
        self.stream = on.own_tokens * on.model.dim * on.itemsize
        kinds = {
            kind: (block_activations(on, kind.layer, kind.recomputed, load), block_units(setup, kind))
            for kind in set(stage.kinds)
        }
        self.blocks = [kinds[kind] for kind in stage.kinds]
        self.ends = end_unit(setup, stage.first, stage.last)
        self.units = (self.ends, *(unit for _, units in self.blocks for unit in units))
        # Without FSDP, the gradients of the two tables go straight into their sums.
        self.table = on.model.vocab_size / on.tensor * on.model.dim if self.ends.ranks > 1 and self.ends.trained else 0
        # The loss makes its gradients in the forward pass. A stage's input lies in the pipeline's buffer.
        loss = (on.tokens * on.model.dim + self.table) * on.itemsize if stage.last else 0
        self.in_blocks = sum(block.kept for block, _ in self.blocks) - self.stream * (not stage.first)
        self.kept = self.in_blocks + self.stream + loss

    def backward(self) -> Iterator[_Passing]:
        setup, on, stage = self.setup, self.setup.slice, self.stage
        size, alone = on.itemsize, setup.layout.pipeline == 1
        sharded = [_sharded(units) for _, units in self.blocks]
        # Bytes that FSDP holds whatever block is running, where no pipeline holds them all the time.
        ends = size * _sharded((self.ends,)).size * alone
        resident: float = size * sum(unit.size for unit in sharded) * (alone and not setup.reshards)
        # With replicas, FSDP keeps each reduced shard until the step's last pass has summed it over them.
        shards = (sum(unit.owned for unit in units if unit.ranks > 1) for _, units in self.blocks)
        reduced = [4 * shard * (alone and setup.layout.replicate > 1) for shard in shards]
        partial = sum(reduced) * (setup.passes > 1)

        table = size * self.table
        if stage.last:
            last = size * sharded[-1].size * alone if sharded else 0
            buffer = size * _sharded(self.blocks[-1][1][-1:]).size * alone if sharded else 0
            held = ends + partial + buffer + (resident or last)
            yield _Passing(self.in_blocks + self.stream, held, self._loss_scratch())
        held_gradient = table * stage.last

        activations, reducing, unpacked = self.in_blocks, 0.0, unpacked_bytes(setup)
        for index in reversed(range(len(self.blocks))):
            block, units = self.blocks[index]
            activations -= block.kept
            own: float = size * sharded[index].size * alone
            prefetched = size * sharded[index - 1].size * (alone and setup.reshards and index > 0)
            resident -= own * (not setup.reshards)
            held = ends + held_gradient + resident + prefetched + partial
            experts = size * sum(min(unit.experts, unit.trained) for unit in units if unit.ranks > 1)
            others = size * sum(max(0, unit.trained - unit.experts) for unit in units)
            busy = max(block.in_feed_forward + experts + others / 2, block.in_attention + experts + others)
            yield _Passing(activations + block.kept, held + own + reducing, busy - block.kept + unpacked)
            # The units are reduced in turn, each through an fp32 copy that stays until the next begins.
            gradients = size * sharded[index].trained
            for unit in reversed(units):
                if alone and unit.ranks > 1:
                    own, reducing = own - size * unit.size, 4 * unit.trained
                    yield _Passing(activations, held + own + gradients + reducing, self.stream)
                    gradients -= size * unit.trained
            partial += reduced[index] * (setup.passes == 1)

        if stage.first:
            looked_up = on.tokens * on.model.dim * (size + (8 if self.ends.ranks == 1 else 2))
            yield _Passing(0, ends + held_gradient + table + reducing + partial, looked_up)
        if alone and self.ends.ranks > 1:
            yield _Passing(0, (size + 4) * self.ends.trained + partial, 0)

    def _loss_scratch(self) -> float:
        on = self.setup.slice
        tokens, hidden = int(on.tokens), on.tokens * on.model.dim * on.itemsize
        chunks = self.setup.execution.loss_chunks or default_chunks(tokens, on.model.vocab_size)
        logits = -(-tokens // chunks) * on.model.vocab_size / on.tensor * on.itemsize
        # The table's gradient is summed in fp32, and rounded once the logits are gone.
        return 2 * hidden + 4 * self.table + max(logits, self.table * on.itemsize)


@functools.lru_cache(2**12)
def _sharded(units: tuple[Unit, ...]) -> Unit:
    """The sum of those that FSDP owns."""
    return Unit._make(sum(unit[field] for unit in units if unit.ranks > 1) for field in range(len(Unit._fields)))
