"""Work on the host whose outcome all ranks share, so that they go on together or fail together."""

import datetime
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from dropless.messages import DroplessError

T = TypeVar("T")

# A rank may wait here for the slowest disk. A dead rank closes its sockets, which ends the wait at once.
HOST_TIMEOUT = datetime.timedelta(hours=2)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def new_host_group() -> dist.ProcessGroup | None:
    """All ranks over gloo, for messages that must not wait for the GPU or come from another thread."""
    return dist.new_group(backend="gloo", timeout=HOST_TIMEOUT) if world_size() > 1 else None


def on_first_rank(work: Callable[[], T], group: dist.ProcessGroup | None = None) -> T:
    """Rank 0 does the work. Every rank gets its result, or its refusal."""
    outcome = [_attempt(work) if rank() == 0 else None]
    if world_size() > 1:
        dist.broadcast_object_list(outcome, src=0, group=group)
    return _unwrap(outcome[0])


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Each rank does the work. Every rank gets all the results, or the first refusal."""
    outcomes = [_attempt(work)] * world_size()
    if world_size() > 1:
        dist.all_gather_object(outcomes, outcomes[0])
    return [_unwrap(outcome) for outcome in outcomes]


def _attempt(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except DroplessError as refusal:
        return refusal


def _unwrap(outcome: Any) -> Any:
    if isinstance(outcome, DroplessError):
        raise outcome
    return outcome
