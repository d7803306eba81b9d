"""What the trainer asks for: batches by global sample index, for training and for validation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dropless.data import store
from dropless.data.mixture import Mixture, parse_mixture
from dropless.data.shard import Part, ReadyPart, ShortenedPart
from dropless.data.sources import Corpus, CorpusReader
from dropless.data.stream import Sample, Stream
from dropless.data.tokenizer import Tokenizer
from dropless.kernels.cross_entropy import IGNORED
from dropless.messages import DroplessError, notice

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT_TOKENS = 1 << 20


@dataclass(frozen=True)
class Batch:
    """int64 tensors of [samples, seq_len], on the CPU."""

    tokens: torch.Tensor
    labels: torch.Tensor  # the next token, or IGNORED
    document_ids: torch.Tensor  # from 0 in each row


@dataclass(frozen=True)
class Validation:
    """Which data to validate on. With no data set, some of the training data is held out."""

    dataset: str | None = None
    dataset_path: str | None = None
    seq_len: int | None = None


class ValidationData:
    """One pass over each corpus, in an order that is the same for every seed."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams

    def count(self, limit: int | None = None) -> int:
        """How many samples there are, or `limit` if there are more."""
        total = sum(stream.count(limit) for stream in self._streams)
        return total if limit is None else min(total, limit)

    def batch(self, indices: Iterable[int]) -> Batch:
        """An index past the end gives a row with no labels, so that every rank can run equal batches."""
        return _collate([self._sample(index) for index in indices], self._streams[0].seq_len)

    def close(self) -> None:
        for stream in self._streams:
            stream.close()

    def _sample(self, index: int) -> Sample:
        """The corpora take turns, each until it ends."""
        streams, done = list(self._streams), 0
        while streams:
            turn, which = divmod(index, len(streams))
            rounds = min(stream.count(done + turn + 1) for stream in streams) - done
            if rounds > turn:
                return streams[which].sample(done + turn)
            index, done = index - rounds * len(streams), done + rounds
            streams = [stream for stream in streams if stream.count(done + 1) > done]
        size = self._streams[0].seq_len + 1
        return Sample(np.zeros(size, np.int64), np.zeros(size, bool), np.zeros(size, bool))


@dataclass(frozen=True)
class TrainingData:
    """A function from global sample index to sample. A run's position in it is the number of samples used so far."""

    streams: Sequence[Stream]
    mixture: Mixture
    validation: ValidationData | None
    fingerprint: dict[str, str | int]  # Equal fingerprints give equal samples.

    def batch(self, indices: Iterable[int]) -> Batch:
        samples = [self.streams[corpus].sample(index) for corpus, index in map(self.mixture.locate, indices)]
        return _collate(samples, self.streams[0].seq_len)

    def progress(self) -> dict[str, Any]:
        """The shard lengths seen so far, as JSON. With them, a resumed run needs no earlier shard to find its place."""
        return {"fingerprint": self.fingerprint, "streams": [stream.progress() for stream in self.streams]}

    def restore(self, progress: dict[str, Any]) -> None:
        """Take what `progress()` gave. The lengths of other data say nothing of this, and are left aside."""
        if progress.get("fingerprint") == self.fingerprint:
            for stream, lengths in zip(self.streams, progress["streams"], strict=True):
                stream.restore(lengths)

    def close(self) -> None:
        """Stop preparing shards ahead."""
        for stream in self.streams:
            stream.close()
        if self.validation is not None:
            self.validation.close()


def open_data(
    dataset: str,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    vocab_size: int,
    seed: int = 0,
    dataset_path: str | None = None,
    text_column: str | None = None,
    document_masks: bool = False,
    validation: Validation | None = None,
) -> TrainingData:
    """Find and check the data, and prepare its first shard. Any number of processes may call this at once."""
    reader = CorpusReader(tokenizer, vocab_size, text_column, document_masks)
    names, weights = parse_mixture(dataset, "training.dataset")
    corpora = [reader.open(name, dataset_path, "training") for name in names]
    mixture = Mixture(weights)
    parts, validation_data = [corpus.parts for corpus in corpora], None
    held_out_tokens = [0] * len(corpora)
    if validation is not None:
        length = validation.seq_len or seq_len
        if validation.dataset or validation.dataset_path:
            names, _ = parse_mixture(validation.dataset or "", "validation.dataset")
            given = [reader.open(name, validation.dataset_path, "validation") for name in names]
            _warn_of_overlap(corpora, given)
            sets = [(corpus.name, corpus.parts) for corpus in given]
        else:
            sets = []
            for number, corpus in enumerate(corpora):
                parts[number], held_out, held_out_tokens[number] = _hold_out(corpus, seq_len, length)
                sets.append((f"the held-out part of {corpus.name}", held_out))
        validation_data = ValidationData([_stream(*named, length, "validation", "validation") for named in sets])
    streams = [
        _stream(corpus.name, parts[number], seq_len, f"{seed}.{number}", "training")
        for number, corpus in enumerate(corpora)
    ]
    fingerprint: dict[str, str | int] = {
        "training.dataset": ", ".join(corpus.digest for corpus in corpora),
        "mixture weights": ", ".join(f"{share:g}" for share in mixture.shares),
        "training.text_column": (text_column or "").casefold(),
        "training.seq_len": seq_len,
        "tokenizer": tokenizer.fingerprint,
        "debug.seed": seed,
        "tokens held out for validation": sum(held_out_tokens),
        "data format": store.VERSION,
    }
    return TrainingData(streams, mixture, validation_data, fingerprint)


def _stream(name: str, parts: Sequence[Part], seq_len: int, seed: str, section: str) -> Stream:
    stream = Stream(name, parts, seq_len, seed)
    if stream.count(1) == 0:
        if (tokens := stream.token_count()) == 0:
            raise DroplessError(f"{section}.dataset: {name} is empty: it holds no text or tokens.")
        raise DroplessError(
            f"{section}.dataset: {name} has {tokens:,} tokens, too few for one sample: {section}.seq_len = {seq_len} "
            f"needs {seq_len + 1:,}. Give more data or a shorter {section}.seq_len."
        )
    return stream


def _warn_of_overlap(training: Sequence[Corpus], validation: Sequence[Corpus]) -> None:
    """As when training.dataset names a folder that holds the validation file too."""
    trained_on = {file.identity for corpus in training for file in corpus.files}
    if shared := [file.name for corpus in validation for file in corpus.files if file.identity in trained_on]:
        notice(
            f"training.dataset includes {len(shared):,} file(s) of validation.dataset, such as {shared[0]}, so the "
            "validation loss is of data that is trained on. Name the training files with a glob, or move these."
        )


def _hold_out(corpus: Corpus, seq_len: int, validation_seq_len: int) -> tuple[list[Part], list[Part], int]:
    """The parts to train on, those to validate on, and how many tokens the former have lost."""
    if corpus.validation is not None:
        return corpus.parts, corpus.validation(), 0
    parts = list(corpus.parts)
    enough = seq_len + validation_seq_len + 2
    number = next((n for n, part in enumerate(parts) if part.shard_count() and len(part.shard(0)) >= enough), None)
    if number is None:
        _stream(corpus.name, parts, seq_len, "", "training")
        raise DroplessError(
            f"{corpus.name} is too short to hold out validation data: a sample of each kind takes {enough:,} tokens. "
            "Give more data, a validation.dataset or a shorter validation.seq_len, or turn validation.enable off."
        )
    shard = parts[number].shard(0)
    size = max(validation_seq_len + 1, min(int(HELD_OUT_SHARE * len(shard)), MOST_HELD_OUT_TOKENS))
    cut = max(len(shard) - size, seq_len + 1)
    starts = shard.starts(max(cut - size, seq_len + 1), cut + 1)
    cut = int(starts[-1]) if len(starts) else cut  # Keep a document on one side, if one starts nearby.
    notice(f"No validation.dataset is given, so {len(shard) - cut:,} tokens of {corpus.name} are held out for it.")
    parts[number] = ShortenedPart(parts[number], cut)
    return parts, [ReadyPart(lambda: shard.cut(cut, len(shard)))], len(shard) - cut


def _collate(samples: Sequence[Sample], seq_len: int) -> Batch:
    tokens, labels, document_ids = (np.zeros((len(samples), seq_len), np.int64) for _ in range(3))
    for row, sample in enumerate(samples):
        tokens[row] = sample.tokens[:-1]
        labels[row] = np.where(sample.trained[1:], sample.tokens[1:], IGNORED)
        document_ids[row, 1:] = np.cumsum(sample.starts_document[1:-1])
    return Batch(torch.from_numpy(tokens), torch.from_numpy(labels), torch.from_numpy(document_ids))
