"""What becomes of each torchtitan key that is not a dropless setting. Converters' keys are in `converters.py`."""

from typing import Any, Literal, NamedTuple

_LOADER_OPTIONS = {"num_workers": int, "persistent_workers": bool, "pin_memory": bool, "prefetch_factor": int | None}

# Spellings from before and after 0.2.2. A name that ends in a dot stands for its whole section; the first match wins.
RENAMED = {
    "job.print_args": "job.print_config",
    "model.tokenizer_path": "model.hf_assets_path",
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
    "training.seed": "debug.seed",
    "training.deterministic": "debug.deterministic",
    "training.debug_moe_force_load_balance": "debug.moe_force_load_balance",
    "lr_scheduler.lr_min": "lr_scheduler.min_lr_factor",
    "checkpoint.enable_checkpoint": "checkpoint.enable",
    "checkpoint.model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.last_save_model_weights_only": "checkpoint.last_save_model_only",
    "checkpoint.initial_load_model_weights_only": "checkpoint.initial_load_model_only",
    "validation.enabled": "validation.enable",
    "memory_estimation.enabled": "memory_estimation.enable",
    "float8.moe_fqns_prototype": "quantize.grouped_mm.float8.fqns",
    "mx.moe_fqns_prototype": "quantize.grouped_mm.mx.fqns",
    "float8.": "quantize.linear.float8.",
    "mx.": "quantize.linear.mx.",
    "dump_folder": "job.dump_folder",
    "hf_assets_path": "model.hf_assets_path",
    "debug.print_config": "job.print_config",
    "debug.save_config_file": "job.save_config_file",
    "dataloader.dataset": "training.dataset",
    "dataloader.dataset_path": "training.dataset_path",
    "dataloader.": "training.dataloader.",
    "validator.dataloader.dataset": "validation.dataset",
    "validator.dataloader.dataset_path": "validation.dataset_path",
    "validator.": "validation.",
}


class Key(NamedTuple):
    kind: Any
    reason: str
    harmless: tuple[Any, ...] = ()  # Values that ask for nothing, or for what dropless does anyway.


def _switch(reason: str) -> Key:
    return Key(bool, reason, (False,))


_LOADER = "batches come from a memory-mapped token cache"
_RECOMPUTATION = "recomputation follows mode and selective_ac_option alone"
_RECORDER = "set NCCL's flight recorder through its environment variables"
_STAGES = "stages follow pipeline_parallel_schedule and pipeline_parallel_layers_per_stage"
_CONTEXT = "context parallelism always gathers keys and values, over a balanced split"
_DISPATCH = "tokens reach their experts by dropless's own all-to-all"

# Keys that change speed, memory or logging, never a result. They get one notice between them.
HINTS = {
    "job.save_config_file": Key(str | None, "the settings are always saved as config.toml", (None,)),
    "job.use_for_integration_test": _switch("it concerns torchtitan's own tests"),
    "metrics.save_for_all_ranks": _switch("one rank logs the metrics of the whole run"),
    "optimizer.implementation": Key(Literal["for-loop", "foreach", "fused"], "there is one implementation", ("fused",)),
    "training.enable_cpu_offload": _switch("parameters stay on the device; optimizer.offload moves Adam's state"),
    "training.gc_debug": _switch("garbage is collected every training.gc_freq steps"),
    **{
        f"{section}.dataloader.{name}": Key(kind, _LOADER, (0, None))
        for section in ("training", "validation")
        for name, kind in _LOADER_OPTIONS.items()
    },
    "parallelism.disable_loss_parallel": _switch("the loss is always split by vocabulary"),
    "parallelism.enable_sequence_parallel": Key(bool, "activations are always split by tokens", (True,)),
    "parallelism.enable_async_tensor_parallel": _switch("tensor parallelism uses plain collectives"),
    "parallelism.enable_compiled_autograd": _switch("blocks are compiled one by one"),
    "parallelism.module_fqns_per_model_part": Key(Any, _STAGES, ([],)),
    "parallelism.pipeline_parallel_split_points": Key(tuple[str, ...], _STAGES, ((),)),
    "parallelism.pipeline_parallel_schedule_csv": Key(str | None, _STAGES, (None,)),
    "parallelism.pipeline_parallel_expert_parallel_overlap": _switch(_STAGES),
    "parallelism.context_parallel_load_balancer": Key(Literal["headtail", "ptrr"] | None, _CONTEXT, ("headtail",)),
    "parallelism.context_parallel_rotate_method": Key(Literal["allgather", "alltoall"], _CONTEXT, ("allgather",)),
    "parallelism.expert_parallel_comm_backend": Key(
        Literal["standard", "deepep", "hybridep"], _DISPATCH, ("standard",)
    ),
    "checkpoint.last_save_in_hf": _switch("`dropless export RUN OUT` writes the Hugging Face folder"),
    "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": Key(tuple[str, ...], _RECOMPUTATION),
    "activation_checkpoint.early_stop": Key(bool, _RECOMPUTATION),
    "activation_checkpoint.memory_budget": Key(float, _RECOMPUTATION),
    "activation_checkpoint.visualize_memory_budget_pareto": _switch(_RECOMPUTATION),
    "activation_checkpoint.preserve_rng_state": Key(bool, _RECOMPUTATION),
    "activation_checkpoint.determinism_check": Key(str, _RECOMPUTATION, ("default",)),
    "activation_checkpoint.debug": _switch(_RECOMPUTATION),
    "compile.components": Key(
        tuple[Literal["model", "loss"], ...],
        "compile.enable compiles the blocks, and the loss is a fused operator either way",
        (("model", "loss"), ("loss", "model"), ("model",)),
    ),
    "comm.train_timeout_seconds": Key(int, "comm.init_timeout_seconds holds for the whole run"),
    "comm.trace_buf_size": Key(int, _RECORDER, (0,)),
    "comm.save_traces_folder": Key(str, _RECORDER),
    "comm.save_traces_file_prefix": Key(str, _RECORDER),
    "debug.detect_anomaly": _switch("a step with a non-finite loss or gradient is skipped and reported"),
}

_CUSTOM_CODE = Key(str | None, "a config file never runs code here", (None,))

# Keys that would change the result if they were ignored.
REFUSED = {
    "job.custom_config_module": _CUSTOM_CODE,
    "experimental.custom_import": _CUSTOM_CODE,
    "experimental.custom_args_module": _CUSTOM_CODE,
    "optimizer.early_step_in_backward": _switch(
        "it steps without clipping; for the same result, set training.max_norm to inf"
    ),
    "training.dtype": Key(
        Literal["bfloat16", "float32"],
        "master weights are always float32; see training.mixed_precision_param and optimizer.state_dtype",
        ("float32",),
    ),
    "training.mixed_precision_reduce": Key(
        str, "FSDP always sums in float32; see optimizer.gradient_dtype", ("float32",)
    ),
    "checkpoint.create_seed_checkpoint": _switch("initial weights depend on debug.seed alone, in every layout"),
    "comm.mode": Key(str, "`dropless train --dry-run` checks a job without its ranks", ("default",)),
    "memory_estimation.enable": _switch("`dropless plan` estimates memory"),
    "fault_tolerance.enable": _switch("torchft is not supported; checkpoints and torchrun --max-restarts are"),
    "debug.moe_force_load_balance": _switch("the router always chooses the experts"),
}

# Keys that only tune something refused above, so that they have no effect in torchtitan either.
DORMANT = {
    "memory_estimation.disable_fake_mode", "checkpoint.enable_ft_dataloader_checkpoints",
    "fault_tolerance.process_group", "fault_tolerance.process_group_timeout_ms", "fault_tolerance.replica_id",
    "fault_tolerance.group_size", "fault_tolerance.min_replica_size", "fault_tolerance.semi_sync_method",
}  # fmt: skip

# Pipeline schedules that dropless lacks, in lower case. They only change speed or memory.
_INTERLEAVED = ("loopedbfs", "interleavedzerobubble", "zbvzerobubble", "dualpipev", "pipelineschedulemulti")
NEAREST_SCHEDULE = dict.fromkeys(_INTERLEAVED, "Interleaved1F1B") | {"pipelineschedulesingle": "1F1B"}
