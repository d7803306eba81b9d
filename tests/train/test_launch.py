"""Real ranks, started as users start them."""

import subprocess
import sys

import pytest

from tests.train.tiny import column, records, tiny_flags, train_tiny

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]

# The command line, with rank 1 failing in its second step while rank 0 waits for it in a collective.
FAILING = """
import itertools, os, sys
from dropless.cli import main
from dropless.train import trainer

step, count = trainer.train_step, itertools.count(1)

def failing_step(*arguments):
    if os.environ["RANK"] == "1" and next(count) == 2:
        raise KeyError('planted' + ' fault')
    return step(*arguments)

trainer.train_step = failing_step
if __name__ == "__main__":
    main(sys.argv[1:])
"""


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=240)


def test_two_local_ranks_train_as_one_process_and_speak_once(tmp_path):
    settings = {"training.local_batch_size": 1, "training.global_batch_size": 4, "validation.enable": True}
    ended = python("-m", "dropless.train", "--nproc", 2, *tiny_flags(tmp_path / "two", settings))
    assert ended.returncode == 0, ended.stderr
    one, two = train_tiny(tmp_path / "one", settings), records(tmp_path / "two")
    for key in ("loss", "grad_norm", "tokens"):
        assert column(two, key) == pytest.approx(column(one, key), rel=1e-4)
    assert two[-1]["val_loss"] == pytest.approx(one[-1]["val_loss"], rel=1e-4)
    assert ended.stdout.count("step 4/4") == 1
    assert ended.stderr.count("read as bytes") == 1


def test_the_launcher_ends_when_its_ranks_exit_without_returning():
    start = "from dropless.train.cluster.launch import start_ranks; import functools, os"
    assert python("-c", f"{start}; print(start_ranks(2, functools.partial(os._exit, 0)))").stdout == "0\n"


# A spawned rank takes seconds over its imports. Here a forked one starts only once its launcher has gone.
ORPHANED = """
import os, time
from dropless.train.cluster.launch import start_ranks

os.register_at_fork(after_in_parent=lambda: os._exit(0), after_in_child=lambda: time.sleep(0.3))
start_ranks(1, lambda: time.sleep(2) or print("outlived", flush=True))
"""
KILLED = """
import os, signal, time
from dropless.train.cluster.launch import start_ranks
from dropless.train.cluster.signals import StopSignals

def work():
    with StopSignals():
        os.kill(launcher, signal.SIGKILL)
        time.sleep(2)
        print("outlived", flush=True)

launcher = os.getpid()
start_ranks(1, work)
"""


@pytest.mark.parametrize(("program", "status"), [(ORPHANED, 0), (KILLED, -9)], ids=["while it starts", "in a step"])
def test_a_rank_ends_and_says_why_if_its_launcher_goes(program, status, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    ended = python("-c", program)
    assert (ended.returncode, ended.stdout) == (status, "")
    assert "The launcher was killed" in ended.stderr and "SIGINT" not in ended.stderr


def test_under_torchrun_only_the_failing_ranks_error_is_shown(tmp_path):
    (script := tmp_path / "failing.py").write_text(FAILING)
    ended = python(*TORCHRUN, script, "train", *tiny_flags(tmp_path / "run"))
    assert ended.returncode != 0
    assert "step 1/4" in ended.stdout
    assert (ended.stderr.count("planted fault"), ended.stderr.count("Rank 1 failed")) == (1, 1), ended.stderr
    assert "Rank 0 failed" not in ended.stderr
