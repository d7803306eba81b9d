"""The figures of a GPU that decide what fits on it and how fast that runs."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass

from dropless.messages import DroplessError
from dropless.train.cluster.ranks import Card

GIB = 2**30
PCIE = 25  # GB/s


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # GiB
    tflops: float  # dense bf16
    fp8_tflops: float  # 0 where 8 bits are emulated
    fp32_tflops: float  # without tensor cores
    bandwidth: float  # of its memory, GB/s
    nvlink: float  # GB/s from one GPU to the others of its node
    network: float  # GB/s from one GPU to other nodes
    node: int = 8  # GPUs in a node

    @property
    def domain(self) -> int:
        """How many GPUs NVLink joins."""
        return self.node if self.nvlink > 2 * PCIE else 1


# The SXM cards, in nodes that have a network port for each.
GPUS = {
    "a100": Gpu("A100", 79, 312, 0, 19.5, 2039, 300, 25),
    "h100": Gpu("H100", 79, 989, 1979, 67, 3350, 450, 50),
    "h200": Gpu("H200", 139, 989, 1979, 67, 4800, 450, 50),
    "b200": Gpu("B200", 178, 2250, 4500, 75, 7700, 900, 50),
}
FIGURES = tuple(field.name for field in dataclasses.fields(Gpu) if field.name != "name")
_LEAST, _MOST = 0.001, 10**6


def smallest_gpu(cards: Sequence[Card]) -> Gpu:
    """The figures of the card with the least memory for a rank. One of an unknown kind is timed as an A100 on PCIe."""
    sharers, nodes = collections.Counter(cards), collections.Counter(card.host for card in cards)
    card = min(sharers, key=lambda card: card.memory / sharers[card])
    kind = next((kind for kind in GPUS if re.search(rf"{kind}\b", card.name.lower())), None)
    gpu = GPUS[kind or "a100"]
    return dataclasses.replace(
        gpu,
        name=card.name,
        memory=card.memory / GIB / sharers[card],
        nvlink=gpu.nvlink if kind and "pcie" not in card.name.lower() else PCIE,
        node=min(nodes.values()) if len(nodes) > 1 else max(gpu.node, len(cards)),
    )


def read_gpu(text: str) -> Gpu:
    """A kind, figures that differ from it, or both: `a100,memory=39,node=4`. Figures alone change an H100's."""
    words = [word.strip() for word in text.lower().split(",")]
    kind = "h100" if "=" in words[0] else words.pop(0)
    if kind not in GPUS:
        raise DroplessError(
            f"--gpu is {text[:100]!r}; use one of {', '.join(GPUS)}, or give figures, as in a100,memory=39,node=4."
        )
    figures = dict(map(_figure, words))
    return dataclasses.replace(GPUS[kind], name="custom GPU", **figures) if figures else GPUS[kind]  # type: ignore[arg-type]


def _figure(word: str) -> tuple[str, float]:
    name, _, text = (part.strip() for part in word.partition("="))
    if name not in FIGURES:
        raise DroplessError(f"--gpu has {word[:100]!r}; write NAME=NUMBER, with one of {', '.join(FIGURES)}.")
    least, kind = (1, "a whole number") if name == "node" else (0 if name == "fp8_tflops" else _LEAST, "a number")
    try:
        value = int(text) if name == "node" else float(text)
    except ValueError:
        value = -1
    if not least <= value <= _MOST:
        raise DroplessError(f"--gpu has {name}={text[:100]}; it must be {kind} from {least} to {_MOST:,}.")
    return name, value
