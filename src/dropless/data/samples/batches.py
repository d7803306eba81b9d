"""What the trainer asks for: batches by global sample index, for training and for validation."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch

from dropless.data.samples.mixture import Mixture, Pool
from dropless.data.samples.stream import Sample, Totals
from dropless.kernels.cross_entropy import IGNORED


class Batch(NamedTuple):
    """Tensors of [samples, seq_len], on the CPU."""

    tokens: torch.Tensor
    labels: torch.Tensor  # the next token, or IGNORED
    document_ids: torch.Tensor  # a run of equal ids is a document
    token_mask: torch.Tensor | None  # false for padding; None if this data never has any
    extras: dict[str, torch.Tensor]  # a user's own tensors, [samples, ...]
    last_document: torch.Tensor | None = None  # [samples, 1]: the id of the last label's document, where it is known


class Samples(Protocol):
    """One corpus's samples in the order of training, epoch after epoch. `Stream` describes the methods."""

    @functools.cached_property
    def totals(self) -> Totals: ...

    def count(self, limit: int | None = None) -> int: ...

    def sample(self, index: int) -> Sample: ...

    def progress(self) -> dict[str, Any]:
        return {}

    def restore(self, progress: dict[str, Any]) -> None:
        return

    def close(self) -> None:
        return


@dataclass(frozen=True)
class ValidationData:
    """One pass over each corpus, in an order that is the same for every seed."""

    streams: Sequence[Samples]

    def count(self, limit: int | None = None) -> int:
        """How many samples there are, or `limit` if there are more."""
        total = sum(stream.count(limit) for stream in self.streams)
        return total if limit is None else min(total, limit)

    def batch(self, indices: Iterable[int]) -> Batch:
        """An index past the end gives a row with no labels, so that every rank can run equal batches."""
        samples = [self._sample(index) for index in indices]
        return _collate(list(map(_with_mask, samples)) if self._masks_differ else samples)

    @functools.cached_property
    def _masks_differ(self) -> bool:
        """Conversations have a mask of their padding, and a stream of text beside them has none."""
        return len(self.streams) > 1 and len({"token_mask" in stream.sample(0) for stream in self.streams}) > 1

    def _sample(self, index: int) -> Sample:
        """The corpora take turns, each until it ends."""
        streams, done = list(self.streams), 0
        while streams:
            turn, which = divmod(index, len(streams))
            rounds = min(stream.count(done + turn + 1) for stream in streams) - done
            if rounds > turn:
                return streams[which].sample(done + turn)
            index, done = index - rounds * len(streams), done + rounds
            streams = [stream for stream in streams if stream.count(done + 1) > done]
        return _padding(self.streams[0].sample(0))


@dataclass(frozen=True)
class TrainingData:
    """A function from global sample index to sample. A run's position in it is the number of samples used so far."""

    streams: Sequence[Samples]
    mixture: Mixture | Pool
    validation: ValidationData | None
    fingerprint: dict[str, str | int]  # Equal fingerprints give equal samples.
    packing: Literal["whole", "stream"]
    is_chat: bool  # whether it is conversations or completions, with any text in the same epoch as they
    wants_document_mask: bool

    def batch(self, indices: Iterable[int], end: int | None = None) -> Batch:
        """The rows from `end` on are padding, which fills up the last batch of a run of so many epochs."""
        return _collate([self._sample(index, end) for index in indices])

    def samples_per_epoch(self) -> int:
        """Like `totals`, it prepares the whole corpus."""
        return sum(stream.count() for stream in self.streams)

    def totals(self) -> Totals:
        each = [stream.totals for stream in self.streams]
        return Totals(*map(sum, zip(*each, strict=True)))._replace(longest=max(totals.longest for totals in each))

    def progress(self) -> dict[str, Any]:
        """The shard lengths seen so far, as JSON. With them, a resumed run needs no earlier shard to find its place."""
        return {"fingerprint": self.fingerprint, "streams": [stream.progress() for stream in self.streams]}

    def restore(self, progress: dict[str, Any]) -> None:
        """Take what `progress()` gave. The lengths of other data say nothing of this, and are left aside."""
        if progress and progress["fingerprint"].items() <= self.fingerprint.items():  # Older runs stored fewer keys.
            for stream, lengths in zip(self.streams, progress["streams"], strict=True):
                stream.restore(lengths)

    def close(self) -> None:
        """Stop preparing shards ahead."""
        for stream in (*self.streams, *(self.validation.streams if self.validation else ())):
            stream.close()

    def _sample(self, index: int, end: int | None) -> Sample:
        corpus, place = self.mixture.locate(index if end is None else min(index, end - 1))
        sample = self.streams[corpus].sample(place)
        if end is None:
            return sample
        # Every batch has a mask, and not only the last, so that one compiled graph serves them all.
        sample = _with_mask(sample)
        return sample if index < end else _padding(sample)


def _with_mask(sample: Sample) -> Sample:
    return {"token_mask": torch.ones(len(sample["tokens"]), dtype=torch.bool)} | sample


def _padding(like: Sample) -> Sample:
    sample = {name: torch.zeros_like(torch.as_tensor(values)) for name, values in like.items()}
    return sample | {"labels": sample["labels"] + IGNORED}


def _collate(samples: Sequence[Sample]) -> Batch:
    stacked = {name: torch.stack([torch.as_tensor(sample[name]) for sample in samples]) for name in samples[0]}
    tokens, labels, document_ids = (stacked.pop(name) for name in ("tokens", "labels", "document_ids"))
    token_mask, last_document = stacked.pop("token_mask", None), stacked.pop("last_document", None)
    return Batch(tokens, labels, document_ids, token_mask, stacked, last_document)
