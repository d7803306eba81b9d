"""The settings of a `dMoE`. Names, order and defaults are megablocks 0.10's."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dropless.messages import DroplessError


def _default_device() -> int | torch.device:
    return torch.cuda.current_device() if torch.cuda.is_available() else torch.device("cpu")


_SMALL_NORMAL = partial(torch.nn.init.normal_, mean=0.0, std=0.02)
_TANH_GELU = partial(torch.nn.functional.gelu, approximate="tanh")


@dataclass
class Arguments:
    hidden_size: int = 1024
    ffn_hidden_size: int = 4096
    num_layers: int = 1
    bias: bool = True
    return_bias: bool = True
    activation_fn: Callable[[Tensor], Tensor] = _TANH_GELU

    moe_num_experts: int = 1
    moe_top_k: int = 1
    moe_capacity_factor: int = 1  # A dropless layer has no capacity, in megablocks or here.
    moe_normalize_expert_weights: float | None = None  # The order of the norm that the chosen weights are divided by.
    moe_loss_weight: float = 0.1
    moe_jitter_eps: float | None = None
    moe_lbl_in_fp32: bool = False

    moe_expert_model_parallelism: bool = False
    expert_parallel_group: dist.ProcessGroup | None = None
    pipeline_model_parallel_size: int = 1
    num_layers_per_virtual_pipeline_stage: int | None = None

    memory_optimized_mlp: bool = False
    mlp_type: str = "mlp"
    mlp_impl: str = "grouped"

    fp16: bool = True  # Wins over `bf16`.
    bf16: bool = False
    device: int | str | torch.device = field(default_factory=_default_device)
    init_method: Callable[[Tensor], Any] = _SMALL_NORMAL
    output_layer_init_method: Callable[[Tensor], Any] = _SMALL_NORMAL

    uniform_expert_assignment: bool = False

    shared_expert: bool = False
    fc_cls: Any = torch.nn.Linear
    fc_kwargs: dict[str, Any] = field(default_factory=dict)
    remat_act_fn: bool = True  # megablocks does not read this either.
    shared_expert_hidden_size: int | None = None
    shared_expert_weighted_sum: bool = False

    moe_zloss_weight: float = 0
    moe_zloss_in_fp32: bool = False

    def __post_init__(self) -> None:
        if self.shared_expert_hidden_size is None:
            self.shared_expert_hidden_size = self.ffn_hidden_size


def from_megatron(megatron_args: Any) -> Arguments:
    """Arguments from the attributes of the same names."""
    names = [entry.name for entry in fields(Arguments) if hasattr(megatron_args, entry.name)]
    return Arguments(**{name: getattr(megatron_args, name) for name in names})


def check(args: Arguments) -> None:
    """Called when a layer is built, since programs go on changing their Arguments until then."""
    for name, allowed in (("mlp_type", ("mlp", "glu")), ("mlp_impl", ("grouped", "sparse"))):
        if getattr(args, name) not in allowed:
            raise DroplessError(f"{name} is {getattr(args, name)!r}; it must be {allowed[0]!r} or {allowed[1]!r}.")
    for name in ("hidden_size", "ffn_hidden_size", "moe_num_experts", "moe_top_k"):
        if getattr(args, name) < 1:
            raise DroplessError(f"{name} is {getattr(args, name)}; it must be at least 1.")
    if args.moe_top_k > args.moe_num_experts:
        raise DroplessError(
            f"moe_top_k is {args.moe_top_k}; it can be at most moe_num_experts, {args.moe_num_experts}."
        )
    if not callable(args.activation_fn):
        raise DroplessError(f"activation_fn is {args.activation_fn!r}; give a function, such as F.silu.")


def parameter_dtype(args: Arguments) -> torch.dtype | None:
    return torch.float16 if args.fp16 else torch.bfloat16 if args.bf16 else None


class Shard(NamedTuple):
    """What one rank holds: a run of experts or, with more ranks than experts, a slice of one expert's width."""

    ranks: int
    slices: int  # into which each expert is cut
    experts: int
    first_expert: int
    features: int
    first_feature: int


def local_shard(args: Arguments) -> Shard:
    rank, ranks = 0, 1
    if args.moe_expert_model_parallelism:
        if not dist.is_initialized():
            raise DroplessError("moe_expert_model_parallelism needs torch.distributed.init_process_group() first.")
        rank, ranks = dist.get_rank(args.expert_parallel_group), dist.get_world_size(args.expert_parallel_group)
    owners = min(ranks, args.moe_num_experts)
    slices = ranks // owners
    if args.moe_num_experts % owners or ranks % owners:
        raise DroplessError(
            f"moe_num_experts is {args.moe_num_experts} and expert_parallel_group has {ranks} ranks; "
            "one must divide the other."
        )
    if args.ffn_hidden_size % slices:
        raise DroplessError(
            f"ffn_hidden_size is {args.ffn_hidden_size}; with {slices} ranks to an expert, {slices} must divide it."
        )
    experts, features = args.moe_num_experts // owners, args.ffn_hidden_size // slices
    return Shard(ranks, slices, experts, rank % owners * experts, features, rank // owners * features)
