"""A Plan: everything that a host function does on the device, as plain data.

Sizes, offsets and scalar arguments are terms over the signature's sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Literal

from formalera.domains.core.dtypes import DType
from formalera.domains.core.primitives import Location
from formalera.domains.terms import FALSE, TRUE, Term
from formalera.engine.ir.signature import RARE, Buffer
from formalera.engine.ir.verdict import Circumstances, Code


@dataclass(frozen=True, slots=True)
class View:
    """Element `indices` is element `offset + sum(index * stride)` of the buffer, and has its dtype."""

    buffer: str
    offset: Term
    sizes: tuple[Term, ...]
    strides: tuple[Term, ...]


@dataclass(frozen=True, slots=True)
class Builtin:
    """A function, class or enum member that is known by name.

    The prefix says whose it is: `tl.load` (also for `tl.math` and `tl.core`), `libdevice.rsqrt`,
    `cuda.gdc_wait` (`tl.extra.cuda`), `triton.cdiv`, `python.min`, `math.sqrt`, `tl.PropagateNan.ALL`.
    """

    name: str


@dataclass(frozen=True, slots=True)
class Function:
    """A @triton.jit or constexpr function."""

    key: str  # Into Plan.kernels.


@dataclass(frozen=True, slots=True)
class Foreign:
    """A Python object that a Plan cannot hold. Using it is not modelled."""

    description: str


# A Term is an integer, a condition or, for a float that the host computed from sizes, a real.
Constant = bool | int | float | str | Term | DType | Builtin | Function | Foreign | None
Argument = Constant | View | tuple["Argument", ...]
# A tensor descriptor made on the host is the tuple (HOST_DESCRIPTOR, base, shape, strides, block shape, padding).
HOST_DESCRIPTOR = Builtin("triton.TensorDescriptor")
# A small CPU tensor that a torch operation is given is the tuple (HOST_TENSOR, nested values, dtype).
# A large one that holds a single number is (HOST_TENSOR, the number, dtype, sizes).
HOST_TENSOR = Builtin("torch.tensor")
# A float that the host read from a tensor, and passes by value, is the tuple (HOST_FLOAT, a view with no dimensions).
HOST_FLOAT = Builtin("torch.Tensor.item")
# A table of pointers is the tuple (HOST_TABLE, a view of it, a view of what each element of its buffer points to).
HOST_TABLE = Builtin("torch.Tensor.data_ptr")


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    constexpr: bool = False
    dtype: DType | None = None  # A scalar type that an annotation fixes.
    specialised: bool = True  # Whether the value 1 becomes a constexpr.
    aligned: bool = True  # Whether the compiler is told of a multiple of 16.


@dataclass(frozen=True, slots=True)
class Kernel:
    name: str
    source: str  # Dedented, from `def` on.
    file: str
    line: int  # Of `def`.
    parameters: tuple[Parameter, ...]
    # Each global that the source names, by the longest dotted path that goes through modules and
    # enums alone: "tl.math.exp", "tl.float32", "helper", "range". `tl.constexpr` wrappers are removed.
    globals: Mapping[str, Argument]
    compile_time: bool = False  # A constexpr function: plain Python, run by the compiler.
    noinline: bool = False


@dataclass(frozen=True, slots=True)
class Variant:
    """One way that a launch may go: an autotune config, with the heuristics applied."""

    label: str  # The config, such as "BLOCK=64, num_warps=4". Empty without autotuning.
    grid: tuple[Term, Term, Term]
    arguments: tuple[Argument, ...]  # One for each of the kernel's parameters.
    options: Mapping[str, int] = field(default_factory=dict)  # For the compiler's back end, such as `num_warps`.


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    """With more than one variant, the tuner may first run each of them many times."""

    kernel: str  # Into Plan.kernels.
    variants: tuple[Variant, ...]
    location: Location
    zeroed: frozenset[str] = frozenset()  # Buffers that the tuner zeroes, only when it tunes.
    restored: frozenset[str] = frozenset()  # Buffers that it puts back after each trial.
    # The tuner's number, then what it caches its choice under. Launches with equal keys get one config.
    key: tuple[Argument, ...] | None = None
    loose_key: bool = False  # Whether calls that compile differently may share a key.
    allocator: bool = False  # Whether Triton has one, for the memory that a descriptor made in the kernel lives in.
    uses_shared: bool = False  # Whether the host code was told that the compiled kernel has some shared memory.


@dataclass(frozen=True, slots=True)
class TorchCall:
    """What it takes to run a torch operation again, or to derive its formula again."""

    overload: str
    arguments: Mapping[str, Argument]  # By the names of the operator's schema.
    result: int | None  # Which of the tensors that it returns is the target, if any is.

    @property
    def options(self) -> tuple[Argument, ...]:
        names = sorted(self.arguments)
        return self.overload, self.result, *((name, without_views(self.arguments[name])) for name in names)


@dataclass(frozen=True, slots=True)
class Compute:
    """A torch operation: target[indices] = formula. It reads all its sources before it writes.

    The formula reads source k as `reals.read(str(k), ...)`, with the sort of that source's dtype.
    """

    name: str  # Such as "aten.copy_".
    target: View
    sources: tuple[View, ...]
    indices: tuple[Term, ...]  # A variable for each dimension of the target.
    formula: Term | None  # None if the operation is not modelled.
    location: Location
    arithmetic: bool = False  # Anything but a copy, a cast or a fill.
    call: TorchCall | None = field(default=None, compare=False, repr=False)
    # With no formula, what tells it from another call of the operator: the arguments, without their tensors.
    options: tuple[Argument, ...] = ()
    raises: bool = False  # Whether it stands for Python's arithmetic on one float, which raises outside its domain.


@dataclass(frozen=True, slots=True)
class Observation:
    """A tensor that the host reads, or returns ahead of a backward pass, after this many steps."""

    name: str
    view: View
    steps: int
    answer: bool | None = None  # If the host tests its one element: how that went.
    item: Term | None = field(default=None, metadata=RARE)  # If it takes that element as an integer: its variable.


@dataclass(frozen=True, slots=True)
class Halt:
    """Why a trace has no outputs. A broken contract was seen at the Plan's example sizes."""

    kind: Literal["contract", "unsupported"]
    message: str
    location: Location | None
    code: Code = Code.RAISES  # Of a broken contract.


@dataclass(frozen=True, slots=True)
class Target:
    """What the kernels are compiled for."""

    name: str = "H100"
    capability: int = 90
    shared_memory: int = 232448  # The most bytes that one program can ask for.
    f32_default: str | None = None  # TRITON_F32_DEFAULT.
    compile_all: bool = False  # FORMALERA_COMPILE_ALL: even the launches that the quick check clears.

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90


@dataclass(frozen=True, slots=True)
class Start:
    """A module's weight that is not proved to start with the values of the problem's, which is the input `name`."""

    name: str
    location: Location | None
    shows: str | None  # The difference that building both under one seed showed, if it showed one,
    element: tuple[int, ...] | None = None  # and where, unless nearly every element differed.
    uncopied: str | None = None  # Why a harness that copies the weights passes over this one.


@dataclass(frozen=True, slots=True)
class Plan:
    region: Term  # The sizes for which the host function does exactly this. Within the domain.
    example: Mapping[str, int]  # The sizes that it was traced at.
    # What the host allocated, uninitialised: contiguous, dimensions in memory order. Each input is
    # a buffer too, under its name in the signature.
    buffers: tuple[Buffer, ...] = ()
    kernels: Mapping[str, Kernel] = field(default_factory=dict)
    steps: tuple[KernelLaunch | Compute, ...] = ()
    outputs: tuple[View, ...] = ()  # The tensors returned, flattened.
    halt: Halt | None = None
    triton: tuple[int, int] = (3, 9)  # The release whose rules apply.
    target: Target = Target()
    assumptions: tuple[str, ...] = ()  # Such as what device queries answered.
    # If it halts at reading a tensor's values: the whole call, for each way that its tests may go. The region
    # of each bounds the variables that stand for the integers it read.
    paths: tuple[Plan, ...] = ()
    circumstances: Circumstances = field(default_factory=Circumstances)  # In others it may have another Plan.
    observed: tuple[Observation, ...] = ()
    given: frozenset[str] = frozenset()  # Buffers that start with any values, as inputs do: the outputs' gradients.
    starts: tuple[Start, ...] = ()
    # Buffers that stand for a module's own tensors, which outlive the call. The first write to each gives its contents.
    kept: frozenset[str] = frozenset()


def views_in(argument: Argument) -> Iterator[View]:
    if isinstance(argument, View):
        yield argument
    for part in argument if isinstance(argument, tuple) else ():
        yield from views_in(part)


def without_views(argument: Argument) -> Argument:
    if isinstance(argument, tuple):
        return tuple(map(without_views, argument))
    return Foreign("a tensor") if isinstance(argument, View) else argument


def buffers_in(argument: Argument) -> Iterator[str]:
    return (view.buffer for view in views_in(argument))


def received(argument: Argument) -> Iterator[Term]:
    """The terms that a kernel receives: of a view, only its offset."""
    if isinstance(argument, Term | View):
        yield argument if isinstance(argument, Term) else argument.offset
    for part in argument if isinstance(argument, tuple) else ():
        yield from received(part)


def identical(a: object, b: object) -> bool:
    """For parts of Plans. Stricter than ==: a kernel can tell 1 from 1.0 and from True."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(identical, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return identical(tuple(a.items()), tuple(b.items()))
    if is_dataclass(a):
        return all(identical(getattr(a, part.name), getattr(b, part.name)) for part in fields(a) if part.compare)
    return repr(a) == repr(b) if isinstance(a, float) else a == b


@dataclass(frozen=True, slots=True)
class Gap:
    """Why some sizes have no Plan."""

    reason: str
    location: Location | None
    covered: Term = TRUE  # Where Plans for several circumstances overlap: the sizes that have one for each.


@dataclass(frozen=True, slots=True)
class Trace:
    plans: tuple[Plan, ...]
    uncovered: Term = FALSE  # The part of the domain that no Plan is known to hold for.
    gap: Gap | None = None
