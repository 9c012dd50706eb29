"""The user's source: which expression a frame is running, and what the names in it stand for."""

from __future__ import annotations

import ast
import inspect
import linecache
import logging
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from formalera.frontends.standins.base.patching import ABSENT

FUNCTIONS = (ast.FunctionDef, ast.Lambda)


class SourceFile:
    def __init__(self, text: str) -> None:
        with warnings.catch_warnings(action="ignore"):
            self.nodes = [*ast.walk(ast.parse(text))]
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.ending: dict[tuple[int | None, int | None], list[ast.expr]] = {}
        # Python 3.11 gives the parts of an f-string the place of the whole.
        specifications = {node.format_spec for node in self.nodes if isinstance(node, ast.FormattedValue)}
        for node in (n for n in self.nodes if isinstance(n, ast.expr) and n not in specifications):
            if isinstance(node, ast.Constant):
                continue
            self.ending.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
        # Names and attributes that a call may bind to something else.
        self.shared = {name for n in self.nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
        attributes = [node for node in self.nodes if isinstance(node, ast.Attribute)]
        rebuilds = any(a.attr == "__init__" and ast.unparse(a.value).partition("(")[0] != "super" for a in attributes)
        self.stored = {
            node.attr
            for node in attributes
            if not isinstance(node.ctx, ast.Load) and (rebuilds or getattr(self.home(node), "name", "") != "__init__")
        }

    def home(self, node: ast.AST) -> ast.AST:
        """The innermost function around it, or the module."""
        while node in self.parents and not isinstance(node := self.parents[node], FUNCTIONS):
            pass
        return node

    def running(self, frame: FrameType) -> list[ast.expr]:
        """The expressions that the frame's instruction may be of. That of a method's call may start at its name."""
        line, end_line, column, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        found = self.ending.get((end_line, end), [])
        exact = [node for node in found if (node.lineno, node.col_offset) == (line, column)]
        return exact or [node for node in found if isinstance(node, ast.Call)]


@lru_cache(maxsize=32)
def _parsed(text: str) -> SourceFile:
    return SourceFile(text)


def file_of(code: CodeType) -> SourceFile:
    return _parsed("".join(linecache.getlines(code.co_filename)))


def defines(node: ast.AST, code: CodeType) -> bool:
    first = min(getattr(part, "lineno", 0) for part in (node, *getattr(node, "decorator_list", ())))
    return (first, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name)


@dataclass(frozen=True, slots=True)
class SourceScope:
    """A function of the user's, or the top of a module."""

    file: SourceFile
    node: ast.AST
    names: Mapping[str, Any]  # What is known of its variables.
    globals: Mapping[str, Any]
    stack: Sequence[FrameType] = ()  # From its own frame outwards, if it is running.

    def bindings(self, name: str) -> list[ast.AST]:
        return [
            node
            for node in ast.walk(self.node)
            if name in (getattr(node, field, None) for field in ("name", "asname", "rest"))
            or (isinstance(node, ast.arg) and node.arg == name)
            or (isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load))
        ]

    def value(self, node: ast.AST) -> Any:
        """Of a name with its attributes, if it cannot change during the call. None of the user's code is run."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if name not in self.file.shared:
                bindings = self.bindings(name)
                if bindings or name in self.names:
                    is_fixed = len(bindings) <= 1 and not any(map(self._is_repeated, bindings))
                    return self.names.get(name, ABSENT) if is_fixed else ABSENT
                builtins = self.globals.get("__builtins__", {})
                return self.globals.get(name, getattr(builtins, "__dict__", builtins).get(name, ABSENT))
            case ast.Call(callee) if self.value(callee) is logging.getLogger:
                return logging.root
            case ast.Attribute(part, name) if name not in self.file.stored:
                owner = self.value(part)
                found = inspect.getattr_static(owner, name, ABSENT)
                if isinstance(found, FunctionType) and not isinstance(owner, type | ModuleType):
                    return found if name in getattr(owner, "__dict__", ()) else MethodType(found, owner)
                return found.__func__ if isinstance(found, staticmethod) else found
        return ABSENT

    def _is_repeated(self, node: ast.AST) -> bool:
        while node is not self.node and not isinstance(node, ast.For | ast.While | ast.comprehension):
            node = self.file.parents[node]
        return node is not self.node
