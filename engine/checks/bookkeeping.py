"""Torch operations that are no part of a task's work: on single numbers, tables of indices and partial sums."""

from __future__ import annotations

from collections.abc import Sequence

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ONE, Sort, Term, TermOp
from formalera.domains.terms.polynomials import add_up
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import READ
from formalera.engine.ir.operators import elements, plain_name
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.spec import Spec

_FOLDS = frozenset({"sum", "mean", "max", "min", "amax", "amin"})
_SHRINKING = 64  # Elements that a kernel reads for each partial result that torch may fold.


def _read_as_values(formulas: Sequence[Term]) -> set[str]:
    """The inputs that are read anywhere but in an index or a condition."""
    found, seen, pending = set[str](), set[Term](), [*formulas]
    while pending:
        if (term := pending.pop()) not in seen and term.sort is not Sort.BOOL and TermOp.READ in term.ops:
            seen.add(term)
            if term.op is TermOp.READ:
                found.add(term.name)
            else:
                pending += term.args
    return found


def _data(spec: Spec) -> set[str]:
    """The inputs, but for integers that only say where to find other inputs' floats."""
    results, tensors = (*spec.outputs, *spec.updates), spec.signature.tensors
    values = _read_as_values([y.formula for y in results])
    selects_floats = values and all(y.dtype.is_float for y in results)
    return {t.name for t in tensors if t.dtype.is_float or t.name in values or not selects_floats}


def index_tables(analysis: Analysis, spec: Spec) -> set[int]:
    """The numbers of the steps that make integers from sizes, or from indices without multiplying their number."""
    data, given, found = _data(spec), {tensor.name for tensor in spec.signature.tensors}, set[int]()
    for number, (stage, accesses) in enumerate(zip(analysis.stages, analysis.accesses, strict=True)):
        step, read = stage.step, {access.buffer for access in accesses if access.kind == READ}
        written = {access.buffer for access in accesses if access.kind != READ}
        if isinstance(step, Compute) and not analysis.memory.buffers[step.target.buffer].dtype.is_float:
            count = elements(step.target.sizes)
            fits = (analysis.facts.proves(count <= elements(view.sizes)) for view in step.sources)
            if data.isdisjoint(read) and (given.isdisjoint(read) or any(fits)):
                found.add(number)
        data |= written if read & data or (read & given and number not in found) else set()
        given |= written if read & given else set()
    return found


def scalars(steps: Sequence[tuple[int, Compute]]) -> set[int]:
    """The numbers of the steps that make one number from single numbers."""
    found = {n for n, step in steps if all(elements(view.sizes) is ONE for view in (step.target, *step.sources))}
    return found if len(found) <= LIMITS.scalar_operations else set()


def _folded(step: Compute) -> Term:
    return _SHRINKING * (elements(step.sources[0].sizes) - elements(step.target.sizes))


def last_folds(analysis: Analysis, spec: Spec, steps: Sequence[tuple[int, Compute]]) -> set[int]:
    """The numbers of the steps that fold the few partial results that one launch has left of a large tensor.

    A tensor may be large for no reason, and a fold may come in slices. So their sum is held against the task too.
    """

    def is_last_fold(number: int, step: Compute) -> bool:
        if plain_name(step.name) not in _FOLDS or len(step.sources) != 1:
            return False
        (partials,), earlier = step.sources, [*zip(analysis.stages[:number], analysis.accesses, strict=False)]
        writers = [(s, own) for s, own in earlier if any(a.kind != READ and a.buffer == partials.buffer for a in own)]
        if not writers or isinstance(writers[-1][0].step, Compute):
            return False
        read = {analysis.memory.buffers[a.buffer] for a in writers[-1][1] if a.kind == READ}
        return any(analysis.facts.proves(_folded(step) <= elements(tensor.sizes)) for tensor in read)

    found = {number: step for number, step in steps if is_last_fold(number, step)}
    task = add_up(elements(t.sizes) for t in spec.signature.tensors) if spec.operations is None else spec.operations
    return {*found} if found and analysis.facts.proves(add_up(map(_folded, found.values())) <= task) else set()
