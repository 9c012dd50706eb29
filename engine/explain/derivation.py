"""The recorded steps of a proof, as text."""

from __future__ import annotations

from collections.abc import Iterable

from formalera.domains.proof_log import ProofStep
from formalera.domains.terms import FALSE, TRUE, all_of
from formalera.engine.ir.verdict import Inference
from formalera.engine.plugins.dump import brief


def _claim(step: ProofStep) -> str:
    if step.after is TRUE:
        return "there are no such points" if step.before is FALSE else brief(step.before)
    return f"never {brief(step.before)}" if step.after is FALSE else f"{brief(step.before)}  ->  {brief(step.after)}"


def inferences(steps: Iterable[ProofStep]) -> tuple[Inference, ...]:
    rows = (Inference(s.goal, s.method, s.rule, _claim(s), brief(all_of(s.given))) for s in steps)
    return tuple(dict.fromkeys(rows))
