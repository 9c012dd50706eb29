"""What people call a torch operator, and how much it computes on tensors of given sizes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import reduce
from math import prod

from formalera.domains.terms import ONE, Term, integers

Sizes = Sequence[Term]

_PRODUCTS = {  # Each with the place of its left matrix among the tensors.
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "linear"), 0),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), 1),
}
_AFFIXES = re.compile(
    r"^_*(native_|safe_|linalg_|constant_)?|(_legit)?(_no_training|_no_update)?(_with_indices|_forward|_nd)?_*$"
)
_NAMES = {**dict.fromkeys(_PRODUCTS, "matmul"), "to_copy": "cast"}


def plain_name(operator: str) -> str:
    """`aten._native_batch_norm_legit` is "batch norm"."""
    name = _AFFIXES.sub("", operator.removeprefix("aten."))
    return _NAMES.get(name, name.replace("_", " "))


def elements(sizes: Iterable[Term]) -> Term:
    return prod(sizes, start=ONE)


def operations(name: str, operands: Sequence[Sizes], result: Sizes, *, transposed: bool = False) -> Term:
    """Two for each term of a sum of products. Any other operator takes one for each element of its largest tensor."""
    if name in _PRODUCTS:
        return 2 * elements(result) * elements(operands[_PRODUCTS[name]][-1:])
    if re.fullmatch(r"convolution|conv(_transpose)?\dd", name):
        x, weight = operands[:2]
        swept, channels = x if transposed or "transpose" in name else result, -(len(weight) - 1)
        return 2 * elements(weight) * elements((*swept[:channels], *swept[channels:][1:]))
    if name == "scaled_dot_product_attention":
        return 2 * (elements(operands[0]) + elements(result)) * operands[1][-2]
    return reduce(integers.maximum, map(elements, operands), elements(result))
