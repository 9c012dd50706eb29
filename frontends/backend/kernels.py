"""Makes Triton functions of a Plan's kernels again. They see the Plan's data, and nothing of the host code."""

from __future__ import annotations

import ast
import builtins
import linecache
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import count
from types import CodeType, ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import cuda

from formalera.domains.core.dtypes import DType
from formalera.engine.ir.plan import HOST_DESCRIPTOR, HOST_FLOAT, HOST_TABLE, Builtin, Foreign, Function, Kernel
from formalera.frontends.launches.capture import BUILTINS, TRITON_DTYPES

_SERIALS = count()
_CONSTEXPR = "constexpr"
_HOMES = {"tl": tl, "libdevice": cuda.libdevice}


class Kernels:
    def __init__(self, kernels: Mapping[str, Kernel], data: Callable[[Any], Any], python: Collection[str]) -> None:
        """`data` converts the values that depend on the call, and `python` names the builtins that a kernel sees."""
        self._kernels, self._data, self._python = kernels, data, python
        self._built: dict[str, Any] = {}
        self.lines: dict[tuple[str, int], tuple[str, int]] = {}  # From a line of the new text to its statement's.

    def value(self, value: Any) -> Any:
        match value:
            case DType():
                return tl.dtype(_triton_name(value))
            case Builtin(name):
                return _builtin(name)
            case Function(key):
                return self.function(key)
            case Foreign():
                return None  # The proof would have stopped at any use of it.
            case tuple() if value[:1] not in ((HOST_DESCRIPTOR,), (HOST_FLOAT,), (HOST_TABLE,)):
                return tuple(map(self.value, value))
        return self._data(value)

    def function(self, key: str) -> Any:
        if key not in self._built:
            kernel = self._kernels[key]
            names = {name: getattr(builtins, name) for name in self._python}
            scope: dict[str, Any] = {"__name__": "plan", "__builtins__": names, "__tl__": tl}
            for path, value in kernel.globals.items():
                is_data = not isinstance(value, Builtin | Function | DType) and not kernel.compile_time
                if isinstance(value, Builtin) and "." in path:
                    _place(scope, path.split("."), value)
                elif value not in (Builtin(f"python.{path}"), Function(key)):
                    _place(scope, path.split("."), tl.constexpr(self.value(value)) if is_data else self.value(value))
            if scope.setdefault(_CONSTEXPR, tl.constexpr) is not tl.constexpr:
                raise ValueError(f"the name `{_CONSTEXPR}` has another meaning")
            defined: dict[str, Any] = {}
            exec(self._code(kernel), scope, defined)
            self._built[key] = _decorator(kernel)(defined[kernel.name])
            for path in (path for path, value in kernel.globals.items() if value == Function(key)):
                _place(scope, path.split("."), self._built[key])
        return self._built[key]

    def _code(self, kernel: Kernel) -> CodeType:
        """The definition, annotated as the Plan says, with each simple statement on one line."""
        (definition,) = ast.parse(kernel.source).body
        assert isinstance(definition, ast.FunctionDef)
        formal, parameters = definition.args, {p.name: p for p in kernel.parameters}
        for argument in (*formal.posonlyargs, *formal.args, *formal.kwonlyargs):
            parameter = parameters[argument.arg]
            text = _CONSTEXPR if parameter.constexpr else parameter.dtype and repr(_triton_name(parameter.dtype))
            argument.annotation = ast.parse(text, mode="eval").body if text else None
        definition.returns = None
        text, file = ast.unparse(definition) + "\n", f"plan_{next(_SERIALS)}.py"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        tree = ast.parse(text)
        for new, old in zip(_statements(tree), _statements(definition), strict=True):
            self.lines[file, new.lineno] = kernel.file, kernel.line + old.lineno - definition.lineno
        return compile(tree, file, "exec", dont_inherit=True)


def _statements(node: ast.AST) -> list[ast.stmt]:
    own = [node] if isinstance(node, ast.stmt) else []
    return own + [statement for child in ast.iter_child_nodes(node) for statement in _statements(child)]


def _triton_name(dtype: DType) -> str:
    return next(name for name, known in TRITON_DTYPES.items() if known == dtype)


def _decorator(kernel: Kernel) -> Any:
    if kernel.compile_time:
        return triton.constexpr_function
    return triton.jit(
        do_not_specialize=[p.name for p in kernel.parameters if not p.specialised],
        do_not_specialize_on_alignment=[p.name for p in kernel.parameters if not p.aligned],
        noinline=kernel.noinline,
    )


def _builtin(name: str) -> Any:
    """Looked up at each use, since Triton's interpreter swaps the members of `tl`."""
    prefix, _, member = name.partition(".")
    return getattr(_HOMES.get(prefix), member, BUILTINS[name])


def _member(members: Mapping[str, Builtin], name: str) -> Any:
    if name not in members:
        raise AttributeError(name)
    return _builtin(members[name].name)


def _place(scope: dict[str, Any], path: Sequence[str], value: Any) -> None:
    """A module in a kernel's text becomes one that has just the members that the Plan names."""
    for name in path[:-1]:
        scope = vars(scope.setdefault(name, ModuleType(f"plan.{name}")))
    if isinstance(value, Builtin):
        scope.setdefault("__getattr__", partial(_member, {})).args[0][path[-1]] = value
    else:
        scope[path[-1]] = value
