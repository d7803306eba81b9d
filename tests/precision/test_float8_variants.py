"""Every kind of 8-bit Hopper kernel compiles without a spill or a serialised product. This needs NVRTC, but no GPU."""

import pytest

from dropless.kernels.float8.formats import BLOCKS
from dropless.kernels.hopper import compiler, variants
from dropless.kernels.interface import Form
from dropless.precision.recipes import RECIPES

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe != "mxfp8"])
@pytest.mark.parametrize("name", ["project_up", "multiply_rows", "project_back"])
def test_an_8_bit_kernel_stays_in_registers(recipe, name):
    scalings, plain = RECIPES[recipe].experts, name == "multiply_rows"
    operands = variants.Float8(
        left_e5m2=recipe == "float8_tensorwise" and name != "project_up",
        left_in_blocks=(scalings.rows if plain else scalings.tokens) == "1x128",
        right_block=BLOCKS[scalings.weights],
        casts=not plain and scalings.rows == "1x128",
    )
    form = None if plain else Form("silu", True, False)
    variant = variants.ragged_rows(name, False, 64, 1024, 1408, False, form, operands)
    _, report = compiler.compile_kernel(variant.file, dict(variant.constants))
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report
