"""Both dispatches with experts on loan, against one process."""

import copy
import functools
import json
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dropless
from dropless.moe import Experts
from dropless.parallel import Layout, ParallelModel
from dropless.parallel.dispatch import Dispatcher, mailboxes
from dropless.parallel.dispatch.lending import Lending
from dropless.parallel.dispatch.peer import PeerDispatcher
from dropless.parallel.dispatch.spares import PeerLending
from dropless.precision import modules, weights_unchanged
from dropless.tools.verify.compare import compare
from dropless.train.job.tuning import with_tuning
from dropless.train.plan.memory import peak_memory
from dropless.train.plan.setup import Setup
from dropless.train.settings import build_config
from tests.parallel.jobs import MODELS, tiny_job
from tests.parallel.ranks import run_ranks
from tests.parallel.test_collective_dispatch import DIM, EXPERTS, WIDTH, Adapted
from tests.parallel.test_peer_dispatch import InAFile, interpreted  # noqa: F401
from tests.tools.planned import job_of

CPU, RANKS, TOKENS = torch.device("cpu"), 4, 12
BIASED = functools.partial(Experts, bias=True, activation="clamped_swiglu")


def check_layer(dispatcher, kind, recipe=None, frozen_input=False):
    """Most pairs choose expert 2, which is lent to several ranks, and the others expert 3 or 5 or none."""
    rank, whole = dist.get_rank(), kind(DIM, WIDTH, EXPERTS)
    for parameter in whole.parameters():
        parameter.detach().normal_(std=0.2)
    if recipe:
        dropless.convert(whole, recipe)
    local = copy.deepcopy(whole)
    for parameter in local.parameters():
        parameter.data = parameter.data.chunk(RANKS)[rank].clone()
    ids = torch.tensor([2, 2, 2, 2, 2, 3, 5, 5, 5, 5, -1])[torch.randint(11, (RANKS, TOKENS, 2))].int()
    (x, dy), weights = torch.randn(2, RANKS, TOKENS, DIM), torch.rand(RANKS, TOKENS, 2)
    inputs = [weights.requires_grad_()] if frozen_input else [weights.requires_grad_(), x.requires_grad_()]

    def results(experts, y, dy):
        return [y, *torch.autograd.grad(y, [*inputs, *(p for p in experts.parameters() if p.requires_grad)], dy)]

    expected = results(whole, whole(x.flatten(0, 1), ids.flatten(0, 1), weights.flatten(0, 1)).view_as(x), dy)
    dispatcher.lending.tally.zero_()
    with weights_unchanged(local):
        found = results(local, dispatcher(local, x[rank], ids[rank], weights[rank], None), dy[rank])
    for place in range(1, 1 + len(inputs)):
        found[place] = found[place][rank]
    expected = [whole.chunk(RANKS)[rank].view_as(own) for whole, own in zip(expected, found, strict=True)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    mean, before, after = dispatcher.lending.tally.tolist()
    assert before > 1.5 * mean and after <= mean + 1
    local.register_forward_hook(print)
    with pytest.raises(dropless.DroplessError, match="hooks, which would not run"):
        dispatcher(local, x[rank], ids[rank], weights[rank], None)


def check_layers(path):
    group = dist.group.WORLD
    lending = Lending(group, 1, CPU, cost=0)
    for node in (4, 2):
        collective = Dispatcher(group, node=node, lending=lending)
        check_layer(collective, BIASED)
        check_layer(collective, Adapted, frozen_input=True)
        with mock.patch.object(modules, "is_sharded_by_fsdp", return_value=node == 2):  # which keeps no transposed cast
            check_layer(collective, Experts, "float8_rowwise")
    mailboxes.Mailboxes = functools.partial(InAFile, path / "spares")
    mail = InAFile(path / "tokens", group, 1, timedelta(minutes=1))
    lending = PeerLending(mail, CPU, cost=0)
    check_layer(PeerDispatcher(mail, True, lending), functools.partial(Adapted, bias=True))
    check_layer(PeerDispatcher(mail, False, lending), Experts, "float8_rowwise")


def test_borrowed_experts_give_the_owners_results_and_gradients(tmp_path):
    run_ranks(RANKS, check_layers, tmp_path)


def verify_each(jobs):
    loads, rank_loads = [], ParallelModel.rank_loads
    ParallelModel.rank_loads = lambda model: loads.append(rank_loads(model))
    for job in jobs:
        assert compare(job, CPU).failures == []
        _, before, after = sum(loads).tolist()
        assert after < before
        loads.clear()


def test_layouts_that_lend_compute_what_one_process_does():
    job = functools.partial(tiny_job, even_load=True, accumulation=1, validation=False)
    packed = with_tuning(build_config({"lora.rank": 3, "quantize.frozen": "nf4"}), MODELS["mixtral"])[0]
    jobs = [
        job("mixtral", Layout(shard=4, expert=2), checkpointing="full", validation=True),
        job(packed, Layout(shard=2, tensor=2, expert=2, expert_tensor=2), keep_gathered=True),
    ]
    run_ranks(4, verify_each, jobs)


class ToTheFirstRank:
    def on_start(self, trainer):
        trainer.model.layers["0"].moe.router.selection_bias[:2] = 10


def train_both_ways(path):
    settings = {"preset": "qwen3_moe_debug", "model.n_layers": 1, "model.num_experts": 4, "model.top_k": 2}
    settings |= {"model.dim": 32, "model.vocab_size": 384, "parallelism.expert_parallel_degree": 2}
    settings |= {"training.steps": 1, "training.seq_len": 16, "training.dataset": str(path / "text.txt")}
    for even_load in (False, True):
        own = {"parallelism.even_load": even_load, "job.dump_folder": str(path / str(even_load))}
        dropless.Trainer(None, settings | own | {"checkpoint.enable": False}, callbacks=[ToTheFirstRank()]).fit()


def test_a_run_logs_its_busiest_rank_before_and_after(tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(2000))))
    run_ranks(2, train_both_ways, tmp_path)
    off, on = (json.loads((tmp_path / name / "metrics.jsonl").read_text()) for name in ("False", "True"))
    assert on["loss"] == pytest.approx(off["loss"]) and on["expert_load"] == off["expert_load"]
    assert (off["busiest_rank"], on["busiest_rank"], on["busiest_rank_after_lending"]) == (2, 2, 1)
    assert off["imbalance_cost"] > on["imbalance_cost"] == 0


def test_the_plan_counts_the_spare_slots_which_only_peer_dispatch_has_by_default():
    def added(dispatch, flag=""):
        job = f"qwen3_30b_a3b --ep 8 --training.local_batch_size 1 --parallelism.dispatch {dispatch} "
        job += "--training.seq_len 4096 "
        off, on = (Setup.of(job_of(job + flags, 8)) for flags in ("--parallelism.even_load false", flag))
        return peak_memory(on).total - peak_memory(off).total

    slots, one_round = 2 * 4 * 3 * 2048 * 768 * 2, 40960 * (5 * 768 + 2048) * 2
    assert added("collective") == 0
    assert added("collective", "--parallelism.even_load true") == pytest.approx(slots)
    assert added("peer") == pytest.approx(slots + one_round)
