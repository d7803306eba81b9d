"""Small corpora and tokenizers for the data tests."""

import json
import random

import tokenizers

from dropless.data import load_tokenizer, open_data

WORDS = ["expert", "router", "token", "größe", "naïve", "数据", "shard", "loss,", "step.", "it's", "1234", "(a)"]


def prose(count, seed=0, words=20):
    """Documents that all differ."""
    chance = random.Random(seed)
    return [f"doc{number} " + " ".join(chance.choices(WORDS, k=words)) for number in range(count)]


def write_jsonl(path, values, column="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({column: value}) + "\n" for value in values))
    return path


def open_small(dataset, tokenizer=None, **settings):
    return open_data(str(dataset), tokenizer or load_tokenizer(None), **{"seq_len": 16, "vocab_size": 512} | settings)


def rows(batch):
    """Each sample's L + 1 tokens."""
    return [(*tokens, labels[-1]) for tokens, labels in zip(batch.tokens.tolist(), batch.labels.tolist(), strict=True)]


def epoch(data):
    return rows(data.batch(range(data.streams[0].count())))


def stream_tokens(dataset, tokenizer=None, **settings):
    """All the tokens of a corpus, as one sample."""
    count = open_small(dataset, tokenizer, **settings | {"seq_len": 1}).streams[0].token_count()
    return list(epoch(open_small(dataset, tokenizer, **settings | {"seq_len": count - 1}))[0])


def as_bytes(documents):
    return [token for text in documents for token in (*text.encode(), 0)]


def save_tokenizer(folder, style="byte_level", **config):
    """A small trained BPE in the manner of GPT-2, of Llama 2, or of later SentencePiece conversions."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    alphabet = []
    if style == "byte_level":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([*prose(30), "a b"], trainer)
    if style == "prepend":
        backend.pre_tokenizer = None
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    folder.mkdir(parents=True, exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return backend
