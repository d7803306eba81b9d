"""`dropless export`: a run's weights as a folder that transformers loads."""

import dataclasses
from pathlib import Path

import torch

from dropless.data import load_tokenizer
from dropless.messages import DroplessError, logger
from dropless.models.huggingface.writing import write_pretrained
from dropless.train.checkpoint.manifest import TOKENIZER
from dropless.train.checkpoint.restore import open_weights

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def export(run: str | Path, out: str | Path, *, dtype: str = "bfloat16", drop_bias: bool = False) -> None:
    """Export one checkpoint, or a run's newest, whatever layout saved it. One matrix is in memory at a time."""
    if dtype not in DTYPES:
        raise DroplessError(f"--dtype is {dtype!r}, but it should be one of {', '.join(DTYPES)}.")
    source = open_weights(Path(run).expanduser())
    logger.info("Exporting %s", source.folder)
    config, folder = source.model_config(), source.folder / TOKENIZER
    if not config.eos_token_ids and source.manifest.files_of(TOKENIZER):
        # A flavour knows no special tokens, and without an end token transformers would generate for ever.
        tokenizer = load_tokenizer(folder)
        ends = () if tokenizer.eos_id is None else (tokenizer.eos_id,)
        config = dataclasses.replace(config, bos_token_id=tokenizer.bos_id, eos_token_ids=ends)
    write_pretrained(out, config, source.read, dtype=DTYPES[dtype], drop_bias=drop_bias, tokenizer_folder=folder)
