"""Continue a text with a trained or pretrained model."""

from pathlib import Path

import torch

from dropless.data.tokenizer import ByteTokenizer, load_tokenizer
from dropless.messages import notice
from dropless.models.huggingface.folder import end_tokens, find_folder
from dropless.models.sampling import check_sampling, sample
from dropless.train.load import load_model, tokenizer_source


def generate_text(
    path: str | Path,
    prompt: str,
    *,
    max_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
    tokenizer: str | None = None,
) -> str:
    """`prompt` and its continuation by the model of a run's folder, a Hugging Face folder or a hub name."""
    check_sampling(max_tokens, temperature, top_p)
    on_gpu = torch.cuda.is_available()
    model = load_model(path, device="cuda" if on_gpu else "cpu", dtype=torch.bfloat16 if on_gpu else torch.float32)
    folder = Path(source := tokenizer_source(path)).expanduser()
    folder = folder if folder.is_dir() else find_folder(source)
    codec = load_tokenizer(tokenizer or folder, optional=tokenizer is None)
    ends = set() if codec.eos_id is None else {codec.eos_id}
    if not isinstance(codec, ByteTokenizer):
        ends |= {*model.config.eos_token_ids, *end_tokens(folder)}
    elif tokenizer is None and not (folder / "tokenizer.json").is_file():
        notice(f"{path} has no tokenizer, so text is read and written as bytes; name one with --tokenizer.")

    # A document follows a beginning token if there is one, and else the end of the one before.
    opening = [token for token in (codec.bos_id, codec.eos_id) if token is not None][:1]
    prompt_ids = codec.encode(prompt) or opening
    tokens = sample(
        model,
        prompt_ids,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        stop=ends,
        vocab_size=codec.vocab_size,
    )
    # Decoded apart from the prompt, the first new token could lose its leading space.
    return prompt + codec.decode([*prompt_ids, *tokens])[len(codec.decode(prompt_ids)) :]
