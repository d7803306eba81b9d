"""Choose the checkpoint that a run starts from, refuse one of another model or other data, and load it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from dropless.messages import DroplessError, listed, notice
from dropless.models.tuning import Tuning
from dropless.train.checkpoint.folder import checkpoints_under, refuse_torchtitan
from dropless.train.checkpoint.manifest import TOKENIZER, Base, Manifest, read_manifest, verify_files
from dropless.train.checkpoint.opening import Source, newest_sound
from dropless.train.checkpoint.retention import saved_checkpoints
from dropless.train.checkpoint.state import MODEL, Progress, State, weights_of
from dropless.train.checkpoint.storage import BlockReader
from dropless.train.cluster.agreement import on_every_rank, on_first_rank, rank, world_size
from dropless.train.settings.config import Checkpoint

# Fields of ModelConfig that steer training or generation. With other values it is still the same model.
ADJUSTABLE = frozenset({"aux_loss", "z_loss", "bias_rate", "bos_token_id", "eos_token_ids", "max_seq_len"})
# A new run that takes only the weights may also pack its documents in another way.
ADJUSTABLE_IN_A_NEW_RUN = ADJUSTABLE | {"attention_mask"}


def one_offs(settings: Checkpoint) -> list[str]:
    """The settings that apply once. Each checkpoint records them, so that a restart knows that they have."""
    rewind = [f"load_step {settings.load_step}"] if settings.load_step >= 0 else []
    return rewind + [f"exclude_from_loading {part}" for part in settings.exclude_from_loading]


def without_spent(settings: Checkpoint, own: dict[int, Path]) -> Checkpoint:
    """The settings less the one-off ones that an earlier start of this run has applied."""
    if not own or not one_offs(settings):
        return settings
    saved = on_first_rank(lambda: saved_checkpoints(list(own.values())))
    if all(manifest.only_as_best for manifest in saved.values()):
        return settings
    newest = next(iter(saved.values()))
    if f"load_step {settings.load_step}" in newest.applied and not settings.load_only:
        notice(
            f"This run has already gone back to step {settings.load_step}, so checkpoint.load_step is ignored. To go "
            f"back again, first move the later checkpoints out of {next(iter(saved)).parent}."
        )
        settings = dataclasses.replace(settings, load_step=-1)
    loaded = saved.get(own[settings.load_step]) if settings.load_step in own else newest
    applied = one_offs(settings) if settings.initial_load_path else loaded.applied if loaded else []
    left = tuple(part for part in settings.exclude_from_loading if f"exclude_from_loading {part}" not in applied)
    if left != settings.exclude_from_loading:
        spent = ", ".join(part for part in settings.exclude_from_loading if part not in left)
        notice(f"checkpoint.exclude_from_loading applied when the run began or went on before, so it loads: {spent}.")
    return dataclasses.replace(settings, exclude_from_loading=left)


def find_source(root: Path, own: dict[int, Path], settings: Checkpoint, run: Manifest) -> Source | None:
    """The run's own checkpoint, else that of `initial_load_path`, else None. The ranks share out the verifying."""
    folders, weights_only = list(own.values()), False
    if settings.load_step >= 0:
        if settings.load_step not in own:
            saved = f"steps {listed(map(str, own))}" if own else "none"
            raise DroplessError(
                f"checkpoint.load_step is {settings.load_step}, but {root} holds {saved}. To start from a step of "
                "another run, name that step's folder in checkpoint.initial_load_path instead."
            )
        folders = [own[settings.load_step]]
    elif not own and settings.initial_load_path:
        folders = on_first_rank(lambda: _initial_folders(Path(os.path.expanduser(settings.initial_load_path or ""))))
        weights_only = settings.initial_load_model_only

    passed_over: list[Manifest] = []

    def open_one(folder: Path) -> Source | None:
        manifest = on_first_rank(lambda: read_manifest(folder))
        _refuse_differences(folder, manifest, run, settings, weights_only)
        needs_optimizer = not weights_only and "optimizer" not in settings.exclude_from_loading
        if needs_optimizer and manifest.progress.step < run.steps and not manifest.whole:
            notice(f"{folder} holds only weights, so the run cannot go on from it.")
            passed_over.append(manifest)
            return None
        names = manifest.needed_files(weights_only)
        on_every_rank(lambda: verify_files(folder, manifest, names[rank() :: world_size()]))
        readers: list[BlockReader] = []  # Another run may prune the checkpoint while this one builds its model.
        on_every_rank(lambda: readers.append(BlockReader(folder, manifest, keep_open=[] if own else names)))
        _refuse_packing(folder, readers[0], run)
        return Source(folder, manifest, readers[0], weights_only)

    source = newest_sound(folders, open_one)
    # A run that has saved nothing but its best weights so far begins again.
    if source is None and own and settings.load_step < 0 and all(manifest.only_as_best for manifest in passed_over):
        return find_source(root, {}, settings, run)
    if source is None and folders:
        raise DroplessError(
            f"{folders[0]} holds only weights, and there is no whole checkpoint before it. To go on from them with a "
            "new optimizer, add --checkpoint.exclude_from_loading optimizer."
        )
    if source and weights_only and source.manifest.data.get("tokenizer") != run.data.get("tokenizer"):
        notice(
            f"{source.folder} was trained with another tokenizer than this run's. To keep it, set "
            f"--model.hf_assets_path {source.folder / TOKENIZER}."
        )
    if source and not weights_only and source.manifest.global_batch_size != run.global_batch_size:
        before = source.manifest.global_batch_size
        notice(
            f"The global batch was {before} sequences and is now {run.global_batch_size}. No sample is repeated or "
            f"skipped, but to go on exactly as before, set --training.global_batch_size {before}."
        )
    return source


def restore(source: Source, state: State, settings: Checkpoint) -> Progress:
    excluded = settings.exclude_from_loading
    with_optimizer = not source.weights_only and "optimizer" not in excluded and source.manifest.whole
    wanted, stored = state if with_optimizer else weights_of(state), source.reader.tensors
    found = {name: shard for name, shard in wanted.items() if name in stored and stored[name].shape == shard.shape}
    lacking = {name for name, shard in wanted.items() if name not in found and 0 not in shard.shape}
    # Some checkpoints count the optimizer's steps once, for all the parameters that have moments.
    for name in [name for name in lacking if name.replace("/step/", "/exp_avg/") in found]:
        state[name].master[(slice(0, 1),)] = torch.tensor([source.manifest.progress.optimizer_steps], device="cpu")
        lacking.remove(name)
    absent = sorted(set().union(*on_every_rank(lambda: lacking)))
    if weights := [name.removeprefix(MODEL) for name in absent if name.startswith(MODEL)]:
        lack = f"{source.folder} has no weights of this model's shapes for {listed(weights)}"
        if "model" not in settings.allow_changes:
            raise DroplessError(f"{lack}. To let them start afresh, add --checkpoint.allow_changes model.")
        notice(f"{lack}. They start afresh.")
    elif absent:
        names = sorted({name.rpartition("/")[2] for name in absent})
        cause = "which were frozen or had another optimizer"
        notice(f"{source.folder} has no optimizer state for {listed(names)}, {cause}. It starts at zero.")
    on_every_rank(lambda: source.reader.load(found))
    source.reader.close()  # or a pruned checkpoint would keep its room on the disk until this run ends
    if source.weights_only:
        return Progress()
    if excluded:
        notice(f"Starting afresh: {', '.join(excluded)}.")
    progress = source.manifest.progress
    return dataclasses.replace(
        progress,
        samples=0 if "dataloader" in excluded else progress.samples,
        optimizer_steps=0 if "optimizer" in excluded else progress.optimizer_steps,
        schedule_start=progress.step if "lr_scheduler" in excluded else progress.schedule_start,
    )


def _initial_folders(path: Path) -> list[Path]:
    if (path / "config.json").is_file():
        raise DroplessError(
            f"checkpoint.initial_load_path, {path}, is a Hugging Face model. Use --model.from_pretrained."
        )
    if not (folders := checkpoints_under(path)):
        raise DroplessError(f"checkpoint.initial_load_path is {path}, where there is no checkpoint.")
    refuse_torchtitan(folders)
    return folders


def _refuse_differences(folder: Path, saved: Manifest, run: Manifest, settings: Checkpoint, weights_only: bool) -> None:
    _refuse_another_base(folder, saved.base, run.base)
    adjustable = ADJUSTABLE_IN_A_NEW_RUN if weights_only else ADJUSTABLE
    fixed = {key: value for key, value in run.model.items() if key not in adjustable}
    differences = {"model": _differences(saved.model, fixed, "model.")}
    own = {"model": saved.edited > run.edited, "objective": saved.own_objective > run.own_objective}
    differences["model"] += [f"it had Trainer({name}=...)" for name, lost in own.items() if lost and not weights_only]
    if not weights_only and "dataloader" not in settings.exclude_from_loading:
        differences["data"] = _differences(saved.data, run.data)
    if not (kinds := [kind for kind, found in differences.items() if found]):
        return
    text = listed((line for kind in kinds for line in differences[kind]), "; ")
    if set(kinds) - set(settings.allow_changes):
        raise DroplessError(
            f"{folder} was saved with different {' and '.join(kinds)} settings: {text}. Put them back, choose another "
            f"--job.dump_folder, or load it all the same with --checkpoint.allow_changes {','.join(kinds)}."
        )
    notice(f"Loading {folder} although {text}.")


def _refuse_another_base(folder: Path, saved: Base | None, now: Base | None) -> None:
    if (saved is None) != (now is None):
        raise DroplessError(
            f"Of {folder} and this run, only {'this run' if now else 'the former'} has LoRA or quantize.frozen. To go "
            "on from its weights, `dropless export` it, and give that as --model.from_pretrained of a new run."
        )
    if saved and now and not saved.is_same(now):
        was, has = (base.name or f"debug.seed {base.seed}" for base in (saved, now))
        raise DroplessError(
            f"{folder} holds only what it trained, on the weights of {was}, and those of {has} now differ from them. "
            "Put that base back, or choose another --job.dump_folder."
        )


def _refuse_packing(folder: Path, reader: BlockReader, run: Manifest) -> None:
    """Packed weights come from the base, so what the checkpoint has learnt in them would be lost."""
    now = Tuning(packed=tuple(run.model.get("tuning", {}).get("packed", ())))
    weights = (name.removeprefix(MODEL) for name in reader.tensors if name.startswith(MODEL))
    if trained := list(filter(now.packs, weights)):
        reader.close()
        raise DroplessError(
            f"{folder} has trained {listed(trained)}, which quantize.frozen would now take from the base. To go on "
            "from its weights, `dropless export` it, and give that as --model.from_pretrained of a new run."
        )


def _differences(saved: dict[str, Any], now: dict[str, Any], prefix: str = "") -> list[str]:
    """A key that only one side has is no difference: a later version may record more."""
    lines = []
    for key in filter(saved.__contains__, now):
        if isinstance(saved[key], dict) and isinstance(now[key], dict) and saved[key].keys() == now[key].keys():
            lines += _differences(saved[key], now[key], f"{prefix}{key}.")
        elif saved[key] != now[key]:
            lines.append(f"{prefix}{key} was {saved[key]!r:.200} and is now {now[key]!r:.200}")
    return lines
