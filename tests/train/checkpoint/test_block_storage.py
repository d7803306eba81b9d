import itertools
import tempfile
from pathlib import Path

import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from dropless.train.checkpoint import storage
from dropless.train.checkpoint.restore import open_weights
from dropless.train.checkpoint.state import Block, Share
from tests.train.checkpoint.toy_state import (
    assert_resumes_at,
    open_run,
    progress_at,
    save_steps,
    tensors_at,
)


def draw_tiling(data, tensor):
    cuts = [sorted(data.draw(st.sets(st.integers(0, size), max_size=3)) | {0, size}) for size in tensor.shape]
    boxes = itertools.product(*([slice(*pair) for pair in itertools.pairwise(cut)] for cut in cuts))
    return [Block(tuple(side.start for side in box), tensor[box]) for box in boxes]


@given(st.lists(st.integers(1, 6), max_size=3), st.sampled_from(["async", "disabled"]), st.data())
def test_any_tiling_loads_into_any_other(shape, mode, data):
    saved, loaded, replica = torch.randn(shape), torch.full(shape, torch.nan), torch.full(shape, torch.nan)
    with tempfile.TemporaryDirectory() as folder:
        with open_run(Path(folder), async_mode=mode) as checkpoints:
            stale = [block._replace(primary=False) for block in draw_tiling(data, replica)]
            checkpoints.save({"optimizer/w": Share(tuple(shape), draw_tiling(data, saved) + stale)}, progress_at(1))
        with open_run(Path(folder)) as checkpoints:
            checkpoints.resume({"optimizer/w": Share(tuple(shape), draw_tiling(data, loaded) + stale)})
        index = tuple(slice(data.draw(st.integers(0, size)), data.draw(st.integers(0, size))) for size in shape[:2])
        assert torch.equal(open_weights(Path(folder)).reader.read("optimizer/w", index), saved[index])
    assert torch.equal(loaded, saved)
    assert torch.equal(replica, saved)


def test_a_large_state_is_spread_over_files_that_safetensors_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "FILE_BYTES", 100)
    save_steps(tmp_path, 1)
    files = sorted((tmp_path / "checkpoint/step-1").glob("*.safetensors"))
    assert len(files) == 3
    found = {key.partition("@")[0]: value for file in files for key, value in safetensors.torch.load_file(file).items()}
    torch.testing.assert_close(found, tensors_at(1), rtol=0, atol=0)
    assert_resumes_at(tmp_path, 1)
