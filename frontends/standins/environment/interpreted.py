"""Under TRITON_INTERPRET, `triton.jit` makes another class of object. They are traced as compiled ones."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import JITFunction, KernelInterface

from formalera.frontends.standins.base.patching import Patch, patched

_INTERPRETER = "triton.runtime.interpreter"


class _FirstBase(KernelInterface):  # type: ignore[misc]
    """Python lets an object change class only if the two descend alike from their first bases."""


class _AsCompiled(_FirstBase, JITFunction):  # type: ignore[misc]
    pass


JIT_CLASSES = (JITFunction, _AsCompiled)  # Any other subclass may compile in a way of its own.


def is_interpreted(value: Any) -> bool:
    return type(value).__module__ == _INTERPRETER and type(value).__name__ == "InterpretedFunction"


def left_patched() -> bool:
    """Whether a run of the interpreter has left its own builtins in place of the compiler's."""
    return _INTERPRETER in sys.modules and any(
        getattr(value, "__module__", None) == _INTERPRETER and not is_interpreted(value)
        for namespace in (tl, tl.core, tl.math, tl.tensor)
        for value in vars(namespace).values()
    )


@contextmanager
def as_compiled() -> Iterator[None]:
    """Each object changes class in place, since kernels, tuners and Triton itself all refer to them."""
    kind = getattr(sys.modules.get(_INTERPRETER), "InterpretedFunction", None)
    found = [(f, vars(f)) for f in gc.get_referrers(kind) if type(f) is kind] if kind else []
    patches: list[Patch] = [(vars(triton.knobs.runtime), "interpret", False)]
    try:
        for function, state in found:
            compiled = JITFunction(function.fn, **state["kwargs"])
            function.__class__, function.__dict__ = _AsCompiled, vars(compiled)
            name = compiled.__name__
            if name in vars(tl.tensor) and getattr(tl, name, None) is function:
                patches.append((tl.tensor, name, function))
        with patched(patches):
            yield
    finally:
        for function, state in found:
            function.__class__, function.__dict__ = kind, state
