"""Changes drawn integers until they keep the signature's predicates. It is a local search, and may give up."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import Reader, evaluate
from formalera.engine.ir.signature import Predicate
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.tiles import Array


class Changeable(Protocol):
    def change(self, indices: Sequence[Array], near: Array, random: np.random.Generator) -> None:
        """Draws these elements again, perhaps close to the values `near`."""


def keep(
    predicates: Sequence[Predicate],
    sizes: Mapping[Term, int],
    read: Reader,
    source: Callable[[str], Changeable],
    seed: int,
) -> bool:
    """Whether every predicate holds in the end."""
    shapes = [tuple(max(n, 0) for n in numbers(predicate.sizes, sizes)) for predicate in predicates]
    if any(math.prod(shape) > LIMITS.drawn_elements for shape in shapes):
        return False
    random = np.random.default_rng(seed)
    for _ in range(LIMITS.predicate_rounds):
        is_kept = True
        for predicate, shape in zip(predicates, shapes, strict=True):
            everywhere = dict(zip(predicate.indices, np.indices(shape, sparse=True), strict=True))
            holds = np.broadcast_to(evaluate(predicate.holds, {**sizes, **everywhere}, read), shape)
            if len(broken := np.argwhere(np.logical_not(holds))):
                there, is_kept = {**sizes, **dict(zip(predicate.indices, broken.T, strict=True))}, False
                reads = [*subterms(predicate.holds, TermOp.READ)]
                one, other = (reads[n] for n in random.integers(len(reads), size=2))
                near, *indices = (np.broadcast_to(evaluate(t, there, read), len(broken)) for t in (other, *one.args))
                source(one.name).change(indices, near, random)
        if is_kept:
            return True
    return False
