import pytest
import torch
from torch.utils.checkpoint import checkpoint

import dropless
from tests.kernels.oracle import on_every_backend
from tests.moe.plain import plain_aux_loss, plain_choice


def counts_of(layer):
    return dropless.update_balance(layer)[""].tokens_per_expert.tolist()


def expected_counts(layer, x):
    ids = plain_choice(x.double() @ layer.router.weight.double().T, layer.router.selection_bias, 2)
    return ids.flatten().bincount(minlength=8).tolist()


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_the_losses_are_taken_per_sequence_without_padding_and_scaled(score):
    layer = dropless.MoE(16, 8, 8, 2, score=score, aux_loss=0.3, z_loss=0.02)
    x, lengths = torch.randn(3, 12, 16, requires_grad=True), [12, 5, 9]
    dropless.scale_balancing_losses(layer, 0.25)
    (0 * layer(x, torch.arange(12) < torch.tensor(lengths)[:, None])).sum().backward()

    wide, router = (tensor.detach().double().requires_grad_() for tensor in (x, layer.router.weight))
    logits = [sequence[:length] @ router.T for sequence, length in zip(wide, lengths, strict=True)]
    aux = 0.25 * 0.3 * sum(plain_aux_loss(each, plain_choice(each, 0, 2, score), score) for each in logits) / 3
    z = 0.25 * 0.02 * sum(each.logsumexp(1).square().mean() for each in logits) / 3
    (aux + z).backward()
    figures = dropless.update_balance(layer)[""]
    found = [x.grad, layer.router.weight.grad, figures.aux_loss, figures.z_loss]
    torch.testing.assert_close(
        [each.double() for each in found], [wide.grad, router.grad, aux, z], rtol=1e-4, atol=1e-9
    )
    assert figures.tokens_per_expert.sum() == 2 * sum(lengths)


@on_every_backend
def test_recomputation_and_validation_do_not_count(place):
    layer = dropless.MoE(40, 24, 8, 2, device=place.device, dtype=place.dtype)
    x = torch.randn(20, 40, device=place.device, dtype=place.dtype)
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    with torch.no_grad():
        layer(x)
    layer.eval()(x).sum().backward()
    assert counts_of(layer) == expected_counts(layer, x)
    assert counts_of(layer) == [0] * 8


def test_forward_passes_in_flight_together_each_count_once():
    layer, x = dropless.MoE(16, 8, 8, 2, aux_loss=0.1), torch.randn(3, 20, 16)
    for y in [layer(part) for part in x]:
        y.sum().backward()
    assert counts_of(layer) == expected_counts(layer, x)


def test_a_frozen_router_still_counts():
    layer, x = dropless.MoE(16, 8, 8, 2, aux_loss=0.1), torch.randn(20, 16)
    layer.router.requires_grad_(False)
    layer(x).sum().backward()
    assert counts_of(layer) == expected_counts(layer, x)


def test_the_totals_are_not_buffers_that_a_wrapper_would_broadcast_or_cast():
    assert list(dict(dropless.MoE(16, 8, 8, 2).named_buffers())) == ["router.selection_bias"]


def test_the_bias_and_counts_stay_exact_in_a_bf16_layer():
    layer = dropless.MoE(16, 8, 3, 1, bias_rate=1e-3)
    layer.router.selection_bias.fill_(1.001)
    layer.to(torch.bfloat16).balance.tokens_per_expert += torch.tensor([40961, 40959, 40960])
    dropless.update_balance(layer)
    torch.testing.assert_close(layer.router.selection_bias, torch.tensor([1.0, 1.002, 1.001]), rtol=0, atol=1e-6)


def test_a_bias_assigned_in_bf16_becomes_fp32():
    layer = dropless.MoE(16, 8, 3, 1)
    layer.load_state_dict({name: tensor.bfloat16() for name, tensor in layer.state_dict().items()}, assign=True)
    assert layer.router.selection_bias.dtype == torch.float32


@pytest.mark.parametrize("scaled", [False, True])
def test_fp16_autocast_without_a_scale_for_the_losses_gets_a_notice(scaled, caplog):
    layer = dropless.MoE(16, 8, 3, 1, aux_loss=0.1)
    if scaled:
        dropless.scale_balancing_losses(layer, torch.tensor([1024.0]))
    with torch.autocast("cpu", torch.float16):
        layer(torch.randn(5, 16))
    assert ("GradScaler" in caplog.text) != scaled


def test_the_bias_stays_when_told_to():
    layer = dropless.MoE(16, 8, 8, 2, bias_rate=1e-3)
    layer(torch.randn(20, 16)).sum().backward()
    dropless.update_balance(layer, move_bias=torch.tensor(False))
    assert not layer.router.selection_bias.any()


def test_the_bias_evens_out_a_skewed_load():
    model = torch.nn.Sequential(dropless.MoE(16, 8, 8, 2, score="sigmoid", bias_rate=0.01))
    x, loads = torch.randn(400, 16) + 2 * torch.randn(16), []
    for _ in range(60):
        model(x).sum().backward()
        loads.append(dropless.update_balance(model)["0"].tokens_per_expert.max() / 100)
    assert loads[0] > 2 and loads[-1] < 1.3
