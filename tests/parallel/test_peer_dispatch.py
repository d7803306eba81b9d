"""Peer dispatch against one process's experts. On a CPU the mailboxes lie in a shared file, and Triton interprets."""

import functools
import time
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import dropless
from dropless.parallel import Layout, Microbatch
from dropless.parallel.dispatch import choice, mailboxes, rounds
from dropless.parallel.dispatch.peer import PeerDispatcher
from dropless.tools.verify.compare import compare
from dropless.train.build import build_model
from dropless.train.job.tuning import with_tuning
from dropless.train.settings import build_config
from tests.parallel.jobs import MODELS, tiny_job
from tests.parallel.ranks import run_ranks

pytest.importorskip("triton")

RANKS, TOKENS, DIM, WIDTH, EXPERTS, TOP_K = 3, 100, 16, 8, 6, 2


class InAFile(mailboxes.Mailboxes):
    def __init__(self, path, *arguments):
        super().__init__(*arguments)
        self.path = path

    def _allocate(self, size, device):
        whole = torch.from_file(f"{self.path}-{size}", shared=True, size=self.ranks * size, dtype=torch.uint8)
        own = whole.view(self.ranks, size)[self.group.rank()].fill_(255)  # NaN wherever nothing is written
        self.meet()
        return own, [(rank - self.group.rank()) * size for rank in range(self.ranks)]

    def meet(self):
        dist.barrier(self.group)
        time.sleep(0.03 * (self.group.rank() == 1))  # a rank that lags, so that others write while it reads


def choices(routing):
    ids = torch.rand(RANKS, TOKENS, EXPERTS).argsort()[..., :TOP_K].int()
    if routing == "all to one rank":
        return ids % 2 + 2
    return ids.where(torch.rand(ids.shape) < 0.8, -1)


def results(path, routing, keep, options, recipe):
    """The output and every gradient, of this rank and of one process."""
    rounds.SCRATCH_BYTES, rank, found = 0, dist.get_rank(), []
    x, dy = torch.randn(2, RANKS, TOKENS, DIM)
    ids, weights = choices(routing), torch.rand(RANKS, TOKENS, TOP_K)
    dispatcher = PeerDispatcher(InAFile(path, dist.group.WORLD, 1, timedelta(minutes=1)), keep)
    for alone in (True, False):
        torch.manual_seed(1)
        layer = dropless.MoE(DIM, WIDTH, EXPERTS, TOP_K, **options)
        for parameter in layer.parameters():
            parameter.detach().normal_(std=0.3)
        if recipe:
            dropless.convert(layer, recipe)
        experts, own = layer.experts, slice(2 * rank, 2 * rank + 2)
        inputs = [tensor.clone().requires_grad_() for tensor in (x, weights)]
        if alone:
            y = experts(inputs[0].flatten(0, 1), ids.flatten(0, 1), inputs[1].flatten(0, 1)).view_as(x)
            y.backward(dy)
            found.append([y[rank], *(p.grad[own] for p in experts.parameters())])
        else:
            for name, parameter in list(experts.named_parameters()):
                setattr(experts, name, torch.nn.Parameter(parameter.detach()[own].clone()))
            y = dispatcher(experts, inputs[0][rank], ids[rank], inputs[1][rank], None)
            y.backward(dy[rank])
            found.append([y, *(p.grad for p in experts.parameters())])
        found[-1] += [tensor.grad[rank] for tensor in inputs]
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("test_ranks_on_a_gpu.py runs the real thing")


@pytest.mark.parametrize(
    ("routing", "keep", "options", "recipe"),
    [
        ("even", True, {}, None),
        ("all to one rank", False, {"bias": True, "activation": "clamped_swiglu"}, None),
        ("all to one rank", True, {}, "float8_rowwise"),
    ],
)
def test_no_token_is_dropped_however_they_are_routed(tmp_path, routing, keep, options, recipe):
    run_ranks(RANKS, results, tmp_path / "mail", routing, keep, options, recipe)


def verified(path, job):
    mailboxes.Mailboxes = functools.partial(InAFile, path)
    choice._why_unsuited = choice.why_unreachable = lambda *_: None
    return compare(job, torch.device("cpu")).failures


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("llama4", Layout(tensor=2, expert_tensor=2), {"checkpointing": "selective"}),
        ("mixtral", Layout(shard=2, expert=2), {"keep_gathered": True, "compile": True, "validation": False}),
    ],
)
def test_a_layout_with_peer_dispatch_computes_what_one_process_does(tmp_path, family, layout, options):
    job = tiny_job(family, layout, accumulation=1, dispatch="peer", **options)
    assert run_ranks(2, verified, tmp_path / "mail", job)[0] == []


def test_adapters_on_packed_experts_compute_what_one_process_does(tmp_path):
    model = with_tuning(build_config({"lora.rank": 3, "quantize.frozen": "nf4"}), MODELS["mixtral"])[0]
    job = tiny_job(model, Layout(shard=2, expert=2), accumulation=1, validation=False, dispatch="peer")
    assert run_ranks(2, verified, tmp_path / "mail", job)[0] == []


def train_and_validate(path, job):
    mailboxes.Mailboxes = functools.partial(InAFile, path)
    choice._why_unsuited = choice.why_unreachable = lambda *_: None
    model, tokens = build_model(job, torch.device("cpu")), torch.randint(60, (3, 4))
    model.initialize(0)
    model.forward_backward([Microbatch(tokens[:1], tokens[:1])])
    assert model.evaluate([Microbatch(tokens, tokens)])[1] == 2 * tokens.numel()


def test_a_larger_validation_batch_needs_no_larger_mailbox(tmp_path):
    model = replace(MODELS["mixtral"], n_layers=1)
    job = tiny_job(model, Layout(shard=2, expert=2), dispatch="peer", even_load=False)
    run_ranks(2, train_and_validate, tmp_path / "mail", job)
    assert len(list(tmp_path.iterdir())) == 1


def refusal(job):
    with pytest.raises(dropless.DroplessError, match="dispatch is 'peer', but that needs GPUs"):
        compare(job, torch.device("cpu"))


def test_peer_dispatch_is_refused_where_it_cannot_run():
    run_ranks(2, refusal, tiny_job("mixtral", Layout(shard=2, expert=2), dispatch="peer"))
