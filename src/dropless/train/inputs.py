"""What a job trains on: its tokenizer and data, and each rank's share of a batch."""

import torch

from dropless.data import Batch, Tokenizer, TrainingData, Validation, ValidationData, load_tokenizer, open_data
from dropless.messages import notice
from dropless.parallel import Microbatch, ParallelModel
from dropless.train.job import Job, resolve
from dropless.train.settings import with_settings


def job_tokenizer(job: Job) -> Tokenizer:
    model = job.config.model
    if model.hf_assets_path is None and model.from_pretrained is not None:
        return load_tokenizer(model.from_pretrained, optional=True)
    return load_tokenizer(model.hf_assets_path)


def with_room_for(tokenizer: Tokenizer, job: Job) -> Job:
    """A flavour whose vocabulary is too small for the tokenizer grows, unless the user has set its size."""
    named = job.config.model
    if tokenizer.vocab_size <= job.model.vocab_size or named.from_pretrained or "vocab_size" in named.overrides:
        return job
    notice(
        f"model.vocab_size grows from the flavour's {job.model.vocab_size} to the tokenizer's {tokenizer.vocab_size}."
    )
    return resolve(with_settings(job.config, {"model.vocab_size": tokenizer.vocab_size}), job.layout.world_size)


def job_data(job: Job, tokenizer: Tokenizer) -> TrainingData:
    training, validation = job.config.training, job.config.validation
    held_out = Validation(validation.dataset, validation.dataset_path, validation.seq_len)
    return open_data(
        training.dataset,
        tokenizer,
        seq_len=training.seq_len,
        vocab_size=job.model.vocab_size,
        seed=job.config.debug.seed,
        dataset_path=training.dataset_path,
        text_column=training.text_column,
        document_masks=job.model.attention_mask == "document",
        validation=held_out if validation.enable else None,
    )


def step_microbatches(job: Job, data: TrainingData, first_sample: int, model: ParallelModel) -> list[Microbatch]:
    """This rank's share of the global batch that starts at `first_sample`."""
    size = job.config.training.local_batch_size
    first = first_sample + model.data_rank * job.microbatches * size
    starts = range(first, first + job.microbatches * size, size)
    return [_microbatch(job, data.batch(range(start, start + size)), model.device) for start in starts]


def validation_loss(job: Job, data: ValidationData, model: ParallelModel) -> float:
    """Mean cross-entropy per predicted token. Every rank runs as many batches, the last ones padded."""
    settings = job.config.validation
    size, stride = settings.local_batch_size, settings.local_batch_size * model.data_size
    samples = data.count(None if settings.steps == -1 else settings.steps * stride)
    totals = torch.zeros(2, dtype=torch.float64, device=model.device)
    for first in range(0, samples, stride):
        start = first + model.data_rank * size
        loss, tokens = model.evaluate([_microbatch(job, data.batch(range(start, start + size)), model.device)])
        totals[0] += loss
        totals[1] += tokens
    return (totals[0] / totals[1]).item()


def _microbatch(job: Job, batch: Batch, device: torch.device) -> Microbatch:
    if device.type == "cuda":  # so that the copy to the GPU does not block the host
        batch = Batch(*(tensor.pin_memory() for tensor in (batch.tokens, batch.labels, batch.document_ids)))
    document_ids = batch.document_ids if job.model.attention_mask == "document" else None
    return Microbatch(batch.tokens, batch.labels, document_ids=document_ids)
