"""Biases, adapters, clamped gates and interleaved weights, against their definition."""

import pytest
import torch
import torch.nn.functional as F

from dropless import Activation, Adapter, DroplessError, apply_experts
from tests.kernels.oracle import (
    ACTIVATE,
    HOPPER,
    among_nans,
    assert_close,
    make_case,
    on_every_backend,
    output_and_gradients,
)

SILU = Activation()
TIGHT = Activation("silu", 0.75, 1.25, 1.702, 1.0)  # limits that a quarter of the values pass
NAMES = ["y", "dx", "dgate_up", "ddown", "dweights"]
CASES = {
    "gpt-oss": {"bias": "12", "activation": TIGHT},
    "interleaved": {"bias": "12", "activation": TIGHT, "interleaved": True, "adapter": "12"},
    "biases": {"bias": "12"},
    "adapters": {"adapter": "12"},
    "no gate": {"bias": "1", "adapter": "2", "activation": Activation("relu2"), "gated": False, "rank": 3},
    "weight before": {"adapter": "1", "activation": TIGHT, "weight_before_experts": True, "rank": 72},
    "weight before a bias": {"bias": "12", "activation": Activation("gelu", 1.0), "weight_before_experts": True},
}


def with_addends(place, sizes, bias="", adapter="", gated=True, rank=16, **options):
    """The inputs, the output's gradient, the names of the inputs past the usual five, and the other options."""
    inputs, dy = make_case(place, *sizes, gated)
    inputs[3] = inputs[3].where((inputs[3] != 1) & (torch.rand_like(inputs[4]) < 0.9), -1)  # expert 1 stays idle
    more = {}
    for number, name, weight in (("1", "gate_up", inputs[1]), ("2", "down", inputs[2])):
        experts, height, depth = weight.shape
        if number in bias:
            more[f"{name}_bias"] = among_nans(torch.randn(experts, height).to(weight) / 2)
        if number in adapter:
            more[f"{name}_a"] = torch.randn(experts, rank, depth).to(weight) / depth**0.5
            more[f"{name}_b"] = torch.randn(height, rank, experts).to(weight).permute(2, 0, 1) / (4 * rank**0.5)
    return [*inputs, *more.values()], dy, list(more), options


def ours(*inputs, names, **options):
    more = dict(zip(names, inputs[5:], strict=True))
    for name in ("gate_up", "down"):
        if f"{name}_a" in more:
            more[f"{name}_adapter"] = Adapter(more.pop(f"{name}_a"), more.pop(f"{name}_b"), 2.0)
    return apply_experts(*inputs[:5], **more, **options)


def by_definition(
    x, gate_up, down, ids, weights, *more, names, dtype, activation=SILU, interleaved=False,
    weight_before_experts=False,
):  # fmt: skip
    """What reaches a clamp is rounded as the kernels store it, or else values at a limit would fall on either side."""
    more, n, y = dict(zip(names, more, strict=True)), down.shape[2], torch.zeros_like(x)

    def stored(values):
        return values + (values.to(dtype) - values).detach()

    def linear(rows, name, weight, expert):
        out = F.linear(rows, weight[expert], more[f"{name}_bias"][expert] if f"{name}_bias" in more else None)
        if f"{name}_a" in more:
            out = out + 2 * stored(rows @ more[f"{name}_a"][expert].T) @ more[f"{name}_b"][expert].T
        return stored(out)

    for expert in range(len(down)):
        token, choice = torch.where(ids == expert)
        before, after = (weights[token, choice, None], 1)[:: 1 if weight_before_experts else -1]
        if "gate_up_bias" in more:
            h = linear(stored(x[token] * before), "gate_up", gate_up, expert)
        else:
            h = linear(x[token], "gate_up", gate_up, expert) * before
        gate, up = (h[:, ::2], h[:, 1::2]) if interleaved else (h[:, :n], h[:, n:])
        gate, limit = gate.clamp(max=activation.gate_limit), activation.up_limit
        a = gate * (activation.alpha * gate).sigmoid() if activation.alpha != 1 else ACTIVATE[activation.function](gate)
        if up.shape[1]:
            a = a * (up.clamp(-limit, limit) + activation.up_offset)
        y = y.index_add(0, token, linear(a, "down", down, expert) * after)
    return y


def check(place, sizes, case, function=ours):
    inputs, dy, names, options = with_addends(place, sizes, **CASES[case])
    found = output_and_gradients(function, inputs, dy, names=names, **options)
    wide = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
    expected = output_and_gradients(by_definition, wide, dy.double(), names=names, dtype=place.dtype, **options)
    assert_close(found, expected, place.dtype, NAMES + names)
    if place.device == "cuda":
        assert all(map(torch.equal, found, output_and_gradients(function, inputs, dy, names=names, **options)))


@on_every_backend
@pytest.mark.parametrize("case", CASES)
def test_the_output_and_every_gradient_match_the_definition(place, case):
    check(place, (700, 328, 328, 4, 2) if place.device == "cuda" else (90, 40, 72, 3, 2), case)


@pytest.mark.gpu
@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize(
    "place", [("hopper", "cuda", torch.bfloat16), ("hopper", "cuda", torch.float16)], indirect=True
)
@pytest.mark.parametrize("sizes", [(700, 320, 1096, 4, 2), (300, 136, 1152, 4, 2)])
def test_a_spare_strip_of_the_weight_gradient_sums_the_bias_gradient(place, sizes, monkeypatch):
    monkeypatch.delattr("dropless.kernels.hopper.products.gate_up_bias_gradient")
    check(place, sizes, "biases")
    inputs, dy, names, _ = with_addends(place, sizes, bias="1")
    *_, expected = output_and_gradients(ours, inputs, dy, names=names)
    sums = tuple(torch.zeros_like(weight, dtype=torch.float32) for weight in inputs[1:3])
    x, _, bias = (inputs[at].requires_grad_() for at in (0, 1, 5))
    y = ours(*inputs, names=names, gradient_sums=sums)
    assert torch.autograd.grad(y, [x, bias], dy)[1].equal(expected) and sums[0].any()  # the idle expert's zeros too


@on_every_backend
def test_no_tokens_give_zero_gradients(place):
    check(place, (0, 40, 24, 3, 2), "interleaved")


@pytest.mark.parametrize("place", [("reference", "cpu", torch.float32)], indirect=True)
def test_they_compile_into_one_graph(place):
    check(place, (20, 16, 8, 3, 2), "interleaved", torch.compile(ours, backend="aot_eager", fullgraph=True))


@pytest.mark.parametrize("place", [("reference", "cpu", torch.float32)], indirect=True)
def test_frozen_weights_cost_no_product(place, monkeypatch):
    inputs, dy, names, options = with_addends(place, (20, 16, 8, 3, 2), **CASES["interleaved"])
    expected = output_and_gradients(ours, inputs, dy, names=names, **options)[5:]
    trained = {i: inputs[5 + i].requires_grad_() for i, name in enumerate(names) if "bias" not in name}
    monkeypatch.delattr("dropless.kernels.reference.sum_outer_products")
    found = torch.autograd.grad(ours(*inputs, names=names, **options), list(trained.values()), dy)
    assert all(torch.equal(gradient, expected[i]) for i, gradient in zip(trained, found, strict=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gate_up_bias": torch.zeros(3, 8)}, r"gate_up_bias is \[3, 8\] on cpu; it must be \[3, 16\]"),
        ({"down_adapter": Adapter(torch.zeros(3, 2, 8), torch.zeros(3, 4, 3))}, r"down_adapter has .* \[3, 4, rank\]"),
        ({"activation": Activation("gelu", alpha=2.0)}, "Only silu takes an alpha"),
        ({"activation": Activation(up_limit=0.0)}, "its limits and alpha positive"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    inputs = torch.zeros(1, 4), torch.zeros(3, 16, 4), torch.zeros(3, 4, 8), torch.tensor([[0]]), torch.ones(1, 1)
    with pytest.raises(DroplessError, match=message):
        apply_experts(*inputs, **options)
