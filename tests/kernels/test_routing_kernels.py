import pytest
import torch

from dropless.kernels.backend import backend_for
from dropless.kernels.routing import choose_experts, count_experts
from dropless.moe import Router
from tests.kernels.oracle import assert_close, on_every_backend
from tests.moe.plain import plain_weights

pytestmark = on_every_backend


def plain_choice(scores, top_k, groups, top_groups, top2):
    size = len(scores) // groups
    merit = [sum(sorted(scores[g * size : (g + 1) * size])[-2 if top2 else -1 :]) for g in range(groups)]
    allowed = sorted(range(groups), key=lambda g: -merit[g])[:top_groups]
    return sorted((e for e in range(len(scores)) if e // size in allowed), key=lambda e: -scores[e])[:top_k]


@pytest.mark.parametrize(
    ("num_experts", "top_k", "sigmoid", "groups", "top_groups", "top2"),
    [(1, 1, False, 1, 1, True), (7, 7, True, 1, 1, True), (24, 4, True, 4, 2, True), (160, 6, False, 8, 3, False)],
)
def test_the_best_biased_scores_are_chosen(place, num_experts, top_k, sigmoid, groups, top_groups, top2):
    logits, bias = torch.randn(37, num_experts), torch.randn(num_experts) * 0.1 - 1
    scores = (logits.double().sigmoid() if sigmoid else logits.double().softmax(1)) + bias
    found = choose_experts(logits.to(place.device), bias.to(place.device), top_k, sigmoid, groups, top_groups, top2)
    assert found.tolist() == [plain_choice(row, top_k, groups, top_groups, top2) for row in scores.tolist()]


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf, -torch.inf])
def test_ties_and_nans_choose_distinct_experts_lowest_first(place, value):
    logits = torch.full((3, 24), value, device=place.device)
    assert choose_experts(logits, torch.zeros_like(logits[0]), 4, True, 4, 2, True).tolist() == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("used", "shift"), [("weights", -100), ("logits", 0), ("x", 0), ("weights logits x", 0)])
def test_the_routers_results_have_their_gradients_together_and_alone(place, score, normalize, used, shift):
    """Logits near -100 have sigmoids that fp32 cannot hold, but their ratios are ordinary."""
    router = Router(9, 11, 3, score=score, normalize=normalize, route_scale=1.5, device=place.device)
    x = torch.randn(150, 9, device=place.device)
    x[:, 0], router.weight.data[:, 0] = 1, shift * normalize
    wide_x, wide_weight = (tensor.detach().double().requires_grad_() for tensor in (x, router.weight))
    ids, weights, logits, shared = router(x.requires_grad_(), share_gradient=True)
    wide_logits = wide_x @ wide_weight.T
    wide_weights = plain_weights(wide_logits, ids.long(), score, normalize, 1.5)
    pairs = {"weights": (weights, wide_weights), "logits": (logits, wide_logits), "x": (shared, wide_x)}
    found, expected = (0 * router.weight.sum(), 0 * wide_weight.sum())
    for ours, theirs in map(pairs.get, used.split()):
        factor = torch.randn_like(ours)
        found, expected = found + (ours * factor).sum(), expected + (theirs * factor).sum()
    (dx, dweight), (wide_dx, wide_dweight) = (
        torch.autograd.grad(total, leaves)
        for total, leaves in [(found, [x, router.weight]), (expected, [wide_x, wide_weight])]
    )
    expected = [wide_weights.detach(), wide_dx[:, 1:], wide_dweight]
    assert_close([weights.detach(), dx[:, 1:], dweight], expected, torch.float32, ["weights", "x", "weight"])


@pytest.mark.parametrize(("rows", "length", "num_experts"), [(3, 700, 5), (1, 130, 200), (2, 0, 5), (0, 4, 5)])
def test_counts(place, rows, length, num_experts):
    ids = torch.randint(-1, num_experts, (rows, length))
    expected = [[row.count(expert) for expert in range(num_experts)] for row in ids.tolist()]
    assert count_experts(ids.to(place.device), num_experts).tolist() == expected


@pytest.mark.parametrize(("tokens", "top_k", "num_experts"), [(150, 3, 4), (60, 5, 131), (0, 3, 4)])
def test_pairs_are_sorted_by_expert_and_then_by_token(place, tokens, top_k, num_experts):
    ids, weights = torch.randint(-1, num_experts, (tokens, top_k)), torch.rand(tokens, top_k)
    pairs = sorted((e, t, k) for t, row in enumerate(ids.tolist()) for k, e in enumerate(row) if e >= 0)
    ids, on_device = ids.to(place.device), weights.to(place.device)
    routes = backend_for(ids).sort_pairs(ids, on_device, num_experts, len(pairs))
    counts = [sum(e == expert for e, _, _ in pairs) for expert in range(num_experts)]
    assert routes.offsets.tolist() == [sum(counts[:expert]) for expert in range(num_experts + 1)]
    assert routes.busiest.tolist() == sorted(range(num_experts), key=lambda expert: -counts[expert])
    assert routes.tokens.tolist() == [t for _, t, _ in pairs]
    assert routes.weights.tolist() == [weights[t, k].item() for _, t, k in pairs]
    assert [routes.rows[t, k].item() for _, t, k in pairs] == list(range(len(pairs)))
    assert torch.equal(routes.rows < 0, ids < 0)
