"""Inlines jit functions, and runs constexpr ones."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Call, Return
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Function
from formalera.engine.lowering.emit import constants
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import (
    NUMBERS,
    RUNTIME,
    Unsettled,
    Value,
    describe,
    leaves,
    map_leaves,
    registers,
    require_alike,
    settled,
    with_registers,
)
from formalera.engine.lowering.syntax import loops  # noqa: F401 - importing `loops` registers its statements
from formalera.engine.lowering.syntax.expressions import evaluate
from formalera.engine.lowering.syntax.frame import Frame
from formalera.engine.lowering.syntax.source import parse
from formalera.engine.lowering.syntax.statements import run


def enter(b: Builder, key: str) -> Frame:
    if key not in b.kernels:
        raise Unsupported(f"the Plan has no source for `{key}`")
    kernel = b.kernels[key]
    return Frame(b, kernel, parse(kernel.source, kernel.file, kernel.line))


def inline(b: Builder, function: Function, positional: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    frame, location = enter(b, function.key), b.location
    if b.depth >= LIMITS.call_depth:
        raise Unsupported(f"calls nest {LIMITS.more_than('call_depth', 'deep')}")
    frame.scope = _bind(frame, positional, keywords)
    if frame.kernel.compile_time:
        for leaf in leaves(settled(tuple(frame.scope.values()))):
            if isinstance(leaf, RUNTIME):
                raise Unsupported(f"the constexpr function `{frame.kernel.name}` is given {describe(leaf)}")
    if frame.kernel.noinline:
        b.features.setdefault("noinline", location)
    formals, b.formals = b.formals, set(registers(tuple(frame.scope.values())))
    b.depth += 1
    with b.block() as body:
        always_returns = run(frame, frame.source.definition.body)
    b.depth -= 1
    b.location, b.formals = location, formals - set(registers(tuple(frame.returned)))  # A call is an operation.

    if frame.returns_early and not always_returns:
        if any(value is not None for value in frame.returned):
            raise Unsupported(f"`{frame.kernel.name}` returns a value on only some paths")
        body.append(Return((), location))
    if not frame.returns_early:
        b.statements.extend(body)
        if len(frame.returned) < 2:
            return _called(frame, frame.returned[0]) if frame.returned else None
    first = b.runtime(frame.returned[0])
    with b.block():  # Only their types matter.
        for other in frame.returned[1:]:
            require_alike(f"the result of `{frame.kernel.name}`", first, b.runtime(other))
    if frame.returns_early:
        results = tuple(b.register(register.dtype, register.shape) for register in registers(first))
        b.statements.append(Call(results, tuple(body), location))
        first = with_registers(first, iter(results))
    return _called(frame, _keep_constexprs(frame, first))


def _called(frame: Frame, result: Value) -> Value:
    """A call that is not inlined stays one operation, so a hint on one of its results is on all."""
    if frame.kernel.noinline:
        frame.b.results.update(dict.fromkeys(parts := tuple(registers(result)), parts))
    return result


def _keep_constexprs(frame: Frame, result: Value) -> Value:
    """A part of the result that is the same constexpr at every `return` stays one."""
    columns = zip(*map(leaves, frame.returned), strict=True)

    def choose(runtime: Value) -> Value:
        column = next(columns)
        constexprs = [isinstance(value, (*NUMBERS, Unsettled)) for value in column]
        if frame.guard is not None and any(constexprs):
            raise frame.guard.split()  # A compile-time `if` drops the returns of one arm.
        if not all(constexprs):
            return runtime
        first, *others = settled(column)
        b = frame.b
        return first if all(b.flag(constants.binary(b, "==", first, other)) for other in others) else runtime

    return map_leaves(choose, result)


def _bind(frame: Frame, positional: Sequence[Value], keywords: Mapping[str, Value]) -> dict[str, Value]:
    formal, function = frame.source.definition.args, frame.kernel.name
    if formal.kwarg is not None:
        raise Unsupported(f"the `**` parameter of `{function}` is not modelled")
    ordered = [parameter.arg for parameter in (*formal.posonlyargs, *formal.args)]
    defaults: dict[str, ast.expr | None] = dict.fromkeys(ordered)
    defaults.update(zip(reversed(ordered), reversed(formal.defaults), strict=False))
    defaults.update(zip((parameter.arg for parameter in formal.kwonlyargs), formal.kw_defaults, strict=True))

    bound = dict(zip(ordered, positional, strict=False))
    if formal.vararg is not None:
        bound[formal.vararg.arg] = tuple(positional[len(ordered) :])
    elif len(positional) > len(ordered):
        raise Invalid(f"`{function}` takes {len(ordered)} positional arguments, got {len(positional)}")
    for name, value in keywords.items():
        if name in bound or name not in defaults:
            raise Invalid(f"`{function}` got an unexpected or repeated argument `{name}`")
        bound[name] = value
    for name, default in defaults.items():
        if name not in bound:
            if default is None:
                raise Invalid(f"`{function}` is missing its argument `{name}`")
            bound[name] = evaluate(frame, default)
    return bound
