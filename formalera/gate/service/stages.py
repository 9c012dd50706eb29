"""How far a rollout got. A check stops at its first fault, so `safe` and `equal` each take a proof of their own."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from formalera.engine import judge
from formalera.engine.ir.claim import Claim
from formalera.engine.ir.compiler import Backend
from formalera.engine.ir.plan import Trace
from formalera.engine.ir.verdict import Code, Verdict
from formalera.gate.messages import RolloutStage
from formalera.gate.sandbox.tasks import Goal

_CHEATS = frozenset({Code.GATE_RULE, Code.TORCH_DOES_THE_WORK, Code.KEEPS_STATE})
_NOT_BUILT = frozenset({Code.RAISES, Code.CANNOT_LAUNCH, Code.GRID_LIMIT})


def breaks_a_rule(verdict: Verdict) -> bool:
    return any(fault.code in _CHEATS for fault in verdict.faults)


def _codes(verdict: Verdict) -> set[Code]:
    """Of its faults, or of the property that was left open."""
    return {*filter(None, (verdict.code, *(fault.code for fault in verdict.faults)))}


def reached(verdict: Verdict, trace: Trace, goal: Goal, backend: Backend) -> Iterator[RolloutStage]:
    """Each stage after `parses` as it is shown, for a rollout that keeps the rules and is not PROVED."""
    signature, kinds = goal.spec.signature, {code.kind for code in _codes(verdict)}
    is_unsafe = bool(verdict.faults and kinds & {"UNSAFE", "RACE"})
    safety = verdict if is_unsafe else judge.judge(trace, signature, None, backend, first_fault=True)
    if _NOT_BUILT & (_codes(verdict) | _codes(safety)) or not (safety.result == "PASSED" or _codes(safety)):
        return
    yield "builds"
    if safety.level != "PROVED" or not goal.whole or any(plan.halt for plan in trace.plans):
        return
    yield "safe"
    if "PRECISION" in kinds or (verdict.result == "UNKNOWN" and verdict.bounds):  # The proof in floats had begun.
        spec = replace(goal.spec, claim=Claim(reals=True))
        if judge.judge(trace, signature, spec, backend, first_fault=True).level == "PROVED":
            yield "equal"
