"""The back end in plain torch, for any device. It reads the row counts on the host and loops over experts."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from dropless.kernels.activation import Activation
from dropless.kernels.interface import NOTHING, SKIPPED, Addend, Form, Routes
from dropless.messages import DroplessError

_aten = torch.ops.aten
_ACTIVATE_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "silu": _aten.silu_backward,
    "gelu": _aten.gelu_backward,
    "gelu_tanh": functools.partial(_aten.gelu_backward, approximate="tanh"),
    "relu": functools.partial(_aten.threshold_backward, threshold=0),
    "relu2": lambda gradient, gate: 2 * gradient * F.relu(gate),
}


def choose(logits: Tensor, bias: Tensor, top_k: int, sigmoid: bool, groups: int, top_groups: int, top2: bool) -> Tensor:
    scores = (logits.sigmoid() if sigmoid else logits.softmax(-1)) + bias
    scores = scores.nan_to_num(nan=0.0)
    if top_groups < groups:
        grouped = scores.unflatten(-1, (groups, -1))
        merit = grouped.topk(2 if top2 else 1).values.sum(-1)
        losers = merit.argsort(dim=-1, descending=True, stable=True)[:, top_groups:]
        grouped.scatter_(1, losers[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf)
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :top_k].int().contiguous()


def count(expert_ids: Tensor, counts: Tensor) -> None:
    counts.scatter_add_(1, expert_ids.clamp(min=0).long(), (expert_ids >= 0).to(counts.dtype))


def sort_pairs(expert_ids: Tensor, weights: Tensor, num_experts: int, num_rows: int) -> Routes:
    ids = expert_ids.flatten().long()
    wrong = ids[(ids < SKIPPED) | (ids >= num_experts)]
    if len(wrong):
        raise DroplessError(f"expert_ids holds {int(wrong[0])}; use 0 to {num_experts - 1}, or -1 to skip a pair.")
    counts = ids[ids >= 0].bincount(minlength=num_experts)
    live = int(counts.sum())
    if live > num_rows:
        raise DroplessError(f"live_pairs is {num_rows}, but expert_ids holds {live} pairs that are not skipped.")
    pairs = ids.where(ids >= 0, num_experts).argsort(stable=True)[:num_rows]
    rows = torch.full_like(ids, SKIPPED, dtype=torch.int32)
    rows[pairs[:live]] = torch.arange(live, dtype=torch.int32, device=ids.device)
    return Routes(
        offsets=F.pad(counts.cumsum(0), (1, 0)).int(),
        busiest=counts.argsort(descending=True, stable=True).int(),
        tokens=(pairs // max(expert_ids.shape[1], 1)).int(),
        weights=weights.flatten()[pairs],
        rows=rows.view(expert_ids.shape),
    )


def project_up(
    x: Tensor, gate_up: Tensor, routes: Routes, form: Form, addend: Addend = NOTHING
) -> tuple[Tensor, Tensor]:
    h = _multiply(x.index_select(0, routes.tokens), gate_up.mT, routes, addend, weighted=False)
    return h, activate(h, routes, form)


def activate(h: Tensor, routes: Routes, form: Form) -> Tensor:
    weight = routes.weights[:, None]
    gate, up = _halves(h * weight if form.weight_before else h.to(weight.dtype), form)
    a = _activation(form).gate_factor(gate)
    if up is not None:
        a *= _activation(form).up_factor(up)
    return (a if form.weight_before else a.mul_(weight)).to(h.dtype)


def multiply_rows(rows: Tensor, matrices: Tensor, routes: Routes, addend: Addend = NOTHING) -> Tensor:
    return _multiply(rows, matrices, routes, addend, weighted=True)


def _multiply(rows: Tensor, matrices: Tensor, routes: Routes, addend: Addend, weighted: bool) -> Tensor:
    out = rows.new_empty(len(rows), matrices.shape[2])
    for expert, span in _spans(routes):
        torch.mm(rows[span], matrices[expert], out=out[span])
        if addend.rows is not None and addend.matrices is not None:
            out[span].addmm_(addend.rows[span], addend.matrices[expert])
        if addend.bias is not None:
            out[span] += addend.bias[expert] * (routes.weights[span, None] if weighted else 1)
    return out


def combine(rows: Tensor, routes: Routes) -> Tensor:
    total = routes.weights.new_zeros(len(routes.rows), rows.shape[1])
    for picked in routes.rows.unbind(1) if len(rows) else ():
        total += rows.index_select(0, picked.clamp(min=0)).masked_fill_(picked[:, None] < 0, 0)
    return total.to(rows.dtype)


def project_back(
    dy: Tensor, down: Tensor, h: Tensor, routes: Routes, form: Form, addend: Addend = NOTHING
) -> tuple[Tensor, Tensor, Tensor]:
    return activate_backward(multiply_rows(dy.index_select(0, routes.tokens), down, routes, addend), h, routes, form)


def activate_backward(da: Tensor, h: Tensor, routes: Routes, form: Form) -> tuple[Tensor, Tensor, Tensor]:
    """What `project_back` returns, from the gradient of the unweighted A."""
    weight, da = routes.weights[:, None], da.to(routes.weights.dtype)
    gate, up = _halves(h * weight if form.weight_before else h.to(weight.dtype), form)
    a, factor = _activation(form).gate_factor(gate), None if up is None else _activation(form).up_factor(up)
    dh = _ACTIVATE_BACKWARD[form.activation](
        da if factor is None else da * factor, gate if form.alpha == 1 else gate * form.alpha
    )
    if form.gate_limit < math.inf:
        dh.masked_fill_(gate > form.gate_limit, 0)
    if up is not None and factor is not None:
        dup = (da * a).masked_fill_(up.abs() > form.up_limit, 0) if form.up_limit < math.inf else da * a
        dh = torch.stack([dh, dup], dim=2 if form.interleaved else 1).flatten(1)
        a *= factor
    dweight = (dh * h if form.weight_before else da.mul_(a)).sum(1)
    if not form.weight_before:
        a *= weight
    return dh.mul_(weight).to(h.dtype), a.to(h.dtype), _by_pair(dweight, routes)


def sum_outer_products(
    by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool, optional: bool = False
) -> None:
    gathered = by_token.index_select(0, routes.tokens)
    for expert, span in _spans(routes):
        if out.dtype == by_row.dtype:
            out[expert].addmm_(gathered[span].T, by_row[span], beta=int(add))
        elif add:
            out[expert] += gathered[span].T @ by_row[span]
        else:
            out[expert] = gathered[span].T @ by_row[span]


def combine_and_sum_outer_products(
    rows: Tensor, by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool,
    row_sums: Tensor | None = None,
) -> Tensor:  # fmt: skip
    sum_outer_products(by_token, by_row, routes, out, add)
    if row_sums is not None:
        row_sums.copy_(gate_up_bias_gradient(by_row, routes))
    return combine(rows, routes)


def gate_up_bias_gradient(dh: Tensor, routes: Routes) -> Tensor:
    return torch.stack([dh[span].sum(0) for _, span in _spans(routes)])


def down_bias_gradients(dy: Tensor, bias: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
    gathered = dy.index_select(0, routes.tokens).to(routes.weights.dtype)
    dweight = multiply_rows(gathered, bias[:, :, None].to(gathered.dtype), routes)[:, 0]
    return gate_up_bias_gradient(gathered * routes.weights[:, None], routes).to(bias.dtype), _by_pair(dweight, routes)


def multiply_thin(values: Tensor, matrices: Tensor, routes: Routes, by_token: bool) -> Tensor:
    return multiply_rows(values.index_select(0, routes.tokens) if by_token else values, matrices, routes)


def sum_thin_products(values: Tensor, thin: Tensor, routes: Routes, out: Tensor, by_token: bool) -> None:
    rows = values.index_select(0, routes.tokens) if by_token else values
    for expert, span in _spans(routes):
        out[expert] = rows[span].T @ thin[span]


def _spans(routes: Routes) -> Iterator[tuple[int, slice]]:
    return enumerate(itertools.starmap(slice, itertools.pairwise(routes.offsets.tolist())))


def _by_pair(by_row: Tensor, routes: Routes) -> Tensor:
    """A skipped pair's row is -1, which picks the zero that the padding adds."""
    return F.pad(by_row, (0, 1))[routes.rows]


def _halves(h: Tensor, form: Form) -> tuple[Tensor, Tensor | None]:
    if form.interleaved:
        return h[:, ::2], h[:, 1::2]
    n = h.shape[1] // 2
    return (h[:, :n], h[:, n:]) if form.gated else (h, None)


def _activation(form: Form) -> Activation:
    return Activation(form.activation, form.gate_limit, form.up_limit, form.alpha, form.up_offset)
