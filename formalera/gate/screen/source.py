"""A rollout's code as a syntax tree, within the limits on its size."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from formalera.domains.core.primitives import Location
from formalera.gate.messages import FILE, Refused

LONGEST_SOURCE = 100_000  # Characters.
DEEPEST = 100  # Levels of the syntax tree.
DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)


@dataclass(frozen=True, slots=True)
class RolloutSource:
    text: str
    tree: ast.Module  # Without what would never run.

    def at(self, node: ast.AST) -> Location:
        return located(self.text, getattr(node, "lineno", 1))


def located(text: str, line: int) -> Location:
    return Location(FILE, line, "".join(text.split("\n")[line - 1 : line]).strip()[:200])


def parse(text: str) -> ast.Module:
    if len(text) > LONGEST_SOURCE:
        raise Refused(f"the code has {len(text):,} characters, and the limit is {LONGEST_SOURCE:,}")
    too_deep = f"the code nests more than {DEEPEST} levels deep"
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, FILE)
    except SyntaxError as error:
        message = too_deep if error.msg.startswith("too many") else f"is not valid Python: {error.msg}"
        raise Refused(message, located(text, error.lineno) if error.lineno else None) from None
    except ValueError as error:
        raise Refused(f"is not valid Python: {error}") from None
    except (RecursionError, MemoryError):
        raise Refused(too_deep) from None
    level: list[ast.AST] = [tree]
    for _ in range(DEEPEST):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise Refused(too_deep)
    return tree


def dotted(node: ast.AST) -> str:
    return f"{dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "?")


def binds(node: ast.AST) -> str | None:
    """The name that this very node binds, in any of Python's ways."""
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
            return name
        case ast.alias(name, other):
            return other or name.partition(".")[0]
        case ast.ExceptHandler(name=caught) | ast.MatchAs(name=caught) | ast.MatchStar(caught):
            return caught
        case ast.MatchMapping(rest=rest):
            return rest
    return getattr(node, "name", None)  # A type's parameter, from Python 3.12 on.


def bound(statement: ast.stmt) -> Iterator[str]:
    """The globals that a statement at the top binds. It errs on the side of too many."""
    return filter(None, map(binds, [statement] if isinstance(statement, DEFINITIONS) else ast.walk(statement)))


def named(*roots: ast.AST) -> set[str]:
    return {node.id for root in roots for node in ast.walk(root) if isinstance(node, ast.Name)}
