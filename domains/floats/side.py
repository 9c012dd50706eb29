"""One side of the proof, the reference or the kernel: the points at which its rules differ from the other's."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple

from formalera.domains.core.dtypes import DType
from formalera.domains.core.primitives import Location
from formalera.domains.floats import ranges
from formalera.domains.floats.bounds import ErrorBound, plus, times
from formalera.domains.floats.dominance import Excess
from formalera.domains.floats.estimates import Estimate, Scope
from formalera.domains.floats.hazards import Hazard, Undefined, Unproved
from formalera.domains.floats.ledger import Ledger, Matched
from formalera.domains.floats.names import Named, Names, abstracted
from formalera.domains.floats.ranges import Range, around
from formalera.domains.floats.setting import FOOTROOM, HEADROOM, RATIO, UNDERFLOW_RATIO, Setting
from formalera.domains.terms import ONE, ZERO, Term, TermOp
from formalera.domains.terms.polynomials import factors, from_factors, monomials


class Cut(NamedTuple):
    """A value as one atom, with a bound in terms of its own magnitude."""

    estimate: Estimate
    named: Named
    is_shared: bool  # Whether its error is small, or no worse than that of the same value in the reference.
    stage: Term | None = None  # That value of the reference, which may have several of one name.


class Line(NamedTuple):
    roundings: float
    dtype: DType


@dataclass
class Side:
    setting: Setting
    ledger: Ledger
    is_reference: bool
    location: Location | None = None  # Of the operation that is being evaluated.
    lines: dict[Location, Line] = field(default_factory=dict)
    suspects: list[Unproved] = field(default_factory=list)  # What to blame if the final bound is too large.
    assumptions: dict[str, None] = field(default_factory=dict)

    @property
    def names(self) -> Names:
        return self.ledger.names

    @property
    def roundoff(self) -> float:
        return self.setting.working.roundoff

    def stop(self, hazard: Hazard, reason: str, about: Estimate | None = None) -> Unproved:
        return Unproved(hazard, reason, self.location, about.value if about else None)

    def undefined(self, reason: str) -> Exception:
        return Undefined() if self.is_reference else self.stop(Hazard.UNMODELLED, reason)

    def cut(self, scope: Scope, e: Estimate, *, whole: bool = False) -> Cut:
        """With `whole`, the bound's excess has all of the error, and the name all that is read."""
        facts, bound = scope.facts, e.bound
        named = self.names.named(facts, e.value, whole=whole)
        size, kept = self.names.size(facts, named), bound.drift if bound.tight and not whole else {}
        own = replace(e, value=named.value, as_factor=None, peak=None, addends=())
        if named.name.op is TermOp.READ and not named.content:
            self.names.within(self.names.magnitude(facts, {named.name: 1}), _over(e.span, named.coefficient))
        own = replace(own, tiny=self._underflow(scope, e, named))
        if (e.is_relative and bound.slack is ZERO and not whole) or (e.is_exact and not self.is_reference):
            return Cut(replace(own, bound=ErrorBound(size, drift=bound.drift)), named, True)
        error = bound.excess if kept is bound.drift else bound.error
        inline = ErrorBound(size, True, kept, error, bound.slack)
        if bound.tight and not whole and (named.name is ONE or named.name.name[0] != "~"):
            return Cut(replace(own, bound=inline), named, True)
        match = None
        if named.name is ONE:
            shared, ratio = inline if self._is_collapsed_alike(scope, named.value, inline) else None, 1.0
        else:
            scale = self.names.scale(facts, named)
            match = self._match(scope, e, named, error, scale)
            shared = match and ErrorBound(size, True, kept, times(scale, match.error), times(scale, match.slack))
            ratio = match.ratio if match else 1.0
        count = e.count._replace(factor=max(e.count.factor, 1) * ratio)
        return Cut(
            replace(own, bound=shared or inline, count=count), named, shared is not None, match.stage if match else None
        )

    def _underflow(self, scope: Scope, e: Estimate, named: Named) -> float:
        """What underflow costs a value counts no more if it costs the reference's about as much."""
        if not e.tiny or named.name is ONE:
            return e.tiny
        known, name, scale = self.ledger.underflows, named.name.name, self._scale(scope, named)
        if self.is_reference:
            known[name] = max(known.get(name, 0.0), e.tiny / scale.lo if scale.lo else 0.0)
        return 0.0 if e.tiny <= UNDERFLOW_RATIO * ranges.product(known.get(name, 0.0), scale.hi) < math.inf else e.tiny

    def _is_collapsed_alike(self, scope: Scope, value: Term, bound: ErrorBound) -> bool:
        if self.is_reference:
            self.ledger.collapsed[value].append(bound)
            return True
        allowed = (bound.size, *(plus(theirs.error, theirs.slack) for theirs in self.ledger.collapsed.get(value, ())))
        return not all(isinstance(self.ledger.dominance.ratio(scope.facts, bound.error, a), Excess) for a in allowed)

    def _match(self, scope: Scope, e: Estimate, named: Named, error: Term, scale: Term) -> Matched | None:
        per = inverse(scale)
        if self.is_reference:
            if not e.bound.tight:
                self._define(scope, named, e.bound)
            bounds = times(e.bound.error, per), times(e.bound.slack, per)
            return self.ledger.record(scope.facts, named.name, e.count.is_coarse, *bounds)
        match = self.ledger.match(scope.facts, named.name, times(error, per))
        if isinstance(match, Excess):
            self.suspects.append(self.blame(match))
        return match if isinstance(match, Matched) else None

    def _define(self, scope: Scope, named: Named, bound: ErrorBound) -> None:
        """|a + b| <= |a| + |b|, with equality if they have one sign."""
        if (
            named.name is not ONE
            and named.name.name[0] == "~"
            and bound.size is not self.names.size(scope.facts, named)
        ):
            own, dominance = self.names.magnitude(scope.facts, {named.name: 1}), self.ledger.dominance
            terms = times(bound.size, inverse(self.names.scale(scope.facts, named)))
            table = dominance.definitions if bound.tight else dominance.upper_bounds
            table.setdefault(own.name, abstracted(terms, list(own.args), extend=False))

    def blame(self, excess: Excess) -> Unproved:
        """A term that the reference has too, but far smaller, comes of a narrow format."""
        is_narrow = any(max(c, -c) > RATIO for c in monomials(excess.terms).values())
        wanted = [Hazard.FORMAT, Hazard.CANCELLATION] if is_narrow else [Hazard.CANCELLATION, Hazard.FORMAT]
        for hazard in wanted:
            if found := [suspect for suspect in self.suspects if suspect.hazard is hazard]:
                return found[0 if hazard is Hazard.FORMAT else -1]
        return self.stop(Hazard.CANCELLATION, "its rounding error has terms that the reference's has not")

    def as_factor(self, scope: Scope, e: Estimate) -> ErrorBound:
        """A kernel's sum that the reference does not form counts as large as its terms."""
        cut = self.cut(scope, e)
        self._define(scope, cut.named, e.bound)
        return cut.estimate.bound if cut.is_shared or self.is_reference else e.bound

    def finite(self, scope: Scope, e: Estimate) -> Estimate:
        """For an operation that an infinity would spoil."""
        if e.overflow is None:
            return e
        named, limit = self.names.named(scope.facts, e.value, whole=True), min(e.overflow.at, self._headroom)
        scale = self._scale(scope, named)
        if named.name is ONE:
            limit = scale.hi
        elif self.is_reference:
            self.ledger.assume("large", scope.facts, named.name, limit / scale.lo if scale.lo else math.inf)
        else:
            limit = ranges.product(
                scale.hi, min(self.ledger.assumed("large", scope.facts, named.name), default=math.inf)
            )
        if limit > e.overflow.at * (1 + 2.0**-10) and not self.is_reference:
            reason = f"a value may overflow {e.overflow.dtype}, where the reference has no such value"
            raise Unproved(Hazard.OVERFLOW, reason, e.overflow.location, e.value)
        return replace(e, span=e.span.meet(around(limit)), overflow=None)

    @property
    def _headroom(self) -> float:
        return HEADROOM if self.setting.working.bits == 32 else HEADROOM**8

    def _scale(self, scope: Scope, named: Named) -> Range:
        ((monomial, c),) = monomials(self.names.scale(scope.facts, named)).items() or ((ONE, 0),)
        return self.ledger.dominance.span(scope.facts, factors(monomial)).times(ranges.point(float(c)))

    def least(self, scope: Scope, e: Estimate, assumed: float = FOOTROOM) -> float:
        """A lower bound on the magnitude of a divisor, by the envelope. The reference's are assumed to have one."""
        facts = scope.facts
        whole, named = self.names.named(facts, e.value, whole=True), self.names.named(facts, e.value)
        atoms = {a: k for a, k in {**named.content, **factors(named.name)}.items() if a not in whole.content}
        scale = self._scale(scope, whole)
        if whole.name is ONE:
            return scale.lo
        if self.is_reference:
            self.ledger.assume("small", facts, whole.name, assumed / scale.hi if scale.hi else 0.0)
            for atom, k in atoms.items():  # What stands under a root counts as a divisor too.
                if atom.op is TermOp.READ and k > 0 and (len(atoms) == 1 or k.denominator != 1):
                    self.ledger.assume("small", facts, atom, ranges.raised(FOOTROOM, 1 / max(float(k), 1)))
            return FOOTROOM

        def limit(atom: Term) -> float:
            return max(self.ledger.assumed("small", facts, atom), default=0.0) if atom.op is TermOp.READ else 0.0

        if found := limit(whole.name):
            return found * scale.lo
        return self._scale(scope, named._replace(content=whole.content)).lo * math.prod(
            ranges.raised(limit(atom), float(k)) if k > 0 else 0.0 for atom, k in atoms.items()
        )


def inverse(monomial: Term) -> Term:
    ((atoms, c),) = monomials(monomial).items()
    return from_factors({atom: -e for atom, e in factors(atoms).items()}) * (1 / Fraction(c))


def _over(span: Range, divisor: float | Fraction) -> Range:
    return span.times(ranges.point(1 / float(divisor))) if divisor else span
