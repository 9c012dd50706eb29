"""Turns a @triton.jit function, and all that it names, into plain data."""

from __future__ import annotations

import ast
import builtins
import enum
import inspect
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import count
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.language.extra import cuda, libdevice
from triton.runtime.jit import ConstexprFunction, JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from formalera.domains.core import dtypes
from formalera.domains.terms import Sort, Term, reals
from formalera.engine import lowering
from formalera.engine.ir.plan import (
    HOST_DESCRIPTOR,
    HOST_FLOAT,
    Argument,
    Builtin,
    Foreign,
    Function,
    Kernel,
    Parameter,
)
from formalera.engine.ir.verdict import Code
from formalera.frontends.standins.base.recording import Recording, line_at, refuse
from formalera.frontends.standins.environment.interpreted import JIT_CLASSES, is_interpreted
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, node_of
from formalera.frontends.standins.tensors.floats import ReadFloat
from formalera.frontends.standins.tensors.memory import DataPointer

_TRITON_FOLDER = str(Path(triton.__file__).parent)
TRITON_DTYPES = {
    **dict.fromkeys(("int1", "i1", "u1"), dtypes.BOOL),
    **{name: dtypes.DTYPES[f"i{n}"] for n in (8, 16, 32, 64) for name in (f"int{n}", f"i{n}")},
    **{name: dtypes.DTYPES[f"u{n}"] for n in (8, 16, 32, 64) for name in (f"uint{n}", f"u{n}")},
    **{f"fp{n}": dtypes.DTYPES[f"f{n}"] for n in (16, 32, 64)},
    **{"bf16": dtypes.BF16, "fp8e4nv": dtypes.F8E4M3, "fp8e5": dtypes.F8E5M2},
}
_HOMES: tuple[tuple[str, ModuleType], ...] = (
    *(("tl", module) for module in (tl, tl.core, tl.math, tl.standard, tl.random)),
    ("libdevice", libdevice),
    ("libdevice", cuda.libdevice),
    ("cuda", cuda),
    ("triton", triton),
    ("math", math),
    ("python", builtins),
)


def _is_original(value: Any, prefix: str) -> bool:
    """Whether the object's own code comes from that library, whatever name it has been given."""
    if prefix in ("math", "python"):
        return isinstance(value, BuiltinFunctionType | type) and value.__module__ in ("math", "builtins")
    if isinstance(value, type):
        return value.__module__.startswith("triton.")
    if isinstance(value, JITFunction | ConstexprFunction) or is_interpreted(value):
        return _is_original(value.fn, prefix)
    if not isinstance(value, FunctionType) or not value.__code__.co_filename.startswith(_TRITON_FOLDER):
        return False
    return not hasattr(value, "__wrapped__") or _is_original(value.__wrapped__, prefix)


# By identity. The table keeps each object alive, and is built before any user's file is loaded.
_BUILTINS: dict[int, tuple[str, Any]] = {
    id(value): (f"{prefix}.{getattr(value, 'fn', value).__name__}", value)
    for prefix, module in reversed(_HOMES)
    for value in vars(module).values()
    if _is_original(value, prefix)
}
_BUILTINS.update(
    (id(member), (f"tl.PropagateNan.{name}", member)) for name, member in tl.PropagateNan.__members__.items()
)
_IN_KERNELS = frozenset(CodeGenerator.builtin_namespace)  # The only builtins of Python that Triton lets a kernel read.
BUILTINS = dict(_BUILTINS.values())  # By the name that a Plan gives each.


@lru_cache(maxsize=1024)
def _dotted_names(source: str) -> tuple[tuple[str, ...], ...]:
    def chains(node: ast.AST) -> Iterator[tuple[str, ...]]:
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            yield (node.id, *attributes)
        for child in ast.iter_child_nodes(node):
            yield from chains(child)

    return tuple(dict.fromkeys(chains(ast.parse(source))))


@lru_cache(maxsize=1024)
def _assigned_names(source: str) -> frozenset[str]:
    nodes = ast.walk(ast.parse(source))
    return frozenset(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))


def _is_shadowed(function: Any, name: str, value: Any) -> bool:
    """A script's own `x` or `n` is not the kernel's. A local may still start as a global that Triton lets it read."""
    is_variable = isinstance(value, torch.Tensor | int | float | list)
    return name in function.signature.parameters or (is_variable and name in _assigned_names(function.src))


def _is_namespace(value: Any) -> bool:
    return isinstance(value, ModuleType | enum.EnumMeta) or value is tl.PropagateNan


def _globals(function: Any) -> dict[str, Any]:
    scope, found = function.get_capture_scope(), {}
    for first, *attributes in _dotted_names(function.src):
        if first not in scope and not hasattr(builtins, first):
            continue
        if first not in scope and first not in _IN_KERNELS and first in _assigned_names(function.src):
            continue  # A local, such as `id`.
        path, value = first, scope[first] if first in scope else getattr(builtins, first)
        if _is_shadowed(function, first, value):
            continue
        while attributes and _is_namespace(value) and hasattr(value, attributes[0]):
            path, value = f"{path}.{attributes[0]}", getattr(value, attributes.pop(0))
        found[path] = value
    return found


def _parameters(function: Any) -> tuple[Parameter, ...]:
    if isinstance(function, ConstexprFunction):
        return tuple(Parameter(name, constexpr=True) for name in function.signature.parameters)
    return tuple(
        Parameter(
            p.name,
            p.is_constexpr,
            TRITON_DTYPES.get(p.annotation_type),
            not p.do_not_specialize,
            not p.do_not_specialize_on_alignment,
        )
        for p in function.params
    )


def _constants(kernel: Kernel) -> str:
    return repr((kernel.source, [value for value in kernel.globals.values() if not isinstance(value, Function)]))


def definition_line(function: Any) -> int:
    above = next(n for n, line in enumerate(function.raw_src) if line.lstrip().startswith("def "))
    return int(function.starting_line_number + above)


class Capture:
    """The kernels of one Plan."""

    def __init__(self, view: Callable[[torch.Tensor], Argument]) -> None:
        self.kernels: dict[str, Kernel] = {}
        self._functions: dict[str, Any] = {}
        self._view = view
        self._reached: dict[int, str] = {}
        self._content: list[Any] = []

    def begin(self) -> None:
        """Starts on a launch. Globals may have changed since the last one."""
        self._reached, self._content = {}, []

    def content(self) -> str | None:
        """All the code and constants that the launch has reached; None if some object is opaque."""
        return None if any(isinstance(part, Foreign) for part in self._content) else repr(self._content)

    def function(self, function: Any) -> str:
        if id(function) in self._reached:
            return self._reached[id(function)]
        names = (function.__name__ if n == 1 else f"{function.__name__}#{n}" for n in count(1))
        key = next(name for name in names if self._functions.setdefault(name, function) is function)
        self._reached[id(function)] = key
        found = _globals(function)
        values = {path: self.value(value) for path, value in found.items()}
        file, line = inspect.unwrap(function.fn).__code__.co_filename, definition_line(function)
        kinds = isinstance(function, ConstexprFunction), bool(getattr(function, "noinline", False))
        kernel = Kernel(function.__name__, function.src, file, line, _parameters(function), values, *kinds)
        if repr(self.kernels.setdefault(key, kernel)) != repr(kernel):
            refuse(f"keeps state: the source or a global of `{kernel.name}` changes between launches", Code.KEEPS_STATE)
        self._content.append((kernel.source, kernel.parameters, values, [type(value) for value in found.values()]))
        return key

    def check_unchanged(self, compiled: dict[int, tuple[Any, Kernel]], recording: Recording) -> None:
        """Triton compiles a kernel once, and refuses to launch it after a global has changed."""
        for key, kernel in self.kernels.items():
            _, first = compiled.setdefault(id(self._functions[key]), (self._functions[key], kernel))
            if _constants(first) != _constants(kernel):
                message = f"keeps state: the source or a global of `{kernel.name}` changes between calls"
                recording.note("contract", message, line_at(kernel.file, kernel.line), Code.KEEPS_STATE)

    def _descriptor(self, descriptor: Any) -> Argument:
        if getattr(descriptor, "round_f32_to_tf32", False):
            refuse("a descriptor that rounds to tf32 is not modelled")
        if not all(size < 1 << 31 for size in descriptor.shape):
            refuse("a descriptor with a size past int32 is not modelled")
        layout = (*map(tuple, (descriptor.shape, descriptor.strides, descriptor.block_shape)), descriptor.padding)
        return HOST_DESCRIPTOR, self._view(descriptor.base), *map(self.value, layout)

    def value(self, value: Any) -> Argument:
        if isinstance(value, tl.constexpr):
            return self.value(value.value)
        if isinstance(value, SYMBOLIC):
            node = node_of(value)
            if node.term.free and node.pytype is float:
                return as_real(node.term)
            return node.term if node.term.free else self.value(node.hint)
        if value is None or type(value) in (bool, int, float, str):
            return value  # type: ignore[no-any-return]
        if isinstance(value, float):
            return float(value)
        if isinstance(value, torch.Tensor):
            return self._view(value)
        if type(value) is ReadFloat:
            return HOST_FLOAT, self._view(value.tensor)
        if type(value) in (tuple, torch.Size):
            return tuple(map(self.value, value))
        if type(value) is TensorDescriptor:
            return self._descriptor(value)
        if type(value) is tl.dtype and value.name in TRITON_DTYPES:
            return TRITON_DTYPES[value.name]
        name, _ = _BUILTINS.get(id(value), (None, None))
        if type(value) in (*JIT_CLASSES, ConstexprFunction):
            modelled = name is not None and "".join(value.raw_src).endswith(value.src) and lowering.is_modelled(name)
            return Builtin(name) if name and modelled else Function(self.function(value))
        if name is not None:
            return Builtin(name)
        if isinstance(value, tuple) and any(isinstance(item, (torch.Tensor, ReadFloat, *SYMBOLIC)) for item in value):
            refuse("a named tuple of tensors or sizes is not modelled")
        if hasattr(value, "base") or isinstance(value, DataPointer):
            refuse(f"a kernel's argument of type {type(value).__name__} is not modelled")
        foreign = Foreign(f"{type(value).__name__} {getattr(value, '__name__', '')}".strip())
        self._content.append(foreign)
        return foreign


def as_real(term: Term) -> Term:
    """A float that happens to be whole must not pass for an integer argument."""
    return term if term.sort is Sort.REAL else reals.rounded(term, dtypes.F64)
