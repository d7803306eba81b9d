"""Profiler traces and snapshots of GPU memory, every `profiling.profile_freq` steps."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch.profiler import ProfilerActivity

from dropless import torch_private
from dropless.messages import notice

if TYPE_CHECKING:
    from dropless.train.trainer import Result, Trainer


class Profiling:
    _profiler: torch.profiler.profile | None = None
    _snapshots = False

    def on_start(self, trainer: "Trainer") -> None:
        settings, on_gpu = trainer.job.config.profiling, trainer.engine.device.type == "cuda"
        self._snapshots = settings.enable_memory_snapshot and on_gpu
        if self._snapshots:
            trainer.held.enter_context(torch_private.record_memory_history())
        elif settings.enable_memory_snapshot:
            notice("profiling.enable_memory_snapshot records GPU memory, and this run is on a CPU: none is written.")
        if settings.enable_profiling:
            warmup, active = settings.profiler_warmup, settings.profiler_active
            profiler = torch.profiler.profile(
                activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * on_gpu,
                schedule=torch.profiler.schedule(
                    skip_first=-trainer.progress.step % settings.profile_freq,  # keeps traces on its multiples
                    wait=settings.profile_freq - warmup - active,
                    warmup=warmup,
                    active=active,
                ),
                on_trace_ready=lambda done: _save(
                    trainer, done.export_chrome_trace, settings.save_traces_folder, "trace.json"
                ),
                record_shapes=True,
            )
            self._profiler = trainer.held.enter_context(profiler)

    def after_step(self, trainer: "Trainer") -> None:
        if self._profiler is not None:
            self._profiler.step()
        if trainer.progress.step % trainer.job.config.profiling.profile_freq == 0:
            self._save_snapshot(trainer)

    def on_end(self, trainer: "Trainer", result: "Result") -> None:
        if result.state == "failed":  # as when memory has run out
            self._save_snapshot(trainer)

    def _save_snapshot(self, trainer: "Trainer") -> None:
        if self._snapshots:
            folder = trainer.job.config.profiling.save_memory_snapshot_folder
            _save(trainer, torch_private.dump_memory_snapshot, folder, "memory_snapshot.pickle")


def _save(trainer: "Trainer", write: Callable[[str], object], subfolder: str, name: str) -> None:
    folder = trainer.folder / subfolder
    path = folder / f"iteration_{trainer.progress.step}" / f"rank{trainer.rank}_{name}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write(str(path))
    except OSError as error:  # no reason to lose the run
        notice(f"Cannot write to {folder}: {error.strerror}. The run goes on without those files.")
