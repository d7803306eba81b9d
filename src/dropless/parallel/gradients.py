"""The sums over ranks that FSDP does not make, and the norm of the whole model's gradient."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dropless.messages import DroplessError
from dropless.parallel import collectives
from dropless.parallel.mesh import Axis, Mesh
from dropless.parallel.placing import Home
from dropless.parallel.shards import Shard
from dropless.parallel.weights import Weights

_SMALL = 2**20  # elements; smaller tensors share one collective
_LARGE = 2**27  # elements; such a tensor's norm is a fifth quicker alone than in a list


class Gradients:
    def __init__(
        self, module: nn.Module, weights: Weights, homes: dict[str, Home], mesh: Mesh, device: torch.device
    ) -> None:
        self._mesh, self._device = mesh, device
        # By layer, the whole sums that can be sent as soon as the backward pass has left it.
        self._early: dict[int | None, list[tuple[Tensor, Home]]] = defaultdict(list)
        # What is summed after that. All ranks take the axes in this order.
        axes = mesh.replicate, mesh.tensor, mesh.pipeline_ends, mesh.pipeline
        self._late: dict[Axis, list[Tensor]] = {axis: [] for axis in axes if axis.size > 1}
        self._repeated: list[tuple[Shard, Home]] = []
        self._counted: list[Tensor] = []
        self._started: dict[int | None, list[Callable[[], None]]] = {}
        for shard in weights.shards:
            if shard.gradient is None:
                continue
            home = homes[shard.name]
            held = home.holders.size > 1  # Then the replicas meet once the holders have.
            if held or (mesh.replicate.size > 1 and not home.sharded):
                self._early[home.layer].append((weights.sums[shard.name], home))
                check = functools.partial(_refuse_if_started, self._started, home.layer, shard.name)
                module.get_parameter(shard.name).register_post_accumulate_grad_hook(check)
            for axis, gradients in self._late.items():
                if axis in home.summed_over or (held and axis == mesh.replicate):
                    gradients.append(shard.gradient)
            if home.first_repeated_row is not None:
                self._repeated.append((shard, home))
            if shard.pieces and all(piece.primary for piece in shard.pieces):
                self._counted.append(shard.gradient)
            else:
                self._counted += [shard.gradient[piece.local] for piece in shard.pieces if piece.primary]

    def start_layer(self, layer: int | None) -> None:
        """Begin to sum a layer over its holders, or else the replicas, behind the rest of the last backward pass."""
        if layer in self._started or layer not in self._early:
            return
        waits, whole = [], defaultdict(list)
        for total, home in self._early[layer]:
            if home.scattered:
                waits.append(_start_scattered_sum(total, home))
            else:
                whole[home.holders.group or self._mesh.replicate.group].append(total)
        self._started[layer] = waits + [_start_sum(totals, group) for group, totals in whole.items()]

    def finish(self) -> None:
        """Afterwards every copy of a parameter has its whole gradient."""
        # In the backward pass's order, since collectives pair up by order and other ranks may have begun there.
        for layer in sorted(self._early, key=lambda layer: -1 if layer is None else layer, reverse=True):
            self.start_layer(layer)
        for wait in itertools.chain(*self._started.values()):
            wait()
        self._started.clear()
        for axis, gradients in self._late.items():
            _start_sum(gradients, axis.group)()
        for shard, home in self._repeated:
            _sum_repeated_rows(shard, home, self._mesh.replica.group)

    def norm(self) -> Tensor:
        square = torch.zeros((), dtype=torch.float32, device=self._device)
        if self._device.type == "cpu":  # Its norm loses digits on long tensors, and its sum does not.
            square = sum((gradient.float().square().sum() for gradient in self._counted), square)
        elif self._counted:
            square = torch.nn.utils.get_total_norm(map(_itself_or_its_norm, self._counted)).square()
        return self._mesh.world.sum_(square).sqrt()


def _itself_or_its_norm(gradient: Tensor) -> Tensor:
    """In a list, a bf16 tensor's norm would be rounded to bf16."""
    alone = gradient.numel() >= _LARGE or gradient.dtype != torch.float32
    return torch.linalg.vector_norm(gradient, dtype=torch.float32) if alone else gradient


def _refuse_if_started(started: Container[int | None], layer: int | None, name: str, _: Tensor) -> None:
    """A rank cannot put its sums off by itself, since collectives pair up by order."""
    if layer in started:
        raise DroplessError(
            f"{name} is used before its block, so its gradient comes after the ranks have begun to sum that block's. "
            "Make that change to the model in Trainer(model=...), or as a module's hook: the sums then wait."
        )


def _start_sum(tensors: Sequence[Tensor], group: dist.ProcessGroup | None) -> Callable[[], None]:
    """Sum in place over `group`. Returns the call that completes it."""
    small = [tensor for tensor in tensors if 0 < tensor.numel() < _SMALL]
    buffers = [tensor for tensor in tensors if tensor.numel() >= _SMALL]
    if small:
        buffers.append(torch.cat([tensor.flatten() for tensor in small]))
    works = [dist.all_reduce(buffer, group=group, async_op=True) for buffer in buffers]

    def wait() -> None:
        for work in works:
            work.wait()
        if small:
            for tensor, total in zip(small, buffers[-1].split([tensor.numel() for tensor in small]), strict=True):
                tensor.copy_(total.view_as(tensor))

    return wait


def _start_scattered_sum(total: Tensor, home: Home) -> Callable[[], None]:
    """Leave each holder the sum of its own rows, which the optimizer zeroes, and zeros in the others."""
    own = home.own_rows(total)
    work = collectives.reduce_scatter_into(own, total, group=home.holders.group, async_op=True)

    def wait() -> None:
        work.wait()
        total[: home.holders.rank * len(own)].zero_()
        total[(home.holders.rank + 1) * len(own) :].zero_()

    return wait


def _sum_repeated_rows(shard: Shard, home: Home, group: dist.ProcessGroup | None) -> None:
    """The copies of a key head lie at different places in different ranks' shards, so they meet in a whole tensor."""
    first_row = home.first_repeated_row
    assert shard.gradient is not None and first_row is not None
    total = shard.gradient.new_zeros(shard.shape[0] - first_row, *shard.shape[1:])
    pairs = [
        (shard.gradient[piece.local], total[piece.whole[0].start - first_row : piece.whole[0].stop - first_row])
        for piece in shard.pieces
        if piece.whole[0].start >= first_row
    ]
    if home.scattered or home.holders.rank == 0:  # Holders of the same rows have summed them already.
        for local, whole in pairs:
            whole += local
    dist.all_reduce(total, group=group)
    for local, whole in pairs:
        local.copy_(whole)
