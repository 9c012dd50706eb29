"""What the engine asks of Triton's compiler, which a front end runs for it.

Triton compiles a kernel once for each *specialisation*: each way in which its integer arguments are 1, a multiple of
16 or neither, and its pointers are aligned to 16 bytes or not.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from formalera.domains.core.dtypes import DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.terms import TRUE, Sort, Term, all_of, equal, var
from formalera.domains.terms.evaluate import evaluate
from formalera.domains.terms.polynomials import factors, monomials
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.plan import (
    HOST_DESCRIPTOR,
    HOST_FLOAT,
    HOST_TABLE,
    Argument,
    Builtin,
    Kernel,
    KernelLaunch,
    Parameter,
    Plan,
    Target,
    Variant,
    View,
    received,
)
from formalera.engine.ir.signature import Buffer

Point = Mapping[Term, int]  # The sizes. It may also give a runtime argument outright, under `term * _PASSED`.
_PASSED = var("?passed")
_LONG = 1 << 24  # A constexpr size at which no loop is left with a single trip.
_LOOP = re.compile(r"\b(for|while)\b")


@dataclass(frozen=True, slots=True)
class Address:
    """All that the compiler knows of a tensor."""

    dtype: DType
    aligned: bool


@dataclass(frozen=True, slots=True)
class BuildRequest:
    kernels: Mapping[str, Kernel]
    kernel: str
    arguments: tuple[object, ...]  # As in a Variant, with an Address for a View, and numbers for terms.
    options: Mapping[str, int]
    target: Target
    assemble: bool  # Whether to go on to a binary. Layouts and memory are settled long before.


@dataclass(frozen=True, slots=True)
class Assembly:
    """One call of `tl.inline_asm_elementwise`."""

    text: str
    constraints: object
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]
    pack: object

    def alone(self, target: Target) -> BuildRequest:
        """A kernel in which each thread has several copies of it, and nothing else."""
        reads, writes = [f"x{n}" for n in range(len(self.inputs))], [f"y{n}" for n in range(len(self.outputs))]
        operands = "".join(f"load({x} + i), " for x in reads)
        lines = [
            f"def alone({', '.join(reads + writes)}):",
            "i = arange(0, 128)",
            f"values = asm({self.text!r}, {self.constraints!r}, ({operands}), DTYPES, False, {self.pack!r})",
            *(f"store({y} + i, values[{n}])" for n, y in enumerate(writes)),
        ]
        names: dict[str, Argument] = {name: Builtin(f"tl.{name}") for name in ("arange", "load", "store")}
        names.update(asm=Builtin("tl.inline_asm_elementwise"), DTYPES=self.outputs)
        kernel = Kernel("alone", "\n    ".join(lines), "", 1, tuple(map(Parameter, reads + writes)), names)
        pointers = tuple(Address(dtype, aligned=True) for dtype in self.inputs + self.outputs)
        return BuildRequest({"": kernel}, "", pointers, {"num_warps": 1}, target, assemble=True)


@dataclass(frozen=True, slots=True)
class Instruction:
    """A load that the pipeliner starts early is a "prefetch". A "sync" makes all of a program's warps wait."""

    kind: Literal["load", "prefetch", "store", "atomic", "sync", "exchange"]  # An exchange may or may not.
    file: str
    line: int
    regions: tuple[int, ...]  # The loops and branches around it, outermost first.
    shape: tuple[int, ...] = ()
    # Elements for a thread, threads for a warp, warps, and the order of the axes. Empty if it is laid out otherwise.
    layout: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class Build:
    problem: str | None = None  # Why it does not run.
    skipped: bool = False  # Whether an autotuner passes over a config with that problem.
    needs_allocator: bool = False
    code: tuple[Instruction, ...] = ()
    shared_memory: int = 0  # In bytes.


Backend = Callable[[BuildRequest], Build]  # Raises Unsupported if it cannot tell.


@dataclass(eq=False)
class Compiler:
    """For one verdict."""

    backend: Backend | None = None
    fits: dict[object, set[bool]] = field(default_factory=dict)  # Of each autotune config, in the cases so far.


class _Class(NamedTuple):
    """One way in which an argument compiles."""

    condition: Term
    term: Term
    example: int | None = None  # A constexpr has none, since the compiler sees its value.


@dataclass(frozen=True, slots=True)
class Unit:
    """One config of one launch, as the compiler sees it."""

    compiler: Compiler
    plan: Plan
    launch: KernelLaunch
    variant: Variant
    buffers: Mapping[str, Buffer]
    sizes: tuple[Term, ...]

    def build(self, point: Point, *, assemble: bool = False) -> Build:
        """Requests that compile alike are made equal, so that a backend does each once."""
        pairs = zip(self.plan.kernels[self.launch.kernel].parameters, self.variant.arguments, strict=True)
        arguments = tuple(self._passed(point, p, value) for p, value in pairs)
        kernels = {
            key: replace(k, globals={name: self._at(point, value, exactly=True) for name, value in k.globals.items()})
            for key, k in self.plan.kernels.items()
        }
        options = dict(self.variant.options)
        if options.get("num_stages", 0) > 0 and not any(_LOOP.search(k.source) for k in kernels.values()):
            del options["num_stages"]  # Only a loop has stages.
        return self.ask(BuildRequest(kernels, self.launch.kernel, arguments, options, self.plan.target, assemble))

    def ask(self, request: BuildRequest) -> Build:
        if self.compiler.backend is None:
            raise Unsupported("only Triton's compiler can settle this launch, and none was given", self.launch.location)
        return self.compiler.backend(request)

    def _passed(self, point: Point, parameter: Parameter, value: Argument) -> Any:
        passed = self._at(point, value, exactly=parameter.constexpr)
        return passed - passed % 32 + 17 if type(passed) is int and _is_opaque(parameter, value) else passed

    def _at(self, point: Point, value: Argument, *, exactly: bool) -> Any:
        """Unless `exactly`, one number stands for all that compile alike."""
        match value:
            case View():
                start = self._bytes(value)
                return Address(self.buffers[value.buffer].dtype, self._at(point, start, exactly=False) % 16 == 0)
            case (kind, base, _, _, block, padding) if kind == HOST_DESCRIPTOR:
                return kind, *(self._at(point, part, exactly=True) for part in (base, block, padding))
            case (kind, table, _) if kind == HOST_TABLE:
                return self._at(point, table, exactly=exactly)
            case (kind, _) if kind == HOST_FLOAT:
                return 1.0
            case tuple():
                return tuple(self._at(point, part, exactly=exactly) for part in value)
            case Term() if not exactly and value.sort is Sort.INT and value * _PASSED in point:
                return self._at(point, point[value * _PASSED], exactly=False)
            case Term():
                number = {Sort.INT: int, Sort.REAL: float, Sort.BOOL: bool}[value.sort]
                return self._at(point, number(evaluate(value, _all(value, point))), exactly=exactly)
            case int() if not exactly and type(value) is int and value != 1:
                width = 0 if -(1 << 31) <= value < 1 << 31 else 1 << 31 if value < 1 << 63 else 1 << 63
                return width + (17 if value % 16 else 16)
            case float() if not exactly:
                return 1.0
        return value

    def _bytes(self, view: View) -> Term:
        return view.offset * max(self.buffers[view.buffer].dtype.bits // 8, 1)

    def _classes(self) -> list[list[_Class]]:
        """For each argument that the sizes move, the ways in which it compiles. From the most aligned to the least."""

        def visit(value: Argument, constexpr: bool) -> Iterator[tuple[_Class, ...]]:
            if isinstance(value, View) and value.offset.free:
                aligned = equal((start := self._bytes(value)) % 16, 0)
                yield _Class(aligned, start, 16), _Class(~aligned, start, 17)
            elif isinstance(value, tuple) and value[:1] != (HOST_DESCRIPTOR,):
                yield from (classes for part in value for classes in visit(part, constexpr))
            elif isinstance(value, Term) and value.sort is Sort.INT and value.free:
                aligned, one = equal(value % 16, 0), equal(value, 1)
                if constexpr:  # The compiler sees each power of two in it.
                    powers = (equal(value % (2 * n), n) & ~one for n in (8, 4, 2, 1))
                    yield tuple(_Class(way, value) for way in (aligned, one, *powers))
                else:
                    yield _Class(aligned, value, 16), _Class(one, value, 1), _Class(~aligned & ~one, value, 17)

        pairs = zip(self.plan.kernels[self.launch.kernel].parameters, self.variant.arguments, strict=True)
        seen = (visit(value, p.constexpr) for p, value in pairs if not _is_opaque(p, value))
        return [*map(list, dict.fromkeys(chain.from_iterable(seen)))]

    def every_case(self, facts: Facts) -> list[tuple[Term, Point]]:
        """Each specialisation that the facts may allow: its condition, and what to compile it at."""
        cases: list[tuple[_Class, ...]] = [()]
        for classes in self._classes():
            cases = [(*case, way) for case in cases for way in classes if _is_possible(facts, (*case, way))]
            if len(cases) > LIMITS.specialisations:
                reason = f"it has {LIMITS.more_than('specialisations', 'specialisations to compile')}"
                raise Unsupported(reason, self.launch.location)
        return self._placed(facts, cases)

    def extreme_cases(self, facts: Facts) -> list[tuple[Term, Point]]:
        """The most aligned specialisation and the least, and then each class of each argument beside aligned others.

        Alignment is what lets the pipeliner take more memory, and the lack of it is what leaves plain accesses.
        """
        ways = self._classes()
        cases = [_first(facts, ways), _first(facts, [classes[::-1] for classes in ways])]
        for way in (way for classes in ways for way in classes):
            if not any(way in case for case in cases) and _is_possible(facts, [way]):
                cases.append(_first(facts, [[way], *ways]))
        return self._placed(facts, cases)

    def _placed(self, facts: Facts, cases: Sequence[Sequence[_Class]]) -> list[tuple[Term, Point]]:
        """Constexprs are taken large, and then small: the compiler removes a loop that makes a single trip."""
        found: dict[tuple[Term, Term], Point] = {}
        points: dict[Term, Point] = {}
        for large in True, False:
            for case in cases:
                constexprs = [way for way in case if way.example is None]
                where = all_of(way.condition for way in constexprs)
                for way in constexprs if large else ():
                    where &= _near_the_top(facts.assume(where), way.term)
                point = points[where] = points.get(where) or self.point(facts, where)
                found[all_of(way.condition for way in case), where] = {**point, **_examples(case, point)}
        return [(case, point) for (case, _), point in found.items()]

    def point(self, facts: Facts, case: Term) -> Point:
        if (point := smallest_point(facts.condition & case, self.sizes)) is None:
            raise Unsupported("no sizes were found to compile it at", self.launch.location)
        return point

    def exactly(self, facts: Facts, case: Term, point: Point) -> Term:
        """The part of a case that compiles just as the point does, or all of it if the point lies outside."""
        pairs = zip(self.plan.kernels[self.launch.kernel].parameters, self.variant.arguments, strict=True)
        moved = {size for p, value in pairs if p.constexpr for term in received(value) for size in term.free}
        part = case & all_of(equal(size, point.get(size, 0)) for size in moved)
        return case if facts.assume(part).is_empty() else part


def _is_opaque(parameter: Parameter, value: Argument) -> bool:
    """Whether it is a number of which the compiler sees only the type."""
    return isinstance(value, int | Term) and not (parameter.constexpr or parameter.specialised)


def _examples(case: Sequence[_Class], point: Point) -> Point:
    """For runtime arguments, since sizes that put each of several products in its class are hard to find.

    The point gives their width.
    """
    found = {}
    for _, term, example in case:
        if example is not None:
            is_wide = abs(value := int(evaluate(term, _all(term, point)))) >= 1 << 31
            found[term * _PASSED] = value - value % 16 + example % 16 if is_wide and example != 1 else example
    return found


def _near_the_top(facts: Facts, term: Term) -> Term:
    top = int(min(facts.box.bounds(term).hi, _LONG))
    floors = (top - 15, *(top >> n for n in range(1, top.bit_length())))
    return next((term >= floor for floor in floors if not facts.assume(term >= floor).is_empty()), TRUE)


def _divides(a: Term, b: Term) -> bool:
    """By their text, as one stride divides another."""
    (monomial, c), *more = monomials(a).items()
    return not more and all(
        d % c == 0 and all(factors(other).get(atom, 0) >= n for atom, n in factors(monomial).items())
        for other, d in monomials(b).items()
    )


def _is_possible(facts: Facts, case: Sequence[_Class]) -> bool:
    """Polyhedra do not know that a multiple of an aligned number is aligned."""
    *earlier, last = case
    for a, b in (pair for other in earlier for pair in ((other, last), (last, other))):
        if a.example == 16 and b.example in (1, 17) and _divides(a.term, b.term):
            return False
    return not facts.assume(all_of(way.condition for way in case)).is_empty()


def _first(facts: Facts, ways: Sequence[Sequence[_Class]]) -> list[_Class]:
    """For each argument in turn, the first of its classes that is still possible."""
    chosen: list[_Class] = []
    for classes in ways:
        chosen += islice((way for way in classes if _is_possible(facts, [*chosen, way])), 1)
    return chosen


def _all(value: Argument, point: Point) -> Point:
    """A variable that no fact mentions may as well be 0."""
    return {size: point.get(size, 0) for term in received(value) for size in term.free}
