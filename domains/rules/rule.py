"""What the prover needs of a rewrite rule, and what a rule may ask of the prover."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp


class Prover(Protocol):
    """Each answer holds wherever the facts do and the terms are finite."""

    def normalise(self, facts: Facts, term: Term) -> Term:
        """An equal polynomial over reads, reductions and functions."""

    def signs(self, facts: Facts, term: Term) -> frozenset[int]:
        """Those of -1, 0 and 1 that are not ruled out."""

    def equal(self, facts: Facts, a: Term, b: Term) -> bool:
        """True is a proof. False says nothing."""


class Phase(Enum):
    """When a rule fires, in the order of a proof. At the first and the last it could hide an undefined value."""

    WRITTEN = auto()  # On the kernel's term, before its NaNs and infinities are read off.
    FINITE = auto()  # On both sides, once they have been. The term is finite, and so must each part of the result be.
    NORMAL = auto()  # The same, but the rule gets the term's normal form, and gives a normal form.
    SOLVER = auto()  # On an atom of what is left for Z3. The rule gives a condition that holds, in normal form.


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    """`rewrite(prover, facts, term)` gives a term that is equal wherever the facts hold, or None to leave it."""

    name: str  # Shown by `--proof`.
    op: TermOp
    rewrite: Callable[[Prover, Facts, Term], Term | None]
    assumption: str | None = None  # None if it holds over the reals. Otherwise a pass that used it lists this.
    phase: Phase = Phase.FINITE
    needs: frozenset[TermOp] = frozenset()  # It fires only on a term that has all these in it, which saves time.

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise TypeError(f"a rule's name must be a string that is not empty, not {self.name!r}")
        kinds = (
            ("op", isinstance(self.op, TermOp), "a TermOp"),
            ("rewrite", callable(self.rewrite), "a function"),
            ("assumption", self.assumption is None or (isinstance(self.assumption, str) and self.assumption), "text"),
            ("phase", isinstance(self.phase, Phase), "a Phase"),
            ("needs", isinstance(self.needs, set | frozenset), "a set of TermOps"),
        )
        for name, fits, kind in kinds:
            if not fits:
                raise TypeError(f"`{name}` of {self.name} must be {kind}, not {getattr(self, name)!r}")
