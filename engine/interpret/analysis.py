"""What is known of a Plan once some of its steps have run. Checks read it, and replays run its stages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from formalera.domains.core.primitives import Location, Op, Primitive, ops_in
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.rounding import expanded
from formalera.engine.interpret.events import READ, MemoryAccess
from formalera.engine.interpret.memory import Memory
from formalera.engine.ir.compiler import Compiler
from formalera.engine.ir.obligations import CheckResult, Obligation, Undecided
from formalera.engine.ir.plan import Compute, Plan, View
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.ir.stage import Stage


@dataclass(frozen=True, slots=True, eq=False)
class Analysis:
    """For some sizes, and one config of each launch."""

    plan: Plan
    signature: Signature
    spec: Spec | None
    compiler: Compiler
    registry: Registry
    facts: Facts
    memory: Memory
    stages: tuple[Stage, ...] = ()
    accesses: tuple[tuple[MemoryAccess, ...], ...] = ()  # Of each stage that has run.
    choices: tuple[tuple[str, ...], ...] = ()  # For each launch, the configs that leave what the chosen one does.
    merged_accesses: tuple[MemoryAccess, ...] = ()  # Of those of them that run another program.
    results: tuple[CheckResult, ...] = ()  # Of the checks so far.
    stopped: Undecided | None = None  # Why it did not reach the end of the function.
    past_faults: bool = False  # Safety was checked before: addresses are taken not to overflow, and the rest goes on.
    reachable: bool = True  # Whether every input of its sizes runs it. Else the host chose it by a tensor's values.
    outputs_valid: bool = False  # Set last: no fault was found, and the outputs are written and of the right types.

    @property
    def label(self) -> str:
        return "; ".join(stage.variant.label for stage in self.stages if stage.variant and stage.variant.label)

    @property
    def labels(self) -> list[str]:
        """Of every choice of configs that this stands for."""
        return ["; ".join(filter(None, choice)) for choice in product(*self.choices)]

    @property
    def obligations(self) -> list[Obligation]:
        return [result for result in self.results if isinstance(result, Obligation)]

    def with_results(self, results: Iterable[CheckResult]) -> Analysis:
        return replace(self, results=(*self.results, *results))

    def outputs(self) -> Iterator[tuple[str, View, SpecOutput | None]]:
        """What the function returns, then what the spec updates, each with its name."""
        if self.spec:
            return ((wanted.name, view, wanted) for view, wanted in self.spec.results(self.plan))
        views = self.plan.outputs
        return (("output" if len(views) == 1 else f"output{n}", view, None) for n, view in enumerate(views))

    def last_write(self, buffer: str, steps: int | None = None) -> Location | None:
        writes = [a for accesses in self.accesses[:steps] for a in accesses if a.buffer == buffer and a.kind != READ]
        return writes[-1].site.location if writes else self.stages[-1].step.location if self.stages else None

    @property
    def result_line(self) -> Location | None:
        """The last store to the first output."""
        return self.last_write(self.plan.outputs[0].buffer if self.plan.outputs else "")

    def operations(self) -> Iterator[Op]:
        for op in (op for stage in self.stages for op in ops_in(stage.program or ())):
            yield from (*op.attribute.combiner.body, op) if op.primitive is Primitive.COMBINE else (op,)

    def torch_formulas(self) -> list[Term]:
        steps = (stage.step for stage in self.stages if isinstance(stage.step, Compute))
        return [expanded(step.formula) for step in steps if step.formula is not None]

    def exponentiates(self) -> bool:
        return any(TermOp.EXP in formula.ops for formula in self.torch_formulas()) or any(
            op.primitive is Primitive.MATH and op.attribute.startswith("exp") for op in self.operations()
        )
