"""Reads a `for` statement, to tell whether one pass through its body can stand for every pass."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

_PLAIN_STATEMENTS = (ast.Assign, ast.AugAssign, ast.Expr, ast.If, ast.For, ast.Pass)


@dataclass(frozen=True, slots=True)
class LoopBody:
    carried: tuple[str, ...]  # Names that it assigns, and may read before it does.
    collecting: tuple[str, ...]  # Lists that it appends to once, and that go only to `stack` or `cat`.
    others: tuple[str, ...]  # Names that it only reads.


def _within(node: ast.AST, kinds: Any) -> list[Any]:
    return [part for part in ast.walk(node) if isinstance(part, kinds)]


def _names(node: ast.AST, context: type[ast.expr_context] = ast.expr_context) -> list[str]:
    return [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]


def _loop_at(frame: FrameType) -> tuple[ast.FunctionDef, ast.For] | None:
    """The statement whose `range(...)` the frame is calling."""
    line, _, column, _ = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    for function in (n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef) and n.name == frame.f_code.co_name):
        for loop in _within(function, ast.For):
            if isinstance(loop.iter, ast.Call) and (loop.iter.lineno, loop.iter.col_offset) == (line, column):
                return (function, loop) if isinstance(loop.iter.func, ast.Name) else None
    return None


def _appended_to(statement: ast.stmt) -> Iterator[str]:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
            yield name


def _is_only_joined(function: ast.FunctionDef, name: str) -> bool:
    """So the list's length and order are never looked at."""
    uses = 0
    for node in ast.walk(function):
        match node:
            case (
                ast.Assign([ast.Name(found)], ast.List())
                | ast.Call(ast.Attribute(ast.Name(found), "append"))
                | ast.Call(ast.Attribute(ast.Name("torch"), "stack" | "cat"), [ast.Name(found), *_])
            ):
                uses += found == name
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = zip(targets, values, strict=False)
                uses += sum(isinstance(value, ast.List) and ast.unparse(target) == name for target, value in pairs)
    return uses == _names(function).count(name)


def _free_in(closure: ast.FunctionDef | ast.Lambda) -> set[str]:
    own = {argument.arg for argument in _within(closure.args, ast.arg)}
    return set(_names(closure, ast.Load)) - own


def body_at(frame: FrameType) -> LoopBody | None:
    """None if the body can leave early, or change anything but local names, tensors and those lists."""
    found = _loop_at(frame)
    if found is None or not isinstance(found[1].target, ast.Name) or found[1].orelse:
        return None
    function, loop = found
    for node in ast.walk(loop):
        leaves = isinstance(node, ast.stmt) and not isinstance(node, _PLAIN_STATEMENTS)
        sets_attribute = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if leaves or sets_attribute or isinstance(node, ast.Yield | ast.YieldFrom):
            return None
    if _within(function, ast.Global | ast.Nonlocal):
        return None
    collecting = [name for statement in loop.body for name in _appended_to(statement)]
    if not all(_names(loop).count(name) == 1 and _is_only_joined(function, name) for name in collecting):
        return None
    nested = (n for n in ast.walk(function) if isinstance(n, ast.FunctionDef | ast.Lambda) and n is not function)
    if not set(_names(loop, ast.Store)).isdisjoint(name for closure in nested for name in _free_in(closure)):
        return None
    bound = {name for n in _within(function, ast.Assign) for target in n.targets for name in _names(target, ast.Store)}
    bound |= {argument.arg for argument in _within(function.args, ast.arg)}
    defined, incoming = {*_names(loop.target), *collecting}, dict[str, None]()
    for statement in loop.body:
        local = {name for n in _within(statement, ast.For | ast.comprehension) for name in _names(n.target)}
        updated = [name for n in _within(statement, ast.AugAssign) for name in _names(n.target)]
        read = (*_names(statement, ast.Load), *updated)
        incoming.update((name, None) for name in read if name not in defined | (local - bound))
        defined.update(_names(statement, ast.Store) if isinstance(statement, ast.Assign) else ())
    assigned = set(_names(loop, ast.Store))
    carried = tuple(name for name in incoming if name in assigned)
    return LoopBody(carried, tuple(collecting), tuple(name for name in incoming if name not in assigned))
