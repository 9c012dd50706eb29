"""Which function of a rollout is checked."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from formalera.domains.core.graphs import reachable, successors
from formalera.gate.messages import Refused
from formalera.gate.screen.source import DEFINITIONS, bound, dotted, named
from formalera.runtime.errors import suggestion

SOLUTION = "ModelNew"
_TEST = re.compile(r"(^|_)(tests?|bench|benchmark|check|verify|validate|compare|profile|demo|main)(_|$)")


@dataclass(frozen=True, slots=True)
class WantedEntry:
    name: str | None  # If the task names one.
    arguments: int


def uses_of(body: Sequence[ast.stmt]) -> dict[str, set[str]]:
    """For each global, the names in the statements that bind it."""
    uses: dict[str, set[str]] = {}
    for statement in body:
        names = named(statement)
        for name in bound(statement):
            uses.setdefault(name, set()).update(names)
    return uses


def _decorated(node: ast.stmt, word: str) -> bool:
    marks = (getattr(mark, "func", mark) for mark in getattr(node, "decorator_list", ()))
    return any(dotted(mark).rpartition(".")[2] == word for mark in marks)


def _forward(node: ast.stmt) -> ast.FunctionDef | None:
    """Of a class that is a module."""
    if not isinstance(node, ast.ClassDef) or not any(dotted(base).endswith("Module") for base in node.bases):
        return None
    return next((part for part in node.body if isinstance(part, ast.FunctionDef) and part.name == "forward"), None)


def _made(node: ast.expr) -> str:
    """The `Norm` of `Norm(...).cuda()`."""
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        node = node.func.value
    return dotted(node.func) if isinstance(node, ast.Call) else ""


def _callables(body: Sequence[ast.stmt]) -> dict[str, ast.stmt]:
    """Each by its last definition. One may be an autograd function or its `apply`, or a module or its instance."""
    found: dict[str, ast.stmt] = {}
    for statement in body:
        match statement:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)], ast.Attribute(attr="apply")):
                found.pop(name, None)
                found[name] = statement
            case ast.ClassDef(name, [base]) if dotted(base).rpartition(".")[2] == "Function" or _forward(statement):
                found[name] = statement
            case ast.Assign([ast.Name(name)], value) if (kind := found.get(_made(value))) and _forward(kind):
                others = (other for other in body if other is not statement and not isinstance(other, DEFINITIONS))
                found |= {} if name in named(*others) else {name: kind}  # One that is used at once is an example.
    return found


def _takes(node: ast.stmt, count: int) -> bool:
    if forward := _forward(node):
        return _takes(forward, count + 1)
    if not isinstance(node, ast.FunctionDef):
        return True
    formal = node.args
    places = len(formal.posonlyargs) + len(formal.args) + len(formal.kwonlyargs)
    optional = len(formal.defaults) + sum(default is not None for default in formal.kw_defaults)
    return places - optional <= count and (count <= places or bool(formal.vararg or formal.kwarg))


def _returns(node: ast.stmt) -> bool:
    return isinstance(node, ast.Assign) or any(isinstance(n, ast.Return) and n.value for n in ast.walk(node))


def _runs_an_operator(node: ast.stmt) -> bool:
    return any(isinstance(part, ast.Attribute) and part.attr == "ops" for part in ast.walk(node))


def entry_of(body: Sequence[ast.stmt], uses: Mapping[str, set[str]], wanted: WantedEntry) -> str:
    if wanted.name is not None:
        if wanted.name.partition(".")[0] not in uses:
            raise Refused(f"does not define `{wanted.name}`{suggestion(wanted.name, uses)}")
        return wanted.name
    defined = _callables(body)
    marked = [name for name, node in defined.items() if _decorated(node, "implements")]
    if len(marked) > 1:
        raise Refused(f"marks {len(marked)} functions with `implements`; mark one, or let the task name its `entry`")
    kernels = {name for name, node in defined.items() if _decorated(node, "jit")}
    # An operator's name does not say what it runs.
    operators = [n for n, node in defined.items() if "torch" in uses[n] and _runs_an_operator(node)]
    users = successors((used, user) for user, names in uses.items() for used in names)
    launching = reachable([*kernels, *operators], users)
    hosts = marked or [
        name for name in defined if name not in kernels and not _decorated(defined[name], "register_fake")
    ]
    if not hosts:
        raise Refused("defines no function that takes the inputs and launches a kernel")
    # Each narrows the choice, unless it would leave none.
    preferences: tuple[Callable[[str], object], ...] = (
        lambda name: name in launching,
        lambda name: _takes(defined[name], wanted.arguments),
        lambda name: _returns(defined[name]),
        lambda name: not _TEST.search(name),
        lambda name: not _forward(defined[name]),
    )
    for prefers in preferences:
        hosts = list(filter(prefers, hosts)) or hosts
    inner = reachable((used for name in hosts for used in uses[name] if used != name), uses)
    name = ([name for name in hosts if name not in inner] or hosts)[-1]
    return f"{name}.apply" if isinstance(defined[name], ast.ClassDef) and not _forward(defined[name]) else name
