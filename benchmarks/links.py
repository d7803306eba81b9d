"""Stand in for the other ranks and the links to them, so that one rank can be timed alone on one GPU.

The real dispatch kernels run, but every peer's mailbox is this rank's own. What is sent to rank p comes back as if
rank p had sent it, so the experts here get a real router's choices for as many pairs as a rank gets on average.
Each transfer and each collective holds its multiprocessors and its stream for `bytes / rate + LATENCY_NS`.

Where experts are lent under a skew, this rank is the lender: it sends the copies, runs the pairs that it keeps, and
fetches the gradients. It borrows nothing, so the time for which it might wait for a borrower is left out.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, ClassVar
from unittest import mock

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from dropless.kernels.triton import exchange
from dropless.kernels.triton.sizes import power_of_two
from dropless.parallel import collectives
from dropless.parallel.dispatch import choice, lending, mailboxes, routes, spares
from dropless.parallel.weights import Weights

LATENCY_NS = tl.constexpr(10_000)
ALL_TO_ALL_PROGRAMS = 16  # that hold a multiprocessor each


@triton.jit(do_not_specialize=["nanoseconds_each"])
def _set_deadline(deadline: tl.tensor, count: tl.tensor, nanoseconds_each: tl.tensor) -> None:
    tl.store(deadline, globaltimer() + (tl.load(count) * nanoseconds_each).to(tl.int64) + LATENCY_NS)


@triton.jit
def _hold(deadline: tl.tensor) -> None:
    end = tl.load(deadline)
    while globaltimer() < end:
        pass


@triton.jit(do_not_specialize=["T"])
def _held_send_tokens(
    deadline: tl.tensor, x: tl.tensor, reach: tl.tensor, peers: tl.tensor, region: tl.tensor, T: tl.tensor,
    W: tl.constexpr, WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    exchange.send_tokens(x, reach, peers, region, T, W, WIDTH, BLOCK_T, BLOCK_W)
    if tl.program_id(0) >= tl.num_programs(0) - 128:  # The last ones hold on, so that the others can run.
        _hold(deadline)


@triton.jit(do_not_specialize=["T", "copy"])
def _held_send_rows(
    deadline: tl.tensor, values: tl.tensor, numbers: tl.tensor, pairs: tl.tensor, count: tl.tensor, peers: tl.tensor,
    region: tl.tensor, numbers_region: tl.tensor, T: tl.tensor, copy: tl.tensor,
    COPIES: tl.constexpr, K: tl.constexpr, WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:  # fmt: skip
    exchange.send_rows(
        values, numbers, pairs, count, peers, region, numbers_region, T, copy, COPIES, K, WIDTH, BLOCK_T, BLOCK_W
    )
    if (tl.program_id(0) >= tl.num_programs(0) - 128) & (tl.load(count) > 0):
        _hold(deadline)


@triton.jit(do_not_specialize=["nanoseconds_each"])
def _set_deadline_of_tokens(
    deadline: tl.tensor, reach: tl.tensor, nanoseconds_each: tl.tensor, T: tl.constexpr, W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For one row to or from each other rank that a token needs."""
    now, token = globaltimer(), tl.arange(0, BLOCK)
    needed = tl.load(reach + token, token < T, other=0)
    total = tl.zeros([BLOCK], tl.int32)
    for rank in tl.static_range(1, W):
        total += ((needed >> rank) & 1).to(tl.int32)
    tl.store(deadline, now + (tl.sum(total, 0) * nanoseconds_each).to(tl.int64) + LATENCY_NS)


@triton.jit(do_not_specialize=["nanoseconds_each"])
def _set_deadline_of_loans(
    deadline: tl.tensor, loans: tl.tensor, nanoseconds_each: tl.tensor, L: tl.constexpr, N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each loan of one of the first L experts."""
    now, slot = globaltimer(), tl.arange(0, BLOCK)
    expert = tl.load(loans + slot, slot < N, other=-1)
    count = tl.sum(((expert >= 0) & (expert < L)).to(tl.int32), 0)
    tl.store(deadline, now + (count * nanoseconds_each).to(tl.int64) + LATENCY_NS * (count > 0))


@functools.cache
def _first_experts(shape: torch.Size, holders: int, local: int, skew: float, device: torch.device) -> Tensor:
    shares = torch.tensor([skew, *[(holders - skew) / (holders - 1)] * (holders - 1)])
    dealt = torch.bucketize(torch.randperm(shape.numel()) * holders / shape.numel(), shares.cumsum(0)[:-1], right=True)
    return (dealt.view(shape) * local).to(device, torch.int32)


class Mirrors(mailboxes.Mailboxes):
    """`rate` is in GB/s, or None for no link time. With `skew`, every peer sends what this rank sends to itself, after
    the choices were dealt to the ranks at random, to give this one that many times an even load."""

    def __init__(self, *arguments: Any, rate: float | None, skew: float | None) -> None:
        super().__init__(*arguments)
        self._rate, self._skew, self.lends = rate, skew, False
        self._outer: torch.cuda.Stream | None = None  # until the first copy beside it has its deadline

    def _allocate(self, size: int, device: torch.device) -> tuple[Tensor, list[int]]:
        self._flag = torch.zeros(1, dtype=torch.int32, device=device)
        self._deadlines = [torch.zeros(1, dtype=torch.int64, device=device) for _ in range(2)]  # one for each stream
        return torch.zeros(size, dtype=torch.uint8, device=device), [0] * self.ranks

    def _place(self, rank: int, local_experts: int) -> tuple[int, int]:
        return rank, 0 if self._skew else rank // self.copies * local_experts

    def meet(self) -> None:
        self._flag.zero_()  # A barrier is a kernel too.
        self._outer = None

    def beside(self, narrow: bool = True) -> contextlib.AbstractContextManager[None]:
        self._outer = torch.cuda.current_stream() if narrow and self._rate else None
        return super().beside(narrow)

    def _start_together(self) -> None:
        """Setting a deadline must not give the products a head start, in which they take every multiprocessor."""
        if self._narrow and self._outer is not None:
            self._outer.wait_stream(torch.cuda.current_stream())
        self._outer = None

    def skewed(self, ids: Tensor, local: int) -> Tensor:
        if not self._skew:
            return ids
        return ids % local + _first_experts(ids.shape, self.ranks // self.copies, local, self._skew, ids.device)

    def send_choices(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        ids = ids if self.lends else self.skewed(ids, self._local_experts)
        return super().send_choices(ids.where(ids < self._local_experts, -1) if self._skew else ids, weights)

    def carry(self, fields: list[tuple[Tensor, Tensor]], table: Tensor, back: bool) -> None:
        if not (self._rate and fields):
            return super().carry(fields, table, back)
        deadline, each = self._deadlines[not back], sum(region[0].nbytes for _, region in fields) / self._rate
        sizes = len(fields[0][0]), table.shape[1], power_of_two(table.shape[1])
        _set_deadline_of_loans[(1,)](deadline, table, each, *sizes, num_warps=1)
        super().carry(fields, table, back)
        _hold[(ALL_TO_ALL_PROGRAMS,)](deadline, num_warps=32)
        return None

    def send_tokens(self, x: Tensor, reach: Tensor, region: Tensor) -> None:
        self._reach = reach
        self._start_tokens(x[0].nbytes)
        super().send_tokens(x, reach, region)

    def send_sums(self, rows: Tensor, rows_of_slots: Tensor, count: Tensor) -> None:
        self._start_tokens(rows[0].nbytes)
        super().send_sums(rows, rows_of_slots, count)
        if self._rate:
            _hold[(1,)](self._deadlines[False])

    def send_rows(self, rows: Tensor, numbers: Tensor | None, pairs: Tensor, count: Tensor) -> None:
        if self._rate:
            each = rows[0].nbytes * (self.ranks - 1) / self.ranks / self._rate
            _set_deadline[(1,)](self._deadlines[self._narrow], count, each, num_warps=1)
        super().send_rows(rows, numbers, pairs, count)

    def _start_tokens(self, row_bytes: int) -> None:
        if self._rate:
            sizes = len(self._reach), self.ranks, power_of_two(len(self._reach))
            deadline = self._deadlines[self._narrow]
            _set_deadline_of_tokens[(1,)](deadline, self._reach, row_bytes / self._rate, *sizes, num_warps=16)

    def _launch(self, kernel: Any, programs: int, warps: int, *arguments: object) -> None:
        if self._rate:
            kernel = _held_send_tokens if kernel is exchange.send_tokens else _held_send_rows
            arguments = self._deadlines[self._narrow], *arguments
            self._start_together()
        super()._launch(kernel, programs, warps, *arguments)


class MirroredLending(spares.PeerLending):
    """Every peer has this rank's counts and redirects the same pairs, so the plan is made for one rank's share."""

    def __init__(self, tokens: Mirrors, *arguments: Any) -> None:
        super().__init__(tokens, *arguments)
        tokens.lends = True

    def _plan(self, ids: Tensor, local: int, cost: int = lending.COST_IN_A_NODE) -> tuple[Tensor, Tensor]:
        return super()._plan(self.mail.skewed(ids, local), local, cost // self.group.size())

    def _gather(self, offsets: Tensor) -> tuple[Tensor, int]:
        return super()._gather(offsets)[0][:1], 0


class AllToAll(dist.Work):
    """Rows come back to their sender, on a stream of their own as in NCCL, in the time of those for other ranks."""

    stream = staticmethod(functools.cache(lambda: torch.cuda.Stream(priority=-1)))
    latest: ClassVar[collections.deque] = collections.deque(maxlen=8)  # torch does not keep a Python `Work` alive

    def __init__(self, rows: Tensor, remote_bytes: int, rate: float | None) -> None:
        super().__init__()
        self.result, self._done = torch.empty_like(rows), torch.cuda.Event()
        deadline, once = rows.new_empty(1, dtype=torch.int64), rows.new_ones(1, dtype=torch.int32)
        self._in_use: tuple = rows, deadline, once
        self.stream().wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream()):
            if rate:
                _set_deadline[(1,)](deadline, once, remote_bytes / rate, num_warps=1)
            self.result.copy_(rows)
            if rate:
                _hold[(ALL_TO_ALL_PROGRAMS,)](deadline, num_warps=16)
            self._done.record()
        self.latest.append(self)
        torch._C._distributed_c10d._register_work(self.result, self)

    def wait(self, timeout: object = None) -> bool:
        torch.cuda.current_stream().wait_event(self._done)
        self.result, self._in_use = None, ()
        return True


@contextlib.contextmanager
def simulated_links(rate: float | None, skew: float | None) -> Iterator[None]:
    """Within a fake process group. Other ranks' rows of gathered weights never change; other gathers give copies."""

    def cross(tensor: Tensor, times: int, group: dist.ProcessGroup | None) -> Any:
        ranks = dist.get_world_size(group)
        if rate and tensor.is_cuda:
            deadline, once = tensor.new_empty(1, dtype=torch.int64), tensor.new_ones(1, dtype=torch.int32)
            _set_deadline[(1,)](deadline, once, times * tensor.nbytes * (ranks - 1) / ranks / rate, num_warps=1)
            _hold[(1,)](deadline)
        return dist.barrier(group, async_op=True)

    def all_reduce(tensor: Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> Any:
        return cross(tensor, 2, group)

    def all_gather(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.flatten().clone())
        return cross(output_tensor, 1, group)

    def gather_weights(weights: Any) -> None:
        for whole, home in weights._gathered:
            cross(whole, 1, home.holders.group)

    def reduce_scatter(output: Tensor, input: Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> Any:
        output.view(-1).copy_(input.view(-1)[: output.numel()])
        return cross(input, 1, group)

    def all_to_all(rows: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
        remote_bytes = sum(sent[1:]) * rows.shape[1] * rows.itemsize  # this is rank 0
        return AllToAll(rows.contiguous(), remote_bytes, rate).result if rows.is_cuda else rows

    gathers = dict.fromkeys(["all_gather_into_tensor", "all_gather_single"], all_gather)
    scatters = dict.fromkeys(["reduce_scatter_tensor", "reduce_scatter_single"], reduce_scatter)
    with (
        mock.patch.multiple(dist, create=True, all_reduce=all_reduce, **gathers, **scatters),
        mock.patch.multiple(collectives, all_gather_into=all_gather, reduce_scatter_into=reduce_scatter),
        mock.patch.object(mailboxes, "Mailboxes", functools.partial(Mirrors, rate=rate, skew=skew)),
        mock.patch.object(Weights, "gather", gather_weights),
        mock.patch.object(spares, "PeerLending", MirroredLending),
        mock.patch.object(lending, "all_gather_into", all_gather),
        mock.patch.object(routes, "start_exchange", all_to_all),
        mock.patch.object(choice, "why_unreachable", lambda *_: None),
    ):
        yield
