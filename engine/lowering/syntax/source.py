"""A kernel's syntax tree, with what is asked of it often."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath

from formalera.domains.core.primitives import Location
from formalera.engine.ir.errors import Invalid


@dataclass(frozen=True, slots=True)
class KernelSource:
    definition: ast.FunctionDef
    locations: Mapping[ast.stmt, Location]
    assigned: Mapping[ast.stmt, tuple[str, ...]]  # For each loop, the names that its body may bind.
    is_library: bool  # Triton's own code, for which reports give the caller's line.


@lru_cache(maxsize=512)
def parse(text: str, file: str, line: int) -> KernelSource:
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError) as error:
        raise Invalid(f"the source does not parse: {error}", Location(file, line)) from None
    if len(statements) != 1 or not isinstance(statements[0], ast.FunctionDef):
        raise Invalid("the source is not one function definition", Location(file, line))
    definition, lines = statements[0], text.encode().splitlines()
    nodes = [node for node in ast.walk(definition) if isinstance(node, ast.stmt)]
    return KernelSource(
        definition,
        {node: Location(file, line + node.lineno - definition.lineno, _one_line(node, lines)) for node in nodes},
        {node: _assigned(node) for node in nodes if isinstance(node, (ast.For, ast.While))},
        is_library="/triton/language/" in PurePath(file).as_posix(),
    )


def _one_line(node: ast.stmt, lines: list[bytes]) -> str:
    """A simple statement, or the header of a compound one."""
    match node:
        case ast.FunctionDef():
            return f"def {node.name}(...):"
        case ast.For():
            return f"for {_text(node.target, lines)} in {_text(node.iter, lines)}:"
        case ast.If() | ast.While():
            return f"{'if' if isinstance(node, ast.If) else 'while'} {_text(node.test, lines)}:"
    return _text(node, lines)


def _text(node: ast.stmt | ast.expr, lines: list[bytes]) -> str:
    if node.lineno == node.end_lineno:
        return lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
    return ast.unparse(node).partition("\n")[0]


def _assigned(loop: ast.For | ast.While) -> tuple[str, ...]:
    names = (node for statement in loop.body for node in ast.walk(statement) if isinstance(node, ast.Name))
    return tuple(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Store)))
