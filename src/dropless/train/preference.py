"""A DPO run's reference, unless only adapters train: its first weights' score of each pair, kept in its folder."""

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from dropless.data import TrainingData, ValidationData, store
from dropless.data.pairs import Pairs
from dropless.data.progress import progress_bar
from dropless.messages import DroplessError, notice
from dropless.models.sizes import parameter_names
from dropless.models.tuning import is_adapter
from dropless.objectives.preference import Preference, write_reference
from dropless.parallel import Objective, ParallelModel
from dropless.train.build import initialize
from dropless.train.checkpoint import Checkpoints, Manifest, training_state
from dropless.train.checkpoint.manifest import write_file
from dropless.train.checkpoint.restore import find_source
from dropless.train.cluster.agreement import on_every_rank, on_first_rank
from dropless.train.inputs import as_microbatch
from dropless.train.job import Job
from dropless.train.settings.stored import writing

FILE_NAME = "reference.dropless.safetensors"

ORIGIN = "first weights"  # Stored beside the scores: the digest of those weights, which the checkpoints have too.
Scores = dict[str, np.ndarray]  # by the digest of their pairs


def job_objective(job: Job, own: Objective | None, own_samples: object) -> Objective | Preference | None:
    training = job.config.training
    if training.objective != "dpo":
        return own
    if own is not None or own_samples is not None:
        raise DroplessError("training.objective dpo reads its own pairs; give the Trainer no `objective` or `data`.")
    lora = _trains_only_adapters(job)
    if lora and (start := job.config.lora.from_pretrained or job.config.checkpoint.initial_load_path):
        notice(
            f"DPO's reference is the base without any adapter of {start}. To keep close to the tuned model instead, "
            "export it merged, and start from that with --model.from_pretrained."
        )
    return Preference(training.dpo_beta, lora)


def _trains_only_adapters(job: Job) -> bool:
    """Only then is the model without them a reference that stands still."""
    return all(map(is_adapter, set(parameter_names(job.model, job.edit)) - set(job.execution.freeze)))


class Reference:
    def __init__(self, job: Job, data: TrainingData, model: ParallelModel) -> None:
        self._job, self._model, self._path = job, model, Path(job.config.job.dump_folder, FILE_NAME)
        streams = [*data.streams, *(data.validation.streams if data.validation else ())]
        reading = [data.fingerprint.get(key) for key in ("tokenizer", "chat template")]
        self._streams = [(store.digest(each.digest, reading), each) for each in streams if isinstance(each, Pairs)]

    @contextlib.contextmanager
    def around_loading(self, checkpoints: Checkpoints) -> Iterator[None]:
        """The model gets its weights inside: a new run's first ones, or the later ones of a run that goes on."""
        needed, source = self._streams and not _trains_only_adapters(self._job), checkpoints.source
        saved = source.manifest if source and not source.weights_only else None
        if needed and saved:
            checkpoints.name_reference(saved.reference)
            self._restore(saved)
        yield
        if needed and not saved:
            checkpoints.name_reference(origin := _digest(self._model))
            self._score({ORIGIN: np.frombuffer(origin.encode(), np.uint8)})

    def _restore(self, saved: Manifest) -> None:
        """Scores that are stored stay, whatever has become of the first weights."""
        if not saved.reference:
            raise DroplessError(
                "The checkpoint to go on from has no DPO reference. Start a new run from its weights alone, with "
                "--checkpoint.initial_load_path and checkpoint.initial_load_model_only left true."
            )
        found, folder = on_first_rank(lambda: self._read(saved.reference))
        for key, stream in self._streams:
            stream.reference = found.get(key, stream.reference)
        if all(key in found for key, _ in self._streams):
            on_first_rank(lambda: None if folder == self._path.parent else self._write(found))
            return
        try:
            self._load_first_weights(saved)
        except DroplessError as error:
            raise DroplessError(
                f"{self._path} lacks the scores of some pairs, which DPO's reference must give. {error} Put back those "
                "weights, or that file and the data that the run had; or start a new run."
            ) from error
        self._score(found)

    def _load_first_weights(self, saved: Manifest) -> None:
        """From where the run's settings say. Whether they are the right ones is for their digest alone to decide."""
        config, model, start = self._job.config, self._model, None
        if config.checkpoint.initial_load_model_only:
            settings = dataclasses.replace(config.checkpoint, load_step=-1, allow_changes=("model",))
            start = find_source(self._path.parent, {}, settings, saved)
        state, stored = training_state([*model.shards, *model.buffers], []), start.reader.tensors if start else {}
        held = {name: shard for name, shard in state.items() if name in stored and stored[name].shape == shard.shape}
        if any(on_every_rank(lambda: len(held) < len(state))):
            on_every_rank(lambda: initialize(self._job, model))
        if start:
            with contextlib.closing(start.reader) as reader:
                on_every_rank(lambda: reader.load(held))
        model.gather_weights()
        if _digest(model) != saved.reference:
            name = start.folder if start else config.model.from_pretrained or "debug.seed"
            raise DroplessError(f"{name} no longer gives this run's first weights.")

    def _score(self, stored: Scores) -> None:
        """The pairs that are not `stored`, with the weights that the model has now."""
        model, size = self._model, self._job.config.training.local_batch_size
        for stream in (stream for key, stream in self._streams if key not in stored):
            table = torch.zeros(len(stream.reference), dtype=torch.float64, device=model.device)
            stream.reference, batches = table.cpu().numpy().copy(), math.ceil(stream.count() / size / model.data_size)
            with progress_bar("Scoring the pairs with the reference", batches) as advance:
                for number in range(batches):
                    first = (number * model.data_size + model.data_rank) * size
                    rows = ValidationData([stream]).batch(range(first, first + size))
                    batch = as_microbatch(self._job, rows, model.device).to(model.device)
                    model.evaluate([batch], write_reference)
                    table[batch.extras["pairs"]] = batch.extras["reference"]
                    advance(1)
            stream.reference = (model.mesh.world.sum_(table) / model.mesh.sequence.size).cpu().numpy()
        on_first_rank(lambda: self._write(stored | {key: stream.reference for key, stream in self._streams}))

    def _read(self, origin: str) -> tuple[Scores, Path | None]:
        """The scores of these weights, and their folder. A branch begins with those of the run that it leaves."""
        settings = self._job.config.checkpoint
        start = None if settings.initial_load_model_only else settings.initial_load_path
        for folder in (self._path.parent, *([Path(start), *Path(start).absolute().parents[:2]] if start else ())):
            with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):
                scores = safetensors.numpy.load((folder / FILE_NAME).read_bytes())
                if scores[ORIGIN].tobytes() == origin.encode():
                    return scores, folder
        return {ORIGIN: np.frombuffer(origin.encode(), np.uint8)}, None

    def _write(self, scores: Scores) -> None:
        with writing(self._path):
            write_file(draft := self._path.with_name(f".{FILE_NAME}"), [safetensors.numpy.save(scores)])
            draft.replace(self._path)


def _digest(model: ParallelModel) -> str:
    """Of each tensor's sum of its elements' bits, which is the same in every layout."""
    own: Counter[str] = Counter()
    for shard in (*model.shards, *model.buffers):
        for piece in (piece for piece in shard.pieces if piece.primary):
            bits = shard.master[piece.local].float().flatten().view(torch.int32)
            own[shard.name] += sum(int(part.sum()) for part in bits.split(2**24))  # A sum widens all that it is given.
    whole: Counter[str] = Counter()
    for sums in on_every_rank(lambda: own):
        whole.update(sums)
    return store.digest(sorted(whole.items()))
