"""Continue a text, or a conversation, with a trained or pretrained model."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from dropless.data.tokenizer import Tokenizer
from dropless.messages import DroplessError
from dropless.models.sampling import check_sampling, sample
from dropless.train.callbacks.console import printable
from dropless.train.load import load_for_generation

# In gpt-oss's format, a role, a channel's name or a content type follows each of these, until the message begins.
_BEFORE_HEADER, _AFTER_HEADER = ("<|start|>", "<|channel|>", "<|constrain|>"), "<|message|>"


def generate(
    path: str | Path,
    prompt: str | None,
    *,
    chat: bool = False,
    system: str | None = None,
    base: str | None = None,
    max_new_tokens: int = 200,
    temperature: float = 0.8,
    top_p: float = 0.95,
    seed: int = 0,
) -> str:
    """Print `prompt` and its continuation as it comes, and return the two joined.

    `path` is a run's folder, a Hugging Face folder or a hub name. With `chat`, the prompt is a user's message and only
    the reply is printed; with none, each line of the standard input is one. The last reply is returned.
    """
    check_sampling(max_new_tokens, temperature, top_p)
    if not chat and (prompt is None or system is not None):
        raise DroplessError("Give a --prompt to continue, or --chat. A --system message needs --chat.")
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model, tokenizer, ends = load_for_generation(path, device, dtype, base)
    ends.update(tokenizer.reply_end_ids() if chat else ())

    def continuation(ids: list[int], turn: int = 0) -> Iterator[int]:
        options: dict[str, Any] = {"max_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
        return sample(model, ids, seed=seed + turn, stop=ends, vocab_size=tokenizer.vocab_size, **options)

    if prompt is not None and not chat:
        # A document follows a beginning token if there is one, and else the end of the one before.
        opening = [token for token in (tokenizer.bos_id, tokenizer.eos_id) if token is not None][:1]
        ids = tokenizer.encode(prompt) or opening
        return _print_stream(prompt, _decode_stream(tokenizer, ids, continuation(ids)))
    messages, reply = [] if system is None else [{"role": "system", "content": system}], ""
    tokenizer.encode_chat([*messages, {"role": "user", "content": "?"}])  # to refuse before anything has been typed
    for turn, line in enumerate(_typed_lines() if prompt is None else [prompt]):
        messages.append({"role": "user", "content": line})
        ids = tokenizer.encode_chat(messages)
        reply = _print_reply(tokenizer, ids, continuation(ids, turn))
        messages.append({"role": "assistant", "content": reply})
    return reply


def _typed_lines() -> Iterator[str]:
    """Until the input ends, as it does with Ctrl-D."""
    with contextlib.suppress(EOFError):
        while True:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line


def _print_reply(tokenizer: Tokenizer, prompt_ids: list[int], tokens: Iterable[int]) -> str:
    """Special tokens set a reply's headers and reasoning apart, as in gpt-oss. Only its last part is its content."""
    before_header = _BEFORE_HEADER if _AFTER_HEADER in tokenizer.added_tokens else ()
    parts = itertools.groupby(tokens, lambda token: tokenizer.decode([token]) == tokenizer.decode([token], True))
    texts, opener = [], ""
    for is_text, part in parts:
        if not is_text:
            opener = tokenizer.decode(list(part)[-1:], True)
        elif opener not in before_header:
            texts.append(_print_stream("", _decode_stream(tokenizer, prompt_ids, part)))
    return texts[-1] if texts else _print_stream("", ())


def _print_stream(whole: str, texts: Iterable[str]) -> str:
    shown = 0
    for text in texts:
        whole += text
        cleaned = printable(whole.removesuffix("\r"))  # a line feed may follow
        print(cleaned[shown:], end="", flush=True)
        shown = len(cleaned)
    print()
    return whole


def _decode_stream(tokenizer: Tokenizer, prompt_ids: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """Decode each token after those before it: alone it may lose a leading space, or be part of a character."""
    ids = list(prompt_ids)
    text = tokenizer.decode(ids)
    shown = len(text)
    for token in tokens:
        ids.append(token)
        text = tokenizer.decode(ids)
        complete = len(text.rstrip("\N{REPLACEMENT CHARACTER}"))
        yield text[shown:complete]
        shown = max(shown, complete)
    yield text[shown:]
