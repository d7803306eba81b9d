"""Make a whole model in one process."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dropless.models.config import ModelConfig
from dropless.models.initial import initial_values
from dropless.models.transformer import Transformer


def build_model(
    config: ModelConfig, *, seed: int = 0, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Transformer:
    """A model with the initial values that every layout gets from this seed."""
    return model_from(config, functools.partial(initial_values, config, seed, device=device), device, dtype).train()


def model_from(
    config: ModelConfig,
    values: Callable[[str, tuple[int, ...]], Tensor],
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Transformer:
    """A model whose state is `values(name, shape)`, asked for one tensor at a time.

    It is in eval mode, as transformers' are after loading: no balancing term joins its gradients until `train()`.
    """
    with torch.device("meta"):
        model = Transformer(config)
    model.to(dtype).to_empty(device=device)
    for name, tensor in model.state_dict().items():
        tensor.copy_(values(name, tuple(tensor.shape)))
    return model.eval()
