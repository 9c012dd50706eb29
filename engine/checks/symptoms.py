"""What a replay has to observe, for each way in which a property can fail. A `stage` counts the steps of a Plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from formalera.domains.core.interval import Interval
from formalera.domains.floats.hazards import Hazard
from formalera.domains.terms import Term
from formalera.engine.interpret.events import MemoryAccess, Site
from formalera.engine.ir.obligations import Symptom
from formalera.engine.ir.plan import Plan, Start, View
from formalera.engine.ir.spec import SpecOutput
from formalera.engine.ir.verdict import Code


@dataclass(frozen=True, slots=True)
class Element:
    """The generic element of a returned tensor."""

    name: str
    view: View
    indices: tuple[Term, ...]


@dataclass(frozen=True)
class AtSizes(Symptom):
    """A fault of the host code, which the sizes alone decide. The values of `terms` follow the text."""

    condition: Term
    text: str
    terms: tuple[Term, ...] = ()


@dataclass(frozen=True)
class UnsafeStatement(Symptom):
    stage: int
    site: Site
    code: Code


@dataclass(frozen=True)
class ChangedInput(Symptom):
    write: MemoryAccess


@dataclass(frozen=True)
class Collision(Symptom):
    """Two programs, or two lanes of one, touch one element."""

    stage: int
    first: Site
    second: Site
    between_programs: bool
    may_wait: bool  # Whether a store may have to wait for a load before it, which a replay cannot see.


@dataclass(frozen=True)
class UndefinedOutput(Symptom):
    element: Element
    unwritten: bool  # Else an undefined value is written there.


@dataclass(frozen=True)
class WrongValue(Symptom):
    element: Element
    formula: Term
    infinities: bool = False  # Whether an infinity of the formula counts, too.
    rounded: tuple[Term, Term] | None = None  # The kernel's term and the spec's, if that means some of its roundings.


@dataclass(frozen=True)
class ChangedByTrials(Symptom):
    """The element differs if the tuned launch at `stage` runs twice."""

    element: Element
    stage: int


@dataclass(frozen=True)
class ChangedBySecondCall(Symptom):
    elements: tuple[Element, ...]
    fills: tuple[int, ...]  # The stages that fill the module's own tensors, which only the first call runs.
    later: Plan  # Any later call, with those tensors undefined. If that is proved, no state is kept after all.


@dataclass(frozen=True)
class StartMatters(Symptom):
    """A result of the spec changes with the weight, where the two modules start apart."""

    start: Start


@dataclass(frozen=True)
class IgnoredInput(Symptom):
    """No step reads this input, and the spec changes with it. So of two calls that differ only there, one is wrong."""

    name: str
    element: Element
    formula: Term


@dataclass(frozen=True)
class HostRaises(Symptom):
    """A float that the host has read is one that Python raises on, and the spec's results are finite."""

    operand: View
    fatal: Interval
    results: tuple[tuple[Element, Term], ...]


@dataclass(frozen=True)
class FloatLoss(Symptom):
    """In floats, an element is further from its exact value than the reference's own bound allows."""

    view: View
    output: SpecOutput
    hazard: Hazard
    quantity: Term | None = None  # The kernel's value at which the proof stopped.
    # What a smaller witness has to keep: that the loss is glaring, and shows in so many elements.
    glaring: bool = False
    count: int = 1
    last_only: bool = False  # Only the last few elements are compared, which one program mostly writes.

    @property
    def element(self) -> Element:
        return Element(self.output.name, self.view, self.output.indices)


@dataclass(frozen=True)
class RejectedValue(Symptom):
    """A loaded check's own test is true of the element's value and the spec's."""

    element: Element
    formula: Term | None
    is_wrong: Callable[[float, float | None], bool]
    inputs: Mapping[tuple[str, tuple[Term, ...]], float]  # Elements to set, by their tensor and indices.


def sites_of(symptom: Symptom | None) -> tuple[Site, ...]:
    """The places in a kernel that its replay looks at: two for a race, none for a fault of the outputs."""
    match symptom:
        case UnsafeStatement(site=site) | ChangedInput(write=MemoryAccess(site=site)):
            return (site,)
        case Collision():
            return symptom.first, symptom.second
    return ()
