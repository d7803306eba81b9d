"""A run from start to finish: its folder, data, model and checkpoint, then the loop, then where the results are."""

import contextlib
import dataclasses
import functools
import os
import shlex
from datetime import timedelta
from pathlib import Path

import torch

from dropless.data import Tokenizer
from dropless.messages import DroplessError, notice
from dropless.models.huggingface.formats import FORMAT_WITH_BIAS, export_type
from dropless.models.huggingface.reading import Pretrained
from dropless.models.sampling import sample
from dropless.models.sizes import count_active_parameters, count_parameters, flops_per_token, state_shapes
from dropless.parallel import ParallelModel
from dropless.train.agreement import on_first_rank, rank
from dropless.train.checkpoint import Checkpoints, Progress, training_state
from dropless.train.config import Config, Debug
from dropless.train.console import Console
from dropless.train.inputs import job_data, job_tokenizer, with_room_for
from dropless.train.job import Job
from dropless.train.launch import local_device, recording_failure
from dropless.train.lock import hold_run_folder
from dropless.train.loop import Loop
from dropless.train.memory import advice_when_out_of_memory
from dropless.train.metrics import FILE_NAME, Record, Writer, open_metrics
from dropless.train.optimizer import AdamW
from dropless.train.settings import to_toml
from dropless.train.signals import StopSignals
from dropless.train.step_log import StepLog


def train(job: Job) -> None:
    """Every rank calls this, in the default process group if there are several."""
    tokenizer = job_tokenizer(job)
    job = with_room_for(tokenizer, job)
    config, device = job.config, local_device()
    console = Console(quiet=rank() != 0, color=not config.metrics.disable_color_printing)
    out_of_memory = functools.partial(advice_when_out_of_memory, config, job.model, job.layout)
    _set_determinism(config.debug)

    with out_of_memory(), contextlib.ExitStack() as held:
        held.enter_context(hold_run_folder(Path(config.job.dump_folder)))
        data = held.enter_context(contextlib.closing(job_data(job, tokenizer)))
        checkpoints = held.enter_context(_checkpoints(job, data.fingerprint, tokenizer))
        _introduce(job, device, console)

        model = build_model(job, device)
        if config.model.print_after_conversion:
            console.say(str(model.module))
        if checkpoints.source is None or "model" in config.checkpoint.allow_changes:
            initialize(job, model)
        optimizer = AdamW(model.shards, config.optimizer, config.training.max_norm, device)
        state = training_state([*model.shards, *model.buffers], optimizer.moments)
        progress = checkpoints.resume(state)
        if checkpoints.source is not None:
            optimizer.steps.fill_(progress.optimizer_steps)
            model.refresh()
            data.restore(progress.data)
            console.say(f"Loaded {checkpoints.source}.")

        if progress.step < config.training.steps:
            write = _open_records(config, progress.step if checkpoints.continues else 0, console, held)
            flops = flops_per_token(job.model, config.training.seq_len)
            log = StepLog(write, device, job.layout.world_size, flops, progress.tokens)
            with StopSignals() as stop, recording_failure(), out_of_memory():
                progress = Loop(job, model, optimizer, data, state, checkpoints, log, console).run(progress, stop)
            model.release_cuda_graphs()
        else:
            console.say(f"This run has done its {config.training.steps} steps. Raise --training.steps to go on.")
        _conclude(job, progress, checkpoints.latest, model, tokenizer, console)


def build_model(job: Job, device: torch.device, allocate: bool = True) -> ParallelModel:
    """This rank's part of the model, converted to the recipe and without values."""
    convert = None
    if (quantize := job.config.quantize).recipe is not None:
        from dropless import precision

        convert = functools.partial(
            precision.convert, recipe=quantize.recipe, include=quantize.include, exclude=quantize.exclude
        )
    model = ParallelModel(job.model, job.layout, device, job.execution, convert=convert, allocate=allocate)
    model.mesh.set_timeout(timedelta(seconds=job.config.comm.init_timeout_seconds))
    return model


def initialize(job: Job, model: ParallelModel) -> None:
    """Give the model its pretrained weights, or else the seed's."""
    if job.config.model.from_pretrained is None:
        model.initialize(job.config.debug.seed)
    else:
        pretrained, shapes = Pretrained(job.config.model.from_pretrained), state_shapes(job.model)
        model.load(lambda name, box: pretrained.read(name, shapes[name], box))


def _set_determinism(debug: Debug) -> None:
    if debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=debug.deterministic_warn_only)


def _checkpoints(job: Job, data_fingerprint: dict[str, str | int], tokenizer: Tokenizer) -> Checkpoints:
    return Checkpoints(
        Path(job.config.job.dump_folder),
        job.config.checkpoint,
        steps=job.config.training.steps,
        model=dataclasses.asdict(job.model),
        data=data_fingerprint,
        global_batch_size=job.config.training.global_batch_size,
        save_tokenizer=tokenizer.save,
    )


def _introduce(job: Job, device: torch.device, console: Console) -> None:
    config, training = job.config, job.config.training
    if config.job.print_config:
        console.say(to_toml(config))
    name = config.model.from_pretrained or f"{config.model.name} {config.model.flavor}"
    console.say(
        f"{name}: {count_parameters(job.model):,} parameters, {count_active_parameters(job.model):,} active", "bold"
    )
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    console.say(
        f"{training.steps:,} steps of {training.global_batch_size} x {training.seq_len} tokens on "
        f"{job.layout.world_size} x {where}, in {config.quantize.recipe or training.mixed_precision_param}, "
        f"{'compiled' if job.execution.compile else 'not compiled'}, "
        f"activation checkpointing: {job.execution.checkpointing}"
    )
    if not config.checkpoint.enable and training.steps > config.checkpoint.interval:
        notice("No checkpoint will be saved. Add --checkpoint.enable to keep the model.")
    _warn_of_export(job)


def _warn_of_export(job: Job) -> None:
    """Better to learn now than after the run that its export will be refused."""
    try:
        model_type = export_type(job.model)
    except DroplessError as refusal:
        notice(f"This run will train, but {refusal}.")
        return
    if job.model.bias_rate and job.model.moe_layers and model_type != FORMAT_WITH_BIAS:
        notice(
            f"This run moves a selection bias, for which transformers' {model_type} has no place: `dropless export` "
            "will need --drop-bias. To export exactly, train with --balance.bias_rate 0 --balance.aux_loss 0.001."
        )


def _open_records(config: Config, resumed_step: int, console: Console, held: contextlib.ExitStack) -> Writer:
    """Write config.toml, and return the function that logs a step. The first rank does both for all."""
    writers: list[Writer] = [console.show]

    def open_files() -> None:
        path = Path(config.job.dump_folder) / "config.toml"
        unfinished = path.with_suffix(".toml.unfinished")
        try:
            unfinished.write_text(to_toml(config), encoding="utf-8", errors="backslashreplace")
            unfinished.replace(path)
            writers.insert(0, held.enter_context(open_metrics(config, resumed_step)))
        except OSError as error:
            raise DroplessError(
                f"Cannot write to {path.parent}: {error.strerror}. Make room there, or set job.dump_folder."
            ) from None

    def write(record: Record) -> None:
        for writer in writers:
            writer(record)

    on_first_rank(open_files)
    return write


def _conclude(
    job: Job, progress: Progress, saved: Path | None, model: ParallelModel, tokenizer: Tokenizer, console: Console
) -> None:
    config = job.config
    if progress.step < config.training.steps:
        if saved is None:
            raise DroplessError(f"Stopped at step {progress.step}, with nothing saved: this run writes no checkpoints.")
        console.say(f"Stopped, and saved step {progress.step} in {saved}. The same command resumes.")
        return

    prompt = config.job.sample_prompt
    if prompt and job.layout.world_size == 1:
        with torch.compiler.set_stance("force_eager") if job.execution.compile else contextlib.nullcontext():
            tokens = list(sample(model.module, tokenizer.encode(prompt), vocab_size=tokenizer.vocab_size))
        console.say("\nA sample from the model:", "bold")
        console.say(prompt + tokenizer.decode(tokens))
    folder = str(Path(config.job.dump_folder))
    console.say(f"\nThe results are in {folder}: config.toml, {FILE_NAME}{', checkpoints' if saved else ''}.", "bold")
    console.say(f"  dropless report {shlex.quote(folder)}")
    if saved:
        console.say(f"  dropless generate {shlex.quote(folder)} --prompt {shlex.quote(prompt or 'The ')}")
