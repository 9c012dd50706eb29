"""An answer that sets `tl.tanh = own_function` gets a global of its own for it, and leaves Triton as it is."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from itertools import count

import triton.language as tl

from formalera.gate.screen import scopes
from formalera.gate.screen.source import RolloutSource, binds, named, parse

_REPLACEABLE = ("sigmoid", "softmax")  # Triton has these, and its own code does not call them by this module.


def _addition(statement: ast.stmt) -> tuple[ast.Attribute, ast.expr | None] | None:
    """The target of `tl.name = function`, and the test around it if that is `not hasattr(tl, "name")`."""
    match statement:
        case ast.Assign([ast.Attribute(ast.Name("tl"), name) as target], ast.Name()):
            is_free = name in _REPLACEABLE or not (name.startswith("_") or hasattr(tl, name))
            return (target, None) if is_free else None
        case ast.If(test, [*definitions, ast.Assign() as last], []) if found := _addition(last):
            is_guard = ast.unparse(test) == f"not hasattr(tl, {found[0].attr!r})"
            is_plain = all(isinstance(part, ast.FunctionDef) for part in definitions)
            return (found[0], test) if is_guard and is_plain else None
    return None


def _uses(tree: ast.Module, guards: list[ast.expr]) -> list[ast.Attribute] | None:
    """Of members of `tl`. None if the language can be reached in any other way, which would not be renamed."""
    nodes = [*ast.walk(tree)]
    uses = [node for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "tl"]
    mentions = sum(isinstance(node, ast.Name) and node.id == "tl" for node in nodes)
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    aliases = [
        node for node in nodes if isinstance(node, ast.alias) and (binds(node) == "tl" or "language" in node.name)
    ]
    is_plain = all((alias.name, alias.asname) == ("triton.language", "tl") for alias in aliases)
    is_plain &= not any(text.startswith("from triton.language import") for text in imports)
    is_plain &= not any(isinstance(node, ast.Attribute) and node.attr == "language" for node in nodes)
    is_plain &= "tl" not in scopes.rebound(tree) and mentions == len(uses) + len(guards)
    return uses if aliases and is_plain and all(use.lineno == use.end_lineno for use in uses) else None


def _spellings(name: str) -> Iterator[str]:
    return (f"tl_{name}{number or ''}" for number in count())


def without_additions(source: RolloutSource) -> RolloutSource:
    """Triton compiles a kernel from its text, so that is what changes. Every line keeps its number."""
    tree = source.tree
    additions = [*filter(None, map(_addition, tree.body))]
    if not additions or (uses := _uses(tree, [test for _, test in additions if test])) is None:
        return source
    taken = {*named(tree), *map(binds, ast.walk(tree))}
    # Under its test, one that Triton has is never set.
    made = {target.attr for target, test in additions if not (test and hasattr(tl, target.attr))}
    if len({target.attr for target, _ in additions}) < len(additions):
        return source
    names = dict[str, str]()
    for name in sorted(target.attr for target, _ in additions):
        taken.add(names.setdefault(name, next(new for new in _spellings(name) if new not in taken)))
    renamed = {use for use in uses if use.attr in made} | {target for target, _ in additions}
    if any(node in renamed and isinstance(node.ctx, ast.Load) for node in scopes.own_nodes(tree.body)):
        return source  # It may be read before it is set.
    lines = source.text.encode().split(b"\n")  # A column counts bytes.
    for use in sorted(renamed, key=lambda use: -use.col_offset):
        line = lines[use.lineno - 1]
        lines[use.lineno - 1] = line[: use.col_offset] + names[use.attr].encode() + line[use.end_col_offset :]
    return RolloutSource(text := b"\n".join(lines).decode(), parse(text))
