"""`dropless eval`: a model's loss and accuracy on a data set, in any layout."""

import contextlib
import dataclasses
import json
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dropless.data import Validation
from dropless.data.opening import open_validation
from dropless.kernels.cross_entropy import IGNORED, default_chunks
from dropless.messages import DroplessError
from dropless.models.sizes import parameter_names
from dropless.models.tuning import tuned, tuning_of
from dropless.parallel import ParallelModel
from dropless.train.build import build_model, initialize
from dropless.train.checkpoint.base import RunWeights
from dropless.train.checkpoint.opening import Source, with_weights
from dropless.train.cluster.agreement import on_every_rank, on_first_rank, rank, world_size
from dropless.train.cluster.launch import local_device
from dropless.train.inputs import job_reader, job_tokenizer, validation_loss
from dropless.train.job import Job, resolve
from dropless.train.job.defaults import LONGEST_SEQ_LEN
from dropless.train.job.tuning import packed_for_inference, uses_lora
from dropless.train.load import as_run
from dropless.train.settings import with_given, with_settings
from dropless.train.settings.config import Config, Resumed
from dropless.train.settings.stored import read_settings, run_config_file

_READING = ("training.text_column", "training.template_date", "training.drop_unwritten")


def print_evaluation(config: Config, best: bool = False, base: str | None = None) -> None:
    figures = evaluate(config, best, base)
    if rank() == 0:
        print(json.dumps(figures), flush=True)


def evaluate(config: Config, best: bool = False, base: str | None = None) -> dict[str, Any]:
    """Of `model.from_pretrained`, which may be a run, on `validation.dataset`. Call it on every rank."""
    if config.training.objective == "dpo":
        raise DroplessError("eval scores text and conversations, not DPO's pairs. For those, set validation.enable.")
    any_length = config.is_open("training.seq_len") and config.is_open("validation.seq_len")
    if (run := as_run(path := str(config.model.from_pretrained))) is None:
        if best or base:
            raise DroplessError(f"--best and --base are for a run, and {path} is none.")
        return _figures(config, None, any_length)
    if uses_lora(config):
        raise DroplessError(f"{path} is a run, which has its own adapters or none. Leave out the settings in [lora].")

    def of_checkpoint(source: Source) -> dict[str, Any]:
        source.check_edit(None, "Evaluate it through dropless.load_model.")
        with source.description() as description:
            own = {key: value for key, value in _reading_of(source).items() if config.is_open(key)}
            settings = with_given(config, own | {"model.from_pretrained": str(description)})
            saved = Resumed(0, 0, source.manifest.model, None)
            return _figures(dataclasses.replace(settings, resumed=saved), RunWeights(source, base), any_length)

    # The run may be saving, and all ranks must take the same checkpoint.
    folder = on_first_rank(lambda: with_weights(run, lambda source: source.folder, best)) if world_size() > 1 else run
    return with_weights(folder, of_checkpoint, best)


def _reading_of(source: Source) -> dict[str, Any]:
    """The settings with which its run read validation data. A stream of text says nothing of how to pack replies."""
    data, file = source.manifest.data, run_config_file(source.folder.absolute().parent.parent)
    values = {key: value for key, value in (read_settings(file) if file else {}).items() if key in _READING}
    if data.get("training.packing") == "whole" or data.get("chat template"):
        values["training.packing"] = data["training.packing"]
        values["model.attention_mask"] = source.manifest.model["attention_mask"]
    return values | {key: data[key] for key in data.keys() & {"training.seq_len"}}


def _figures(config: Config, weights: RunWeights | None, any_length: bool) -> dict[str, Any]:
    job = _job(config, weights)
    training, settings = job.config.training, job.config.validation
    corpora = Validation(settings.dataset, settings.dataset_path).corpora(job_reader(job, job_tokenizer(job)))
    chats, length = [corpus for corpus in corpora if corpus.holds_chat("validation")], settings.seq_len
    if any_length and training.packing != "stream":  # Samples grow to hold the longest conversation.
        for trial in open_validation(chats, max(length, LONGEST_SEQ_LEN), "whole", training.data_format).streams:
            with contextlib.closing(trial):
                length = max(length, min(trial.totals.longest - 1, LONGEST_SEQ_LEN))
    packed = training.packing == "whole" or chats
    if any_length and not packed and len(corpora) == 1:  # A text that is shorter than a sample becomes one.
        with contextlib.closing(open_validation(corpora, 1, "stream", training.data_format).streams[0]) as by_token:
            length = by_token.count(length)
    # One more sample changes their order, so with validation.steps there is none, as in a run's validation.
    data = open_validation(corpora, length, training.packing, training.data_format, padded=settings.steps == -1)
    try:
        if packed and config.model.attention_mask is None:
            job = dataclasses.replace(job, model=dataclasses.replace(job.model, attention_mask="document"))
        model = build_model(job, local_device())
        if weights is None:
            on_every_rank(lambda: initialize(job, model))
        else:
            on_every_rank(lambda: model.load(lambda name, box: weights.read(name, model.params[name].shape, box)))
        counts = _count_hits(model)
        loss = validation_loss(job, data, model)
    finally:
        for stream in data.streams:
            stream.close()
    hits, tokens = model.mesh.world.sum_(counts).tolist()
    if not math.isfinite(loss):
        raise DroplessError(f"The loss is {loss} on the {tokens:,} predicted tokens of {settings.dataset}.")
    perplexity = math.exp(loss) if loss < 700 else None
    return {"loss": loss, "perplexity": perplexity, "accuracy": hits / tokens, "tokens": tokens}


def _job(config: Config, weights: RunWeights | None) -> Job:
    """With everything frozen, so that no gradient takes memory. One pass would not repay compiling."""
    values: dict[str, Any] = {"validation.enable": True, "compile.enable": bool(config.compile.enable)}
    if "training.local_batch_size" in config.given and config.is_open("validation.local_batch_size"):
        values["validation.local_batch_size"] = config.training.local_batch_size
    values |= {"lr_scheduler.warmup_steps": 0} | ({} if uses_lora(config) else {"quantize.frozen": None})
    job = resolve(with_settings(config, values), world_size())
    model = job.model if weights is None else tuned(job.model, tuning_of(weights.config))
    if not uses_lora(config) and (weights is None or config.quantize.frozen):
        model = packed_for_inference(config, model)
    execution = dataclasses.replace(job.execution, freeze=tuple(parameter_names(model)), cuda_graph=False)
    return dataclasses.replace(job, model=model, execution=execution)


def _count_hits(model: ParallelModel) -> Tensor:
    """From now on, this rank's count of labels that were the likeliest token, and of all labels."""
    counts, tensor = torch.zeros(2, dtype=torch.int64, device=model.device), model.mesh.tensor
    whole, vocab_size = model.module, model.config.vocab_size

    def count(x: Tensor, labels: Tensor) -> None:
        x, labels = whole.ranks.gather_tokens(x)[labels != IGNORED], labels[labels != IGNORED]
        chunks = default_chunks(len(x), vocab_size, x.device.type)
        for rows, wanted in zip(x.chunk(chunks), labels.chunk(chunks), strict=True):
            own, token = whole.logits(rows).max(-1)
            if tensor.group is not None:  # Each rank has a part of the vocabulary. Of equals, the first wins.
                dist.all_reduce(most := own.float().clone(), dist.ReduceOp.MAX, tensor.group)
                token = (token + whole.ranks.first_token).where(own == most, vocab_size)
                dist.all_reduce(token, dist.ReduceOp.MIN, tensor.group)
            if tensor.rank == 0:
                counts[0] += (token == wanted).sum()
                counts[1] += len(wanted)

    for stage in model.stages:
        stage.before_loss = count
    return counts
