"""An estimate of a step's time, and of the bytes that a GPU sends in it."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from dropless.models.config import Layer
from dropless.parallel.dispatch.hops import hops
from dropless.train.plan.compute import block_seconds, loss_seconds, moving_seconds
from dropless.train.plan.gpus import PCIE, Gpu
from dropless.train.plan.links import Transfer, all_to_all, ring, send
from dropless.train.plan.schedule import Stage, distinct_ranks
from dropless.train.plan.setup import Setup, Slice
from dropless.train.plan.weights import Unit, block_units, end_unit

_OPTIMIZER_BYTES = 20  # read and written for each parameter by the gradient norm and AdamW, apart from the moments
_EXPOSED = 0.1  # of a transfer that runs behind computation, with which it shares the GPU


class Step(NamedTuple):
    seconds: float
    nvlink: float  # bytes that one GPU sends
    network: float


def estimate_step(setup: Setup, gpu: Gpu) -> Step:
    """That of the slowest rank."""
    return max(
        _rank_step(setup, gpu, stages) for stages in distinct_ranks(setup.kinds, setup.layout, setup.model.mtp_layers)
    )


def least_seconds(setup: Setup, gpu: Gpu) -> float:
    """A bound for this layout's degrees with this microbatch or a smaller one: its blocks alone, evenly shared."""
    on = setup.slice._replace(replayed=True)
    blocks = sum(
        count * (block_seconds(gpu, on, layer, "nothing") + _within_block(gpu, on, layer, "nothing").seconds)
        for layer, count in collections.Counter(kind.layer for kind in setup.kinds).items()
    )
    return blocks * setup.passes * setup.local_batch / setup.microbatch / setup.layout.pipeline


def _rank_step(setup: Setup, gpu: Gpu, stages: Sequence[Stage]) -> Step:
    layout, on = setup.layout, setup.slice
    hidden = on.tokens * on.model.dim * on.itemsize
    busy, awaited = 0.0, Transfer()  # for each microbatch
    units: list[tuple[Unit, int, bool]] = []  # with their number, and whether they are gathered a second time
    for stage in stages:
        for kind, count in collections.Counter(stage.kinds).items():
            busy += count * block_seconds(gpu, on, kind.layer, kind.recomputed)
            awaited = awaited.plus(_within_block(gpu, on, kind.layer, kind.recomputed), count)
            units += [(unit, count, setup.reshards) for unit in block_units(setup, kind)]
        if ends := stage.first + stage.last:
            busy += stage.last * loss_seconds(gpu, on)
            awaited = awaited.plus(ring(gpu, hidden, layout.tensor, 1), 2 * ends)
            units.append((end_unit(setup, stage.first, stage.last), 1, False))
        between = send(gpu, hidden / layout.tensor, layout.pipeline, layout.world_size // layout.pipeline)
        awaited = awaited.plus(between, 2 - ends)

    sharding, replicas, once, copied, stored = Transfer(), Transfer(), Transfer(), 0.0, 0.0
    for unit, count, again in units:
        stored += count * unit.owned
        sum_size = 4 if unit.ranks > 1 else setup.execution.sum_dtype.itemsize
        summed = ring(gpu, sum_size * unit.owned, layout.replicate, unit.owners * unit.stride)
        replicas = replicas.plus(summed, 2 * count)
        if unit.ranks > 1:
            gathered = on.itemsize * unit.size
            sharding = sharding.plus(ring(gpu, gathered, unit.ranks, unit.stride), count * (1 + again))
            sharding = sharding.plus(ring(gpu, 4 * unit.trained, unit.ranks, unit.stride), count)
            copied += count * (2 * (1 + again) * gathered + (on.itemsize + 4) * unit.trained)
        else:  # Gradients go to their owners once a step, and weights come back.
            once = once.plus(ring(gpu, (sum_size + on.itemsize) * unit.trained, unit.owners, unit.stride), count)

    microbatches = setup.local_batch // setup.microbatch
    running = microbatches * (busy + awaited.seconds)
    if layout.pipeline > 1:  # It fills and drains in each pass, and FSDP works before and after.
        one_pass = running * (1 + (layout.pipeline - 1) / (len(stages) * microbatches)) + sharding.seconds
        last = replicas.seconds
    else:  # FSDP works behind the blocks, and replicas meet behind the last backward pass.
        one_pass = _overlapped(running, sharding.seconds)
        last = _overlapped(running / 2, replicas.seconds) - running / 2
    seconds = setup.passes * (one_pass + moving_seconds(gpu, copied)) + last + once.seconds
    sent = replicas.plus(once).plus(awaited, setup.passes * microbatches).plus(sharding, setup.passes)
    updating = moving_seconds(gpu, (_OPTIMIZER_BYTES + 2 * setup.moment_bytes) * stored)
    updating += setup.offloaded * (2 + setup.moment_bytes) * stored / (PCIE * 1e9)
    return Step(seconds + updating, sent.nvlink, sent.network)


def _overlapped(computing: float, sending: float) -> float:
    return max(computing, sending) + _EXPOSED * min(computing, sending)


@functools.lru_cache(2**14)
def _within_block(gpu: Gpu, on: Slice, layer: Layer, recomputed: str) -> Transfer:
    """The activations that cross ranks in both passes through a block, which waits for them."""
    model, row, moe = on.model, on.routed_dim * on.itemsize, layer.moe
    gathers, scatters = 2 + (recomputed != "nothing"), 2 + (recomputed == "all")
    # Recomputation stops before a block's last exchange, whose result the backward pass does not need.
    tensor = (gathers + scatters) * (layer.mixer != "none") + (gathers + 2) * layer.dense
    keys = on.tokens * on.context * on.heads[1] * (model.qk_dim + model.v_dim) * on.itemsize
    total = Transfer().plus(ring(gpu, on.tokens * model.dim * on.itemsize, on.tensor, 1), tensor)
    total = total.plus(ring(gpu, keys, on.context, on.tensor), gathers * (layer.mixer != "none"))
    spread, tokens = on.expert * on.expert_tensor, Transfer()
    *across, last = hops(spread, 1 if on.peer or spread % gpu.node else gpu.node, 1, on.expert_tensor)
    for hop in across:  # as if each node were one rank
        tokens = all_to_all(gpu, on._replace(expert=hop.width, expert_tensor=1).rows * row, hop.width, hop.stride)
    tokens = tokens.plus(all_to_all(gpu, on.rows * row, last.width, last.stride))
    if on.peer:  # The backward pass sends the tokens again, and their gradients, behind its products.
        return total.plus(tokens, 3 * moe).plus(tokens._replace(seconds=_EXPOSED * tokens.seconds), 2 * moe)
    return total.plus(tokens, moe * (scatters + 2))
