"""The recorded steps of a proof, as text."""

from __future__ import annotations

from collections.abc import Iterable

from formalera.domains.proof_log import ProofStep
from formalera.domains.terms import FALSE, TRUE, all_of
from formalera.engine.ir.verdict import Inference
from formalera.engine.plugins.dump import brief

# The normal form names a step by the operation that it rewrites. Those that only pass on their operands are left out.
_NORMAL_FORM = {
    **dict.fromkeys(("add", "negative", "poly"), "collect terms"),
    **dict.fromkeys(("multiply", "product"), "expand a product"),
    **dict.fromkeys(("nonnegative", "zero", "and", "or", "not", "exists"), "decide a condition"),
    **dict.fromkeys(("greatest", "most"), "normalise a maximum"),
    **dict.fromkeys(("power", "exp", "log", "function"), "laws of powers and functions"),
    **dict.fromkeys(("group", "within", "read", "unknown", "opaque"), None),
    "rounded": "a cast is exact over the reals",
    "compare": "decide by signs",
    "select": "take an arm",
    "literal": "read a literal",
    "sum": "split and flatten a sum",
    "prod": "normalise a product",
}


def _claim(step: ProofStep) -> str:
    if step.after is TRUE:
        return "there are no such points" if step.before is FALSE else brief(step.before)
    return f"never {brief(step.before)}" if step.after is FALSE else f"{brief(step.before)}  ->  {brief(step.after)}"


def inferences(steps: Iterable[ProofStep]) -> tuple[Inference, ...]:
    rows: dict[Inference, None] = {}
    for step in steps:
        if (rule := _NORMAL_FORM.get(step.rule, step.rule.replace("_", " "))) is not None:
            rows[Inference(step.goal, step.method, rule, _claim(step), brief(all_of(step.given)))] = None
    return tuple(rows)
