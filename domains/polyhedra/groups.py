"""Splits conditions into groups that have no unknown in common, and so can be satisfied each by itself.

A claim is proved from the groups that it shares an unknown with. Leaving a fact out can never prove a false claim.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from formalera.domains.terms import Term, TermOp, var
from formalera.domains.terms.core import is_size

_ARITHMETIC = frozenset(
    {TermOp.CONST, TermOp.VAR, TermOp.POLYNOMIAL, TermOp.MONOMIAL, TermOp.MIN, TermOp.MAX, TermOp.SELECT}
    | {TermOp.FLOORDIV, TermOp.MOD, TermOp.TRUNCDIV, TermOp.TRUNCMOD, TermOp.WRAP, TermOp.BITWISE, TermOp.SHIFTED}
    | {TermOp.TRUE, TermOp.FALSE, TermOp.NONNEGATIVE, TermOp.ZERO, TermOp.NOT, TermOp.AND, TermOp.OR, TermOp.EXISTS}
)
_OPENED = re.compile(r"'\d+")  # The names that `fresh` gives.
_CONTENTS = frozenset({var("?contents")})  # Stands for every tensor: a theory relates reads at unrelated indices.


class Group(NamedTuple):
    unknowns: frozenset[Term]
    conditions: frozenset[Term]


def _unknowns(condition: Term) -> frozenset[Term]:
    return condition.free if condition.ops <= _ARITHMETIC else condition.free | _CONTENTS


@lru_cache(maxsize=1 << 12)
def scope(condition: Term) -> int:
    """How far in its variables lie: sizes, then the indices of elements and programs, then those of each reduction."""
    return max(
        (2 + int(v.name[1:]) if _OPENED.fullmatch(v.name) else int(not is_size(v)) for v in condition.free), default=0
    )


def regrouped(groups: tuple[Group, ...], added: Iterable[Term]) -> tuple[Group, ...]:
    for condition in added:
        unknowns, conditions, apart = _unknowns(condition), frozenset((condition,)), []
        for group in groups:
            if unknowns.isdisjoint(group.unknowns):
                apart.append(group)
            else:
                unknowns, conditions = unknowns | group.unknowns, conditions | group.conditions
        groups = (*apart, Group(unknowns, conditions))
    return groups


def related_to(groups: Iterable[Group], claim: Term) -> tuple[frozenset[Term], list[frozenset[Term]]]:
    """The conditions that bear on the claim, and those of each other group."""
    unknowns, related, others = _unknowns(claim), frozenset[Term](), []
    for group in groups:
        if unknowns.isdisjoint(group.unknowns):
            others.append(group.conditions)
        else:
            related = related | group.conditions if related else group.conditions
    return related, others
