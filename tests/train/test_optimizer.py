"""Against torch's own clipping and optimizers."""

import pytest
import torch

from dropless.parallel import Shard
from dropless.train.config import Optimizer
from dropless.train.optimizer import AdamW

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
COPY_DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16  # Triton's interpreter has no bf16
SHAPES = {"matrix": (3, 1500), "norm": (7,), "single": (1,), "empty": (0, 4)}


@pytest.fixture(autouse=True, params=["reference", "triton"])
def backend(request, monkeypatch):
    if request.param == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("DROPLESS_BACKEND", request.param)


def new_shards():
    shards = []
    for name, shape in SHAPES.items():
        master = torch.randn(shape, device=DEVICE)
        copy = None if name == "single" else master.to(COPY_DTYPE)
        shards.append(Shard(name, shape, (), master, torch.zeros_like(master), copy))
    return shards


def step(optimizer, shards, lr):
    norm = torch.cat([shard.gradient.flatten() for shard in shards]).norm()
    optimizer.step(lr, norm, norm.isfinite())


def values(optimizer, shards):
    tensors = [tensor for shard in shards for tensor in (shard.master, shard.compute, *optimizer.moments[shard.name])]
    return [tensor.clone() for tensor in (*tensors, optimizer.steps) if tensor is not None]


@pytest.mark.parametrize(("name", "max_norm"), [("AdamW", 1.0), ("AdamW", float("inf")), ("Adam", 1.0)])
def test_updates_equal_torchs(name, max_norm):
    shards = new_shards()
    optimizer = AdamW(shards, Optimizer(name=name, beta1=0.8, eps=1e-4, no_decay=("norm",)), max_norm, DEVICE)
    parameters = [torch.nn.Parameter(shard.master.double()) for shard in shards]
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
            ours = (shard.master, *optimizer.moments[shard.name])
            theirs = (parameter.detach(), expected.state[parameter]["exp_avg"], expected.state[parameter]["exp_avg_sq"])
            for got, want in zip(ours, theirs, strict=True):
                assert (got - want).norm() <= 1e-5 * want.norm()
            assert not shard.gradient.any()
            assert shard.compute is None or torch.equal(shard.compute, shard.master.to(COPY_DTYPE))


@pytest.mark.parametrize("earlier_steps", [0, 1])
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), 3e38])  # the last overflows only in the norm
def test_a_non_finite_step_changes_nothing_and_leaves_zero_gradients(poison, earlier_steps):
    shards = new_shards()
    optimizer = AdamW(shards, Optimizer(), 1.0, DEVICE)
    for number in range(earlier_steps + 1):
        for shard in shards:
            shard.gradient.normal_()
        if number == earlier_steps:
            shards[0].gradient[1, :2] = poison
            before = values(optimizer, shards)
        step(optimizer, shards, 0.1)
    torch.testing.assert_close(values(optimizer, shards), before, rtol=0, atol=0)
    assert not any(shard.gradient.any() for shard in shards)


def test_a_frozen_parameter_has_no_state_and_does_not_decay():
    frozen, trained = Shard("frozen", (4,), (), torch.ones(4, device=DEVICE)), new_shards()
    optimizer = AdamW([frozen, *trained], Optimizer(), 1.0, DEVICE)
    step(optimizer, trained, 0.5)
    assert "frozen" not in optimizer.moments
    assert frozen.master.tolist() == [1, 1, 1, 1]
