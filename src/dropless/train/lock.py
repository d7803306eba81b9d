"""One job at a time writes a run's folder."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from dropless.messages import DroplessError, notice
from dropless.train.agreement import on_first_rank

LOCK_FILE = ".lock"
# A job that has just been killed keeps its lock until the kernel has torn it down.
PATIENCE_SECONDS = 3.0


@contextlib.contextmanager
def hold_run_folder(folder: Path, setting: str = "job.dump_folder") -> Iterator[None]:
    """Make the folder, and keep other jobs out of it. All ranks call this.

    The kernel holds the lock for rank 0, so it ends with that process however it dies, and is never stale.
    """
    with contextlib.ExitStack() as held:
        on_first_rank(lambda: _acquire(folder, setting, held))
        yield


def _acquire(folder: Path, setting: str, held: contextlib.ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        held.callback(os.close, descriptor)
        if not _lock(descriptor, folder):
            holder = os.read(descriptor, 200).decode(errors="replace").strip() or "unknown process"
            raise DroplessError(f"Another job ({holder}) is writing to {folder}. Stop it, or choose another {setting}.")
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
    except OSError as error:
        raise DroplessError(f"Cannot write to {folder}: {error.strerror}. Choose another {setting}.") from error


def _lock(descriptor: int, folder: Path) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            # Unlike flock, this is not inherited, so a forked worker that outlives the job does not keep it.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                notice(f"The file system of {folder} has no locks: nothing stops a second job from writing there.")
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        else:
            return True
