import pytest
import torch

from dropless.parallel import Execution, Layout, ParallelModel
from tests.parallel.jobs import MODELS


@pytest.mark.gpu
def test_large_and_small_gradients_each_count_once(monkeypatch):
    model = ParallelModel(next(iter(MODELS.values())), Layout(), "cuda", Execution())
    gradients = [shard.gradient.normal_() for shard in model.shards]
    sizes = sorted(gradient.numel() for gradient in gradients)
    assert sizes[0] < sizes[-1]
    monkeypatch.setattr("dropless.parallel.gradients._LARGE", sizes[-1])
    torch.testing.assert_close(model.gradient_norm(), torch.cat([gradient.flatten() for gradient in gradients]).norm())
