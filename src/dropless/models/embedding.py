"""The table of token embeddings, of which tensor-parallel ranks each hold some rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dropless.kernels.sums import add_rows_into
from dropless.params import Normal, Split, declare
from dropless.ranks import ALONE


class Embedding(nn.Embedding):
    def __init__(self, vocab_size: int, dim: int, pad_token_id: int | None, std: float) -> None:
        super().__init__(vocab_size, dim, pad_token_id)
        declare(self, "weight", Normal(std), split=Split(0))
        self.ranks = ALONE
        self.gradient_sum: Tensor | None = None  # takes the weight's gradient in place of autograd

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # There `normal_` imports the compiler, which takes seconds.
            super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        start, length, pad = self.ranks.first_token, len(self.weight), self.padding_idx
        padding_row = pad - start if pad is not None and start <= pad < start + length else None
        rows = input if self.ranks.tensor == 1 else (input - start).clamp(0, length - 1)
        if self.gradient_sum is None:
            x = F.embedding(rows, self.weight, padding_row)
        else:
            x = _LookUpAndSum.apply(self.weight, rows, padding_row, self.gradient_sum)
        if self.ranks.tensor == 1:
            return x
        return self.ranks.scatter_tokens(x.where((rows + start == input)[..., None], 0))


class _LookUpAndSum(torch.autograd.Function):
    """An embedding whose backward pass touches only the rows of `total` that were looked up."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, padding_row: int | None, total: Tensor) -> Tensor:
        ctx.rows, ctx.padding_row, ctx.total = rows.flatten(), padding_row, total
        return F.embedding(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        add_rows_into(ctx.total, ctx.rows, grad.flatten(0, -2), ctx.padding_row)
        return None, None, None, None
