"""Run a block: compiled or not, and with what it recomputes in the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from dropless.models.positions import AttentionInputs
from dropless.models.transformer import Block
from dropless.parallel.execution import Execution
from dropless.torch_private import SIZE_CHECK_OP

BlockRunner = Callable[[Block, Tensor, AttentionInputs], Tensor]

# Never recomputed: a second choice could break a tie the other way, and a second plan would stall the host again.
_ROUTING = {"dropless.choose_experts.default", "dropless.replay_choice.default", "dropless.plan_dispatch.default"}
# Nor are the compiler's checks of the dispatch sizes, whose conditions inductor cannot take as inputs in torch 2.11.
_ALWAYS_KEPT = _ROUTING | {SIZE_CHECK_OP}
_COMMUNICATION = {"dropless.reduce_scatter.default", "dropless.dispatch.default", "dropless.combine.default"}


def block_runner(execution: Execution, layer: int) -> BlockRunner:
    """Blocks of one kind share their compiled code."""
    run: BlockRunner = _keep_everything
    if execution.checkpointing == "selective" and execution.selective_option == "op":
        run = _keep_costly
    elif execution.checkpointing == "full" or (
        execution.checkpointing == "selective" and (layer + 1) % int(execution.selective_option) == 0
    ):
        run = _keep_routing
    if execution.compile:
        return torch.compile(run, fullgraph=True, dynamic=False, backend=execution.compile_backend)
    return run


def _keep_everything(block: Block, x: Tensor, inputs: AttentionInputs) -> Tensor:
    return block(x, inputs)


def _keep_costly(block: Block, x: Tensor, inputs: AttentionInputs) -> Tensor:
    return checkpoint(block, x, inputs, use_reentrant=False, preserve_rng_state=False, context_fn=_costly_contexts)


def _keep_routing(block: Block, x: Tensor, inputs: AttentionInputs) -> Tensor:
    return checkpoint(block, x, inputs, use_reentrant=False, preserve_rng_state=False, context_fn=_routing_contexts)


def _costly_contexts() -> Any:
    """Keep what is small for the time it takes: attention, what crossed ranks, and products that do not widen."""

    def policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = str(op)
        narrowing = name == "aten.mm.default" and args[1].shape[1] <= args[1].shape[0]
        narrowing |= name == "dropless.scaled_product.default" and args[1].shape[0] <= args[1].shape[1]
        return _keep(narrowing or "attention" in name or name in _COMMUNICATION or name in _ALWAYS_KEPT)

    return create_selective_checkpoint_contexts(policy)


def _routing_contexts() -> Any:
    return create_selective_checkpoint_contexts(lambda ctx, op, *args, **kwargs: _keep(str(op) in _ALWAYS_KEPT))


def _keep(keep: bool) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE
