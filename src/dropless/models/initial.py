"""Initial values that depend on (seed, parameter name, global index) and on nothing else.

Each element is a hash of its own index, so any box of a tensor is made directly, on any device. A generator
would have to run through the elements before it, and gives other numbers on a GPU than on a CPU.
"""

import hashlib
import math

import torch
from torch import Tensor

from dropless.models.boxes import Box, box_ranges
from dropless.models.config import ModelConfig

_CUT = 3.0  # the normal distribution ends this many standard deviations from 0
# The multipliers of MurmurHash3's finaliser, as signed 32-bit numbers.
_MULTIPLIERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def initial_values(
    config: ModelConfig,
    seed: int,
    name: str,
    shape: tuple[int, ...],
    box: Box = (),
    device: torch.device | str = "cpu",
) -> Tensor:
    """The fp32 values of `box` within the state entry `name`, whose whole shape is `shape`."""
    ranges = box_ranges(shape, box)
    sizes = [len(span) for span in ranges]
    if len(shape) == 1:
        return torch.full(sizes, 0.0 if name.endswith("selection_bias") else 1.0, dtype=torch.float32, device=device)

    *leading, columns = (span.start + torch.arange(len(span), dtype=torch.int32, device=device) for span in ranges)
    rows = leading[0] if len(leading) == 1 else (leading[0][:, None] * shape[1] + leading[1]).flatten()
    digest = hashlib.sha256(f"{seed} {name}".encode()).digest()
    row_key, column_key = (int.from_bytes(digest[at : at + 4], "little", signed=True) for at in (0, 4))
    rows, columns = _mix(_mix(rows) ^ row_key), _mix(_mix(columns) ^ column_key)

    values = torch.empty(len(rows), len(columns), dtype=torch.float32, device=device)
    # Pieces that stay in a CPU's cache, or that keep a GPU's launches few.
    step = max(1, (2**16 if values.is_cpu else 2**25) // max(1, len(columns)))
    spread, deviation = math.erf(_CUT / math.sqrt(2)) / 2**31, _deviation(config, name) * math.sqrt(2)
    for start in range(0, len(rows), step):
        bits = _mix(rows[start : start + step, None] + columns)
        values[start : start + step].copy_(bits).mul_(spread).erfinv_().mul_(deviation)
    return values.view(sizes)


def _mix(bits: Tensor) -> Tensor:
    """Scramble int32 values in place, one to one. Products wrap; the masks make the shifts unsigned."""
    for shift, multiplier in zip((16, 13), _MULTIPLIERS, strict=True):
        bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)).mul_(multiplier)
    return bits


def _deviation(config: ModelConfig, name: str) -> float:
    if name == "embedding.weight" and not config.tie_embeddings:
        return 1.0
    if name in ("embedding.weight", "output.weight"):
        return config.dim**-0.5
    _, layer, *path = name.removesuffix(".weight").split(".")
    if path[-1] in ("out", "down"):  # these write to the residual stream, which grows with depth
        return 0.02 / math.sqrt(2 * (int(layer) + 1))
    return 0.02
