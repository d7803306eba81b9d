"""sdd, dsd and dds against dense fp64 products."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dropless import sparse
from dropless.messages import DroplessError
from tests.sparse.cases import TARGETS, assert_near, buried, on, random_matrix

LAYOUTS = st.sampled_from(["rows", "columns", "spaced"])


def check_product(name, target, blocking, grid, inner, density=0.6, transposed=False, layouts=("rows",) * 3):
    """The product and both gradients, with every dense operand surrounded by NaN."""
    topo, mask = random_matrix(grid, blocking, density, target, transposed)
    (rows, columns), device, dtype = mask.shape, target.device, target.dtype

    def dense(height, width, layout):
        return buried(torch.randn(height, width).to(device, dtype), layout).requires_grad_()

    if name == "sdd":
        a, b = dense(rows, inner, layouts[0]), dense(inner, columns, layouts[1])
        result = sparse.to_dense(sparse.sdd(a, b, topo.with_data(topo.data.to("meta"))))
    elif name == "dsd":
        a, b = topo.requires_grad_(), dense(columns, inner, layouts[1])
        result = sparse.dsd(a, b)
    else:
        a, b = dense(inner, rows, layouts[0]), topo.requires_grad_()
        result = sparse.dds(a, b)
    upstream = dense(*result.shape, layouts[2]).detach()
    result.backward(upstream)

    def plain(x):
        return (sparse.to_dense(x) if isinstance(x, sparse.Matrix) else x).detach().double().cpu()

    wide = [plain(x).requires_grad_() for x in (a, b)]
    expected = wide[0] @ wide[1] * (mask if name == "sdd" else 1)
    expected.backward(plain(upstream))
    assert result.dtype == dtype
    assert_near(result, expected, dtype)
    for operand, reference in zip((a, b), wide, strict=True):
        assert_near(plain(operand.grad), reference.grad * (mask if operand is topo else 1), dtype)


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("name", ["sdd", "dsd", "dds"])
@settings(max_examples=15)
@given(
    blocking=st.sampled_from([16, 1, 5, 24, 72]),
    grid=st.tuples(st.sampled_from([2, 1, 3, 0]), st.sampled_from([3, 1, 2, 0])),
    inner=st.sampled_from([8, 40, 72, 1, 33, 0]),
    density=st.sampled_from([0.6, 1.0, 0.3, 0.0]),
    transposed=st.booleans(),
    layouts=st.tuples(LAYOUTS, LAYOUTS, LAYOUTS),
)
def test_products_and_gradients_equal_dense_ones(name, target, **case):
    with on(target):
        check_product(name, target, **case)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("width", [8, 40, 72])
def test_narrow_operands_inside_nan_buffers_equal_the_dense_product(target, width):
    with on(target):
        check_product("sdd", target, 128, (2, 2), width, layouts=("rows", "columns", "rows"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "blocking", "inner", "transposed"),
    [("dsd", 128, 1024, False), ("dds", 128, 200, True), ("dsd", 24, 33, True), ("sdd", 256, 64, True)],
)
def test_gpu_products_and_gradients_equal_dense_ones(name, blocking, inner, transposed):
    target = TARGETS[2].values[0]
    with on(target):
        check_product(name, target, blocking, (5, 7), inner, transposed=transposed)


@pytest.mark.gpu
def test_offsets_past_32_bits_are_right():
    a = torch.empty(2**20 + 128, 2048, device="cuda", dtype=torch.bfloat16)
    a[-128:].normal_()
    b = torch.randn(2048, 128, device="cuda", dtype=torch.bfloat16)
    last = torch.tensor([len(a) // 128 - 1], device="cuda", dtype=torch.int16)
    offsets = (torch.arange(len(a) // 128 + 1, device="cuda") > last).int()
    topo = sparse.Matrix((len(a), 128), torch.empty(1, 128, 128, device="meta"), last, last * 0, offsets)
    product = sparse.sdd(a, b, topo)
    assert_near(product.data[0], a[-128:].double() @ b.double(), a.dtype)
    assert_near(sparse.dsd(product.t(), a), product.data[0].double().T @ a[-128:].double(), a.dtype)
    assert_near(sparse.dsd(product, b.t())[-128:], product.data[0].double() @ b.double().T, a.dtype)


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_gradient_with_stride_zero_is_right(target):
    matrix, mask = random_matrix((2, 3), 16, 0.6, target)
    a, b = torch.randn(32, 8, requires_grad=True), torch.randn(48, 8, requires_grad=True)
    with on(target):
        (sparse.sdd(a, b.detach().t(), matrix).data.sum() + sparse.dsd(matrix, b).sum()).backward()
    torch.testing.assert_close(a.grad, mask.float() @ b.detach())
    torch.testing.assert_close(b.grad, sparse.to_dense(matrix).T @ torch.ones(32, 8))


def test_products_compile_as_one_graph_and_follow_autocast():
    topo, mask = random_matrix((2, 2), 16, 0.6, TARGETS[0].values[0])
    x, w = torch.randn(32, 8, requires_grad=True), torch.randn(32, 8)

    def mlp(x):
        hidden = sparse.sdd(x, w.t(), topo)
        return sparse.dsd(sparse.mul(hidden, hidden), w)

    expected = (x @ w.T * mask).square() @ w
    result = torch.compile(mlp, fullgraph=True, backend="aot_eager")(x)
    assert_near(result, expected, torch.float32)
    assert_near(torch.autograd.grad(result.sum(), x)[0], torch.autograd.grad(expected.sum(), x)[0], torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert mlp(x).dtype == torch.bfloat16


def test_operands_that_do_not_fit_are_refused():
    topo, _ = random_matrix((2, 2), 128, 1.0, TARGETS[0].values[0])
    w = torch.randn(256, 8)
    with pytest.raises(DroplessError, match=r"topology is 256 x 256.*needs one of 128 x 256"):
        sparse.sdd(torch.randn(128, 8), w.t(), topo)
    with pytest.raises(DroplessError, match="cannot multiply 256 x 256 by 8 x 256"):
        sparse.dsd(topo, w.t())
    with pytest.raises(DroplessError, match=r"float32 and torch\.float16"):
        sparse.dsd(topo, w.half())
    with pytest.raises(DroplessError, match="one device"):
        sparse.dsd(topo.with_data(topo.data.to("meta")), w)
    with pytest.raises(DroplessError, match="a Tensor for a Matrix"):
        sparse.dsd(w.t(), w)
