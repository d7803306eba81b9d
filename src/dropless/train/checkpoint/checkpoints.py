"""What the training loop calls: resume, then save whenever it is due."""

import contextlib
import dataclasses
import json
import math
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeVar

import torch

from dropless.messages import DroplessError, notice
from dropless.models.huggingface.tensor_file import LazyTensor
from dropless.train.checkpoint.folder import (
    UNFINISHED,
    claim,
    refuse_torchtitan,
    remove_unfinished,
    set_aside_after,
    step_folders,
)
from dropless.train.checkpoint.manifest import Health, Manifest
from dropless.train.checkpoint.opening import Source, despite_pruning
from dropless.train.checkpoint.restore import find_source, one_offs, restore, without_spent
from dropless.train.checkpoint.retention import Saved, by_validation_loss, last_good, saved_checkpoints
from dropless.train.checkpoint.saver import HostCopy, Saver
from dropless.train.checkpoint.state import CARRIED, Progress, State, weights_of
from dropless.train.checkpoint.storage import Block, own_blocks
from dropless.train.cluster.agreement import new_host_group, on_every_rank, on_first_rank, rank, world_size
from dropless.train.cluster.lock import hold_run_folder, wait_until_visible
from dropless.train.settings.config import Checkpoint

T = TypeVar("T")


class Checkpoints:
    """A run's checkpoints. All ranks make the same calls, inside `hold_run_folder`.

    Entering finds and verifies the checkpoint to resume from, and makes every refusal that needs no model. Leaving
    waits for the save in progress. `run` is what the checkpoints will say, and what a resumed run must share with them.
    """

    def __init__(self, run_folder: Path, settings: Checkpoint, run: Manifest) -> None:
        self.run_folder, self.root = run_folder, run_folder / settings.folder
        self.settings, self.steps = settings, run.steps
        # Through JSON, so that they compare equal to what is read back: tuples become lists.
        model, data = json.loads(json.dumps([run.model, run.data]))
        self._run = dataclasses.replace(run, model=model, data=data, applied=one_offs(settings))
        self.saving = bool(settings.enable) and not settings.load_only
        self._lowest_val_loss, self._best_copy = math.inf, HostCopy()
        self._best: tuple[list[Block], Manifest] | None = None  # in host memory, and not yet on the disk
        self.source: Source | None = None  # what `resume` loads
        self._saver = Saver(self.root, settings.keep_latest_k)
        self._held = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as held:
            if self.saving:
                self._writing(lambda: claim(self.root, self.run_folder, write=False))
                if not on_first_rank(lambda: self.root.resolve().is_relative_to(self.run_folder.resolve())):
                    held.enter_context(hold_run_folder(self.root, "checkpoint.folder"))
            own = on_first_rank(self._own_checkpoints)
            self.settings = settings = without_spent(self.settings, own)
            if settings.enable:
                self.source = despite_pruning(lambda: find_source(self.root, own, settings, self._run))
            elif settings.initial_load_path or settings.load_step >= 0:
                key = "initial_load_path" if settings.initial_load_path else "load_step"
                raise DroplessError(f"checkpoint.{key} is set, but checkpoint.enable is not. Add --checkpoint.enable.")
            if self.saving:
                self._check_writable()
                self._writing(lambda: claim(self.root, self.run_folder, write=True))
                self._saver.last_step = self.source.manifest.progress.step if self.source and self.continues else -1
                self._saver.group = new_host_group()
                self._lowest_val_loss = on_first_rank(self._lowest_saved_val_loss)
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        with self._held:
            if kind is KeyboardInterrupt:
                return
            try:
                self._saver.close()
            except Exception as failure:
                if kind is None:
                    raise
                notice(f"The checkpoint that was being saved is lost: {failure}")

    @property
    def continues(self) -> bool:
        """Whether `source` is this run's own checkpoint, and not another's that it starts from."""
        return self.source is not None and self.source.folder.parent == self.root

    @property
    def rewound(self) -> bool:
        """Whether this start goes back on purpose."""
        return self.settings.load_step >= 0

    @property
    def health(self) -> Health:
        """That of `source`, unless its losses were on other data or of another objective."""
        if self.source is None or self.source.weights_only:
            return Health()
        saved, run = self.source.manifest, self._run
        return saved.health if (saved.data, saved.own_objective) == (run.data, run.own_objective) else Health()

    @property
    def latest(self) -> Path | None:
        """The checkpoint that the same command would resume from, once the save in progress has ended."""
        return self.root / f"step-{self._saver.last_step}" if self._saver.last_step >= 0 else None

    def holds(self, name: str) -> bool:
        """Whether `source` has this entry of the state."""
        return self.source is not None and name in self.source.reader.tensors

    def covers(self, state: State) -> bool:
        """Whether `resume` will give every weight its values."""
        if self.source is None or "model" not in self.settings.allow_changes:
            return self.source is not None
        shapes = {name: tensor.shape for name, tensor in self.source.reader.tensors.items()}
        return all(on_every_rank(lambda: all(shapes.get(name) == w.shape for name, w in weights_of(state).items())))

    def carry(self, description: dict[str, bytes], pretrained: Callable[[], list[LazyTensor]]) -> None:
        """Give every checkpoint the first rank's `description`, and the untrained tensors of `source` or `pretrained`.

        The ranks share the tensors out in host memory, since their folder may go.
        """

        def held(tensor: LazyTensor) -> Block:
            values = [part.to(tensor.dtype, copy=True) for part in tensor.parts()]
            origin = (0,) * len(tensor.shape)
            return Block(CARRIED + tensor.key, tensor.shape, origin, tensor._replace(parts=lambda: values))

        tensors = self.source.carried() if self.source else pretrained()
        self._saver.carried = [held(tensor) for tensor in tensors[rank() :: world_size()]]
        self._saver.description = description

    def name_reference(self, digest: str) -> None:
        self._run = dataclasses.replace(self._run, reference=digest)

    def resume(self, state: State) -> Progress:
        """Load into the state, in place. With nothing to load it keeps its values, and the progress is zero."""
        progress = restore(self.source, state, self.settings) if self.source else Progress()
        if self.saving and progress.step < self.steps:
            blocks = own_blocks(state) + self._saver.carried
            size = sum(on_every_rank(lambda: sum(block.tensor.nbytes for block in blocks)))
            on_first_rank(lambda: self._check_room(size, progress.step))
            if self.rewound:  # at once, or a run that is killed before its next save would return to where it was
                self._writing(lambda: set_aside_after(self.root, progress.step))
        return progress

    def due(self, step: int) -> bool:
        """Whether to save after this step. Raises the error of a save that has failed in the background."""
        self._saver.raise_failure()
        first = step == 1 and self.settings.enable_first_step_checkpoint
        return self.saving and (first or step % self.settings.interval == 0 or step == self.steps)

    def save(self, state: State, progress: Progress, health: Health | None = None) -> None:
        """Once this returns, training may change the state. Does nothing if saving is off or the step is saved."""
        if not self.saving or progress.step == self._saver.last_step:
            return
        manifest = dataclasses.replace(self._run, progress=progress, health=health or Health())
        if (val_loss := manifest.health.val_loss) is not None and self.beats_best(val_loss):
            self._best, self._lowest_val_loss = None, val_loss
        self.save_best(before=progress.step)
        last = progress.step == self.steps
        if last and self.settings.last_save_model_only:
            blocks = own_blocks(weights_of(state), getattr(torch, self.settings.export_dtype))
        else:
            blocks = own_blocks(state)
        background = self.settings.async_mode != "disabled" and not last
        self._saver.save(blocks, manifest, background)

    def beats_best(self, val_loss: float) -> bool:
        return self.saving and val_loss < self._lowest_val_loss

    def hold_as_best(self, state: State, progress: Progress, val_loss: float) -> bool:
        """The best weights wait in host memory for the next save: while the loss falls, most are soon beaten.

        Returns whether there was room for them.
        """
        self._best, copy = None, self._best_copy.of(own_blocks(weights_of(state)))
        if not all(on_every_rank(lambda: copy is not None)):
            return False
        manifest = dataclasses.replace(self._run, progress=progress, health=Health(val_loss=val_loss))
        self._best, self._lowest_val_loss = (copy or [], dataclasses.replace(manifest, only_as_best=True)), val_loss
        return True

    def save_best(self, before: int) -> None:
        """Write the weights that `hold_as_best` holds, if they are of an earlier step."""
        best, self._best = self._best, None
        if best and best[1].progress.step < before:
            self._saver.save(*best, background=False)

    def last_good(self) -> Path | None:
        self.wait()
        return on_first_rank(lambda: last_good(self._saved()))

    def wait(self) -> None:
        """Until the save in progress is on the disk."""
        self._saver.wait()

    def _saved(self) -> Saved:
        """Less those that the run has passed over."""
        folders = step_folders(self.root).items()
        return saved_checkpoints([folder for step, folder in folders if step <= self._saver.last_step])

    def _lowest_saved_val_loss(self) -> float:
        saved = self._saved()
        losses = (saved[folder].health.val_loss for folder in by_validation_loss(saved, self._run))
        return next((loss for loss in losses if loss is not None), math.inf)

    def _own_checkpoints(self) -> dict[int, Path]:
        found = step_folders(self.root)
        refuse_torchtitan(found.values())
        if found and not self.settings.enable:
            raise DroplessError(
                f"{self.run_folder} holds a run that was saved at step {max(found)}, and a new one would overwrite its "
                "settings and metrics. Add --checkpoint.enable to resume it, or choose another --job.dump_folder."
            )
        return found

    def _writing(self, work: Callable[[], T]) -> T:
        """Work in the folder, which the first rank does for all."""

        def attempt() -> T:
            try:
                return work()
            except OSError as error:
                raise DroplessError(
                    f"Cannot write checkpoints to {self.root}: {error.strerror}. Choose another job.dump_folder or "
                    "checkpoint.folder."
                ) from error

        return on_first_rank(attempt)

    def _check_writable(self) -> None:
        def leave_mark() -> Path:
            self.root.mkdir(parents=True, exist_ok=True)
            remove_unfinished(self.root)
            return self.root / Path(tempfile.mkdtemp(prefix=UNFINISHED, dir=self.root)).name

        def find_mark() -> None:
            if not wait_until_visible(mark):
                raise DroplessError(
                    f"{self.root} is not one folder on all nodes. Put job.dump_folder on a shared file system."
                )

        mark = self._writing(leave_mark)
        on_every_rank(find_mark)
        on_first_rank(mark.rmdir)

    def _check_room(self, size: int, step: int) -> None:
        usage = shutil.disk_usage(self.root)
        if not usage.total:
            return  # as mounted object stores report
        figures = f"A checkpoint takes {size / 1e9:.3g} GB, and {self.root} has {usage.free / 1e9:.3g} GB free"
        if usage.free < size:
            raise DroplessError(f"{figures}. Make room, or choose another job.dump_folder.")
        more = -(-self.steps // self.settings.interval) - step // self.settings.interval
        if keep := self.settings.keep_latest_k:
            more = min(more, keep + 1 - len(step_folders(self.root)))
        if usage.free < more * size:
            notice(f"{figures}, but this run needs room for {more} more. Make room, or lower checkpoint.keep_latest_k.")
