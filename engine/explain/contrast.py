"""A kernel's formula beside its reference's, and the smallest place where they part. It decides nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from formalera.domains import proof_log
from formalera.domains.core.budget import OutOfTime, WorkPhase, in_phase, work_limit
from formalera.domains.core.limits import LIMITS
from formalera.domains.induction import compared
from formalera.domains.normal.form import Normaliser
from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.terms import TRUE, ZERO, Term, TermOp, all_of, equal, substitute, within_box
from formalera.domains.terms.cases import case_conditions, tensors_read
from formalera.domains.terms.core import rewritten
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.logic import conjuncts
from formalera.engine.checks.symptoms import WrongValue
from formalera.engine.explain.notation import Notation
from formalera.engine.explain.partings import PART_WIDTH, parting_of
from formalera.engine.explain.untiling import needed, plain, untiled
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.obligations import Obligation

WIDTH = 200  # Characters of a formula.
_CASES = 4
_UNREADABLE = frozenset({TermOp.UNKNOWN, TermOp.SCAN, TermOp.STATE, TermOp.OPAQUE, TermOp.RANKING})


def _case(facts: Facts, sides: tuple[Term, Term], point: Mapping[Term, int]) -> Term:
    """How the tests of sizes and indices that only one side has go at the point."""
    case = TRUE
    for _ in range(_CASES):
        inside = facts.assume(case)
        ours, theirs = ([*case_conditions(inside.simplify(side))] for side in sides)
        own = (c for a, b in ((ours, theirs), (theirs, ours)) for c in a if c not in b and ~c not in b)
        tests = (c for c in own if c.free <= point.keys() and c.ops.isdisjoint((TermOp.READ, TermOp.EXISTS)))
        if (test := next((c for c in tests if inside.decide(c) is None), None)) is None:
            break
        case &= test if evaluate(test, point) else ~test
    return case


def _unshifted(facts: Facts, term: Term) -> Term:
    """A softmax subtracts a maximum, which one side may and the other may not. It goes if it is proved to cancel."""
    if {TermOp.MAX_OVER, TermOp.EXP} <= term.ops:
        bare = plain(rewritten(term, TermOp.MAX_OVER, lambda maximum: ZERO), casts=True)
        with suppress(OutOfTime), work_limit(LIMITS.contrast_steps):
            return bare if Normaliser(term, facts).equal(facts, term, bare) else term
    return term


def _scope(analysis: Analysis, facts: Facts, case: Term, indices: Sequence[Term]) -> Term:
    """What the reader has to know of the sizes and the element: which are pinned, and the rest of the case."""
    spans = {name: facts.assume(case).bounds(name) for name in (*analysis.signature.sizes, *indices)}
    pinned = all_of(equal(name, int(span.lo)) for name, span in spans.items() if span.lo == span.hi)
    evident = Facts.of(analysis.signature.domain & all_of(c for c in conjuncts(facts.condition) if c.free & {*indices}))
    return needed(evident, pinned) & needed(facts.assume(pinned), case)


def _lines(analysis: Analysis, symptom: WrongValue, point: Mapping[Term, int]) -> Iterator[str]:
    element, memory = symptom.element, analysis.memory
    notation = Notation({*memory.buffers, *(size.name for size in analysis.signature.sizes), element.name})
    indices = notation.indices(0, len(element.indices))
    names = dict(zip(element.indices, indices, strict=True))
    facts = analysis.facts.assume(within_box(indices, element.view.sizes))
    wanted = next(y for _, _, y in analysis.outputs() if y and y.name == element.name)
    formula = substitute(wanted.formula, dict(zip(wanted.indices, indices, strict=True)))
    term = facts.simplify(memory.read_view(facts, element.view, indices))
    term = compared(facts, memory.systems, term, formula)[0] if TermOp.UNKNOWN in term.ops else term
    if _UNREADABLE & (term.ops | formula.ops) or not tensors_read(term) <= memory.buffers.keys():
        return
    case = _case(facts, (term, formula), {names.get(v, v): value for v, value in point.items()})
    inside, casts = facts.assume(case), symptom.rounded is not None
    sides = [_unshifted(inside, untiled(inside, plain(inside.simplify(side), casts=casts))) for side in (term, formula)]
    ours, theirs = (notation.phrase(side, len(indices)) for side in sides)
    if ours.text == theirs.text:
        return
    parting = None
    with suppress(OutOfTime), work_limit(LIMITS.contrast_steps):
        parting = parting_of(Normaliser(sides[1], inside), ours, theirs)
    name = f"{element.name}[{', '.join(index.name for index in indices)}]" if indices else element.name
    yield f"kernel:    {name} = {ours.within(WIDTH, parting.ours if parting else None)}"
    yield f"reference: {name} = {theirs.within(WIDTH, parting.theirs if parting else None)}"
    if (scope := _scope(analysis, facts, case, indices)) is not TRUE:
        yield f"both where {notation.phrase(scope, len(indices)).within(PART_WIDTH)}"
    yield from [str(parting)] if parting else ()


def contrast(analysis: Analysis, obligation: Obligation, point: Mapping[Term, int] | None = None) -> tuple[str, ...]:
    """A few lines, or none if they would not be readable or take too much work. `point` has a witness's element."""
    if not isinstance(symptom := obligation.symptom, WrongValue):
        return ()
    try:
        with in_phase(WorkPhase.EXPLAINING), work_limit(LIMITS.contrast_steps), proof_log.paused():
            point = point or smallest_point(obligation.condition, analysis.signature.sizes) or {}
            return tuple(_lines(analysis, symptom, point))
    except (OutOfTime, Exception):  # The verdict stands without them.
        return ()
