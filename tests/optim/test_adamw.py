"""Against torch's own clipping and optimizers."""

import pytest
import torch

from dropless.optim import AdamW
from dropless.parallel import Shard
from dropless.parallel.masters import SplitMaster
from dropless.parallel.shards import Placement, Run

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SHAPES = {"matrix": (3, 1500), "norm": (7,), "single": (1,), "empty": (0, 4)}
USUAL = {"betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "max_norm": 1.0}


@pytest.fixture(autouse=True, params=["reference", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("DROPLESS_BACKEND", request.param)


def new_shard(name, placement, values, split=True, sum_dtype=torch.float32):
    master = values.clone()
    if split:
        master = SplitMaster(values.bfloat16(), frozen=False)
        master[()] = values
    return Shard(name, placement.shape, placement.pieces(primary=True), master, torch.zeros_like(values).to(sum_dtype))


def new_shards(sum_dtype=torch.float32):
    return [
        new_shard(name, Placement.whole(shape), torch.randn(shape, device=DEVICE), name != "single", sum_dtype)
        for name, shape in SHAPES.items()
    ]


def step(optimizer, shards, lr):
    norm = torch.cat([shard.gradient.flatten() for shard in shards]).float().norm()
    optimizer.step(lr, norm, norm.isfinite())


def state_of(optimizer):
    return {shard.name: shard.master for shard in optimizer.state}


@pytest.mark.parametrize("sum_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "max_norm"), [("AdamW", 1.0), ("AdamW", float("inf")), ("Adam", 1.0)])
def test_updates_equal_torchs(name, max_norm, sum_dtype):
    shards = new_shards(sum_dtype)
    settings = USUAL | {"betas": (0.8, 0.95), "eps": 1e-4, "max_norm": max_norm}
    optimizer = AdamW(shards, DEVICE, **settings, no_decay={"norm"}, decoupled=name == "AdamW")
    parameters = [torch.nn.Parameter(shard.master[()].double()) for shard in shards]
    groups = [
        {"params": [p], "weight_decay": 0.0 if n == "norm" else 0.1} for n, p in zip(SHAPES, parameters, strict=True)
    ]
    expected = getattr(torch.optim, name)(groups, betas=(0.8, 0.95), eps=1e-4)

    for lr, size in [(0.1, 1.0), (0.03, 1e-3), (0.2, 5.0)]:  # the second step is too small to be clipped
        for shard, parameter, group in zip(shards, parameters, expected.param_groups, strict=True):
            parameter.grad, group["lr"] = shard.gradient.normal_(std=size).double(), lr
        step(optimizer, shards, lr)
        torch.nn.utils.clip_grad_norm_(parameters, max_norm)
        expected.step()

        for shard, parameter in zip(shards, parameters, strict=True):
            pairs = [(shard.master[()], parameter.detach())]
            pairs += [
                (state_of(optimizer)[f"{kind}/{shard.name}"], want) for kind, want in expected.state[parameter].items()
            ]
            for got, want in pairs:
                assert (got - want).norm() <= 1e-5 * want.norm()
            assert not shard.gradient.any()
        master = shards[0].master
        assert ((master.rounded.float() - master[()]).abs() <= (master[()].bfloat16().float() - master[()]).abs()).all()


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 3e38])  # the last overflows only in the norm
def test_a_non_finite_step_changes_nothing_and_leaves_zero_gradients(poison, earlier_steps, state_dtype):
    shards = new_shards(sum_dtype=state_dtype)
    optimizer = AdamW(shards, DEVICE, **USUAL, state_dtype=state_dtype)
    for number in range(earlier_steps + 1):
        for shard in shards:
            shard.gradient.normal_()
        if number == earlier_steps:
            shards[0].gradient[1, :2] = poison
            before = [shard.master[()].clone() for shard in (*shards, *optimizer.state)]
        step(optimizer, shards, 0.1)
    torch.testing.assert_close([shard.master[()] for shard in (*shards, *optimizer.state)], before, rtol=0, atol=0)
    assert not any(shard.gradient.any() for shard in shards)


def test_a_frozen_parameter_has_no_state_and_does_not_decay():
    frozen, trained = Shard("frozen", (4,), (), torch.ones(4, device=DEVICE)), new_shards()
    optimizer = AdamW([frozen, *trained], DEVICE, **USUAL)
    step(optimizer, trained, 0.5)
    assert not [name for name in state_of(optimizer) if "frozen" in name]
    assert frozen.master.tolist() == [1, 1, 1, 1]


def test_a_parameter_whose_state_is_new_takes_a_first_step():
    shards = new_shards()
    optimizer = AdamW(shards, DEVICE, **USUAL | {"weight_decay": 0.0})
    state_of(optimizer)["step/matrix"].fill_(200)
    before = shards[1].master[()]
    shards[1].gradient.fill_(0.1)
    step(optimizer, shards, 0.01)
    torch.testing.assert_close(before - shards[1].master[()], torch.full_like(before, 0.01))


def test_bf16_moments_follow_steps_that_are_too_small_to_round_to():
    (shard,) = shards = [new_shard("w", Placement.whole((4, 250)), torch.zeros(4, 250, device=DEVICE))]
    optimizer = AdamW(shards, DEVICE, **USUAL | {"betas": (0.9, 0.999)}, state_dtype=torch.bfloat16)
    square = state_of(optimizer)["exp_avg_sq/w"].fill_(1)
    for _ in range(20):
        step(optimizer, [shard], 0.1)
    assert square.float().mean().item() == pytest.approx(0.999**20, abs=1e-3)


def test_bf16_moments_round_alike_in_every_layout_and_back_end(monkeypatch):
    whole = Placement.whole((4, 6, 50))
    part = whole.select(0, [Run(2, 2)]).select(1, [Run(1, 1), Run(4, 1)]).select(2, [Run(25, 25)])
    gradient = torch.randn(whole.shape, device=DEVICE)

    def moments(placement):
        shard = new_shard("w", placement, torch.zeros(placement.local_shape, device=DEVICE))
        settings = USUAL | {"betas": (0.5, 0.5), "max_norm": float("inf")}  # so that the first step is exact
        optimizer = AdamW([shard], DEVICE, **settings, state_dtype=torch.bfloat16)
        for piece in shard.pieces:
            shard.gradient[piece.local] = gradient[piece.whole]
        step(optimizer, [shard], 0.1)
        return torch.stack([state.master for state in optimizer.state[:2]])

    of_part = moments(part)
    monkeypatch.setenv("DROPLESS_BACKEND", "reference")
    of_whole = moments(whole)
    assert not torch.equal(of_whole[0], (gradient / 2).bfloat16())
    assert torch.equal(of_part, of_whole[:, 2:, [1, 4], 25:])


def test_a_split_master_keeps_every_bit_and_a_frozen_one_keeps_a_remainder_only_if_it_must():
    bits = torch.randint(-(2**31), 2**31, (4000,), dtype=torch.int32, device=DEVICE)
    bits[:4] = torch.tensor([0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7FFFFFFF])  # two ties, the largest number, NaN
    values = bits.view(torch.float32)
    for frozen in (False, True):
        master = SplitMaster(values.bfloat16(), frozen)
        master[()] = values[:1].bfloat16().float().expand(4000)
        assert (master.remainder is None) == frozen
        master[()] = values
        torch.testing.assert_close(master[()], values, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(master.rounded.isnan(), values.isnan())
