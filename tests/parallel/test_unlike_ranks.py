"""What ranks that are all alike, on one machine, would hide."""

import os
import socket
import types

import pytest
import torch
import torch.distributed as dist

import dropless
from dropless.models.build import build_model
from dropless.parallel import Execution, Layout, Microbatch, ParallelModel, local
from dropless.parallel.cuda_graphs import run_passes
from dropless.parallel.dispatch import choice
from tests.parallel.jobs import MODELS
from tests.parallel.ranks import run_ranks
from tests.train.tiny import tiny_settings


def gradients(replaying, hooked=()):
    """The ranks that are `replaying` have a stand-in for graphs. Also returns whether sums began in a backward pass."""
    config, rank = MODELS["mixtral"], dist.get_rank()
    model = ParallelModel(config, Layout(shard=2), "cpu", Execution(keep_gathered=True))
    model.initialize(3)
    if rank in replaying:
        model.graphs = types.SimpleNamespace(
            scale=torch.ones(()), release=lambda: None, run_passes=lambda *what: run_passes(model.module, *what)
        )
    if rank in hooked:
        model.module.layers["0"].register_forward_hook(lambda *_: None)
    tokens = torch.randint(config.vocab_size, (2, 8), generator=torch.Generator().manual_seed(rank))
    model.forward_backward([Microbatch(tokens, tokens)])
    return [shard.gradient for shard in model.shards], model.stages[0].after_backward is not None


def check_sums():
    expected, early = gradients(replaying=())
    assert early
    torch.testing.assert_close(gradients(replaying=[0])[0], expected)
    found, early = gradients(replaying=[0, 1], hooked=[0])
    torch.testing.assert_close(found, expected)
    assert not early


def reach_ahead(model):
    first, second = model.layers.values()
    first.register_forward_hook(lambda _, __, y: y + second.attention_norm(y))


def check_a_module_that_an_earlier_block_uses():
    config = MODELS["mixtral"]
    tokens = torch.randint(config.vocab_size, (2, 8), generator=torch.Generator().manual_seed(0))
    whole = build_model(config, seed=3, edit=reach_ahead)
    (whole(tokens, tokens) / tokens.numel()).backward()
    model = ParallelModel(config, Layout(replicate=2), "cpu", Execution(), edit=reach_ahead, seed=3)
    model.initialize(3)
    model.forward_backward([Microbatch(tokens, tokens).rows(model.data_rank, model.data_rank + 1)])
    found = {shard.name: shard.gradient for shard in model.shards}
    torch.testing.assert_close(found, {name: parameter.grad for name, parameter in whole.named_parameters()})


def check_a_callbacks_hook_that_reaches_ahead(settings):
    """It trains as the same edit does. Experts add to their sums themselves, where autograd cannot see it."""

    def use_later_experts(model):
        first, second = model.layers.values()

        def hook(_, __, y):
            rows = y.flatten(0, 1)
            return y + second.moe.experts(rows, torch.zeros(len(rows), 1).long(), torch.ones(len(rows), 1)).view_as(y)

        first.register_forward_hook(hook)

    callback = types.SimpleNamespace(on_start=lambda trainer: use_later_experts(trainer.model))
    edited = dropless.Trainer(None, settings, model=use_later_experts)
    hooked = dropless.Trainer(None, settings, callbacks=[callback])
    assert edited.fit().metrics["grad_norm"] == hooked.fit().metrics["grad_norm"]
    assert all(map(torch.equal, edited.model.parameters(), hooked.model.parameters()))

    def share_a_norm(trainer):
        first, second = trainer.model.layers.values()
        first.attention_norm.forward = second.attention_norm.forward

    with pytest.raises(dropless.DroplessError, match=r"layers\.1\.attention_norm\.weight is used before its block"):
        dropless.Trainer(None, settings, callbacks=[types.SimpleNamespace(on_start=share_a_norm)]).fit()


def check_first_weights(settings):
    def on_start(trainer):
        own = trainer.model.embedding.weight.detach()
        both = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(both, own)
        assert torch.equal(*both)

    dropless.Trainer(None, settings, callbacks=[types.SimpleNamespace(on_start=on_start)]).fit()


def check_refusals():
    device = torch.device("cuda", dist.get_rank())
    if dist.get_rank() == 1:
        os.environ["TMPDIR"] = "/" + "long" * 25
    assert "too long for a socket" in choice.why_unreachable(dist.group.WORLD, device, insist=True)
    socket.gethostname, choice._FABRIC = lambda: f"node{dist.get_rank()}", "/nowhere"
    assert "several nodes" in choice.why_unreachable(dist.group.WORLD, device, insist=True)


def check_all(settings):
    check_sums()
    check_a_module_that_an_earlier_block_uses()
    check_first_weights(settings)
    check_a_callbacks_hook_that_reaches_ahead(settings)
    check_refusals()


@pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks train over gloo")
def test_ranks_that_differ_sum_the_same_layers_start_gathered_and_refuse_together(tmp_path):
    settings = {"parallelism.keep_gathered": True, "training.steps": 1, "checkpoint.enable": False}
    run_ranks(2, check_all, tiny_settings(tmp_path / "run", settings))


def loads_where_the_first_expert_group_lends():
    """Each group takes the dispatch that its own GPUs allow, and by default lends only under peer dispatch."""
    if dist.get_rank() >= 2:
        local.lending_if_possible = lambda *_: None
    config, tokens = MODELS["mixtral"], torch.zeros(1, 8, dtype=torch.int64)
    model = ParallelModel(config, Layout(replicate=2, shard=2, expert=2), "cpu", Execution(even_load=True))
    model.initialize(3)
    model.forward_backward([Microbatch(tokens, tokens)])
    return model.rank_loads().tolist()


def test_expert_groups_that_lend_and_others_sum_their_loads_together():
    first, *others = run_ranks(4, loads_where_the_first_expert_group_lends)
    config = MODELS["mixtral"]
    assert others == [first] * 3 and first[0] == 2 * config.n_layers * 8 * config.top_k
