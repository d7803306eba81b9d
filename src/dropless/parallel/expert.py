"""Expert parallelism for a `MoE` layer in anyone's model."""

import torch.distributed as dist
from torch import nn

from dropless.messages import DroplessError
from dropless.moe import MoE
from dropless.parallel.dispatch import Dispatcher


def shard_experts(
    model: nn.Module, group: dist.ProcessGroup | None = None, *, average: bool = True
) -> set[nn.Parameter]:
    """Spread the routed experts of every `MoE` in `model` over `group` (by default, all ranks), in place.

    Of E experts, rank r of P keeps `[r * E / P, (r + 1) * E / P)`, so build or load the same layer on all ranks first,
    and make the optimizer afterwards. Ranks then call each layer together, with any number of tokens each.

    Returns the experts' new parameters. Their gradients need no reduction over `group`: they are already the mean of
    what each rank's loss gives, as DDP and FSDP leave the others, or the sum if `average` is false.
    """
    if not dist.is_initialized():
        raise DroplessError("shard_experts needs a process group; call torch.distributed.init_process_group first.")
    group = group or dist.group.WORLD
    assert group is not None
    ranks, rank = group.size(), group.rank()
    layers = {name or "the layer": module for name, module in model.named_modules() if isinstance(module, MoE)}
    if not layers:
        raise DroplessError(f"shard_experts found no dropless.MoE in this {type(model).__name__}.")
    for name, layer in layers.items():
        if isinstance(layer.dispatcher, Dispatcher):
            raise DroplessError(f"The experts of {name} are sharded already.")
        if (count := len(layer.experts.down)) % ranks:
            sizes = ", ".join(str(size) for size in range(1, count + 1) if count % size == 0)
            raise DroplessError(f"{ranks} ranks cannot share the {count} experts of {name}; these can: {sizes}.")

    sharded = set()
    for layer in layers.values():
        for name, whole in list(layer.experts.named_parameters()):
            local = nn.Parameter(whole.detach().chunk(ranks)[rank].clone(), whole.requires_grad)
            setattr(layer.experts, name, local)
            sharded.add(local)
        layer.dispatcher = Dispatcher(group, divide_gradients_by=ranks if average else 1)
    return sharded
