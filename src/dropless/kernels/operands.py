"""Check and cast the arguments of `apply_experts`, for the operator that runs them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dropless.kernels.activation import Activation, as_activation
from dropless.kernels.float8.experts import In8Bits, cast_weights
from dropless.kernels.packed import Packed
from dropless.messages import DroplessError


class Adapter(NamedTuple):
    """LoRA on a stack of matrices [E, out, in]: the experts act as if `scale * b @ a` had been added to it."""

    a: Tensor  # [E, rank, in]
    b: Tensor  # [E, out, rank]
    scale: float = 1.0


def operands(
    x: Tensor,
    gate_up: Tensor | Packed,
    down: Tensor | Packed,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    activation: str | Activation = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    gate_up_adapter: Adapter | None = None,
    down_adapter: Adapter | None = None,
    weight_before_experts: bool = False,
    live_pairs: int | None = None,
    gradient_sums: tuple[Tensor | None, Tensor | None] | None = None,
    in_8_bits: In8Bits | None = None,
) -> tuple:
    """x, ids and weights; two `Product`s' fields; two gradient sums; the number of rows; what `Passes` takes."""
    function, *constants = as_activation(activation)
    check_operands(x, gate_up, down, expert_ids, weights)
    casts: Sequence[Tensor | None] = (*_packed_fields(gate_up), *_packed_fields(down))
    if weight_before_experts and (gate_up_bias is not None or down_bias is not None):
        raise DroplessError("This dispatch cannot run experts that have both biases and weight_before_experts.")
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device))
        gate_up, down = (w.like(x.dtype) if isinstance(w, Packed) else w.to(x.dtype) for w in (gate_up, down))
    gate_up, down = (w.stand_in if isinstance(w, Packed) else w for w in (gate_up, down))
    if not x.dtype == gate_up.dtype == down.dtype:
        raise DroplessError(
            f"x is {x.dtype}, gate_up {gate_up.dtype} and down {down.dtype}; cast them to one type, or use autocast."
        )
    first = _bias("gate_up_bias", gate_up_bias, gate_up), *_factors("gate_up_adapter", gate_up_adapter, gate_up)
    second = _bias("down_bias", down_bias, down), *_factors("down_adapter", down_adapter, down)
    # The operators that add to the sums do not declare it: a declared write would make the compiler copy them.
    # They are kept alive by the gradient of x, so without that gradient the ordinary path is taken.
    gate_up_sum, down_sum = gradient_sums if gradient_sums is not None and x.requires_grad else (None, None)
    gate_up, gate_up_sum = _divert_gradient(gate_up, gate_up_sum)
    down, down_sum = _divert_gradient(down, down_sum)
    if weights.dtype != (wide := torch.float64 if x.dtype == torch.float64 else torch.float32):
        weights = weights.to(wide)
    if in_8_bits is not None:
        if any(part is not None for part in (gate_up_adapter, down_adapter, *casts)):
            raise DroplessError("Experts with adapters or packed weights cannot multiply in 8 bits; use one of them.")
        casts = in_8_bits.casts or cast_weights(gate_up, down, in_8_bits.scalings.weights, in_8_bits.transposed)
    return (
        *(x, expert_ids, weights),
        *(gate_up, *first, *casts[:4]),
        *(down, *second, *casts[4:]),
        *(gate_up_sum, down_sum, expert_ids.numel() if live_pairs is None else live_pairs),
        *(function, weight_before_experts, interleaved, constants, " ".join(in_8_bits.scalings) if in_8_bits else ""),
    )


def _packed_fields(weight: Tensor | Packed) -> tuple[Tensor | None, ...]:
    return (weight.codes, weight.scales) * 2 if isinstance(weight, Packed) else (None,) * 4


def _factors(name: str, adapter: Adapter | None, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """A, scaled, and B, in the weight's type. Zeros pad the rank to the 16 bytes that the kernels read at once."""
    if adapter is None:
        return None, None
    (a, b, scale), (num_experts, height, depth) = adapter, weight.shape
    rank = a.shape[1] if a.ndim == 3 else 0
    fits = rank > 0 and a.shape == (num_experts, rank, depth) and b.shape == (num_experts, height, rank)
    if not (fits and a.device == b.device == weight.device):
        raise DroplessError(
            f"{name} has a {list(a.shape)} on {a.device} and b {list(b.shape)} on {b.device}; they must be "
            f"[{num_experts}, rank, {depth}] and [{num_experts}, {height}, rank] on {weight.device}."
        )
    if rank % 8:
        a, b = F.pad(a, (0, 0, 0, -rank % 8)), F.pad(b, (0, -rank % 8))
    return (a if scale == 1 else a * scale).to(weight.dtype), b.to(weight.dtype)


def _bias(name: str, bias: Tensor | None, weight: Tensor) -> Tensor | None:
    if bias is None:
        return None
    if bias.shape != weight.shape[:2] or bias.device != weight.device:
        raise DroplessError(
            f"{name} is {list(bias.shape)} on {bias.device}; it must be {list(weight.shape[:2])} on {weight.device}."
        )
    return bias.to(weight.dtype)


def check_operands(
    x: Tensor, gate_up: Tensor | Packed, down: Tensor | Packed, expert_ids: Tensor, weights: Tensor
) -> None:
    if x.ndim != 2 or expert_ids.ndim != 2 or expert_ids.shape != weights.shape or expert_ids.shape[0] != x.shape[0]:
        raise DroplessError(
            f"x is {list(x.shape)}, expert_ids {list(expert_ids.shape)} and weights {list(weights.shape)}; "
            "they must be [T, dim], [T, K] and [T, K]."
        )
    if not (
        gate_up.ndim == down.ndim == 3
        and gate_up.shape[0] == down.shape[0] > 0
        and gate_up.shape[2] == down.shape[1] == x.shape[1]
        and (gate_up.shape[1] == 2 * down.shape[2] or gate_up.shape[1] == down.shape[2])
    ):
        raise DroplessError(
            f"gate_up is {list(gate_up.shape)} and down {list(down.shape)}; for tokens of width {x.shape[1]} they "
            f"must be [E, 2 * expert_dim, {x.shape[1]}] and [E, {x.shape[1]}, expert_dim], with E at least 1."
        )
    if not x.is_floating_point() or expert_ids.is_floating_point():
        raise DroplessError(f"x is {x.dtype} and expert_ids {expert_ids.dtype}; they must hold floats and integers.")
    if not x.device == gate_up.device == down.device == expert_ids.device == weights.device:
        raise DroplessError(
            f"x is on {x.device}, gate_up on {gate_up.device}, down on {down.device}, expert_ids on "
            f"{expert_ids.device} and weights on {weights.device}; move them to one device."
        )


def _divert_gradient(weight: Tensor, total: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if total is None or not weight.requires_grad:
        return weight, None
    if total.shape != weight.shape or total.dtype not in (torch.float32, weight.dtype) or total.device != weight.device:
        raise DroplessError(
            f"A gradient sum is {total.dtype} {list(total.shape)} on {total.device}; "
            f"it must be {list(weight.shape)} on {weight.device}, in float32 or the weight's type."
        )
    return weight.detach(), total
