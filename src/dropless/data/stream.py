"""The samples of one corpus, in an order that depends on the seed and the corpus alone.

The parts are shuffled, then each part's shards, and the shards are laid end to end. With sequence length L, sample i
is tokens [i*L, (i+1)*L] of that stream. The samples that end in one shard form a block, and are shuffled within it.
The first epoch takes the blocks as they come, so a shard is needed only when the run reaches it; later epochs shuffle
the blocks too.
"""

import atexit
import bisect
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dropless.data.order import shuffle, shuffled
from dropless.data.shard import Part, Shard
from dropless.messages import DroplessError, notice

MOST_SHARDS_AHEAD = 16


class Sample(NamedTuple):
    """Three arrays of L + 1 entries."""

    tokens: np.ndarray
    starts_document: np.ndarray
    trained: np.ndarray


class Stream:
    def __init__(self, name: str, parts: Sequence[Part], seq_len: int, seed: int | str) -> None:
        self.name, self.seq_len, self._seed = name, seq_len, seed
        self._parts = [parts[number] for number in shuffle(len(parts), seed, "parts")]
        self._shard_counts: list[int] = []  # of the parts reached so far
        self._shards: list[tuple[int, int]] = []  # their shards in stream order, as (part, number in it)
        self._offsets = [0]  # tokens before each shard whose length is known, and after the last of them
        self._open = functools.lru_cache(maxsize=4)(self._open_shard)
        self._epoch_blocks = functools.lru_cache(maxsize=2)(self._shuffle_blocks)
        self._ahead: threading.Thread | None = None
        self._looked_ahead_from = 0
        self._stop = threading.Event()

    def count(self, limit: int | None = None) -> int:
        """The samples in an epoch, or `limit` if there are more. Prepares as many shards as it takes to know."""
        while (limit is None or self._samples_before(-1) < limit) and self._measure_next():
            pass
        return self._samples_before(-1) if limit is None else min(limit, self._samples_before(-1))

    def token_count(self) -> int:
        self.count()
        return self._offsets[-1]

    def sample(self, index: int) -> Sample:
        """The sample that is trained on after `index` others."""
        epoch, place = divmod(index, self.count(index + 1))
        if epoch == 0:
            block = bisect.bisect_right(range(len(self._offsets)), place, key=self._samples_before) - 1
            place -= self._samples_before(block)
            if block == len(self._offsets) - 2 and 2 * place >= self._block_size(block):
                self._look_ahead()
        else:
            notice(f"The run has used all {self.count():,} samples of {self.name}, and repeats them in a new order.")
            blocks, before = self._epoch_blocks(epoch)
            turn = bisect.bisect_right(before, place) - 1
            block, place = blocks[turn], place - before[turn]
        number = self._samples_before(block) + shuffled(place, self._block_size(block), self._seed, epoch, block)
        return self._read(number * self.seq_len, (number + 1) * self.seq_len + 1)

    def progress(self) -> dict[str, list[int]]:
        return {"shard_counts": list(self._shard_counts), "offsets": list(self._offsets)}

    def restore(self, progress: dict[str, list[int]]) -> None:
        """Take the lengths that an earlier run measured, so that the shards it has finished with are not needed."""
        for count in progress["shard_counts"][len(self._shard_counts) :]:
            self._add_part(count)
        self._offsets += progress["offsets"][len(self._offsets) :]

    def close(self) -> None:
        self._stop.set()
        if self._ahead is not None:
            self._ahead.join(timeout=5)  # Tokenising stops within a batch; a download is left behind.
        atexit.unregister(self.close)

    def _samples_before(self, block: int) -> int:
        return max(0, self._offsets[block] - 1) // self.seq_len

    def _block_size(self, block: int) -> int:
        return self._samples_before(block + 1) - self._samples_before(block)

    def _shuffle_blocks(self, epoch: int) -> tuple[list[int], list[int]]:
        blocks = shuffle(len(self._shards), self._seed, epoch, "blocks")
        return blocks, [0, *itertools.accumulate(map(self._block_size, blocks))]

    def _shards_of(self, part: int, count: int) -> list[tuple[int, int]]:
        return [(part, number) for number in shuffle(count, self._seed, part, "shards")]

    def _add_part(self, count: int) -> None:
        self._shards += self._shards_of(len(self._shard_counts), count)
        self._shard_counts.append(count)

    def _measure_next(self) -> bool:
        block = len(self._offsets) - 1
        while block == len(self._shards):
            if len(self._shard_counts) == len(self._parts):
                return False
            self._add_part(self._parts[len(self._shard_counts)].shard_count())
        self._offsets.append(self._offsets[-1] + len(self._open(block)))
        return True

    def _open_shard(self, block: int) -> Shard:
        part, number = self._shards[block]
        return self._parts[part].shard(number)

    def _read(self, first: int, end: int) -> Sample:
        size = end - first
        sample = Sample(np.empty(size, np.int64), np.zeros(size, bool), np.ones(size, bool))
        at = first
        while at < end:
            block = bisect.bisect_right(self._offsets, at) - 1
            shard, offset = self._open(block), self._offsets[block]
            if len(shard) != self._offsets[block + 1] - offset:
                raise DroplessError(f"{self.name} no longer gives the tokens that this run started with.")
            a, b = at - offset, min(end - offset, len(shard))
            into = slice(at - first, offset + b - first)
            sample.tokens[into] = shard.tokens[a:b]
            sample.starts_document[shard.starts(a, b) + offset - first] = True
            sample.starts_document[into.start] = True  # What precedes a shard is unrelated to it.
            if shard.trained is not None:
                sample.trained[into] = shard.trained[a:b]
            at = offset + b
        return sample

    def _look_ahead(self) -> None:
        """Prepare the coming shards in a thread: more of them as the run goes on, for the ranks to share out."""
        measured = len(self._offsets) - 1
        if measured == self._looked_ahead_from or (self._ahead is not None and self._ahead.is_alive()):
            return
        self._looked_ahead_from = measured
        known, next_part = self._shards[measured:], len(self._shard_counts)
        if not known and next_part == len(self._parts):
            return

        def coming() -> Iterator[tuple[int, int]]:
            yield from known
            for part in range(next_part, len(self._parts)):
                yield from self._shards_of(part, self._parts[part].shard_count())

        def prepare() -> None:
            with contextlib.suppress(DroplessError):  # Raised again, in the run's thread, if it needs that shard.
                for part, number in itertools.islice(coming(), min(measured, MOST_SHARDS_AHEAD)):
                    if self._stop.is_set():
                        return
                    self._parts[part].prepare(number, self._stop)

        if self._ahead is None:
            atexit.register(self.close)
        self._ahead = threading.Thread(target=prepare, name="dropless-data", daemon=True)
        self._ahead.start()
