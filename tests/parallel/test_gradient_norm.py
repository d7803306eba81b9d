import pytest
import torch

from dropless.parallel import Execution, Layout, ParallelModel
from tests.parallel.jobs import MODELS


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sum_dtype", [torch.float32, torch.bfloat16])
def test_large_and_small_gradients_each_count_once_and_in_fp32(device, sum_dtype, monkeypatch):
    model = ParallelModel(MODELS["mixtral"], Layout(), device, Execution(torch.bfloat16, sum_dtype=sum_dtype))
    gradients = [shard.gradient.normal_() for shard in model.shards]
    sizes = sorted(gradient.numel() for gradient in gradients)
    assert sizes[0] < sizes[-1] and {gradient.dtype for gradient in gradients} == {sum_dtype}
    monkeypatch.setattr("dropless.parallel.gradients._LARGE", sizes[-1])
    expected = torch.cat([gradient.flatten() for gradient in gradients]).double().norm()
    torch.testing.assert_close(model.gradient_norm(), expected.float())
