"""`dropless bench`, on CPUs and on ranks that share a GPU."""

import contextlib
import io
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dropless.cli import main
from dropless.parallel.dispatch import routes
from tests.parallel.ranks import run_ranks


def status_and_report():
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as end:
        main(["bench"])
    return end.value.code, printed.getvalue()


def sound_and_faulty():
    start = routes.start_all_to_all

    def losing_one_row(rows, *arguments):
        if dist.get_rank() == 1 and rows.shape[1] == 256:
            rows = rows.clone()
            rows[:1] = 0
        return start(rows, *arguments)

    with mock.patch("torch.cuda.is_available", return_value=False):
        sound = status_and_report()
        with mock.patch.object(routes, "start_all_to_all", losing_one_row):
            return sound, status_and_report()


def test_the_report_has_every_figure_and_one_lost_row_fails_it():
    ((status, report), (faulty_status, faulty_report)), other = run_ranks(2, sound_and_faulty)
    assert (status, faulty_status, other) == (0, 1, ((0, ""), (1, "")))
    for words in (f"torch {torch.__version__}", "the speeds mean nothing", "only the collective one", "PASSED"):
        assert words in report
    for row in ("even routing", "all to one rank", "all-to-all", "all-reduce", r"collective \(loss"):
        assert re.search(rf"^  {row}.* \d[\d,.e+-]*$", report, re.MULTILINE), report
    assert faulty_report.count("DISAGREES") == 2
    assert "FAILED" in faulty_report


def test_one_rank_is_refused(capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["bench"])
    assert "--nproc" in capsys.readouterr().err


@pytest.mark.gpu
def test_both_dispatches_agree_on_gpus():
    command = [sys.executable, "-m", "dropless", "bench", "--nproc", "2", "--small"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    for way in ("peer in a CUDA graph", "peer, lending, in a graph"):
        assert f"all to one rank: {way}" in run.stdout or "joined by NVLink" in run.stderr
