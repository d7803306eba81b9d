"""The memory behind a rank's parameters: master weights and gradient sums, in the three ways that they are kept.

Alone: no other rank of this replica has the same values. The parameter is the master's bf16 half, and has a sum.
Gathered: as alone, but several ranks hold it, and each updates only its own rows (ZeRO stage 1).
Sharded: FSDP holds an fp32 part, and gathers the rest for each use.
"""

import functools
import types
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dropless.kernels.sums import add_into
from dropless.parallel import collectives
from dropless.parallel.masters import SplitMaster
from dropless.parallel.placing import Home
from dropless.parallel.shards import Shard


class Weights:
    """Attributes:
    shards: this rank's part of each parameter.
    sums: the whole gradient sums of the parameters that FSDP does not own. Kernels may add to them.
    """

    def __init__(self, module: nn.Module, homes: Mapping[str, Home], sum_dtype: torch.dtype) -> None:
        self._sum_dtype = sum_dtype
        self.sums: dict[str, Tensor] = {}
        self._gathered: list[tuple[Tensor, Home]] = []
        self._sharded_sums: list[tuple[Tensor, Tensor]] = []
        self.shards = [self._shard(name, parameter, homes[name]) for name, parameter in module.named_parameters()]

    def _shard(self, name: str, parameter: nn.Parameter, home: Home) -> Shard:
        gradient = None
        if home.sharded:
            values = parameter.to_local().detach()  # type: ignore[attr-defined]
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
                gradient = parameter.grad.to_local()  # type: ignore[attr-defined]
                self._sharded_sums.append((parameter, parameter.grad))
        else:
            values = home.own_rows(parameter.detach())
            if parameter.requires_grad:
                self.sums[name] = torch.zeros_like(parameter, dtype=self._sum_dtype)
                gradient = home.own_rows(self.sums[name])
                parameter.register_post_accumulate_grad_hook(functools.partial(_move_gradient, self.sums[name]))
            if home.scattered:
                self._gathered.append((parameter.detach(), home))
        master = values if values.dtype == torch.float32 else SplitMaster(values, frozen=gradient is None)
        return Shard(name, home.computed.shape, home.pieces, master, gradient)

    def attach_sums(self, *_: object) -> None:
        """FSDP adds to a gradient that is there, so the optimizer finds the same tensors at every step."""
        for parameter, total in self._sharded_sums:
            if parameter.grad is None:
                parameter.grad = total

    def gather(self) -> None:
        """Give each rank the rows that the others have updated or loaded."""
        works = [
            collectives.all_gather_into(whole, home.own_rows(whole), group=home.holders.group, async_op=True)
            for whole, home in self._gathered
        ]
        for work in works:
            work.wait()


def keep_on_host(parameter: nn.Parameter) -> None:
    """Give a parameter that has no values yet pinned host memory, which the GPU reads in place over PCIe."""
    pinned = torch.empty(parameter.nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
    interface = {"shape": (len(pinned),), "typestr": "|u1", "data": (pinned.data_ptr(), False), "version": 2}
    owner = types.SimpleNamespace(pinned=pinned, __cuda_array_interface__=interface)  # lives as long as the tensor
    parameter.data = torch.as_tensor(owner, device=parameter.device).view(parameter.dtype).view(parameter.shape)


def _move_gradient(total: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None:
        add_into(total, parameter.grad)
        parameter.grad = None
