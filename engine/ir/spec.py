"""A Spec: what a function must compute, over the reals."""

from __future__ import annotations

from dataclasses import dataclass, field

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import ZERO, Term
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.plan import Plan, View
from formalera.engine.ir.signature import Signature

ANY_OPERATOR = "*"
CUT = "@"  # In the name of an input that stands for a value which the reference computes.


@dataclass(frozen=True, slots=True)
class SpecOutput:
    """name[indices] = formula."""

    name: str
    dtype: DType
    sizes: tuple[Term, ...]
    indices: tuple[Term, ...]  # A variable for each dimension. None is named like a size.
    formula: Term  # Built by `terms.reals` from the indices, the sizes and reads of the inputs.
    # The same value as torch computes it in floats, where that differs: a softmax first subtracts its maximum.
    stable: Term | None = None

    @property
    def evaluated(self) -> Term:
        """The formula to compute with."""
        return self.formula if self.stable is None else self.stable


@dataclass(frozen=True, slots=True)
class ReferenceCalls:
    """A reference as the torch calls that it makes, in one region of the sizes."""

    plan: Plan
    formulas: tuple[Term | None, ...]  # Of each step, as a spec reads it.


@dataclass(frozen=True, slots=True)
class Spec:
    id: str
    signature: Signature
    outputs: tuple[SpecOutput, ...]
    allow_torch: frozenset[str] | None = None  # The only torch operators that may do arithmetic, if that is limited.
    updates: tuple[
        SpecOutput, ...
    ] = ()  # What the inputs of these names hold afterwards. The signature lets them change.
    claim: Claim = field(default_factory=Claim)
    operations: Term | None = None  # How many a reference makes, as `operators.operations` counts them.
    programs: tuple[
        ReferenceCalls, ...
    ] = ()  # They cover the domain, if there are any. A proof may be cut at their values.

    @property
    def has_only_calls(self) -> bool:
        """Whether the reference has no formula as a whole, so that a proof must be cut."""
        return bool(self.programs) and not (self.outputs or self.updates)

    def allows(self, operator: str) -> bool:
        return self.allow_torch is None or not self.allow_torch.isdisjoint((operator, ANY_OPERATOR))

    def results(self, plan: Plan) -> list[tuple[View, SpecOutput]]:
        """Where the Plan leaves each output, and then each update."""
        inputs = {t.name: View(t.name, ZERO, t.sizes, t.strides) for t in self.signature.tensors}
        return [*zip(plan.outputs, self.outputs, strict=True), *((inputs[y.name], y) for y in self.updates)]
