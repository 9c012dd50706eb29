"""A step of a Plan, ready to run."""

from dataclasses import dataclass

from formalera.domains.core.primitives import Block
from formalera.engine.ir.plan import Compute, KernelLaunch, Variant


@dataclass(frozen=True, slots=True)
class Stage:
    """A launch has its config chosen and its kernel lowered."""

    step: KernelLaunch | Compute
    variant: Variant | None = None
    program: Block | None = None
