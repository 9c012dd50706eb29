"""Python's arithmetic on a float that the host has read raises, where torch's gives an infinity or a NaN.

So each such step must stay within its domain by the inputs' ranges, or be a step that the reference takes too. The
reference then has no finite value where it raises, and nothing is claimed there.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice

from formalera.domains.core.dtypes import F32, F64
from formalera.domains.core.interval import Interval
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.setting import ENVELOPE
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, Sort, Term, TermOp, all_of, reals, within_box
from formalera.domains.terms.core import BINDERS, unbind
from formalera.domains.terms.logic import exists
from formalera.domains.values.definedness import extended
from formalera.domains.values.extents import EXTENTS
from formalera.domains.values.term_values import TermValues
from formalera.engine.checks.floats import check_floats
from formalera.engine.checks.jumps import input_ranges
from formalera.engine.checks.outputs import OutputElement
from formalera.engine.checks.symptoms import Element, HostRaises
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.floats import float_memory
from formalera.engine.ir.obligations import Obligation, Undecided
from formalera.engine.ir.plan import Compute
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.ir.verdict import Code

_HALF = Fraction(1, 2)
_POWER, _EXP = "aten.pow", "aten.exp"
# What each raises, and on which operands. For a power, those are the magnitudes of its result.
RAISING = {
    "aten.sqrt": ("ValueError in `math.sqrt`", Interval(-math.inf, -math.ulp(0))),
    "aten.log": ("ValueError in `math.log`", Interval(-math.inf, 0)),
    "aten.log2": ("ValueError in `math.log2`", Interval(-math.inf, 0)),
    "aten.reciprocal": ("ZeroDivisionError", Interval(0, 0)),
    _EXP: ("OverflowError in `math.exp`", Interval(math.log(F64.largest), F64.largest)),
    _POWER: ("an error in `**`", Interval(F64.largest, math.inf)),
}
_KEEP_INFINITIES = frozenset({TermOp.ADD, TermOp.MULTIPLY, TermOp.NEGATIVE, TermOp.ROUNDED, TermOp.SUM_OVER})
_TRIED = (0.0, -1.0, 1.0, 1e3, -1e3)
_ADVICE = "pass the tensor to the kernel, and compute this there"


class _OnMachine(TermValues[Interval]):
    """Extents that allow for underflow and overflow, and for a maximum that passes over a NaN or has no points."""

    def __call__(self, term: Term) -> Interval:
        span = super().__call__(term)
        if term.op in (TermOp.FLOAT, TermOp.ROUNDED):
            dtype = term.data.dtype if term.op is TermOp.FLOAT else term.rounding
            tiny = 2.0**dtype.min_exponent
            span |= span if (span & Interval(-tiny, tiny)).is_empty else Interval(0, 0)
            return Interval(*(end if abs(end) <= dtype.largest else end * math.inf for end in (span.lo, span.hi)))
        if term.op is TermOp.MAX_OVER and not _has_points(self.facts, term):
            return Interval(-math.inf, span.hi)
        if term.op is TermOp.REAL_MAX and span.lo > 0:
            least = (self(arg).lo for arg in term.args if extended(arg).undefined is FALSE)
            return Interval(max(least, default=-math.inf), span.hi)
        return span


def _has_points(facts: Facts, reduction: Term) -> bool:
    return facts.proves(exists(*unbind(reduction, facts.free)[:2]))


def _always_computed(facts: Facts, output: SpecOutput, formula: Term, *, infinite_too: bool = False) -> list[Term]:
    """The single numbers that every element is made from, whichever way its choices go."""
    if not facts.proves(all_of(size >= 1 for size in output.sizes)):
        return []
    found, pending = dict[Term, None](), [(facts.assume(within_box(output.indices, output.sizes)), formula)]
    while pending:
        inside, term = pending.pop()
        if term.sort is not Sort.REAL or term in found:
            continue
        found[term] = None
        if infinite_too and term.op not in _KEEP_INFINITIES:
            continue
        if term.op in (TermOp.SUM_OVER, TermOp.MAX_OVER) and _has_points(inside, term):
            _, where, body = unbind(term, inside.free)
            pending.append((inside.assume(where), body))
        elif term.op not in (TermOp.SELECT, TermOp.STATE, *BINDERS):
            pending += [(inside, arg) for arg in term.args]
    return [term for term in found if term.free <= facts.free]


def _implied_by(name: str, value: Term) -> Iterator[Term]:
    """The results of this operation that are finite wherever the reference's value is."""
    if value.op is TermOp.LOG and name in ("aten.log", "aten.log2"):
        yield reals.FUNCTIONS[name.removeprefix("aten.")](value.args[0])
    if value.op is TermOp.POWER:
        base, exponent = value.args[0], value.number
        roots = [reals.power(base, _HALF)] if exponent.denominator > 1 else []
        inverses = [reals.power(x, -1) for x in (base, *roots)] if exponent < 0 else []
        yield from {"aten.sqrt": roots, "aten.reciprocal": inverses, _POWER: [value] * (exponent < 0)}.get(name, ())


def _counterparts(facts: Facts, output: SpecOutput, name: str) -> Iterator[Term]:
    if name != _EXP:
        return (result for x in _always_computed(facts, output, output.formula) for result in _implied_by(name, x))
    # A sigmoid or a softmax has a value where its formula's exponential overflows.
    written, run = (_always_computed(facts, output, f, infinite_too=True) for f in (output.formula, output.evaluated))
    return (value for value in written if value.op is TermOp.EXP and value in run)


def _is_the_references(analysis: Analysis, spec: Spec, step: Compute) -> bool:
    """Proved as an output would be: equal over the reals, and as stable in floats."""
    results, plan = (*spec.outputs, *spec.updates), replace(analysis.plan, outputs=(step.target,))
    values = dict.fromkeys(value for y in results for value in _counterparts(analysis.facts, y, step.name))
    ours = OutputElement(analysis.facts, analysis.memory, step.target, "float", step.location)
    for value in islice(values, LIMITS.host_counterparts):
        wanted = SpecOutput("float", F32, (), (), value)
        alone = replace(spec, outputs=(wanted,), updates=(), claim=replace(spec.claim, tolerance=None))
        in_floats = check_floats(replace(analysis, plan=plan, spec=alone, outputs_valid=not spec.claim.reals))
        found = chain(ours.check_defined(), ours.check_value(wanted, alone.claim, {}), in_floats)
        if not any(isinstance(result, Obligation) for result in found):
            return True
    return False


def check_raising(analysis: Analysis) -> Iterator[Obligation | str]:
    """Without a spec, to raise on some values is safe, and is listed."""
    steps = [step for step in analysis.plan.steps if isinstance(step, Compute) and step.raises]
    if not steps:
        return
    spec, facts, memory = analysis.spec, analysis.facts, float_memory(analysis)
    inputs = (analysis.memory.buffers[name] for name in analysis.memory.inputs)
    extent = _OnMachine(EXTENTS, facts, input_ranges(inputs, math.inf if spec and spec.claim.reals else ENVELOPE))
    for step in steps:
        (error, fatal), operand, at = RAISING[step.name], step.sources[0], step.location
        value = memory.read_view(facts, step.target if step.name == _POWER else operand, ())
        span = extent(reals.absolute(value) if step.name == _POWER else value)
        if (span & fatal).is_empty and not span.is_empty:
            continue
        if not spec and not span <= fatal:
            yield f"some values make it raise: `{at.text}`"
        elif spec and _is_the_references(analysis, spec, step):
            yield f"where the reference meets a pole or a NaN, it may raise {error}: `{at.text}`"
        else:
            results = spec.results(analysis.plan) if spec else ()
            wanted = tuple((Element(y.name, view, y.indices), y.evaluated) for view, y in results)
            symptom = None if step.name == _POWER else HostRaises(operand, fatal, wanted)
            what = f"{error}, on a float from `.item()`"
            why = Undecided(f"it may raise {what}, where the reference does not; {_ADVICE}", at)
            found = Obligation(Code.RAISES, f"raises {what}", at, facts.condition, symptom, why)
            yield replace(found, thresholds=_TRIED, notes=(_ADVICE,))
