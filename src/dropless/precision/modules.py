"""What `convert` turns linear layers and experts into. The parameters stay as they are, and are cast at each call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dropless.kernels.experts import operands
from dropless.kernels.float8.casts import cast_weight, quantize_both_ways
from dropless.kernels.float8.dense import multiply
from dropless.kernels.float8.experts import cast_weights, run_experts
from dropless.kernels.float8.formats import Quantized, gradient_type
from dropless.messages import DroplessError
from dropless.moe import Experts
from dropless.precision.recipes import RECIPES, are_thin_experts, is_thin_linear
from dropless.torch_private import is_sharded_by_fsdp


def _state_without_casts(module: nn.Module) -> dict[str, Any]:
    """For copies and pickles, whose casts no `weights_unchanged` block would ever release."""
    return nn.Module.__getstate__(module) | {"casts": None}


class Float8Linear(nn.Linear):
    recipe: str
    spared: bool  # settled by `convert`, so that sharding the weights afterwards does not change it
    casts: list[Tensor] | None  # only within `weights_unchanged`

    weight_names = ("weight",)
    __getstate__ = _state_without_casts

    def is_thin(self) -> bool:
        return is_thin_linear(self.in_features, self.out_features)

    def cast_weights(self, transposed: bool) -> list[Tensor]:
        return cast_weight(self.weight, RECIPES[self.recipe].weights, transposed)

    def forward(self, input: Tensor) -> Tensor:
        if self.spared:
            return super().forward(input)
        x, weight, device = input, self.weight, input.device.type
        if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
            x, weight = x.to(torch.get_autocast_dtype(device)), weight.to(torch.get_autocast_dtype(device))
        if x.shape[-1:] != weight.shape[1:] or x.dtype != weight.dtype or x.device != weight.device:
            raise DroplessError(
                f"The input is {x.dtype} {list(x.shape)} on {x.device}; this layer takes {weight.dtype} "
                f"[..., {weight.shape[1]}] on {weight.device}."
            )
        rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
        want_weight = torch.is_grad_enabled() and weight.requires_grad
        casts = self.casts or cast_weight(weight, RECIPES[self.recipe].weights, transposed=False)
        y = _Product.apply(rows, weight, self.recipe, want_weight, *casts)
        return (y if self.bias is None else y + self.bias.to(y.dtype)).view(*x.shape[:-1], weight.shape[0])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}{', spared' * self.spared}"


class _Product(torch.autograd.Function):
    """`x @ weight.T`. All three products take 8-bit operands, and x is kept only in 8 bits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, name: str, want_weight: bool, *casts: Tensor) -> Tensor:
        recipe, ctx.recipe_name = RECIPES[name], name
        left, transposed = quantize_both_ways(x, recipe.activations, transposed=want_weight)
        ctx.save_for_backward(weight, *transposed[:2], *casts[2:])
        return multiply(left, Quantized(casts[0], casts[1], recipe.weights), x.dtype, fast=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise DroplessError("An 8-bit layer has no second derivative; call backward without create_graph.")
        recipe, (want_x, want_weight) = RECIPES[ctx.recipe_name], ctx.needs_input_grad[:2]
        weight, x_data, x_scale, weight_data, weight_scale = ctx.saved_tensors
        scaling, dx, dweight = recipe.activations, None, None
        left, transposed = quantize_both_ways(dy, scaling, gradient_type(scaling), plain=want_x, transposed=want_weight)
        if want_x:
            right = Quantized(weight_data, weight_scale, recipe.weights)
            if weight_data.ndim != 2:
                right = quantize_both_ways(weight, recipe.weights, plain=False)[1]
            dx = multiply(left, right, weight.dtype, recipe.fast_backward)
        if want_weight:
            dweight = multiply(transposed, Quantized(x_data, x_scale, scaling), weight.dtype, fast=False)
        return dx, dweight, *(None,) * 6


class Float8Experts(Experts):
    recipe: str
    spared: bool  # settled by `convert`, so that sharding the weights afterwards does not change it
    casts: list[Tensor] | None  # only within `weights_unchanged`

    weight_names = ("gate_up", "down")
    __getstate__ = _state_without_casts

    def is_thin(self) -> bool:
        return are_thin_experts(*self.down.shape[1:])

    def cast_weights(self, transposed: bool) -> list[Tensor]:
        return cast_weights(self.gate_up, self.down, RECIPES[self.recipe].experts.weights, transposed)

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor, live_pairs: int | None = None) -> Tensor:
        if self.spared:
            return super().forward(x, expert_ids, weights, live_pairs)
        arguments = operands(
            x, self.gate_up, self.down, expert_ids, weights, "silu", self.weight_before_experts, live_pairs,
            self.gradient_sums,
        )  # fmt: skip
        # The backward pass's casts come cheapest now, but keeping them would undo what FSDP saves.
        transposed = torch.is_grad_enabled() and not is_sharded_by_fsdp(self)
        scalings = RECIPES[self.recipe].experts
        casts = self.casts or cast_weights(arguments[1], arguments[2], scalings.weights, transposed)
        return run_experts(*arguments, *casts, *scalings)[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}{', spared' * self.spared}"


def _stores_its_weights(module: Float8Linear | Float8Experts) -> bool:
    """Otherwise they are made for each call, and what the module holds between calls is out of date."""
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    return all(name in own for name in module.weight_names) and not is_sharded_by_fsdp(module)


@contextlib.contextmanager
def weights_unchanged(model: nn.Module) -> Iterator[None]:
    """Promise not to change `model`'s weights inside, so that they are cast once for all microbatches.

    The casts take two bytes a weight until the block ends. Weights that FSDP shards, or that a parametrisation
    or a hook computes, are still cast at each call.
    """
    converted = (module for module in model.modules() if isinstance(module, Float8Linear | Float8Experts))
    wanting = (module for module in converted if not (module.casts or module.spared))
    held = [module for module in wanting if _stores_its_weights(module)]
    try:
        for module in held:
            module.casts = module.cast_weights(transposed=torch.is_grad_enabled())
        yield
    finally:
        for module in held:
            module.casts = None
