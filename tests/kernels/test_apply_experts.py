import hypothesis
import hypothesis.strategies as st
import pytest
import torch

from dropless import DroplessError, apply_experts
from tests.kernels.oracle import (
    ACTIVATE,
    among_nans,
    assert_close,
    expected_results,
    make_case,
    on_every_backend,
    output_and_gradients,
)

pytestmark = on_every_backend


def check(place, inputs, dy, **options):
    found = output_and_gradients(apply_experts, inputs, dy, **options)
    options.pop("live_pairs", None)
    assert_close(found, expected_results(inputs, dy, **options), place.dtype)
    return found


# Each new width compiles kernels on a GPU, so a few odd ones are crossed with everything else.
@pytest.mark.parametrize("sizes", [(8, 128, 2, 1), (40, 24, 5, 2), (72, 136, 3, 3), (13, 7, 4, 2)])
@hypothesis.settings(max_examples=8, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(
    tokens=st.sampled_from([70, 0, 1, 2, 17, 64, 129, 300]),
    routing=st.sampled_from(["even", "one expert", "half skipped", "all skipped", "repeats"]),
    layouts=st.lists(st.sampled_from(["dense", "gaps", "transposed", "expanded"]), min_size=6, max_size=6),
)
def test_any_shape_stride_and_routing_matches_the_definition(place, sizes, tokens, routing, layouts):
    torch.manual_seed(tokens)
    inputs, dy = make_case(place, tokens, *sizes)
    ids, num_experts = inputs[3], sizes[2]
    inputs[3] = {
        "even": ids,
        "one expert": torch.full_like(ids, num_experts - 1),
        "half skipped": ids.where(torch.rand_like(inputs[4]) < 0.5, -1),
        "all skipped": torch.full_like(ids, -1),
        "repeats": torch.randint_like(ids, num_experts),
    }[routing]
    arrange = {
        "dense": lambda tensor: tensor,
        "gaps": among_nans,
        "transposed": lambda tensor: tensor.mT.contiguous().mT,
        "expanded": lambda tensor: tensor[:1].expand_as(tensor),
    }
    *inputs, dy = (arrange[layout](tensor) for layout, tensor in zip(layouts, [*inputs, dy], strict=True))
    check(place, inputs, dy)


@pytest.mark.parametrize("activation", ACTIVATE)
@pytest.mark.parametrize(("gated", "before"), [(True, False), (True, True), (False, False), (False, True)])
def test_each_form_of_expert(place, activation, gated, before):
    inputs, dy = make_case(place, 50, 40, 24, 5, 2, gated)
    check(place, inputs, dy, activation=activation, weight_before_experts=before)


def test_half_precision(place):
    place.dtype = torch.float16
    check(place, *make_case(place, 50, 40, 24, 5, 2))


@pytest.mark.parametrize("dim", [8, 40, 72])
def test_dense_tensors_lying_among_nans_are_read_only_within_their_bounds(place, dim):
    inputs, dy = make_case(place, 37, dim, 128, 2, 1)
    inputs = [among_nans(tensor.flatten(), offset=dim // 8 * 8 + dim % 3).view(tensor.shape) for tensor in inputs]
    assert torch.equal(check(place, inputs, dy)[0], apply_experts(*(tensor.clone() for tensor in inputs)))


def test_experts_with_no_tokens_get_zero_gradients(place):
    inputs, dy = make_case(place, 16, 40, 24, 4, 1)
    inputs[3] = torch.tensor([0] * 5 + [2] * 11, device=place.device)[:, None]
    _, _, dgate_up, ddown, _ = check(place, inputs, dy)
    assert not dgate_up[[1, 3]].any() and not ddown[[1, 3]].any()


def test_a_nan_stays_in_its_own_token_and_experts(place):
    inputs, dy = make_case(place, 16, 40, 24, 4, 1)
    inputs[3] = torch.tensor([0] * 5 + [2] * 11, device=place.device)[:, None]
    inputs[0][0] = torch.nan
    y, dx, dgate_up, ddown, _ = output_and_gradients(apply_experts, inputs, dy)
    assert y[0].isnan().all() and dgate_up[0].isnan().all()
    assert all(tensor[1:].isfinite().all() for tensor in (y, dx, dgate_up, ddown))


def test_a_token_does_not_depend_on_its_batch(place):
    (x, gate_up, down, ids, weights), _ = make_case(place, 200, 40, 24, 5, 2)
    whole, alone = (
        apply_experts(x, gate_up, down, ids, weights),
        apply_experts(x[7:8], gate_up, down, ids[7:8], weights[7:8]),
    )
    torch.testing.assert_close(alone, whole[7:8], **({"rtol": 0, "atol": 0} if place.device == "cuda" else {}))


@pytest.mark.parametrize("spare", [0, 9])
def test_live_pairs_sizes_the_buffers(place, spare):
    inputs, dy = make_case(place, 90, 40, 24, 5, 2)
    inputs[3] = inputs[3].where(inputs[3] < 2, -1)
    check(place, inputs, dy, live_pairs=int((inputs[3] >= 0).sum()) + spare)


@pytest.mark.parametrize("fault", ["too high", "too low", "no room"])
def test_a_pair_that_cannot_be_computed_is_never_dropped_silently(place, fault):
    inputs, _ = make_case(place, 20, 40, 24, 5, 2)
    inputs[3][3, 1] = {"too high": 5, "too low": -2, "no room": 0}[fault]
    live_pairs = 39 if fault == "no room" else None
    if place.backend == "reference":
        with pytest.raises(DroplessError, match="expert_ids holds"):
            apply_experts(*inputs, live_pairs=live_pairs)
    else:
        assert apply_experts(*inputs, live_pairs=live_pairs).isnan().all(1).sum() == 1


@pytest.mark.parametrize("wide", [True, False])
def test_weight_gradients_can_be_added_to_sums(place, wide):
    inputs, dy = make_case(place, 150, 72, 136, 3, 3)
    sums = [torch.ones_like(weight, dtype=torch.float32 if wide else place.dtype) for weight in inputs[1:3]]
    x, gate_up, down = (tensor.requires_grad_() for tensor in inputs[:3])
    for _ in range(2):
        apply_experts(*inputs, gradient_sums=tuple(sums)).backward(dy)
    assert gate_up.grad is None and down.grad is None
    found = [x.grad / 2, *((total - 1) / 2 for total in sums)]
    assert_close(found, expected_results(inputs, dy)[1:4], place.dtype, ["dx", "dgate_up", "ddown"])


def test_with_no_live_pair_the_sums_stay_as_they_are(place):
    inputs, dy = make_case(place, 150, 72, 136, 3, 3)
    sums = [torch.ones_like(weight, dtype=torch.float32) for weight in inputs[1:3]]
    leaves, ids = [tensor.requires_grad_() for tensor in inputs[:3]], torch.full_like(inputs[3], -1)
    apply_experts(*leaves, ids, inputs[4], gradient_sums=tuple(sums)).backward(dy)
    assert all((total == 1).all() for total in sums) and not leaves[0].grad.any()


@pytest.mark.parametrize("wanted", [0, 1, 2, 4])
def test_each_gradient_alone(place, wanted):
    inputs, dy = make_case(place, 50, 40, 24, 5, 2)
    expected = expected_results(inputs, dy)[min(wanted + 1, 4)]
    leaf = inputs[wanted].requires_grad_()
    assert_close(torch.autograd.grad(apply_experts(*inputs), leaf, dy), [expected], place.dtype, ["gradient"])


def test_a_retained_graph_gives_the_same_bits_again(place):
    inputs, dy = make_case(place, 50, 40, 24, 5, 2)
    leaves = [tensor.requires_grad_() for tensor in inputs[:3]]
    y = apply_experts(*inputs)
    first, second = (torch.autograd.grad(y, leaves, dy, retain_graph=keep) for keep in (True, False))
    assert all(map(torch.equal, first, second))
