"""Which compile-time constants each product is built with. Widths are among them; token counts never are."""

import dataclasses
import functools
import math
import os
from typing import NamedTuple

from dropless.kernels.interface import ACTIVATIONS, Form

_KINDS = ("multiply_rows", "project_up", "project_back")


class Float8(NamedTuple):
    """How 8-bit operands are scaled, and whether the epilogue casts its result too."""

    left_e5m2: bool
    left_in_blocks: bool
    right_block: tuple[int, int]
    casts: bool

    def constants(self) -> dict[str, object]:
        return {
            "FLOAT8": True,
            "LEFT_ELEMENT": '"e5m2"' if self.left_e5m2 else '"e4m3"',
            "LEFT_BLOCKS": self.left_in_blocks,
            "RIGHT_SCALES": [(0, 0), (1, 0), (128, 128)].index(self.right_block),
            "CASTS": self.casts,
        }


@dataclasses.dataclass(frozen=True, eq=False)  # made once each, and looked up on every launch
class Variant:
    file: str
    name: str
    constants: tuple[tuple[str, object], ...]


@functools.cache
def ragged_rows(
    name: str,
    float16: bool,
    num_experts: int,
    depth: int,
    width: int,
    matrix_across: bool,
    form: Form | None,
    float8: Float8 | None = None,
    bias: bool = False,
    rank: int = 0,
) -> Variant:
    form = form or Form(ACTIVATIONS[0], False, False)
    makes_h = name == "project_up"
    right_width = 2 * width if makes_h and form.interleaved else width
    return _variant(
        "ragged_rows.cu",
        name,
        float16,
        KIND=_KINDS.index(name),
        EXPERTS=num_experts,
        DEPTH=depth,
        WIDTH=width,
        RIGHT_WIDTH=right_width,
        LAST_COLUMNS=_last_columns(right_width, paired=makes_h and form.gated and not form.interleaved),
        MATRIX_ACROSS=matrix_across,
        ACTIVATION=ACTIVATIONS.index(form.activation),
        GATED=form.gated,
        WEIGHT_BEFORE=form.weight_before,
        INTERLEAVED=form.interleaved,
        GATE_LIMIT=_literal(form.gate_limit),
        UP_LIMIT=_literal(form.up_limit),
        ALPHA=_literal(form.alpha),
        UP_OFFSET=_literal(form.up_offset),
        BIAS=bias,
        RANK=rank,
        THIN_FROM=-(-depth // 64) * 64,
        **(float8.constants() if float8 else {}),
    )


@functools.cache
def ragged_depth(
    float16: bool, num_experts: int, height: int, width: int, transposed: bool, add: bool, combine_choices: int,
    sums_rows: bool = False, optional: bool = False, narrow: bool = False,
) -> Variant:  # fmt: skip
    """What it adds to is fp32, unless that is as `narrow` as the operands."""
    return _variant(
        "ragged_depth.cu",
        "sum_outer_products",
        float16,
        EXPERTS=num_experts,
        HEIGHT=height,
        WIDTH=width,
        LAST_COLUMNS=_last_columns(width, paired=False),
        OUT_TRANSPOSED=transposed,
        ADD_TO_OUT=add,
        FP32_OUT=add and not narrow,
        COMBINE_CHOICES=combine_choices,
        SUMS_ROWS=sums_rows,
        OPTIONAL=optional,
    )


def _literal(number: float) -> str:
    """In C++, where a limit of 0 stands for none."""
    return f"{float(number) if number < math.inf else 0.0!r}f"


def _last_columns(width: int, paired: bool) -> int:
    """How many of the last tile's 256 columns are multiplied. `paired`, they are 64 gates and 64 ups in turn."""
    left = (width - 1) % (128 if paired else 256) + 1
    gates_between = 64 * -(-left // 64) if paired else 0
    return -(-left // 16) * 16 + gates_between


def _variant(file: str, name: str, float16: bool, **constants: object) -> Variant:
    debug = os.environ.get("DROPLESS_DEBUG_KERNELS") == "1"
    common = {"NAME": name, "FLOAT16": float16, "FLOAT8": False, "CASTS": False, "DEBUG": debug}
    common |= {"RANK": 0, "THIN_FROM": 0}
    return Variant(file, name, tuple((common | constants).items()))
