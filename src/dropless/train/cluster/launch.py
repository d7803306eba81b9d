"""Start local ranks (`--nproc`), or join those that a launcher started, and show a failure once."""

import atexit
import contextlib
import hashlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, start_processes

from dropless.messages import DroplessError, logger
from dropless.torch_private import cancel_parent_death_signal
from dropless.train.cluster import agreement, ranks
from dropless.train.cluster.ranks import FOLDER_VARIABLE, launched_world_size, local_device
from dropless.train.cluster.signals import handling, stop_signals
from dropless.train.cluster.stalls import lost_rank

MAX_LOCAL_RANKS = 256

_FAILURE = "failure"
_HINTS = {
    "SIGKILL": " The system may have run out of memory.",
    "SIGABRT": " NCCL does that when it has waited comm.init_timeout_seconds for a rank that has stalled.",
}
_SHOW_CURSOR = "\x1b[?25h"


@contextlib.contextmanager
def joined_ranks(timeout_seconds: int) -> Iterator[None]:
    """Take this rank's device and join the other ranks, if any, in the program's default process group or a new one."""
    device, world_size = local_device(), launched_world_size()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        if agreement.has_peers() if dist.is_initialized() else world_size > 1:
            ranks.join(device, world_size, timedelta(seconds=timeout_seconds))
        with agreement.agreeing(timeout_seconds):
            yield
    except BaseException as error:
        if device.type == "cuda":  # NCCL would wait there for ranks that are waiting for us.
            atexit.unregister(ranks.leave)
        if isinstance(error, RuntimeError) and (lost := lost_rank(error)):
            raise lost from error
        raise


def start_ranks(count: int, work: Callable[[], int]) -> int:
    """Run `work`, which must pickle, in `count` processes. Returns the exit status once all end or one fails."""
    # A fork shares the imports, which are most of a CPU rank's start-up. CUDA and threads do not survive one.
    can_fork = sys.platform == "linux" and not torch.cuda.is_available() and threading.active_count() == 1
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # It warns of each rank that it ends.
    with tempfile.TemporaryDirectory(prefix="dropless-") as folder, handling(stop_signals(), _forward):
        method, arguments = "fork" if can_fork else "spawn", (count, folder, os.getpid(), work)
        running = start_processes(_run_rank, arguments, count, join=False, start_method=method)
        try:
            while not running.join(grace_period=0):  # With any grace, a rank would wait in its step for the failed one.
                pass
        except ProcessExitedException as failure:
            if name := failure.signal_name:
                print(f"error: rank {failure.error_index} was killed by {name}.{_HINTS.get(name, '')}", file=sys.stderr)
            return 128 - failure.exit_code if name else failure.exit_code
        finally:
            if sys.stdout.isatty():
                print(_SHOW_CURSOR, end="", flush=True)  # a killed rank's progress bar leaves it hidden
    return 0


def record_failure(error: BaseException) -> str:
    """Call this before any clean-up, which can make other ranks fail too. Returns the node's first failure."""
    text, folder = _describe(error), _shared_folder()
    if folder is None:
        return text
    with contextlib.suppress(OSError):
        draft = folder / f"failure-{os.getpid()}-{time.monotonic_ns()}"
        draft.write_text(text, errors="replace")
        with contextlib.suppress(FileExistsError):
            (folder / _FAILURE).hardlink_to(draft)  # whole, and only if it is the first
        return (folder / _FAILURE).read_text()
    return text


def show_failure(error: BaseException) -> None:
    """Print why this process is ending. Of a node's ranks, one prints the failure that came first."""
    first = record_failure(error)
    if launched_world_size() > 1:
        time.sleep(1)  # If another rank was killed, which is the real cause, the launcher ends this one and says so.
    if _first_to_claim("shown"):
        print(first, file=_Expendable(sys.stderr), flush=True)
    else:
        time.sleep(1)  # the launcher ends all ranks when one exits: let the other finish printing


def abandon() -> NoReturn:
    """End a failed rank now. An orderly exit would wait on collectives that will never finish."""
    sys.stdout.flush()
    os._exit(1)


@contextlib.contextmanager
def showing_notices() -> Iterator[None]:
    """Send the package's log to standard error, each message from only one rank of a node."""
    level, handlers = logger.level, list(logger.handlers)
    logger.setLevel(logging.INFO)
    logger.addHandler(_NOTICES)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if _shared_folder() is None:
            first = os.environ.get("RANK", "0") == "0"
        else:
            first = _first_to_claim(hashlib.sha256(message.encode(errors="replace")).hexdigest())
        if first:  # sys.stderr is looked up each time, as a progress bar redirects it
            line = "note: " * (record.levelno >= logging.WARNING) + message + "\n"
            print(line, end="", file=_Expendable(sys.stderr), flush=True)  # one write, or ranks' lines would mix


_NOTICES = _Notices()


@contextlib.contextmanager
def outliving_output() -> Iterator[None]:
    """A run has to go on, or to save, when its terminal closes, its `tee` ends or the disk of its log fills."""
    with contextlib.redirect_stdout(_Expendable(sys.stdout)), contextlib.redirect_stderr(_Expendable(sys.stderr)):
        yield


class _Expendable:
    """A stream that discards its text from the first write that fails."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, operation: Callable[[], object]) -> None:
        try:
            operation()
        except OSError as error:
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._stream.fileno() == 1:
                # Not a notice, which a progress bar would send through the console whose write has just failed.
                with contextlib.suppress(OSError):
                    os.write(2, f"note: Standard output failed ({error.strerror}). See metrics.jsonl.\n".encode())


def _run_rank(rank: int, count: int, folder: str, launcher: int, work: Callable[[], int]) -> NoReturn:
    """The `launcher` gives its own id, since it may have been killed while a spawned rank made its imports."""
    cancel_parent_death_signal()  # It would be taken for Ctrl-C, with a promise to finish the step.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ[FOLDER_VARIABLE] = folder
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as under torchrun
    for number in stop_signals():  # A fork inherits the launcher's handlers.
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    threading.Thread(target=_end_with_launcher, args=(launcher,), daemon=True).start()
    try:
        with showing_notices():
            status = work()
        for number in stop_signals():  # A late one must not make a rank that has finished look killed.
            signal.signal(number, signal.SIG_IGN)
    except BaseException as error:
        show_failure(error)
        abandon()
    sys.exit(status)


def _end_with_launcher(launcher: int) -> None:
    """A rank that outlived a killed launcher would keep the GPU and the run's folder."""
    while os.getppid() == launcher:
        time.sleep(0.05)
    if _first_to_claim("shown"):
        with contextlib.suppress(OSError):
            os.write(2, b"\nerror: The launcher was killed, so its ranks end without saving.\n")
    os._exit(1)


def _forward(number: int, frame: object) -> None:
    if not (running := multiprocessing.active_children()):
        sys.exit(128 + number)
    for process in running:
        os.kill(process.pid, number)  # type: ignore[arg-type]


def _describe(error: BaseException) -> str:
    if isinstance(error := lost_rank(error) or error, DroplessError):
        return f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    where = f"Rank {os.environ['RANK']} failed:\n" if launched_world_size() > 1 else ""
    return where + "".join(traceback.format_exception(error)).rstrip()


def _shared_folder() -> Path | None:
    """A folder that the ranks of this node share, and that a restart leaves behind."""
    if folder := os.environ.get(FOLDER_VARIABLE):
        return Path(folder)
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # .../attempt_N/LOCAL_RANK/error.json
        return Path(error_file).parent.parent
    return None


def _first_to_claim(name: str) -> bool:
    folder = _shared_folder()
    try:
        if folder is not None:
            (folder / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError:  # better said twice than not at all
        pass
    return True
