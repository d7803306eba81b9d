"""The mixture-of-experts layer and its parts."""

from dropless.moe.balance import LayerBalance, scale_balancing_losses, update_balance
from dropless.moe.experts import Experts, FeedForward
from dropless.moe.layer import MoE
from dropless.moe.router import Router

__all__ = ["Experts", "FeedForward", "LayerBalance", "MoE", "Router", "scale_balancing_losses", "update_balance"]
