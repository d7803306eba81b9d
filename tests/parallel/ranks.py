"""Run a function in several ranks. They are forked from a server that has done the imports, so they start at once."""

import datetime
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

SLOW_IMPORTS = [
    "sympy.tensor.tensor",
    "torch._dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.tensor.experimental",
    "torch.export._trace",
    "dropless.cli",
    "dropless.parallel.data",
    "dropless.parallel.pipeline",
    "dropless.tools.verify",
    "pytest",
]


def run_ranks(count, function, *args, timeout=240):
    """Return each rank's `function(*args)`, over gloo. The first failure ends the others."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*SLOW_IMPORTS, "tests.parallel.frozen_heap"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [context.Process(target=_rank, args=(rank, count, folder, function, args)) for rank in range(count)]
        deadline = time.monotonic() + timeout
        try:
            for process in ranks:
                process.start()
            while (running := [p.sentinel for p in ranks if p.is_alive()]) and not any(p.exitcode for p in ranks):
                assert wait(running, deadline - time.monotonic()), f"the ranks hung for {timeout} s"
            errors = sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
            assert not errors, f"rank {errors[0].stem} failed:\n{errors[0].read_text()}"
            assert [process.exitcode for process in ranks] == [0] * count
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(count)]


def _rank(rank, count, folder, function, args):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    try:
        timeout = datetime.timedelta(minutes=4)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, count, rank)
        torch.save(function(*args), folder / f"{rank}.result")
        dist.barrier()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
