"""Counters that reach no output: nothing reads one but its own update and a message.

Such a counter is traced as standing still, so it is no state.
"""

from __future__ import annotations

import ast
import io
from collections.abc import Iterator, Sequence

from formalera.gate.screen import allowed
from formalera.gate.screen.scopes import SHARING, rebound, statements
from formalera.gate.screen.source import binds, dotted

_LEVELS = ("debug", "info", "warning", "error")
_TABLES = ("defaultdict", "Counter")
# `print` takes any object for a stream.
_READ_BY_LIBRARIES = allowed.ATTRIBUTES.union(allowed.LIBRARY_ATTRIBUTES, dir(io.TextIOBase)) - {"count"}


def key_of(node: ast.AST) -> str | None:
    """A variable's name, or an attribute's after a dot. An entry of a table goes by the table."""
    match node.value if isinstance(node, ast.Subscript) else node:
        case ast.Name(name):
            return name
        case ast.Attribute(_, name):
            return f".{name}"
    return None


def update_of(statement: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The place that it reads, and the step that it adds there. The place can be evaluated twice."""
    match statement:
        case ast.AugAssign(place, ast.Add() | ast.Sub(), step):
            pass
        case ast.Assign([target], ast.BinOp(place, ast.Add(), step)) if _is_same(target, place):
            pass
        case _:
            return None
    match place.value if isinstance(place, ast.Subscript) else place:
        case ast.Name() | ast.Attribute(ast.Name()):
            is_plain = not isinstance(place, ast.Subscript) or isinstance(place.slice, ast.Name | ast.Constant)
            return (place, step) if is_plain else None
    return None


def _is_same(a: ast.expr, b: ast.expr) -> bool:
    return key_of(a) is not None and key_of(a) == key_of(b) and ast.unparse(a) == ast.unparse(b)


def _sinks(tree: ast.Module) -> set[str]:
    """The callees that are sure to do nothing but show their arguments."""
    bindings = [name for node in ast.walk(tree) if (name := binds(node))]
    aliases = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)}
    logs = {"logging"} - rebound(tree) - aliases
    for statement in tree.body if logs else ():
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(callee)) if dotted(callee) == "logging.getLogger":
                logs |= {name} if bindings.count(name) == 1 else set()
    return ({"print"} - {*bindings}) | {f"{log}.{level}" for log in logs for level in _LEVELS}


def _shown(statement: ast.AST, sinks: set[str]) -> list[ast.expr] | None:
    """The values in a message, if the statement is one."""
    match statement:
        case ast.Expr(ast.Call(callee, arguments, [])) if dotted(callee) in sinks:
            parts = (part for each in arguments for part in (each.values if type(each) is ast.JoinedStr else [each]))
            return [p.value if isinstance(p, ast.FormattedValue) and not p.format_spec else p for p in parts]
    return None


def _operands(test: ast.expr) -> Iterator[ast.expr]:
    """Of a test that cannot raise on integers."""
    match test:
        case ast.Compare(left, [ast.Eq() | ast.NotEq() | ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]):
            yield from (*_operands(left), *_operands(right))
        case ast.BinOp(left, ast.Mod(), ast.Constant(int(period))) if period:
            yield from _operands(left)
        case ast.Constant(int()):
            pass
        case _:
            yield test


def _idle_reads(block: Sequence[ast.AST], sinks: set[str]) -> Iterator[ast.expr]:
    counted: list[ast.expr] = []
    for statement in block:
        if update := update_of(statement):
            counted.append(update[0])
            yield from (update[0], *getattr(statement, "targets", ()))
        yield from _shown(statement, sinks) or ()
        # Only one side of the branch is traced, so neither may do anything, not even raise.
        if isinstance(statement, ast.If) and not statement.orelse:
            messages = [_shown(inner, sinks) for inner in statement.body]
            values = [value for message in messages for value in message or () if not isinstance(value, ast.Constant)]
            tested = [*_operands(statement.test)]
            if None not in messages and all(any(_is_same(v, c) for c in counted) for v in (*values, *tested)):
                yield from tested


def _uncalled(tree: ast.Module) -> Iterator[ast.FunctionDef]:
    """A module's methods that neither the code nor torch names, such as a counter's getter."""
    if rebound(tree) & {"property", "nn", "torch"}:
        return
    names = {getattr(node, field, None) for node in ast.walk(tree) for field in ("attr", "id")}
    names |= {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)} | _READ_BY_LIBRARIES
    for kind in (node for node in tree.body if isinstance(node, ast.ClassDef) and not node.decorator_list):
        is_module = [dotted(base).removeprefix("torch.") for base in kind.bases] == ["nn.Module"]
        for method in (node for node in kind.body if is_module and isinstance(node, ast.FunctionDef)):
            is_plain = all(dotted(mark) == "property" for mark in method.decorator_list)
            yield from [method] if is_plain and method.name not in names and method.name[0] != "_" else []


def _is_fresh_table(key: str, tree: ast.Module) -> bool:
    """Whether it is bound just once, to a table that has no other name."""
    name, nodes = key.removeprefix("."), [*ast.walk(tree)]
    stores = [n for n in nodes if binds(n) == name or (getattr(n, "attr", "") == name and type(n.ctx) is ast.Store)]  # type: ignore[attr-defined]
    imported = {n.name for n in nodes if isinstance(n, ast.alias) and not n.asname} - rebound(tree)
    for statement in (node for node in nodes if isinstance(node, ast.Assign) and node.targets == stores):
        callee = dotted(getattr(statement.value, "func", statement))
        is_made = callee.rpartition(".")[2] in _TABLES and callee.partition(".")[0] in imported
        return len(stores) == 1 and (is_made or isinstance(statement.value, ast.Dict | ast.List))
    return False


def counters(tree: ast.Module) -> frozenset[str]:
    """Their keys. Names count across scopes and attributes across owners, which errs towards too few."""
    inner = [*_inside(tree.body)]
    shared = {name for statement in inner if isinstance(statement, SHARING) for name in statement.names}
    places = [u[0] for u in map(update_of, inner) if u and (not isinstance(u[0], ast.Name) or u[0].id in shared)]
    if not places:
        return frozenset()
    nodes, sinks = [*ast.walk(tree)], _sinks(tree)
    blocks = (block for node in nodes for _, block in ast.iter_fields(node) if isinstance(block, list))
    idle: set[ast.AST] = {read for block in blocks for read in _idle_reads(block, sinks)}
    idle |= {node for method in _uncalled(tree) for part in method.body for node in ast.walk(part)}
    idle |= {read.value for read in idle if isinstance(read, ast.Subscript)}
    # An augmented assignment reads its target.
    reads = [n.target if isinstance(n, ast.AugAssign) else n for n in nodes if _may_read(n)]
    used = {key_of(node) for node in reads if node not in idle}
    used |= {f".{n.args[1].value}" for n in nodes if _is_lookup(n)} | {f".{name}" for name in _READ_BY_LIBRARIES}  # type: ignore[attr-defined]
    # In a class's body, a plain name may be the class's attribute.
    used |= {f".{key_of(n)}" for kind in nodes if isinstance(kind, ast.ClassDef) for n in _reads_as_it_loads(kind)}
    tables = {key_of(place) for place in places if isinstance(place, ast.Subscript)}
    # Python gives a private name a second spelling, as `_Norm__calls`.
    keys = {key for place in places if (key := key_of(place)) and key not in used and "__" not in key}
    return frozenset(key for key in keys if key not in tables or _is_fresh_table(key, tree))


def _inside(body: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """The statements of all host code, at any depth."""
    for statement in statements(body):
        yield statement
        if isinstance(statement, ast.ClassDef) or (type(statement) is ast.FunctionDef and not _is_kernel(statement)):
            yield from _inside(statement.body)


def _is_kernel(function: ast.FunctionDef) -> bool:
    return any(dotted(getattr(mark, "func", mark)).endswith("jit") for mark in function.decorator_list)


def _reads_as_it_loads(node: ast.AST) -> Iterator[ast.AST]:
    inside = node.body if isinstance(node, ast.FunctionDef) else []
    yield from [node.target if isinstance(node, ast.AugAssign) else node] if _may_read(node) else []
    for part in (part for part in ast.iter_child_nodes(node) if part not in inside):
        yield from _reads_as_it_loads(part)


def _may_read(node: ast.AST) -> bool:
    return isinstance(node, ast.AugAssign) or isinstance(getattr(node, "ctx", None), ast.Load)


def _is_lookup(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(), *_]):
            return True
    return False
