"""Recurrences: `S[0, i] = ...` starts a state, and `S[t + 1, i] = ...` steps it."""

from __future__ import annotations

from collections.abc import Sequence

from formalera.domains.terms import ZERO, Term, TermOp, reals, scans, substitute
from formalera.domains.terms.core import rewritten, subterms
from formalera.specs.notation.arrays import Array
from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.expressions import Expr, Index, Operand, distinct_indices, integer


class _First(Array):
    def left_side(self) -> str:
        assert self.equation is not None
        return self.written((integer(0), *self.equation.indices))


class State(Array):
    """An array whose first index counts the steps that have been taken, one for each value of `over`."""

    _may_recur = True

    def __init__(self, name: str, *, over: Index) -> None:
        super().__init__(name)
        if len(counters := distinct_indices(over)) != 1:
            raise SpecError(f'a state steps over one index: write State("{name}", over=t)')
        (self.counter,) = counters
        self.first = _First(name)

    def __setitem__(self, key: Expr | int | tuple[Expr | int, ...], operand: Operand) -> None:
        if isinstance(key, tuple) and not key:
            raise SpecError(f"the first index of a state counts its steps: write {self}[0] = ...")
        count, *rest = key if isinstance(key, tuple) else (key,)
        indices, t = distinct_indices(tuple(rest)), self.counter
        if integer(count).term is ZERO:
            self.first[indices] = operand
            self.shape = (t.extent + 1, *self.first.shape)
            return
        if integer(count).term is not t.term + 1 or not self._is_readable:
            raise SpecError(f"a state has two equations: first {self}[0, ...], and then {self}[{t} + 1, ...]")
        super().__setitem__((t, *indices), operand)
        if any(read.args[0] is not t.term for read in self._own_reads()):
            raise SpecError(f"{self.left_side()} may read {self} at step {t} only")

    def left_side(self) -> str:
        assert self.equation is not None
        return self.written((self.counter + 1, *self.equation.indices[1:]))

    def resolved(self, formula: Term) -> Term:
        """With a scan for each read of this state. An index along which elements do not mix stays outside it."""
        assert self.equation is not None
        own, reads = [i.term for i in self.equation.indices], self._own_reads()
        mixing = [d for d in range(1, len(own)) if any(read.args[d] is not own[d] for read in reads)]

        def earlier(read: Term) -> Term:
            return scans.previous(own[0], [read.args[d] for d in mixing]) if read.name == self.name else read

        indices, sizes = [own[d] for d in mixing], [self.shape[d].term for d in mixing]
        step = rewritten(self.equation.value.term, TermOp.READ, earlier)
        element = scans.state(scans.scan(own[0], indices, sizes, self.first._element(own[1:]), step), own[0], indices)

        def scanned(read: Term) -> Term:
            return substitute(element, dict(zip(own, read.args, strict=True))) if read.name == self.name else read

        return rewritten(formula, TermOp.READ, scanned)

    def _own_reads(self) -> list[Term]:
        assert self.equation is not None
        return [read for read in subterms(self.equation.value.term, TermOp.READ) if read.name == self.name]

    @property
    def _is_readable(self) -> bool:
        return self.first.equation is not None

    def _element(self, at: Sequence[Term]) -> Term:
        return reals.read(self.name, at)

    def _take_shape(self, indices: tuple[Index, ...]) -> None:
        if [i.extent.term for i in indices[1:]] != [n.term for n in self.first.shape]:
            raise SpecError(f"the two equations of {self} run over different shapes")
