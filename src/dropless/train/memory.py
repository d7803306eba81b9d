"""Memory, before and after the fact: how much to recompute by default, and what to change when it runs out."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import torch

from dropless.messages import DroplessError, is_out_of_memory
from dropless.models.config import ModelConfig
from dropless.models.sizes import count_active_parameters, count_parameters
from dropless.parallel import Layout
from dropless.train.config import Config

GIB = 2**30
_STATE_BYTES = 18  # for each parameter: the master, two moments and the gradient sum in fp32, and a 16-bit copy
_USABLE = 0.85  # the rest is for the loss, gathered weights and fragmentation


def least_recomputation(
    model: ModelConfig, layout: Layout, tokens: int, dtype: torch.dtype, capacity: int
) -> Literal["none", "selective", "full"]:
    """A rough choice for a microbatch of `tokens` on a GPU of `capacity` bytes. `dropless plan` is the careful one."""
    # A matrix of dim x n keeps about n values for each token; norms and residuals add a few times dim in each block.
    embeddings = model.vocab_size * model.dim * (1 if model.tie_embeddings else 2)
    values = (count_active_parameters(model) - embeddings) / model.dim + 6 * model.dim * model.n_layers
    activations = values * dtype.itemsize * tokens / (layout.tensor * layout.context * layout.pipeline)
    room = _USABLE * capacity - _state_bytes(model, layout)
    return "none" if activations < room else "selective" if 0.75 * activations < room else "full"


@contextlib.contextmanager
def advice_when_out_of_memory(config: Config, model: ModelConfig, layout: Layout) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise DroplessError(_advice(config, model, layout, str(error))) from error


def _state_bytes(model: ModelConfig, layout: Layout) -> float:
    return _STATE_BYTES * count_parameters(model) * layout.replicate / layout.world_size


def _advice(config: Config, model: ModelConfig, layout: Layout, cause: str) -> str:
    training = config.training
    changes, state = [], _state_bytes(model, layout)
    if (local := training.local_batch_size) > 1:
        smaller = next(size for size in range(local // 2, 0, -1) if local % size == 0)
        changes.append(
            f"--training.local_batch_size {smaller} --training.global_batch_size {training.global_batch_size}"
        )
    if config.activation_checkpoint.mode != "full":
        changes.append("--activation_checkpoint.mode full")
    changes.append(f"--training.loss_chunks {2 * (training.loss_chunks or 8)}")
    if config.compile.cuda_graph and layout.world_size == 1 and torch.cuda.is_available():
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
