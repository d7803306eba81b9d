"""Work on the host whose outcome all ranks share, so that they go on together or fail together."""

import datetime
import time
import uuid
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


def store_of_this_attempt(store: dist.Store, rank: int, world_size: int) -> dist.Store:
    """An empty part of the store, the same on all ranks.

    torchrun keeps its store across restarts, with the dead ranks' addresses in it, and each node counts the restarts
    for itself. So rank 0 makes up a name, and each other rank asks for it under a ticket that no attempt has used.
    """
    if rank:
        name = store.get(f"dropless/answer/{store.add('dropless/tickets', 1)}").decode()
        store.add(name, 1)
        return dist.PrefixStore(name, store)
    name, answered = f"dropless/{uuid.uuid4().hex}", 0
    deadline = time.monotonic() + store.timeout.total_seconds()  # type: ignore[attr-defined]
    while (joined := 1 + store.add(name, 0)) < world_size:
        if time.monotonic() > deadline:
            raise DroplessError(f"Only {joined} of {world_size} ranks started within comm.init_timeout_seconds.")
        tickets = store.add("dropless/tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"dropless/answer/{ticket}", name)
        answered = tickets
        time.sleep(0.02)
    return dist.PrefixStore(name, store)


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
