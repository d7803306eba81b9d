"""A module whose buffers follow it between devices but keep their types."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn


class ExactBuffers(nn.Module):
    """In bf16 a bias near 1 could not move by 0.001, and 40,961 tokens would equal 40,959."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, *args, **kwargs)
        for name, old in before.items():
            new = getattr(self, name)
            if old.is_meta and not new.is_meta:
                # `to_empty`: a checkpoint may follow, but it does not hold the running counts.
                setattr(self, name, new.to(old.dtype).fill_(self.initial_value(name)))
            elif new.dtype != old.dtype:
                setattr(self, name, old.to(new.device))
        return self

    def initial_value(self, buffer: str) -> int:
        return 0
