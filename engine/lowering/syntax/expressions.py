"""Evaluates expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

from formalera.domains.core.dtypes import BOOL, DType
from formalera.domains.core.primitives import Branch, Merge, Primitive, Register
from formalera.domains.core.tables import entry
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Builtin, Foreign, Function
from formalera.engine.lowering.builtins import table
from formalera.engine.lowering.emit import constants, operators
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import (
    RUNTIME,
    Method,
    Pointer,
    Unsettled,
    Value,
    describe,
    mismatch,
    registers,
    require_alike,
    settled,
    with_registers,
)
from formalera.engine.lowering.syntax import attributes
from formalera.engine.lowering.syntax.frame import Frame

SYMBOLS: dict[type[ast.AST], str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"},
    **{ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.UAdd: "+", ast.USub: "-", ast.Invert: "~", ast.Not: "not"},
}

_PLAIN_PYTHON_ONLY = frozenset({"python.abs", "python.bool", "python.tuple"})

_RULES: dict[type[ast.AST], Callable[[Frame, Any], Value]] = {}
_rule = partial(entry, _RULES)


def evaluate(frame: Frame, node: ast.expr) -> Value:
    rule = _RULES.get(type(node))
    if rule is None:
        raise Unsupported(f"the expression `{ast.unparse(node)}` is not modelled")
    return rule(frame, node)


def symbol(operator: ast.AST) -> str:
    if type(operator) not in SYMBOLS:
        raise Invalid(f"Triton has no {type(operator).__name__} operator")
    return SYMBOLS[type(operator)]


def bind(target: ast.expr, value: Value, assign: Callable[[str, Value], None]) -> None:
    if isinstance(target, ast.Name):
        assign(target.id, value)
    elif not isinstance(target, ast.Tuple):
        raise Invalid(f"cannot assign to `{ast.unparse(target)}`")
    elif not isinstance(value, tuple) or len(value) != len(target.elts):
        raise mismatch(f"{len(target.elts)} values to unpack", value)
    else:
        for part, item in zip(target.elts, value, strict=True):
            bind(part, item, assign)


def condition(frame: Frame, value: Value) -> Register | bool:
    """A bool scalar to branch on at run time, or the compile-time answer."""
    b = frame.b
    if isinstance(value, Pointer):
        raise Unsupported("testing a pointer's address is not modelled")
    if isinstance(value, (Register, Unsettled)):
        tile = b.tile(value)
        if any(size != 1 for size in tile.shape):
            raise Invalid(f"a condition must be a scalar, got {describe(tile)}")
        return b.cast(b.reshape(tile, ()), BOOL)
    if not frame.kernel.compile_time and (isinstance(value, (str, tuple, DType)) or constants.is_real(value)):
        raise mismatch("a bool, an integer or None as the condition", value)
    return b.flag(value)


@_rule(ast.Constant)
def _constant(frame: Frame, node: ast.Constant) -> Value:
    return node.value if node.value is None or isinstance(node.value, (int, float, str)) else Foreign(repr(node.value))


@_rule(ast.Name)
def _name(frame: Frame, node: ast.Name) -> Value:
    return frame.lookup(node.id)


@_rule(ast.Tuple, ast.List)
def _tuple(frame: Frame, node: ast.Tuple | ast.List) -> Value:
    return tuple(evaluate(frame, item) for item in node.elts)


@_rule(ast.Slice)
def _slice(frame: Frame, node: ast.Slice) -> Value:
    return slice(*(end and evaluate(frame, end) for end in (node.lower, node.upper, node.step)))


@_rule(ast.Subscript)
def _subscript(frame: Frame, node: ast.Subscript) -> Value:
    return attributes.subscript(frame.b, evaluate(frame, node.value), evaluate(frame, node.slice))


@_rule(ast.Attribute)
def _attribute(frame: Frame, node: ast.Attribute) -> Value:
    path = _global_path(frame, node)
    if path is not None and path in frame.kernel.globals:
        return frame.global_value(path)
    return attributes.attribute(frame.b, evaluate(frame, node.value), node.attr)


def _global_path(frame: Frame, node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute):
        prefix = _global_path(frame, node.value)
        return prefix and f"{prefix}.{node.attr}"
    return node.id if isinstance(node, ast.Name) and node.id not in frame.scope else None


@_rule(ast.NamedExpr)
def _walrus(frame: Frame, node: ast.NamedExpr) -> Value:
    frame.assign(node.target.id, evaluate(frame, node.value))
    return frame.lookup(node.target.id)


@_rule(ast.JoinedStr)
def _formatted(frame: Frame, node: ast.JoinedStr) -> Value:
    """Kernels use these for messages, so the text is not worked out."""
    for part in node.values:
        if isinstance(part, ast.FormattedValue):
            evaluate(frame, part.value)
    return Foreign("the text of a formatted string")


@_rule(ast.ListComp)
def _comprehension(frame: Frame, node: ast.ListComp) -> Value:
    loop, *inner = node.generators
    items = evaluate(frame, loop.iter)
    if inner or not isinstance(items, tuple):
        raise Unsupported("only a comprehension over one tuple is modelled")
    outer, results = dict(frame.scope), []
    for item in items:
        bind(loop.target, item, frame.scope.__setitem__)
        if all(frame.b.flag(evaluate(frame, test)) for test in loop.ifs):
            results.append(evaluate(frame, node.elt))
    if frame.kernel.compile_time:  # Triton lets the variable outlive the comprehension; Python does not.
        frame.scope = outer
    return tuple(results)


@_rule(ast.BinOp)
def _binary(frame: Frame, node: ast.BinOp) -> Value:
    return operators.binary(frame.b, symbol(node.op), evaluate(frame, node.left), evaluate(frame, node.right))


@_rule(ast.UnaryOp)
def _unary(frame: Frame, node: ast.UnaryOp) -> Value:
    return operators.unary(frame.b, symbol(node.op), evaluate(frame, node.operand))


@_rule(ast.Compare)
def _comparison(frame: Frame, node: ast.Compare) -> Value:
    def links() -> Iterator[Value]:
        left = evaluate(frame, node.left)
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            right = evaluate(frame, operand)
            yield _compare(frame, operator, left, right)
            left = right

    if len(node.ops) == 1:
        return next(links())
    if not (frame.b.rules.chained_comparisons or frame.kernel.compile_time):
        raise Invalid("this release of Triton has no chained comparisons")
    return _connect(frame.b, links(), conjunction=True)


def _compare(frame: Frame, operator: ast.cmpop, x: Value, y: Value) -> Value:
    b = frame.b
    if isinstance(operator, (ast.Is, ast.IsNot)):
        return _identical(b, x, y) == isinstance(operator, ast.Is)
    if isinstance(operator, (ast.In, ast.NotIn)) and frame.kernel.compile_time:
        if not isinstance(y, tuple):
            raise Unsupported("`in` is modelled only for tuples and lists")
        return any(b.flag(constants.binary(b, "==", x, item)) for item in y) == isinstance(operator, ast.In)
    return operators.binary(b, symbol(operator), x, y)


def _identical(b: Builder, x: Value, y: Value) -> bool:
    """Python fixes `is` only for singletons."""
    if not (isinstance(x, Foreign) or isinstance(y, Foreign)):
        if x is None or y is None:
            return x is y
        if constants.is_condition(x) or constants.is_condition(y):
            return constants.is_condition(settled(x)) == constants.is_condition(settled(y)) and b.flag(x) == b.flag(y)
        if isinstance(x, (DType, Builtin)) or isinstance(y, (DType, Builtin)):
            return bool(x == y)
    raise Unsupported(f"`is` on {describe(x)} and {describe(y)} is not modelled")


@_rule(ast.BoolOp)
def _boolean(frame: Frame, node: ast.BoolOp) -> Value:
    return _connect(frame.b, (evaluate(frame, v) for v in node.values), conjunction=isinstance(node.op, ast.And))


def _connect(b: Builder, operands: Iterable[Value], conjunction: bool) -> Value:
    """Constexprs short-circuit. Runtime operands are all evaluated, and combine lane by lane."""
    tiles: list[Register] = []
    guard, effects, value = None, 0, None
    for value in operands:
        if isinstance(value, Unsettled) and guard is None:
            guard, effects = value, b.effects
        if isinstance(value, (Register, Unsettled)):
            tiles.append(b.tile(value))
        elif isinstance(value, RUNTIME):
            raise Unsupported("testing a pointer's address is not modelled")
        elif b.flag(value) != conjunction:
            tiles.clear()
            break
    if guard is not None:
        # As a constexpr, it could skip the later operands, or be the result in place of them.
        all_bools = all(tile.dtype == BOOL and not tile.shape for tile in tiles)
        if b.effects != effects or not all_bools or not (constants.is_condition(value) or b.tile(value) in tiles):
            raise guard.split()
    if not tiles:
        return value
    if len(tiles) > 1 and any(tile.dtype != BOOL for tile in tiles):
        raise Invalid("`and` and `or` need bool operands at run time")
    result = reduce(lambda x, y: b.map(Primitive.AND if conjunction else Primitive.OR, x, y), tiles)
    return result if guard is None else Unsettled(result, guard.condition)


@contextmanager
def guarded_by(test: Value) -> Iterator[None]:
    """Where a test is a constexpr, only one arm has to compile."""
    try:
        yield
    except Invalid:
        if isinstance(test, Unsettled):
            raise test.split() from None
        raise


@_rule(ast.IfExp)
def _ternary(frame: Frame, node: ast.IfExp) -> Value:
    b, test = frame.b, evaluate(frame, node.test)
    chosen = condition(frame, test)
    if isinstance(chosen, bool):
        return evaluate(frame, node.body if chosen else node.orelse)
    blocks, values, all_runtime, scope = [], [], True, dict(frame.scope)
    merges: list[Merge] = []
    with guarded_by(test):
        for arm in (node.body, node.orelse):
            with b.block() as block:
                value = evaluate(frame, arm)
                all_runtime &= isinstance(value, RUNTIME)
                values.append(value if isinstance(value, Pointer) else b.tile(value))
            blocks.append(tuple(block))
        result = merge(b, "a conditional expression", values[0], values[1], merges)
    if frame.scope != scope:
        raise Unsupported("an assignment inside a runtime conditional expression is not modelled")
    b.statements.append(Branch(chosen, blocks[0], blocks[1], tuple(merges), b.location))
    if all_runtime or not isinstance(test, Unsettled):
        return result
    return Unsettled(result, test.condition)


def merge(b: Builder, what: str, then: Value, otherwise: Value, merges: list[Merge]) -> Value:
    """The value after a branch. Adds the merges that define it to `merges`."""
    require_alike(what, then, otherwise)
    results = []
    for left, right in zip(registers(then), registers(otherwise), strict=True):
        results.append(left if left is right else b.copy_of(left, right))
        if left is not right:
            merges.append(Merge(results[-1], left, right))
    return with_registers(then, iter(results))


@_rule(ast.Call)
def _call(frame: Frame, node: ast.Call) -> Value:
    function = evaluate(frame, node.func)
    if frame.kernel.compile_time and isinstance(function, Builtin) and not table.is_compile_time(function.name):
        raise Invalid(f"a constexpr function cannot call `{function.name}`")
    if not frame.kernel.compile_time and isinstance(function, Builtin) and function.name in _PLAIN_PYTHON_ONLY:
        raise Invalid(f"`{function.name}` is not one of the builtins that a jit function can call")
    return call(frame.b, function, *arguments(frame, node))


def arguments(frame: Frame, node: ast.Call) -> tuple[list[Value], dict[str, Value]]:
    """Triton evaluates the keywords first."""
    keywords = {}
    for keyword in node.keywords:
        if keyword.arg is None:
            raise Unsupported("`**` in a call is not modelled")
        keywords[keyword.arg] = evaluate(frame, keyword.value)
    positional: list[Value] = []
    for argument in node.args:
        if not isinstance(argument, ast.Starred):
            positional.append(evaluate(frame, argument))
        elif isinstance(items := evaluate(frame, argument.value), tuple):
            positional.extend(items)
        else:
            raise mismatch("a tuple after `*`", items)
    return positional, keywords


def call(b: Builder, function: Value, positional: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
    match function:
        case Builtin():
            return table.call(b, function.name, positional, keywords)
        case Method():
            return table.call(b, function.function.name, [function.receiver, *positional], keywords)
        case Function():
            return b.inline(b, function, positional, keywords)
    raise mismatch("a function", function)
