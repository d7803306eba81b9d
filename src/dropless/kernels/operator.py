"""Declare a function as an operator of `torch.ops.dropless`, which torch.compile treats as one opaque step."""

from collections.abc import Callable
from typing import Any

import torch


def operator(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """`fake` takes the same arguments and returns empty results of the right shapes.

    `torch.library.custom_op` does the same, but it imports the compiler at an operator's first call, which takes
    seconds, and it costs several times as much on each later one.
    """

    def declare(function: Callable[..., Any]) -> Any:
        name = f"dropless::{function.__name__}"
        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(name, schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(name, "default", _on_its_device(function))
        torch.library.register_fake(name, fake)
        return getattr(torch.ops.dropless, function.__name__).default

    return declare


def _on_its_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Kernels launch on the current GPU, which need not be the one that holds the first argument."""

    def run(first: torch.Tensor, *rest: Any) -> Any:
        if first.is_cuda and first.device.index != torch.cuda.current_device():
            with torch.cuda.device(first.device):
                return function(first, *rest)
        return function(first, *rest)

    return run
