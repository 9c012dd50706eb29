"""Runs Triton's own front end on a launch, specialised as at the example sizes. No binary is built."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError
from triton.runtime.jit import MockTensor, create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Location
from formalera.engine.ir.plan import Kernel
from formalera.frontends.standins.base.patching import patched
from formalera.frontends.standins.base.profiles import current_gpu
from formalera.frontends.standins.base.recording import line_at, one_line, refuse
from formalera.frontends.standins.environment import device
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, node_of
from formalera.frontends.standins.tensors.floats import ReadFloat

_major, _minor, *_ = triton.__version__.split(".")
RELEASE = (int(_major), int(_minor))
_COMPILED: set[tuple[str, ...]] = set()


@cache
def _backend(target: Any) -> Any:
    return make_backend(target)


@cache
def _context(backend: Any) -> Any:
    """It holds only dialects and interned types, which take as long to load as a small kernel does to check."""
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    return context


@lru_cache(maxsize=256)
def _binder(parameters: tuple[Any, ...], backend: Any) -> Any:
    """Triton too makes it once for each function. Hashing the function itself would read its globals."""
    return create_function_from_signature(inspect.Signature([p._param for p in parameters]), parameters, backend)


def _at_example(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return MockTensor(value.dtype)
    if isinstance(value, ReadFloat):
        return 1.0
    if isinstance(value, TensorDescriptor):
        plain = copy.copy(value)
        vars(plain).update((name, _at_example(field)) for name, field in vars(value).items())
        return plain
    if isinstance(value, tl.constexpr):
        return tl.constexpr(_at_example(value.value))
    if type(value) in (tuple, list, torch.Size):
        return (list if type(value) is list else tuple)(map(_at_example, value))
    return node_of(value).hint if isinstance(value, SYMBOLIC) else value


@dataclass(frozen=True, slots=True)
class Specialised:
    backend: Any
    options: Any
    source: Any

    def module(self) -> Any:
        backend, context = self.backend, _context(self.backend)
        codegen = backend.get_codegen_implementation(self.options)
        return self.source.make_ir(backend.target, self.options, codegen, backend.get_module_map(), context)


def specialised(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Specialised:
    """As a launch on the stand-in device would have it compiled."""
    backend = _backend(device.target_of(current_gpu()))
    keywords = {"debug": bool(function.debug), "enable_fp_fusion": True, **kwargs}  # Triton warns without the second.
    bound, specialisation, options = _binder(tuple(function.params), backend)(*args, **keywords)
    options, *typed = function._pack_args(backend, keywords, bound, specialisation, options)
    return Specialised(backend, options, ASTSource(function, *typed))


def _counting_trips() -> Callable[..., None]:
    """For `static_range`. Triton would take minutes to write out a loop that is then too long to prove."""
    start, trips = tl.static_range.__init__, 0

    def counted(span: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal trips
        start(span, *args, **kwargs)
        first, stop, step = span.start.value, span.end.value, span.step.value
        if all(type(n) is int for n in (first, stop, step)) and step:
            trips += max((stop - first) // step, 0)
        if trips > LIMITS.statements:
            refuse(f"the kernel unrolls to {LIMITS.more_than('statements', 'statements')}")

    return counted


def check(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], content: str | None) -> None:
    """Raises what Triton would. `content` identifies the code, so that equal code is compiled once."""
    unit = specialised(function, [*map(_at_example, args)], {name: _at_example(v) for name, v in kwargs.items()})
    typed = unit.backend.target, unit.source.signature, unit.source.constants, [p.annotation for p in function.params]
    key = (content or "", *map(repr, typed))
    if content is not None and key in _COMPILED:
        return
    try:
        function.cache_key  # noqa: B018  Working it out refuses some globals.
    except Exception:
        function.hash = None
        raise
    with patched([(tl.static_range, "__init__", _counting_trips())]):
        unit.module()
    _COMPILED.add(key)


def explain(error: BaseException, kernels: Iterable[Kernel]) -> tuple[str, Location | None]:
    """The innermost cause of a compile error, and the innermost line of it that is not Triton's own."""
    by_source, location = {kernel.source: kernel for kernel in kernels}, None
    while True:
        if isinstance(error, CompilationError):
            kernel = by_source.get(error.src)
            if kernel and hasattr(error.node, "lineno") and not kernel.file.startswith(triton.__path__[0]):
                location = line_at(kernel.file, kernel.line + error.node.lineno - 1)
        if error.__cause__ is None:
            break
        error = error.__cause__
    text = (error.error_message if isinstance(error, CompilationError) else str(error)) or type(error).__name__
    return one_line(text), location
