"""Say which settings would make a run fit: before a fine-tune reads any weight, and when memory has run out."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from dropless.messages import DroplessError, is_out_of_memory, notice
from dropless.models.tuning import tuning_of
from dropless.train.cluster import ranks
from dropless.train.job import Job, resolve
from dropless.train.job.tuning import uses_lora
from dropless.train.plan.choices import KEYS, as_flags
from dropless.train.plan.gpus import GIB, Gpu, smallest_gpu
from dropless.train.plan.memory import state_bytes
from dropless.train.plan.search import Estimate
from dropless.train.plan.setup import Setup
from dropless.train.plan.weights import spare_slots_bytes
from dropless.train.settings import with_given
from dropless.train.settings.config import Config

OFFLOAD = {"optimizer.offload": True}


def check_fit(job: Job) -> None:
    """An estimate can be wrong, so a run is refused only if it is over with no margin added."""
    is_lora, cards = bool(tuning_of(job.model).rank), ranks.cards(job.layout.world_size)
    if not cards or job.edit is not None or not (is_lora or job.config.model.from_pretrained):
        return
    gpu = smallest_gpu(cards)
    estimate = Estimate(Setup.of(job, gpu.domain), gpu)
    if estimate.fits:
        return
    flags = flags_that_fit(job, gpu)
    advice = f"It would fit with {' '.join(flags)}." if flags else "`dropless plan` says how many GPUs it needs."
    figures = f"about {estimate.needed / GIB:,.1f} GiB, and the {gpu.name} has {gpu.memory:,.1f}. {advice}"
    if (estimate.memory.total if is_lora else state_bytes(estimate.setup)) > gpu.memory * GIB:
        raise DroplessError(f"This run does not fit: it needs {figures}")
    notice(f"This run may run out of memory: it needs {figures}")


def may_offload(config: Config) -> bool:
    """Whether a job that does not fit takes `OFFLOAD` by itself."""
    return uses_lora(config) and config.optimizer.offload is None and config.optimizer.name in ("Adam", "AdamW")


def flags_that_fit(job: Job, gpu: Gpu) -> list[str]:
    """The fewest and mildest changes, in this layout. Nothing if there are none."""
    config, layout = job.config, job.layout
    lean: dict[str, Any] = {KEYS["checkpointing"]: "full"} if job.execution.checkpointing != "full" else {}
    if layout.pipeline == 1 and config.training.local_batch_size > 1:
        lean |= {KEYS["local_batch"]: 1, KEYS["global_batch"]: config.training.global_batch_size}
    for changes in _ever_smaller(config):
        offload = OFFLOAD if may_offload(with_given(config, changes)) else {}
        try:
            smaller = resolve(with_given(config, lean | offload | changes), layout.world_size)
        except DroplessError:
            continue
        if Estimate(Setup.of(smaller, gpu.domain), gpu).fits:
            given = any(key in config.given for key in lean)
            return as_flags((lean if given or not changes else {}) | changes) or as_flags(offload)
    return []


def _ever_smaller(config: Config) -> Iterator[dict[str, Any]]:
    """Each adds to those before it."""
    lora, seq_len = config.lora, config.training.seq_len
    steps: list[dict[str, Any]] = [{}] if lora.rank else [{"lora.rank": 16}]
    if config.optimizer.offload is False and lora.rank:
        steps.append(OFFLOAD)
    if config.quantize.frozen not in ("nf4", "mxfp4"):
        steps.append({"quantize.frozen": "nf4"})
    if not lora.from_pretrained:
        steps += [{"lora.rank": rank} for rank in (8, 4) if rank < (lora.rank or 16)]
        steps.append({"lora.targets": "attention"})
    steps += [{"training.seq_len": length} for length in (8192, 4096, 2048, 1024) if length < seq_len]
    return itertools.accumulate(steps, dict.__or__)


@contextlib.contextmanager
def advice_when_out_of_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DroplessError(_advice(job, str(error))) from error


def _advice(job: Job, cause: str) -> str:
    config, training = job.config, job.config.training
    changes, state = [], state_bytes(setup := Setup.of(job))
    if (local := training.local_batch_size) > 1:
        smaller = next(size for size in range(local // 2, 0, -1) if local % size == 0)
        changes.append(
            f"--training.local_batch_size {smaller} --training.global_batch_size {training.global_batch_size}"
        )
    if config.activation_checkpoint.mode != "full":
        changes.append("--activation_checkpoint.mode full")
    changes.append(f"--training.loss_chunks {2 * (training.loss_chunks or 8)}")
    if config.lora.rank and not config.optimizer.offload:
        changes.append("--optimizer.offload")
    if spare_slots_bytes(setup) and (torch.cuda.is_available() or job.execution.even_load):
        changes.append("--parallelism.even_load false")
    if job.execution.cuda_graph and torch.cuda.is_available():
        changes.append("--compile.cuda_graph false")
    if config.validation.enable and config.validation.local_batch_size > 1:
        changes.append("--validation.local_batch_size 1, if it happened in validation")
    changes.append(f"more ranks: weights and optimizer state take about {state / GIB:,.1f} GiB on each of these")
    first_sentences = ". ".join(cause.strip().partition("\n")[0].split(". ")[:3])
    return "\n".join(
        [
            f"Out of memory ({first_sentences or 'on the host'}).",
            "These use less and train the same model:",
            *(f"  {change}" for change in changes),
            "`dropless plan`, with the same arguments and --world-size N, lists the layouts that fit.",
        ]
    )
