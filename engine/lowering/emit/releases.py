"""Where the supported releases of Triton disagree."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from formalera.engine.ir.errors import Unsupported

OLDEST, NEWEST = (3, 6), (3, 9)


@dataclass(frozen=True, slots=True)
class Rules:
    returns_constexprs: bool  # Otherwise a jit function returns a constexpr as a tensor.
    ordered_cat: bool
    bare_annotations: bool  # `x: tl.constexpr` declares the next assignment. Otherwise it binds None.
    dot_follows_accumulator: bool  # `out_dtype` defaults to the dtype of `acc`, not to f32.
    block_pointers: bool
    strict_block_pointers: bool  # Their offsets are i32, and a store through one casts nothing.
    weak_literals_everywhere: bool  # In comparisons, minimum, maximum, clamp and fma, as in arithmetic.
    widens_bf16: bool  # minimum, maximum, clamp, argmax and scans compute bf16 in f32.
    widens_cumprod: bool
    softmax_keeps_axis: bool
    stores_bools_as_bytes: bool  # An integer stored through a bool pointer keeps its low byte.
    chained_comparisons: bool
    clamps_integers: bool
    ieee_fdiv: bool  # `tl.fdiv` heeds `ieee_rounding`.


@cache
def rules_of(release: tuple[int, int]) -> Rules:
    if not OLDEST <= release <= NEWEST:
        raise Unsupported(
            "the rules of Triton {}.{} are not modelled, only {}.{} to {}.{}".format(*release, *OLDEST, *NEWEST)
        )
    return Rules(
        returns_constexprs=release >= (3, 7),
        ordered_cat=release >= (3, 7),
        bare_annotations=release >= (3, 8),
        dot_follows_accumulator=release >= (3, 8),
        block_pointers=release < (3, 9),
        strict_block_pointers=release < (3, 8),
        weak_literals_everywhere=release >= (3, 9),
        widens_bf16=release < (3, 9),
        widens_cumprod=release >= (3, 9),
        softmax_keeps_axis=release >= (3, 9),
        stores_bools_as_bytes=release < (3, 9),
        chained_comparisons=release >= (3, 9),
        clamps_integers=release >= (3, 9),
        ieee_fdiv=release >= (3, 9),
    )
