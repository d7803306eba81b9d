"""Run a rank's experts on however many pairs have arrived, with no size known to the host.

The sorted pairs are cut into rounds of fixed sizes, whose fill only the device knows. The first round holds a little
more than an even load, and only its H is kept for the backward pass. The later ones together hold the worst case, in
which every token chooses this rank. They are usually empty, take scratch memory alone, and have their H recomputed.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dropless.kernels.interface import Routes
from dropless.kernels.triton.sizes import ceil_div, power_of_two

KEPT_LOAD = 1.25  # times an even load
SCRATCH_BYTES = 3 * 2**30  # that a later round may take, unless the first takes more


class Round(NamedTuple):
    routes: Routes  # whose `rows` name each row itself, so that what is summed by pair comes out by row
    pairs: Tensor  # of each row

    @property
    def filled(self) -> Tensor:
        return self.routes.offsets[-1:]


class Sorted(NamedTuple):
    """The pairs that have arrived, in expert order."""

    offsets: Tensor  # [rounds, at least E + 1], within each round
    busiest: Tensor
    slots: Tensor  # of each row
    weights: Tensor
    pairs: Tensor


class Rounds:
    """For `pairs` from each of `ranks`. A row takes `row_bytes` of scratch memory.

    A rank's `borrowed` pairs bring it to little more than an even load, so one round holds them.
    """

    def __init__(self, pairs: int, ranks: int, copies: int, row_bytes: int, borrowed: bool = False) -> None:
        self.first = min(ranks * pairs, ceil_div(int(pairs * copies * KEPT_LOAD), 128) * 128)
        self.total = self.first if borrowed else ranks * pairs
        self.later = max(self.first, SCRATCH_BYTES // row_bytes // 128 * 128)
        self.ends = [*range(self.first, self.total, self.later), self.total]

    def empty(self, weights: Tensor, num_experts: int) -> Sorted:
        index = functools.partial(weights.new_empty, dtype=torch.int32)
        offsets = index(len(self.ends), max(4, power_of_two(num_experts + 1)))  # each row aligned to 16 bytes
        return Sorted(offsets, index(num_experts), index(self.total), weights.new_empty(self.total), index(self.total))

    def cut(self, by_pair: Routes, experts: range, top_k: int) -> Sorted:
        """Take these experts' part of the pairs, which were sorted as if each were a token."""
        from dropless.kernels.triton import exchange  # The plan reads this file's sizes where there is no Triton.

        own, among = self.empty(by_pair.weights, len(experts)), len(by_pair.busiest)
        exchange.cut_rounds[(ceil_div(self.total, 2048),)](
            *by_pair[:4], *own, self.first, self.later, self.total,
            experts.start, len(experts), among, own.offsets.shape[1], power_of_two(among + 1), top_k, 2048,
        )  # fmt: skip
        return own

    def of(self, rows: Sorted) -> Iterator[Round]:
        numbers = _row_numbers(self.total, rows.slots.device)
        for offsets, start, end in zip(rows.offsets, [0, *self.ends], self.ends, strict=False):
            experts = offsets[: len(rows.busiest) + 1], rows.busiest
            routes = Routes(*experts, rows.slots[start:end], rows.weights[start:end], numbers[: end - start])
            yield Round(routes, rows.pairs[start:end])


@functools.cache
def _row_numbers(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)[:, None]
