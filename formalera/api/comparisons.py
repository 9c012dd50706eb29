"""Decides a comparison that a test makes, as `verify` decides a function against its reference."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from formalera.api.importer import Importer
from formalera.api.steps import decide
from formalera.api.tasks import RunState, SourceUnit, attempt, unknown
from formalera.engine.ir.registry import BUILT_IN_ONLY
from formalera.engine.ir.verdict import Code, Fault, Verdict
from formalera.frontends.recording.comparisons import Asserted
from formalera.frontends.recording.repeats import NO_KERNEL
from formalera.targets.calls import Binding
from formalera.targets.jobs import Job
from formalera.targets.options import Options
from formalera.targets.sources import ReferenceSource

_REFERENCE = "the other side"
_VALUES = re.compile(r"kernel (\S+), spec (\S+)$")
_SHOWN_ERROR = 1e-5  # A witness has six digits or more.
_OF_VALUES = (Code.WRONG_VALUE, Code.NARROW_FORMAT, Code.UNSTABLE, Code.AUTOTUNE_LEFTOVERS)


def decided(asked: Asserted, options: Options) -> Verdict:
    """PASSED is a proof about a kernel. FAILED has a witness at which the test itself would fail."""
    least, most = sorted((asked.rtol, asked.atol))
    # T * (1 + |spec|) is within the test's tolerance for the least T, and covers it for the greatest.
    verdict = _verified(asked, options, least)
    if verdict.faults and not _refuting(verdict, asked) and least < most < 1 and not options.reals:
        verdict = looser if _refuting(looser := _verified(asked, options, most), asked) else verdict
    if faults := _refuting(verdict, asked):
        if not asked.sides.widened:
            return replace(verdict, faults=faults)
        return unknown(f"{faults[0].message}, but perhaps only on values that {asked.sides.widened[0]} never has")
    for fault in verdict.faults[:1]:
        if fault.code is Code.TORCH_DOES_THE_WORK:
            return unknown(NO_KERNEL)
        lenient = ", though the witness is within the test's tolerance" * (fault.code in _OF_VALUES)
        return unknown(fault.message + lenient, fault.location)
    if verdict.result == "PASSED" and asked.ignores_kernels:
        return unknown("it holds even if no kernel runs")
    if verdict.result == "PASSED" and asked.is_exact:
        return unknown("the sides are equal over the reals, but the test asks for floats that round alike")
    return verdict


def _verified(asked: Asserted, options: Options, tolerance: float) -> Verdict:
    sides, claimed = asked.sides, tolerance if 0 < tolerance < 1 and not options.reals else None
    reference = ReferenceSource(_REFERENCE, sides.without, None)
    options = replace(options, reference=reference, tolerance=claimed, verifying=True)
    unit = SourceUnit(sides.with_kernels, None, options, BUILT_IN_ONLY, Importer(options.device_name))
    job = Job(None, Binding(sides.signature, ()), compared_with=_REFERENCE)
    found = attempt(RunState([unit], False, False), decide, 0, options.timeout, job).value
    if not isinstance(found, Verdict):
        return unknown(str(found))
    advice = "raise --timeout, or narrow the sizes with --where"
    return replace(found, reason=found.reason and found.reason.replace(advice, "raise --formalera-timeout"))


def _refuting(verdict: Verdict, asked: Asserted) -> tuple[Fault, ...]:
    def breaks(shows: str) -> bool:
        if not (match := _VALUES.search(shows)):
            return False
        ours, theirs = map(float, match.groups())
        allowed = asked.atol + (asked.rtol + _SHOWN_ERROR) * max(abs(ours), abs(theirs))
        return math.isfinite(theirs) and (not math.isfinite(ours) or abs(ours - theirs) > allowed)

    def refutes(fault: Fault) -> bool:
        if fault.code in _OF_VALUES:
            return any(breaks(witness.shows) for witness in fault.witnesses)
        return fault.kind != "CONTRACT"  # The run has met its contract, so such a fault is one of repeating it.

    return tuple(filter(refutes, verdict.faults))
