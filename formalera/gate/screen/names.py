"""Refuses code that names anything outside the allow-list. Kernels too: compiling one runs its Python.

A module may only be followed by a member or given a second name. So every member that is reached is in the text.
"""

from __future__ import annotations

import ast
import re
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from formalera.domains.core.primitives import Location
from formalera.gate.messages import Refused
from formalera.gate.screen import allowed, forms, scopes
from formalera.gate.screen.scopes import SHARING, statements, stored
from formalera.gate.screen.source import RolloutSource, binds, dotted

_FORBIDDEN: dict[type, str] = {
    ast.AsyncFunctionDef: "`async` is not allowed",
    ast.MatchClass: "a class pattern is not allowed",  # It reads attributes.
}
_YIELDS = (ast.Yield, ast.YieldFrom)
_IN_FORMS = (ast.Expr, ast.Call, ast.Assign, ast.Compare, ast.Attribute)
_OF_TUNERS = ("configs", "kwargs", "all_kwargs")
_DETERMINISM = {"torch.use_deterministic_algorithms", "torch.are_deterministic_algorithms_enabled"}
_MOST_COMPLAINTS = 12
_MOST_TOOLS = sum(map(len, allowed.TOOLS.values())) + len(forms.READS)
_LOOKUPS = ("getattr", "hasattr")
_REFLECTIONS = ("type", "isinstance", "callable", "repr", "format")  # Their calls are checked, so they get no alias.
_DOTTED_FIELD = re.compile(r"\{[^{}:!.]*+\.")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


@dataclass
class Survey:
    """What the screen found."""

    complaints: dict[str, tuple[Location, bool]] = field(default_factory=dict)  # And whether a test may do so.
    with_tools: set[ast.stmt] = field(default_factory=set)  # The statements at the top that do what only a test may.
    risks: set[ast.AST] = field(default_factory=set)  # What is left to the checks as the code runs.
    missing: dict[str, int] = field(default_factory=dict)  # What Triton's language lacks, each with its first line.
    effects: forms.Effects = field(default_factory=forms.Effects)

    def check(self, *, sparing_tools: bool = False) -> None:
        """Raises Refused, with every complaint, in the order of the lines."""
        found = [(text, at) for text, (at, is_tool) in self.complaints.items() if not (is_tool and sparing_tools)]
        if found:
            first, *others = sorted(found, key=lambda complaint: complaint[1].line)[:_MOST_COMPLAINTS]
            raise Refused(*first, others)


class _Screen:
    def __init__(self, source: RolloutSource, resolved: Collection[str] | None) -> None:
        self._source, self._resolved = source, resolved
        self._scope = ChainMap[str, str | None]()  # A name's module, or None for a local that hides one.
        self._defined = stored(source.tree.body)
        self._members: set[str] = set()  # Those that have been named.
        self._tools = 0  # How many uses of one have been seen.
        self._instance: str | None = None  # The first parameter of the method that is being read.
        self._survey = Survey()

    def run(self) -> Survey:
        self._declare(self._source.tree.body)
        for statement in self._source.tree.body:
            before = self._tools
            self._declare([statement])
            self._visit(statement)
            self._survey.with_tools.update([statement] if self._tools > before else [])
        return self._survey

    def _refuse(self, node: ast.AST, message: str, *, is_tool: bool = False) -> None:
        self._tools += is_tool
        complaints = self._survey.complaints
        if message not in complaints and len(complaints) < _MOST_COMPLAINTS + _MOST_TOOLS:
            complaints[message] = self._source.at(node), is_tool

    def _refuse_value(self, node: ast.AST, path: str) -> None:
        if path in allowed.RESTRICTED:
            self._refuse(node, f"`{path}` is allowed only {allowed.RESTRICTED[path]}", is_tool=path in forms.READS)
        else:
            self._refuse(node, f"the module `{path}` may not be used as a value")

    @cached_property
    def _rebound(self) -> set[str]:
        return scopes.rebound(self._source.tree)

    @cached_property
    def _bound(self) -> set[str | None]:
        return set(map(binds, ast.walk(self._source.tree)))

    def _surely(self, node: ast.AST) -> str | None:
        """As `_module`, for a name that nothing but an import binds."""
        if isinstance(node, ast.Name) and node.id == "print":
            return None if "print" in self._bound else "builtins.print"
        path = self._module(node)
        is_special = path and (path in allowed.RESTRICTED or path.startswith("torch.backends"))
        return path if is_special and dotted(node).partition(".")[0] not in self._rebound else None

    def _declare(self, body: Iterable[ast.AST]) -> None:
        """Finds a scope's names for modules before any use, since a function may be called at any time."""
        for node in statements(body):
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
                        continue
                    yield (alias.asname, alias.name) if alias.asname else (top, top)
            case ast.ImportFrom():
                home = "." * node.level + (node.module or "")
                if home not in allowed.MODULES:
                    self._refuse(node, f"importing `{home}` is not allowed")
                    return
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
        return path if path in allowed.MODULES or path in allowed.RESTRICTED else None

    def _member(self, node: ast.AST, home: str, name: str) -> str | None:
        """Checks `home.name`, and returns it if it is a module."""
        if (path := f"{home}.{name}") in allowed.MODULES or path in allowed.RESTRICTED:
            return path
        self._members.add(path)
        if isinstance(node, ast.Attribute) and allowed.is_missing(home, name):
            self._survey.missing.setdefault(f"{dotted(node.value)}.{name}", node.lineno)
        if home in allowed.RESTRICTED:
            self._refuse(node, f"`{path}` is not allowed; `{home}` is allowed only {allowed.RESTRICTED[home]}")
        # Answers probe Triton for functions that some releases lack. A missing one raises when it is run.
        elif name not in allowed.MODULES[home] and not allowed.is_missing(home, name):
            self._refuse(node, allowed.complaint(home, name), is_tool=allowed.is_tool(home, name))
        elif path in _DETERMINISM and self._members >= _DETERMINISM:  # A caller's choice excuses leaving the kernel.
            self._refuse(node, "a rollout that turns determinism on may not ask about it")
        self._survey.risks.update([node] if path in allowed.LASTING else [])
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
        if _is_risky(node, owner, name) and not self._is_instance(owner):
            self._survey.risks.add(node)
        self._visit(owner)
        return None

    def _is_instance(self, node: ast.expr) -> bool:
        return dotted(node) == self._instance or dotted(getattr(node, "func", node)) == "super"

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
        if (
            isinstance(node, _IN_FORMS)
            and (rest := forms.admitted(node, self._surely, self._survey.effects)) is not None
        ):
            self._visit_all(rest)
            return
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
                elif module := self._attribute(node, owner, name):
                    self._refuse_value(node, module)
            case ast.Call(ast.Name(lookup), [owner, ast.Constant(str(name)), *default], []) if lookup in _LOOKUPS:
                if (module := self._attribute(node, owner, name)) and lookup == "getattr":
                    self._refuse_value(node, module)
                self._visit_all(default)
            case ast.Call(ast.Name(lookup), arguments) if forms.is_by_computed_name(node):
                if self._resolved is not None or lookup in self._bound:
                    self._refuse(node, f"here `{lookup}` is allowed only with the name written out")
                self._survey.risks.update([] if self._is_instance(arguments[0]) else [node])
                self._visit_all(arguments)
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
                self._inside(stored(loop.target for loop in node.generators), [*ast.iter_child_nodes(node)])
            case _:
                self._visit_all(ast.iter_child_nodes(node))

    def _load(self, node: ast.AST, name: str) -> None:
        if module := self._scope.get(name):
            self._refuse_value(node, module)
        if name in _LOOKUPS:
            self._refuse(
                node, f"`{name}` is allowed only with the name written out, or as in {name}(self, f'layer{{n}}')"
            )
        if name in _REFLECTIONS and name not in self._scope:
            self._refuse(node, f"`{name}` may only be called")
        self._name(node, name)
        # At run time these are missing altogether, so a name that only seems to be bound gains nothing.
        is_bound = name in self._scope or name in self._defined
        if name in allowed.WITHHELD and not is_bound:
            self._refuse(node, f"`{name}` is not allowed")

    def _function(self, node: ast.FunctionDef | ast.Lambda, instance: str | None = None) -> None:
        self._visit(node.args)
        body, local, outer = scopes.body_of(node), scopes.locals_of(node), self._instance
        if isinstance(node, ast.FunctionDef):
            marks = node.decorator_list
            innermost = (forms.wrapped_by(m, self._surely) or m for m in marks[-1:] if not self._is_context_manager(m))
            self._visit_all([*marks[:-1], *innermost, node.returns])
            self._no_clean_up_left_waiting(node)
        self._no_modules_made_global(body)
        self._instance = instance if instance and instance not in stored(body) else None if outer in local else outer
        self._inside(local, body)
        self._instance = outer

    def _no_clean_up_left_waiting(self, node: ast.FunctionDef) -> None:
        """It would run when the generator is collected, which the tracer may put off."""
        if "yield" not in self._source.text or any(map(self._is_context_manager, node.decorator_list[-1:])):
            return
        blocks = (block for block in statements(node.body) if isinstance(block, ast.Try | ast.TryStar | ast.With))
        for part in (part for block in blocks for part in ast.walk(block) if isinstance(part, _YIELDS)):
            self._refuse(part, "`yield` inside `try` or `with` is allowed only under `@contextmanager`")

    def _is_context_manager(self, mark: ast.expr) -> bool:
        return self._surely(mark) == "contextlib.contextmanager"

    def _no_modules_made_global(self, body: list[ast.AST]) -> None:
        """Other functions would not know such a name for a module's."""
        nodes = statements(body)
        shared = {name for node in nodes if isinstance(node, SHARING) for name in node.names}
        for node in nodes if shared else ():
            if any(name in shared for name, _ in self._modules_bound(node)):
                self._refuse(node, "a module's name may not be `global` or `nonlocal`")

    def _class(self, node: ast.ClassDef) -> None:
        self._visit_all([*node.decorator_list, *node.bases, *node.keywords])
        for part in statements(node.body):
            if any(self._modules_bound(part)):
                self._refuse(part, "a class may not hold a module")
        for part in node.body:
            if isinstance(part, ast.FunctionDef) and part.args.args and _takes_an_instance(part):
                self._name(part, part.name if part.name not in allowed.SPECIAL_METHODS else "")
                self._function(part, part.args.args[0].arg)
            else:
                self._visit(part)


def _is_risky(node: ast.AST, owner: ast.expr, name: str) -> bool:
    """Whether this use of an attribute could change a library's object, were it not checked as it runs."""
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        is_a_layers = name in ("weight", "bias") and isinstance(owner, ast.Attribute)
        return not (name in allowed.SETTABLE or is_a_layers)
    return name in _OF_TUNERS or (allowed.is_guarded(name) and name != "__name__")


def _takes_an_instance(method: ast.FunctionDef) -> bool:
    """A module's, or an autograd function's context."""
    marks = {dotted(mark) for mark in method.decorator_list}
    return "classmethod" not in marks and ("staticmethod" not in marks or method.name in ("forward", "backward"))


def _alike(a: str | None, b: str) -> bool:
    """Answers try one home of libdevice, and then the other."""
    return str(a).endswith(".libdevice") and b.endswith(".libdevice")


def surveyed(source: RolloutSource, resolved: Collection[str] | None = None) -> Survey:
    """For a Plan's kernel, `resolved` are the dotted names that stand for data."""
    return _Screen(source, resolved).run()


def screen(source: RolloutSource, resolved: Collection[str] | None = None) -> None:
    """Raises Refused."""
    surveyed(source, resolved).check()
