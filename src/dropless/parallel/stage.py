"""The slice of the model's forward pass that a rank runs in one go: all of it, or one stage of a pipeline.

These modules only hold the model's own, whose names therefore never change. FSDP hooks onto them, outside the
compiled block.
"""

import abc
import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dropless.messages import DroplessError
from dropless.models.block import Block
from dropless.models.positions import AttentionInputs
from dropless.models.transformer import Slice, Transformer
from dropless.moe.adapters import Factors
from dropless.parallel.execution import Execution
from dropless.parallel.placing import held_ends
from dropless.parallel.recompute import block_runner
from dropless.parallel.sequence import LocalBatch, Microbatch

# From the labels' log-probabilities [B, S] and the microbatch's tensors to its summed loss.
Objective = Callable[[Tensor, dict[str, Tensor]], Tensor]


class Criterion(abc.ABC):
    """An objective that is a mean over other things than tokens, has figures to log, and serves validation too."""

    figures: tuple[str, ...]

    @abc.abstractmethod
    def prepare(self, model: Any, microbatches: Sequence[Microbatch]) -> None:
        """Before their passes through the `ParallelModel`, which this may use too."""

    @abc.abstractmethod
    def count(self, batch: Microbatch) -> Tensor:
        """How many of those things it holds."""

    @abc.abstractmethod
    def sums(self, log_probs: Tensor, batch: dict[str, Tensor]) -> Tensor:
        """Over the microbatch: of the loss, then of each figure."""


class BlockCall(nn.Module):
    """Calls a block as training does. Called by anyone else, the block is neither compiled nor recomputed."""

    def __init__(self, block: Block, how: Execution, layer: int, edited: bool) -> None:
        super().__init__()
        self.block = block
        self.run = block_runner(how, layer, edited)
        # After a frozen embedding, the first block would be compiled apart for an input that needs no gradient.
        self.wants_gradient = how.compile and any(isinstance(module, Factors) for module in block.modules())

    def forward(self, x: Tensor, inputs: AttentionInputs) -> Tensor:
        if self.wants_gradient and not x.requires_grad and torch.is_grad_enabled():
            x = x.detach().requires_grad_()
        self.block.runner = self.run
        try:
            return self.block(x, inputs)
        finally:
            self.block.runner = None


class Stage(nn.Module):
    """Takes tokens if it is first, else hidden states. Returns the loss times `scale` if it is last, else the same.

    Each call uses up the next of `batches`, as a pipeline schedule hands over only the activations.
    """

    model: Transformer

    def __init__(
        self,
        model: Transformer,
        layers: range,
        first: bool,
        last: bool,
        how: Execution,
        edited: bool = False,
    ) -> None:
        super().__init__()
        self.layers, self.first, self.last, self.config, self.ranks = layers, first, last, model.config, model.ranks
        self.loss_chunks, self.mtp_weight = how.loss_chunks, how.mtp_weight
        vars(self)["model"] = model  # not as a submodule, since FSDP must see only this stage's parameters
        blocks: Any = model.layers
        self.blocks = nn.ModuleList(BlockCall(blocks[str(layer)], how, layer, edited) for layer in layers)
        held = held_ends(model, first, last) | {"layers": False}
        self.ends = nn.ModuleList(module for name, module in model.named_children() if held.get(name, True))
        self.batches: deque[LocalBatch] = deque()
        self.scale: Tensor | None = None  # None in validation
        self.objective: Objective | Criterion | None = None  # None is cross-entropy
        self.figures: dict[str, Tensor] = {}  # this rank's terms of the step's means
        self.output_sum: Tensor | None = None  # takes the output weight's gradient, where FSDP does not own it
        # Called with a layer's number once the backward pass has left it.
        self.after_backward: Callable[[int], None] | None = None
        self.before_loss: Callable[[Tensor, Tensor], None] | None = None  # sees the final norm's output, and the labels

    def forward(self, x: Tensor) -> Tensor:
        batch = self.batches.popleft()
        blocks = [functools.partial(self._block, *pair) for pair in zip(self.layers, self.blocks, strict=True)]
        head = functools.partial(self._loss, batch) if self.last else None
        if self.last and (depth := self.config.mtp_layers):
            blocks, head = blocks[:-depth], functools.partial(self._loss_and_ahead, batch, blocks[-depth:])
        return self.model(x, part=Slice(self.first, blocks, batch.inputs, head)).contiguous()

    def _block(self, layer: int, block: nn.Module, x: Tensor, inputs: AttentionInputs) -> Tensor:
        if self.after_backward is not None and x.requires_grad:
            x.register_hook(lambda _, tell=self.after_backward: tell(layer))
        return block(x, inputs)

    def _loss_and_ahead(self, batch: LocalBatch, blocks: Sequence[Callable[..., Tensor]], x: Tensor) -> Tensor:
        """The loss, with multi-token prediction's gradient too. FSDP expects these blocks in validation also."""
        loss, weight, options = self._loss(batch, x), self.mtp_weight, {"chunks": self.loss_chunks}
        for block, ahead in zip(blocks, batch.ahead, strict=True):
            x = self.model.look_ahead(block, x, ahead.tokens, batch.inputs._replace(token_mask=ahead.token_mask))
            if self.scale is None:
                continue
            scale = self.scale * ((weight or 1) / len(blocks))
            with torch.set_grad_enabled(weight > 0):
                term = self.model.cross_entropy(x, ahead.labels, scale, gradient_sum=self.output_sum, **options)
            self.figures["mtp_loss"] += term.detach() / (weight or 1)
            loss = loss + (term - term.detach() if weight else (x * 0).sum())
        return loss

    def _loss(self, batch: LocalBatch, x: Tensor) -> Tensor:
        if self.before_loss is not None:
            self.before_loss(x, batch.labels)
        options = {"chunks": self.loss_chunks, "gradient_sum": self.output_sum}
        if self.objective is None:
            return self.model.cross_entropy(x, batch.labels, scale=self.scale, **options)
        log_probs = self.ranks.gather_context(self.model.label_log_probs(x, batch.labels, **options))
        arguments = log_probs[:, : batch.whole.tokens.shape[1]].contiguous(), batch.whole.as_dict()
        # Every rank that shares these sequences computes the same loss, and the ranks' losses add up.
        share = (1 if self.scale is None else self.scale) / (self.ranks.tensor * self.ranks.context)
        if isinstance(self.objective, Criterion):
            loss, *figures = self.objective.sums(*arguments).float() * share
            for name, figure in zip(self.objective.figures, figures, strict=True) if self.scale is not None else ():
                self.figures[name] += figure.detach()
            return loss.clone()
        loss = self.objective(*arguments)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or (self.scale is not None and not loss.requires_grad):
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.80}"
            raise DroplessError(
                f"The objective returned {found}; it must return the microbatch's summed loss, as a tensor of one "
                "element that is differentiable in the log-probabilities."
            )
        return loss.float().reshape(()) * share
