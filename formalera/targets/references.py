"""Verdicts against references, around the engine's: unrolled loops, and the warning of a constant."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from formalera.domains.core.budget import deep_recursion
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import TRUE, Term, TermOp, any_of, equal, reals, within_box
from formalera.domains.terms.core import rewritten
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.printing import show
from formalera.engine.checks.share import without_kernels
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import KernelLaunch, Trace
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.ir.verdict import FloatBound, Verdict
from formalera.frontends import Reference
from formalera.targets.policy import UNROLLED
from formalera.targets.vacuity import thinned

CONSTANT = "warning: the reference is constant, whatever its inputs"
IDEAL = "softplus is read as log(1 + exp(x)) past its threshold too, where torch returns x"


def against(
    whole: Reference,
    lowered: Callable[[Term], Reference],
    traced: Callable[[Spec], Trace],
    judged: Callable[[Spec], Verdict],
) -> Verdict:
    """`lowered` gives the reference on a part of the domain."""

    def on_part(part: Term) -> Verdict:
        found = lowered(part)
        if found.covered is not TRUE:
            raise Unsupported("the reference's loops are not modelled at these sizes")
        return judged(found.spec)

    if whole.covered is not TRUE:
        return _bounded(whole, traced(whole.spec), on_part)
    verdict = judged(whole.spec)
    if verdict.result == "UNKNOWN" and whole.ideal and (second := judged(whole.ideal)).result == "PASSED":
        return replace(second, assumptions=(*second.assumptions, IDEAL))
    return verdict


def unless_failed(safety: Verdict, trace: Trace, reason: str, location: Location | None) -> Verdict:
    """The verdict where the reference is not modelled, given the one on safety alone."""
    safety = safety if safety.result == "FAILED" else without_kernels(trace) or safety
    if safety.result == "FAILED":
        return replace(safety, accesses=(), undecided=(reason, location))
    return Verdict("UNKNOWN", reason=reason, location=location)


def unless_cut(verdict: Verdict, trace: Trace, reason: str, location: Location | None) -> Verdict:
    """Likewise, given the verdict against the reference's calls alone. It has a reason if a cut was tried."""
    if verdict.result == "PASSED":
        return verdict
    if verdict.result == "UNKNOWN" and verdict.reason:
        reason, location = f"taken call by call, {verdict.reason}", verdict.location
    return replace(unless_failed(verdict, trace, reason, location), formulas=verdict.formulas)


def warned(verdict: Verdict, spec: Spec) -> Verdict:
    """A pass against a constant shows little."""
    results = spec.outputs or spec.updates
    if verdict.result != "PASSED" or not (results and all(_is_constant(spec, output) for output in results)):
        return verdict
    return replace(verdict, assumptions=(*verdict.assumptions, CONSTANT))


def _seems_to_vary(output: SpecOutput) -> bool:
    """A quick guess, since a proof that fails is slow."""
    formula = thinned(output.formula)

    def sample(seed: int) -> Any:
        def read(name: str, at: Sequence[Any]) -> Any:
            wave = np.sin(seed * (len(name) + sum((d + 2) * i for d, i in enumerate(at))))
            return 1e-3 * (wave + seed % 3 - 1)

        return evaluate(formula, dict.fromkeys(formula.free, 0), read)

    try:
        values = [value for value in map(sample, range(1, 7)) if np.isfinite(value)]
    except NotEvaluable:
        return False
    return not np.allclose(values, values[:1], rtol=1e-9, atol=1e-12)


@deep_recursion()
def _is_constant(spec: Spec, output: SpecOutput) -> bool:
    """Proved so: it equals itself on other inputs."""
    if TermOp.READ not in output.formula.ops or _seems_to_vary(output):
        return TermOp.READ not in output.formula.ops
    facts = Facts.of(spec.signature.domain & within_box(output.indices, output.sizes))
    other = rewritten(output.formula, TermOp.READ, lambda read: reals.read(f"{read.data}'", read.args, read.sort))
    return not Comparison(facts, other, output.formula).open_cases()


def _numbers(value: object) -> Iterator[int]:
    if type(value) is int:
        yield value
    for part in value if isinstance(value, tuple) else ():
        yield from _numbers(part)


def _singled_out(trace: Trace, size: Term) -> list[int]:
    """Where the host takes another branch, the numbers that its kernels name, and the sizes just past those."""
    branches, named = {plan.example[size.data] for plan in trace.plans}, set[int]()
    for plan in trace.plans:
        for kernel in plan.kernels.values():
            written = (node.value for node in ast.walk(ast.parse(kernel.source)) if isinstance(node, ast.Constant))
            named.update(_numbers((*written, *kernel.globals.values())))
        for launch in (step for step in plan.steps if isinstance(step, KernelLaunch)):
            named.update(_numbers(tuple(variant.arguments for variant in launch.variants)))
    return sorted(branches | named | {number + 1 for number in named})


def _loosest(bounds: Sequence[FloatBound]) -> tuple[FloatBound, ...]:
    """For each output, one that holds wherever one of these does."""
    merged: dict[str, FloatBound] = {}
    for bound in bounds:
        both = merged.get(bound.output, bound), bound
        merged[bound.output] = replace(
            max(both, key=lambda one: one.factor),
            roundings=max(one.roundings for one in both),
            tolerance=max((one.tolerance for one in both if one.tolerance), default=None),
        )
    return tuple(merged.values())


def _bounded(reference: Reference, trace: Trace, judge: Callable[[Term], Verdict]) -> Verdict:
    """`judge` gives the verdict on a part of the domain. Past the covered part, a fault counts and so does a pass."""
    domain = Facts.of(reference.spec.signature.domain)
    covered, gap = [reference.covered], (UNROLLED, reference.pinned_at)
    verdict = judge(reference.covered)
    if verdict.result == "FAILED":
        return replace(verdict, gap=gap)
    left = domain.assume(~reference.covered)
    unrolled = [size for size in reference.spec.signature.sizes if size in reference.covered.free]
    visits = [equal(size, value) for size in unrolled for value in _singled_out(trace, size)]
    visits = [visit for visit in visits if not left.assume(visit).is_empty()]
    for visit in visits[: LIMITS.reference_visits]:
        with suppress(Unsupported):
            there = judge(visit)
            if there.result == "FAILED":
                undecided = (verdict.reason, verdict.location) if verdict.reason else there.undecided
                return replace(there, undecided=undecided, gap=gap)
            if there.level == verdict.level == "PROVED" and there.envelope == verdict.envelope:
                covered.append(visit)
                assumptions = tuple(dict.fromkeys(verdict.assumptions + there.assumptions))
                verdict = replace(verdict, assumptions=assumptions, bounds=_loosest(verdict.bounds + there.bounds))
    if verdict.level != "PROVED":
        return verdict
    return replace(verdict, level="BOUNDED", gap=gap, domain=show(domain.condition & any_of(covered)))
