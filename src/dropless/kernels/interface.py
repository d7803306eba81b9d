"""What a back end provides.

T tokens of width d each go to K of E experts of width n. Sorted by expert, the (token, expert) pairs are
the P rows of every intermediate tensor. H is a row's product with gate_up: 2n wide, or n with no gate.
Rows past the last expert's are neither read nor written.
"""

from typing import NamedTuple, Protocol

from torch import Tensor

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")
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


class Backend(Protocol):
    """A module with these functions. Activations are contiguous; expert weights have any strides."""

    def choose(
        self, logits: Tensor, bias: Tensor, top_k: int, sigmoid: bool, groups: int, top_groups: int, top2: bool
    ) -> Tensor:
        """[T, K] int32 experts with the best biased scores, best first. The lower index wins a tie."""

    def count(self, expert_ids: Tensor, counts: Tensor) -> None:
        """Add to the integers `counts` [B, E] the occurrences of each expert in each row of `expert_ids` [B, any]."""

    def sort_pairs(self, expert_ids: Tensor, weights: Tensor, num_experts: int, num_rows: int) -> Routes: ...

    def project_up(self, x: Tensor, gate_up: Tensor, routes: Routes, form: Form) -> tuple[Tensor, Tensor]:
        """H from each row's token, and the weighted activation A [P, n]."""

    def multiply_rows(self, rows: Tensor, matrices: Tensor, routes: Routes) -> Tensor:
        """Each of `rows` [P, depth] times its expert's matrix of `matrices` [E, depth, width]."""

    def combine(self, rows: Tensor, routes: Routes) -> Tensor:
        """[T, width] sum of each token's rows; NaN for a token with an INVALID pair."""

    def project_back(
        self, dy: Tensor, down: Tensor, h: Tensor, routes: Routes, form: Form
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradient of H, A again, and the gradient of the router weights [T, K]."""

    def sum_outer_products(self, by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool) -> None:
        """Write into `out` [E, d, width], or add to it, each expert's sum over its rows of token ⊗ row."""

    def combine_and_sum_outer_products(
        self, rows: Tensor, by_token: Tensor, by_row: Tensor, routes: Routes, out: Tensor, add: bool
    ) -> Tensor:
        """Both, which a back end may overlap: one is bound by memory and the other by arithmetic."""
