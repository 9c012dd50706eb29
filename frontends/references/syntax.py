"""Reads a `for` statement or a list comprehension, to tell whether one pass through it can stand for every pass."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from opcode import opmap
from types import FrameType
from typing import Any

_PLAIN_STATEMENTS = (ast.Assign, ast.AugAssign, ast.Expr, ast.If, ast.For, ast.Pass, ast.Continue, ast.Assert)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_Span = tuple[int | None, int | None, int | None, int | None]


@dataclass(frozen=True, slots=True)
class LoopBody:
    carried: tuple[str, ...] = ()  # Names that it assigns, and may read before it does.
    collecting: tuple[str, ...] = ()  # Lists that it only appends to, and that go only to `stack` or `cat`.
    others: tuple[str, ...] = ()  # Names that it only reads.
    lasting: frozenset[str] = frozenset()  # Other names that it assigns, and that may be read after it.
    is_comprehension: bool = False  # Its list goes only to `stack` or `cat`.


def _within(node: ast.AST, kinds: Any) -> list[Any]:
    return [part for part in ast.walk(node) if isinstance(part, kinds)]


def _names(node: ast.AST, context: type[ast.expr_context] = ast.expr_context) -> list[str]:
    return [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]


def _span(node: ast.stmt | ast.expr) -> _Span:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _is_at(loop: ast.For | ast.ListComp, span: _Span, *, is_call: bool) -> bool:
    """Releases of Python place the start of an iteration at the loop, or at what it goes through."""
    source = loop.iter if isinstance(loop, ast.For) else loop.generators[0].iter
    if is_call:
        return isinstance(source, ast.Call) and isinstance(source.func, ast.Name) and _span(source) == span
    return not isinstance(source, _COMPREHENSIONS) and span in (_span(loop), _span(source))


def _is_join(node: ast.AST) -> ast.expr | None:
    """The list that it joins, if it is a call of `stack` or `cat`."""
    match node:
        case ast.Call(ast.Attribute(ast.Name("torch"), "stack" | "cat" | "concat"), [joined, *_]):
            return joined
    return None


def _appends(node: ast.AST) -> Iterator[str]:
    """The list of each `append` statement, other than those of inner loops."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
            yield name
        case ast.If(_, body, orelse):
            yield from (name for statement in (*body, *orelse) for name in _appends(statement))


def _is_only_joined(function: ast.FunctionDef, name: str) -> bool:
    """So the list's length and order are never looked at. A list from outside has other readers."""
    if name not in _names(function, ast.Store) or any(formal.arg == name for formal in _within(function, ast.arg)):
        return False
    uses = 0
    for node in ast.walk(function):
        match _is_join(node) or node:
            case ast.Assign([ast.Name(found)], ast.List() | ast.ListComp()) | ast.Call(
                ast.Attribute(ast.Name(found), "append")
            ):
                uses += found == name
            case ast.Name(found) if _is_join(node):
                uses += found == name
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs = zip(targets, values, strict=False)
                uses += sum(isinstance(value, ast.List) and ast.unparse(target) == name for target, value in pairs)
    return uses == _names(function).count(name)


def _free_in(closure: ast.FunctionDef | ast.Lambda) -> set[str]:
    own = {argument.arg for argument in _within(closure.args, ast.arg)}
    return set(_names(closure, ast.Load)) - own


def _read_by(node: ast.AST) -> Iterator[str]:
    """The names that it reads from outside itself."""
    if isinstance(node, _COMPREHENSIONS):
        own = {name for generator in node.generators for name in _names(generator.target)}
        yield from _read_by(node.generators[0].iter)
        yield from (name for name in _names(node, ast.Load) if name not in own)
    elif isinstance(node, ast.Name):
        yield from [node.id] if isinstance(node.ctx, ast.Load) else []
    else:
        yield from _names(node.target) if isinstance(node, ast.AugAssign) else ()
        yield from (name for child in ast.iter_child_nodes(node) for name in _read_by(child))


def _flow(block: Sequence[ast.stmt], defined: Set[str], incoming: dict[str, None]) -> Set[str] | None:
    """Notes the names that the block may read before it assigns them. Gives those that it has surely assigned at its
    end, or None if it never gets there.
    """
    for statement in block:
        head = statement.test if isinstance(statement, ast.If) else getattr(statement, "iter", statement)
        incoming.update((name, None) for name in _read_by(head) if name not in defined)
        match statement:
            case ast.Continue():
                return None
            case ast.Assign(targets):
                plain = (target for target in targets if not _within(target, ast.NamedExpr | ast.comprehension))
                defined = defined | {name for target in plain for name in _names(target, ast.Store)}
            case ast.For(target, _, body, orelse):
                incoming.update((name, None) for name in _read_by(target) if name not in defined)
                _flow(body, defined | {*_names(target, ast.Store)}, incoming)
                _flow(orelse, defined, incoming)
            case ast.If(_, body, orelse):
                ends = [end for arm in (body, orelse) if (end := _flow(arm, defined, incoming)) is not None]
                if not ends:
                    return None
                defined = ends[0] & ends[-1]
    return defined


def _read_after(node: ast.AST, loop: ast.For) -> dict[str, None]:
    """The names whose values from the end of `loop`, which is inside `node`, the rest of `node` may read."""
    incoming: dict[str, None] = {}
    if not isinstance(node, ast.FunctionDef | ast.If | ast.For | ast.With):
        return dict.fromkeys(_read_by(node))
    for block in node.body, getattr(node, "orelse", []):
        for number, statement in enumerate(block):
            if loop in ast.walk(statement):
                incoming |= {} if statement is loop else _read_after(statement, loop)
                _flow(block[number + 1 :], set(), incoming)
    if isinstance(node, ast.For):
        _flow(node.body, {*_names(node.target, ast.Store)}, incoming)
        _flow(node.orelse, set(), incoming)
    return incoming


def _of_comprehension(function: ast.FunctionDef, loop: ast.ListComp) -> LoopBody | None:
    named = (n.targets[0] for n in _within(function, ast.Assign) if n.value is loop and len(n.targets) == 1)
    is_joined = any(_is_join(node) is loop for node in ast.walk(function)) or any(
        isinstance(name, ast.Name) and _is_only_joined(function, name.id) for name in named
    )
    if not is_joined or len(loop.generators) > 1 or loop.generators[0].ifs or _within(loop, ast.NamedExpr):
        return None
    own = _names(loop.generators[0].target)
    return LoopBody(others=tuple(name for name in _read_by(loop.elt) if name not in own), is_comprehension=True)


def _of_statement(function: ast.FunctionDef, loop: ast.For) -> LoopBody | None:
    if loop.orelse or _names(loop.target, ast.Load):
        return None
    for node in ast.walk(loop):
        leaves = isinstance(node, ast.stmt) and not isinstance(node, _PLAIN_STATEMENTS)
        sets_attribute = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if leaves or sets_attribute or isinstance(node, ast.Yield | ast.YieldFrom):
            return None
    appends = [name for statement in loop.body for name in _appends(statement)]
    collecting = dict.fromkeys(appends)
    if not all(_names(loop).count(n) == appends.count(n) and _is_only_joined(function, n) for n in collecting):
        return None
    assigned = set(_names(loop, ast.Store))
    nested = (n for n in ast.walk(function) if isinstance(n, ast.FunctionDef | ast.Lambda) and n is not function)
    if not assigned.isdisjoint(name for closure in nested for name in _free_in(closure)):
        return None
    incoming: dict[str, None] = {}
    _flow(loop.body, {*_names(loop.target), *collecting}, incoming)
    carried = tuple(name for name in incoming if name in assigned)
    others = tuple(name for name in incoming if name not in assigned)
    lazy = (n for n in _within(function, ast.GeneratorExp) if n not in ast.walk(loop))  # Each may run at any time.
    later = {*_read_after(function, loop), *(name for generator in lazy for name in _read_by(generator))}
    lasting = frozenset(assigned.intersection(later).difference(carried))
    return LoopBody(carried, tuple(collecting), others, lasting)


@lru_cache(maxsize=64)
def _body(source: str, name: str, span: _Span, *, is_call: bool) -> LoopBody | None:
    for function in (n for n in _within(ast.parse(source), ast.FunctionDef) if n.name == name):
        for loop in _within(function, ast.For | ast.ListComp):
            if _is_at(loop, span, is_call=is_call) and not _within(function, ast.Global | ast.Nonlocal):
                return (_of_statement if isinstance(loop, ast.For) else _of_comprehension)(function, loop)
    return None


def body_at(frame: FrameType, *, is_call: bool) -> LoopBody | None:
    """Of the loop whose `range(...)` the frame is calling, or else that it is starting.

    None if the body can leave early, or change anything but local names, tensors and those lists.
    """
    code = frame.f_code
    if not is_call and code.co_code[frame.f_lasti] != opmap["GET_ITER"]:
        return None
    span = next(islice(code.co_positions(), frame.f_lasti // 2, None))
    return _body("".join(linecache.getlines(code.co_filename)), code.co_name, span, is_call=is_call)
