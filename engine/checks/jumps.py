"""What the proof of equality has to know of floats: the roundings and overflows that a spec means."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.core.interval import Interval
from formalera.domains.floats.setting import ENVELOPE
from formalera.domains.normal.clamps import leaves_room, without_idle_limits
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.casts import EssentialCasts, essential_formats
from formalera.domains.rules.ranges import is_magic, tested_formats, with_magic_settled, with_overflows
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.core import subterms
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.values.extents import Extents, extents
from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.spec import Spec


def meant_formats(spec: Spec | None) -> frozenset[DType]:
    """The narrow formats in which a kernel has to round, or to overflow, as the spec does."""
    formulas = [y.formula for y in (*spec.outputs, *spec.updates)] if spec and not spec.claim.reals else []
    return frozenset().union(*map(essential_formats, formulas), *map(tested_formats, formulas))


def input_ranges(tensors: Iterable[Buffer], envelope: float = ENVELOPE) -> dict[str, Interval]:
    """Of the finite elements of each float tensor."""

    def span(tensor: Buffer) -> Interval:
        contents, reach = tensor.contents, min(envelope, tensor.dtype.largest)
        if contents is None:
            return Interval(-reach, reach)
        lo, hi = evaluate(contents.least, {}), evaluate(contents.greatest, {})
        return Interval(lo if lo > -math.inf else min(-reach, hi), hi if hi < math.inf else max(reach, lo))

    return {tensor.name: span(tensor) for tensor in tensors if tensor.dtype.is_float}


@dataclass(frozen=True)
class Jumps:
    """Rewrites one output's formula, and a kernel's term for it, so that equal terms jump alike."""

    facts: Facts
    buffers: Mapping[str, Buffer]
    written: Term  # The formula, as the spec has it.
    in_floats: bool  # If not, a cast is the identity, and nothing overflows.

    @cached_property
    def _extents(self) -> Extents:
        return extents(self.facts, input_ranges(self.buffers.values(), ENVELOPE if self.in_floats else math.inf))

    @cached_property
    def _casts(self) -> EssentialCasts:
        return EssentialCasts(self.written, {name: tensor.dtype for name, tensor in self.buffers.items()})

    def _overflowing(self, term: Term) -> Term:
        working = F64 if any(tensor.dtype == F64 for tensor in self.buffers.values()) else F32
        return with_overflows(term, self._extents, working)

    @cached_property
    def _tests_overflow(self) -> bool:
        return self.in_floats and self._overflowing(self.written) is not self.written

    def matter_to(self, term: Term) -> bool:
        """Whether a replay over the reals would miss what the spec means, or what the kernel's term does."""
        means = self._tests_overflow or (self.in_floats and bool(essential_formats(self.written)))
        return means or any(map(is_magic, subterms(term, TermOp.SELECT)))

    def _unclamped(self, term: Term) -> Term:
        if TermOp.REAL_MAX not in term.ops or not leaves_room(self.written):
            return term
        declared = input_ranges((tensor for tensor in self.buffers.values() if tensor.contents), math.inf)
        return without_idle_limits(Normaliser(self.written, self.facts), self.facts, term, declared)

    def of_spec(self, formula: Term) -> Term:
        formula = self._unclamped(formula)
        formula = with_magic_settled(self._overflowing(formula) if self._tests_overflow else formula, self._extents)
        return self._casts.in_formula(formula) if self.in_floats else formula

    def of_kernel(self, term: Term) -> Term:
        term = self._unclamped(term)
        term = with_magic_settled(self._overflowing(term) if self._tests_overflow else term, self._extents)
        return self._casts.in_kernel(term) if self.in_floats else term
