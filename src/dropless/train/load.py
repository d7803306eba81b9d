"""Load a whole model into this process, from a run or from Hugging Face's format."""

from pathlib import Path

import torch

from dropless.models.build import model_from
from dropless.models.huggingface.folder import CONFIG
from dropless.models.huggingface.reading import Pretrained
from dropless.models.transformer import Transformer
from dropless.train.checkpoint.folder import checkpoints_under
from dropless.train.checkpoint.restore import open_weights, tokenizer_folder


def load_model(
    path: str | Path, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Transformer:
    """The model of a Hugging Face folder or hub name, of a checkpoint, or of a run's newest sound checkpoint.

    `model(tokens[B, S])` gives the logits. It is on the CPU and in float32 unless `device` and `dtype` say otherwise.
    """
    device, dtype = "cpu" if device is None else device, dtype or torch.float32
    if run := _as_run(path):
        source = open_weights(run)
        return model_from(source.model_config(), source.read, device, dtype)
    pretrained = Pretrained(path)
    return model_from(pretrained.config, pretrained.read, device, dtype)


def tokenizer_source(path: str | Path) -> str:
    """The folder or hub name that has the tokenizer of the model at `path`."""
    run = _as_run(path)
    return str(tokenizer_folder(run) if run else path)


def _as_run(path: str | Path) -> Path | None:
    folder = Path(path).expanduser()
    if (folder / CONFIG).is_file():
        return None
    return folder if (folder / "config.toml").is_file() or checkpoints_under(folder) else None
