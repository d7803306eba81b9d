"""Choose each token's experts from its logits, weight them, and take the weights' gradient back to the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dropless.kernels.interface import Choice
from dropless.kernels.triton.launch import launch
from dropless.kernels.triton.sizes import ceil_div, power_of_two


@triton.jit(do_not_specialize=["T"])
def _choose(
    logits: tl.tensor, bias: tl.tensor, ids: tl.tensor, weights: tl.tensor, kept: tl.tensor, T: tl.tensor,
    E: tl.constexpr, K: tl.constexpr, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    TOP2: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    expert = tl.arange(0, BLOCK_E)[None, :]
    out: tl.constexpr = float("-inf")
    score = tl.load(logits + token[:, None] * E + expert, (token[:, None] < T) & (expert < E), other=0.0)
    top, total = None, None
    if SIGMOID:
        score = tl.sigmoid(score)
    else:
        score, top, total = _softmax(score, expert < E)
    score += tl.load(bias + expert, expert < E, other=0.0)
    # Every real expert gets a finite score, so that K distinct ones are chosen even from NaN.
    score = tl.minimum(tl.maximum(tl.where(score == score, score, 0.0), -1e38), 1e38)
    score = tl.where(expert < E, score, out)

    if TOP_GROUPS < GROUPS:
        group = expert // (E // GROUPS)
        worth = tl.full(score.shape, out, tl.float32)
        for g in range(GROUPS):
            members = tl.where(group == g, score, out)
            best = tl.max(members, 1)
            if TOP2:
                best += tl.max(tl.where(expert == _first_best(members, expert)[:, None], out, members), 1)
            worth = tl.where(group == g, best[:, None], worth)
        for _ in range(TOP_GROUPS):
            worth = tl.where(group == _first_best(worth, group)[:, None], out, worth)
        score = tl.where(worth == out, score, out)

    # As integers of the same order, for which a warp's maximum is one instruction. No float has the lowest integer.
    bits = score.to(tl.int32, bitcast=True)
    merit = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    rank = tl.arange(0, BLOCK_K)[None, :]
    chosen = tl.zeros([BLOCK_T, BLOCK_K], tl.int32)
    for k in range(K):
        first = _first_best(merit, expert)[:, None]
        merit, chosen = tl.where(expert == first, -0x7FFFFFFF, merit), tl.where(rank == k, first, chosen)
    pair, wanted = token[:, None] * K + rank, (token[:, None] < T) & (rank < K)
    tl.store(ids + pair, chosen, wanted)
    if weights is not None:
        logit = tl.load(logits + token[:, None] * E + chosen, wanted, other=0.0)
        tl.store(weights + pair, _weights(logit, rank < K, top, total, SIGMOID, NORMALIZE), wanted)
        if kept is not None:
            tl.store(kept + pair, logit, wanted)


@triton.jit
def _first_best(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values, 1)[:, None], index, 2**30), 1)


@triton.jit
def _softmax(logit: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, ...]:
    """And each row's largest logit, and the sum that divides it."""
    logit = tl.where(real, logit, float("-inf"))
    top = tl.max(logit, 1)[:, None]
    power = tl.exp(logit - top)
    total = tl.sum(power, 1)[:, None]
    return power / total, top, total


@triton.jit
def _weights(
    logit: tl.tensor, real: tl.tensor, top: tl.tensor, total: tl.tensor, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr
) -> tl.tensor:
    """From the chosen logits. `top` and `total` are those of the softmax over all experts, where that is the weight."""
    if NORMALIZE:
        if SIGMOID:  # Its logarithm, which cannot underflow.
            logit = tl.minimum(logit, 0.0, tl.PropagateNan.ALL) - tl.log(1 + tl.exp(-tl.abs(logit)))
        weight, _, _ = _softmax(logit, real)
    elif SIGMOID:
        weight = tl.sigmoid(logit)
    else:
        weight = tl.exp(tl.where(real, logit, float("-inf")) - top) / total
    return weight


@triton.jit(do_not_specialize=["T"])
def _weigh_backward(
    dlogits: tl.tensor, ids: tl.tensor, kept: tl.tensor, dweights: tl.tensor, more: tl.tensor, T: tl.tensor,
    E: tl.constexpr, K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Writes each row as if none of its experts were chosen, and then the chosen ones."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    expert, rank = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    row, inside = token * E + expert, (token < T) & (expert < E)
    pair, wanted = token * K + rank, (token < T) & (rank < K)
    chosen = token * E + tl.load(ids + pair, wanted, other=0)
    top, total = None, None
    if SIGMOID or NORMALIZE:
        logit = tl.load(kept + pair, wanted, other=0.0)
    else:
        logit = tl.load(kept + chosen, wanted, other=0.0)
        score, top, total = _softmax(tl.load(kept + row, inside, other=0.0), expert < E)
    weight, dweight = _weights(logit, rank < K, top, total, SIGMOID, NORMALIZE), tl.load(dweights + pair, wanted, 0.0)
    mean = tl.sum(weight * dweight, 1)[:, None]
    drow = tl.zeros([BLOCK_T, BLOCK_E], tl.float32) if SIGMOID or NORMALIZE else -score * mean
    dchosen = weight * (dweight if SIGMOID and not NORMALIZE else dweight - mean)
    if SIGMOID:
        dchosen *= tl.sigmoid(-logit)
    if more is not None:
        drow += tl.load(more + row, inside)
        dchosen += tl.load(more + chosen, wanted)
    tl.store(dlogits + row, drow, inside)
    tl.debug_barrier()
    tl.store(dlogits + chosen, dchosen, wanted)


def choose(logits: Tensor, bias: Tensor, top_k: int, sigmoid: bool, groups: int, top_groups: int, top2: bool) -> Tensor:
    return _launch_choice(logits, bias, None, None, Choice(top_k, sigmoid, groups, top_groups, top2, False))


def choose_and_weigh(logits: Tensor, bias: Tensor, choice: Choice) -> tuple[Tensor, Tensor, Tensor]:
    """The experts, their weights, and the logits on which those depend: the chosen ones, or all."""
    weights = logits.new_empty(logits.shape[0], choice.top_k)
    kept = weights.new_empty(weights.shape) if choice.sigmoid or choice.normalize else None
    return _launch_choice(logits, bias, weights, kept, choice), weights, logits if kept is None else kept


def weigh_backward(
    ids: Tensor, kept: Tensor, dweights: Tensor, more: Tensor | None, choice: Choice, dlogits: Tensor
) -> None:
    """Fill `dlogits` with the logits' gradient through the weights, plus `more`."""
    num_tokens, num_experts = dlogits.shape
    grid, blocks = _tiles(num_tokens, num_experts, choice.top_k)
    constants = num_experts, choice.top_k, choice.sigmoid, choice.normalize, *blocks
    launch(_weigh_backward, grid, [dlogits, ids, kept, dweights, more], [num_tokens], constants)


def _launch_choice(logits: Tensor, bias: Tensor, weights: Tensor | None, kept: Tensor | None, choice: Choice) -> Tensor:
    num_tokens, num_experts = logits.shape
    ids = logits.new_empty(num_tokens, choice.top_k, dtype=torch.int32)
    grid, blocks = _tiles(num_tokens, num_experts, choice.top_k)
    launch(_choose, grid, [logits, bias, ids, weights, kept], [num_tokens], (num_experts, *choice, *blocks))
    return ids


def _tiles(num_tokens: int, num_experts: int, top_k: int) -> tuple[tuple[int, int], tuple[int, ...]]:
    block_e = power_of_two(num_experts)
    block_t = max(1, min(128, 2048 // block_e))
    return (ceil_div(num_tokens, block_t), 1), (block_t, block_e, power_of_two(top_k))
