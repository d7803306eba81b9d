"""How each recipe scales each operand. `kernels/float8/formats.py` explains the names."""

from typing import NamedTuple

from dropless.kernels.float8.formats import Scalings


class Recipe(NamedTuple):
    activations: str  # of a linear layer, and their gradients
    weights: str
    experts: Scalings
    fast_backward: bool = False  # the input's gradient is summed as the output is; see `dense.multiply`
    spares_thin: bool = False


RECIPES = {
    "float8": Recipe("tensor", "tensor", Scalings("row", "1x128", "sampled"), fast_backward=True, spares_thin=True),
    "float8_tensorwise": Recipe("tensor", "tensor", Scalings("matrix", "matrix", "matrix")),
    "float8_rowwise": Recipe("row", "row", Scalings("row", "row", "row")),
    "float8_blockwise": Recipe("1x128", "128x128", Scalings("1x128", "1x128", "128x128")),
    "mxfp8": Recipe("1x32", "1x32", Scalings("1x32", "1x32", "1x32")),
}

# A thin product spends its time on moving its long side, and casts only add to that. Layers that are small both
# ways are converted all the same: they are there to try a recipe out, not for their speed.
_LONG = 1024


def is_thin_linear(inputs: int, outputs: int) -> bool:
    return max(inputs, outputs) >= _LONG and inputs * outputs < 800 * (inputs + outputs)


def are_thin_experts(dim: int, expert_dim: int) -> bool:
    return dim >= _LONG and expert_dim < 512
