"""The loop around the training step: batches in; logs, validation and checkpoints out."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dropless.data import TrainingData
from dropless.messages import DroplessError
from dropless.parallel import Microbatch, ParallelModel
from dropless.train.agreement import on_every_rank, rank
from dropless.train.checkpoint import Checkpoints, Progress, State
from dropless.train.console import Console
from dropless.train.inputs import step_microbatches, validation_loss
from dropless.train.job import Job
from dropless.train.optimizer import AdamW
from dropless.train.profiling import profiled
from dropless.train.schedule import lr_factor
from dropless.train.signals import StopSignals
from dropless.train.step import train_step
from dropless.train.step_log import StepLog


@dataclass(frozen=True)
class Loop:
    job: Job
    model: ParallelModel
    optimizer: AdamW
    data: TrainingData
    state: State
    checkpoints: Checkpoints
    log: StepLog
    console: Console

    def run(self, progress: Progress, stop: StopSignals) -> Progress:
        """Train to the last step, or until a signal or a fault stops it. Ends once the last save is on the disk."""
        config = self.job.config
        steps, folder = config.training.steps, Path(config.job.dump_folder)
        with (
            _collecting_garbage(config.training.gc_freq, progress.step, self.log) as collect_garbage,
            profiled(config.profiling, folder, self.model.device, rank(), progress.step) as end_profiled_step,
            self.console.progress(progress.step, steps),
        ):
            microbatches = step_microbatches(self.job, self.data, progress.samples, self.model)
            stopping, data_fault = False, None
            while progress.step < steps and not stopping:
                progress = self._step(progress, microbatches)
                # The next batch is read before the ranks agree to go on, so that all can save if one cannot read it.
                if progress.step < steps and not stop.received:
                    try:
                        microbatches = step_microbatches(self.job, self.data, progress.samples, self.model)
                    except DroplessError as fault:
                        data_fault = str(fault)
                        stop.request()
                stopping = self._log_and_save(progress, signalled=stop.requested() is not None)
                self.console.advance()
                end_profiled_step()
                collect_garbage(progress.step)
        self.checkpoints.wait()
        # This also keeps any rank from leaving, or failing, before the first has logged the last step.
        data_fault = next(filter(None, on_every_rank(lambda: data_fault)), None)
        if self._diverged():
            raise DroplessError(self._divergence_message(progress.step))
        if data_fault:
            latest = self.checkpoints.latest
            raise DroplessError(data_fault + (f"\nStep {progress.step} is saved in {latest}." if latest else ""))
        return progress

    def _step(self, progress: Progress, microbatches: list[Microbatch]) -> Progress:
        config, step = self.job.config, progress.step + 1
        lr = config.optimizer.lr * lr_factor(step - progress.schedule_start, config.lr_scheduler, config.training.steps)
        result = train_step(self.model, self.optimizer, microbatches, lr)
        batch = config.training.global_batch_size
        tokens = progress.tokens + batch * config.training.seq_len
        self.log.add(step, tokens, lr, result)
        return dataclasses.replace(progress, step=step, samples=progress.samples + batch, tokens=tokens)

    def _log_and_save(self, progress: Progress, signalled: bool) -> bool:
        """Do what is due after a step. Returns whether to stop."""
        config, step = self.job.config, progress.step
        first_or_last = step in (1, config.training.steps)
        validate = None
        if self.data.validation is not None and (first_or_last or step % config.validation.freq == 0):
            validate = functools.partial(validation_loss, self.job, self.data.validation, self.model)
        logs = first_or_last or step % config.metrics.log_freq == 0 or validate is not None
        saves = self.checkpoints.due(step) or signalled
        if logs or saves or self.log.skipped_in_a_row:
            self.log.read(log=logs, validate=validate)  # before the save, or a resumed run would lack this line
        if saves or self._diverged():
            with self.log.untimed():
                updates, position = int(self.optimizer.steps), self.data.progress()
                self.checkpoints.save(self.state, dataclasses.replace(progress, optimizer_steps=updates, data=position))
        return signalled or self._diverged()

    def _diverged(self) -> bool:
        return self.log.most_skipped_in_a_row >= self.job.config.training.max_skipped_steps

    def _divergence_message(self, step: int) -> str:
        latest = self.checkpoints.latest
        return (
            f"Stopped at step {step}: the loss or the gradient was not finite {self.log.most_skipped_in_a_row} time(s) "
            "in a row (training.max_skipped_steps). None of them changed the model"
            + (f", whose last good state is in {latest}. " if latest else ". ")
            + "Lower optimizer.lr or lengthen lr_scheduler.warmup_steps, and look at the data of those steps."
        )


@contextlib.contextmanager
def _collecting_garbage(every: int, resumed_step: int, log: StepLog) -> Iterator[Callable[[int], None]]:
    """Left to itself Python would pause each rank at another moment, and all the others would wait each time."""

    def collect(step: int) -> None:
        if step == resumed_step + 1:
            with log.untimed():  # part of starting up
                gc.collect()
                gc.freeze()  # the modules and the compiled code, which later collections need not walk through
        elif step % every == 0:
            gc.collect()

    enabled = gc.isenabled()
    gc.disable()
    try:
        yield collect
    finally:
        gc.unfreeze()
        if enabled:
            gc.enable()
