"""The trainer owns the loop. A step is `train_step`; all that happens around one is a callback."""

import contextlib
import dataclasses
import gc
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from dropless.messages import DroplessError
from dropless.models.sizes import count_parameters, flops_per_token
from dropless.models.transformer import Transformer
from dropless.parallel import Microbatch, Objective
from dropless.train.build import build_model
from dropless.train.callbacks import checked_callbacks
from dropless.train.callbacks.checkpoints import Checkpointing
from dropless.train.callbacks.console import Console
from dropless.train.callbacks.garbage import GarbageCollection
from dropless.train.callbacks.loggers import TensorBoard, WeightsAndBiases
from dropless.train.callbacks.profiling import Profiling
from dropless.train.callbacks.records import Records, check_status_is_ours
from dropless.train.callbacks.validation import Validation
from dropless.train.checkpoint import Progress
from dropless.train.cluster.agreement import allow_for_disk, on_every_rank, on_first_rank, rank, world_size
from dropless.train.cluster.launch import joined_ranks, local_device, record_failure
from dropless.train.cluster.lock import hold_run_folder
from dropless.train.cluster.signals import StopSignals
from dropless.train.cluster.stalls import lost_rank
from dropless.train.inputs import step_microbatches
from dropless.train.job import Edit, resolve
from dropless.train.job.defaults import Samples, prepare
from dropless.train.job.resuming import with_run_settings
from dropless.train.metrics import FILE_NAME, Record, last_record
from dropless.train.optimizer import build_optimizer
from dropless.train.plan.fitting import advice_when_out_of_memory, check_fit
from dropless.train.preference import Reference, job_objective
from dropless.train.schedule import lr_factor
from dropless.train.settings import Source, load_config
from dropless.train.settings.config import Config
from dropless.train.step import train_step
from dropless.train.step_log import StepLog

SIGNALLED = "a signal was received"


@dataclass(frozen=True)
class Result:
    state: Literal["finished", "stopped", "failed"]  # `fit` raises where it failed; only `on_end` sees that state
    step: int
    metrics: Record  # the last line of metrics.jsonl
    reason: str | None = None


class Trainer:
    """A training run, in one process or on each rank of a launcher. docs/extending.md has examples.

    Args:
        base: a preset's name, a TOML file, a run's folder, a list of those in which later ones win, or None.
        settings: values by dotted key, which win over `base`.
        callbacks: objects with any of the methods that `dropless.train.callbacks` lists. Every rank calls its own.
        objective: from `log_probs[B, S]` and a dict of the batch's tensors to the microbatch's summed loss.
        data: dicts of `tokens`, `labels` and other tensors, in place of `training.dataset`.
        model: edits the model in place, before it is sharded. It may be called several times, on new models.

    Attributes, from `on_start` on:
        job: the settings with every choice made (`job.config`), the model's sizes and the layout.
        engine, optimizer, data, tokenizer, progress, folder, rank.
        held: what a callback enters here is left when the run ends, however it does.
    """

    def __init__(
        self,
        base: Source | Sequence[Source] | Config | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        callbacks: Iterable[object] = (),
        objective: Objective | None = None,
        data: Samples | None = None,
        model: Edit | None = None,
    ) -> None:
        for name, function in {"objective": objective, "model": model}.items():
            if function is not None and not callable(function):
                raise DroplessError(f"{name} is {function!r:.80}; it must be a function.")
        if isinstance(model, torch.nn.Module):
            raise DroplessError("model is a module; it must be a function that edits the model of the settings.")
        self._config = load_config(base, settings)
        self._own_callbacks, self.objective, self._edit = checked_callbacks(callbacks), objective, model
        self._samples, self._may_draw = data, bool(model or objective)  # Only such code draws random numbers.
        self._stop_reason: str | None = None

    @property
    def model(self) -> Transformer:
        """This rank's part of the model. In one process it is whole, and can be called."""
        if not hasattr(self, "engine"):
            raise DroplessError("fit() builds the model. Read it in a callback or afterwards, or edit it with model=.")
        return self.engine.module

    def fit(self) -> Result:
        """Train to the last step, from the folder's newest checkpoint if it has one. Every rank calls this."""
        for name in ("engine", "optimizer", "checkpointing", "log", "result", "_callbacks"):
            vars(self).pop(name, None)  # An earlier call's model must not stay on the GPU beside this one's.
        self._stop_reason, self.progress = None, Progress()
        self._fault: Exception | None = None
        with joined_ranks(self._config.comm.init_timeout_seconds), contextlib.ExitStack() as self.held:
            self._take_folder()
            records, config = Records(), self.job.config
            try:
                self._set_up(records)
                result = self._run()
            except BaseException as error:
                record_failure(error)
                reason = str(lost_rank(error) or (error if isinstance(error, DroplessError) else repr(error)))
                state = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
                records.fail(self, state, reason, resuming=config.resumed is not None)
                raise
        if result.state == "stopped" and self.checkpointing.latest is None and result.reason == SIGNALLED:
            raise DroplessError(f"Stopped at step {result.step}, with nothing saved: this run writes no checkpoints.")
        return result

    def stop(self, reason: str = "trainer.stop() was called") -> None:
        """End the run after this step, saved. Any thread of any one rank may ask."""
        self._stop_reason = self._stop_reason or reason

    def announce(self, hook: str, *arguments: object) -> None:
        """Call a hook of every callback. If one raises, all ranks first stop and save, and then the run fails."""
        for method in self.hooks(hook):
            with self._failing_later():
                method(self, *arguments)

    def hooks(self, hook: str) -> list[Any]:
        return [getattr(callback, hook) for callback in self._callbacks if hasattr(callback, hook)]

    def _call(self, hook: str, *arguments: object) -> None:
        for method in self.hooks(hook):
            method(self, *arguments)

    def _take_folder(self) -> None:
        """What is refused here leaves no trace."""
        self.folder, self.rank, ranks = Path(self._config.job.dump_folder), rank(), world_size()

        def run_settings() -> Config:
            check_status_is_ours(self.folder)
            return with_run_settings(self._config, ranks)

        self.job = resolve(on_first_rank(run_settings), ranks, self._edit)
        allow_for_disk(16 * count_parameters(self.job.model))
        self.held.enter_context(hold_run_folder(self.folder))
        if resumed := on_first_rank(run_settings).resumed:  # again, as another job may have had the folder till now
            self.progress = Progress(resumed.step)

    def _set_up(self, records: Records) -> None:
        if (debug := self.job.config.debug).deterministic:
            self.held.enter_context(_determinism(debug.deterministic_warn_only))
        self.job, self.tokenizer, self.data = prepare(self._config, world_size(), self._edit, self._samples)
        self.held.callback(self.data.close)
        job, device = self.job, local_device()
        check_fit(job)
        if self._may_draw:
            self.held.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if device.type == "cuda":  # An earlier run in this process keeps its memory, in cycles, until it is collected.
            gc.collect()
        with advice_when_out_of_memory(job):
            self._validation = Validation(self.data.validation, job.config.validation.steps)
            self.checkpointing, console = Checkpointing(self, self._validation.digest), Console(self)
            # Counting runs the edit too. Building comes last, so that what an edit last made is what is trained.
            self._flops = flops_per_token(job.model, job.config.training.seq_len, job.edit)
            self.engine = build_model(job, device, objective=job_objective(job, self.objective, self._samples))
            self.optimizer = build_optimizer(self.engine, job.config)
            with Reference(job, self.data, self.engine).around_loading(self.checkpointing.checkpoints):
                self.progress = self.checkpointing.resume(self)
                self.engine.gather_weights()
        if self.engine.graphs is not None:
            self.engine.graphs.watches = bool(self._own_callbacks)
        self._may_hook = world_size() > 1 and any(on_every_rank(lambda: bool(self._own_callbacks)))
        self._callbacks = [records, TensorBoard(), WeightsAndBiases(), console, self._validation, self.checkpointing]
        self._callbacks += [Profiling(), GarbageCollection(), *self._own_callbacks]

    def _run(self) -> Result:
        try:
            with StopSignals() as signals, advice_when_out_of_memory(self.job):
                self._call("on_start")
                self._loop(signals)
                result = self._outcome()
        except BaseException as error:
            self.announce("on_end", Result("failed", self.progress.step, {}, str(error)))
            raise
        self._call("on_end", result)
        return result

    def _loop(self, signals: StopSignals) -> None:
        job = self.job
        self.log = StepLog(self._report, self.engine.device, job, self._flops, self.progress)
        microbatches = self._next_batch(signals)
        while not self._all_stop(signals) and self.progress.step < job.config.training.steps:
            self._step(microbatches)
            # Read while the GPU works, and before the ranks agree to go on, so that all save if one cannot read.
            microbatches = self._next_batch(signals)
            self._log_if_due()
            self._call("after_step")
        self.log.read()
        self._call("after_last_step")
        self.engine.release_cuda_graphs()

    def _step(self, microbatches: list[Microbatch]) -> None:
        config, progress, step = self.job.config, self.progress, self.progress.step + 1
        lr = config.optimizer.lr * lr_factor(step - progress.schedule_start, config.lr_scheduler, config.training.steps)
        if self._may_draw:  # Tensor ranks draw alike, since each runs all of a user's module.
            place = (config.debug.seed, step, self.engine.data_rank, self.engine.mesh.pipeline.rank)
            torch.manual_seed(zlib.crc32(repr(place).encode()))
        if self._may_hook:
            self.engine.any_rank_has_hooks = any(on_every_rank(self.engine.has_hooks))
        result = train_step(self.engine, self.optimizer, microbatches, lr)
        rows = config.training.global_batch_size
        if self.job.last_sample is not None:
            rows = max(0, min(rows, self.job.last_sample - progress.samples))
        tokens = progress.tokens + rows * config.training.seq_len
        self.progress = dataclasses.replace(progress, step=step, samples=progress.samples + rows, tokens=tokens)
        self.microbatches, self.lr, self.result = microbatches, lr, result
        self.log.add(self.progress, lr, result)

    def _next_batch(self, signals: StopSignals) -> list[Microbatch]:
        if self.progress.step < self.job.config.training.steps and not signals.received:
            with self._failing_later():
                return step_microbatches(self.job, self.data, self.progress.samples, self.engine, self.job.last_sample)
        return []

    def _log_if_due(self) -> None:
        config, step = self.job.config, self.progress.step
        figures = self._validation.validate(self)
        for measure in self.hooks("measure"):
            with self._failing_later():  # A number may come as a tensor, or as NumPy's.
                figures |= {key: x.item() if hasattr(x, "item") else x for key, x in (measure(self) or {}).items()}
        due = bool(figures) or step in (1, config.training.steps) or step % config.metrics.log_freq == 0
        if due or self.log.skipped_in_a_row:
            self.log.read(log=due, more=figures)

    def _report(self, metrics: Record) -> None:
        self.announce("on_step", metrics)
        if "val_loss" in metrics:
            self.announce("on_validation", metrics)

    def _all_stop(self, signals: StopSignals) -> bool:
        if self._stop_reason and not signals.received:
            signals.request()
        return signals.requested() is not None

    @contextlib.contextmanager
    def _failing_later(self) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            if lost_rank(fault):
                raise
            self._fault = self._fault or fault
            self.stop()

    def _outcome(self) -> Result:
        step, saved, fault = self.progress.step, self.checkpointing.latest, self._fault
        text = str(fault) if isinstance(fault, DroplessError) else f"Rank {self.rank} failed: {fault!r}"
        faults, reasons = zip(*on_every_rank(lambda: (text if fault else None, self._stop_reason)), strict=True)
        if any(faults):
            where = f"\nStep {step} is saved in {saved}." if saved else ""
            if fault is None or isinstance(fault, DroplessError):
                raise DroplessError(next(filter(None, faults)) + where)
            if saved:
                fault.add_note(where.strip())
            raise fault
        metrics = on_first_rank(lambda: last_record(self.folder / FILE_NAME))
        if step >= self.job.config.training.steps:
            return Result("finished", step, metrics)
        return Result("stopped", step, metrics, next(filter(None, reasons), SIGNALLED))


@contextlib.contextmanager
def _determinism(warn_only: bool) -> Iterator[None]:
    was_on, warned = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned)
