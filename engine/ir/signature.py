"""What a function is called with: its parameters, and the sizes they range over."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import ONE, TRUE, ZERO, Sort, Term, TermOp, reals, substitute, var, within_box
from formalera.domains.terms.core import bind
from formalera.domains.terms.polynomials import multiply_out

Layout = Literal["contiguous", "strided", "transposed"]
RARE = {"rare": True}  # Marks a field that a document holds only if it is not the default.
_TESTS = {reals.MINUS_INFINITY: "isneginf", reals.INFINITY: "isposinf"}


@dataclass(frozen=True, slots=True)
class Contents:
    """What the caller promises about a tensor's elements: least <= element <= greatest."""

    least: Term  # Over the sizes for an integer tensor; for a float one a constant, or an infinity that it may hold.
    greatest: Term
    offsets: bool = False  # They also start at `least`, never fall, and end at `greatest`.
    distinct: bool = False
    # They are distinct only along the last dimension.
    in_rows: bool = field(default=False, metadata=RARE)
    # They are distinct but for `least`, which may repeat.
    marked: bool = field(default=False, metadata=RARE)
    # The first and the last of each run of values that no element has.
    holes: tuple[tuple[int, int], ...] = field(default=(), metadata=RARE)
    # Of the steps from one offset to the next.
    longest: Term | None = field(default=None, metadata=RARE)
    sorted: bool = field(default=False, metadata=RARE)
    # They are distinct but for `greatest`, which may repeat.
    padded: bool = field(default=False, metadata=RARE)

    @property
    def theory(self) -> str | None:
        """The name of what is promised beyond the range."""
        words = (
            self.offsets and "offsets",
            self.longest is not None and f"at most {self.longest} apart",
            self.sorted and "sorted",
            self.distinct and "distinct",
            self.in_rows and "in rows",
            self.marked and f"except {self.least}",
            self.padded and "except the greatest",
            *(f"without {first}..{last}" for first, last in self.holes),
        )
        return " ".join(word for word in words if isinstance(word, str)) or None


@dataclass(frozen=True, slots=True)
class LoadedContents(Contents):
    """The elements also satisfy a theory that the user loads. Signatures are stored, so this has only its name."""

    name: str = ""

    @property
    def theory(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Buffer:
    """A tensor that owns its memory. Only the strided layout has gaps, which belong to someone else."""

    name: str
    dtype: DType
    sizes: tuple[Term, ...]
    layout: Layout = "contiguous"  # The other two need at least two dimensions.
    contents: Contents | None = None
    # It has no dimensions, and the function gets its element as a Python float.
    is_number: bool = field(default=False, metadata=RARE)

    @property
    def infinities(self) -> dict[str, Term]:
        """Those that an element may be, by the name of a flag: an integer tensor that is 1 at such elements, else 0."""
        ends = (self.contents.least, self.contents.greatest) if self.contents else ()
        return {f"{_TESTS[end]}({self.name})": end for end in ends if end.op is TermOp.INFINITY}

    @property
    def span(self) -> tuple[float, float]:
        """Of one that `is_number`."""
        assert self.contents is not None
        return float(self.contents.least.number), float(self.contents.greatest.number)

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from outermost in memory to innermost."""
        dims = tuple(range(len(self.sizes)))
        return (*dims[:-2], dims[-1], dims[-2]) if self.layout == "transposed" else dims

    @property
    def pitch(self) -> Term:
        """The size that stands for the row stride of a strided tensor."""
        return var(f"{self.name}.stride")

    @property
    def extents(self) -> tuple[Term, ...]:
        """The sizes, with the gaps counted in."""
        return (*self.sizes[:-1], self.pitch) if self.layout == "strided" else self.sizes

    @property
    def strides(self) -> tuple[Term, ...]:
        order, extents = self.order, self.extents
        inner = {d: order[position + 1 :] for position, d in enumerate(order)}
        return tuple(multiply_out(extents[e] for e in inner[d]) for d in range(len(order)))

    def free_stride(self, dim: int) -> Term:
        """A dimension of size 1 may have any stride. Where that matters, this is a size of its own."""
        return var(f"{self.name}.stride({dim})")

    @property
    def free_offset(self) -> Term:
        """Likewise, where in its storage the tensor starts, in elements."""
        return var(f"{self.name}.storage_offset()")

    def placement(self, sizes: Mapping[Term, Term]) -> tuple[tuple[Term, ...], tuple[Term, ...], Term]:
        """The arguments of `as_strided` that make the tensor, given what each size is, as in a witness."""
        shape = tuple(substitute(size, sizes) for size in self.sizes)
        # torch's strides step over a size of 0 as over a size of 1.
        usual = replace(self, sizes=tuple(ONE if size is ZERO else size for size in shape)).strides
        strides = (sizes.get(self.free_stride(d), substitute(stride, sizes)) for d, stride in enumerate(usual))
        return shape, tuple(strides), sizes.get(self.free_offset, ZERO)


@dataclass(frozen=True, slots=True)
class Scalar:
    """A parameter that is not a tensor."""

    name: str
    value: Any  # A Python literal, a DType or a Term over the sizes. A list or a tuple may hold Terms.

    def passed(self, number: Callable[[Term], Any], dtype: Callable[[DType], Any]) -> Any:
        """What a call gets, given what stands for each Term and for a DType."""

        def convert(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(convert, value))
            return number(value) if isinstance(value, Term) else dtype(value) if isinstance(value, DType) else value

        return convert(self.value)


@dataclass(frozen=True, slots=True)
class Predicate:
    """What the caller promises of some integer inputs together: `holds`, at all the indices below `sizes`."""

    text: str
    sizes: tuple[Term, ...]
    indices: tuple[Term, ...]
    holds: Term

    @property
    def condition(self) -> Term:
        """That no index breaks it. It is one such denial even if there is no index."""
        indices, sizes = (self.indices, self.sizes) if self.indices else ((var("%0"),), (ONE,))
        return ~bind(TermOp.EXISTS, Sort.BOOL, indices, within_box(indices, sizes) & ~self.holds, TRUE)


@dataclass(frozen=True, slots=True)
class Signature:
    parameters: tuple[Buffer | Scalar, ...]  # In the order of the call.
    sizes: tuple[Term, ...]  # Variables, strides last. A minimal witness minimises them in this order.
    domain: Term  # Holds every constraint on the sizes, `size >= 1` (or 0) and the bounds on strides included.
    mutable: frozenset[str] = frozenset()  # Inputs that the function may overwrite.
    predicates: tuple[Predicate, ...] = field(default=(), metadata=RARE)

    @property
    def tensors(self) -> tuple[Buffer, ...]:
        return tuple(p for p in self.parameters if isinstance(p, Buffer))

    @property
    def promised(self) -> str:
        """The predicates, for a verdict's domain."""
        return ", ".join(predicate.text for predicate in self.predicates)
