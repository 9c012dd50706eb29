"""One activation of a function."""

from __future__ import annotations

from dataclasses import dataclass, field

from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Foreign, Kernel, View
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import RUNTIME, TYPES, Poison, Unsettled, Value, map_leaves, plain
from formalera.engine.lowering.syntax.source import KernelSource


@dataclass(slots=True)
class Frame:
    b: Builder
    kernel: Kernel
    source: KernelSource
    scope: dict[str, Value] = field(default_factory=dict)
    constexprs: set[str] = field(default_factory=set)  # Declared by a bare annotation, and not yet assigned.
    loops: int = 0  # The runtime loops around the current statement.
    branches: int = 0
    reachable: bool = True  # Triton also compiles what follows a `return` in a compile-time `if`.
    returned: list[Value] = field(default_factory=list)  # By every `return`, reachable or not.
    returns_early: bool = False  # Under a runtime branch.
    guard: Unsettled | None = None  # A branch condition that is a constexpr at some sizes.

    def lookup(self, name: str) -> Value:
        if name not in self.scope:
            if name not in self.kernel.globals:
                raise Invalid(f"`{name}` is not defined here")
            return self.global_value(name)
        value = self.scope[name]
        if isinstance(value, Poison):
            raise Unsupported(f"`{name}` has no dependable value here: {value.reason}")
        return value

    def global_value(self, path: str) -> Value:
        return map_leaves(
            lambda leaf: Foreign(f"the global tensor `{path}`") if isinstance(leaf, View) else plain(leaf),
            self.kernel.globals[path],
        )

    def assign(self, name: str, value: Value) -> None:
        """In a jit function, assignment makes a number a runtime value."""
        if not (self.kernel.compile_time or name in self.constexprs or isinstance(value, RUNTIME)):
            value = map_leaves(self._assignable, value)
        self.constexprs.discard(name)
        self.scope[name] = value

    def _assignable(self, value: Value) -> Value:
        return value if value is None or isinstance(value, (*RUNTIME, *TYPES)) else self.b.tile(value)
