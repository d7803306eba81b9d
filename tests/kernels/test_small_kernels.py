import pytest
import torch

from dropless import apply_experts
from dropless.kernels import reference
from dropless.kernels.sums import add_into, add_rows_into
from tests.kernels.oracle import GPU, HOPPER, make_case

DEVICE = "cuda" if GPU else "cpu"


@pytest.mark.parametrize("step", [1, 2])
def test_a_gradient_is_added_to_its_sum_and_to_nothing_else(step, monkeypatch):
    monkeypatch.setenv("DROPLESS_BACKEND", "triton")
    monkeypatch.setattr("dropless.kernels.sums._LEAST_ELEMENTS", 1000)
    space, gradient = torch.randn(12000, device=DEVICE), torch.randn(5003, device=DEVICE).half()
    expected, part = space.clone(), slice(4, 4 + 5003 * step, step)
    expected[part] += gradient
    add_into(space[part], gradient)
    assert space.equal(expected)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(
    ("width", "skipped", "dtype", "strided"),
    [
        (5, None, torch.float, False),
        (7, None, torch.float, True),
        (520, 0, torch.float, False),
        (64, 1, torch.half, False),
    ],
)
def test_each_row_is_added_to_the_row_that_it_was_looked_up_in(backend, width, skipped, dtype, strided, monkeypatch):
    monkeypatch.setenv("DROPLESS_BACKEND", backend)
    rows = torch.tensor([3] * 35 + [0, 0, 1, 6], device=DEVICE)[torch.randperm(39)]
    gradient = torch.randint(-9, 10, (width, 39), device=DEVICE).half().T  # whose sums are exact
    total = torch.ones(8, width, device=DEVICE, dtype=dtype)
    total = total.T.contiguous().T if strided else total
    expected = total.index_add(0, rows, gradient.to(dtype))
    if skipped is not None:
        expected[skipped] = 1
    add_rows_into(total, rows, gradient, skipped)
    assert total.equal(expected)


@pytest.mark.parametrize("shape", [(300, 1), (300, 5), (1, 1)])
def test_each_live_row_gets_its_tokens_scales(shape):
    casts = pytest.importorskip("dropless.kernels.triton.casts")
    ids, scales = torch.randint(-1, 4, (300, 3), device=DEVICE), torch.rand(shape[::-1], device=DEVICE).T
    routes, live = reference.sort_pairs(ids, ids.float(), 4, 900), int((ids >= 0).sum())
    assert casts.scales_by_row(scales, routes)[:live].equal(scales.expand(300, -1)[routes.tokens[:live]])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu) if GPU else "cpu"])
@pytest.mark.parametrize(("height", "transposed"), [(5, False), (200, True), (300, False), (400, True)])
def test_batched_products_are_torchs(height, transposed, device):
    batched = pytest.importorskip("dropless.kernels.triton.batched")
    multiply = batched.multiply
    x = torch.randint(-3, 4, (2, height, 136), device=device).half()  # whose sums are exact
    x = x.mT.contiguous().mT if transposed else x
    gram = multiply(x, x.mT, symmetric=True)
    assert gram.equal((x.float() @ x.float().mT).half())
    assert multiply(x, x.mT, gram, 2, -1, symmetric=True).equal(gram)
    assert multiply(gram, x, x, 0.5, 2).equal((0.5 * gram.float() @ x.float() + 2 * x).half())
    divisors = x.new_tensor([3, 0.7]).view(2, 1, 1)
    assert batched.divide_(x.clone(), divisors).equal(x / divisors)


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("place", [("hopper", "cuda", torch.bfloat16)], indirect=True)
def test_two_graphs_can_be_replayed_at_once(place):
    inputs, _ = make_case(place, 3000, 328, 328, 4, 2)
    expected, graphs, outputs = apply_experts(*inputs), [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            outputs.append(apply_experts(*inputs))
    for graph, stream in list(zip(graphs, [torch.cuda.Stream(), torch.cuda.Stream()], strict=True)) * 20:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    assert all(output.equal(expected) for output in outputs)
