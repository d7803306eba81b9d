"""From a job's data settings to its training and validation samples."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from dropless.data.held_out import hold_out, keep_apart, shared_files
from dropless.data.pairs import open_pairs
from dropless.data.read.files import find_files
from dropless.data.samples.batches import Samples, TrainingData, ValidationData
from dropless.data.samples.mixture import Mixture, Pool, parse_mixture
from dropless.data.samples.stream import Stream
from dropless.data.sources import Corpus, CorpusReader
from dropless.data.text.record_kinds import PAIRS
from dropless.data.tokenizer import Tokenizer
from dropless.messages import DroplessError, notice

# A run keeps the format that it began with. Format 1 reads records by documents_v1.py, has stream packing and windows
# of one shard, and trains on validation files that training.dataset includes.
DATA_FORMAT = 2
WINDOW_SHARDS = 32


@dataclass(frozen=True)
class Validation:
    """Which data to validate on. With no data set, some of the training data is held out."""

    dataset: str | None = None
    dataset_path: str | None = None
    seq_len: int | None = None
    enable: bool = True  # If not, the data set is only kept out of training, as far as it is on this machine.

    def corpora(self, reader: CorpusReader) -> list[Corpus]:
        if not (self.dataset or self.dataset_path):
            return []
        names, _ = parse_mixture(self.dataset or "", "validation.dataset")
        if self.enable:
            return [reader.open(name, self.dataset_path, "validation") for name in names]
        with contextlib.suppress(DroplessError):
            local = [name for name in names if find_files(self.dataset_path or name)]
            return [reader.open(name, self.dataset_path, "validation") for name in local]
        return []


def open_data(
    dataset: str,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    vocab_size: int,
    seed: int = 0,
    dataset_path: str | None = None,
    text_column: str | None = None,
    packing: Literal["whole", "stream"] | None = None,
    by_epochs: bool = False,
    document_masks: bool = False,
    validation: Validation | None = None,
    data_format: int = DATA_FORMAT,
    drop_unwritten: bool = False,
) -> TrainingData:
    """Find and check the data, and prepare its first shard. Any number of processes may call this at once."""
    if data_format == 1 and packing == "whole":
        raise DroplessError("training.packing is 'whole', but a run of training.data_format 1 has only 'stream'.")
    reader = CorpusReader(tokenizer, vocab_size, text_column, document_masks, data_format, drop_unwritten)
    names, weights = parse_mixture(dataset, "training.dataset")
    corpora = [reader.open(name, dataset_path, "training") for name in names]
    given = validation.corpora(reader) if validation else []
    if data_format > 1:
        kept, given = keep_apart(reader, corpora, given)
        corpora, weights = list(filter(None, kept)), list(itertools.compress(weights, kept))
    elif shared := shared_files(corpora, given):
        notice(f"This run began by training on {shared[0].name}, which is validation data too, and goes on so.")

    seeds = [f"{seed}.{number}" for number in range(len(corpora))]
    chat = [corpus.holds_chat(order) for corpus, order in zip(corpora, seeds, strict=True)]
    packing = packing or ("whole" if any(chat) and data_format > 1 else "stream")
    stream_of = functools.partial(_open_stream, whole=packing == "whole", data_format=data_format)

    length = (validation.seq_len or seq_len) if validation and validation.enable else 0  # of a validation sample
    streams: Sequence[Samples] = []
    held_out_tokens, validation_data = 0, None
    if text_column == PAIRS:
        streams, validation_data = open_pairs(corpora, seeds, seq_len, given, length)
        if validation_data and not given:
            held_out_tokens = sum(stream.totals.tokens for stream in validation_data.streams)
    elif length:
        for number, corpus in enumerate([] if given else corpora):
            if data_format > 1 and (shared := shared_files([corpus], corpora[:number])):
                raise DroplessError(
                    f"training.dataset has {shared[0].name} twice, so what is held out of it for validation would "
                    "still be trained on. Name it once, or give a validation.dataset."
                )
            check = functools.partial(stream_of, corpus, seq_len, "", "training")
            corpora[number], held_out, tokens = hold_out(corpus, seq_len, length, packing == "whole", check)
            given.append(replace(corpus, name=f"the held-out part of {corpus.name}", parts=held_out))
            held_out_tokens += tokens
        packs_alike = any(chat) or packing == "whole" or data_format == 1
        validation_data = open_validation(given, length, packing if packs_alike else None, data_format)
    streams = streams or [stream_of(each, seq_len, seeds[n], "training") for n, each in enumerate(corpora)]

    mixture: Mixture | Pool = Mixture(weights or [1.0] * len(streams))
    if len(streams) > 1 and not weights and (by_epochs or packing == "whole"):
        mixture = Pool([stream.count for stream in streams])
    fingerprint: dict[str, str | int] = {
        "training.dataset": ", ".join(corpus.digest for corpus in corpora),
        "training.dataset's file types": ", ".join(corpus.file_types() for corpus in corpora),
        "mixture weights": mixture.description,
        "training.text_column": (text_column or "").casefold(),
        "training.seq_len": seq_len,
        "training.packing": packing,
        "tokenizer": tokenizer.fingerprint,
        "chat template": tokenizer.chat_fingerprint if any(chat) and data_format > 1 else "",
        "debug.seed": seed,
        "tokens held out for validation": held_out_tokens,
        "data format": data_format,
    }
    is_chat = all(chat) or (any(chat) and isinstance(mixture, Pool))
    return TrainingData(streams, mixture, validation_data, fingerprint, packing, is_chat, packing == "whole")


def open_validation(
    corpora: Sequence[Corpus], seq_len: int, packing: str | None, data_format: int, padded: bool = False
) -> ValidationData:
    """With no `packing`, each corpus has the default for its kind."""
    streams = []
    for corpus in corpora:
        whole = packing == "whole" if packing else corpus.holds_chat("validation")
        streams.append(_open_stream(corpus, seq_len, "validation", "validation", whole, data_format, padded))
    return ValidationData(streams)


def _open_stream(
    corpus: Corpus, seq_len: int, seed: str, section: str, whole: bool, data_format: int, padded: bool = False
) -> Stream:
    """Refuse a corpus with no sample, and say how many of its conversations do not fit one."""
    name, parts = corpus.name, corpus.parts
    # Files of tokens need no preparing, so nothing is saved by taking them a few at a time.
    all_ready = all(part.first and part.shard_count() == 1 for part in parts)
    window = 1 if data_format == 1 else max(WINDOW_SHARDS, len(parts) * all_ready)
    stream = Stream(name, parts, seq_len, seed, window, whole, padded)
    if stream.is_empty():
        if skipped := stream.totals.skipped:
            raise DroplessError(
                f"{section}.dataset: none of the {skipped:,} conversation(s) of {name} has a reply within its first "
                f"{seq_len + 1:,} tokens. Raise {section}.seq_len."
            )
        if (tokens := stream.totals.tokens) == 0:
            raise DroplessError(f"{section}.dataset: {name} is empty: it holds no text or tokens.")
        raise DroplessError(
            f"{section}.dataset: {name} has {tokens:,} tokens, too few for one sample: {section}.seq_len = {seq_len} "
            f"needs {seq_len + 1:,}. Give more data or a shorter {section}.seq_len."
        )
    if whole and corpus.holds_chat(seed) and (too_long := stream.totals.shortened + stream.totals.skipped):
        notice(
            f"{too_long:,} conversation(s) of {name} are longer than {section}.seq_len = {seq_len}: "
            f"{stream.totals.shortened:,} keep their beginning, and {stream.totals.skipped:,} are skipped, as no reply "
            "is left in it."
        )
    return stream
