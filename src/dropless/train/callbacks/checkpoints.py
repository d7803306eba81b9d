"""Resume a run, and save it when that is due and when it stops. Weights that have diverged end it, unsaved."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING

from dropless.messages import DroplessError, notice
from dropless.models.huggingface.folder import OWN_CONFIG, find_folder
from dropless.models.huggingface.reading import Pretrained
from dropless.models.sizes import state_shapes
from dropless.models.tuning import TunedConfig, base_of
from dropless.train.build import initialize
from dropless.train.callbacks.divergence import Diverged, Judge
from dropless.train.checkpoint import Checkpoints, Health, Manifest, Progress, training_state
from dropless.train.checkpoint.base import identify
from dropless.train.checkpoint.description import describe_model
from dropless.train.checkpoint.state import MODEL, most_updates
from dropless.train.cluster.agreement import on_every_rank, on_first_rank
from dropless.train.metrics import Record

if TYPE_CHECKING:
    from dropless.train.trainer import Trainer

_ADVICE = "Lower optimizer.lr or lengthen lr_scheduler.warmup_steps, and look at the data of those steps."


class Checkpointing:
    """Made before the model is, so that a checkpoint that cannot be resumed is refused at once."""

    def __init__(self, trainer: "Trainer", val_data: str) -> None:
        config, base = trainer.job.config, None
        if isinstance(trainer.job.model, TunedConfig) and config.checkpoint.enable:
            base = on_first_rank(lambda: identify(config.model.from_pretrained, config.debug.seed))
        run = Manifest(
            model=dataclasses.asdict(trainer.job.model),
            data=trainer.data.fingerprint,
            global_batch_size=config.training.global_batch_size,
            steps=config.training.steps,
            own_objective=trainer.objective is not None,
            edited=trainer.job.edit is not None,
            base=base,
            val_data=val_data,
        )
        checkpoints = Checkpoints(trainer.folder, config.checkpoint, run)
        self.checkpoints = trainer.held.enter_context(checkpoints)
        self.source: Path | None = checkpoints.source.folder if checkpoints.source else None
        self.continues, self.rewound = checkpoints.continues, checkpoints.rewound
        self._judge = Judge(checkpoints.health)
        self._val_losses: dict[int, float] = {}  # of the newest step, if it was validated

    @property
    def latest(self) -> Path | None:
        return self.checkpoints.latest

    def resume(self, trainer: "Trainer") -> Progress:
        """Give the model, the optimizer and the data their state: the checkpoint's, or else a new run's."""
        model, tuned = trainer.engine, isinstance(trainer.job.model, TunedConfig)
        self._judge.ignored = of_base = self._left_to_the_base(trainer)
        own = [shard for shard in (*model.shards, *model.buffers) if shard.name not in of_base]
        self._state = training_state(own, trainer.optimizer.state)
        if not (covered := self.checkpoints.covers(self._state)) or tuned:
            on_every_rank(lambda: initialize(trainer.job, model, with_adapter=not covered))
        if self.checkpoints.saving:
            on_every_rank(lambda: self._carry(trainer))
        progress = self.checkpoints.resume(self._state)
        if self.source is not None:
            trainer.data.restore(progress.data)
        try:
            self._judge.weigh(model)
        except Diverged as fault:
            if self.source is None:
                raise DroplessError(f"The model's first weights are broken: {fault}.") from None
            raise DroplessError(
                f"{self.source} is from a run that had diverged: {fault}. Choose an earlier step, with "
                "checkpoint.load_step or in checkpoint.initial_load_path."
            ) from None
        self._saved_step = progress.step
        return progress

    def _left_to_the_base(self, trainer: "Trainer") -> set[str]:
        """The frozen weights that need not be saved. An edit may choose their initial values, but not a file's."""
        job, model = trainer.job, trainer.engine
        if not isinstance(job.model, TunedConfig) or (job.edit and not job.config.model.from_pretrained):
            return set()
        shapes = state_shapes(base_of(job.model))
        frozen = {name for name in model.execution.freeze if shapes.get(name) == model.params[name].shape}
        frozen |= {name.removesuffix("weight") + "selection_bias" for name in frozen if name.endswith(".router.weight")}
        return {name for name in frozen if not self.checkpoints.holds(MODEL + name)}

    def on_validation(self, trainer: "Trainer", metrics: Record) -> None:
        self._val_losses = {metrics["step"]: metrics["val_loss"]} if math.isfinite(metrics["val_loss"]) else {}

    def after_step(self, trainer: "Trainer") -> None:
        progress, checkpoints = trainer.progress, self.checkpoints
        self._judge.see_step(trainer)
        due, val_loss = checkpoints.due(progress.step), self._val_losses.get(progress.step, math.inf)
        if progress.step < trainer.job.config.training.steps:
            if not due and checkpoints.beats_best(val_loss):
                with trainer.log.paused():
                    due = not checkpoints.hold_as_best(self._state, progress, val_loss)
            if due:
                self._save(trainer, progress)
        if trainer.log.most_skipped_in_a_row >= trainer.job.config.training.max_skipped_steps:
            trainer.stop()

    def after_last_step(self, trainer: "Trainer") -> None:
        training, progress = trainer.job.config.training, trainer.progress
        skipped, failed = trainer.log.most_skipped_in_a_row, False
        if progress.step < training.steps:
            failed = skipped >= training.max_skipped_steps
        elif (skipped := trainer.log.skipped_in_a_row) >= min(2, training.max_skipped_steps, training.steps):
            # Saved as the last step that changed the weights, so that a rerun does not take the run for finished.
            failed, progress = True, trainer.log.applied
        if progress.step > self._saved_step:
            self._save(trainer, progress)
        self.checkpoints.wait()
        if failed:
            raise DroplessError(
                f"Stopped at step {trainer.progress.step}: the loss or the gradient was not finite {skipped} time(s) "
                f"in a row. None of them changed the model.{self._way_back()} {_ADVICE}"
            )
        if progress.step >= training.steps and self._judge.known.worse:
            kept = f" Its weights are in {self.latest}." if self.latest else ""
            raise DroplessError(
                f"The run has diverged: it ends with a loss far above that of its first step.{kept}{self._way_back()} "
                f"{_ADVICE}"
            )
        if self.latest and not self._judge.known.good:
            notice(f"The loss is far above the run's lowest, so it may have diverged.{self._way_back()}")

    def _save(self, trainer: "Trainer", progress: Progress) -> None:
        trainer.log.read()  # a skipped step's line comes before its save, or a resumed run would lack it
        with trainer.log.paused():
            health = dataclasses.replace(self._health(trainer), val_loss=self._val_losses.get(progress.step))
            updates = max(on_every_rank(lambda: most_updates(self._state)))
            progress = dataclasses.replace(progress, optimizer_steps=updates, data=trainer.data.progress())
            self.checkpoints.save(self._state, progress, health)
            self._saved_step = progress.step
            if self.latest and trainer.hooks("on_save"):
                self.checkpoints.wait()  # the hook gets a whole checkpoint, and the model that is in it
                trainer.announce("on_save", self.latest)

    def _health(self, trainer: "Trainer") -> Health:
        try:
            return self._judge.health(trainer)
        except Diverged as fault:
            self.checkpoints.save_best(before=trainer.progress.step)
            raise DroplessError(
                f"The run has diverged by step {trainer.progress.step}: {fault}. These weights were not saved."
                f"{self._way_back()} {_ADVICE}"
            ) from None

    def _way_back(self) -> str:
        good = self.checkpoints.last_good()
        if good is None:
            return ""
        how = f"--checkpoint.load_step {good.name.removeprefix('step-')} goes back to it"
        return f" The last good state is in {good}" + ("." if good == self.latest else f": {how}.")

    def _carry(self, trainer: "Trainer") -> None:
        job, description = trainer.job, self._description(trainer) if trainer.rank == 0 else {}
        name = None if isinstance(job.model, TunedConfig) else job.config.model.from_pretrained  # A base keeps its own.
        self.checkpoints.carry(description, lambda: Pretrained(name, job.model.mtp_layers).carried if name else [])

    def _description(self, trainer: "Trainer") -> dict[str, bytes]:
        """A checkpoint's description comes before the pretrained folder, which may have changed or gone."""
        job, saved = trainer.job, self.checkpoints.source
        chat = trainer.data.is_chat or bool(trainer.data.fingerprint.get("chat template"))
        with saved.description() if saved else contextlib.nullcontext() as source:
            if job.config.model.from_pretrained and not (source and (source / OWN_CONFIG).is_file()):
                with contextlib.suppress(DroplessError):
                    source = find_folder(job.config.model.from_pretrained)
            return describe_model(source, job.model, trainer.tokenizer, chat)
