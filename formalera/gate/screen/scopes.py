"""Which names a piece of code binds, and which globals it uses."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from formalera.gate.screen.source import binds

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SHARING = (ast.Global, ast.Nonlocal)
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef, *COMPREHENSIONS)
_LEAVES = (ast.Name, ast.Constant)


def own_nodes(roots: Iterable[ast.AST], skipped: tuple[type, ...] = _LEAVES) -> list[ast.AST]:
    """Those that are not inside a further scope, in the order of the text."""
    found, pending = [], [*roots][::-1]
    while pending:
        found.append(node := pending.pop())
        if not isinstance(node, _SCOPES) and not isinstance(node, skipped):
            pending += [*ast.iter_child_nodes(node)][::-1]
    return found


def statements(roots: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for node in own_nodes(roots, (ast.expr,)) if isinstance(node, ast.stmt)]


def stored(roots: Iterable[ast.AST]) -> set[str]:
    nodes = own_nodes(roots)
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return names - {name for node in nodes if isinstance(node, SHARING) for name in node.names}


def body_of(node: ast.FunctionDef | ast.Lambda) -> list[ast.AST]:
    return [node.body] if isinstance(node, ast.Lambda) else [*node.body]


def locals_of(node: ast.FunctionDef | ast.Lambda) -> set[str]:
    formal = node.args
    parameters = filter(None, (*formal.posonlyargs, *formal.args, *formal.kwonlyargs, formal.vararg, formal.kwarg))
    return {parameter.arg for parameter in parameters} | stored(body_of(node))


def assigned(statement: ast.stmt) -> set[str]:
    """The globals that a statement at the top binds. `:=` binds past a comprehension."""
    walrus = {node.target.id for node in ast.walk(statement) if isinstance(node, ast.NamedExpr)}
    return {*filter(None, map(binds, own_nodes([statement]))), *walrus}


def free(roots: Iterable[ast.AST]) -> set[str]:
    """The names that this code takes from the scope around it. A class's own count too."""
    found = set[str]()
    for node in own_nodes(roots):
        match node:
            case ast.Name(name):
                found.add(name)
            case ast.FunctionDef() | ast.Lambda():
                body = body_of(node)
                found |= free(part for part in ast.iter_child_nodes(node) if part not in body)
                found |= free(body) - locals_of(node)
            case ast.ClassDef():
                found |= free(ast.iter_child_nodes(node))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                found |= free(ast.iter_child_nodes(node)) - stored(loop.target for loop in node.generators)
                found |= free([node.generators[0].iter])
        # A function inside another may name a global that the outer one hides.
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.update(*(inner.names for inner in ast.walk(node) if isinstance(inner, ast.Global)))
    return found


def rebound(tree: ast.AST) -> set[str]:
    """The names that anything but an import binds, in any scope."""
    return {name for node in ast.walk(tree) if not isinstance(node, ast.alias) and (name := binds(node))}
