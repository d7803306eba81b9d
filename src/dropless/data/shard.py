"""A corpus is a list of parts, and a part a list of shards: memory-mapped runs of tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Event
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class Shard:
    tokens: np.ndarray
    starts: Callable[[int, int], np.ndarray]  # the places in [first, end) at which a document starts
    trained: np.ndarray | None = None  # whether each token is predicted; None: all are

    def __len__(self) -> int:
        return len(self.tokens)

    def cut(self, first: int, end: int) -> "Shard":
        trained = None if self.trained is None else self.trained[first:end]
        return Shard(self.tokens[first:end], lambda a, b: self.starts(first + a, first + b) - first, trained)


class Part(Protocol):
    """Files that are read together. Nothing is read until it is asked for."""

    def shard_count(self) -> int: ...

    def shard(self, number: int) -> Shard: ...

    def prepare(self, number: int, stop: Event) -> None:
        """Build a shard ahead of its use, unless another process is at it."""


@dataclass(frozen=True)
class ReadyPart:
    """One shard that needs no preparing."""

    open: Callable[[], Shard]

    def shard_count(self) -> int:
        return 1

    def shard(self, number: int) -> Shard:
        return self.open()

    def prepare(self, number: int, stop: Event) -> None:
        pass


@dataclass(frozen=True)
class ShortenedPart:
    """A part whose first shard ends early, because the rest of that shard is held out."""

    whole: Part
    end: int

    def shard_count(self) -> int:
        return self.whole.shard_count()

    def shard(self, number: int) -> Shard:
        shard = self.whole.shard(number)
        return shard.cut(0, self.end) if number == 0 else shard

    def prepare(self, number: int, stop: Event) -> None:
        self.whole.prepare(number, stop)
