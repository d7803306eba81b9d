"""Recognises other libraries' activation functions as ones that the fused kernels have."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F


def fused_activation(function: Callable[..., Any]) -> str | None:
    """The kernels' name for a function, partial or module of torch's, or None if they do not have it."""
    options: dict[str, Any] = {}
    if isinstance(function, functools.partial) and not function.args:
        options, function = function.keywords, function.func
    if function is F.silu or type(function) is nn.SiLU:
        return "silu"
    if function is F.relu or function is torch.relu or type(function) is nn.ReLU:
        return "relu"
    if function is F.gelu or type(function) is nn.GELU:
        approximate = function.approximate if isinstance(function, nn.GELU) else options.get("approximate", "none")
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return None
