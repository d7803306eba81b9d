"""Cut each sequence among the ranks that share it. Context ranks keep their queries and gather all keys and values.

The sequence is cut into 2 × ranks pieces, and rank r takes the r-th from the front and the r-th from the back, so
that all have the same causal work. Between blocks, tensor ranks cut a context rank's tokens again.
"""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dropless.kernels.cross_entropy import IGNORED
from dropless.models.config import ModelConfig
from dropless.models.positions import AttentionInputs, attention_inputs
from dropless.models.transformer import Block
from dropless.parallel.collectives import all_gather, all_reduce
from dropless.parallel.mesh import Mesh


class Microbatch(NamedTuple):
    """Whole sequences, each tensor [B, S]. Ranks with the same `data_rank` pass the same ones."""

    tokens: Tensor
    labels: Tensor  # the token to predict at each place, or -100
    document_ids: Tensor | None = None  # given, attention stays inside each run of equal ids
    token_mask: Tensor | None = None  # false for padding, which takes no part in balancing

    def rows(self, start: int, stop: int) -> "Microbatch":
        return Microbatch._make(part if part is None else part[start:stop] for part in self)

    def to(self, device: torch.device) -> "Microbatch":
        return Microbatch._make(part if part is None else part.to(device, non_blocking=True) for part in self)


class LocalBatch(NamedTuple):
    """This context rank's part of a microbatch."""

    tokens: Tensor
    labels: Tensor
    inputs: AttentionInputs


def split_sequences(block: Block, mesh: Mesh) -> None:
    if mesh.context.size > 1:
        block.attention.gather_keys = functools.partial(_gather_keys, group=mesh.context.name)
    if mesh.sequence.size > 1 and block.moe is not None:
        block.moe.balance.sum_over_sequence = functools.partial(_sum, group=mesh.sequence.name)


def local_batch(batch: Microbatch, config: ModelConfig, mesh: Mesh) -> LocalBatch:
    context, tensor = mesh.context, mesh.tensor
    multiple = context.size * math.lcm(tensor.size, 2 if context.size > 1 else 1)
    tokens, labels, document_ids, token_mask = _padded(batch, -batch.tokens.shape[1] % multiple)
    index = None
    if context.size > 1:
        pieces = torch.arange(tokens.shape[1], device=tokens.device).view(2 * context.size, -1)
        index = torch.cat([pieces[context.rank], pieces[-1 - context.rank]])

    def mine(whole: Tensor) -> Tensor:
        return whole if index is None else whole[:, index]

    if token_mask is not None:
        token_mask = mine(token_mask).chunk(tensor.size, dim=1)[tensor.rank].contiguous()
    inputs = attention_inputs(config, tokens, document_ids, query_index=index, token_mask=token_mask)
    return LocalBatch(mine(tokens), mine(labels), inputs)


def _padded(batch: Microbatch, extra: int) -> Microbatch:
    """No real token attends to those at the end, and they count neither in the loss nor in balancing."""
    if not extra:
        return batch
    real = torch.ones_like(batch.tokens, dtype=torch.bool) if batch.token_mask is None else batch.token_mask
    return Microbatch(
        F.pad(batch.tokens, (0, extra)),
        F.pad(batch.labels, (0, extra), value=IGNORED),
        None if batch.document_ids is None else F.pad(batch.document_ids, (0, extra)),
        F.pad(real, (0, extra)),
    )


def _gather_keys(k: Tensor, v: Tensor, group: str) -> tuple[Tensor, Tensor]:
    """[B, S / ranks, H, d] -> [B, S, H, d], both in one collective."""
    front, back = all_gather(torch.cat([k, v], dim=-1), group).chunk(2, dim=2)
    whole = torch.cat([front, back.flip(0)]).transpose(0, 1).flatten(1, 2)
    return whole[..., : k.shape[-1]].contiguous(), whole[..., k.shape[-1] :].contiguous()


def _sum(x: Tensor, group: str) -> Tensor:
    return all_reduce(x, group)
