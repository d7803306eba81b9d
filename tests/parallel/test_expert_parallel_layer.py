"""`shard_experts` on a layer of the user's own, against the whole layer on all ranks' tokens."""

import contextlib
import copy
import io
import re
import runpy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import dropless
from dropless.messages import DroplessError
from dropless.parallel import dispatch
from dropless.parallel.expert import shard_experts
from tests.parallel.ranks import run_ranks

DIM = 16


def compare(whole, layer, token_counts, average=True):
    """Each rank's output and gradients equal those that the whole layer gives for the same losses."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    inputs = [torch.randn(count, DIM, requires_grad=True) for count in token_counts]
    upstream = [torch.randn(count, DIM) for count in token_counts]
    whole.zero_grad()
    layer.zero_grad()
    expected = [whole(x) for x in inputs]
    torch.autograd.backward(expected, upstream)

    x = inputs[rank].detach().requires_grad_()
    y = layer(x)
    y.backward(upstream[rank])
    assert_close(y, expected[rank])
    assert_close(x.grad, inputs[rank].grad)
    for (name, reference), local in zip(whole.named_parameters(), layer.parameters(), strict=True):
        if name.startswith("experts."):
            assert_close(local.grad, reference.grad.chunk(ranks)[rank] / (ranks if average else 1))
        else:
            dist.all_reduce(local.grad)
            assert_close(local.grad, reference.grad)


def sharded_copy(whole, **options):
    layer = copy.deepcopy(whole)
    assert shard_experts(layer, **options) == set(layer.experts.parameters())
    return layer


def ordinary_routings():
    for options in ({"top_k": 4, "shared_experts": 1}, {"top_k": 1, "weight_before_experts": True}):
        whole = dropless.MoE(DIM, 8, 6, **options)
        for average in (True, False):
            compare(whole, copy.deepcopy(sharded_copy(whole, average=average)), [7, 1, 12], average)


def test_expert_gradients_are_not_too_large_by_the_expert_degree():
    run_ranks(3, ordinary_routings)


def idle_ranks():
    whole = dropless.MoE(DIM, 8, 6, 2, shared_experts=1)
    whole.router.selection_bias[:2] = 10  # Only rank 0 receives.
    layer = sharded_copy(whole)
    for token_counts in ([5, 0, 3], [0, 4, 0], [0, 0, 0]):
        compare(whole, layer, token_counts)


def test_ranks_that_send_or_receive_no_tokens_do_not_hang():
    run_ranks(3, idle_ranks)


def planned_route():
    ids = torch.tensor([[0, 1, 2], [0, 3, 4], [5, 4, 3]])
    *route, pairs = dispatch.plan_dispatch(ids, 3, 1, dist.group.WORLD.group_name)
    route = dispatch.Route(*route)
    return route.token_of_row.tolist(), route.received_ids.tolist(), len(pairs)


def test_a_token_is_sent_once_to_each_rank_that_needs_it():
    assert run_ranks(2, planned_route) == [
        ([0, 1, 1, 2], [[0, 1, 2], [0, -1, -1]] * 2, 8),
        ([0, 1, 1, 2], [[-1, 0, 1], [2, 1, 0]] * 2, 10),
    ]


def compiled_routings():
    whole = dropless.MoE(DIM, 8, 4, 2, shared_experts=1, aux_loss=0.1)
    layer = sharded_copy(whole)
    layer.compile(fullgraph=True, backend="aot_eager")
    compare(whole, layer, [9, 9])
    with torch.compiler.set_stance("fail_on_recompile"):
        for bias in ([0, 0, 0, 0], [10, 10, 0, 0], [0, 10, 0, 10]):
            for model in (whole, layer):
                model.router.selection_bias.copy_(torch.tensor(bias))
            compare(whole, layer, [9, 9])


def test_a_compiled_layer_serves_every_routing_with_one_graph():
    run_ranks(2, compiled_routings)


def refusals():
    with pytest.raises(DroplessError, match=r"2 ranks cannot share the 3 experts.*1, 3"):
        shard_experts(dropless.MoE(DIM, 8, 3, 1))
    with pytest.raises(DroplessError, match=r"no dropless\.MoE"):
        shard_experts(torch.nn.Linear(2, 2))
    with pytest.raises(DroplessError, match="sharded already"):
        shard_experts(sharded_copy(dropless.MoE(DIM, 8, 4, 1)))


def test_what_cannot_be_sharded_is_refused():
    with pytest.raises(DroplessError, match="init_process_group"):
        shard_experts(dropless.MoE(DIM, 8, 4, 1))
    run_ranks(2, refusals)


def example(path):
    with (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch("torch.cuda.is_available", return_value=False),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(path)
    return printed.getvalue()


def test_the_example_trains(pytestconfig):
    printed, _ = run_ranks(2, example, str(pytestconfig.rootpath / "examples" / "expert_parallel.py"))
    first, _, last = map(float, re.findall(r"loss (\S+),", printed))
    assert last < first < 0.3
