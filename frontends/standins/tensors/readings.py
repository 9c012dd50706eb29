"""Host code that reads a tensor's values: a test may go either way, and an integer may be any in its range."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import TRUE, Term, equal, var
from formalera.engine.ir.plan import Compute, Halt, KernelLaunch, buffers_in
from formalera.engine.ir.signature import Contents
from formalera.frontends.standins.base.recording import Recording, here, refuse
from formalera.frontends.standins.sizes.guards import active_guards
from formalera.frontends.standins.sizes.symbolic import holds, number_for, term_of
from formalera.frontends.standins.tensors.memory import DTYPES, DeviceMemory

UNREAD = "host code that reads a tensor's values"
UNMEASURED = "host code that reads a compiled kernel's resources"
_EXAMPLE = 2  # Triton compiles 0 and 1 as special cases.


def _may_write(step: KernelLaunch | Compute, buffer: str) -> bool:
    touched = step.target if isinstance(step, Compute) else tuple(variant.arguments for variant in step.variants)
    return buffer in buffers_in(touched)


def declared_of(tensor: torch.Tensor, recording: Recording, memory: DeviceMemory) -> Contents | None:
    """What the caller promises of its elements, unless a step may have written them."""
    buffer = memory.buffer(tensor)
    return None if any(_may_write(step, buffer.name) for step in recording.steps) else buffer.contents


@dataclass
class Readings:
    """The answers that one call gets. Tests past the end of `script` come out true."""

    script: tuple[bool, ...]
    plain: bool = False  # Whether integers are the example's, and not variables.
    tests: list[bool] = field(default_factory=list)
    integers: int = 0
    bounds: Term = TRUE

    def again(self, *, plain: bool = False) -> Readings:
        return Readings(self.script, plain)

    def alternatives(self) -> Iterator[tuple[bool, ...]]:
        """The scripts that part from this call at a test which its own script left open."""
        return ((*self.tests[:n], False) for n in range(len(self.script), len(self.tests)))

    def answer(self, name: str, args: Sequence[Any], recording: Recording, memory: DeviceMemory) -> Any:
        """None for a way of reading that is not modelled."""
        tensor, label = args[0], f"what line {here().line} reads"
        if name == "equal" and getattr(args[-1], "is_meta", False):
            for side in args:
                recording.observe(label, memory.view(side))
            return self._test()
        if name in ("__repr__", "__format__") and self.tests:
            # Good for the message of a check that has failed, and for nothing else.
            recording.doubt = Halt("unsupported", f"{UNREAD} (`{name}`) is not modelled", here())
            return "<tensor>"
        if name not in ("__bool__", "item") or not holds(equal(term_of(tensor.numel()), 1)):
            return None
        if name == "__bool__" or tensor.dtype == torch.bool:
            recording.observe(label, memory.view(tensor), answer := self._test())
            return answer
        recording.observe(label, memory.view(tensor), item=self._next_item)
        return self._integer(DTYPES[tensor.dtype].limits, declared_of(tensor, recording, memory))

    def amount(self, least: int, greatest: int) -> Any:
        return self._integer((least, greatest), None)

    def _test(self) -> bool:
        if len(self.tests) == LIMITS.value_tests:
            refuse(LIMITS.more_than("value_tests", "tests of tensors' values in one call are not modelled"))
        self.tests.append(self.script[len(self.tests)] if len(self.tests) < len(self.script) else True)
        return self.tests[-1]

    @property
    def _next_item(self) -> Term:
        return var(f"item.{self.integers + 1}")

    def _integer(self, limits: tuple[int, int], declared: Contents | None) -> Any:
        guards, item = active_guards(), self._next_item
        self.integers += 1
        guards.items[item] = _EXAMPLE
        self.bounds &= (item >= limits[0]) & (item <= limits[1])
        self.bounds &= (item >= declared.least) & (item <= declared.greatest) if declared else TRUE
        guards.item_bounds = self.bounds
        return _EXAMPLE if self.plain else number_for(item)
