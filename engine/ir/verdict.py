"""What the engine concludes. Plain data that is cheap to import."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Literal

from formalera.domains.core.primitives import Location

if TYPE_CHECKING:
    from formalera.engine.ir.signature import Signature

Kind = Literal["UNSAFE", "RACE", "COUNTEREXAMPLE", "PRECISION", "CONTRACT"]
Answer = bool | int | str | None


class Code(StrEnum):
    """What is wrong, whatever the message's wording. Stored findings hold these values, so none ever changes."""

    kind: Kind

    def __new__(cls, value: str, kind: Kind = "UNSAFE") -> Code:
        code = str.__new__(cls, value)
        code._value_, code.kind = value, kind
        return code

    OUT_OF_BOUNDS = "out-of-bounds", "UNSAFE"
    OVERFLOW = "overflow", "UNSAFE"
    NEGATIVE_DIVISION = "negative-division", "UNSAFE"
    DIVISION_BY_ZERO = "division-by-zero", "UNSAFE"
    BAD_STEP = "bad-step", "UNSAFE"  # Of a loop.
    UNDEFINED_VALUE = "undefined-value", "UNSAFE"
    UNINITIALISED_READ = "uninitialised-read", "UNSAFE"
    FALSE_PROMISE = "false-promise", "UNSAFE"
    CANNOT_LAUNCH = "cannot-launch", "UNSAFE"  # It does not build for the device, or does not fit on it.
    GRID_LIMIT = "grid-limit", "UNSAFE"

    RACE_BETWEEN_PROGRAMS = "race-between-programs", "RACE"
    RACE_BETWEEN_LANES = "race-between-lanes", "RACE"
    RACE_BETWEEN_WARPS = "race-between-warps", "RACE"
    RACE_WITH_PREFETCH = "race-with-prefetch", "RACE"  # The pipeliner or the copy engine runs ahead.

    WRONG_VALUE = "wrong-value", "COUNTEREXAMPLE"
    WRONG_INITIAL_WEIGHTS = "wrong-initial-weights", "COUNTEREXAMPLE"
    UNWRITTEN_OUTPUT = "unwritten-output", "COUNTEREXAMPLE"
    AUTOTUNE_LEFTOVERS = "autotune-leftovers", "COUNTEREXAMPLE"
    PLUGIN = "plugin", "COUNTEREXAMPLE"  # From a loaded check.

    NARROW_FORMAT = "narrow-format", "PRECISION"
    UNSTABLE = "unstable", "PRECISION"  # Overflow or absorption in floats.

    CHANGED_INPUT = "changed-input", "CONTRACT"
    WRONG_OUTPUT_TYPE = "wrong-output-type", "CONTRACT"  # Their number, a shape or a dtype.
    RAISES = "raises", "CONTRACT"  # Also a kernel that Triton refuses to compile or launch.
    KEEPS_STATE = "keeps-state", "CONTRACT"
    TORCH_DOES_THE_WORK = "torch-does-the-work", "CONTRACT"
    GATE_RULE = "gate-rule", "CONTRACT"


@dataclass(frozen=True, slots=True)
class Circumstances:
    """How a call is made, where that is not as the first call of a plain script."""

    answers: tuple[tuple[str, Answer], ...] = ()  # To what the host code asks, such as ("x.requires_grad", True).
    earlier: tuple[tuple[Mapping[str, int], int], ...] = ()  # Calls that changed its state: sizes, and how many.
    may_fall_back: bool = False  # Whether torch may do the work, as where a gradient is wanted.
    may_narrow: bool = False  # Whether the caller asks for half precision.

    @property
    def call(self) -> int:
        return 1 + sum(count for _, count in self.earlier)

    def __str__(self) -> str:
        parts = ["with " + ", ".join(f"{text} = {answer}" for text, answer in self.answers)] if self.answers else []
        sizes = dict.fromkeys(", ".join(f"{name}={n}" for name, n in at.items()) for at, _ in self.earlier if at)
        after = f", after calls at {'; '.join(list(sizes)[:3])}{' and more' * (len(sizes) > 3)}" if sizes else ""
        return "; ".join(parts + ([f"in call {self.call}{after}"] if self.earlier else []))


@dataclass(frozen=True, slots=True)
class Patch:
    """A rectangle of lanes that are all "offending", "active" or "masked"."""

    state: str
    row: int
    column: int
    height: int
    width: int


@dataclass(frozen=True, slots=True)
class Picture:
    """One tile over a tensor. Columns run along the tensor's innermost dimension, and rows along all the others."""

    tensor: str
    sizes: tuple[int, ...]
    area: tuple[int, int]  # The tensor's rows and columns.
    tile: tuple[int, ...]
    lanes: Mapping[str, int]  # How many are in each state.
    patches: tuple[Patch, ...]  # The offending ones first. A very scattered tile is cut short.


@dataclass(frozen=True, slots=True)
class Recipe:
    """One tensor's elements: `mean`, plus `scale` times a draw from `shape`.

    For the shapes "least" and "greatest", they lie that many positive draws inside that end of the range.
    """

    shape: str = "normal"
    scale: float = 1.0
    mean: float = 0.0
    shared: float = 0.0  # Plus this times a standard normal, which is the same in every tensor.
    height: float = 0.0  # Plus this, in a part of the longest dimension:
    span: tuple[float, float] = (0.0, 0.0)  # between these shares of its length, and in one place at least.
    alternates: bool = False  # Whether the sign flips from each element to the next.
    whole: bool = False  # Whether they are rounded to whole numbers.
    period: int = 0  # If set, only the last index matters, and the draws repeat along it. For a huge tensor.
    rows: int = 1  # With a period: this many different rows take turns, by the index before the last.


@dataclass(frozen=True, slots=True)
class Band:
    """The values that the reference's bound allows an element of an output."""

    element: tuple[int, ...]
    least: float
    greatest: float


@dataclass(frozen=True, slots=True)
class Draw:
    """What it takes to generate a witness's inputs again: a replay's Pattern, and the elements that were set."""

    shape: str
    scale: float
    factors: tuple[float, ...]
    seed: int
    overrides: Mapping[tuple[str, tuple[int, ...]], float | int]
    recipes: tuple[Recipe | None, ...] = ()


@dataclass(frozen=True, slots=True)
class Harness:
    """How the modules of a KernelBench problem are set up."""

    training: bool
    copy_weights: bool
    is_class: bool  # Whether the solution is a module too, and not a function of the inputs and the weights.


@dataclass(frozen=True, slots=True)
class Invocation:
    """How to call the function that has a fault."""

    path: str  # Absolute: its file or, with `module`, the folder that is searched first.
    module: str | None
    attribute: str
    signature: Signature
    keywords: tuple[str, ...]  # The function's names for the last parameters.
    outputs: tuple[str, ...] = ()  # The spec's names for what it returns.
    backward: bool = False
    reference: tuple[str, str | None, str] | None = None  # Its path, module and attribute, likewise.
    harness: Harness | None = None  # If the reference is a problem's `Model`.
    tolerance: float | None = None  # The claim's.


@dataclass(frozen=True, slots=True)
class Witness:
    """Sizes at which a fault was replayed, and what the replay showed."""

    label: Literal["minimal", "typical"]
    sizes: Mapping[str, int]
    shows: str  # Such as "y[0, 0]: kernel 0.25, spec 1.5".
    inputs: str = ""  # The values that it needs, such as "standard normal".
    draw: Draw | None = None
    config: str = ""
    programs: tuple[tuple[int, int, int], ...] = ()  # The one that shows it, then any that it races with.
    picture: Picture | None = None
    extreme: bool = False  # Whether it needs values that a test with random inputs would not draw.
    circumstances: Circumstances = Circumstances()
    bands: tuple[Band, ...] = ()  # For a loss in floats: some that the kernel was outside of, the worst first.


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
    invocation: Invocation | None = None  # The engine does not know it.
    code: Code | None = None  # The first release stored none.
    subject: str = ""  # As in an Obligation.
    bound: FloatBound | None = None  # For PRECISION: the proof that stopped here. Reports take it from the Verdict.
    formulas: tuple[str, ...] = ()  # For a wrong value: lines with the kernel's, the spec's, and where they part.


@dataclass(frozen=True, slots=True)
class AccessRow:
    """A load, store or atomic, over every size and config."""

    location: Location
    operation: Literal["load", "store", "atomic"]
    tensor: str
    indices: tuple[str, ...]  # For each dimension, a range that holds every index: "0..T-1".
    extent: tuple[str, ...]
    safe: bool
    faults: tuple[int, ...] = ()  # Into Verdict.faults. With none, an access that is not safe is undecided.


@dataclass(frozen=True, slots=True)
class Remark:
    """A note from a loaded domain."""

    domain: str
    message: str
    location: Location | None
    only: str | None = None  # The configs or sizes that have it, unless all do.


@dataclass(frozen=True, slots=True)
class Reading:
    """What each domain knows of one value at a line."""

    case: str  # The launch, its config and the sizes.
    location: Location
    name: str  # "value", a part of an access, or a variable that a loop carries.
    type: str
    values: Mapping[str, str]  # By domain.


@dataclass(frozen=True, slots=True)
class Inference:
    """A step of a proof."""

    goal: str  # "safety" or "outputs".
    method: Literal["rule", "isl", "z3"]
    rule: str  # Its name. Empty for the solvers.
    claim: str
    given: str


@dataclass(frozen=True, slots=True)
class ErrorStep:
    """How large the rounding error may have grown by the end of one line."""

    location: Location
    roundings: float  # In roundings of float32 (or of float64), relative to the terms that the line's value is made of.
    format: str  # The narrowest that the line rounds to.
    note: str = ""  # What is wrong here, if the proof stopped at this line.


@dataclass(frozen=True, slots=True)
class FloatBound:
    """What was proved of one output in floats."""

    output: str
    factor: float  # Its error is at most this many times the reference's own bound. Infinite if that was not proved.
    roundings: int  # The longest chain of roundings that one input passes through.
    steps: tuple[ErrorStep, ...] = ()  # In the order in which the lines run.
    tolerance: float | None = None  # If set, it is not the spec's formula, but lies within this * (1 + |spec|).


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
    assumptions: tuple[str, ...] = ()  # For FAILED: of all that was proved beside the faults.
    accesses: tuple[AccessRow, ...] = ()  # Only without a spec.
    undecided: tuple[str, Location | None] | None = None  # For FAILED: what would be UNKNOWN without the faults.
    gap: tuple[str, Location | None] | None = None  # For BOUNDED and FAILED: why some sizes are not covered.
    envelope: str | None = None  # For a pass in floats: the values of the inputs that it covers, in words.
    bounds: tuple[FloatBound, ...] = ()  # For each output that the float proof looked at, over all sizes and configs.
    domains: tuple[str, ...] = ()  # The names of those that were loaded.
    remarks: tuple[Remark, ...] = ()
    readings: tuple[Reading, ...] = ()  # Only for `--dump`.
    proof: tuple[Inference, ...] = ()  # Only for `--proof`, of a pass.
    code: Code | None = None  # For UNKNOWN: of the obligation that was neither proved nor refuted, if that is why.
    formulas: tuple[str, ...] = ()  # For UNKNOWN: as in a Fault, if that is about a value.
