"""All that a trace names and that has no modelled value. A check stops at the first that it meets."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from formalera.engine.ir.plan import Builtin, Compute, Foreign, Plan, Trace
from formalera.engine.lowering import has_value


def _in(plan: Plan, file: str) -> Iterator[tuple[int, str]]:
    for kernel in (kernel for kernel in plan.kernels.values() if kernel.file == file and not kernel.compile_time):
        for call in (node for node in ast.walk(ast.parse(kernel.source)) if isinstance(node, ast.Call)):
            callee = kernel.globals.get(path := ast.unparse(call.func))
            if isinstance(callee, Foreign) or (isinstance(callee, Builtin) and not has_value(callee.name)):
                yield kernel.line + call.lineno - 1, path
    for step in plan.steps:
        if isinstance(step, Compute) and step.formula is None and step.call and step.call.result == 0:
            yield step.location.line, step.name


def unmodelled(trace: Trace, file: str) -> dict[str, int]:
    """Each by its name, with its first line in the file."""
    found: dict[str, int] = {}
    for line, name in sorted({pair for plan in trace.plans for pair in _in(plan, file)}):
        found.setdefault(name, line)
    return found
