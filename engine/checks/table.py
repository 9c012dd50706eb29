"""The built-in checks, by what they look at: each step, the results, and those in floats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from formalera.domains.core.primitives import Location, Op, Primitive, statements
from formalera.domains.polyhedra import Facts
from formalera.engine.checks import contract, weights
from formalera.engine.checks.compiled.builds import check_shared_memory
from formalera.engine.checks.floats import check_floats
from formalera.engine.checks.indexing import check_indices
from formalera.engine.checks.locks import require_locks_hold
from formalera.engine.checks.races import Races
from formalera.engine.checks.raising import check_raising
from formalera.engine.checks.safety import check_events, check_grid, legal_grid
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import Barrier, Event, MemoryAccess
from formalera.engine.interpret.memory import KnownWrite
from formalera.engine.ir.compiler import Unit
from formalera.engine.ir.obligations import Check, CheckResult, Obligation, S
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.stage import Stage
from formalera.engine.lowering import Lowered


@dataclass(frozen=True)
class ExecutedStep:
    """A launch or a torch operation that has just run symbolically."""

    before: Analysis
    stage: Stage
    events: Sequence[Event]
    writes: Mapping[MemoryAccess, KnownWrite]
    lowered: Lowered | None = None
    units: Sequence[Unit] = ()  # The configs that run it.

    @cached_property
    def illegal_grid(self) -> list[Obligation]:
        variant = self.stage.variant
        return [*check_grid(self.before.facts, variant.grid, self.stage.step.location)] if variant else []

    @cached_property
    def facts(self) -> Facts:
        """No program of an illegal grid runs, so what only those would do is no further fault."""
        facts, variant = self.before.facts, self.stage.variant
        return facts.assume(legal_grid(facts, variant.grid)) if variant and self.illegal_grid else facts

    @cached_property
    def unsafe_at_any_grid(self) -> list[Obligation]:
        return self._check_events(self.before.facts)

    @cached_property
    def unsafe(self) -> list[Obligation]:
        if not self.illegal_grid:
            return self.unsafe_at_any_grid
        remaining = {obligation.key for obligation in self._check_events(self.facts)}
        return [obligation for obligation in self.unsafe_at_any_grid if obligation.key in remaining]

    @property
    def unsafe_lines(self) -> set[Location | None]:
        return {obligation.location for obligation in self.unsafe_at_any_grid if obligation.code.kind == "UNSAFE"}

    def _check_events(self, facts: Facts) -> list[Obligation]:
        a = self.before
        return [] if a.past_faults else [*check_events(facts, a.signature, a.memory, len(a.stages), self.events)]


def _idealised(step: ExecutedStep) -> Iterator[str]:
    """What the proof takes on trust, or reads as exact."""
    if isinstance(torch := step.stage.step, Compute) and torch.arithmetic:
        yield f"torch computes {torch.name}"
    in_floats = step.before.spec and not step.before.spec.claim.reals  # Then the proof counts each rounding.
    for op in () if in_floats else statements(step.stage.program or ()):
        if isinstance(op, Op) and op.primitive is Primitive.DOT and op.attribute:
            yield f"a float32 `tl.dot` rounds its operands to {op.attribute}, and is read as exact"


def _locks(step: ExecutedStep) -> None:
    if step.lowered and step.lowered.locks and not step.unsafe:
        accesses = [event for event in step.events if isinstance(event, MemoryAccess)]
        require_locks_hold(step.facts, step.before.memory, step.lowered.locks, accesses)


def _indices(step: ExecutedStep) -> Iterable[CheckResult]:
    return check_indices(step.before, torch) if isinstance(torch := step.stage.step, Compute) else ()


def _races(step: ExecutedStep) -> Iterator[CheckResult]:
    # Stray addresses already rule out a pass, and whether they also collide is slow to decide and beside the point.
    if step.lowered and not any(obligation.code.kind == "UNSAFE" for obligation in step.unsafe):
        barriers = [event.site for event in step.events if isinstance(event, Barrier)]
        races = Races(step.facts, len(step.before.stages), step.lowered, step.units, step.writes, barriers)
        yield from races.among([event for event in step.events if isinstance(event, MemoryAccess)])


STEP_CHECKS: tuple[Check[ExecutedStep], ...] = (
    Check("safety", lambda step: step.unsafe),
    Check("idealised operations", _idealised),
    Check("grid", lambda step: step.illegal_grid),
    Check("shared memory", lambda step: check_shared_memory(step.facts, step.units)),
    Check("locks", _locks),
    Check("races", _races),
    Check("indices of a gather or a scatter", _indices),
)
# These two read a tile's extent only as a term, so one proof may serve several blocks.
OUTPUTS, FLOATS = Check("outputs", contract.check_outputs), Check("floats", check_floats)
# These run once the call is known to return the right number of tensors.
RESULT_CHECKS: tuple[Check[Analysis], ...] = (
    Check("work of torch", contract.check_work),
    OUTPUTS,
    Check("floats on the host", check_raising),
    Check("initial weights", weights.check_starts),
    Check("kept state", weights.check_kept),
    Check("aliasing", contract.check_aliasing),
)
# These run last, if no fault was found.
FLOAT_CHECKS: tuple[Check[Analysis], ...] = (FLOATS,)


def run_checks(checks: Iterable[Check[S]], subject: S) -> Iterator[CheckResult]:
    for check in checks:
        yield from check.function(subject) or ()
