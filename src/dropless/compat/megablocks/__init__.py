"""megablocks' dropless layer, with its names, parameters and losses, on dropless's kernels."""

from dropless.compat.megablocks.arguments import Arguments, from_megatron
from dropless.compat.megablocks.layer import dMoE
from dropless.compat.megablocks.losses import (
    batched_load_balancing_loss,
    batched_router_zloss,
    clear_load_balancing_loss,
    clear_router_zloss,
    get_load_balancing_loss,
    save_load_balancing_loss,
)
from dropless.compat.megablocks.mlp import act_fn, resolve_dtensor

__all__ = [
    "Arguments",
    "act_fn",
    "batched_load_balancing_loss",
    "batched_router_zloss",
    "clear_load_balancing_loss",
    "clear_router_zloss",
    "dMoE",
    "from_megatron",
    "get_load_balancing_loss",
    "resolve_dtensor",
    "save_load_balancing_loss",
]
