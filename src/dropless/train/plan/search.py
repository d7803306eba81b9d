"""Rank the ways to run a job: those that fit by their speed, then the others by their memory."""

import bisect
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from dropless.parallel import Layout
from dropless.train.plan.choices import Choices
from dropless.train.plan.gpus import GIB, Gpu
from dropless.train.plan.memory import Memory, peak_memory, state_bytes
from dropless.train.plan.setup import Setup
from dropless.train.plan.timing import Step, estimate_step, least_seconds

UNEVEN_LOAD = 1.5  # times its even share of the tokens, on one expert-parallel rank in every layer at once
FRAGMENTATION = 0.05
_CUDA_CONTEXT, _NCCL_BUFFERS = 1 * GIB, 2 * GIB  # outside torch's allocator
MOST_GPUS = 2**16


@dataclass(frozen=True)
class Estimate:
    setup: Setup
    gpu: Gpu

    @functools.cached_property
    def memory(self) -> Memory:
        """With even routing."""
        return peak_memory(self.setup)

    @functools.cached_property
    def needed(self) -> float:
        """Bytes that the GPU should have."""
        return self._needed(in_graph=False)

    @property
    def fits(self) -> bool:
        return self.needed <= self.gpu.memory * GIB

    @functools.cached_property
    def ideal_step(self) -> Step:
        """As if there were room for a CUDA graph."""
        return estimate_step(self.setup, self.gpu)

    @functools.cached_property
    def step(self) -> Step:
        """The trainer gives up a graph that leaves Muon no room."""
        setup = self.setup
        if setup.muon and setup.slice.replayed and self._needed(in_graph=True) > self.gpu.memory * GIB:
            return estimate_step(replace(setup, execution=replace(setup.execution, cuda_graph=False)), self.gpu)
        return self.ideal_step

    def _needed(self, in_graph: bool) -> float:
        outside = _CUDA_CONTEXT + _NCCL_BUFFERS * (self.setup.layout.world_size > 1)
        return peak_memory(self.setup, UNEVEN_LOAD, in_graph=in_graph).total * (1 + FRAGMENTATION) + outside


def ranked(choices: Choices, gpu: Gpu, count: int) -> list[Estimate]:
    """The best `count`. Each set of degrees appears once, unless there are too few of them to fill the list."""
    best: list[Estimate] = []
    bounds = {layout: least_seconds(choices.ideal(layout), gpu) for layout in _roomy_layouts(choices, gpu)}
    for layout in sorted(bounds, key=bounds.__getitem__):
        to_beat = _seconds(best[-1]) if len(best) == count else math.inf
        if bounds[layout] >= to_beat:
            break
        if fastest := _fastest(_estimates(choices, layout, gpu), to_beat):
            bisect.insort(best, fastest, key=_seconds)
            del best[count:]
    if len(best) == count:
        return best

    nearest = heapq.nsmallest(count, _leanest(choices, choices.layouts(), gpu), key=lambda estimate: estimate.needed)
    others = [e for one in best or nearest[:1] for row in _estimates(choices, one.setup.layout, gpu) for e in row]
    fitting = sorted((e for e in others if e.fits and e not in best), key=_seconds)
    # Not a set: its order, and so that of ties, would differ between the ranks, which must choose alike.
    too_large = sorted(dict.fromkeys(e for e in others + nearest if not e.fits), key=lambda e: (e.needed, _seconds(e)))
    return (sorted(best + fitting[: count - len(best)], key=_seconds) + too_large)[:count]


def gpus_that_would_fit(choices_on: Callable[[int], Choices], gpu: Gpu, too_few: int) -> int | None:
    """The first size with a setup that fits, among 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on."""
    sizes = {2**power for power in range(MOST_GPUS.bit_length())}
    sizes |= {3 * size for size in sizes if size >= gpu.node}
    for size in sorted(size for size in sizes if too_few < size <= MOST_GPUS):
        choices = choices_on(size)
        if any(estimate.fits for estimate in _leanest(choices, _roomy_layouts(choices, gpu), gpu)):
            return size
    return None


def _roomy_layouts(choices: Choices, gpu: Gpu) -> Iterator[Layout]:
    """Those in which at least the weights and the optimizer fit."""
    return (layout for layout in choices.layouts() if state_bytes(choices.ideal(layout)) < gpu.memory * GIB)


def _leanest(choices: Choices, layouts: Iterable[Layout], gpu: Gpu) -> Iterator[Estimate]:
    return (Estimate(row[-1], gpu) for layout in layouts for row in itertools.islice(choices.variants(layout), 1))


def _estimates(choices: Choices, layout: Layout, gpu: Gpu) -> list[list[Estimate]]:
    return [[Estimate(setup, gpu) for setup in row] for row in choices.variants(layout)]


def _fastest(rows: list[list[Estimate]], to_beat: float) -> Estimate | None:
    """Of those that fit. In a row none is faster than the first at its best, and none leaner than the last."""
    fastest = None
    for row in rows if rows and rows[0][-1].fits else ():
        if row[0].ideal_step.seconds < to_beat and row[-1].fits:
            for estimate in row:
                if _seconds(estimate) < to_beat and estimate.fits:
                    fastest, to_beat = estimate, _seconds(estimate)
    return fastest


def _seconds(estimate: Estimate) -> float:
    return estimate.step.seconds
