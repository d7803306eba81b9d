"""dMoE with expert parallelism, against the same layer in one process."""

import torch
import torch.distributed as dist

from tests.compat.test_megablocks_layer import build
from tests.parallel.ranks import run_ranks
from tests.sparse.cases import assert_near


def compare(tokens, **changes):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(1)
    whole = build(ffn_hidden_size=256, **changes)
    torch.manual_seed(1)
    layer = build(ffn_hidden_size=256, moe_expert_model_parallelism=True, **changes)
    x, upstream = torch.randn(sum(tokens), 8, requires_grad=True), torch.randn(sum(tokens), 8)
    local_x = x.detach().split(tokens)[rank].requires_grad_()
    expected, y = whole(x), layer(local_x)
    expected.backward(upstream)
    y.backward(upstream.split(tokens)[rank])

    assert_near(y, expected.split(tokens)[rank], torch.float32)
    assert_near(local_x.grad, x.grad.split(tokens)[rank], torch.float32)
    dist.all_reduce(layer.router.layer.weight.grad)
    assert_near(layer.router.layer.weight.grad, whole.router.layer.weight.grad, torch.float32)
    for weight, whole_weight in zip(layer.experts.mlp.parameters(), whole.experts.mlp.parameters(), strict=True):
        assert weight.expert_model_parallel
        assert torch.equal(weight, whole_weight.chunk(ranks)[rank])
        assert_near(weight.grad * ranks, whole_weight.grad.chunk(ranks)[rank], torch.float32)


def every_layout():
    for mlp_impl in ("grouped", "sparse"):
        compare([7, 12], mlp_impl=mlp_impl)
        compare([0, 1], mlp_impl=mlp_impl, moe_top_k=1)  # One rank sends nothing, and one receives nothing.
        compare([7, 12], mlp_impl=mlp_impl, moe_num_experts=1, moe_top_k=1, mlp_type="mlp")  # half an expert each


def test_sharded_experts_compute_what_one_process_does():
    run_ranks(2, every_layout)
