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
    TOP2: tl.constexpr, NORMALIZE: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    expert = tl.arange(0, BLOCK_E)[None, :]
    out: tl.constexpr = float("-inf")
    logit = tl.load(logits + token[:, None] * E + expert, (token[:, None] < T) & (expert < E), other=0.0)
    if SIGMOID:
        score = tl.sigmoid(logit)
    else:
        score = tl.where(expert < E, logit, out)
        score = tl.exp(score - tl.max(score, 1)[:, None])
        score /= tl.sum(score, 1)[:, None]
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

    # As integers of the same order, for which a warp's maximum is one instruction. Chosen experts get the lowest
    # integers, which no float has, in the order of their choice.
    bits = score.to(tl.int32, bitcast=True)
    merit = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    lowest: tl.constexpr = -0x7FFFFFFF
    for k in range(K):
        merit = tl.where(expert == _first_best(merit, expert)[:, None], lowest + k, merit)
    chosen = merit < lowest + K
    pair, wanted = token[:, None] * K + (merit - lowest), (token[:, None] < T) & chosen
    tl.store(ids + pair, expert, wanted)
    if weights is not None:
        tl.store(weights + pair, _shares(logit, chosen, expert < E, SIGMOID, NORMALIZE), wanted)
    if kept is not None:
        tl.store(kept + pair, logit, wanted)


@triton.jit
def _first_best(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values, 1)[:, None], index, 2**30), 1)


@triton.jit
def _shares(
    logit: tl.tensor, chosen: tl.tensor, real: tl.tensor, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr
) -> tl.tensor:
    """The weights, and zeros elsewhere; but a softmax that is not normalised gives every expert its share."""
    if SIGMOID and not NORMALIZE:
        share = tl.where(chosen, tl.sigmoid(logit), 0.0)
    else:
        if SIGMOID:  # Its logarithm, which cannot underflow.
            logit = tl.minimum(logit, 0.0) - tl.log(1 + tl.exp(-tl.abs(logit)))
        logit = tl.where(chosen if NORMALIZE else real, logit, float("-inf"))
        share = tl.exp(logit - tl.max(logit, 1)[:, None])
        share *= (1 / tl.sum(share, 1))[:, None]
    return share


@triton.jit(do_not_specialize=["T"])
def _weigh_backward(
    dlogits: tl.tensor, ids: tl.tensor, kept: tl.tensor, dweights: tl.tensor, more: tl.tensor, T: tl.tensor,
    E: tl.constexpr, K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_E: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    expert = tl.arange(0, BLOCK_E)[None, :]
    inside = (token < T) & (expert < E)
    ONLY_CHOSEN: tl.constexpr = SIGMOID or NORMALIZE
    dshare = tl.zeros([BLOCK_T, BLOCK_E], tl.float32)
    logit = dshare if ONLY_CHOSEN else tl.load(kept + token * E + expert, inside, other=0.0)
    chosen = dshare != 0
    for k in range(K):
        here = expert == tl.load(ids + token * K + k, token < T, other=0)
        chosen |= here
        dshare = tl.where(here, tl.load(dweights + token * K + k, token < T, other=0.0), dshare)
        if ONLY_CHOSEN:
            logit = tl.where(here, tl.load(kept + token * K + k, token < T, other=0.0), logit)
    share = _shares(logit, chosen, expert < E, SIGMOID, NORMALIZE)
    if NORMALIZE or not SIGMOID:
        dshare -= tl.sum(share * dshare, 1)[:, None]
    dlogit = share * dshare
    if SIGMOID:
        dlogit *= tl.sigmoid(-logit)
    if more is not None:
        dlogit += tl.load(more + token * E + expert, inside)
    tl.store(dlogits + token * E + expert, dlogit, inside)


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
    grid, blocks = _tiles(num_tokens, num_experts)
    constants = num_experts, choice.top_k, choice.sigmoid, choice.normalize, *blocks
    launch(_weigh_backward, grid, [dlogits, ids, kept, dweights, more], [num_tokens], constants)


def _launch_choice(logits: Tensor, bias: Tensor, weights: Tensor | None, kept: Tensor | None, choice: Choice) -> Tensor:
    num_tokens, num_experts = logits.shape
    ids = logits.new_empty(num_tokens, choice.top_k, dtype=torch.int32)
    grid, blocks = _tiles(num_tokens, num_experts)
    launch(_choose, grid, [logits, bias, ids, weights, kept], [num_tokens], (num_experts, *choice, *blocks))
    return ids


def _tiles(num_tokens: int, num_experts: int) -> tuple[tuple[int, int], tuple[int, int]]:
    block_e = power_of_two(num_experts)
    block_t = max(1, min(128, 2048 // block_e))
    return (ceil_div(num_tokens, block_t), 1), (block_t, block_e)
