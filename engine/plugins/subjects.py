"""What a check is given: one function, over one region of sizes and with one config of each launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from formalera.domains.core.dtypes import DType
from formalera.domains.core.primitives import Block, Branch, Call, Location, Loop, Op, Statement, While
from formalera.domains.terms import Term, substitute, var, within_box
from formalera.domains.terms.rounding import expanded
from formalera.engine.checks.outputs import OutputElement
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.launches import PlanLaunches
from formalera.engine.interpret.product import Launch
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import View
from formalera.engine.prove.driver import memory_after


@dataclass(frozen=True, slots=True)
class Input:
    """The element `name[indices]` of a tensor that the function is given."""

    name: str
    dtype: DType
    sizes: tuple[Term, ...]
    indices: tuple[Term, ...]  # A variable for each dimension.

    @property
    def inside(self) -> Term:
        """That the indices are in bounds."""
        return within_box(self.indices, self.sizes)


@dataclass(frozen=True, slots=True)
class Output(Input):
    """The element `name[indices]` of a tensor that it returns."""

    value: Term  # What the launches leave there, as written: nothing has cancelled.
    expected: Term | None  # The spec's formula. None in `analyze`.
    location: Location | None  # Of the last write.
    _view: View = field(repr=False)


class Subject:
    """A check runs once for each of these, and together they cover all that the verdict is about."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis, loaded = analysis, analysis.registry.domains
        self._launches = PlanLaunches(
            analysis.stages, analysis.accesses, analysis.facts, analysis.memory, loaded
        ).by_stage
        self.facts = analysis.facts
        self.launches = tuple(self._launches.values())
        self.inputs = tuple(
            Input(t.name, t.dtype, t.sizes, tuple(var(f"${t.name}:{dim}") for dim in range(len(t.sizes))))
            for t in analysis.signature.tensors
        )

    def outputs(self, rewrite: Callable[[Launch, Op], Op] | None = None) -> tuple[Output, ...]:
        """With `rewrite`, their values are those of kernels in which each operation is replaced by what it gives."""
        analysis, memory = self._analysis, self._analysis.memory
        if not analysis.outputs_valid:
            raise Unsupported("the outputs cannot be checked until the rest is proved safe")
        if rewrite:
            programs = {n: _rewritten(one.program, partial(rewrite, one)) for n, one in self._launches.items()}
            memory = memory_after(analysis, programs)
        outputs = []
        for name, view, wanted in analysis.outputs():
            r = OutputElement(self.facts, memory, view, name, analysis.last_write(view.buffer))
            renamed = dict(zip(wanted.indices, r.indices, strict=True)) if wanted else {}
            expected = substitute(expanded(wanted.evaluated), renamed) if wanted else None
            outputs.append(Output(name, r.dtype, view.sizes, r.indices, r.value, expected, r.suspect, view))
        return tuple(outputs)


def _rewritten(block: Block, rule: Callable[[Op], Op]) -> Block:
    def visit(statement: Statement) -> Statement:
        match statement:
            case Op():
                new = rule(statement)
                if not isinstance(new, Op) or new.result is not statement.result:
                    raise TypeError(f"a rewrite must give an Op with the same result, not {new!r}")
                return new
            case Branch(then=then, otherwise=otherwise):
                return replace(statement, then=_rewritten(then, rule), otherwise=_rewritten(otherwise, rule))
            case While():
                return replace(statement, test=_rewritten(statement.test, rule), body=_rewritten(statement.body, rule))
            case Loop() | Call():
                return replace(statement, body=_rewritten(statement.body, rule))
        return statement

    spelt_out = (part for s in block for part in (isinstance(s, Op) and s.definition) or (s,))
    return tuple(map(visit, spelt_out))
