"""Launch options that change how launches or programs are ordered. Each is refused unless it is harmless."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from formalera.domains.terms.polynomials import multiply_out
from formalera.engine.checks.safety import GRID_LIMITS
from formalera.engine.ir.plan import Argument, Builtin, Kernel, Variant
from formalera.frontends.standins.base.profiles import current_gpu
from formalera.frontends.standins.base.recording import Recording, refuse
from formalera.frontends.standins.sizes.symbolic import holds

_WAIT = Builtin("cuda.gdc_wait")
_AWAY_FROM_MEMORY = frozenset(
    map(Builtin, ("tl.program_id", "tl.num_programs", "tl.arange", "tl.cdiv", "tl.zeros", "tl.full", "tl.where"))
) | frozenset(map(Builtin, ("tl.minimum", "tl.maximum", "tl.cast", "tl.static_assert", "python.min", "python.max")))


def check(
    options: Mapping[str, Any], key: str, kernels: Mapping[str, Kernel], variant: Variant, recording: Recording
) -> None:
    programs, gpu = multiply_out(variant.grid), current_gpu()
    if options.get("clc"):
        refuse("a launch with `clc` is not modelled")
    if options.get("launch_pdl") and not _waits_first(kernels[key], variant.arguments):
        refuse("`launch_pdl` lets launches overlap, and is modelled only if `gdc_wait()` comes before every access")
    if (blocks := options.get("num_ctas") or 1) > 1:
        if gpu.capability < (9, 0):
            refuse(f"`num_ctas` above 1 does not run on an {gpu.model}")
        if any(Builtin("tl.debug_barrier") in kernel.globals.values() for kernel in kernels.values()):
            refuse("a barrier in a program that `num_ctas` spreads over several blocks is not modelled")
        if holds((programs * blocks > GRID_LIMITS[0]) & (programs <= GRID_LIMITS[0])):
            refuse("a grid that only `num_ctas` takes past the device's limit is not modelled")
    if options.get("launch_cooperative_grid"):
        # It only adds a guarantee, but it is an error unless every program fits on the device at once.
        recording.assumptions.add(gpu.assumption)
        if not holds(programs * blocks <= gpu.multiprocessors):
            refuse("a cooperative launch of more programs than the device has SMs is not modelled")


def _waits_first(kernel: Kernel, arguments: Sequence[Argument]) -> bool:
    """Whether every program waits for the launches before it, ahead of any access or return."""
    (definition,) = ast.parse(kernel.source).body
    assert isinstance(definition, ast.FunctionDef)
    assigned = {n.id for n in ast.walk(definition) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    known = {**kernel.globals, **{p.name: value for p, value in zip(kernel.parameters, arguments, strict=True)}}

    def meaning(node: ast.expr) -> Argument:
        path = ast.unparse(node)
        return None if path.partition(".")[0] in assigned else known.get(path)

    def taken(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
        for statement in body:
            if isinstance(statement, ast.If) and isinstance(flag := meaning(statement.test), int):
                yield from taken(statement.body if flag else statement.orelse)
            else:
                yield statement

    def is_harmless(node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            callee = meaning(node.func)
            is_cast = callee is None and isinstance(node.func, ast.Attribute) and node.func.attr == "to"
            return is_cast or (isinstance(callee, Builtin) and callee in _AWAY_FROM_MEMORY)
        return not isinstance(node, ast.Return)

    for statement in taken(definition.body):
        match statement:
            case ast.Expr(ast.Call(callee)) if meaning(callee) == _WAIT:
                return True
        if not all(map(is_harmless, ast.walk(statement))):
            return False
    return False
