"""The part of the model that a rank runs in one go: all of it, or one stage of a pipeline.

These modules only call the model's own, whose names therefore never change. FSDP hooks onto them, outside the
compiled block.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dropless.models.positions import AttentionInputs
from dropless.models.transformer import Block, Transformer
from dropless.parallel.context import LocalBatch
from dropless.parallel.execution import Execution
from dropless.parallel.mesh import Axis
from dropless.parallel.recompute import BlockRunner, block_runner
from dropless.parallel.shards import even_run
from dropless.parallel.tensor import combine_lse, scatter_tokens


class BlockCall(nn.Module):
    def __init__(self, block: Block, run: BlockRunner) -> None:
        super().__init__()
        self.block, self.run = block, run

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        return self.run(self.block, x, inputs)


class Stage(nn.Module):
    """Takes tokens if it is first, else hidden states. Returns the loss times `scale` if it is last, else the same.

    Each call uses up the next of `batches`, as a pipeline schedule hands over only the activations.
    """

    def __init__(self, model: Transformer, layers: range, first: bool, last: bool, tensor: Axis, how: Execution):
        super().__init__()
        self.layers, self.first, self.last, self.tensor, self.config = layers, first, last, tensor, model.config
        self.vocabulary = even_run(model.config.vocab_size, tensor.size, tensor.rank)
        self.embedding = model.embedding if first or (last and model.output is None) else None
        self.blocks = nn.ModuleList(BlockCall(_block(model, layer), block_runner(how, layer)) for layer in layers)
        self.norm: nn.Module | None = model.norm if last else None
        self.output: nn.Module | None = model.output if last else None
        self.loss = functools.partial(
            model.loss,
            chunks=how.loss_chunks,
            first_row=self.vocabulary.start,
            combine_lse=functools.partial(combine_lse, group=tensor.name) if tensor.size > 1 else None,
        )
        self.batches: deque[LocalBatch] = deque()
        self.scale: Tensor | None = None
        # fp32 sums that take these two gradients directly, where FSDP does not own the weights.
        self.embedding_sum: Tensor | None = None
        self.output_sum: Tensor | None = None
        # Called with a layer's number once the backward pass has left it.
        self.after_backward: Callable[[int], None] | None = None

    def forward(self, x: Tensor) -> Tensor:
        batch = self.batches.popleft()
        if self.first:
            x = self._embed(x)
        for layer, block in zip(self.layers, self.blocks, strict=True):
            if self.after_backward is not None and x.requires_grad:
                x.register_hook(lambda _, layer=layer, tell=self.after_backward: tell(layer))
            x = block(x, batch.inputs)
        if self.last:
            return self.loss(x, batch.labels, scale=self.scale, gradient_sum=self.output_sum)
        return x.contiguous()

    def _embed(self, tokens: Tensor) -> Tensor:
        assert self.embedding is not None
        start, length, _ = self.vocabulary
        pad = self.config.pad_token_id
        padding_row = pad - start if pad is not None and start <= pad < start + length else None
        rows = tokens if self.tensor.size == 1 else (tokens - start).clamp(0, length - 1)
        if self.embedding_sum is None:
            x = F.embedding(rows, self.embedding.weight, padding_row)
        else:
            x = _LookUpAndSum.apply(self.embedding.weight, rows, padding_row, self.embedding_sum)
        if self.tensor.size == 1:
            return x
        return scatter_tokens(x.where((rows + start == tokens)[..., None], 0), self.tensor.size, self.tensor.name)


class _LookUpAndSum(torch.autograd.Function):
    """An embedding whose backward pass touches only the rows of `total` that were looked up."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, padding_row: int | None, total: Tensor) -> Tensor:
        ctx.rows, ctx.padding_row, ctx.total = rows.flatten(), padding_row, total
        return F.embedding(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        grad = grad.flatten(0, -2).float()
        if ctx.padding_row is not None:
            grad = grad.where((ctx.rows != ctx.padding_row)[:, None], 0)
        # A row's whole gradient lands on its first place in `ordered` and its other places get zeros, so the order
        # of the atomic additions below cannot change a bit.
        ordered = ctx.rows.sort().values
        places = torch.searchsorted(ordered, ctx.rows)
        ctx.total.index_add_(0, ordered, torch.ops.aten.embedding_dense_backward(grad, places, len(places), -1, False))
        return None, None, None, None


def _block(model: Transformer, layer: int) -> Block:
    block = model.layers[str(layer)]
    assert isinstance(block, Block)
    return block
