"""The samples of one corpus, in an order that depends on the seed and the corpus alone.

The shards are taken a window at a time, and a window's samples are shuffled among themselves. The first epoch takes
the windows as they come, so a shard is needed only when the run nears it; later epochs shuffle the windows too.

With stream packing and sequence length L, sample i is tokens [i*L, (i+1)*L] of the shards laid end to end, and belongs
to the window in which it ends. With whole packing, each window's documents are packed by themselves.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dropless.data.samples.order import shuffle, shuffled
from dropless.data.samples.packing import Packing, fit_documents
from dropless.data.samples.shard_sequence import ShardSequence
from dropless.data.shards.shard import TOKENS_AT_ONCE
from dropless.data.shards.token_cache import Part
from dropless.kernels.cross_entropy import IGNORED
from dropless.messages import notice

LEAST_SHARDS_AHEAD = 16  # once a run has used as many; small windows would leave the ranks too few to share out

Sample = dict[str, Any]  # arrays by name: the fields of a Batch, for one row


class Totals(NamedTuple):
    """What one epoch holds."""

    documents: int
    tokens: int
    trained_tokens: int
    samples: int
    shortened: int = 0  # conversations too long for a sample, which keep their beginning
    skipped: int = 0  # those whose beginning has no reply
    longest: int = 0  # the tokens of the longest conversation, before any cut


class Stream:
    def __init__(
        self, name: str, parts: Sequence[Part], seq_len: int, seed: str, window: int, whole: bool, padded: bool = False
    ) -> None:
        """With stream packing, the last tokens fill no sample, and are left out unless they are `padded` to one."""
        self.name, self.seq_len, self.whole, self._padded = name, seq_len, whole, padded
        self._parts, self._seed, self._window = parts, seed, window
        self._shards = ShardSequence(name, parts, seed, most_open=2 * window + 2)
        self._shards_before, self._samples_before = [0], [0]  # each window so far, and after the last of them
        self._packing = functools.lru_cache(maxsize=2)(self._pack)
        self._epoch_windows = functools.lru_cache(maxsize=2)(self._shuffle_windows)

    def count(self, limit: int | None = None) -> int:
        """The samples in an epoch, or `limit` if there are more. Prepares as many windows as it takes to know."""
        while (limit is None or self._samples_before[-1] < limit) and self._add_window():
            pass
        return self._samples_before[-1] if limit is None else min(limit, self._samples_before[-1])

    def is_empty(self) -> bool:
        """As a rule the first shard settles it, so that a resumed run need not prepare the first window."""
        if self._shards.count(1):
            self._shards.measure(1)
            first = self._shards.open(0)
            head = first.cut(0, min(first.size, TOKENS_AT_ONCE))
            if fit_documents(head, self.seq_len).lengths.any() if self.whole else first.size > self.seq_len:
                return False
        return self.count(1) == 0

    def sample(self, index: int) -> Sample:
        """The sample that is trained on after `index` others."""
        epoch, place = divmod(index, self.count(index + 1))
        if epoch == 0:
            window = bisect.bisect_right(self._samples_before, place) - 1
            place -= self._samples_before[window]
            if 2 * place >= self._size(window):
                used = self._shards_before[window + 1]
                self._shards.look_ahead(used, max(self._window + self._window // 2, min(used, LEAST_SHARDS_AHEAD)))
        else:
            notice(f"The run has used all {self.count():,} samples of {self.name}, and repeats them in a new order.")
            windows, before = self._epoch_windows(epoch)
            turn = bisect.bisect_right(before, place) - 1
            window, place = windows[turn], place - before[turn]
        number = shuffled(place, self._size(window), self._seed, epoch, window)
        if self.whole:
            return self._read(self._packing(*self._shards_before[window : window + 2]).spans(number))
        first = (self._samples_before[window] + number) * self.seq_len
        return self._read([[first, min(first + self.seq_len + 1, self._shards.offsets[-1])]])

    @functools.cached_property
    def totals(self) -> Totals:
        """It prepares the whole corpus."""
        samples, sums, longest = self.count(), np.zeros(5, np.int64), 0
        for shard in map(self._shards.open, range(self._shards_before[-1])):
            documents = len(shard.all_starts())
            if shard.trained is not None:
                starts, lengths = shard.documents()
                longest = int(lengths[~np.logical_and.reduceat(shard.trained, starts)].max(initial=longest))
            if self.whole:
                _, lengths, predicted, too_long = fit_documents(shard, self.seq_len)
                skipped = (too_long & (lengths == 0)).sum()
                sums += documents - skipped, lengths.sum(), predicted.sum(), too_long.sum() - skipped, skipped
            else:
                sums += documents, shard.size, shard.size if shard.trained is None else shard.trained.sum(), 0, 0
        documents, tokens, trained_tokens, shortened, skipped = sums.tolist()
        return Totals(documents, tokens, trained_tokens, samples, shortened, skipped, longest)

    def documents(self) -> Iterator[tuple[list[int], list[bool]]]:
        """The tokens of each document that is trained on, in file order, and whether each is predicted."""
        tokens: list[int] = []
        flags: list[bool] = []
        for shard in (part.shard(number) for part in self._parts for number in range(part.shard_count())):
            starts, lengths = fit_documents(shard, self.seq_len)[:2] if self.whole else shard.documents()
            for first, end in zip(starts.tolist(), (starts + lengths).tolist(), strict=True):
                if tokens and (first or len(shard.starts(0, 1))):  # Else a long text goes on from the last shard.
                    yield tokens, flags
                    tokens, flags = [], []
                tokens += shard.tokens(first, end).tolist()
                flags += shard.flags(first, end).tolist()
                if self.whole and end > first:
                    flags[first - end] = False
        if tokens:
            yield tokens, flags

    def progress(self) -> dict[str, Any]:
        return self._shards.progress() | {"windows": [list(self._shards_before), list(self._samples_before)]}

    def restore(self, progress: dict[str, Any]) -> None:
        self._shards.restore(progress)
        shards, samples = progress.get("windows", ([], []))  # Older runs stored none; theirs follow from the offsets.
        self._shards_before += shards[len(self._shards_before) :]
        self._samples_before += samples[len(self._samples_before) :]

    def close(self) -> None:
        self._shards.close()

    def _size(self, window: int) -> int:
        return self._samples_before[window + 1] - self._samples_before[window]

    def _shuffle_windows(self, epoch: int) -> tuple[list[int], list[int]]:
        windows = shuffle(len(self._samples_before) - 1, self._seed, epoch, "blocks")
        return windows, [0, *itertools.accumulate(map(self._size, windows))]

    def _add_window(self) -> bool:
        """The last window takes in a rest of less than half a window, which would be poorly mixed by itself."""
        first = self._shards_before[-1]
        reach = first + self._window + self._window // 2
        found = self._shards.count(reach)
        end = first + self._window if found == reach else found
        if end == first:
            return False
        self._shards.measure(end)
        if self.whole:
            samples = self._samples_before[-1] + len(self._packing(first, end))
        else:
            samples, rest = divmod(max(0, self._shards.offsets[end] - 1), self.seq_len)
            samples += bool(rest and self._padded and self._shards.count(end + 1) == end)
        self._shards_before.append(end)
        self._samples_before.append(samples)
        return True

    def _pack(self, first: int, end: int) -> Packing:
        shards = [self._shards.open(place) for place in range(first, end)]
        return Packing(shards, self._shards.offsets[first:end], self.seq_len)

    def _read(self, spans: list[list[int]]) -> Sample:
        """Lay runs of the corpus end to end, and pad the rest."""
        size, offsets = self.seq_len + 1, self._shards.offsets
        tokens, trained, starts = np.zeros(size, np.int64), np.zeros(size, bool), np.zeros(size + 1, bool)
        filled = 0
        for at, end in spans:
            while at < end:
                place = bisect.bisect_right(offsets, at) - 1
                shard = self._shards.open(place)
                a, b = at - offsets[place], min(end - offsets[place], shard.size)
                tokens[filled : filled + b - a] = shard.tokens(a, b)
                trained[filled : filled + b - a] = shard.flags(a, b)
                starts[filled] = True  # What precedes a shard is unrelated to it.
                starts[shard.starts(a, b) + filled - a] = True
                at, filled = at + b - a, filled + b - a
        starts[0], starts[filled] = False, True  # The padding is a document of its own.
        documents = np.cumsum(starts[:-1])
        sample = {"tokens": tokens[:-1], "document_ids": documents[:-1], "last_document": documents[-1:]}
        if self.whole:
            trained &= ~starts[:-1]  # No document predicts the next.
            sample["token_mask"] = np.arange(self.seq_len) < filled
        return sample | {"labels": np.where(trained[1:], tokens[1:], IGNORED)}
