"""Start local ranks (`--nproc`), or join those that a launcher started, and show a failure once."""

import contextlib
import hashlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn, TextIO

import torch
import torch.distributed as dist

from dropless.messages import DroplessError, logger, notice
from dropless.train.agreement import store_of_this_attempt
from dropless.train.signals import stop_signals

MAX_LOCAL_RANKS = 256

# Names a folder that the ranks of one `--nproc` share: they meet through a file in it, and leave a failure there.
_FOLDER_VARIABLE = "DROPLESS_LAUNCH_FOLDER"
_FAILURE = "failure"
_SHOW_CURSOR = "\x1b[?25h"


def launched_world_size() -> int | None:
    """The number of ranks, if this process is one that a launcher started."""
    return int(os.environ["WORLD_SIZE"]) if "RANK" in os.environ and "WORLD_SIZE" in os.environ else None


def local_device() -> torch.device:
    """This rank's GPU, or the CPU where there is none."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())


@contextlib.contextmanager
def joined_ranks(timeout_seconds: int) -> Iterator[None]:
    """Take this rank's device and, if there are other ranks, form the default process group with them."""
    device, world_size = local_device(), launched_world_size() or 1
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world_size == 1 or dist.is_initialized():
        yield
        return

    rank, local_ranks = int(os.environ["RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if device.type == "cuda" and local_ranks > torch.cuda.device_count():
        _share_gpus(rank, local_ranks, world_size)
    timeout = timedelta(seconds=timeout_seconds)
    store: dist.Store
    if folder := os.environ.get(_FOLDER_VARIABLE):
        store = dist.FileStore(str(Path(folder) / "store"), world_size)
        store.set_timeout(timeout)
    else:
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))
        store = store_of_this_attempt(store, rank, world_size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    yield
    dist.destroy_process_group()  # not after a failure: it would wait for ranks that are waiting for us


def start_ranks(count: int, work: Callable[[], int]) -> int:
    """Run `work`, which must pickle, in `count` processes. Returns the exit status once all end or one fails."""
    # A fork shares the imports, which are most of a CPU rank's start-up. CUDA and threads do not survive one.
    can_fork = sys.platform == "linux" and not torch.cuda.is_available() and threading.active_count() == 1
    context = multiprocessing.get_context("fork") if can_fork else multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="dropless-") as folder:
        ranks = [context.Process(target=_run_rank, args=(rank, count, folder, work)) for rank in range(count)]
        try:
            for process in ranks:
                process.start()
            with _forwarding_signals(ranks):
                return _watch(ranks, Path(folder) / _FAILURE)
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
            if sys.stdout.isatty():
                print(_SHOW_CURSOR, end="", flush=True)  # a killed rank's progress bar leaves it hidden


@contextlib.contextmanager
def recording_failure() -> Iterator[None]:
    """Note a failure before any clean-up, which can make other ranks fail too. The first one noted is shown."""
    try:
        yield
    except BaseException as error:
        _record(error)
        raise


def show_failure(error: BaseException) -> None:
    """Print why this process is ending. Of a node's ranks, one prints the failure that came first."""
    first = _record(error)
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
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(_NOTICES)
    try:
        yield
    finally:
        logger.removeHandler(_NOTICES)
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


def _share_gpus(rank: int, local_ranks: int, world_size: int) -> None:
    """NCCL refuses two ranks of one host on one GPU, so each rank poses as a host and they talk over sockets."""
    notice(
        f"{local_ranks} ranks share {torch.cuda.device_count()} GPU(s). "
        "The results are right, but the speed says nothing of a run with a GPU for each rank."
    )
    os.environ.update(
        NCCL_HOSTID=f"dropless-rank-{rank}",
        NCCL_IB_DISABLE="1",
        NCCL_P2P_DISABLE="1",
        NCCL_SHM_DISABLE="1",
        NCCL_NVLS_ENABLE="0",
    )
    if local_ranks == world_size:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"


def _run_rank(rank: int, count: int, folder: str, work: Callable[[], int]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    os.environ[_FOLDER_VARIABLE] = folder
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # the host's own name often does not resolve
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    threading.Thread(target=_end_with_launcher, args=(os.getppid(),), daemon=True).start()
    try:
        with showing_notices():
            status = work()
    except BaseException as error:
        _record(error)
        abandon()
    sys.exit(status)


def _end_with_launcher(launcher: int) -> None:
    """A rank that outlived a killed launcher would keep the GPU and the run's folder."""
    while os.getppid() == launcher:
        time.sleep(0.05)
    os._exit(1)


@contextlib.contextmanager
def _forwarding_signals(ranks: Sequence[BaseProcess]) -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        for process in ranks:
            with contextlib.suppress(ProcessLookupError):
                if process.pid is not None and process.exitcode is None:
                    os.kill(process.pid, number)

    previous = {number: signal.signal(number, forward) for number in stop_signals()}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _watch(ranks: Sequence[BaseProcess], failure: Path) -> int:
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    status = 0
    while running:
        ended = multiprocessing.connection.wait(list(running))
        for rank in [running.pop(sentinel) for sentinel in list(running) if sentinel in ended]:
            ranks[rank].join()
            code = ranks[rank].exitcode or 0
            if code < 0:  # whatever the others report follows from this
                hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
                print(f"error: rank {rank} was killed by {signal.Signals(-code).name}.{hint}", file=sys.stderr)
                return 128 - code
            status = status or code
        if failure.exists():
            print(failure.read_text(), file=sys.stderr)
            return 1
        if status:
            return status
    return 0


def _record(error: BaseException) -> str:
    """Leave this failure in the shared folder unless one is there. Returns whichever is."""
    text, folder = _describe(error), _shared_folder()
    if folder is None:
        return text
    with contextlib.suppress(OSError):
        draft = folder / f"failure-{os.getpid()}-{time.monotonic_ns()}"
        draft.write_text(text, errors="replace")
        with contextlib.suppress(FileExistsError):
            (folder / _FAILURE).hardlink_to(draft)  # whole, and only if it is the first
        return (folder / _FAILURE).read_text()
    if _FOLDER_VARIABLE in os.environ:  # the folder is full or gone, so the launcher will have nothing to show
        print(text, file=sys.stderr, flush=True)
    return text


def _describe(error: BaseException) -> str:
    if isinstance(error, DroplessError):
        return f"error: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    where = f"Rank {os.environ['RANK']} failed:\n" if (launched_world_size() or 1) > 1 else ""
    return where + "".join(traceback.format_exception(error)).rstrip()


def _shared_folder() -> Path | None:
    """A folder that the ranks of this node share, and that a restart leaves behind."""
    if folder := os.environ.get(_FOLDER_VARIABLE):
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
