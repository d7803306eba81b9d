"""Profiler traces and snapshots of GPU memory, every `profiling.profile_freq` steps."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from dropless import torch_private
from dropless.messages import notice
from dropless.train.config import Profiling


@contextlib.contextmanager
def profiled(
    settings: Profiling, folder: Path, device: torch.device, rank: int, resumed_step: int
) -> Iterator[Callable[[], None]]:
    """Gives a function to call at the end of each step."""
    step = resumed_step

    def save(write: Callable[[str], object], subfolder: str, name: str) -> None:
        path = folder / subfolder / f"iteration_{step}" / f"rank{rank}_{name}"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write(str(path))
        except OSError as error:  # no reason to lose the run
            notice(f"Cannot write to {folder / subfolder}: {error.strerror}. The run goes on without those files.")

    def save_trace(profiler: torch.profiler.profile) -> None:
        save(profiler.export_chrome_trace, settings.save_traces_folder, "trace.json")

    def save_snapshot() -> None:
        save(torch_private.dump_memory_snapshot, settings.save_memory_snapshot_folder, "memory_snapshot.pickle")

    snapshots = settings.enable_memory_snapshot and device.type == "cuda"
    if snapshots:
        torch_private.record_memory_history()
    elif settings.enable_memory_snapshot:
        notice("profiling.enable_memory_snapshot records GPU memory, and this run is on a CPU: none is written.")

    profiler = None
    if settings.enable_profiling:
        warmup, active = settings.profiler_warmup, settings.profiler_active
        profiler = torch.profiler.profile(
            activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda"),
            schedule=torch.profiler.schedule(
                skip_first=-resumed_step % settings.profile_freq,  # keeps traces on multiples of the frequency
                wait=settings.profile_freq - warmup - active,
                warmup=warmup,
                active=active,
            ),
            on_trace_ready=save_trace,
            record_shapes=True,
        )

    def end_step() -> None:
        nonlocal step
        step += 1
        if profiler is not None:
            profiler.step()
        if snapshots and step % settings.profile_freq == 0:
            save_snapshot()

    try:
        with profiler or contextlib.nullcontext():
            yield end_step
    except torch.OutOfMemoryError:
        if snapshots:
            save_snapshot()
        raise
