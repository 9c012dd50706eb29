"""Memory as functions of the indices: each write defines a buffer piecewise, and a read substitutes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby

from formalera.domains.core.dtypes import DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.induction import System
from formalera.domains.normal.reductions.reindex import Reduction, without_pinned
from formalera.domains.polyhedra import Facts, Solution, solve, within_group
from formalera.domains.polyhedra.inverses import without_located
from formalera.domains.terms import ONE, ZERO, Cause, Sort, Term, TermOp, const, integers, reals, substitute, var
from formalera.domains.terms import core as terms
from formalera.domains.terms.logic import FALSE, TRUE, all_of, equal, exists, select, within_box
from formalera.domains.terms.lookups import as_sum
from formalera.domains.terms.polynomials import add_up
from formalera.domains.theories.axioms import element_under
from formalera.domains.theories.distinct import as_location
from formalera.domains.theories.offsets import Offsets, as_count, as_segment, segments
from formalera.domains.theories.theory import Theory
from formalera.domains.values.definedness import improper
from formalera.engine.interpret.events import OVERWRITING, MemoryAccess
from formalera.engine.interpret.layers import StoredLayer, through
from formalera.engine.interpret.overlaps import footprint
from formalera.engine.interpret.scatters import only_writer
from formalera.engine.ir.plan import View
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import Spec, SpecOutput


def coordinates(facts: Facts, tensor: Buffer, offset: Term) -> tuple[Term, ...]:
    """The digits of an offset, in the mixed radix of the tensor's extents."""
    digits, rest = {}, offset
    for position, dim in reversed(list(enumerate(tensor.order))):
        extent = tensor.extents[dim]
        digits[dim] = facts.simplify(rest % extent) if position else rest
        rest = facts.simplify(rest // extent) if position else rest
    return tuple(digits[dim] for dim in range(len(tensor.sizes)))


def offset_in(view: View, indices: Sequence[Term]) -> Term:
    return view.offset + add_up(i * stride for i, stride in zip(indices, view.strides, strict=True))


def generic_element(tensor: Buffer) -> tuple[Term, ...]:
    return tuple(var(f"${dim}") for dim in range(len(tensor.sizes)))


def unknown_value(cause: Cause, dtype: DType, indices: Sequence[Term], tainted: Term = FALSE) -> Term:
    """Any value of a dtype."""
    if dtype.is_float:
        return reals.unknown(cause, Sort.REAL, indices, tainted)
    return _typed(reals.unknown(cause, Sort.INT, indices, tainted), dtype, *dtype.limits)


def _typed(value: Term, dtype: DType, least: Term | int, greatest: Term | int) -> Term:
    ranged = integers.within(value, least, greatest)
    return ~equal(ranged, 0) if dtype.kind == "bool" else ranged


def within_dtype(facts: Facts, tensor: Buffer) -> Buffer:
    """With its declared range cut to what its dtype holds, at the sizes where it is wider."""
    if not (contents := tensor.contents) or not tensor.dtype.is_integer:
        return tensor
    lo, hi = tensor.dtype.limits
    least = contents.least if facts.proves(contents.least >= lo) else integers.maximum(contents.least, lo)
    greatest = contents.greatest if facts.proves(contents.greatest <= hi) else integers.minimum(contents.greatest, hi)
    return replace(tensor, contents=replace(contents, least=least, greatest=greatest))


def input_element(tensor: Buffer, indices: Sequence[Term], theory: Theory | None = None) -> Term:
    if tensor.dtype.is_float:  # A read is finite, so whether the element is infinite is a condition on integers.
        value = reals.read(tensor.name, indices)
        for flag, infinity in tensor.infinities.items():
            value = select(integers.within(reals.read(flag, indices, Sort.INT), 0, 1) >= 1, infinity, value)
        return value
    contents, read = tensor.contents, reals.read(tensor.name, indices, Sort.INT)
    if theory and contents:
        return element_under(theory, read, contents.least, contents.greatest, *tensor.sizes)
    return _typed(read, tensor.dtype, *((contents.least, contents.greatest) if contents else tensor.dtype.limits))


def with_theories(spec: Spec, signature: Signature, registry: Registry) -> Spec:
    """A spec is plain data, which knows only its inputs' ranges. This one reads them as a kernel does."""
    facts = Facts.of(signature.domain)
    tensors = {t.name: within_dtype(facts, t) for t in signature.tensors if registry.trusted_theory(t)}
    unbounded = {t.name: t for t in signature.tensors if t.infinities}

    def element(bounded: Term) -> Term:
        tensor = tensors.get(read.data) if (read := bounded.args[0]).op is TermOp.READ else None
        return input_element(tensor, read.args, registry.trusted_theory(tensor)) if tensor else bounded

    def extended(read: Term) -> Term:
        return input_element(unbounded[read.name], read.args) if read.name in unbounded else read

    def searched(total: Term) -> Term:
        return as_segment(total) if total.args[1] is ONE else as_location(total)

    def reread(term: Term) -> Term:
        term = terms.rewritten(term, TermOp.BOUNDED, element) if tensors else term
        term = terms.rewritten(term, TermOp.SUM_OVER, searched) if tensors else term
        return terms.rewritten(term, TermOp.READ, extended) if unbounded else term

    def output(old: SpecOutput) -> SpecOutput:
        return replace(old, formula=reread(old.formula), stable=None if old.stable is None else reread(old.stable))

    if not (tensors or unbounded):
        return spec
    return replace(spec, outputs=tuple(map(output, spec.outputs)), updates=tuple(map(output, spec.updates)))


def promised(signature: Signature, registry: Registry = BUILT_IN_ONLY) -> Term:
    """The signature's predicates, of the inputs as a kernel reads them."""
    facts, tensors = Facts.of(signature.domain), {t.name: t for t in signature.tensors}

    def element(bounded: Term) -> Term:
        tensor = within_dtype(facts, tensors[bounded.args[0].name])
        is_plain = tensor.dtype.kind == "bool"
        return bounded if is_plain else input_element(tensor, bounded.args[0].args, registry.trusted_theory(tensor))

    conditions = (predicate.condition for predicate in signature.predicates)
    own = (c for c in conditions if tensors.keys() >= {read.name for read in terms.subterms(c, TermOp.READ)})
    return all_of(terms.rewritten(_of_the_one(condition), TermOp.BOUNDED, element) for condition in own)


def _of_the_one(denial: Term) -> Term:
    """What is said of each element of a tensor that has one is a plain fact."""
    if denial.op is not TermOp.NOT or denial.args[0].op is not TermOp.EXISTS:
        return denial
    r = without_pinned(Reduction(*terms.unbind(denial.args[0])))
    return denial if r.variables else ~r.where


def without_theories(term: Term, signature: Signature) -> Term:
    """As a spec has it, given one that reads the inputs under their built-in theories."""
    tensors = {t.name: t for t in signature.tensors if BUILT_IN_ONLY.trusted_theory(t)}

    def spelt_out(search: Term) -> Term:
        sought, read = search.args[0], search.args[1].args[0]
        first = input_element(tensors[read.name], read.args, BUILT_IN_ONLY.trusted_theory(tensors[read.name]))
        return (as_count if search.op is TermOp.SEGMENT else as_sum)(terms.rebuild(search, [sought, first]))

    def plain(bounded: Term) -> Term:
        return input_element(tensors[bounded.args[0].name], bounded.args[0].args) if bounded.data else bounded

    for op, rewrite in ((TermOp.SEGMENT, spelt_out), (TermOp.LOCATED, spelt_out), (TermOp.BOUNDED, plain)):
        term = terms.rewritten(term, op, rewrite) if tensors else term
    return term


@dataclass(frozen=True)
class KnownWrite:
    """What one write does to the element `targets`."""

    facts: Facts
    write: MemoryAccess
    tensor: Buffer
    targets: tuple[Term, ...]
    serial: tuple[int, ...]  # Tells this piece from every other of the analysis.
    reader: tuple[Term, ...] = ()  # The reader's program ids and counters, which decide what is written so far.

    @cached_property
    def _at_element(self) -> Facts:
        return self.facts.assume(within_box(self.targets, self.tensor.sizes))

    @cached_property
    def _solution(self) -> Solution:
        write = self._in_its_segment
        return solve(self._at_element, write.variables, write.where, write.coordinates, self.targets)

    @cached_property
    def _scattered(self) -> tuple[Term, Term] | None:
        """(where, value) of the only point that writes the element, if a tensor of distinct indices tells which."""
        return only_writer(self._at_element, self.write, self.targets)

    @cached_property
    def _solved(self) -> tuple[tuple[Term, ...], Term, Term]:
        """(variables, where, value) of the points that write the element."""
        facts = self._at_element
        if (scattered := self._scattered) is not None:
            return (), *scattered
        solution = self._solution
        where, value = facts.gist(solution.where), terms.moved(self._in_its_segment.value, solution.values)
        leftover, where, value = without_located(facts, solution.leftover, where, value)
        where = where if leftover == solution.leftover else facts.gist(where)
        if self.write.kind not in OVERWRITING:
            where, value = within_group(leftover, where, value)
        may_disagree = self.write.kind in OVERWRITING and not value.free.isdisjoint(leftover)
        return leftover, where, facts.assume(where).simplify(value) if may_disagree else value

    @cached_property
    def _in_its_segment(self) -> MemoryAccess:
        """The write without the variable that numbers a segment of a packed batch, if the element determines that."""
        write = self.write
        if not any(isinstance(t.data, Offsets) for t in terms.subterms(write.where, TermOp.BOUNDED)):
            return write
        hits = self._at_element.assume(write.where & all_of(map(equal, write.coordinates, self.targets)))
        found = segments(hits.proves, write.variables, write.where, self.targets)
        where, value, *coordinates = (substitute(t, found) for t in (write.where, write.value, *write.coordinates))
        variables = tuple(v for v in write.variables if v not in found)
        return replace(write, variables=variables, where=where, value=value, coordinates=tuple(coordinates))

    @property
    def _combine(self) -> Callable[[Term, Term], Term] | None:
        dtype = self.tensor.dtype
        return (_ON_FLOATS if dtype.is_float else _ON_INTEGERS if dtype.is_integer else {}).get(self.write.kind)

    def combined(self, old: Term, contributions: Term) -> Term:
        assert self._combine is not None
        return self._combine(old, contributions)

    @property
    def has_one_writer(self) -> bool:
        return self._scattered is not None or not self._solution.leftover

    @property
    def writers_agree(self) -> bool:
        leftover, _, value = self._solved
        return value.free.isdisjoint(leftover)

    @cached_property
    def where(self) -> Term:
        return exists(*self._solved[:2])

    @cached_property
    def value(self) -> Term:
        """For a store, what it leaves. For an atomic, all its contributions combined."""
        leftover, where, value = self._solved
        if self.write.kind in OVERWRITING and self.writers_agree:
            return value
        if self._combine is not None:
            sort = Sort.REAL if self.tensor.dtype.is_float else Sort.INT
            return reals.FOLDS[self.write.kind](leftover, where, value, sort)
        overwrites = self.write.kind in OVERWRITING
        reason = "an element is written more than once" if overwrites else "this atomic is not modelled"
        cause = Cause(reals.UNMODELLED, reason, self.write.site.location, self.serial)
        tainted = exists(leftover, where & improper(value))
        return unknown_value(cause, self.tensor.dtype, self.reader + self.targets, tainted)

    @cached_property
    def as_store(self) -> StoredLayer:
        """Without their masks, the values of an unrolled loop's stores are often one term."""
        facts = self._at_element
        return StoredLayer(facts, footprint(self.facts, self.write), self.where, facts.simplify(self.value))

    def over(self, old: Term, indices: Sequence[Term]) -> Term:
        """The element `indices` after this write."""
        names = dict(zip(self.targets, indices, strict=True))
        where, value = substitute(self.where, names), terms.moved(self.value, names)
        if self.write.kind in OVERWRITING:
            return select(where, value, old)
        # The atomic reads what was there, so it is to blame if that was never initialised.
        blanks = [t for t in terms.subterms(old, TermOp.UNKNOWN) if t.data is NEVER_WRITTEN]
        read = terms.replace(old, {t: reals.unknown(uninitialised(self.write), t.sort, t.args[1:]) for t in blanks})
        if self._combine is not None:
            combined, dtype = self.combined(read, value), self.tensor.dtype
            combined = combined if dtype.is_float else integers.wrap(combined, dtype.limits)
            is_neutral_elsewhere = dtype.is_float or self.write.kind == "sum"  # No integer is -inf.
            return combined if is_neutral_elsewhere and not blanks else select(where, combined, old)
        cause = Cause(reals.UNMODELLED, "this atomic is not modelled", self.write.site.location, self.serial)
        tainted = improper(read) | improper(value)
        return select(where, unknown_value(cause, self.tensor.dtype, (*self.reader, *indices), tainted), old)


_Combiners = dict[str, Callable[[Term, Term], Term]]
_ON_FLOATS: _Combiners = {"sum": reals.add, "max": reals.maximum, "min": reals.minimum}
_ON_INTEGERS: _Combiners = {"sum": Term.__add__, "max": integers.maximum, "min": integers.minimum}
NEVER_WRITTEN = Cause(reals.UNINITIALISED, "never written")


def uninitialised(reader: MemoryAccess) -> Cause:
    reason = f"uninitialised read of {reader.name}"
    return Cause(reals.UNINITIALISED, reason, reader.site.location, subject=reader.name)


@dataclass(frozen=True, slots=True)
class UnknownWrite:
    """Elements whose value is not known from here on."""

    cause: Cause
    tensor: Buffer
    where: Term  # Over the tensor's generic element.

    @property
    def serial(self) -> tuple[int, ...]:
        return self.cause.serial

    def over(self, old: Term, indices: Sequence[Term]) -> Term:
        where = substitute(self.where, dict(zip(generic_element(self.tensor), indices, strict=True)))
        return select(where, unknown_value(self.cause, self.tensor.dtype, indices), old)


Layer = KnownWrite | UnknownWrite


def _is_store(layer: Layer) -> bool:
    return isinstance(layer, KnownWrite) and layer.write.kind in OVERWRITING


def _visible(layers: Sequence[Layer]) -> Sequence[Layer]:
    """From the last store that covers the whole buffer."""
    covering = (n for n in reversed(range(len(layers))) if _is_store(layers[n]) and layers[n].where is TRUE)
    return layers[next(covering, 0) :]


@dataclass(frozen=True, slots=True)
class Memory:
    """One version of every buffer."""

    buffers: Mapping[str, Buffer]
    inputs: frozenset[str]
    registry: Registry = BUILT_IN_ONLY  # It has the theories that the inputs name.
    layers: Mapping[str, tuple[Layer, ...]] = field(default_factory=dict)  # Oldest first.
    systems: tuple[System, ...] = ()  # They define some of the unknown values in the layers.
    meant: frozenset[DType] = frozenset()  # The formats whose roundings the spec means. Values show each of those.

    def with_layer(self, layer: Layer) -> Memory:
        name = layer.tensor.name
        return replace(self, layers={**self.layers, name: (*self.layers.get(name, ()), layer)})

    def before(self, stage: int) -> Memory:
        """The version that a stage sees. Each layer's serial starts with the stage that made it."""
        kept = {name: tuple(x for x in layers if x.serial[0] < stage) for name, layers in self.layers.items()}
        return replace(self, layers={name: layers for name, layers in kept.items() if layers})

    def is_blank(self, buffer: str) -> bool:
        return buffer not in self.inputs and buffer not in self.layers

    def read(self, buffer: str, indices: Sequence[Term], blame: Cause = NEVER_WRITTEN) -> Term:
        """The element at in-bounds `indices`. `blame` is the cause to give if nothing has written it."""
        tensor = self.buffers[buffer]
        place = (const(list(self.buffers).index(buffer)), *indices)
        given = input_element(tensor, indices, self.registry.trusted_theory(tensor)) if buffer in self.inputs else None
        value = unknown_value(blame, tensor.dtype, place) if given is None else given
        for are_stores, group in groupby(_visible(self.layers.get(buffer, ())), _is_store):
            run = [*group]
            if are_stores and len(run) > LIMITS.stacked_stores:
                stores = [layer.as_store for layer in run if isinstance(layer, KnownWrite)]
                value = through(stores, tensor, value, dict(zip(generic_element(tensor), indices, strict=True)))
            else:
                for layer in run:
                    value = layer.over(value, indices)
        return value

    def read_view(self, facts: Facts, view: View, indices: Sequence[Term], blame: Cause = NEVER_WRITTEN) -> Term:
        element = coordinates(facts, self.buffers[view.buffer], facts.simplify(offset_in(view, indices)))
        return self.read(view.buffer, element, blame)

    def is_zero(self, facts: Facts, buffer: str) -> bool:
        tensor = self.buffers[buffer]
        element = generic_element(tensor)
        return facts.assume(within_box(element, tensor.sizes)).simplify(self.read(buffer, element)) is ZERO
