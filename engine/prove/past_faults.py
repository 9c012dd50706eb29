"""What a fault hides. Races and results are not checked after one, so a baseline that accepts it must look again."""

from __future__ import annotations

from collections.abc import Iterator

from formalera.engine.checks.contract import check_results
from formalera.engine.checks.suspicion import Suspicion
from formalera.engine.ir.compiler import Compiler
from formalera.engine.ir.plan import Plan
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.engine.prove.analysis import Analysis, analyses


def hidden_by_faults(
    plan: Plan, signature: Signature, spec: Spec | None, compiler: Compiler, registry: Registry
) -> Iterator[tuple[Analysis, Suspicion]]:
    """The races and wrong results that the Plan would have if no address overflowed."""
    for analysis in analyses(plan, signature, compiler, registry, past_faults=True):
        is_cut_short = analysis.stopped or (plan.halt and plan.halt.kind == "unsupported")  # And reported as such.
        for note in (*analysis.suspicions, *(() if is_cut_short else check_results(analysis, spec))):
            if isinstance(note, Suspicion):
                yield analysis, note
