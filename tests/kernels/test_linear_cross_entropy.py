import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from dropless.kernels.cross_entropy import linear_cross_entropy
from dropless.messages import DroplessError

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["reference", "triton"], scope="module", autouse=True)
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DROPLESS_BACKEND", request.param)
        yield


def problem(tokens=9, rows=37, dim=8, dtype=torch.float32):
    hidden = torch.randn(dim, tokens, device=DEVICE, dtype=dtype).T.requires_grad_()
    weight = (torch.randn(rows, dim, device=DEVICE, dtype=dtype) * 2 / dim**0.5).requires_grad_()
    labels = torch.randint(rows, (tokens,), device=DEVICE)
    labels[1::4] = -100
    return hidden, weight, labels


def plain(hidden, weight, labels, factor=1.0):
    loss = F.cross_entropy(hidden.float() @ weight.float().T, labels, reduction="sum") * factor
    return loss, *torch.autograd.grad(loss, (hidden, weight))


@given(st.integers(0, 9), st.sampled_from([1, 37, 200, 33000]), st.integers(1, 12))
def test_any_sizes_and_chunks_give_plain_cross_entropy(tokens, rows, chunks):
    hidden, weight, labels = problem(tokens, rows)
    loss = linear_cross_entropy(hidden, weight, labels, chunks=chunks) * 0.3
    got = loss, *torch.autograd.grad(loss, (hidden, weight))
    torch.testing.assert_close(got, plain(hidden, weight, labels, 0.3), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (torch.float16, (9, 37, 8)),
        pytest.param(torch.bfloat16, (9, 37, 8), marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, (700, 151936, 64), marks=pytest.mark.gpu),
    ],
)
def test_the_weights_gradient_goes_into_an_fp32_sum(dtype, sizes):
    hidden, weight, labels = problem(*sizes, dtype)
    total, scale = torch.ones_like(weight, dtype=torch.float32), torch.tensor(0.25, device=DEVICE)
    loss = linear_cross_entropy(hidden, weight, labels, chunks=2, scale=scale, gradient_sum=total)
    loss.backward()
    assert weight.grad is None
    for got, expected in zip((loss, hidden.grad, total - 1), plain(hidden, weight, labels, 0.25), strict=True):
        assert (got - expected).float().norm() < 2 * torch.finfo(dtype).eps * expected.float().norm()


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion would end the CUDA context")
def test_a_sum_cannot_silently_miss_a_later_factor():
    hidden, weight, labels = problem()
    with pytest.raises(RuntimeError, match="scaled through"):
        (linear_cross_entropy(hidden, weight, labels, gradient_sum=torch.zeros_like(weight)) / 2).backward()


def test_validation_and_a_frozen_weight_leave_the_sum_alone():
    hidden, weight, labels = problem()
    expected, total = plain(hidden, weight, labels), torch.zeros_like(weight)
    with torch.no_grad():
        torch.testing.assert_close(linear_cross_entropy(hidden, weight, labels, gradient_sum=total), expected[0])
    linear_cross_entropy(hidden, weight.detach(), labels, gradient_sum=total).backward()
    torch.testing.assert_close(hidden.grad, expected[1])
    assert not total.any()


def test_uneven_parts_of_a_vocabulary_add_up_to_the_whole():
    hidden, weight, labels = problem()
    lse = (hidden @ weight.T).logsumexp(1).detach()
    local, loss = [], 0
    for first, end in ((0, 20), (20, 37), (37, 37)):
        loss += linear_cross_entropy(
            hidden, weight[first:end], labels, first_row=first, vocab_size=37,
            combine_lse=lambda part: local.append(part) or lse,
        )  # fmt: skip
    torch.testing.assert_close(torch.stack(local).logsumexp(0), lse)
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, (hidden, weight))), plain(hidden, weight, labels))


def test_huge_logits_stay_finite():
    hidden, weight, labels = problem()
    torch.testing.assert_close(
        linear_cross_entropy(hidden * 1e4, weight, labels), plain(hidden * 1e4, weight, labels)[0]
    )


@pytest.mark.parametrize("label", [37, -1])
def test_a_label_outside_the_vocabulary_is_not_hidden(label):
    hidden, weight, labels = problem()
    labels[0] = label
    assert linear_cross_entropy(hidden, weight, labels).isnan()


def test_labels_of_another_shape_are_refused():
    hidden, weight, labels = problem()
    with pytest.raises(DroplessError, match=r"labels have shape \[8\]"):
        linear_cross_entropy(hidden, weight, labels[1:])
