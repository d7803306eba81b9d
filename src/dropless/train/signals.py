"""Turn a request to stop into a flag that all ranks read at the same step boundary."""

import contextlib
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Self

import torch
import torch.distributed as dist

from dropless.train.agreement import new_host_group, rank

# One Ctrl-C can reach a rank twice, from the terminal and from its launcher.
ECHO_SECONDS = 1.0


def stop_signals() -> list[signal.Signals]:
    """A closed terminal sends SIGHUP, which stays ignored under nohup."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, *hang_up]


class StopSignals:
    """While this is entered, the `stop_signals` only set a flag. A second Ctrl-C interrupts as usual."""

    def __init__(self) -> None:
        self._received = 0
        self._first_interrupt: float | None = None
        self._previous: dict[signal.Signals, Any] = {}
        self._group: dist.ProcessGroup | None = None

    def __enter__(self) -> Self:
        self._group = new_host_group()
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._receive) for number in stop_signals()}
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._group is not None:
            dist.destroy_process_group(self._group)
            self._group = None

    @property
    def received(self) -> bool:
        """Whether this rank has been asked to stop."""
        return bool(self._received)

    def request(self) -> None:
        """Stop as if this rank had been sent SIGTERM."""
        self._received = signal.SIGTERM

    def requested(self) -> signal.Signals | None:
        """The signal that any rank has received. All ranks call this, once a step; it does not wait for the GPU."""
        number = torch.tensor(self._received, device="cpu")
        if self._group is not None:
            dist.all_reduce(number, dist.ReduceOp.MAX, self._group)
        return signal.Signals(int(number)) if number else None

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT:
            if self._first_interrupt is None:
                self._first_interrupt = time.monotonic()
            elif time.monotonic() - self._first_interrupt > ECHO_SECONDS:
                raise KeyboardInterrupt
        first, self._received = not self._received, number
        if first and rank() == 0:
            hint = " Press Ctrl-C again to quit at once." if number == signal.SIGINT else ""
            # The interrupted code may be inside print, which cannot be entered twice.
            with contextlib.suppress(OSError):
                os.write(2, f"\n{signal.Signals(number).name}: stopping after this step.{hint}\n".encode())
