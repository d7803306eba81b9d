"""Sizes that only a GPU can run: many tiles for each block, and offsets past 2**31."""

import pytest
import torch

from dropless import apply_experts
from tests.kernels.oracle import assert_close, expected_results, make_case, on_every_backend, output_and_gradients

pytestmark = [pytest.mark.gpu, on_every_backend]


@pytest.fixture(autouse=True)
def only_gpu_backends(place):
    if place.device != "cuda":
        pytest.skip("too large for a CPU")
    yield
    torch.cuda.empty_cache()


def returned(inputs, dy):
    return output_and_gradients(apply_experts, inputs, dy)


def added_to_sums(inputs, dy, dtype=torch.float32):
    """The same results as the trainer gets them."""
    x, gate_up, down, weights = (inputs[at].detach().requires_grad_() for at in (0, 1, 2, 4))
    sums = tuple(torch.zeros_like(weight, dtype=dtype) for weight in (gate_up, down))
    y = apply_experts(x, gate_up, down, inputs[3], weights, gradient_sums=sums)
    y.backward(dy)
    return [y.detach(), x.grad, *sums, weights.grad]


both_ways = pytest.mark.parametrize("results", [returned, added_to_sums])


def skew(expert_ids, num_experts):
    """From most of the tokens down to none."""
    return (torch.rand(expert_ids.shape, device="cuda") ** 4 * (num_experts - 2)).long()


@pytest.mark.parametrize(
    "sizes", [(6000, 1024, 384, 40, 8), (3000, 520, 712, 70, 6), (5000, 256, 1280, 8, 1), (900, 384, 640, 300, 10)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_many_tiles_match_the_definition(place, sizes, transposed):
    inputs, dy = make_case(place, *sizes)
    if transposed:
        inputs[1:4] = inputs[1].mT.contiguous().mT, inputs[2].mT.contiguous().mT, skew(inputs[3], sizes[3])
        inputs[3][::7, 0] = -1
    assert_close(output_and_gradients(apply_experts, inputs, dy), expected_results(inputs, dy), place.dtype)


@pytest.mark.parametrize("sizes", [(6000, 1024, 384, 40, 8), (3000, 520, 712, 70, 6)])
def test_many_tiles_added_to_fp32_sums_with_spare_rows(place, sizes):
    inputs, dy = make_case(place, *sizes)
    inputs[3] = skew(inputs[3], sizes[3])
    inputs[3][::7, 0] = -1
    expected = expected_results(inputs, dy)[1:4]
    inputs[3][7, 0] = sizes[3]  # no such expert
    sums = [torch.ones_like(weight, dtype=torch.float32) for weight in inputs[1:3]]
    x, _, _ = (tensor.requires_grad_() for tensor in inputs[:3])
    apply_experts(*inputs, live_pairs=int((inputs[3] >= 0).sum()) + 300, gradient_sums=tuple(sums)).backward(dy)
    assert x.grad[7].isnan().all()
    x.grad[7] = expected[0][7]
    assert_close([x.grad, sums[0] - 1, sums[1] - 1], expected, place.dtype, ["dx", "dgate_up", "ddown"])


@both_ways
def test_one_expert_takes_every_token_of_many(place, results):
    inputs, dy = make_case(place, 20_000, 520, 712, 9, 1)
    inputs[3][:] = 4
    assert_close(results(inputs, dy), expected_results(inputs, dy), place.dtype)


@pytest.mark.parametrize(
    "loads", [(600, 0, 3, 900, 511), (0, 5, 700, 0, 64), (512, 700, 1, 600, 513), (0, 0, 0, 0, 9), (900, 0, 800, 0, 0)]
)
def test_light_heavy_and_idle_experts_are_each_added_once(place, loads):
    inputs, dy = make_case(place, sum(loads), 520, 712, 5, 1)
    inputs[3] = torch.repeat_interleave(torch.tensor(loads, device="cuda"))[:, None]
    for dtype in (torch.float32, place.dtype):
        assert_close(added_to_sums(inputs, dy, dtype), expected_results(inputs, dy), place.dtype)


def test_a_new_token_count_compiles_nothing(place, monkeypatch):
    output_and_gradients(apply_experts, *make_case(place, 6000, 1024, 384, 40, 8))
    compiled = []
    monkeypatch.setattr("dropless.kernels.hopper.compiler.cubin", compiled.append)
    monkeypatch.setattr("triton.knobs.runtime.jit_post_compile_hook", lambda **details: compiled.append(details))
    for tokens in (1, 16, 17, 300):
        output_and_gradients(apply_experts, *make_case(place, tokens, 1024, 384, 40, 8))
    assert not compiled


@both_ways
def test_a_hundred_runs_give_the_same_bits(place, results):
    inputs, dy = make_case(place, 6000, 1024, 384, 40, 8)
    inputs[3] = skew(inputs[3], 40)
    first = results(inputs, dy)
    for _ in range(99):
        assert all(map(torch.equal, results(inputs, dy), first))


def test_a_cuda_graph_replays_with_new_routing(place):
    inputs, dy = make_case(place, 6000, 1024, 384, 40, 8)
    output_and_gradients(apply_experts, inputs, dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = output_and_gradients(apply_experts, inputs, dy)
    for _ in range(2):
        inputs[3].copy_(skew(inputs[3], 40))
        graph.replay()
        assert all(map(torch.equal, captured, output_and_gradients(apply_experts, inputs, dy)))


@both_ways
@pytest.mark.parametrize("sizes", [(1_048_577, 2048, 16, 2, 1), (270_000, 2048, 1024, 8, 8)], ids=["tokens", "rows"])
def test_activations_past_2_to_the_31_elements(place, sizes, results):
    inputs, dy = make_case(place, *sizes)
    last = slice(-300, None)
    dy[: last.start] = 0
    y, dx, dgate_up, ddown, dweights = results(inputs, dy)
    tail = [inputs[0][last], *inputs[1:3], inputs[3][last], inputs[4][last]]
    assert_close([y[last], dx[last], dgate_up, ddown, dweights[last]], expected_results(tail, dy[last]), place.dtype)


@both_ways
def test_weights_past_2_to_the_31_elements(place, results):
    (x, gate_up, down, ids, weights), dy = make_case(place, 300, 2048, 4096, 2, 1)
    many = [torch.cat([weight.new_zeros(()).expand(256, *weight.shape[1:]), weight]) for weight in (gate_up, down)]
    y, dx, dgate_up, ddown, dweights = results([x, *many, ids + 256, weights], dy)
    expected = expected_results([x, gate_up, down, ids, weights], dy)
    assert_close([y, dx, dgate_up[256:], ddown[256:], dweights], expected, place.dtype)
    assert not dgate_up[255].any() and not ddown[0].any()
