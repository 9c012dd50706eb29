"""Host code that reads tensors' values is traced along every path that it may take.

No input is known to take a given path, so the paths can prove a function, but refute it only if all of them raise.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from formalera.engine.checks.contract import check_results
from formalera.engine.checks.suspicion import Suspicion, Undecided
from formalera.engine.ir.compiler import Compiler
from formalera.engine.ir.plan import Halt, Plan
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.prove.analysis import Analysis, analyses


def _is_deliberate(halt: Halt) -> bool:
    """An error in evaluating the condition of an `assert` is not."""
    text = halt.location.text if halt.location else ""
    expected = "raises AssertionError" if text.startswith("assert ") else "raises "
    return halt.kind == "contract" and text.startswith(("assert ", "raise ")) and halt.message.startswith(expected)


def _unless_rejected(path: Plan, spec: Spec | None) -> Plan:
    """A wrapper that checks its inputs and raises is safe. It does not meet a spec that has a value there."""
    at = path.halt.location if path.halt and _is_deliberate(path.halt) else None
    if spec or not at:
        return path
    return replace(path, halt=None, assumptions=(*path.assumptions, f"some values make it raise: `{at.text}`"))


def _doubt(analysis: Analysis, spec: Spec | None) -> Undecided | None:
    if halt := analysis.plan.halt:
        return Undecided(halt.message, halt.location)
    if analysis.stopped:
        return analysis.stopped
    notes = analysis.suspicions or check_results(analysis, spec)
    return next((note.doubt for note in notes if isinstance(note, Suspicion)), None)


def along_paths(
    plan: Plan, signature: Signature, spec: Spec | None, compiler: Compiler, registry: Registry
) -> Iterator[Analysis]:
    """Those of the Plan's paths if all are proved, and otherwise its own, which end where it first reads."""
    halts = [path.halt for path in plan.paths if path.halt and path.halt.kind == "contract"]
    if halts and len(halts) == len(plan.paths):  # At these sizes, no values make it return.
        furthest = max(halts, key=lambda halt: (not _is_deliberate(halt), halt.location.line if halt.location else 0))
        yield from analyses(replace(plan, halt=furthest), signature, compiler, registry)
        return
    proved: list[Analysis] = []
    for path in plan.paths:
        for analysis in analyses(
            replace(_unless_rejected(path, spec), region=plan.region & path.region), signature, compiler, registry
        ):
            if doubt := _doubt(analysis, spec):
                assert plan.halt is not None
                reason = f"host code reads a tensor's values at {plan.halt.location}, and after that: {doubt.reason}"
                halt = replace(plan.halt, message=reason, location=doubt.location or plan.halt.location)
                yield from analyses(replace(plan, halt=halt), signature, compiler, registry)
                return
            proved.append(analysis)
    yield from proved or analyses(plan, signature, compiler, registry)
