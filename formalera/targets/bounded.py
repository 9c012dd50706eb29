"""A proof at some sizes only. A kernel can be wrong at any other, so it passes only for a caller who says so."""

from __future__ import annotations

from dataclasses import replace

from formalera.engine.ir.verdict import Verdict

UNROLLED = "the reference needs a size as a plain number, as to unroll a loop"
_LONGEST_DOMAIN = 60


def unless_bounded(verdict: Verdict, advice: str) -> Verdict:
    if verdict.level != "BOUNDED":
        return verdict
    cause, location = verdict.undecided or (UNROLLED, None)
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
