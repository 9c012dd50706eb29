"""Host code that reads tensors' values is traced along every path that it may take.

No input is known to take a given path, so the paths can prove a function, but refute it only if all of them raise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from formalera.engine.interpret.analysis import Analysis
from formalera.engine.ir.plan import Halt, Plan
from formalera.engine.ir.spec import Spec
from formalera.engine.prove.items import with_items_known
from formalera.engine.prove.results import first_undecided

Analyser = Callable[..., Iterator[Analysis]]  # `analyses`, with all but the Plan given.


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


def along_paths(plan: Plan, spec: Spec | None, analyse: Analyser) -> Iterator[Analysis]:
    """Those of the Plan's paths if all are proved, and otherwise its own, which end where it first reads."""
    halts = [path.halt for path in plan.paths if path.halt and path.halt.kind == "contract"]
    if halts and len(halts) == len(plan.paths):  # At these sizes, no values make it return.
        furthest = max(halts, key=lambda halt: (not _is_deliberate(halt), halt.location.line if halt.location else 0))
        yield from analyse(replace(plan, halt=furthest))
        return
    proved: list[Analysis] = []
    for path in plan.paths:
        within = replace(_unless_rejected(path, spec), region=plan.region & path.region)
        for analysis in analyse(with_items_known(within, analyse)):
            if doubt := first_undecided(analysis):
                assert plan.halt is not None
                reads = plan.halt.message.partition(" (")[0].replace(" that reads", " reads")
                reason = f"{reads} at {plan.halt.location}, and after that: {doubt.reason}"
                halt = replace(plan.halt, message=reason, location=doubt.location or plan.halt.location)
                yield from analyse(replace(plan, halt=halt))
                return
            proved.append(replace(analysis, reachable=False))
    yield from proved or analyse(plan)
