"""megablocks' balancing losses. Its interface is two process-wide lists that layers fill and the user clears."""

import torch
from torch import Tensor

from dropless.compat.megablocks.arguments import Arguments
from dropless.messages import DroplessError, notice

_loads: list[tuple[Tensor, Tensor]] = []  # for each call of a layer: tokens per expert [E], scores [T, E]
_router_logits: list[Tensor] = []


def save_load_balancing_loss(loss: tuple[Tensor, Tensor]) -> None:
    _loads.append(loss)


def get_load_balancing_loss() -> list[tuple[Tensor, Tensor]]:
    return _loads


def clear_load_balancing_loss() -> None:
    _loads.clear()


def layer_loss(tokens_per_expert: Tensor, scores: Tensor, top_k: int) -> Tensor:
    """The Switch Transformer's loss for one layer, in fp32: 1 when the load is even, and 0 with no tokens."""
    tokens, experts = max(len(scores), 1), scores.shape[1]
    return (tokens_per_expert.float() * scores.float().sum(0)).sum() * (experts / (tokens * tokens * top_k))


def batched_load_balancing_loss(args: Arguments) -> Tensor | float:
    """This pipeline stage's share of the weighted mean over the layers."""
    if args.moe_loss_weight == 0:
        return 0.0
    expected = args.num_layers_per_virtual_pipeline_stage or args.num_layers // args.pipeline_model_parallel_size
    if len(_loads) != expected:
        raise DroplessError(
            f"{len(_loads)} layers have saved a load, but num_layers ({args.num_layers}) and the pipeline settings "
            f"make {expected}. Call clear_load_balancing_loss() before each forward pass, in training mode."
        )
    total = torch.stack([layer_loss(counts, scores, args.moe_top_k) for counts, scores in _loads]).sum()
    total = total * (args.moe_loss_weight / args.num_layers)
    return total if args.moe_lbl_in_fp32 else total.to(_loads[0][1].dtype)


def save_router_logits(logits: Tensor) -> None:
    _router_logits.append(logits)


def clear_router_zloss() -> None:
    _router_logits.clear()


def batched_router_zloss(args: Arguments) -> Tensor | float:
    """The weighted z-loss of each router that has run since the list was cleared: [routers]."""
    if args.moe_zloss_weight == 0:
        notice("batched_router_zloss() is 0, because moe_zloss_weight is 0.")
        return 0.0
    if not _router_logits:
        raise DroplessError("No router has saved its logits: run a dMoE built with moe_zloss_weight > 0 first.")
    losses = [logits.float().logsumexp(1).square().sum() / max(len(logits), 1) for logits in _router_logits]
    weighted = args.moe_zloss_weight * torch.stack(losses)
    return weighted if args.moe_zloss_in_fp32 else weighted.to(_router_logits[0].dtype)
