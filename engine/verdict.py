"""What the engine concludes. Plain data that is cheap to import."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from formalera.domains.primitives import Location

Kind = Literal["UNSAFE", "RACE", "COUNTEREXAMPLE", "PRECISION", "CONTRACT"]


@dataclass(frozen=True, slots=True)
class Witness:
    """Sizes at which a fault was replayed, and what the replay showed."""

    label: Literal["minimal", "typical"]
    sizes: Mapping[str, int]
    shows: str  # Such as "y[0, 0]: kernel 0.25, spec 1.5".
    inputs: str = ""  # The values that it needs, such as "standard normal".


@dataclass(frozen=True, slots=True)
class Fault:
    kind: Kind
    message: str  # Names no size or value, so the same fault has the same message in every run.
    location: Location | None  # The suspect.
    witnesses: tuple[Witness, ...]  # The minimal one first.
    only_when: str | None = None  # The sizes at which it does not occur: "never", "T <= 4096".
    only_when_proved: bool = False  # Otherwise it was tested.
    configs: tuple[str, ...] = ("",)  # The labels of the autotune configs that have it.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Verdict:
    result: Literal["PASSED", "FAILED", "UNKNOWN"]
    level: Literal["PROVED", "BOUNDED"] | None = None
    domain: str = ""  # The sizes that the verdict is about; for BOUNDED, those that were covered.
    faults: tuple[Fault, ...] = ()
    reason: str | None = None  # Why it is UNKNOWN, and what the user can do.
    location: Location | None = None  # Where it became UNKNOWN.
    configs_passed: int = 0
    configs_total: int = 1
    assumptions: tuple[str, ...] = ()
