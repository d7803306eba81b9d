"""What a back end provides.

T tokens of width d each go to K of E experts of width n. Sorted by expert, the (token, expert) pairs are
the P rows of every intermediate tensor. H is a row's product with gate_up: 2n wide, or n with no gate.
Rows past the last expert's are neither read nor written.
"""

import math
from typing import NamedTuple, Protocol

from torch import Tensor

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
SKIPPED = -1
INVALID = -2


class Choice(NamedTuple):
    """How a router chooses experts, and weights them."""

    top_k: int
    sigmoid: bool  # otherwise softmax
    groups: int
    top_groups: int
    top2: bool  # a group scores by its best two experts; otherwise by its best
    normalize: bool


class Routes(NamedTuple):
    """The pairs in expert order, and within an expert in token order. Indices are int32."""

    offsets: Tensor  # [E + 1] expert e has rows offsets[e] to offsets[e + 1]
    busiest: Tensor  # [E] the experts, by falling number of rows
    tokens: Tensor  # [P] each row's token
    weights: Tensor  # [P] each row's router weight, in fp32 or wider
    rows: Tensor  # [T, K] each pair's row, or SKIPPED, or INVALID (no such expert, or no room in P)


class Form(NamedTuple):
    """What lies between an expert's two products."""

    activation: str
    gated: bool
    weight_before: bool  # the router weight scales H; otherwise it scales the activation
    interleaved: bool = False  # H's columns are gate, up, gate, up; otherwise all the gates come first
    gate_limit: float = math.inf  # this and the rest are as in `Activation`
    up_limit: float = math.inf
    alpha: float = 1.0
    up_offset: float = 0.0


class Addend(NamedTuple):
    """What a product adds to its sums before it rounds them: a bias, a thin second product (LoRA's), or both."""

    bias: Tensor | None = None  # [E, width], of any strides
    rows: Tensor | None = None  # [P, rank]; the rank is a multiple of 8
    matrices: Tensor | None = None  # [E, rank, width], of any strides


NOTHING = Addend()


class Backend(Protocol):
    """A module with these functions. Activations are contiguous; expert weights have any strides."""

    def choose(
        self, logits: Tensor, bias: Tensor, top_k: int, sigmoid: bool, groups: int, top_groups: int, top2: bool
    ) -> Tensor:
        """[T, K] int32 experts with the best biased scores, best first. The lower index wins a tie."""

    def count(self, expert_ids: Tensor, counts: Tensor) -> None:
        """Add to the integers `counts` [B, E] the occurrences of each expert in each row of `expert_ids` [B, any]."""

    def sort_pairs(self, expert_ids: Tensor, weights: Tensor, num_experts: int, num_rows: int) -> Routes: ...

    def project_up(
        self, x: Tensor, gate_up: Tensor, routes: Routes, form: Form, addend: Addend = NOTHING
    ) -> tuple[Tensor, Tensor]:
        """H from each row's token, and the weighted activation A [P, n]."""

    def multiply_rows(self, rows: Tensor, matrices: Tensor, routes: Routes, addend: Addend = NOTHING) -> Tensor:
        """Each of `rows` [P, depth] times its expert's matrix of `matrices` [E, depth, width].

        As A carries the router weight, the bias is multiplied by it too.
        """

    def combine(self, rows: Tensor, routes: Routes) -> Tensor:
        """[T, width] sum of each token's rows; NaN for a token with an INVALID pair."""

    def project_back(
        self, dy: Tensor, down: Tensor, h: Tensor, routes: Routes, form: Form, addend: Addend = NOTHING
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient of H, A again, and the gradient of the router weights [T, K]. The addend has no bias."""

    def sum_outer_products(
        self, by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool, optional: bool = False
    ) -> None:
        """Write into `out` [E, d, width], or add to it, each expert's sum over its rows of token ⊗ row.

        An `optional` result need not be written if there are no rows at all.
        """

    def combine_and_sum_outer_products(
        self, rows: Tensor, by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool,
        row_sums: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Both, which a back end may overlap: one is bound by memory and the other by arithmetic.

        Into `row_sums`, which is contiguous, goes `gate_up_bias_gradient` of `by_row`.
        """

    def gate_up_bias_gradient(self, dh: Tensor, routes: Routes) -> Tensor:
        """[E, width] sum of each expert's rows."""

    def down_bias_gradients(self, dy: Tensor, bias: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
        """The gradient of the bias [E, d], and what the bias adds to that of the router weights [T, K]."""

    def multiply_thin(self, values: Tensor, matrices: Tensor, routes: Routes, by_token: bool) -> Tensor:
        """[P, rank] products with `matrices` [E, depth, rank]. `values` has a line for each token, or for each row."""

    def sum_thin_products(self, values: Tensor, thin: Tensor, routes: Routes, out: Tensor, by_token: bool) -> None:
        """Write into `out` [E, depth, rank] each expert's sum over its rows of such `values` ⊗ `thin` [P, rank]."""
