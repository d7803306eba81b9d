"""Turn settings into a job that can run: the model's sizes, the layout, and a value for every open choice.

Everything that can be refused without data, weights or other ranks is refused here.
"""

import dataclasses
import functools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dropless.messages import DroplessError, notice
from dropless.models.build import Edit
from dropless.models.config import ModelConfig
from dropless.models.families import get_flavor
from dropless.models.huggingface.config import read_config
from dropless.models.huggingface.folder import CONFIG
from dropless.models.huggingface.sites import folded
from dropless.models.sizes import count_active_parameters, count_parameters, frozen_names, model_params
from dropless.models.tuning import base_of, config_from, tuning_of
from dropless.models.unused import unused_settings
from dropless.parallel import Execution, Layout
from dropless.parallel.layout import SETTINGS as LAYOUT_SETTINGS
from dropless.patterns import matches
from dropless.train.cluster.launch import local_device
from dropless.train.job.tuning import LEARNING_RATE, uses_lora, with_tuning
from dropless.train.settings import flatten, with_settings
from dropless.train.settings.config import Config, Model, Quantize, Training
from dropless.train.settings.stored import run_config_file

_hub_config = functools.cache(read_config)  # Every rank resolves a job several times as its defaults are chosen.


@dataclass(frozen=True)
class Job:
    config: Config
    model: ModelConfig
    layout: Layout
    execution: Execution
    edit: Edit | None = None  # changes the model in place, before it is sharded
    last_sample: int | None = None  # in a run of so many epochs, how many samples that is
    rows_per_cast: float | None = None  # of an expert, under an 8-bit recipe; a job that is shrunk keeps it

    @property
    def microbatches(self) -> int:
        """Forward and backward passes of each rank in one step."""
        training = self.config.training
        return training.global_batch_size // (training.local_batch_size * self.layout.data_size)


def resolve(config: Config, world_size: int, edit: Edit | None = None) -> Job:
    """The job that these settings describe on `world_size` ranks of this machine's kind."""
    model, tuning = with_tuning(config, model_config(config))
    config = with_settings(config, tuning)
    config = _with_fine_tuning_defaults(config, model)
    layout = _layout(config, world_size)
    local_batch, global_batch = _batch_sizes(config, layout)
    layout.check(model, local_batch)
    _check_consistency(config)
    _check_against_model(config, model)

    device, training = local_device(), config.training
    dtype = training.mixed_precision_param or ("bfloat16" if device.type == "cuda" else "float32")
    execution = Execution(
        dtype=getattr(torch, dtype),
        sum_dtype=torch.promote_types(getattr(torch, dtype), getattr(torch, config.optimizer.gradient_dtype)),
        compile=device.type == "cuda" if config.compile.enable is None else config.compile.enable,
        compile_backend=config.compile.backend,
        checkpointing=config.activation_checkpoint.mode or "none",
        selective_option=config.activation_checkpoint.selective_ac_option,
        loss_chunks=training.loss_chunks,
        mtp_weight=training.mtp_weight,
        reshard_after_forward=config.parallelism.fsdp_reshard_after_forward,
        offload=bool(config.optimizer.offload),
        keep_gathered=bool(config.parallelism.keep_gathered),
        dispatch=config.parallelism.dispatch,
        even_load=config.parallelism.even_load,
        timeout_seconds=config.comm.init_timeout_seconds,
        freeze=_frozen_names(config, model, edit),
        cuda_graph=_wants_cuda_graph(config, device),
    )

    chosen = {
        "model.attention_mask": model.attention_mask,
        "balance.aux_loss": model.aux_loss,
        "balance.z_loss": model.z_loss,
        "balance.bias_rate": model.bias_rate,
        "training.local_batch_size": local_batch,
        "training.global_batch_size": global_batch,
        "training.mixed_precision_param": dtype,
        "compile.enable": execution.compile,
        "activation_checkpoint.mode": execution.checkpointing,
        "validation.seq_len": training.seq_len if config.validation.seq_len == -1 else config.validation.seq_len,
    }
    rows = rows_per_cast(model, layout, execution, training.seq_len, local_batch, global_batch)
    return Job(with_settings(config, chosen), model, layout, execution, edit, rows_per_cast=rows)


def rows_per_cast(
    model: ModelConfig, layout: Layout, execution: Execution, seq_len: int, local_batch: int, global_batch: int
) -> float:
    """The rows that an expert multiplies for each cast of its weights to 8 bits, when routing is even."""
    spread, sharing = layout.expert * layout.expert_tensor, layout.context * layout.tensor
    sequences = global_batch / layout.data_size
    if layout.shard * sharing > spread and not execution.keep_gathered:
        # Under FSDP each pass of each microbatch casts them, which moves six bytes where one cast for both moves four.
        sequences = (layout.pipeline_microbatch_size if layout.pipeline > 1 else local_batch) * 4 / 6
    return sequences * seq_len / sharing * spread * model.top_k / max(model.num_experts, 1)


def model_config(config: Config) -> ModelConfig:
    """The flavour or the pretrained model, with the settings that override it."""
    named = config.model
    if config.resumed is not None and config.resumed.model is not None:
        base = base_of(config_from(config.resumed.model))
    elif named.from_pretrained is None:
        base = get_flavor(named.name, named.flavor, config.training.seq_len)
    else:
        folder = Path(os.path.expanduser(named.from_pretrained))
        if run_config_file(folder) and not (folder / CONFIG).is_file():
            raise DroplessError(
                f"model.from_pretrained is {folder}, which holds a run. Give the folder that `dropless export` makes "
                "of it, or start from its weights with its model's settings and --checkpoint.initial_load_path."
            )
        base = (read_config if os.path.isdir(folder) else _hub_config)(named.from_pretrained)
        if (named.name, named.flavor) != (Model.name, Model.flavor):
            notice(f"model.from_pretrained gives the architecture, in place of {named.name} {named.flavor}.")
    mask = named.attention_mask or ("document" if config.training.objective == "dpo" else None)
    chosen = {"attention_mask": mask} | dataclasses.asdict(config.balance)
    changes: dict[str, Any] = {name: value for name, value in chosen.items() if value is not None}
    if uses_lora(config):  # The routers are frozen, and an adapter has no place for a selection bias.
        changes = {"aux_loss": 0.0, "z_loss": 0.0, "bias_rate": 0.0} | changes
    return dataclasses.replace(base, **changes, **named.overrides)


def _with_fine_tuning_defaults(config: Config, model: ModelConfig) -> Config:
    values: dict[str, Any] = {}
    if config.model.from_pretrained is not None:
        # Adam moves each weight by about the rate, and a layer's output by that times its width: 2e-5 at 4,096.
        values["optimizer.lr"] = min(1e-4, float(f"{0.08 / model.dim:.0e}"))
        values["training.seq_len"] = min(config.training.seq_len, model.max_seq_len)
    if uses_lora(config):
        values["optimizer.lr"] = LEARNING_RATE
    if values or config.training.epochs is not None:
        schedule = config.lr_scheduler
        values["lr_scheduler.warmup_steps"] = min(200, math.ceil((schedule.total_steps or config.training.steps) / 20))
    return with_settings(config, {key: value for key, value in values.items() if config.is_open(key)})


def count_trained(job: Job) -> int:
    frozen, params = set(job.execution.freeze), model_params(job.model, job.edit).items()
    return sum(param.size for name, param in params if not (param.is_buffer or name in frozen))


def describe(job: Job) -> dict[str, Any]:
    """What `--dry-run` prints."""
    training = job.config.training
    return {
        "parameters": count_parameters(job.model),
        "active_parameters": count_active_parameters(job.model),
        "trained_parameters": count_trained(job),
        "world_size": job.layout.world_size,
        "layout": dataclasses.asdict(job.layout),
        "steps": None if training.epochs else training.steps,
        "epochs": training.epochs,
        "local_batch_size": training.local_batch_size,
        "global_batch_size": training.global_batch_size,
        "accumulation_steps": job.microbatches,
        "tokens_per_step": training.global_batch_size * training.seq_len,
        "compute_dtype": training.mixed_precision_param,
        "recipe": job.config.quantize.recipe,
        "compile": job.execution.compile,
        "activation_checkpoint": job.execution.checkpointing,
        "model": dataclasses.asdict(job.model),
    }


def _layout(config: Config, world_size: int) -> Layout:
    values, degrees = flatten(config), config.parallelism
    return Layout.for_world(
        world_size,
        **{field: values[key] for field, key in LAYOUT_SETTINGS.items()},
        schedule=degrees.pipeline_parallel_schedule,
        first_stage_less_layers=degrees.pipeline_parallel_first_stage_less_layers,
        last_stage_less_layers=degrees.pipeline_parallel_last_stage_less_layers,
    )


def _batch_sizes(config: Config, layout: Layout) -> tuple[int, int]:
    """The local and the global batch. The local one changes no result, so one that the user did not give may shrink."""
    local, whole = config.training.local_batch_size, config.training.global_batch_size
    data_ranks = layout.data_size
    if whole == -1:
        return local, local * data_ranks
    fixed = "training.local_batch_size" in config.given
    unit = data_ranks * (local if fixed else 1)
    if whole % unit:
        nearest = " or ".join(str(size) for size in (whole // unit * unit, whole // unit * unit + unit) if size)
        factors = f"training.local_batch_size ({local}) x " * fixed + f"{data_ranks} data-parallel rank(s)"
        raise DroplessError(
            f"training.global_batch_size is {whole}, which is no multiple of {factors}. {nearest} would work."
        )
    if fixed:
        return local, whole
    sizes = [size for size in range(min(local, whole), 0, -1) if whole // data_ranks % size == 0]
    microbatch = layout.pipeline_microbatch_size if layout.pipeline > 1 else 1
    return next((size for size in sizes if size % microbatch == 0), sizes[0]), whole


def _wants_cuda_graph(config: Config, device: torch.device) -> bool:
    watched = config.profiling.enable_profiling or config.profiling.enable_memory_snapshot
    if watched and config.compile.cuda_graph and device.type == "cuda":
        notice("A CUDA graph would hide operators and allocations from profiling, so none is used. That may be slower.")
    return config.compile.cuda_graph and not watched and config.training.objective != "dpo"


def _check_consistency(config: Config) -> None:
    option = config.activation_checkpoint.selective_ac_option
    if not re.fullmatch("op|[1-9][0-9]{0,5}", option):
        raise DroplessError(
            f"activation_checkpoint.selective_ac_option is {option!r}, but it should be 'op' or a positive number."
        )
    profiling = config.profiling
    cycle = profiling.profiler_warmup + profiling.profiler_active
    if profiling.enable_profiling and profiling.profile_freq < cycle:
        raise DroplessError(
            f"profiling.profile_freq is {profiling.profile_freq}, but profiler_warmup and profiler_active take "
            f"{cycle} steps. Raise it to {cycle}, or lower them."
        )
    if config.compile.backend != "inductor":
        backends = torch.compiler.list_backends(exclude_tags=())
        if config.compile.backend not in backends:
            raise DroplessError(f"compile.backend is {config.compile.backend!r}; torch has {', '.join(backends)}.")
    if (training := config.training).objective == "dpo":
        needed = {"model.attention_mask": "document", "training.packing": "whole", "training.data_format": 2}
        for key in (*needed, "training.text_column"):
            if (value := flatten(config)[key]) not in (None, needed.get(key)):
                raise DroplessError(f"{key} is {value!r}, which training.objective dpo cannot have. Leave it out.")
    elif "training.dpo_beta" in config.given and training.dpo_beta != Training.dpo_beta:
        notice("training.dpo_beta does nothing without --training.objective dpo.")
    if config.quantize.recipe is None and (config.quantize.include or config.quantize.exclude):
        notice("quantize.include and quantize.exclude do nothing without a quantize.recipe.")
    if (config.validation.dataset or config.validation.dataset_path) and not config.validation.enable:
        notice("The validation data is not used without validation.enable.")
    if config.validation.patience and not config.validation.enable:
        raise DroplessError("validation.patience counts validations, and there are none. Add --validation.enable.")
    warmup, total = config.lr_scheduler.warmup_steps, config.lr_scheduler.total_steps or config.training.steps
    if warmup > total:
        notice(f"lr_scheduler.warmup_steps ({warmup}) is longer than the schedule, so the warm-up takes all {total}.")


def _check_against_model(config: Config, model: ModelConfig) -> None:
    """Settings for parts that the model may not have."""
    for name, reason in unused_settings(model).items():
        if name in config.model.overrides:
            notice(f"model.{name} has no effect: {reason}.")
    if not model.moe_layers and any(dataclasses.astuple(config.balance)):
        notice("The model has no experts, so the settings in [balance] have no effect.")
    if model.mtp_layers and (uses_lora(config) or config.training.objective == "dpo"):
        raise DroplessError(
            "model.mtp_layers cannot be trained with LoRA or DPO. Leave it out: an export keeps a pretrained model's."
        )
    if not model.mtp_layers and config.training.mtp_weight != Training.mtp_weight:
        notice("training.mtp_weight does nothing without model.mtp_layers.")
    quantize = config.quantize
    if quantize.recipe is not None and not quantizable_modules(quantize, model):
        modules = quantizable_modules(Quantize(), model)
        raise DroplessError(
            f"quantize.include ({list(quantize.include)}) and quantize.exclude ({list(quantize.exclude)}) leave "
            f"nothing to convert to {quantize.recipe}. The modules are: {', '.join(folded(modules, ()))}."
        )


def quantizable_modules(quantize: Quantize, model: ModelConfig) -> list[str]:
    """The products in the model's blocks that the patterns leave to a recipe."""
    matrices = (name for name, param in model_params(model).items() if len(param.shape) > 1)
    modules = (name.rpartition(".")[0] for name in matrices if name.startswith("layers.") and ".router." not in name)
    include = quantize.include or ["*"]
    return [name for name in modules if matches(name, include) and not matches(name, quantize.exclude)]


def _frozen_names(config: Config, model: ModelConfig, edit: Edit | None) -> tuple[str, ...]:
    """Those that LoRA, the edit or `training.freeze` freezes. A pattern that names no parameter is a mistake."""
    altered = bool(tuning_of(model).rank or edit)
    if not (altered or config.training.freeze or config.optimizer.no_decay):
        return ()
    names = [name for name, param in model_params(model, edit).items() if not param.is_buffer]
    for key in ("training.freeze", "optimizer.no_decay"):
        for pattern in flatten(config)[key]:
            if not any(matches(name, [pattern]) for name in names):
                kinds = ", ".join(folded(names, ()))
                raise DroplessError(f"{key} has {pattern!r}, which names no parameter. They are: {kinds}.")
    left = frozen_names(model, edit) if altered else ()
    frozen = tuple(name for name in names if name in left or matches(name, config.training.freeze))
    if len(frozen) == len(names):
        cause = "training.freeze names" if config.training.freeze else "The edit of the model freezes"
        raise DroplessError(f"{cause} every parameter, which leaves nothing to train.")
    return frozen
