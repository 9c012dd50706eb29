"""Sums of products: matrix products, einsum and attention."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

from formalera.domains.core.dtypes import BOOL
from formalera.domains.terms import ONE, ZERO, Term, equal, reals
from formalera.frontends.pytorch.aten import movement, pointwise, reductions, views
from formalera.frontends.pytorch.aten.arrays import (
    Formula,
    Index,
    NoFormula,
    as_array,
    broadcast,
    exactly,
    promoted,
    require,
    running_over,
    tabulate,
    where,
    working,
)
from formalera.frontends.pytorch.aten.floats import operand
from formalera.frontends.pytorch.aten.table import rule, rules
from formalera.frontends.standins.sizes.symbolic import holds, number_for

Labels = Sequence[str | int]  # A number labels a dimension that broadcasts, counting from the last of those.


def contract(operands: Sequence[tuple[Formula, Labels]], result: Labels) -> Formula:
    """Sums the operands' product over the labels that `result` lacks. It does not round the result."""
    dtype = promoted(*(x for x, _ in operands))
    if not dtype.is_float:
        raise NoFormula("on integers")
    sizes: dict[str | int, Term] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.sizes, strict=True):
            (sizes[label],) = broadcast([sizes.get(label, ONE)], [size])
    summed = [label for label in sizes if label not in result]
    if summed and sum(x.rank > 1 for x, _ in operands) > 1:  # Only a product of matrices runs on tensor cores.
        operands = [(operand(x, "matmul"), labels) for x, labels in operands]
    index, variables, box = running_over([sizes[label] for label in summed])

    def element(at: Index) -> Term:
        place = dict(zip([*result, *summed], [*at, *index], strict=True))
        factors = (
            x[[place[n] if holds(equal(size, sizes[n])) else ZERO for n, size in zip(labels, x.sizes, strict=True)]]
            for x, labels in operands
        )
        return reals.total(variables, box, reduce(reals.multiply, factors))

    return tabulate([sizes[label] for label in result], working(dtype), element)


def _batch(count: int) -> list[str | int]:
    return list(range(count)[::-1])


def product(a: Formula, b: Formula) -> Formula:
    require(equal(a.sizes[-1], b.sizes[-min(b.rank, 2)]), "the inner sizes of a matrix product differ")
    rows, columns = ["i"] * (a.rank > 1), ["j"] * (b.rank > 1)
    left, right = [*_batch(a.rank - 2), *rows, "k"], [*_batch(b.rank - 2), "k", *columns]
    return contract([(a, left), (b, right)], [*_batch(max(a.rank, b.rank) - 2), *rows, *columns])


def _matmul(a: Formula, b: Formula) -> Formula:
    if a.dtype != b.dtype:
        raise RuntimeError(f"a matrix product of {a.dtype} and {b.dtype}")
    return product(a, b).to(a.dtype)


def _added(x: Formula, a: Formula, b: Formula, beta: Any, alpha: Any) -> Formula:
    result = product(a, b) * alpha
    result = result if beta == 0 else result + x * beta
    return as_array(result, a.dtype)


@rule("linear")
def _linear(x: Formula, weight: Formula, bias: Formula | None = None) -> Formula:
    result = product(x, views.transpose(weight).read(weight))
    return (result if bias is None else result + bias).to(x.dtype)


def _labels(text: str, rank: int) -> Labels:
    before, dots, after = text.partition("...")
    return [*before, *_batch(rank - len(before) - len(after) if dots else 0), *after]


@rule("einsum")
def _einsum(equation: str, tensors: Sequence[Formula], path: Any = None) -> Formula:
    left, arrow, right = equation.replace(" ", "").partition("->")
    operands = [(x, _labels(text, x.rank)) for x, text in zip(tensors, left.split(","), strict=True)]
    batch = len({label for _, labels in operands for label in labels if isinstance(label, int)})
    right = right if arrow else "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    return contract(operands, _labels(right, len(right) - 3 + batch)).to(promoted(*tensors))


@rule("scaled_dot_product_attention")
def _attention(
    query: Formula,
    key: Formula,
    value: Formula,
    attn_mask: Formula | None,
    is_causal: bool,
    scale: Any,
    enable_gqa: bool,
) -> Formula:
    if enable_gqa:
        key, value = (
            movement.interleaved(x, number_for(query.sizes[-3]) // number_for(x.sizes[-3]), -3) for x in (key, value)
        )
    scores = product(query, views.transpose(key, -2, -1).read(key))
    scores *= exactly(reals.power(query.sizes[-1], Fraction(-1, 2))) if scale is None else scale
    if is_causal:
        scores = where(tabulate(scores.sizes[-2:], BOOL, lambda at: at[1] <= at[0]), scores, -float("inf"))
    if attn_mask is not None:
        scores = where(attn_mask, scores, -float("inf")) if attn_mask.dtype == BOOL else scores + attn_mask
    result = product(reductions.softmax(scores, -1), value)
    if attn_mask is not None:  # A row that sees no key is 0.
        visible = attn_mask if attn_mask.dtype == BOOL else pointwise.greater(attn_mask, -float("inf"))
        result = where(reductions.some(visible, -1, True), result, 0)
    return result.to(query.dtype)


rules(
    {
        "matmul": lambda x, other: _matmul(x, other),
        "mm bmm": lambda x, mat2: _matmul(x, mat2),
        "mv": lambda x, vec: _matmul(x, vec),
        "dot": lambda x, tensor: _matmul(x, tensor),
        "addmm": lambda x, mat1, mat2, beta, alpha: _added(x, mat1, mat2, beta, alpha),
        "addmv": lambda x, mat, vec, beta, alpha: _added(x, mat, vec, beta, alpha),
        "baddbmm": lambda x, batch1, batch2, beta, alpha: _added(x, batch1, batch2, beta, alpha),
        "outer": lambda x, vec2: pointwise.multiply(views.unsqueeze(x, 1).read(x), vec2),
    }
)
