"""Each builtin's meaning in primitives. Importing a module fills the table in `table`."""

from formalera.engine.lowering.builtins import (
    compile_time,
    dot,
    elementwise,
    hints,
    libdevice,
    memory,
    opaque,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "compile_time",
    "dot",
    "elementwise",
    "hints",
    "libdevice",
    "memory",
    "opaque",
    "reductions",
    "shapes",
    "windows",
]
