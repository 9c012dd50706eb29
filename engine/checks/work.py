"""Whether the kernels do the work, or torch does. Flow is followed by buffers, which errs in the kernels' favour."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Sort, Term, TermOp, any_of, equal, reals, substitute
from formalera.domains.terms.core import BINDERS, subterms
from formalera.domains.terms.core import replace as replace_terms
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import monomials
from formalera.engine.checks import bookkeeping
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.events import READ, STORE, MemoryAccess
from formalera.engine.ir.placement import is_placement
from formalera.engine.ir.plan import Compute, KernelLaunch, View
from formalera.engine.ir.spec import CUT, Spec, SpecOutput

_VALUES = (TermOp.CONST, TermOp.LITERAL, TermOp.INFINITY)
NO_ARITHMETIC = "torch does the work: no kernel's arithmetic reaches the output"
_UNAIDED = "torch does the work: it has the whole result with no help from a kernel"
Complaint = tuple[str, Location | None, tuple[str, ...]]  # With its notes.
Test = Callable[[MemoryAccess, Sequence[MemoryAccess]], bool]  # Of a write, given the reads of its launch.


def _copies(value: Term, is_source: Callable[[Term], bool]) -> bool:
    if is_source(value) or value.op in (*_VALUES, TermOp.UNKNOWN):
        return value.op is not TermOp.UNKNOWN or value.data.kind != reals.UNMODELLED or is_source(value)
    arms = value.args[1:] if value.op is TermOp.SELECT and TermOp.COMPARE not in value.args[0].ops else value.args
    return value.op in (TermOp.ROUNDED, TermOp.SELECT) and all(_copies(arm, is_source) for arm in arms)


def _is_input(term: Term) -> bool:
    read = term.args[0] if term.op is TermOp.BOUNDED else term
    return term.op in (TermOp.READ, TermOp.BOUNDED) and not (read.op is TermOp.READ and CUT in read.name)


def _is_computed(output: SpecOutput) -> bool:
    return not _copies(output.formula, _is_input)


_VALUE, _SAMPLES = reals.opaque("value"), np.array([-2.3, -0.7, 0.4, 1.9])


def _proved_equal(facts: Facts, a: Term, b: Term) -> bool:
    if TermOp.UNKNOWN in facts.simplify(b).ops:  # A comparison asks nothing where `b` may be undefined.
        return False
    a, b = facts.simplify(a), facts.simplify(b)
    return a.sort is b.sort and not _moves(a, b) and not Comparison(facts, a, b).open_cases()


def _moves(function: Term, value: Term) -> bool:
    """Whether it is a function of the value alone, and seen to change it. The prover is slow to fail at that."""
    if value.sort is not Sort.REAL or value.op not in (TermOp.READ, TermOp.ADD, TermOp.SUM_OVER, TermOp.MULTIPLY):
        return False
    if (of_value := replace_terms(function, {value: _VALUE})).free or of_value.ops & BINDERS:
        return False
    try:
        images = evaluate(of_value, {_VALUE: _SAMPLES})
    except NotEvaluable:
        return False
    return bool(np.mean(np.isfinite(images) & ~np.isclose(images, _SAMPLES, rtol=1e-3)) == 1)


def _compares_data(facts: Facts, write: MemoryAccess) -> bool:
    """Whether integers are stored only as far as two tensors agree, as a sampler's accepted tokens are."""
    if write.value.sort is not Sort.INT or TermOp.EXISTS not in write.where.ops:
        return False
    flags = (part for part in conjuncts(facts.gist(write.where)) if TermOp.EXISTS in part.ops)
    return any(
        sum(TermOp.READ in m.ops for m in monomials(t.args[0])) > 1 for f in flags for t in subterms(f, TermOp.ZERO)
    )


def _computes(facts: Facts, write: MemoryAccess, reads: Sequence[MemoryAccess]) -> bool:
    """Arithmetic that is proved to change nothing, such as `x * 1 + 0`, is none."""
    loaded = {read.value for read in reads}
    if write.kind != STORE or _copies(write.value, loaded.__contains__):
        return write.kind != STORE or _compares_data(facts, write)
    inside = facts.assume(write.where)
    stored = inside.simplify(write.value)
    alike = (
        value for value in map(inside.simplify, loaded) if (value.free, value.height) == (stored.free, stored.height)
    )
    return not any(_proved_equal(inside, stored, value) for value in alike)


def _downstream(analysis: Analysis, counts: Test) -> list[frozenset[str]]:
    """Before each step and after the last: the buffers that such a write of a kernel's has reached."""
    reached = [frozenset[str]()]
    for stage, accesses in zip(analysis.stages, analysis.accesses, strict=True):
        reads, written = [access for access in accesses if access.kind == READ], set(reached[-1])
        inherited = any(read.buffer in written for read in reads)
        for write in (access for access in accesses if access.kind != READ and access.buffer not in written):
            if inherited or (isinstance(stage.step, KernelLaunch) and counts(write, reads)):
                written |= set() if analysis.facts.assume(write.where).is_empty() else {write.buffer}
        reached.append(frozenset(written))
    return reached


def _changes(analysis: Analysis, write: MemoryAccess, reads: Sequence[MemoryAccess]) -> bool:
    """Whether it does more than copy elements, in their own format, to the same places in another buffer."""
    inside, buffers = analysis.facts.assume(write.where), analysis.memory.buffers
    stored = inside.simplify(write.value)
    for read in (read for read in reads if buffers[read.buffer].dtype == buffers[write.buffer].dtype):
        loaded = inside.simplify(read.value)
        is_alike = write.kind == STORE and (loaded.free, loaded.height) == (stored.free, stored.height)
        stays = is_alike and inside.proves(equal(read.offset, write.offset))
        if stays and (loaded is stored or _proved_equal(inside, stored, loaded)):
            return False
    return True


def _is_plain_copy(analysis: Analysis, step: Compute) -> bool:
    (source, *others), target, buffers = step.sources, step.target, analysis.memory.buffers
    is_read = step.formula is not None and step.formula.op is TermOp.READ and step.formula.args == step.indices
    is_alike = buffers[source.buffer].dtype == buffers[target.buffer].dtype
    return is_read and is_alike and not others and replace(source, buffer=target.buffer) == target


def _torch_steps(analysis: Analysis, views: Sequence[View]) -> list[tuple[int, Compute]]:
    """The numbered steps that may reach one of the views, last first."""
    needed, found = {view.buffer for view in views}, []
    for number, accesses in reversed(list(enumerate(analysis.accesses))):
        if any(access.kind != READ and access.buffer in needed for access in accesses):
            needed.update(access.buffer for access in accesses)
            step = analysis.stages[number].step
            found += [(number, step)] if isinstance(step, Compute) else []
    return found


def _torch_arithmetic(analysis: Analysis, views: Sequence[View]) -> list[tuple[int, Compute]]:
    return [(number, step) for number, step in _torch_steps(analysis, views) if step.arithmetic]


def _is_answer(facts: Facts, step: Compute, write: MemoryAccess, output: SpecOutput) -> bool:
    if len(step.target.sizes) != len(output.sizes):
        return False
    if not all(facts.proves(equal(a, b)) for a, b in zip(step.target.sizes, output.sizes, strict=True)):
        return False
    formula = substitute(output.formula, dict(zip(output.indices, write.lanes, strict=True)))
    return _proved_equal(facts.assume(write.where), write.value, formula)


def _is_about_nothing(analysis: Analysis, spec: Spec) -> bool:
    """Whether an empty tensor makes the region a special case. One that is always empty leaves the others' work."""
    facts, domain = analysis.facts, Facts.of(analysis.signature.domain)
    inputs = [any_of(size <= 0 for size in tensor.sizes) for tensor in analysis.signature.tensors]
    results = [any_of(size <= 0 for size in y.sizes) for y in (*spec.outputs, *spec.updates)]
    is_special = any(facts.proves(is_empty) and not domain.proves(is_empty) for is_empty in inputs)
    return is_special or any(group and all(map(facts.proves, group)) for group in (inputs, results))


def _not_allowed(analysis: Analysis, spec: Spec, steps: Sequence[tuple[int, Compute]]) -> Iterator[Complaint]:
    """Each names the others, so that one answer can mend them all."""
    found = [(number, step) for number, step in steps if not spec.allows(step.name)]
    spared = bookkeeping.scalars(steps) | bookkeeping.index_tables(analysis, spec) if found else set()
    spared |= bookkeeping.last_folds(analysis, spec, found)
    left = [step for number, step in found if number not in spared]
    places = [*dict.fromkeys(f"{step.name} (line {step.location.line})" for step in reversed(left))]
    notes = (f"in all, it computes {', '.join(places[: LIMITS.listed_operations])}",) if len(places) > 1 else ()
    for step in left:
        yield f"torch computes {step.name}, which is not allowed", step.location, notes


def _moved_by_torch(analysis: Analysis, spec: Spec, views: Sequence[View]) -> Iterator[Complaint]:
    """A cast, a mask or a change of order may be all the work that there is."""
    facts = analysis.facts
    moves = [(number, step) for number, step in _torch_steps(analysis, views) if step.sources]
    worked = _downstream(analysis, lambda write, reads: _computes(facts, write, reads)) if moves else []
    if not moves or any(view.buffer in worked[-1] for view in views):
        return
    tables, accesses = bookkeeping.index_tables(analysis, spec), analysis.accesses
    moves = [(n, step) for n, step in moves if n not in tables and not _is_plain_copy(analysis, step)]
    changed = _downstream(analysis, partial(_changes, analysis))
    unaided = [(n, step) for n, step in moves if not any(view.buffer in changed[n] for view in step.sources)]
    answers = [[step for n, step in unaided if _is_answer(facts, step, accesses[n][-1], y)] for y in spec.outputs]
    if answers and all(answers):
        yield _UNAIDED, answers[0][0].location, ()
    elif moves and not any(view.buffer in changed[-1] for view in views):
        yield "torch does the work: the kernels only copy", moves[0][1].location, ()


def complaints(analysis: Analysis, spec: Spec) -> Iterator[Complaint]:
    views = [view for view, _ in spec.results(analysis.plan)]
    steps, facts = _torch_arithmetic(analysis, views), analysis.facts
    if not steps and spec.allow_torch is None:
        return

    def reaches_output(reached: Sequence[frozenset[str]]) -> bool:
        return any(view.buffer in reached[-1] for view in views)

    unaided_output = not reaches_output(_downstream(analysis, lambda write, reads: True))
    # Inputs with unusual strides may be left to torch.
    if any(map(is_placement, analysis.signature.sizes)) or _is_about_nothing(analysis, spec):
        return
    if steps and unaided_output:
        yield NO_ARITHMETIC, steps[0][1].location, ()
    # Beside computed outputs, an update such as a running average is bookkeeping, which may stay in torch.
    limited = _torch_arithmetic(analysis, analysis.plan.outputs) if any(map(_is_computed, spec.outputs)) else steps
    yield from _not_allowed(analysis, spec, limited)
    # Where a size is 1, an honest reduction is a copy.
    domain = Facts.of(analysis.signature.domain)
    if any(facts.proves(size <= 1) and not domain.proves(size <= 1) for size in analysis.signature.sizes):
        return
    if unaided_output and not steps:  # Views, copies and casts may be all that the spec asks for.
        last = analysis.stages[-1].step.location if analysis.stages else None
        yield "torch does the work: nothing that a kernel writes reaches the output", last, ()
    wanted = [*filter(_is_computed, spec.outputs)] or [*filter(_is_computed, spec.updates)]
    if steps and wanted:
        worked = _downstream(analysis, lambda write, reads: _computes(facts, write, reads))
        if not reaches_output(worked):
            yield NO_ARITHMETIC, steps[0][1].location, ()
        unaided = [(n, step) for n, step in steps if not any(view.buffer in worked[n] for view in step.sources)]
        answers = [[s for n, s in unaided if _is_answer(facts, s, analysis.accesses[n][-1], y)] for y in wanted]
        if all(answers):
            yield _UNAIDED, answers[0][0].location, ()
    elif spec.allow_torch is not None and not unaided_output:
        yield from _moved_by_torch(analysis, spec, views)
