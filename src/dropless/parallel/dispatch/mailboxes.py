"""Each rank's mailbox, which the other ranks' kernels write into. `kernels/triton/exchange.py` names the sizes."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dropless.kernels.triton import exchange, loans
from dropless.kernels.triton.sizes import ceil_div, power_of_two
from dropless.torch_private import symmetric_memory

# Programs, their warps, and the bytes that a thread holds. A narrow copy has one large program on each of a few
# multiprocessors. Pipelining its loads through shared memory made it slower.
_WIDE, _NARROW = (4096, 4, 32), (16, 32, 64)
_SHARING = 512, 4, 32  # leaves room on each for a kernel that is bound by memory

Kind = tuple[tuple[int, ...], torch.dtype]  # of a region


class Regions(NamedTuple):
    """Views of this rank's mailbox."""

    ids: Tensor  # [W * T, K] among this rank's experts
    weights: Tensor  # [W * T, K]
    tokens: Tensor  # [W * T, d]; a slot that needs no expert here is never written
    gradients: Tensor  # [W * T, d] of the layer's output
    cast: Tensor  # [W * T, d] the tokens in 8 bits
    scales: Tensor  # [W * T, scales of a token]
    positions: Tensor  # [T, COPIES * K] the rows of `results` that a token sums
    results: Tensor  # [T * COPIES * K, d]
    numbers: Tensor  # [T, COPIES * K] the router weights' gradients


class Mailboxes:
    """All ranks of `group` make the same calls, with tensors of the same shapes, on one stream each."""

    def __init__(self, group: dist.ProcessGroup, copies: int, timeout: timedelta) -> None:
        self.group, self.ranks, self.copies, self.timeout = group, group.size(), copies, timeout
        self._starts: list[int] = []  # of the regions, and then their end
        self._views: dict[tuple[Kind, ...], list[Tensor]] = {}
        self._peers: dict[int, Tensor] = {}
        self._beside: torch.cuda.Stream | None = None
        self._narrow = self._forked = False

    def open(self, x: Tensor, top_k: int, scales: int, local_experts: int) -> Regions:
        """Begin an exchange of tokens like `x`, which have this many `scales` each if they travel in 8 bits too."""
        tokens, width = x.shape
        slots, positions = self.ranks * tokens, self.copies * top_k
        kinds = (
            ((slots, top_k), torch.int32), ((slots, top_k), torch.float32),
            ((slots, width), x.dtype), ((slots, width), x.dtype),
            ((slots, width * bool(scales)), torch.uint8), ((slots, scales), torch.float32),
            ((tokens, positions), torch.int32), ((tokens * positions, width), x.dtype),
            ((tokens, positions), torch.float32),
        )  # fmt: skip
        self.regions = Regions(*self.lay_out(kinds, x.device, local_experts))
        return self.regions

    def lay_out(self, kinds: tuple[Kind, ...], device: torch.device, local_experts: int) -> list[Tensor]:
        """A region starts at the same place whatever the sizes, since a slow rank may still be reading another one."""
        if kinds not in self._views:
            sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in kinds]
            self._make_room(sizes, device)
            parts = zip(self._starts, sizes, kinds, strict=False)
            self._views[kinds] = [self._memory[at : at + size].view(of).view(shape) for at, size, (shape, of) in parts]
        if local_experts not in self._peers:
            table = [
                [distance // 16, *self._place(rank, local_experts)] for rank, distance in enumerate(self._distances)
            ]
            self._peers[local_experts] = torch.tensor(table, dtype=torch.int64, device=device)
        self.peers, self._local_experts = self._peers[local_experts], local_experts
        return self._views[kinds]

    def _make_room(self, sizes: list[int], device: torch.device) -> None:
        room = [end - start for start, end in itertools.pairwise(self._starts)] or [0] * len(sizes)
        if any(size > held for size, held in zip(sizes, room, strict=True)):
            aligned = (ceil_div(max(pair), 1024) * 1024 for pair in zip(sizes, room, strict=True))
            self._starts = [0, *itertools.accumulate(aligned)]
            self._views, self._peers = {}, {}
            self._memory, self._distances = self._allocate(self._starts[-1], device)

    def _allocate(self, size: int, device: torch.device) -> tuple[Tensor, list[int]]:
        """This rank's mailbox, and how many bytes from it each rank's lies."""
        memory, self._handle = symmetric_memory(size, device, self.group)
        addresses = self._handle.buffer_ptrs
        return memory, [address - addresses[self.group.rank()] for address in addresses]

    def _place(self, rank: int, local_experts: int) -> tuple[int, int]:
        """Our place in that rank's mailbox, and its first expert."""
        return self.group.rank(), rank // self.copies * local_experts

    def meet(self) -> None:
        """A barrier for the current stream alone."""
        self._handle.barrier(timeout_ms=int(self.timeout.total_seconds() * 1000))

    def barrier(self) -> None:
        """Later kernels see all that any rank has sent so far. The wait is the GPU's, not the host's."""
        self.join()
        self.meet()

    def join(self) -> None:
        """Later kernels wait for what was started `beside`."""
        if self._forked and self._beside is not None:
            torch.cuda.current_stream().wait_stream(self._beside)
            self._forked = False

    @contextlib.contextmanager
    def beside(self, narrow: bool = True) -> Iterator[None]:
        """What is sent inside travels while later kernels run, until the next barrier. Keep its tensors till then.

        A `narrow` copy leaves most multiprocessors to the products, which share one with nothing else.
        """
        if self._memory.is_cuda:
            self._beside = self._beside or torch.cuda.Stream(priority=-1)
            self._beside.wait_stream(torch.cuda.current_stream())
            self._forked = True
        self._narrow = narrow
        try:
            with torch.cuda.stream(self._beside):
                yield
        finally:
            self._narrow = False

    def send_choices(self, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the ranks that each token needs, as bits [T], and where its results will come [T, COPIES * K]."""
        (tokens, top_k), regions = ids.shape, self.regions
        reach, positions = ids.new_empty(tokens, dtype=torch.int64), torch.empty_like(regions.positions)
        exchange.send_choices[(ceil_div(tokens, 64),)](
            ids, weights, self.peers, regions.ids, regions.weights, regions.positions, positions, reach, tokens,
            self.ranks, self._local_experts, self.copies, top_k, power_of_two(top_k), 64,
        )  # fmt: skip
        return reach, positions

    def send_tokens(self, x: Tensor, reach: Tensor, region: Tensor) -> None:
        self._copy(exchange.send_tokens, x, reach, self.peers, region, len(x), self.ranks)

    def send_rows(self, rows: Tensor, numbers: Tensor | None, pairs: Tensor, count: Tensor) -> None:
        regions, copy = self.regions, self.group.rank() % self.copies
        arguments = numbers, pairs, count, self.peers, regions.results, regions.numbers, len(regions.positions), copy
        self._copy(exchange.send_rows, rows, *arguments, self.copies, regions.ids.shape[1])

    def send_sums(self, rows: Tensor, rows_of_slots: Tensor, count: Tensor) -> None:
        regions, width = self.regions, rows.shape[1]
        tokens, top_k, block_w = len(regions.positions), regions.ids.shape[1], min(1024, power_of_two(width))
        exchange.send_sums[(self.ranks * tokens * ceil_div(width, block_w),)](
            rows, rows_of_slots, self.peers, regions.results, regions.positions, count, tokens,
            self.group.rank() % self.copies, self.ranks, self.copies, top_k, power_of_two(top_k), width, block_w,
            num_warps=1,
        )  # fmt: skip

    def carry(self, fields: Sequence[tuple[Tensor, Tensor]], table: Tensor, back: bool) -> None:
        """Each field is this rank's experts and a region of slots. The lent ones go to their borrowers' slots, beside
        the products; or what those hold comes `back`, and is added."""
        holder, copy = divmod(self.group.rank(), self.copies)
        programs, warps, held = _SHARING if back else _NARROW
        for own, region in fields:
            size = own[0].numel()
            block = min(power_of_two(size), warps * 32 * held // region.element_size())
            loans.carry[(min(programs, ceil_div(size, block)),)](
                own, region, table, self.peers, holder * len(own), copy, back, self.copies, len(own), len(region),
                table.shape[1], power_of_two(table.shape[1]), size, block, num_warps=warps,
            )  # fmt: skip

    def _copy(self, kernel: Any, values: Tensor, *arguments: object) -> None:
        (height, width), (programs, warps, held) = values.shape, _NARROW if self._narrow else _WIDE
        block_w = min(power_of_two(width), 2048 // values.element_size())
        block_t = min(warps * 32 * held // values.element_size() // block_w, 1024)
        programs = min(programs, ceil_div(height, block_t) * ceil_div(width, block_w))
        self._launch(kernel, programs, warps, values, *arguments, width, block_t, block_w)

    def _launch(self, kernel: Any, programs: int, warps: int, *arguments: object) -> None:
        kernel[(programs,)](*arguments, num_warps=warps)
