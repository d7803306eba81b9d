"""Tensor parallelism: ranks split the heads, the dense feed-forward width and the vocabulary.

Between blocks each holds [B, S / ranks, dim]. A parameter that is not split here sees only some tokens or some heads
on each rank, so its gradient is the sum over ranks.
"""

import functools
import math

from torch import Tensor

from dropless.models.attention import GroupedQueryAttention
from dropless.models.config import ModelConfig
from dropless.models.transformer import Block, Transformer
from dropless.parallel.collectives import all_gather, all_reduce, reduce_scatter
from dropless.parallel.mesh import Axis
from dropless.parallel.shards import Placement, Run, even_run


def gather_tokens(x: Tensor, group: str) -> Tensor:
    """[B, S / ranks, dim] -> [B, S, dim]."""
    return all_gather(x, group).transpose(0, 1).flatten(1, 2)


def scatter_tokens(x: Tensor, ranks: int, group: str) -> Tensor:
    """Each rank's term of [B, S, dim] -> this rank's tokens of their sum."""
    return reduce_scatter(x.unflatten(1, (ranks, -1)).transpose(0, 1), group)


def combine_lse(lse: Tensor, group: str) -> Tensor:
    """Log-sum-exps over parts of the vocabulary -> those over all of it."""
    return all_gather(lse, group).logsumexp(0)


def _mean(x: Tensor, ranks: int, group: str) -> Tensor:
    return all_reduce(x, group) / ranks


def split_heads_and_widths(model: Transformer, axis: Axis) -> None:
    """Fill the model's seams. `tensor_placement` says which part of each parameter goes with them."""
    if axis.size == 1:
        return
    model.gather = functools.partial(gather_tokens, group=axis.name)
    for block in model.layers.values():
        assert isinstance(block, Block)
        block.gather = model.gather
        block.scatter = functools.partial(scatter_tokens, ranks=axis.size, group=axis.name)
        block.attention.n_heads = model.config.n_heads // axis.size
        block.attention.n_kv_heads = model.config.kv_heads * _key_repeats(model.config, axis.size) // axis.size
        if isinstance(block.attention, GroupedQueryAttention):
            block.attention.mean_over_heads = functools.partial(_mean, ranks=axis.size, group=axis.name)


def tensor_placement(config: ModelConfig, name: str, shape: tuple[int, ...], axis: Axis) -> Placement | None:
    """This rank's part of a parameter other than an expert's, or None if all tensor ranks hold the whole."""
    if axis.size == 1:
        return None
    whole, kind = Placement.whole(shape), _kind(config, name)

    def heads(size: int) -> Run:
        return Run(size // axis.size * axis.rank, size // axis.size)

    match kind:
        case "embedding" | "output":
            return whole.select(0, [even_run(shape[0], axis.size, axis.rank)])
        case "attention.q_up" | "attention.kv_up" | "all queries":
            return whole.select(0, [heads(shape[0])])
        case "attention.out":
            return whole.select(1, [heads(shape[1])])
        case "all keys":
            return whole.select(0, _key_runs(config, axis, 0))
        case "attention.qkv":
            queries, keys = config.n_heads * config.qk_dim, config.kv_heads * config.qk_dim
            runs = [heads(queries), *_key_runs(config, axis, queries), *_key_runs(config, axis, queries + keys)]
            return whole.select(0, runs)
        case "feed_forward.gate_up":
            return whole.select(0, gate_and_up(shape[0] // 2, axis.size, axis.rank))
        case "feed_forward.down":
            return whole.select(1, [even_run(shape[1], axis.size, axis.rank)])
    return None


def gate_and_up(hidden: int, parts: int, index: int) -> list[Run]:
    """The rows of a fused gate and up projection that make one part of the hidden width."""
    gate = even_run(hidden, parts, index)
    return [gate, Run(hidden + gate.start, gate.length)]


def first_repeated_row(config: ModelConfig, name: str, ranks: int) -> int | None:
    """Where key heads are repeated: the row of this parameter from which on there are several copies of each."""
    if _key_repeats(config, ranks) == 1:
        return None
    return {"attention.qkv": config.n_heads * config.qk_dim, "all keys": 0}.get(_kind(config, name))


def _kind(config: ModelConfig, name: str) -> str:
    kind = name.removesuffix(".weight").split(".", 2)[-1]
    if config.qk_norm == "all":
        return {"attention.q_norm": "all queries", "attention.k_norm": "all keys"}.get(kind, kind)
    return kind


def _key_repeats(config: ModelConfig, ranks: int) -> int:
    """The fewest copies of each key head that give all ranks the same number."""
    return ranks // math.gcd(config.kv_heads, ranks)


def _key_runs(config: ModelConfig, axis: Axis, offset: int) -> list[Run]:
    repeats, width = _key_repeats(config, axis.size), config.qk_dim
    local = config.kv_heads * repeats // axis.size
    if repeats == 1:
        return [Run(offset + axis.rank * local * width, local * width)]
    copies = range(axis.rank * local, (axis.rank + 1) * local)
    return [Run(offset + copy // repeats * width, width, primary=copy % repeats == 0) for copy in copies]
