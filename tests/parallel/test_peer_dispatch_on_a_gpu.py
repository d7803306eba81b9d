"""Four ranks over symmetric memory, with CUDA graphs and overlap. They share a GPU where there are too few."""

import datetime
import functools
import os
import time
import types

import pytest
import torch
import torch.distributed as dist

import dropless
from dropless.tools.verify import verify
from dropless.train.cluster import launch
from dropless.train.settings import build_config
from tests.parallel.reported import EXPERT, logged

pytestmark = pytest.mark.gpu

JOB = {
    "preset": "qwen3_moe_debug",
    "model.n_layers": 2,
    "model.dim": 256,
    "model.expert_dim": 128,
    "model.num_experts": 16,
    "model.top_k": 4,
    "training.seq_len": 256,
    "training.local_batch_size": 2,
    "training.global_batch_size": 8,
    "activation_checkpoint.mode": "none",
    "compile.enable": False,
    "checkpoint.enable": False,
    "parallelism.keep_gathered": True,
    "parallelism.dispatch": "peer",
    "parallelism.even_load": False,
    EXPERT: 4,
}
LEND, COLLECTIVE = {"parallelism.even_load": True}, {"parallelism.dispatch": "collective"}
BY_OPERATOR = {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": "op"}


def verify_each(variants):
    with launch.joined_ranks(300):
        return sum(not verify(build_config(JOB | variant)) for variant in variants)


@pytest.mark.parametrize(
    "variants",
    [
        [{"compile.enable": True}],
        [LEND | {"compile.enable": True, "parallelism.keep_gathered": False} | BY_OPERATOR],  # a run's usual choice
        [{"quantize.recipe": "float8"}, {"activation_checkpoint.mode": "full", "parallelism.keep_gathered": False}],
        [LEND | {"compile.enable": True}, LEND | {"quantize.recipe": "float8_blockwise"}, LEND | COLLECTIVE],
        [LEND | {"optimizer.gradient_dtype": "bfloat16"}],
    ],
    ids=["compiled", "compiled under FSDP", "float8, and recomputed under FSDP", "lending", "bf16 sums"],
)
def test_it_verifies(variants, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "2")
    assert launch.start_ranks(4, functools.partial(verify_each, variants)) == 0


def send_all_of_layer_0_to_rank_0(trainer):
    trainer.model.layers["0"].moe.router.selection_bias[:4] = 10


def make_rank_1_lag():
    from dropless.parallel.dispatch.mailboxes import Mailboxes

    def meet(self, original=Mailboxes.meet):
        original(self)
        if dist.get_rank() == 1:  # It reads its mailbox late, while the others run ahead.
            torch.cuda._sleep(1_000_000)

    Mailboxes.meet = meet


def bias_layer_0_to_rank_0(model):
    dropless.declare(model.layers["0"].moe.router, "selection_bias", 10.0 * (torch.arange(16) < 4))


def verify_lagging():
    make_rank_1_lag()
    return int(not dropless.verify(None, JOB, model=bias_layer_0_to_rank_0))


def test_it_verifies_with_a_rank_that_gets_everything_and_one_that_lags():
    assert launch.start_ranks(4, verify_lagging) == 0


def train_lagging(settings):
    def check_graphs(trainer, metrics):
        replayed = trainer.engine.graphs is not None and trainer.engine.graphs._captured is not None
        assert replayed == (settings["parallelism.dispatch"] == "peer" and metrics["step"] > 1)

    # On a shared GPU each hop of NCCL's kernels waits for a time slice, which makes 0.6 s a step.
    dist.init_process_group = lambda _, join=dist.init_process_group, **options: join("gloo", **options)
    make_rank_1_lag()
    callback = types.SimpleNamespace(on_start=send_all_of_layer_0_to_rank_0, on_step=check_graphs)
    dropless.Trainer(None, settings, callbacks=[callback]).fit()
    return 0


def test_it_trains_to_the_collective_dispatchs_losses(tmp_path):
    for dispatch in ("peer", "collective"):
        settings = JOB | {"parallelism.dispatch": dispatch, "job.dump_folder": str(tmp_path / dispatch)}
        settings |= {"training.steps": 200, "optimizer.lr": 3e-4, "lr_scheduler.warmup_steps": 20}
        assert launch.start_ranks(4, functools.partial(train_lagging, settings)) == 0
    peer, collective = (logged(tmp_path / dispatch, "loss") for dispatch in ("peer", "collective"))
    assert peer == pytest.approx(collective, rel=5e-3)
    assert peer[-1] < 0.6 * peer[0]
    assert all(not any(loads["layers.0.moe"][4:]) for loads in logged(tmp_path / "peer", "expert_load"))


def test_lending_in_replayed_graphs_changes_no_loss(tmp_path):
    for name, lend in (("off", {}), ("on", {"parallelism.even_load": None})):
        settings = JOB | lend | {"job.dump_folder": str(tmp_path / name)}
        settings |= {"training.steps": 20, "training.seq_len": 1024}
        assert launch.start_ranks(4, functools.partial(train_lagging, settings)) == 0
    assert logged(tmp_path / "on", "loss") == pytest.approx(logged(tmp_path / "off", "loss"), rel=5e-3)
    before, after = (logged(tmp_path / "on", key) for key in ("busiest_rank", "busiest_rank_after_lending"))
    assert max(after) < 1.2 < min(before)


def lose_a_rank(verdict):
    from dropless.parallel.dispatch.mailboxes import Mailboxes

    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    with launch.joined_ranks(300):
        mail = Mailboxes(dist.group.WORLD, 1, datetime.timedelta(seconds=2))
        mail.open(torch.empty(8, 8, device="cuda"), 2, 0, 2)
        if dist.get_rank() == 1:  # It stays away from the barrier, until the launcher ends it.
            time.sleep(60)
            launch.abandon()
        try:
            mail.barrier()
            torch.cuda.synchronize()
        except RuntimeError as error:
            verdict.write_text(str(error))
        launch.abandon()


def test_a_rank_that_never_comes_is_an_error_and_no_hang(tmp_path):
    assert launch.start_ranks(2, functools.partial(lose_a_rank, tmp_path / "verdict")) == 1
    assert "CUDA error" in (tmp_path / "verdict").read_text()


def train_with_one_failed_capture(settings):
    from dropless.parallel.dispatch.stack import Stack

    def backward(*arguments, original=Stack.backward):  # It runs while x is being sent on the second stream.
        if dist.get_rank() == 1 and torch.cuda.is_current_stream_capturing():
            torch.empty(2**40, dtype=torch.uint8, device="cuda")
        return original(*arguments)

    Stack.backward = backward
    trainer = dropless.Trainer(None, settings)
    trainer.fit()
    return int(trainer.engine.graphs._fits == (dist.get_rank() == 1))


def test_a_rank_whose_capture_does_not_fit_keeps_step_with_those_that_replay(tmp_path):
    settings = JOB | {"job.dump_folder": str(tmp_path), "training.steps": 4}
    assert launch.start_ranks(4, functools.partial(train_with_one_failed_capture, settings)) == 0
