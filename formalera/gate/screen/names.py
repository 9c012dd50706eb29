"""Refuses code that names anything outside the allow-list. Kernels too: compiling one runs its Python.

A module may only be followed by a member or given a second name. So every member that is reached is in the text.
"""

from __future__ import annotations

import ast
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator
from typing import NoReturn

from formalera.gate.messages import Refused
from formalera.gate.screen import allowed
from formalera.gate.screen.source import RolloutSource, binds, dotted

_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_LEAVES = (ast.Name, ast.Constant)
_FORBIDDEN: dict[type, str] = {
    **dict.fromkeys((ast.Yield, ast.YieldFrom), "`yield` is not allowed: a rollout may not keep state"),
    ast.AsyncFunctionDef: "`async` is not allowed",
    ast.MatchClass: "a class pattern is not allowed",  # It reads attributes.
}
_SHARING = (ast.Global, ast.Nonlocal)
_LOOKUPS = ("getattr", "hasattr")
_REFLECTIONS = ("type", "isinstance", "callable", "repr", "format")  # Their calls are checked, so they get no alias.
_DOTTED_FIELD = re.compile(r"\{[^{}:!.]*+\.")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _own_nodes(roots: Iterable[ast.AST], skipped: tuple[type, ...] = _LEAVES) -> list[ast.AST]:
    """Those that are not inside a further scope, in the order of the text."""
    found, pending = [], [*roots][::-1]
    while pending:
        found.append(node := pending.pop())
        if not isinstance(node, _SCOPES) and not isinstance(node, skipped):
            pending += [*ast.iter_child_nodes(node)][::-1]
    return found


def _statements(roots: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for node in _own_nodes(roots, (ast.expr,)) if isinstance(node, ast.stmt)]


def _stored(roots: Iterable[ast.AST]) -> set[str]:
    nodes = _own_nodes(roots)
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    return names - {name for node in nodes if isinstance(node, _SHARING) for name in node.names}


class _Screen:
    def __init__(self, source: RolloutSource, resolved: Collection[str] | None) -> None:
        self._source, self._resolved = source, resolved
        self._scope = ChainMap[str, str | None]()  # A name's module, or None for a local that hides one.
        self._defined = _stored(source.tree.body)

    def run(self) -> None:
        self._declare(self._source.tree.body)
        self._visit_all(self._source.tree.body)

    def _refuse(self, node: ast.AST, message: str) -> NoReturn:
        raise Refused(message, self._source.at(node))

    def _declare(self, body: Iterable[ast.AST]) -> None:
        """Finds a scope's names for modules before any use, since a function may be called at any time."""
        for node in _statements(body):
            for name, module in self._modules_bound(node):
                if self._scope.maps[0].get(name) not in (None, module) and not _alike(self._scope[name], module):
                    self._refuse(node, f"`{name}` names two different modules")
                self._scope[name] = module

    def _modules_bound(self, node: ast.AST) -> Iterator[tuple[str, str]]:
        match node:
            case ast.Import():
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    if alias.name not in allowed.MODULES:
                        self._refuse(node, f"importing `{alias.name}` is not allowed")
                    yield (alias.asname, alias.name) if alias.asname else (top, top)
            case ast.ImportFrom():
                home = "." * node.level + (node.module or "")
                if home not in allowed.MODULES:
                    self._refuse(node, f"importing `{home}` is not allowed")
                for alias in node.names:
                    if alias.name == "*" and home not in ("math", "typing"):
                        self._refuse(node, f"importing everything from `{home}` is not allowed")
                    if alias.name != "*" and (module := self._member(node, home, alias.name)):
                        yield alias.asname or alias.name, module
            case ast.Assign([ast.Name(name)], value) if module := self._module(value):
                yield name, module

    def _module(self, node: ast.AST) -> str | None:
        """The module that this expression is, if it is one."""
        if isinstance(node, ast.Name):
            return self._scope.get(node.id)
        home = self._module(node.value) if isinstance(node, ast.Attribute) else None
        path = f"{home}.{getattr(node, 'attr', '')}"
        return path if path in allowed.MODULES else None

    def _member(self, node: ast.AST, home: str, name: str) -> str | None:
        """Checks `home.name`, and returns it if it is a module."""
        if (path := f"{home}.{name}") in allowed.MODULES:
            return path
        # Answers probe Triton for functions that some releases lack. A missing one raises when it is run.
        if name not in allowed.MODULES[home] and not allowed.is_missing(home, name):
            self._refuse(node, allowed.complaint(home, name))
        return None

    def _attribute(self, node: ast.AST, owner: ast.expr, name: str) -> str | None:
        """Checks `owner.name`, and returns it if it is a module."""
        if home := self._module(owner):
            return self._member(node, home, name)
        if name == "format" and not (isinstance(owner, ast.Constant) and not _DOTTED_FIELD.search(str(owner.value))):
            self._refuse(node, "`format` is allowed only on a plain string that reads no attribute; use an f-string")
        # In host code, a public name is checked against its owner as it runs. Nothing checks a kernel so.
        is_foreign = name in allowed.LIBRARY_ATTRIBUTES and (self._resolved is not None or name.startswith("_"))
        if name not in allowed.ATTRIBUTES and (is_foreign or name in allowed.NEVER or _is_special(name)):
            self._refuse(node, f"the attribute `{name}` is not allowed")
        self._visit(owner)
        return None

    def _name(self, node: ast.AST, name: str) -> None:
        if _is_special(name) and name not in allowed.SPECIAL_NAMES:
            self._refuse(node, f"`{name}` is not allowed")

    def _visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in filter(None, nodes):
            self._visit(node)

    def _inside(self, local: Iterable[str], body: list[ast.AST]) -> None:
        self._scope = self._scope.new_child(dict.fromkeys(local))
        self._declare(body)
        self._visit_all(body)
        self._scope = self._scope.parents

    def _visit(self, node: ast.AST) -> None:
        if type(node) in _FORBIDDEN:
            self._refuse(node, _FORBIDDEN[type(node)])
        if (bound := binds(node)) and not (isinstance(node, ast.FunctionDef) and bound in allowed.SPECIAL_METHODS):
            self._name(node, bound)
        match node:
            case ast.Name(name, ast.Load()):
                self._load(node, name)
            case ast.Constant():
                pass
            case ast.Assign([ast.Name(name)], value) if self._module(value):
                self._name(node, name)
            case ast.Attribute(ast.Attribute(owner, "__class__"), "__name__", ast.Load()):
                self._visit(owner)
            case ast.Call(callee, [ast.Name("__name__")], []) if dotted(callee).endswith("getLogger"):
                self._visit(callee)
            case ast.Call(ast.Name(name), arguments, keywords) if name in _REFLECTIONS:
                if name == "type" and (len(arguments) != 1 or isinstance(arguments[0], ast.Starred)):
                    self._refuse(node, "`type` is allowed only with one argument; use a `class` statement")
                self._visit_all([*arguments, *keywords])
            case ast.Attribute() if self._resolved and dotted(node) in self._resolved:
                pass
            case ast.Attribute(owner, name, context):
                if not isinstance(context, ast.Load) and (home := self._module(owner)):
                    self._refuse(node, f"changing `{home}.{name}` is not allowed")
                if module := self._attribute(node, owner, name):
                    self._refuse(node, f"the module `{module}` may not be used as a value")
            case ast.Call(ast.Name(lookup), [owner, ast.Constant(str(name)), *rest], []) if lookup in _LOOKUPS:
                if (module := self._attribute(node, owner, name)) and lookup == "getattr":
                    self._refuse(node, f"the module `{module}` may not be used as a value")
                self._visit_all(rest)
            case ast.Global(names) | ast.Nonlocal(names) if any(
                scope.get(name) for scope in self._scope.maps for name in names
            ):
                self._refuse(node, "a module's name may not be `global` or `nonlocal`")
            case ast.FunctionDef() | ast.Lambda():
                self._function(node)
            case ast.ClassDef():
                self._class(node)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                self._visit(node.generators[0].iter)  # Which is evaluated outside.
                self._inside(_stored(loop.target for loop in node.generators), [*ast.iter_child_nodes(node)])
            case _:
                self._visit_all(ast.iter_child_nodes(node))

    def _load(self, node: ast.AST, name: str) -> None:
        if module := self._scope.get(name):
            self._refuse(node, f"the module `{module}` may not be used as a value")
        if name in _LOOKUPS:
            self._refuse(node, f"`{name}` is allowed only with the attribute's name written out")
        if name in _REFLECTIONS and name not in self._scope:
            self._refuse(node, f"`{name}` may only be called")
        self._name(node, name)
        # At run time these are missing altogether, so a name that only seems to be bound gains nothing.
        is_bound = name in self._scope or name in self._defined
        if name in allowed.WITHHELD and not is_bound:
            self._refuse(node, f"`{name}` is not allowed")

    def _function(self, node: ast.FunctionDef | ast.Lambda) -> None:
        self._visit(node.args)
        body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else [*node.body]
        if isinstance(node, ast.FunctionDef):
            self._visit_all([*node.decorator_list, node.returns])
        formal = node.args
        parameters = filter(None, (*formal.posonlyargs, *formal.args, *formal.kwonlyargs, formal.vararg, formal.kwarg))
        self._no_modules_made_global(body)
        self._inside({parameter.arg for parameter in parameters} | _stored(body), body)

    def _no_modules_made_global(self, body: list[ast.AST]) -> None:
        """Other functions would not know such a name for a module's."""
        nodes = _statements(body)
        shared = {name for node in nodes if isinstance(node, _SHARING) for name in node.names}
        for node in nodes if shared else ():
            if any(name in shared for name, _ in self._modules_bound(node)):
                self._refuse(node, "a module's name may not be `global` or `nonlocal`")

    def _class(self, node: ast.ClassDef) -> None:
        self._visit_all([*node.decorator_list, *node.bases, *node.keywords])
        for part in _statements(node.body):
            if any(self._modules_bound(part)):
                self._refuse(part, "a class may not hold a module")
        self._visit_all(node.body)


def _alike(a: str | None, b: str) -> bool:
    """Answers try one home of libdevice, and then the other."""
    return str(a).endswith(".libdevice") and b.endswith(".libdevice")


def screen(source: RolloutSource, resolved: Collection[str] | None = None) -> None:
    """Raises Refused. For a Plan's kernel, `resolved` are the dotted names that stand for data."""
    _Screen(source, resolved).run()
