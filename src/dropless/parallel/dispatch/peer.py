"""Dispatch over peer memory: kernels write tokens into other GPUs' mailboxes, and the host reads nothing.

    forward    send choices | barrier | sort, beside: send x | barrier | experts, send results | barrier | sum
    backward   send dy | barrier | input gradients, beside: send x | barrier |
               weight gradients, beside: send x's gradient | barrier | sum

Received tokens are not kept: the backward pass sends them again, behind its products. docs/dispatch.md argues why
these barriers are enough. All ranks pass the same number of tokens.

Borrowed experts run as one more round. It and their copies go on the second stream, beside a rank's own products.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dropless.kernels.backend import announce, backend_for
from dropless.kernels.float8.casts import quantize
from dropless.kernels.float8.formats import E4M3, Quantized, scale_shape
from dropless.kernels.interface import Routes
from dropless.kernels.operands import operands
from dropless.kernels.operator import operator, shortcut
from dropless.kernels.passes import Passes, Product, Values
from dropless.parallel.dispatch.lending import LENDINGS, Lending, lend_experts
from dropless.parallel.dispatch.loans import spare_slots
from dropless.parallel.dispatch.mailboxes import Mailboxes
from dropless.parallel.dispatch.rounds import Round, Rounds, Sorted
from dropless.parallel.dispatch.spares import PeerLending, Spares
from dropless.parallel.dispatch.stack import FIRST, SECOND, TRAINED, Fields, Stack, refuse_hooks, trained

# An operator takes no object, so it finds the mailboxes by their group's name.
_MAILBOXES: weakref.WeakValueDictionary[str, Mailboxes] = weakref.WeakValueDictionary()
_WAY = 2 + 2 * len(Sorted._fields)  # reach, positions, and the sorted pairs of the own and the borrowed experts


class _Layer:
    """One pass of a layer's tokens, in either direction."""

    def __init__(self, x: Tensor, top_k: int, own: Stack, loans: Tensor | None, group: str) -> None:
        self.x, self.own, self.passes, self.loans, self.group = x.contiguous(), own, own.passes, loans, group
        self.mail, self.backend, self.local = _MAILBOXES[group], backend_for(x), len(own.second.weight)
        scales = scale_shape(x.shape, self.passes.scalings.tokens)[1] if self.passes.scalings else 0
        self.slots = 0 if loans is None else spare_slots(self.local)
        self.regions = self.mail.open(x, top_k, scales, self.local + self.slots)
        self.rounds, self.borrowed_rounds = _rounds(x, top_k, own.first.weight, own.second.weight, self.mail)
        self.operand = self.cast(self.x)

    def spares(self, totals: Fields = ()) -> Spares | None:
        if self.loans is None:
            return None
        lending = LENDINGS[self.group]
        assert isinstance(lending, PeerLending)
        return Spares(lending, self.loans, self.own, totals)

    def sort(self) -> tuple[Sorted, Tensor, Sorted]:
        """The pairs of this rank's own experts, the row of each, and the pairs of those that it has borrowed."""
        (ids, weights), local, experts = self.regions[:2], self.local, self.local + self.slots
        top_k = ids.shape[1]
        by_pair = self.backend.sort_pairs(ids.view(-1, 1), weights.view(-1, 1), experts, ids.numel())
        borrowed = self.borrowed_rounds.cut(by_pair, range(local, experts), top_k) if self.slots else _no_pairs(weights)
        return self.rounds.cut(by_pair, range(local), top_k), by_pair.rows, borrowed

    def cast(self, tokens: Tensor) -> Values:
        """Each token has scales of its own, so it makes no difference which rank casts it."""
        return quantize(tokens, self.passes.scalings.tokens) if self.passes.scalings else tokens

    def send_operand(self, reach: Tensor) -> Values:
        """Send x as the first product takes it. Returns where it arrives."""
        operand, regions = self.operand, self.regions
        if isinstance(operand, Tensor):
            self.mail.send_tokens(operand, reach, regions.tokens)
            return regions.tokens
        self.mail.send_tokens(operand.data.view(torch.uint8), reach, regions.cast)
        self.mail.send_tokens(operand.scale, reach, regions.scales)
        return Quantized(regions.cast.view(E4M3), regions.scales, operand.scaling)

    def send_rows(self, rows: Tensor, numbers: Tensor | None, of: Round) -> None:
        self.mail.send_rows(rows, numbers, of.pairs, of.filled)

    def sum_results(self, positions: Tensor) -> Tensor:
        unused = positions.new_empty(0)
        routes = Routes(unused, unused, unused, self.regions.numbers, rows=positions)
        return self.backend.combine(self.regions.results, routes)

    def forward_round(self, stack: Stack, arrived: Values, of: Round) -> None:
        self.send_rows(stack.down(stack.up(arrived, of.routes)[1], of.routes), None, of)

    def backward_round(self, stack: Stack, arrived: Values, dy: Values, of: Round, totals: Fields) -> None:
        """For a round whose H was not kept."""
        wide, add = (self.regions.tokens, self.regions.gradients), stack is self.own
        *results, rest = stack.backward(*wide, dy, stack.up(arrived, of.routes)[0], of.routes, totals, add)
        self.send_rows(results[0], results[1], of)
        del results
        rest()


def _rounds(x: Tensor, top_k: int, gate_up: Tensor, down: Tensor, mail: Mailboxes) -> tuple[Rounds, Rounds]:
    """Of a rank's own experts, and of borrowed ones."""
    row_bytes = (2 * gate_up.shape[1] + down.shape[2] + down.shape[1]) * x.element_size()
    sizes = x.shape[0] * top_k, mail.ranks, mail.copies, row_bytes
    return Rounds(*sizes), Rounds(*sizes, borrowed=True)


def _no_pairs(like: Tensor) -> Sorted:
    return Sorted._make(like.new_empty(0) for _ in Sorted._fields)


def _joining_on_failure(one_pass: Callable[..., Any]) -> Callable[..., Any]:
    """A capture that has run out of memory can only be given up once the second stream has joined it again."""

    @functools.wraps(one_pass)
    def run(*arguments: Any) -> Any:
        try:
            return one_pass(*arguments)
        except torch.OutOfMemoryError:
            for mail in _MAILBOXES.values():
                mail.join()
            raise

    return run


def _fake_forward(*inputs: Any) -> tuple:
    (x, ids, weights), gate_up, down = inputs[:3], inputs[FIRST.start], inputs[SECOND.start]
    (tokens, top_k), (group, loans, keep) = ids.shape, inputs[-3:]
    mail = _MAILBOXES[group]
    rounds, borrowed_rounds = _rounds(x, top_k, gate_up, down, mail)
    h, reach = x.new_empty(rounds.first * keep, gate_up.shape[1]), x.new_empty(tokens, dtype=torch.int64)
    positions = x.new_empty(tokens, mail.copies * top_k, dtype=torch.int32)
    borrowed = _no_pairs(weights) if loans is None else borrowed_rounds.empty(weights, spare_slots(len(down)))
    return x.new_empty(x.shape), h, reach, positions, *rounds.empty(weights, len(down)), *borrowed


@operator(_fake_forward)
@_joining_on_failure
def peer_experts(
    x: Tensor, ids: Tensor, weights: Tensor,
    gate_up: Tensor, bias_1: Tensor | None, a_1: Tensor | None, b_1: Tensor | None,
    data_1: Tensor | None, scale_1: Tensor | None, data_t_1: Tensor | None, scale_t_1: Tensor | None,
    down: Tensor, bias_2: Tensor | None, a_2: Tensor | None, b_2: Tensor | None,
    data_2: Tensor | None, scale_2: Tensor | None, data_t_2: Tensor | None, scale_t_2: Tensor | None,
    gate_up_sum: Tensor | None, down_sum: Tensor | None, num_rows: int,
    activation: str, weight_before: bool, interleaved: bool, constants: list[float], scalings: str,
    group: str, loans: Tensor | None, keep: bool,
) -> tuple[
    Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor,
]:  # fmt: skip
    """The output, the first round's H if it is to `keep`, and then the way that the tokens took."""
    announce(x)
    products = Product(gate_up, bias_1, a_1, b_1, data_1, scale_1), Product(down, bias_2, a_2, b_2, data_2, scale_2)
    own = Stack(*products, Passes(activation, weight_before, interleaved, constants, scalings))
    layer = _Layer(x, ids.shape[1], own, loans, group)
    mail, regions, spares = layer.mail, layer.regions, layer.spares()
    reach, positions = mail.send_choices(ids.contiguous(), weights.contiguous())
    mail.barrier()
    with mail.beside(narrow=False):
        arrived = layer.send_operand(reach)
    rows, rows_of_pairs, borrowed = layer.sort()
    mail.barrier()

    if spares:
        with mail.beside():
            spares.send()
            mail.meet()
            layer.forward_round(spares.stack, arrived, *layer.borrowed_rounds.of(borrowed))
    first, *later = layer.rounds.of(rows)
    h, a = own.up(arrived, first.routes)
    mail.send_sums(own.down(a, first.routes), rows_of_pairs, first.filled)
    del a
    for spill in later:
        layer.forward_round(own, arrived, spill)
    mail.barrier()
    kept = h if keep else h.new_empty(0, h.shape[1])
    return layer.sum_results(regions.positions), kept, reach, positions, *rows, *borrowed


def _fake_backward(dy: Tensor, x: Tensor, top_k: int, first: list, second: list, wanted: list[bool], *_: Any) -> list:
    gradients = (x.new_empty(p.shape) for p, want in zip(trained(first, second), wanted, strict=True) if want)
    return [x.new_empty(x.shape), x.new_empty(x.shape[0], top_k, dtype=torch.float32), *gradients]


@operator(_fake_backward)
@_joining_on_failure
def peer_experts_backward(
    dy: Tensor, x: Tensor, top_k: int, first: list[Tensor | None], second: list[Tensor | None], wanted: list[bool],
    h: Tensor, way: list[Tensor], loans: Tensor | None, gate_up_sum: Tensor | None, down_sum: Tensor | None,
    activation: str, weight_before: bool, interleaved: bool, constants: list[float], scalings: str, group: str,
) -> list[Tensor]:  # fmt: skip
    """The gradients of x, of the router weights, and of the products' `wanted` weights, biases and adapters."""
    passes, dy = Passes(activation, weight_before, interleaved, constants, scalings), dy.contiguous()
    own = Stack(Product._make(first), Product._make(second), passes)
    layer = _Layer(x, top_k, own, loans, group)
    mail, regions, (reach, positions, *received) = layer.mail, layer.regions, way
    kept, *later = layer.rounds.of(Sorted._make(received[: len(Sorted._fields)]))
    sums = {0: gate_up_sum, TRAINED: down_sum}
    totals = [
        parameter.new_zeros(parameter.shape, dtype=torch.float32) if want else sums.get(place)
        for place, (parameter, want) in enumerate(zip(trained(first, second), wanted, strict=True))
    ]
    totals = [None if total is None else total.data for total in totals]  # The writes are undeclared.

    if not (has_h := len(h) > 0):
        arrived = layer.send_operand(reach)
        mail.barrier()
    with mail.beside(narrow=not has_h) if scalings or not has_h else contextlib.nullcontext():
        mail.send_tokens(dy, reach, regions.gradients)
    own = layer.own = own.with_transposed_casts()
    spares = layer.spares(totals)
    if not has_h:  # It is made again while dy travels.
        h = own.up(arrived, kept.routes)[0]
    mail.barrier()

    with mail.beside():
        if has_h:
            arrived = layer.send_operand(reach)
        if scalings:  # The weight gradient is not in 8 bits.
            mail.send_tokens(layer.x, reach, regions.tokens)
        if spares:
            spares.send()
    arrived_dy = layer.cast(regions.gradients)
    rows, dweights, add_gradients = own.backward(regions.tokens, regions.gradients, arrived_dy, h, kept.routes, totals)
    mail.barrier()

    with mail.beside():
        layer.send_rows(rows, dweights, kept)
        if spares:
            (borrowed,) = layer.borrowed_rounds.of(Sorted._make(received[len(Sorted._fields) :]))
            layer.backward_round(spares.stack, arrived, arrived_dy, borrowed, spares.gradients)
    add_gradients()
    del add_gradients  # and with it that round's scratch memory
    for spill in later:
        layer.backward_round(own, arrived, arrived_dy, spill, totals)
    mail.barrier()

    if spares:
        with mail.beside():
            spares.collect()
    dweights = regions.numbers.where(positions >= 0, 0)
    if mail.copies > 1:
        dweights = dweights.unflatten(1, (mail.copies, top_k)).sum(1)
    dx = layer.sum_results(positions)
    mail.join()
    gradients = (total.to(x.dtype) for total, want in zip(totals, wanted, strict=True) if want and total is not None)
    return [dx, dweights, *gradients]


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    gate_up_sum, down_sum, _, *options, loans, _ = inputs[SECOND.stop :]
    ctx.save_for_backward(inputs[0], loans, *output[1:], *inputs[FIRST], *inputs[SECOND])
    ctx.top_k, ctx.rest = inputs[1].shape[1], (gate_up_sum, down_sum, *options)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dy: Tensor, *_: Any) -> tuple:
    (x, loans, h, *saved), needed = ctx.saved_tensors, ctx.needs_input_grad
    way, first, second = saved[:_WAY], saved[_WAY : _WAY + 8], saved[_WAY + 8 :]
    wanted = trained(needed[FIRST], needed[SECOND])
    dx, dweights, *gradients = _peer_backward(dy, x, ctx.top_k, first, second, wanted, h, way, loans, *ctx.rest)
    given = iter(gradients)
    return dx, None, dweights, *(next(given) if is_needed else None for is_needed in needed[FIRST.start :])


_peer_forward, _peer_backward = shortcut(peer_experts, _save, _backward), shortcut(peer_experts_backward)


class PeerDispatcher:
    """Fills `MoE.dispatcher`. Unless it is to `keep` H, the backward pass makes that again with no more traffic."""

    def __init__(self, mailboxes: Mailboxes, keep: bool, lending: Lending | None = None) -> None:
        self.mailboxes, self.group, self.keep, self.lending = mailboxes, mailboxes.group.group_name, keep, lending
        _MAILBOXES[self.group] = mailboxes

    def __call__(
        self, experts: Any, x: Tensor, ids: Tensor, weights: Tensor, shared: Callable[[], Tensor] | None
    ) -> Tensor:
        refuse_hooks(experts)
        ids, loans = (ids, None) if self.lending is None else lend_experts(ids, experts.down.shape[0], self.group)
        inputs = operands(x, experts.gate_up, experts.down, ids, weights, **experts.options())
        y = _peer_forward(*inputs, self.group, loans, self.keep)[0]
        return y if shared is None else y + shared()
