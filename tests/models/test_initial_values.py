import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dropless.models.flavors import get_flavor
from dropless.models.initial import initial_values
from tests.models.strategies import boxes

CONFIG = get_flavor("deepseek_v3", "671B")
EXPERTS = "layers.7.moe.experts.gate_up"


@given(st.data(), st.lists(st.integers(1, 70), min_size=1, max_size=3).map(tuple))
def test_a_box_has_the_bits_of_that_part_of_the_whole(data, shape):
    box = data.draw(boxes(shape))
    assert initial_values(CONFIG, 3, EXPERTS, shape, box).equal(initial_values(CONFIG, 3, EXPERTS, shape)[box])


def test_a_corner_of_a_tensor_past_2_to_the_32_elements_is_made_alone():
    shape = (256, 4096, 7168)
    corner = initial_values(CONFIG, 0, EXPERTS, shape, (slice(254, 256), slice(4090, None)))
    assert corner.shape == (2, 6, 7168)
    assert corner.std().item() == pytest.approx(0.02, rel=0.03)


def test_values_are_normal_and_unrelated_across_rows_columns_experts_names_and_seeds():
    shape = (2, 512, 512)
    values = initial_values(CONFIG, 0, EXPERTS, shape)
    reference = torch.nn.init.trunc_normal_(torch.empty(shape), std=0.02, a=-0.06, b=0.06)
    levels = torch.tensor([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    torch.testing.assert_close(values.quantile(levels), reference.quantile(levels), rtol=0, atol=4e-4)
    # Structure would show as a singular value past the edge of a random matrix's spectrum.
    assert torch.linalg.matrix_norm(values, 2).max() < 1.02 * 2 * 512**0.5 * values.std()
    others = [initial_values(CONFIG, 1, EXPERTS, shape), initial_values(CONFIG, 0, EXPERTS.replace("7", "8"), shape)]
    for other in (*others, values.flip(0), values.roll(1, 1), values.roll(1, 2), values.mT):
        assert torch.cosine_similarity(values.flatten(), other.flatten(), dim=0).abs() < 0.01


def test_norms_start_at_one_biases_at_zero_and_deep_outputs_small():
    assert initial_values(CONFIG, 0, "norm.weight", (3,)).tolist() == [1, 1, 1]
    assert initial_values(CONFIG, 0, "layers.3.moe.router.selection_bias", (3,)).tolist() == [0, 0, 0]
    deep = initial_values(CONFIG, 0, "layers.49.attention.out.weight", (200, 200))
    assert deep.std().item() == pytest.approx(0.002, rel=0.03)


@pytest.mark.gpu
def test_a_gpu_makes_the_values_that_a_cpu_makes():
    arguments = (CONFIG, 0, EXPERTS, (256, 4096, 7168), (slice(200, 202), slice(0, 300)))
    torch.testing.assert_close(initial_values(*arguments, "cuda").cpu(), initial_values(*arguments), rtol=0, atol=1e-6)
