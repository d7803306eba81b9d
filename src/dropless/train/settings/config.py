"""Every setting of a run. Sections, keys and meanings are torchtitan 0.2.2's wherever it has the setting.

A default of None means that `job.resolve` chooses the value from the model and the machine, or that there is none.
"""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal

FORMAT_VERSION = 2

Recipe = Literal["float8", "float8_tensorwise", "float8_rowwise", "float8_blockwise", "mxfp8"]

MAX_DEGREE = 2**20
MAX_BATCH = 2**24
MAX_SEQ_LEN = 2**24
MAX_STEPS = 10**12

# How the keys begin whose values suit one kind and number of GPUs, and change no result.
FITTED_TO_MACHINE = ("parallelism.", "activation_checkpoint.mode", "compile.enable", "optimizer.offload")

SHORT_FLAGS = {
    "tp": "parallelism.tensor_parallel_degree",
    "cp": "parallelism.context_parallel_degree",
    "ep": "parallelism.expert_parallel_degree",
    "etp": "parallelism.expert_tensor_parallel_degree",
    "pp": "parallelism.pipeline_parallel_degree",
}


def canonical(name: str) -> str:
    key = name.strip().lower().replace("-", "_")
    return SHORT_FLAGS.get(key, key)


def setting(default: Any, help: str, **bounds: float) -> Any:
    """A dataclass field with its help text and its bounds (`ge`, `gt`, `le`, `lt`)."""
    return field(default=default, metadata={"help": help, "bounds": bounds})


@dataclass(frozen=True)
class JobSettings:
    dump_folder: str = setting("./outputs", "The run's folder: config.toml, metrics.jsonl and checkpoints.")
    description: str = setting("default job", "A name for the run, shown in logs and reports.")
    print_config: bool = setting(False, "Print every resolved setting at the start.")
    sample_prompt: str | None = setting(None, "After the last step, continue this text (in a run of one process).")


@dataclass(frozen=True)
class Model:
    name: str = setting("llama3", "The model family.")
    flavor: str = setting("debugmodel", "The size within the family.")
    from_pretrained: str | None = setting(
        None, "A Hugging Face folder or hub name that gives the architecture, the weights and (if there) the tokenizer."
    )
    hf_assets_path: str | None = setting(None, "A tokenizer's folder or hub name. With none, text is read as bytes.")
    attention_mask: Literal["causal", "document"] | None = setting(
        None,
        "`document` keeps attention inside each packed document: the default with `whole` packing, and so for chat. "
        "Otherwise as the flavour has it.",
    )
    print_after_conversion: bool = setting(False, "Print the model's modules once it is built and converted.")
    # Any other key of this section names a field of ModelConfig, and lands here.
    overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Training:
    dataset: str = setting("builtin", "`builtin`, a file, folder or glob, or a hub data set.")
    dataset_path: str | None = setting(None, "Read the data from this path instead of where `dataset` says.")
    text_column: str | None = setting(None, "The column or key that holds the text. Found by name by default.")
    local_batch_size: int = setting(8, "Sequences in one forward pass of one data-parallel rank.", ge=1, le=MAX_BATCH)
    global_batch_size: int = setting(
        -1, "Sequences in one optimizer step. -1 is one local batch on each data-parallel rank.", ge=-1, le=MAX_BATCH
    )
    seq_len: int = setting(2048, "Tokens in a sequence. Chosen from chat data by default.", ge=1, le=MAX_SEQ_LEN)
    steps: int = setting(10000, "Optimizer steps. With chat data, one epoch by default.", ge=1, le=MAX_STEPS)
    epochs: float | None = setting(None, "Passes over the data, in place of `steps`.", gt=0, le=10**6)
    packing: Literal["whole", "stream"] | None = setting(
        None,
        "`whole` keeps each document in one sample and pads the rest: the default for chat and completions. "
        "`stream` joins documents and cuts them anywhere.",
    )
    template_date: str | None = setting(None, "The date in chat templates (YYYY-MM-DD). By default, the run's first.")
    drop_unwritten: bool = setting(False, "Train although the chat template leaves out tools, calls or reasoning.")
    data_format: int = setting(2, "How records are read and ordered. A run keeps the one it began with.", ge=1, le=2)
    objective: Literal["next_token", "dpo"] = setting("next_token", "`dpo` learns from chosen and rejected replies.")
    dpo_beta: float = setting(0.1, "How closely DPO keeps to its reference.", gt=0, le=1e6)
    mtp_weight: float = setting(
        0.3, "The weight of multi-token prediction's loss; see `model.mtp_layers`.", ge=0, le=1e6
    )
    max_norm: float = setting(1.0, "Gradients are scaled down to this global norm. `inf` turns that off.", gt=0)
    mixed_precision_param: Literal["bfloat16", "float32"] | None = setting(
        None, "The compute type: bfloat16 on a GPU and float32 on a CPU by default. Master weights are always float32."
    )
    loss_chunks: int | None = setting(
        None, "Pieces in which the loss is computed. Chosen from the logits' size by default.", ge=1, le=MAX_SEQ_LEN
    )
    freeze: tuple[str, ...] = setting((), "Name patterns of parameters not to train.")
    max_skipped_steps: int = setting(5, "Stop after this many non-finite steps in a row.", ge=1)
    gc_freq: int = setting(50, "Steps between Python's garbage collections, which all ranks run together.", ge=1)


@dataclass(frozen=True)
class Optimizer:
    name: Literal["AdamW", "Adam", "Muon"] = setting(
        "AdamW", "Adam adds the weight decay to the gradient. Muon takes the blocks' matrices, and AdamW the rest."
    )
    lr: float = setting(8e-4, "The peak learning rate. In a fine-tune, at most 1e-4, or 2e-4 with LoRA.", ge=0)
    beta1: float = setting(0.9, "Decay of the gradient's running mean.", ge=0, lt=1)
    beta2: float = setting(0.95, "Decay of the squared gradient's running mean.", ge=0, lt=1)
    momentum: float = setting(0.95, "Muon's momentum.", ge=0, lt=1)
    qk_clip: float | None = setting(None, "Shrink each head whose attention logits pass this, as Kimi does.", gt=0)
    eps: float = setting(1e-8, "Added to the update's denominator.", ge=1e-37)
    weight_decay: float = setting(0.1, "Weight decay, on every parameter that `no_decay` does not name.", ge=0)
    no_decay: tuple[str, ...] = setting((), "Name patterns of parameters not to decay.")
    state_dtype: Literal["float32", "bfloat16"] = setting("float32", "The type in which Adam's moments are kept.")
    gradient_dtype: Literal["float32", "bfloat16"] = setting(
        "float32", "The type of the gradient sums that FSDP does not own, if the compute type is bfloat16."
    )
    offload: bool | None = setting(
        None, "Keep Adam's state on the host, and on one GPU a frozen embedding too. By default, if LoRA needs that."
    )


@dataclass(frozen=True)
class LRScheduler:
    warmup_steps: int = setting(200, "Steps in which the rate rises to its peak. In a fine-tune, 5% by default.", ge=0)
    total_steps: int | None = setting(None, "The schedule's length. `training.steps` by default.", ge=1, le=MAX_STEPS)
    decay_ratio: float | None = setting(
        None, "The share of the schedule, at its end, spent decaying. By default, all after the warm-up.", ge=0, le=1
    )
    decay_type: Literal["linear", "sqrt", "cosine"] = setting("linear", "The shape of the decay.")
    min_lr_factor: float = setting(0.0, "The learning rate decays towards this share of its peak.", ge=0, le=1)


@dataclass(frozen=True)
class Balance:
    aux_loss: float | None = setting(None, "Weight of the load-balancing loss; 0 is off. By default the model's.", ge=0)
    z_loss: float | None = setting(None, "Weight of the router's z-loss; 0 is off. By default the model's.", ge=0)
    bias_rate: float | None = setting(None, "Step of the selection bias; 0 is off. By default the model's.", ge=0)


@dataclass(frozen=True)
class Parallelism:
    data_parallel_replicate_degree: int = setting(1, "Copies of the model (DDP or HSDP).", ge=1, le=MAX_DEGREE)
    data_parallel_shard_degree: int = setting(
        -1, "Ranks that shard each copy (FSDP). -1 takes all that are left.", ge=-1, le=MAX_DEGREE
    )
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = setting(
        "default", "Free a block's gathered weights after its forward pass. `default` does, except in a pipeline."
    )
    keep_gathered: bool | None = setting(
        None, "Keep whole compute weights on every rank, and shard only the optimizer. By default where that fits."
    )
    tensor_parallel_degree: int = setting(1, "Ranks that split heads and widths. Also --tp.", ge=1, le=MAX_DEGREE)
    context_parallel_degree: int = setting(1, "Ranks that split each sequence. Also --cp.", ge=1, le=MAX_DEGREE)
    expert_parallel_degree: int = setting(1, "Ranks that split the experts. Also --ep.", ge=1, le=MAX_DEGREE)
    expert_tensor_parallel_degree: int = setting(
        1, "Ranks that split each expert's width: 1 or the tensor degree. Also --etp.", ge=1, le=MAX_DEGREE
    )
    dispatch: Literal["auto", "peer", "collective"] = setting(
        "auto", "How tokens reach their experts: by `peer` memory within an NVLink domain, or by a `collective`."
    )
    even_load: bool | None = setting(None, "Copy busy experts to idle ranks. By default on under peer dispatch.")
    pipeline_parallel_degree: int = setting(1, "Ranks that split the layers. Also --pp.", ge=1, le=MAX_DEGREE)
    pipeline_parallel_schedule: Literal["GPipe", "1F1B", "Interleaved1F1B"] = setting(
        "1F1B", "The order in which a pipeline runs its microbatches."
    )
    pipeline_parallel_microbatch_size: int = setting(1, "Sequences in a pipeline's microbatch.", ge=1, le=MAX_BATCH)
    pipeline_parallel_layers_per_stage: int | None = setting(
        None, "Layers in a stage. By default a rank has one stage, or two when interleaved.", ge=1
    )
    pipeline_parallel_first_stage_less_layers: int = setting(1, "Layers that the embedding counts for.", ge=0)
    pipeline_parallel_last_stage_less_layers: int = setting(1, "Layers that the output projection counts for.", ge=0)


@dataclass(frozen=True)
class ActivationCheckpoint:
    mode: Literal["none", "selective", "full"] | None = setting(
        None, "What the backward pass recomputes. By default, as little as is estimated to fit the GPU."
    )
    selective_ac_option: str = setting(
        "2", "In selective mode: N recomputes every Nth block; `op` keeps the products and recomputes the rest."
    )


@dataclass(frozen=True)
class Compile:
    enable: bool | None = setting(None, "Compile each block with torch.compile. On by default on a GPU.")
    backend: str = setting("inductor", "The backend of torch.compile.")
    cuda_graph: bool = setting(True, "Replay each microbatch as a CUDA graph, where the layout allows.")


@dataclass(frozen=True)
class Lora:
    rank: int = setting(0, "Train LoRA adapters of this rank, and freeze the model. 0 is off.", ge=0, le=4096)
    alpha: float | None = setting(None, "Adapters are scaled by alpha / rank. Twice the rank by default.", gt=0, le=1e6)
    targets: tuple[str, ...] = setting(
        (), "The projections to adapt, such as `attention`, `experts` or `q_proj`. By default, all in the blocks."
    )
    from_pretrained: str | None = setting(None, "A PEFT adapter's folder, to start from its weights and settings.")
    train_vocabulary: bool | None = setting(None, "Train the embedding and output too. By default, for new tokens.")


@dataclass(frozen=True)
class Quantize:
    frozen: Literal["nf4", "mxfp4", "float8", "off"] | None = setting(
        None, "How frozen projections are kept. With LoRA, by default as the checkpoint has them."
    )
    recipe: Recipe | None = setting(None, "Run linear layers and experts in 8 bits.")
    include: tuple[str, ...] = setting((), "Name patterns of the only modules to convert. By default, all that suit.")
    exclude: tuple[str, ...] = setting((), "Name patterns of modules not to convert.")


@dataclass(frozen=True)
class Checkpoint:
    enable: bool = setting(
        True, "Save checkpoints, and resume from the latest. Give it explicitly to resume with changed settings."
    )
    folder: str = setting("checkpoint", "Where checkpoints go, inside the run's folder.")
    interval: int = setting(500, "Steps between checkpoints. The last step is saved too.", ge=1)
    keep_latest_k: int = setting(10, "Checkpoints to keep; 0 keeps all.", ge=0)
    async_mode: Literal["disabled", "async", "async_with_pinned_mem"] = setting(
        "async", "Write while training goes on; `disabled` waits for each save."
    )
    load_step: int = setting(-1, "The step to resume from; -1 is the latest.", ge=-1)
    load_only: bool = setting(False, "Load a checkpoint, but save none.")
    enable_first_step_checkpoint: bool = setting(False, "Also save after the first step, to try the storage.")
    initial_load_path: str | None = setting(None, "Another run's checkpoint to start from, if this run has none.")
    initial_load_model_only: bool = setting(True, "Take only the weights from `initial_load_path`.")
    allow_changes: tuple[Literal["model", "data"], ...] = setting(
        (), "Load a checkpoint although its `model` or its `data` differs from this run's."
    )
    exclude_from_loading: tuple[Literal["optimizer", "lr_scheduler", "dataloader"], ...] = setting(
        (), "What starts afresh when a checkpoint is loaded: `optimizer`, `lr_scheduler`, `dataloader`."
    )
    last_save_model_only: bool = setting(False, "The last step's checkpoint holds only the weights.")
    export_dtype: Literal["float16", "bfloat16", "float32"] = setting(
        "float32", "The type of the weights in a last checkpoint that holds nothing else."
    )


@dataclass(frozen=True)
class Validation:
    enable: bool = setting(False, "Measure the loss on held-out data.")
    dataset: str | None = setting(None, "The validation data, never trained on. By default, a part held out.")
    dataset_path: str | None = setting(None, "Read the data from this path instead of where `dataset` says.")
    local_batch_size: int = setting(8, "Sequences in one pass of one data-parallel rank.", ge=1, le=MAX_BATCH)
    seq_len: int = setting(-1, "Tokens in a sequence. -1 follows `training.seq_len`.", ge=-1, le=MAX_SEQ_LEN)
    freq: int = setting(10, "Steps between validations. The first and last steps are validated too.", ge=1)
    steps: int = setting(-1, "Batches that each data-parallel rank reads; -1 reads all the data.", ge=-1)
    patience: int | None = setting(None, "Stop after this many validations with no new best.", ge=1)


@dataclass(frozen=True)
class Metrics:
    log_freq: int = setting(10, "Steps between log lines. The first and last steps are logged too.", ge=1)
    disable_color_printing: bool = setting(False, "Print without colours.")
    enable_tensorboard: bool = setting(False, "Also log to TensorBoard.")
    save_tb_folder: str = setting("tb", "Where TensorBoard's files go, inside the run's folder.")
    enable_wandb: bool = setting(False, "Also log to Weights & Biases, which reads its own WANDB_* variables.")


@dataclass(frozen=True)
class Profiling:
    enable_profiling: bool = setting(False, "Write profiler traces, for Perfetto or chrome://tracing.")
    save_traces_folder: str = setting("profile_traces", "Where traces go, inside the run's folder.")
    profile_freq: int = setting(10, "Steps between traces and memory snapshots.", ge=1)
    profiler_warmup: int = setting(3, "Steps that the profiler runs before it records.", ge=0)
    profiler_active: int = setting(1, "Steps in each trace.", ge=1)
    enable_memory_snapshot: bool = setting(False, "Write snapshots of GPU memory, also when it runs out.")
    save_memory_snapshot_folder: str = setting("memory_snapshot", "Where snapshots go, inside the run's folder.")


@dataclass(frozen=True)
class Comm:
    init_timeout_seconds: int = setting(
        1800, "How long a rank waits for the others, which may be tokenising or compiling.", ge=1, le=10**7
    )


@dataclass(frozen=True)
class Debug:
    seed: int = setting(0, "Decides the initial weights and the order of the data.", ge=0, lt=2**63)
    deterministic: bool = setting(False, "Use only torch's deterministic algorithms, which may be slower.")
    deterministic_warn_only: bool = setting(False, "Warn instead of failing where torch has no deterministic one.")


@dataclass(frozen=True)
class Resumed:
    """From the newest checkpoint of the run that these settings resume."""

    step: int
    samples: int
    model: Mapping[str, Any] | None  # the fields of ModelConfig, if `model.from_pretrained` is not at hand
    tokenizer: str | None  # likewise, a folder


@dataclass(frozen=True)
class Config:
    job: JobSettings = field(default_factory=JobSettings)
    model: Model = field(default_factory=Model)
    training: Training = field(default_factory=Training)
    optimizer: Optimizer = field(default_factory=Optimizer)
    lr_scheduler: LRScheduler = field(default_factory=LRScheduler)
    balance: Balance = field(default_factory=Balance)
    parallelism: Parallelism = field(default_factory=Parallelism)
    activation_checkpoint: ActivationCheckpoint = field(default_factory=ActivationCheckpoint)
    compile: Compile = field(default_factory=Compile)
    lora: Lora = field(default_factory=Lora)
    quantize: Quantize = field(default_factory=Quantize)
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    validation: Validation = field(default_factory=Validation)
    metrics: Metrics = field(default_factory=Metrics)
    profiling: Profiling = field(default_factory=Profiling)
    comm: Comm = field(default_factory=Comm)
    debug: Debug = field(default_factory=Debug)
    # The dotted keys that the user gave, or a resumed run kept. A preset's values may be adapted to the ranks.
    given: frozenset[str] = field(default=frozenset(), compare=False)
    preset_keys: frozenset[str] = field(default=frozenset(), compare=False)
    resumed: Resumed | None = field(default=None, compare=False)

    def is_open(self, key: str) -> bool:
        """Whether nothing but its default gave the setting a value, so that a better one may be chosen."""
        return key not in self.given and key not in self.preset_keys


SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Config) if section.compare}
SETTINGS: dict[str, Field[Any]] = {
    f"{name}.{key.name}": key for name, section in SECTIONS.items() for key in fields(section) if key.metadata
}
