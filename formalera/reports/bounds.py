"""What was proved in floats: as the records of a Result, and in words."""

from __future__ import annotations

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal
from typing import Literal

from formalera.engine.ir.claim import Claim
from formalera.engine.ir.verdict import ErrorStep, Fault, FloatBound, Verdict

ClaimName = Literal["floats", "tolerance", "reals"]
REALS_ONLY = "over the reals only"
TF32_ALLOWED = "tf32 is allowed"
_UPWARD = Context(prec=2, rounding=ROUND_CEILING)  # A bound that is rounded must stay a bound.


@dataclass(frozen=True, slots=True, kw_only=True)
class BoundStep:
    """How large the rounding error may have grown by the end of one line."""

    file: str
    line: int
    roundings: float | None  # Of float32, or of float64. None if there is no bound.
    format: str
    note: str | None  # Why the proof stopped here, if it did.


@dataclass(frozen=True, slots=True, kw_only=True)
class Bound:
    """One output's error in floats."""

    output: str
    factor: float | None  # Times the reference's own worst case. None if that is not proved.
    roundings: int  # The most that one input passes through.
    tolerance: float | None  # If the pass needs one.
    steps: tuple[BoundStep, ...]


def is_proved(bound: FloatBound) -> bool:
    return math.isfinite(bound.factor) or bound.tolerance is not None


def reported(verdict: Verdict) -> list[FloatBound]:
    """The worst first. A bound rests on the rest of the proof, so only a pass has one that holds."""
    kept = (bound for bound in verdict.bounds if verdict.result == "PASSED" or not is_proved(bound))
    return sorted(kept, key=lambda bound: (-(bound.tolerance or 0), -bound.factor))


def behind(fault: Fault, verdict: Verdict) -> FloatBound | None:
    """The proof that stopped at a PRECISION fault's line, or else that of the output which it is about."""

    def closeness(bound: FloatBound) -> tuple[bool, bool]:
        stops = {(step.location.file, step.location.line) for step in bound.steps if step.note}
        at_its_line = fault.location is not None and (fault.location.file, fault.location.line) in stops
        return at_its_line, bound.output == fault.subject.partition(" ")[0]

    stopped = [bound for bound in reported(verdict) if fault.kind == "PRECISION" and any(closeness(bound))]
    return max(stopped, key=closeness, default=None)


def claim_name(verdict: Verdict, claim: Claim | None) -> ClaimName | None:
    if claim is None or verdict.result != "PASSED":
        return None
    if claim.reals:
        return "reals"
    return "tolerance" if claim.tolerance and any(bound.tolerance for bound in verdict.bounds) else "floats"


def record_of(bound: FloatBound) -> Bound:
    steps = tuple(
        BoundStep(
            file=step.location.file,
            line=step.location.line,
            roundings=_if_finite(step.roundings),
            format=step.format,
            note=step.note or None,
        )
        for step in bound.steps
    )
    factor = _if_finite(bound.factor)
    return Bound(output=bound.output, factor=factor, roundings=bound.roundings, tolerance=bound.tolerance, steps=steps)


def _if_finite(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None


def at_most(value: float) -> str:
    """Rounded up to two digits."""
    rounded = _UPWARD.normalize(Decimal(repr(float(value))))
    return f"{rounded:,f}" if 1e-3 <= value < 1e7 else f"{rounded:e}".replace("+", "")


def within(tolerance: float) -> str:
    return f"within {Decimal(repr(float(tolerance))).normalize():e} * (1 + |reference|)"


def in_words(bound: FloatBound) -> str:
    if not is_proved(bound):
        return f"{bound.output}: no bound on the rounding error was proved"
    gap = [f"{within(bound.tolerance)} on every input, before rounding"] if bound.tolerance else []
    if not 0 < bound.factor < math.inf:
        return f"{bound.output}: {''.join(gap) or 'no rounding error'}"
    times = f"{at_most(bound.factor)} times " if bound.factor > 1 else ""
    error = f"rounding error at most {times}the reference's own worst case"
    chain = f" (no input passes through more than {bound.roundings:,} rounding{'s' * (bound.roundings > 1)})"
    return f"{bound.output}: {', plus '.join([*gap, error])}{chain if bound.roundings else ''}"


def sentences(verdict: Verdict, claim: Claim | None, most: int | None = None) -> list[str]:
    """What a pass says of its rounding, for up to `most` outputs."""
    if verdict.result != "PASSED" or (claim and claim.reals):
        return []
    every = [*map(in_words, reported(verdict))]
    left = len(every) - len(every[:most])
    more = [f"and {left} more; JSON has all"] if left else []
    return every[:most] + more + ([TF32_ALLOWED] if claim and claim.allow_tf32 else [])


def error_text(step: ErrorStep) -> str:
    if not math.isfinite(step.roundings):
        return "no bound"
    return at_most(step.roundings) if step.roundings else "exact"
