"""Every use of a private torch name, so that a new torch release breaks one file."""

import contextlib
import logging
import os
import types
from collections.abc import Iterator
from typing import Any

import torch

SIZE_CHECK_OP = "aten._assert_scalar.default"  # what the compiler inserts after a size that depends on the data


def group_named(name: str) -> "torch.distributed.ProcessGroup":
    """The process group whose `group_name` this is."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def start_all_to_all(rows: torch.Tensor, received: list[int], sent: list[int], group: str) -> torch.Tensor:
    """Begin an uneven all-to-all. Nothing may read the result before `wait_for`."""
    return torch.ops._c10d_functional.all_to_all_single(rows, received, sent, group)


def wait_for(arriving: torch.Tensor) -> torch.Tensor:
    """Make the current stream wait for the collective that fills `arriving`. Differentiable and compilable."""
    return torch.ops._c10d_functional.wait_tensor(arriving)


def has_symbolic_sizes(fake: Any) -> bool:
    """Whether a fake implementation that was given this tensor may return sizes that depend on the data."""
    return getattr(getattr(fake, "fake_mode", None), "shape_env", None) is not None


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    function._dynamo_marked_constant = True
    return function


def many_compiled_variants(compiling: bool) -> Any:
    """A context in which one function may compile once for each kind of block, in training and in validation."""
    if not compiling:
        return contextlib.nullcontext()
    import torch._dynamo

    logging.getLogger("torch._higher_order_ops.wrap").addFilter(_is_not_checkpoint_advice)
    return torch._dynamo.config.patch(recompile_limit=max(64, torch._dynamo.config.recompile_limit))


def _is_not_checkpoint_advice(record: logging.LogRecord) -> bool:
    """Selective checkpointing makes every rank print advice that is meant for the block's author."""
    return "context_fn is passed" not in str(record.msg)


def pipeline_stage_without_peers() -> Any:
    """A `PipelineStage` for a fake process group. In torch 2.13, stages vote on whether all know their shapes."""
    from torch.distributed.pipelining import PipelineStage

    class Alone(PipelineStage):
        def _warmup_backward_result(self, received_result: Any = None) -> Any:
            return types.SimpleNamespace(item=lambda: 1)

    return Alone


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail if the one-element `condition` is false, without waiting for a GPU."""
    torch._assert_async(condition, message)


@contextlib.contextmanager
def record_memory_history() -> Iterator[None]:
    """Note where each GPU allocation is made. To note where it is freed would wipe an exception that is on its way,
    such as the one that ends a recomputation.
    """
    torch.cuda.memory._record_memory_history(context="alloc", max_entries=100_000)
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def dump_memory_snapshot(path: str) -> None:
    """Write what `record_memory_history` has noted, for pytorch.org/memory_viz."""
    torch.cuda.memory._dump_snapshot(path)


def join_fake_ranks(rank: int, world_size: int) -> None:
    """Form a default process group whose other ranks do not exist, and whose collectives send nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def fake_tensors() -> Any:
    """A context in which new tensors have shapes and types, but take no memory."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def compiled_graphs() -> int:
    """How many graphs torch.compile has captured in this process."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def is_sharded_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP gathers this module's parameters for each call. They look like any others while it does."""
    return getattr(module, "_is_fsdp_managed_module", False)


def hide_from_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """Make DDP skip these parameters, also around `torch.compile(model)`, which prefixes their names."""
    attribute = "_ddp_params_and_buffers_to_ignore"
    setattr(model, attribute, [*getattr(model, attribute, ()), *names, *(f"_orig_mod.{name}" for name in names)])


def cancel_parent_death_signal() -> None:
    """torch has Linux send SIGINT to a process that it started, when the parent dies."""
    torch.multiprocessing._prctl_pr_set_pdeathsig(0)  # type: ignore[attr-defined]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling this module runs hooks of its own, in either pass."""
    return any((module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks))


def dispatch_is_watched() -> bool:
    """Whether a dispatch mode, such as fake tensors or selective checkpointing, needs to see each operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def in_backward_pass() -> bool:
    """Whether autograd is running this thread's code, as it does when it recomputes a checkpointed forward pass."""
    return torch._C._current_graph_task_id() != -1


def next_autograd_node() -> int:
    """The number of the next node that this thread's forward passes make."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def running_autograd_node() -> int | None:
    """The number of the node whose backward pass this code is part of."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def reshaped_for_good(fresh: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A new shape for a tensor that nothing else holds. Unlike a view, it keeps its hooks when written in place."""
    return torch.ops.aten._unsafe_view(fresh, shape)


def is_under_torch_func() -> bool:
    """Whether a transform such as `vmap` or `grad` is running eagerly."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def times_written(tensor: torch.Tensor) -> int:
    """A count that each in-place operation on the tensor raises."""
    return 0 if tensor.is_inference() else tensor._version


def symmetric_memory(size: int, device: torch.device, group: "torch.distributed.ProcessGroup") -> tuple[Any, Any]:
    """Bytes that every rank of the group can address, and their handle. All those ranks call this together.

    `_symmetric_memory.empty` may hand out memory that was freed, on those ranks only that have collected it by then.
    """
    from torch.distributed._symmetric_memory import _SymmetricMemory, rendezvous

    # Nothing here uses multicast, and torch's set-up of it can fail or hang where NVSwitch's manager is unwell.
    os.environ.setdefault("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    torch.cuda.empty_cache()  # This comes from the driver, which cannot have what torch has cached.
    memory = _SymmetricMemory.empty_strided_p2p((size,), (1,), torch.uint8, device)
    # Older torch only queues the zeroing, on the default stream, where it could wipe out a faster peer's first signal.
    torch.cuda.default_stream(device).synchronize()
    return memory, rendezvous(memory, group)


def nvlink_connections() -> list[list[int]]:
    """The number of NVLinks between each two visible GPUs."""
    from torch._C._distributed_c10d import _detect_dma_connectivity  # type: ignore[attr-defined]

    try:
        return _detect_dma_connectivity(torch._C._autograd.DeviceType.CUDA, "nvlink").matrix
    except RuntimeError:  # no NVML, or not NVIDIA's GPUs
        return [[0] * torch.cuda.device_count()] * torch.cuda.device_count()
