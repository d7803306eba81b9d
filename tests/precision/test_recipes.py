"""Converted layers against fp32, in every way that an unconverted one can be called."""

import copy
import logging

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import dropless
from dropless.precision import weights_unchanged
from dropless.precision.recipes import RECIPES
from tests.kernels.oracle import GPU, among_nans

every_recipe = pytest.mark.parametrize("recipe", list(RECIPES))
DEVICES = [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]


def results(layer, x, dy, call=None):
    x = x.detach().requires_grad_()
    y = (call or layer)(x)
    return [y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy)]


def errors(found, expected):
    pairs = zip(found, expected, strict=True)
    return [float((ours.double() - theirs.double()).norm() / theirs.double().norm()) for ours, theirs in pairs]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def converted(layer, recipe):
    layer = copy.deepcopy(layer)
    dropless.convert(layer, recipe)
    return layer


def small_moe(**options):
    return dropless.MoE(72, 40, 4, 2, shared_experts=1, **options)


@every_recipe
@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize(("dim", "expert_dim", "before"), [(256, 128, False), (200, 72, True)])
def test_a_converted_moe_is_within_12_percent_of_fp32(recipe, device, dtype, dim, expert_dim, before):
    layer = dropless.MoE(dim, expert_dim, 4, 2, shared_experts=1, weight_before_experts=before).to(device, dtype)
    x, dy = torch.randn(2, 3, 67, dim, device=device, dtype=dtype)
    exact, chosen = copy.deepcopy(layer).float(), []
    exact.router.replay = lambda ids: chosen.append(ids) or ids
    expected = results(exact, x.float(), dy.float())
    layer.router.replay = lambda ids: chosen[0]
    assert dropless.convert(layer, recipe) == ["experts", "shared_experts.gate_up", "shared_experts.down"]
    found = errors(results(layer, x, dy), expected)
    assert min(found) > 0.02
    assert max(found) < 0.12


@every_recipe
@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize("tokens", [1, 150])
def test_a_converted_linear_layer_of_awkward_sizes_is_within_12_percent_of_fp32(recipe, device, dtype, tokens):
    layer = nn.Linear(133, 259, device=device, dtype=dtype)
    x, dy = (torch.randn(tokens, width, device=device, dtype=dtype) for width in (133, 259))
    expected = results(copy.deepcopy(layer).float(), x.float(), dy.float())
    assert max(errors(results(converted(layer, recipe), x, dy), expected)) < 0.12


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_linear_layers_compute_what_torchao_emulates(recipe):
    from dataclasses import replace

    float8 = pytest.importorskip("torchao.float8")
    layer, (x, dy) = nn.Sequential(nn.Linear(64, 64, bias=False)), torch.randn(2, 48, 64)
    config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    theirs = float8.convert_to_float8_training(copy.deepcopy(layer), config=config)
    assert max(errors(results(converted(layer, f"float8_{recipe}"), x, dy), results(theirs, x, dy))) < 1e-6


@every_recipe
def test_expanded_transposed_and_sliced_tensors_equal_contiguous_ones(recipe):
    layer, x = converted(small_moe(), recipe), torch.randn(33, 72)
    dy = torch.ones(()).expand(33, 72)
    expected = results(layer, x, dy.contiguous())
    for found in (results(layer, among_nans(x), dy), results(layer, x.T.contiguous().T, among_nans(dy, order=(1, 0)))):
        torch.testing.assert_close(found, expected)


@every_recipe
def test_an_expert_without_tokens_gets_zero_gradients_and_skipped_pairs_add_nothing(recipe, monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: new_empty(*args, **kwargs).fill_(448))
    experts = converted(dropless.MoE(72, 40, 4, 1), recipe).experts
    ids = torch.tensor([0] * 44 + [1] + [3] * 19 + [-1] * 7)[:, None]
    x, dy = torch.randn(2, len(ids), 72)
    y, dx, *gradients = results(experts, x, dy, lambda x: experts(x, ids, torch.ones(ids.shape)))
    assert not any(part.any() for part in (y[64:], dx[64:], gradients[0][2], gradients[1][2]))
    tight = results(experts, x, dy, lambda x: experts(x, ids, torch.ones(ids.shape), live_pairs=64))
    assert_same([y, dx, *gradients], tight)


@every_recipe
@pytest.mark.parametrize("tokens", [0, 5])
def test_no_tokens_and_zero_tokens_give_zero_gradients(recipe, tokens):
    found = results(converted(small_moe(), recipe), torch.zeros(tokens, 72), torch.zeros(tokens, 72))
    assert found[0].shape == (tokens, 72)
    assert not any(tensor.any() for tensor in found)


@every_recipe
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_output(recipe, poison):
    layer, x = converted(small_moe(), recipe), torch.randn(5, 72)
    x[3, 70] = poison
    ids = torch.zeros(5, 1, dtype=torch.int64)
    assert not layer.experts(x, ids, torch.ones(5, 1))[3].isfinite().any()
    assert not layer.shared_experts(x)[3].isfinite().any()


@every_recipe
@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize(("size", "weight"), [(1e35, 1e-3), (1e-3, 1e35)])
def test_huge_values_give_finite_results(recipe, device, dtype, size, weight):
    layer = nn.Linear(256, 16, bias=False, device=device, dtype=dtype)
    nn.init.constant_(layer.weight, weight)
    x, dy = (torch.full((2, width), size, device=device, dtype=dtype) for width in (256, 16))
    layer.requires_grad_(False)
    found, expected = (results(nn.Identity(), x, dy, call) for call in (converted(layer, recipe), layer))
    assert max(errors(found, expected)) < 0.12


@every_recipe
@pytest.mark.parametrize(("device", "dtype"), DEVICES)
@pytest.mark.parametrize(("size", "weight"), [(1e35, 1e-35), (1e-35, 1e35)])
def test_huge_values_give_finite_results_in_the_experts(recipe, device, dtype, size, weight):
    experts = dropless.MoE(256, 128, 4, 1, device=device, dtype=dtype).experts
    experts.gate_up.data.fill_(weight)
    x, ids = torch.full((2, 256), size, device=device, dtype=dtype), torch.zeros(2, 1, dtype=torch.int64, device=device)
    with torch.no_grad():
        found, expected = (
            each(x, ids, torch.ones(2, 1, device=device)) for each in (converted(experts, recipe), experts)
        )
    assert errors([found], [expected])[0] < 0.12


@every_recipe
def test_a_write_through_data_is_seen_by_the_next_call(recipe):
    layer, other, (x, dy) = converted(small_moe(), recipe), converted(small_moe(), recipe), torch.randn(2, 9, 72)
    with weights_unchanged(layer):
        results(layer, x, dy)
    results(layer, x, dy)
    for weight, new in zip(layer.parameters(), other.parameters(), strict=True):
        weight.data.copy_(new)
    assert_same(results(layer, x, dy), results(other, x, dy))


@every_recipe
def test_weights_are_cast_once_while_they_are_promised_unchanged(recipe):
    layer, (x, dy) = converted(small_moe(), recipe), torch.randn(2, 9, 72)
    expected = results(layer, x, dy)
    with weights_unchanged(layer):
        for name, weight in layer.named_parameters():
            if "experts" in name:
                weight.data.fill_(torch.nan)
        assert_same(results(layer, x, dy), expected)


@pytest.mark.parametrize(
    "compute",
    [
        lambda layer: prune.l1_unstructured(layer.experts, "down", 0.3),
        lambda layer: prune.l1_unstructured(layer.shared_experts.down, "weight", 0.3),
        lambda layer: parametrizations.weight_norm(layer.shared_experts.down),
    ],
)
def test_weights_that_are_computed_at_each_call_are_never_held(compute):
    layer, (x, dy) = converted(small_moe(), "float8"), torch.randn(2, 9, 72)
    compute(layer)
    for weight in layer.parameters():
        weight.data.mul_(2)
    with weights_unchanged(layer):
        found = results(layer, x, dy)
    assert_same(found, results(layer, x, dy))


@pytest.mark.parametrize("recipe", ["float8", "mxfp8"])
def test_compiling_and_recomputing_change_nothing(recipe):
    layer, (x, dy) = converted(small_moe(), recipe), torch.randn(2, 9, 72)
    expected = results(layer, x, dy)

    def recomputed(x):
        return checkpoint(layer, x, use_reentrant=False)

    assert_same(results(layer, x, dy, recomputed), expected)
    compiled = torch.compile(recomputed, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(layer, x, dy, compiled), expected)
    with weights_unchanged(layer):
        torch.testing.assert_close(results(layer, x, dy, compiled), expected)


def test_autocast_frozen_weights_and_no_grad():
    layer, x = converted(small_moe(), "float8"), torch.randn(9, 72)
    expected = results(layer, x, x)
    with torch.no_grad():
        assert_same(layer(x), expected[0])
    with torch.autocast("cpu", torch.bfloat16):
        assert layer.shared_experts(x).dtype == torch.bfloat16
        y = layer(x)
    y.backward(x.to(y.dtype))
    assert max(errors([y.detach(), layer.experts.down.grad], [expected[0], expected[4]])) < 0.12
    layer.requires_grad_(False)
    assert_same(results(nn.Identity(), x, x, layer), expected[:2])


def test_gradient_sums_receive_what_autograd_would():
    layer, (x, dy) = converted(dropless.MoE(72, 40, 4, 2), "float8"), torch.randn(2, 9, 72)
    expected = results(layer, x, dy)[-2:]
    layer.experts.gradient_sums = tuple(torch.ones_like(weight) for weight in layer.experts.parameters())
    layer(x.requires_grad_()).backward(dy)
    torch.testing.assert_close([total - 1 for total in layer.experts.gradient_sums], expected)


def test_emulation_is_announced(caplog):
    converted(small_moe(), "mxfp8")(torch.randn(3, 72))
    notices = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert sum("will not be faster" in message for message in notices) == 2


def test_float8_leaves_thin_products_as_they_were_and_says_so(caplog):
    layer, x = dropless.MoE(1024, 16, 2, 1, shared_experts=1), torch.randn(3, 1024)
    assert_same(converted(layer, "float8")(x), layer(x))
    assert "Too thin to gain from 8 bits, and so still multiplied as before: experts, shared_experts" in caplog.text
    assert "float8 changes nothing in this model" in caplog.text
    assert errors([converted(layer, "float8_tensorwise")(x).detach()], [layer(x).detach()])[0] > 0.02
    converted(nn.Sequential(nn.Linear(1024, 8), nn.Linear(8, 8)), "float8")
    assert "Converted to float8: 1. Too thin" in caplog.text


@pytest.mark.gpu
@pytest.mark.skipif(GPU and torch.cuda.get_device_properties(0).total_memory < 2**35, reason="needs 32 GB")
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_the_sum_of_a_llama_4_layer_can_be_differentiated(recipe):
    options = {"score": "sigmoid", "weight_before_experts": True, "device": "cuda", "dtype": torch.bfloat16}
    layer = dropless.MoE(4096, 8192, 2, 1, shared_experts=1, **options)
    x = torch.randn(1, 8192, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    expected = results(layer, x, torch.ones_like(x))
    if recipe:
        dropless.convert(layer, recipe)
    y = layer(x)
    y.sum().backward()
    assert max(errors([y.detach(), x.grad, *(weight.grad for weight in layer.parameters())], expected)) < 0.12
