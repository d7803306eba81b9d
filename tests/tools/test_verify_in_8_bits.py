"""With a recipe, `dropless verify` passes every family's rounding, and fails a wrong scale or a stale cast."""

import functools

import pytest

from dropless import verify
from dropless.kernels.float8 import casts
from dropless.precision import linear, modules
from dropless.precision.recipes import RECIPES
from dropless.train.settings.presets import PRESETS

SAMPLED = [
    ("ernie4_5_moe_debug", "float8_rowwise"),  # tied embeddings
    ("flex_olmo_debug", "float8"),  # a norm after each branch
    ("qwen3_5_debug", "float8_blockwise"),  # parameters of a few values
]
CASES = [
    pytest.param(preset, recipe, marks=() if (preset, recipe) in SAMPLED else pytest.mark.exhaustive)
    for preset in PRESETS
    if "_debug" in preset
    for recipe in RECIPES
]


@pytest.mark.parametrize(("preset", "recipe"), CASES)
def test_rounding_alone_passes(preset, recipe):
    assert verify(None, {"preset": preset, "quantize.recipe": recipe})


def enlarge_the_weights_gradient_by_a_tenth(monkeypatch):
    def backward(ctx, dy, original=linear._Product.backward):
        dx, dweight, *rest = original(ctx, dy)
        return dx, 1.1 * dweight, *rest

    monkeypatch.setattr(linear._Product, "backward", staticmethod(backward))


def enlarge_the_scales_by_a_tenth(monkeypatch):
    def cast(x, largest, into, original=casts._cast):
        original(x, largest, into)
        into.scale.mul_(1.1)

    monkeypatch.setattr(casts, "_cast", cast)


def keep_the_first_casts(monkeypatch):
    for kind in (modules.Float8Linear, modules.Float8Experts):
        monkeypatch.setattr(kind, "cast_weights", functools.cache(kind.cast_weights))


@pytest.mark.parametrize("preset", ["flex_olmo_debug", pytest.param("gemma4_debug", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(
    "fault",
    [
        enlarge_the_weights_gradient_by_a_tenth,
        pytest.param(enlarge_the_scales_by_a_tenth, marks=pytest.mark.exhaustive),
        pytest.param(keep_the_first_casts, marks=pytest.mark.exhaustive),
    ],
)
def test_a_planted_fault_fails(fault, preset, monkeypatch):
    fault(monkeypatch)
    assert not verify(None, {"preset": preset, "quantize.recipe": "float8", "model.n_layers": 2})
