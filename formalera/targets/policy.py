"""Passes that a caller may refuse: a proof at some sizes only, and one that lists an assumption."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from formalera.engine.ir.spec import ANY_OPERATOR
from formalera.engine.ir.verdict import Verdict

UNROLLED = "the reference needs a size as a plain number, as to unroll a loop"
_LONGEST_DOMAIN = 60


def unless_assumed(verdict: Verdict, left_to_torch: Iterable[str]) -> Verdict:
    """For `--strict`. An assumption is no witness, so what needs one is undecided."""
    allowed = {f"torch computes {name}" for name in left_to_torch}

    def is_allowed(text: str) -> bool:
        return text in allowed or (text.startswith("torch computes ") and f"torch computes {ANY_OPERATOR}" in allowed)

    if not (listed := [text for text in verdict.assumptions if not is_allowed(text)]):
        return verdict
    reason = f"--strict allows no assumption or warning, and there is: {'; '.join(listed)}"
    if verdict.result == "FAILED":  # A baseline may yet accept its faults.
        return replace(verdict, undecided=verdict.undecided or (reason, None))
    return replace(verdict, result="UNKNOWN", level=None, reason=reason, configs_passed=0)


def unless_bounded(verdict: Verdict, advice: str) -> Verdict:
    """A kernel can be wrong at any size that the proof leaves out."""
    cause, location = verdict.gap or (UNROLLED, None)
    if verdict.result == "FAILED" and verdict.gap:  # A baseline may yet accept its faults.
        left = f"checked only for some sizes: {cause}; {advice}", location
        return replace(verdict, undecided=verdict.undecided or left)
    if verdict.level != "BOUNDED":
        return verdict
    sizes = verdict.domain if len(verdict.domain) <= _LONGEST_DOMAIN else "some sizes"
    return Verdict(
        "UNKNOWN",
        reason=f"proved only for {sizes}: {cause}; {advice}",
        location=location,
        configs_total=verdict.configs_total,
        accesses=tuple(replace(row, safe=False) for row in verdict.accesses),
        domains=verdict.domains,
        remarks=verdict.remarks,
        readings=verdict.readings,
    )
