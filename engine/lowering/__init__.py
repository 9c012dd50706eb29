"""The interpreter's first pass: from a kernel's Python source to typed primitives.

It evaluates constexprs, types every value as compiled Triton does, and inlines calls.

- `arguments` receives a launch, and `syntax` walks the kernel's syntax tree.
- `builtins` gives each of Triton's functions its meaning.
- `emit` holds the values, the operators, Triton's typing rules and the `Builder` that collects the primitives.
- `promises` places the compiler's hints, by what `contiguity` finds.
- `trips` writes out a loop over a table of pointers, and `locks` reads a sum under a spin lock as atomic additions.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from formalera.domains.core.primitives import Block, Location
from formalera.domains.polyhedra import Facts
from formalera.engine.ir.compiler import Assembly
from formalera.engine.ir.errors import Invalid, Split, Unsupported
from formalera.engine.ir.plan import KernelLaunch, Plan, Variant
from formalera.engine.ir.signature import Buffer
from formalera.engine.lowering import arguments
from formalera.engine.lowering.builtins.table import has_value, is_modelled
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.values import registers
from formalera.engine.lowering.locks import LockedSection, without_locks
from formalera.engine.lowering.promises import with_promises
from formalera.engine.lowering.syntax import functions, statements
from formalera.engine.lowering.trips import with_tables_unrolled

__all__ = ["Lowered", "has_value", "is_modelled", "lower"]


class Lowered(NamedTuple):
    """A program, and what else decides whether Triton's back end can build it."""

    program: Block
    features: Mapping[str, Location]  # Each builtin and each rare option, at its first use.
    assembly: tuple[Assembly, ...]
    options: Mapping[str, int | None]  # Those of the config that the program depends on.
    locks: tuple[LockedSection, ...] = ()

    def serves(self, variant: Variant) -> bool:
        """Whether a config with the same grid and arguments runs this program too."""
        return all(variant.options.get(name) == value for name, value in self.options.items())


def lower(plan: Plan, launch: KernelLaunch, variant: Variant, buffers: Mapping[str, Buffer], facts: Facts) -> Lowered:
    """One program of a launch, right for every size of which `facts` hold.

    Raises Split where the kernel compiles differently among those sizes, Invalid where it does not
    compile, and Unsupported where it is not modelled.
    """
    b = Builder(plan, variant, facts, launch.location, functions.inline)
    try:
        frame = functions.enter(b, launch.kernel)
        parameters, definition = frame.kernel.parameters, frame.source.definition
        if frame.kernel.compile_time or len(parameters) != len(variant.arguments):
            raise Invalid(f"`{frame.kernel.name}` cannot be launched with these arguments")
        statements.locate(frame, definition)
        for parameter, argument in zip(parameters, variant.arguments, strict=True):
            frame.scope[parameter.name] = arguments.receive(b, parameter, argument, buffers)
        b.formals.update(registers(tuple(frame.scope.values())))
        statements.run(frame, definition.body)
        program, locks = without_locks(b, with_tables_unrolled(b, with_promises(b, tuple(b.statements))))
        # Splitting a tile's rows between warp groups shifts both a descriptor's offset and an arange added to it.
        if b.features.keys() >= {"warp_specialize", "descriptor", "tl.arange"}:
            reason = "Triton can miscompile `warp_specialize=True` in a kernel with both a descriptor and `tl.arange`"
            raise Unsupported(reason, b.features["warp_specialize"])
    except (Unsupported, Split) as stop:
        stop.location = stop.location or b.location
        raise
    except RecursionError:
        raise Unsupported("the kernel's code nests too deeply", b.location) from None
    options = {name: variant.options.get(name) for name in b.options_read}
    return Lowered(program, b.features, tuple(b.assembly), options, locks)
