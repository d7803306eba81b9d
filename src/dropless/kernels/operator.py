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
        torch.library.impl(name, "default", function)
        torch.library.register_fake(name, fake)
        return getattr(torch.ops.dropless, function.__name__).default

    return declare
