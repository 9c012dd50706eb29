"""What people call a torch operator, and how much it computes on tensors of given sizes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache, reduce
from math import prod

from formalera.domains.terms import ONE, Term, integers
from formalera.domains.terms.polynomials import add_up

Sizes = Sequence[Term]

_PRODUCTS = {  # Each with the place of its left matrix among the tensors.
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "matmul", "linear"), 0),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), 1),
}
_AFFIXES = re.compile(
    r"^_*(native_|safe_|linalg_|constant_)?|(_legit)?(_no_training|_no_update)?(_with_indices|_forward|_nd)?_*$"
)
_NAMES = {**dict.fromkeys(_PRODUCTS, "matmul"), "to_copy": "cast"}

RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# A small change of their operands may change the signs or the order of their results.
ERRATIC = frozenset(f"aten.{name}" for name in ("_linalg_svd", "_linalg_eigh", "linalg_qr"))
_OTHERS = ("sort", "topk", "adaptive_max_pool2d", "adaptive_max_pool3d", "grid_sampler_2d", "grid_sampler_3d")
DROPOUT = "aten.native_dropout"
RESEEDS = "it sets the state of the GPU's random generator"  # Among a Plan's assumptions.
# These have no formula. Each gives finite results for finite operands, and under one seed the same ones every time.
OPAQUE = ERRATIC.union((f"aten.{name}" for name in (*RECURRENT, *_OTHERS)), [DROPOUT])
_LAYERS = re.compile(r"matmul|conv(olution|( transpose)?\dd)|(batch|layer|group) norm|.*pool\dd|(log )?softmax")


@lru_cache(maxsize=1 << 10)
def is_layer(operator: str) -> bool:
    """Whether a proof gains by not looking into it."""
    return operator in OPAQUE or bool(_LAYERS.fullmatch(plain_name(operator)))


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
    if name in RECURRENT:  # Each matrix multiplies one vector for each step of each sequence.
        return 2 * elements(operands[0][:-1]) * add_up(elements(sizes) for sizes in operands[1:] if len(sizes) == 2)
    if f"aten.{name}" in ERRATIC:  # A factorisation is cubic.
        return 2 * elements(operands[0]) * integers.minimum(*operands[0][-2:])
    if name == "scaled_dot_product_attention":
        return 2 * (elements(operands[0]) + elements(result)) * operands[1][-2]
    return reduce(integers.maximum, map(elements, operands), elements(result))
