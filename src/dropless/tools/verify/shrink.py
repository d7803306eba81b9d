"""A smaller job that meets the layout as the real one does.

Heads, key heads, experts, stages and every kind of layer stay. A size that a degree does not divide keeps its
remainder.
"""

import dataclasses
import math
from dataclasses import replace

from dropless.models.config import ModelConfig
from dropless.models.huggingface.sites import folded
from dropless.models.sizes import count_parameters, parameter_names
from dropless.models.tuning import tuned, tuning_of
from dropless.parallel import Layout
from dropless.train.job import Job, quantizable_modules
from dropless.train.settings import with_settings


def shrink(job: Job, most_parameters: int, longest_sequence: int) -> Job:
    model, layout, training = job.model, job.layout, job.config.training
    if count_parameters(model) > most_parameters:
        model, layout = _fewest_layers(model, layout)
        tuning = tuning_of(model)  # The layers that had adapters may be gone, so all that are left get them.
        model = tuned(model, replace(tuning, adapted=folded(tuning.adapted, ())))
    while count_parameters(model) > most_parameters and (narrower := _narrower(model, layout)):
        model = narrower
    # With random weights a larger scale makes attention nearly one-hot, which magnifies every rounding.
    model = replace(model, attention_scale=min(model.attention_scale, model.qk_dim**-0.5))
    if job.config.quantize.recipe is not None:
        model = _with_small_branches(model)

    length = _at_most(longest_sequence, training.seq_len, 1, math.lcm(2, layout.tensor) * layout.context)
    if length < training.seq_len:  # Let chunks, windows and spans still end inside a sequence, if they did.
        spans = {name: getattr(model, name) for name in ("attention_chunk", "sliding_window", "temperature_span")}
        ending = {name: min(span, length // 3 + 1) for name, span in spans.items() if span < training.seq_len}
        model = replace(model, **ending)  # type: ignore[arg-type]
    local_batch = min(training.local_batch_size, 2)
    if layout.pipeline > 1:
        size = layout.pipeline_microbatch_size
        microbatches = min(training.local_batch_size // size, 2 * len(layout.stages(model.n_layers)))
        layout = replace(layout, pipeline_microbatch_size=min(size, 2))
        local_batch = microbatches * layout.pipeline_microbatch_size
    sizes = {
        "training.seq_len": length,
        "training.local_batch_size": local_batch,
        "training.global_batch_size": local_batch * min(job.microbatches, 2) * layout.data_size,
    }

    names = parameter_names(model, job.edit)
    frozen = tuple(name for name in names if name in job.execution.freeze)
    if len(frozen) == len(names):  # What was trained lay in layers that are gone, so train the last that is left.
        frozen = tuple(name for name in frozen if not name.startswith(f"layers.{model.n_layers - 1}."))
    execution = replace(job.execution, freeze=frozen, loss_chunks=job.execution.loss_chunks or 2)
    config = with_settings(job.config, sizes)
    if not quantizable_modules(config.quantize, model):  # Likewise, so convert the layers that are left.
        config = with_settings(config, {"quantize.include": (), "quantize.exclude": ()})
    return replace(job, config=config, model=model, layout=layout, execution=execution)


def describe_shrinking(asked: Job, job: Job) -> str:
    before, after = (dataclasses.asdict(each.model) for each in (asked, job))
    changes = ", ".join(f"{name} {after[name]}" for name in after if after[name] != before[name])
    shrunk = f", shrunk from {count_parameters(asked.model):,} ({changes})" if changes else ""
    training = job.config.training
    return (
        f"Model: {count_parameters(job.model):,} random parameters{shrunk}\n"
        f"Batch: {training.global_batch_size} sequences of {training.seq_len} random tokens"
    )


def _with_small_branches(model: ModelConfig) -> ModelConfig:
    """Let the embedding outweigh what the blocks add to it, as it does at the start in most models.

    Otherwise each block reads mostly the rounded products of those before it, and their errors pile up past what 8 bits
    are allowed. A tied embedding starts small, and a norm after a branch brings it to size 1 however small it was.
    """
    embedding = model.embedding_scale * (model.dim**-0.5 if model.tie_embeddings else 1)
    limit = min(embedding, 1) / (1 if model.norm_place == "before" else 16)
    return replace(model, residual_scale=min(model.residual_scale, limit))


def _fewest_layers(model: ModelConfig, layout: Layout) -> tuple[ModelConfig, Layout]:
    stages = len(layout.stages(model.n_layers))
    ends = min(layout.first_stage_less_layers, 1), min(layout.last_stage_less_layers, 1)
    for count in range(max(stages + sum(ends) * (stages > 1), 2), model.n_layers):
        fewer = replace(model, n_layers=count, n_dense_layers=min(model.n_dense_layers, 1))
        per_stage = -(-(count + sum(ends)) // stages)
        if set(fewer.layers) == set(model.layers) and -(-(count + sum(ends)) // per_stage) == stages:
            dealing = {"first_stage_less_layers": ends[0], "last_stage_less_layers": ends[1]}
            return fewer, replace(layout, layers_per_stage=per_stage, **dealing)  # type: ignore[arg-type]
    return model, layout


def _narrower(model: ModelConfig, layout: Layout) -> ModelConfig | None:
    """The model with its largest width about halved, if any can be. Parts stay multiples of an 8-bit block, 32."""
    degrees = {"vocab_size": layout.tensor, "hidden_dim": layout.tensor, "expert_dim": layout.expert_tensor}
    heads = ["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
    if not model.kv_lora_rank:
        model, heads = replace(model, head_dim=model.qk_dim), ["head_dim"]  # so that it does not follow `dim`
    heads += ["linear_key_dim", "linear_value_dim", "expert_latent_dim"]
    widths = {name: getattr(model, name) for name in ("dim", "shared_expert_dim", "window_head_dim", *degrees, *heads)}
    for name, size in sorted(widths.items(), key=lambda item: -item[1]):
        sizes = {name: _at_most(size // 2, size, 32, degrees.get(name, 1))}
        if name == "vocab_size" and model.pad_token_id is not None:
            sizes["pad_token_id"] = min(model.pad_token_id, sizes[name] - 1)
        if count_parameters(narrower := replace(model, **sizes)) < count_parameters(model):  # type: ignore[arg-type]
            return narrower
    return None


def _at_most(limit: int, size: int, block: int, degree: int) -> int:
    """`size` cut to about `limit`: whole blocks, at least one for each of `degree` ranks, and the same remainder."""
    unit = block * degree
    return min(size, max(limit // unit, 1) * unit + size % degree)
