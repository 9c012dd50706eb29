"""Drops an answer's own tests, which use the clock and exit. Only what does nothing as the code loads may go."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Sequence

from formalera.domains.core.graphs import reachable
from formalera.gate.screen.entries import WantedEntry, entry_of, uses_of
from formalera.gate.screen.source import DEFINITIONS, IMPORTS, RolloutSource, binds, bound, dotted, named

_SCRIPT_TESTS = ("__name__ == '__main__'", "'__main__' == __name__")
# What a dropped definition may call in its decorators and defaults.
_INERT = re.compile(
    r"(pytest|unittest|triton\.testing)\..*|torch\.(no_grad|inference_mode)|(class|static)method|range|list"
)
# An import of one of these may go if it is not used. Any other stays, since it may fail.
_TOOLS = re.compile(r"(pytest|matplotlib|torch\.utils\.(cpp_extension|benchmark)|(torch|triton|numpy)\.testing)(\..*)?")
_SCREENED = ("__future__", "math", "typing")


def _is_script(test: ast.expr) -> bool:
    first = test.values[0] if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else test
    return ast.unparse(first) in _SCRIPT_TESTS


def _is_inert(statement: ast.stmt, own: set[str]) -> bool:
    """Whether running it only binds its name. `own` are the names behind which the rollout's code may stand."""
    header: list[ast.AST]
    match statement:
        case ast.Pass() | ast.Expr(ast.Constant()):
            return True
        case ast.FunctionDef(args=formal, decorator_list=marks, returns=returns):
            header = [formal, *marks, *filter(None, [returns])]
        case ast.ClassDef(bases=bases, keywords=[], body=body, decorator_list=marks):
            if not all(_is_inert(part, own) for part in body):
                return False
            header = [*bases, *marks]
        case _:
            return False
    nodes = [node for part in header for node in ast.walk(part)]
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    called += [mark for mark in marks if not isinstance(mark, ast.Call)]
    is_binding = any(isinstance(node, ast.NamedExpr) for node in nodes)
    return not (is_binding or own & named(*header)) and all(_INERT.fullmatch(dotted(callee)) for callee in called)


def _is_tool(module: str) -> bool:
    return bool(_TOOLS.fullmatch(module)) or module in (*sys.stdlib_module_names, "collections.abc")


def _imports(statement: ast.Import | ast.ImportFrom, live: set[str]) -> Iterator[ast.stmt]:
    home = "." * statement.level + (statement.module or "") if isinstance(statement, ast.ImportFrom) else None
    statement.names = [
        alias
        for alias in statement.names
        if binds(alias) in live or alias.name == "*" or home in _SCREENED or not _is_tool(home or alias.name)
    ]
    yield from [statement] if statement.names else []


def _own_names(body: Sequence[ast.stmt]) -> set[str]:
    return {name for statement in body if not isinstance(statement, IMPORTS) for name in bound(statement)}


def lasting(body: Sequence[ast.stmt], entry: str) -> list[str]:
    """The entry's global, and the definitions that may run code as they load."""
    own = _own_names(body)
    return [entry.partition(".")[0], *(s.name for s in body if isinstance(s, DEFINITIONS) and not _is_inert(s, own))]


def trimmed(source: RolloutSource, wanted: WantedEntry) -> tuple[RolloutSource, str]:
    """The code without its script part or the definitions that nothing names, and the entry's name."""
    body = [
        kept
        for statement in source.tree.body
        for kept in (statement.orelse if isinstance(statement, ast.If) and _is_script(statement.test) else [statement])
    ]
    uses = uses_of(body)
    entry = entry_of(body, uses, wanted)
    own = _own_names(body)
    shared = (node.names for node in ast.walk(source.tree) if isinstance(node, ast.Global))
    own.update(*shared if "global" in source.text else ())
    optional = [isinstance(s, IMPORTS) or (isinstance(s, DEFINITIONS) and _is_inert(s, own)) for s in body]
    running = [statement for statement, may_go in zip(body, optional, strict=True) if not may_go]
    live = reachable([entry.partition(".")[0], *named(*running), *(n for s in running for n in bound(s))], uses)
    kept: list[ast.stmt] = []
    for statement in body:
        if isinstance(statement, IMPORTS):
            kept += _imports(statement, live)
        elif not isinstance(statement, DEFINITIONS) or statement.name in live:
            kept.append(statement)
    return RolloutSource(source.text, ast.Module(kept, [])), entry
