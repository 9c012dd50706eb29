"""Runs statements. Each rule says whether every path through its statement returns."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Branch, Merge, Register, Return
from formalera.domains.core.tables import entry
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Builtin
from formalera.engine.lowering.emit import operators
from formalera.engine.lowering.emit.values import (
    NUMBERS,
    Poison,
    Unsettled,
    Value,
    registers,
    require_alike,
    with_registers,
)
from formalera.engine.lowering.syntax.expressions import bind, condition, evaluate, guarded_by, merge, symbol
from formalera.engine.lowering.syntax.frame import Frame

_RULES: dict[type[ast.stmt], Callable[[Frame, Any], bool]] = {}
rule = partial(entry, _RULES)


def locate(frame: Frame, node: ast.stmt) -> None:
    if not frame.source.is_library:
        frame.b.location = frame.source.locations[node]


def run(frame: Frame, body: Sequence[ast.stmt]) -> bool:
    b = frame.b
    check_deadline()
    for position, node in enumerate(body):
        locate(frame, node)
        b.steps += 1
        if b.steps > LIMITS.statements:
            raise Unsupported(f"the kernel unrolls to {LIMITS.more_than('statements', 'statements')}")
        if type(node) not in _RULES:
            raise Unsupported(f"a `{type(node).__name__.lower()}` statement is not modelled")
        if _RULES[type(node)](frame, node):
            if not (isinstance(node, ast.Return) or frame.kernel.compile_time):
                run_unreachable(frame, body[position + 1 :])
            return True
    return False


def run_unreachable(frame: Frame, body: Sequence[ast.stmt]) -> None:
    """Such code never runs, but it must compile, and its returns count toward the function's type."""
    reachable, frame.reachable = frame.reachable, False
    with frame.b.block():
        run(frame, body)
    frame.reachable = reachable


@rule(ast.Pass)
def _pass(frame: Frame, node: ast.Pass) -> bool:
    return False


@rule(ast.Expr)
def _expression(frame: Frame, node: ast.Expr) -> bool:
    evaluate(frame, node.value)
    return False


@rule(ast.Assert)
def _assert(frame: Frame, node: ast.Assert) -> bool:
    """Outside debug mode, a kernel's `assert` checks nothing."""
    test = evaluate(frame, node.test)
    if frame.kernel.compile_time and not frame.b.flag(test):
        raise Invalid("an assertion fails at compile time")
    if node.msg is not None and not frame.kernel.compile_time:
        evaluate(frame, node.msg)
    return False


@rule(ast.Raise)
def _raise(frame: Frame, node: ast.Raise) -> bool:
    raise Invalid("the compiler reaches a `raise`")


@rule(ast.Assign)
def _assign(frame: Frame, node: ast.Assign) -> bool:
    if len(node.targets) > 1 and not frame.kernel.compile_time:
        raise Invalid("Triton has no chained assignment")
    value = evaluate(frame, node.value)
    for target in node.targets:
        bind(target, value, frame.assign)
    return False


@rule(ast.AugAssign)
def _update(frame: Frame, node: ast.AugAssign) -> bool:
    old = evaluate(frame, node.target)
    if frame.kernel.compile_time and isinstance(old, tuple):
        raise Unsupported("changing a list in place is not modelled")
    bind(node.target, operators.binary(frame.b, symbol(node.op), old, evaluate(frame, node.value)), frame.assign)
    return False


@rule(ast.AnnAssign)
def _declare(frame: Frame, node: ast.AnnAssign) -> bool:
    if not isinstance(node.target, ast.Name):
        raise Invalid(f"cannot assign to `{ast.unparse(node.target)}`")
    name = node.target.id
    is_constexpr = not frame.kernel.compile_time and evaluate(frame, node.annotation) == Builtin("tl.constexpr")
    if node.value is None and (frame.b.rules.bare_annotations or frame.kernel.compile_time):
        (frame.constexprs.add if is_constexpr else frame.constexprs.discard)(name)
    elif not is_constexpr:
        frame.assign(name, node.value and evaluate(frame, node.value))
    elif name in frame.scope and not isinstance(frame.scope[name], Poison):
        raise Invalid(f"`{name}` is already defined, so it cannot be declared a constexpr")
    else:
        frame.scope[name] = node.value and evaluate(frame, node.value)
    return False


@rule(ast.Return)
def _return(frame: Frame, node: ast.Return) -> bool:
    b = frame.b
    if frame.loops:
        raise Invalid("Triton has no `return` inside a runtime loop")
    value = node.value and evaluate(frame, node.value)
    if not (b.rules.returns_constexprs or frame.kernel.compile_time):
        value = b.runtime(value)
    frame.returned.append(value)
    if frame.reachable and (frame.branches or frame.returns_early):
        frame.returns_early = True
        results = registers(b.runtime(value)) if b.depth else ()
        b.statements.append(Return(tuple(results), b.location))
    return True


@rule(ast.If)
def _if(frame: Frame, node: ast.If) -> bool:
    test = evaluate(frame, node.test)
    chosen = condition(frame, test)
    if isinstance(chosen, bool):
        return run(frame, node.body if chosen else node.orelse)
    guard = test if isinstance(test, Unsettled) else None
    frame.guard = frame.guard or guard
    with guarded_by(test):
        return _branch(frame, node, chosen, guard)


def _branch(frame: Frame, node: ast.If, test: Register, guard: Unsettled | None) -> bool:
    b, before, declared, location = frame.b, frame.scope, frame.constexprs, frame.b.location
    blocks, scopes, returns = [], [], []
    frame.branches += 1
    for body in (node.body, node.orelse):
        frame.scope, frame.constexprs = dict(before), set(declared)
        with b.block() as block:
            returns.append(run(frame, body))
        blocks.append(tuple(block))
        scopes.append(frame.scope)
    frame.branches -= 1
    frame.scope, frame.constexprs, b.location = dict(before), declared, location

    merges: list[Merge] = []
    for name in scopes[0] | scopes[1]:
        old, arms = before.get(name), [scope.get(name) for scope in scopes]
        if name in before and arms[0] is arms[1] is old:
            continue
        if _survives(name, old, arms):
            # An arm that returns passes nothing on, and its last value may come from unreachable code.
            arms = [_stand_in(frame, old, arm) if gone else arm for arm, gone in zip(arms, returns, strict=True)]
            frame.scope[name] = merge(b, f"`{name}`", arms[0], arms[1], merges)
        elif name in before or guard is not None:
            frame.scope[name] = Poison(f"not every path through the `if` on line {location.line} gives it one")
    b.statements.append(Branch(test, blocks[0], blocks[1], tuple(merges), location))
    return all(returns)


def _survives(name: str, old: Value, arms: Sequence[Value]) -> bool:
    """Whether both arms leave a runtime value in a name. One that existed must also keep its type."""
    if any(isinstance(arm, Poison) for arm in arms):
        return False
    if isinstance(old, (*NUMBERS, Unsettled)) or registers(old):
        for arm in arms:
            if registers((old, arm)):
                require_alike(f"`{name}`", old, arm)
    return all(registers(arm) for arm in arms)


def _stand_in(frame: Frame, old: Value, value: Value) -> Value:
    b = frame.b
    if registers(old):
        return old
    return with_registers(value, (b.broadcast(b.number(0, r.dtype), r.shape) for r in registers(value)))
