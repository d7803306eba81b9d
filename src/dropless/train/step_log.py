"""Turn steps' results into records, without leaving the GPU idle between steps that nobody asked about."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from dropless.models.sizes import model_params
from dropless.train.checkpoint import Progress
from dropless.train.job import Job
from dropless.train.metrics import Record
from dropless.train.plan.gpus import GIB
from dropless.train.step import StepResult

# Dense bf16 TFLOP/s: the figures that torchtitan divides by, so that MFUs compare. The first match counts.
_PEAK_TFLOPS = {"H100.*PCIe": 756, "H100.*NVL": 835, "H100|H200": 989, "B200": 2250, r"A100\b": 312}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((tflops * 1e12 for pattern, tflops in _PEAK_TFLOPS.items() if re.search(pattern, name)), None)


class _Unread(NamedTuple):
    progress: Progress
    lr: float
    result: StepResult
    finite: torch.Tensor  # on the host, once `copied` has passed
    copied: torch.cuda.Event | None


class StepLog:
    """Every step is checked for being skipped, but only after the next one is queued, unless `read` asks sooner."""

    def __init__(
        self, write: Callable[[Record], None], device: torch.device, job: Job, flops_per_token: int, start: Progress
    ) -> None:
        self._write, self._device, self._layout = write, device, job.layout
        params = model_params(job.model, job.edit).values() if job.layout.expert > 1 else ()
        one_of_each = sum(param.size // param.shape[0] for param in params if param.per_expert and not param.is_buffer)
        self._experts_share = 6 * job.model.top_k * one_of_each / flops_per_token
        peak = peak_flops(device)
        self._mfu_per_token_per_s = flops_per_token / peak if peak else None
        self._unread: _Unread | None = None
        self._since, self._tokens_then = time.perf_counter(), start.tokens
        self.skipped_in_a_row = self.most_skipped_in_a_row = 0
        self.applied = start  # after the last step that was not skipped

    def add(self, progress: Progress, lr: float, result: StepResult) -> None:
        finite, copied = result.finite.to("cpu", non_blocking=True), None
        if self._device.type == "cuda":
            copied = torch.cuda.Event()
            copied.record()
        self.read()
        self._unread = _Unread(progress, lr, result, finite, copied)

    def read(self, *, log: bool = False, more: Record | None = None) -> None:
        """Wait for the newest step. It is recorded, with `more` figures, if `log` says so or if it was skipped."""
        self._wait()
        unread, self._unread = self._unread, None
        if unread is None:
            return
        self.applied = unread.progress if unread.finite else self.applied
        self.skipped_in_a_row = unread.progress.step - self.applied.step
        self.most_skipped_in_a_row = max(self.most_skipped_in_a_row, self.skipped_in_a_row)
        if log or self.skipped_in_a_row:
            record = self._record(unread) | (more or {})
            with self.paused():
                self._write(record)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the newest step. The time spent inside does not count against tokens per second."""
        self._wait()
        counted = time.perf_counter() - self._since
        yield
        self._since = time.perf_counter() - counted

    def _wait(self) -> None:
        if self._unread is not None and self._unread.copied is not None:
            self._unread.copied.synchronize()

    def _record(self, unread: _Unread) -> Record:
        now, result, tokens = time.perf_counter(), unread.result, unread.progress.tokens
        tokens_per_s = (tokens - self._tokens_then) / (now - self._since) / self._layout.world_size
        self._since, self._tokens_then = now, tokens
        record: Record = {
            "step": unread.progress.step,
            "loss": result.loss.item(),
            "grad_norm": result.grad_norm.item(),
            "lr": unread.lr,
            "tokens": tokens,
            "tokens_per_s": tokens_per_s,
            "time": time.time(),
        }
        record |= {name: figure.item() for name, figure in result.figures.items()}
        if not unread.finite:
            record["skipped"] = True
        if self._mfu_per_token_per_s:
            record["mfu"] = tokens_per_s * self._mfu_per_token_per_s
        if self._device.type == "cuda":
            record["peak_memory_gib"] = torch.cuda.max_memory_allocated(self._device) / GIB
            record["reserved_memory_gib"] = torch.cuda.max_memory_reserved(self._device) / GIB
        if result.balance:
            loads, aux_losses, z_losses = map(torch.stack, zip(*result.balance.values(), strict=True))
            record["aux_loss"], record["z_loss"] = aux_losses.sum().item(), z_losses.sum().item()
            record["expert_load"] = dict(zip(result.balance, loads.tolist(), strict=True))
            if self._layout.expert > 1:
                record |= self._imbalance(record["expert_load"], result.rank_loads)
        return record

    def _imbalance(self, expert_load: dict[str, list[int]], rank_loads: torch.Tensor | None) -> Record:
        """How much busier than the mean the busiest expert rank is, and what waiting for it costs.

        Lending counts each microbatch, in `rank_loads`. The whole step's `expert_load` is more even than those.
        """
        by_rank = [np.reshape(load, (self._layout.expert, -1)).sum(1) for load in expert_load.values()]
        of_step = [sum(map(np.mean, by_rank)), sum(map(np.max, by_rank))]
        mean, *busiest = rank_loads.tolist() if rank_loads is not None and rank_loads.any() else of_step
        if not mean:
            return {}
        ratios = [float(load / mean) for load in busiest]
        waiting = self._experts_share * (ratios[-1] - 1)  # as if time went by arithmetic
        figures = dict(zip(("busiest_rank", "busiest_rank_after_lending"), ratios, strict=False))
        return figures | {"imbalance_cost": waiting / (1 + waiting)}
