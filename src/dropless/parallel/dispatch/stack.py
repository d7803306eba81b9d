"""The experts that a rank runs on sorted rows: its own, or the copies that it has borrowed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dropless.kernels.backend import backend_for
from dropless.kernels.float8.casts import quantize_both_ways
from dropless.kernels.interface import Routes
from dropless.kernels.passes import Passes, Product, Values, adapter_gradients
from dropless.messages import DroplessError
from dropless.moe import Experts
from dropless.torch_private import has_hooks

FIRST, SECOND = slice(3, 11), slice(11, 19)  # where an operator's inputs hold the two products
TRAINED = 4  # of a product's fields
Fields = Sequence[Tensor | None]


def trained(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [*first[:TRAINED], *second[:TRAINED]]


def why_opaque(experts: Any) -> str | None:
    """Why a dispatch cannot run these experts' products itself."""
    if type(experts).forward is not Experts.forward or "forward" in experts.__dict__ or has_hooks(experts):
        return "that would bypass the experts' own forward pass or hooks"
    if experts.weight_before_experts and experts.down_bias is not None:
        return "the experts have both biases and weight_before_experts"
    return None


def refuse_hooks(experts: Any) -> None:
    """For a dispatch that never calls the module. Hooks that were there from the start had another one chosen."""
    if has_hooks(experts):
        raise DroplessError(
            "The experts have hooks, which would not run. Set parallelism.dispatch to 'collective' and "
            "parallelism.even_load to false, or hook the MoE layer instead."
        )


class Stack(NamedTuple):
    first: Product
    second: Product
    passes: Passes

    def up(self, x: Values, routes: Routes) -> tuple[Tensor, Values]:
        return self.passes.up(x, self.first, self.second.weight.shape[2], routes)[:2]

    def down(self, a: Values, routes: Routes) -> Tensor:
        return self.passes.down(a, self.second, routes)[0]

    def backward(
        self, x: Tensor, wide_dy: Tensor, dy: Values, h: Tensor, routes: Routes, totals: Fields, add: bool = True
    ) -> tuple[Tensor, Tensor, Callable[[], None]]:
        """The rows of the gradient of x, the router weights' gradient, and a call that adds the `trained` fields'
        gradients to `totals`, or else writes them if there are any rows. Only that call reads x."""
        backend = backend_for(h)
        dh, dh_left, a, dweights, _, dthin_2 = self.passes.down_back(dy, self.second._replace(bias=None), h, routes)
        rows, dthin_1 = self.passes.up_back(dh_left, self.first, routes)
        small: dict[int, Tensor] = {}
        if self.second.bias is not None:
            small[TRAINED + 1], term = backend.down_bias_gradients(wide_dy, self.second.bias.contiguous(), routes)
            dweights += term

        def parameter_gradients() -> None:
            if (total := totals[0]) is not None:
                backend.sum_outer_products(x, dh, routes, total.mT, add, not add)
            if (total := totals[TRAINED]) is not None:
                backend.sum_outer_products(wide_dy, a, routes, total, add, not add)
            if totals[1] is not None:
                small[1] = backend.gate_up_bias_gradient(dh, routes)
            adapted = [(0, self.first.a, x, dh, dthin_1), (TRAINED, self.second.a, a, wide_dy, dthin_2)]
            for at, factor, inputs, doutputs, dthin in adapted:
                if factor is not None and dthin is not None:
                    thin = backend.multiply_thin(inputs, factor.mT, routes, at == 0)
                    small[at + 2], small[at + 3] = adapter_gradients(inputs, doutputs, thin, dthin, routes, at == 0)
            for place, gradient in small.items():
                if (total := totals[place]) is not None:
                    (total.add_ if add else total.copy_)(gradient)

        assert rows is not None
        return rows, dweights, parameter_gradients

    def with_transposed_casts(self) -> "Stack":
        """With the 8-bit casts that the backward pass multiplies by."""
        if not (scalings := self.passes.scalings):
            return self
        products = self.first, self.second
        casts = (quantize_both_ways(product.weight, scalings.weights, plain=False)[1] for product in products)
        first, second = (p._replace(data_t=t.data, scale_t=t.scale) for p, t in zip(products, casts, strict=True))
        return Stack(first, second, self.passes)

    def to_copy(self, backward: bool) -> list[Tensor | None]:
        """Those fields of the two products whose values a pass reads: casts or packed values in a weight's place."""
        fields: list[Tensor | None] = []
        for product in (self.first, self.second):
            transposes = backward and self.passes.scalings is not None
            has_transposed = product.data_t is not None and product.data_t.ndim == 3
            if not (transposes and has_transposed):
                product = product._replace(data_t=None, scale_t=None)
            if product.scale is not None and product.scale.dtype == torch.bfloat16:
                product = product._replace(scale=product.scale.float())  # Another rank's may be that wide.
            reads_weight = product.data is None or (transposes and not has_transposed)
            fields += product.weight if reads_weight else None, *product[1:]
        return fields

    def of_copies(self, copies: Fields, slots: int) -> "Stack":
        """`copies` are the slots for `to_copy`'s fields. A weight that is not among them only gives its shape."""
        first, second = Product._make(copies[: len(self.first)]), Product._make(copies[len(self.first) :])
        first, second = (
            copy._replace(weight=own.weight[:1].expand(slots, -1, -1)) if copy.weight is None else copy
            for copy, own in ((first, self.first), (second, self.second))
        )
        return Stack(first, second, self.passes)


def as_bytes(field: Tensor) -> Tensor:
    """[experts, bytes]"""
    return field.contiguous().flatten(1).view(torch.uint8)
