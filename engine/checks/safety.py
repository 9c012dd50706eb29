"""Bounds, overflow, undefined addresses, compiler promises, grid limits and changed inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from formalera.domains.core.budget import working_on
from formalera.domains.core.primitives import Location, Loop, Op, While
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Term, TermOp, all_of, within_box
from formalera.domains.terms.core import BINDERS, subterms, unbind
from formalera.domains.terms.integers import unwrapped
from formalera.domains.terms.polynomials import atoms, multiply_out
from formalera.domains.terms.printing import show
from formalera.domains.values.definedness import taint
from formalera.engine.checks.symptoms import AtSizes, ChangedInput, UnsafeStatement
from formalera.engine.interpret.events import READ, UNCHECKED, Control, Event, MemoryAccess, Promise
from formalera.engine.interpret.memory import Memory, coordinates
from formalera.engine.ir.obligations import Obligation, unless_impossible
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.verdict import Code

GRID_LIMITS = (2**31 - 1, 65535, 65535)
_MACHINE = frozenset({TermOp.WRAP, TermOp.TRUNCDIV, TermOp.TRUNCMOD})
_TAKES_RESIDUES = (_MACHINE - {TermOp.WRAP}) | {
    TermOp.FLOORDIV,
    TermOp.MOD,
    TermOp.BITWISE,
    TermOp.SHIFTED,
    TermOp.NONNEGATIVE,
    TermOp.ZERO,
}


def _is_element(tensor: Buffer, access: MemoryAccess) -> Term:
    inside = within_box([access.offset], [multiply_out(tensor.extents)])
    return inside & (access.coordinates[-1] < tensor.sizes[-1]) if tensor.layout == "strided" else inside


def check_bounds(facts: Facts, stage: int, access: MemoryAccess, tensor: Buffer) -> Iterator[Obligation]:
    access = replace(access, where=access.where & access.lemma)
    if tensor.sizes and facts.assume(access.where).proves(within_box(access.coordinates, tensor.sizes)):
        return
    verb = "read" if access.kind == READ else "write"
    message, subject = f"out-of-bounds {verb} of {access.name}", f"{verb} {access.name}"
    # An address that has gone wrong before it gets here is reported there.
    sound = all_of(~bad for _, _, bad in _hazards(access.offset, TRUE))
    if sound is not TRUE and tensor.sizes:  # Where nothing wraps, the address splits into coordinates after all.
        inside = facts.assume(access.where).assume(sound)
        if inside.proves(within_box(coordinates(inside, tensor, inside.simplify(access.offset)), tensor.sizes)):
            return
    bad = access.where & sound & ~_is_element(tensor, access)
    symptom = UnsafeStatement(stage, access.site, Code.OUT_OF_BOUNDS)
    for obligation in unless_impossible(facts, bad, Code.OUT_OF_BOUNDS, message, access.site.location, symptom):
        yield replace(obligation, subject=subject, notes=tuple(_ranges_needed(facts, access, tensor)))


def _ranges_needed(facts: Facts, access: MemoryAccess, tensor: Buffer) -> Iterator[str]:
    """For an index that is a loaded integer plus a term of the sizes, the range that would make it safe."""
    inside = facts.assume(access.where)
    for index, size in zip(
        coordinates(inside, tensor, unwrapped(access.offset, unsigned=True)), tensor.sizes, strict=True
    ):
        for atom in atoms(index):
            shift = index - atom
            is_loaded = atom.op is TermOp.BOUNDED and atom.args[0].op is TermOp.READ and shift.free <= facts.free
            if is_loaded and TermOp.READ not in shift.ops and not inside.proves(within_box([index], [size])):
                yield f"the elements of {atom.args[0].data} must lie in {show(-shift)}..{show(size - 1 - shift)}"


def _hazards(term: Term, where: Term, modular: bool | None = False) -> Iterator[tuple[Code, str, Term]]:
    """(code, description, condition) for each machine operation that simplifying did not remove.

    An unsigned wrap is defined, and is modelled exactly. It is taken as meant once it is `modular`: under a division,
    a bitwise operation or a comparison, as in a hash or a range test. None counts every wrap.
    """
    if _MACHINE.isdisjoint(term.ops) or term.op in UNCHECKED:
        return
    if term.op in BINDERS:
        _, inside, body = unbind(term, where.free)
        yield from _hazards(body, where & inside, modular)
        return
    inner = modular if modular is None else modular or term.op in _TAKES_RESIDUES
    for position, arg in enumerate(term.args):
        if term.op is TermOp.SELECT and position:
            yield from _hazards(arg, where & (term.args[0] if position == 1 else ~term.args[0]), inner)
        elif term.op is TermOp.AND:
            yield from _hazards(arg, where & all_of(a for a in term.args if _MACHINE.isdisjoint(a.ops)), inner)
        else:
            yield from _hazards(arg, where, inner)
    if term.op is TermOp.WRAP:
        (value,), (least, greatest) = term.args, term.data
        description = f"{'int' if least else 'uint'}{(greatest - least).bit_length()} overflow"
        if least or not modular:
            yield Code.OVERFLOW, description, where & ((value < least) | (value > greatest))
    elif term.op in _MACHINE:
        n, d = term.args
        where &= all_of(~bad for arg in term.args for _, _, bad in _hazards(arg, TRUE, inner))  # Blame the first cause.
        yield Code.NEGATIVE_DIVISION, "a division with a negative operand", where & ((n < 0) | (d < 0))
        yield Code.DIVISION_BY_ZERO, "a division by zero", where & (d >= 0) & (d <= 0)


def _divisors_positive(facts: Facts, control: Control) -> bool:
    return facts.assume(control.where).proves(
        all_of(t.args[1] > 0 for t in subterms(control.term, TermOp.TRUNCDIV, TermOp.TRUNCMOD))
    )


def check_control(facts: Facts, stage: int, control: Control) -> Iterator[Obligation]:
    site, undefined = control.site, (Code.UNDEFINED_VALUE, "an undefined value", taint(control.term))
    # A loop is summarised as if its bounds never wrapped.
    hazards = _hazards(control.term, TRUE, None if isinstance(site.statement, Loop | While) else False)
    for code, description, bad in dict.fromkeys((*hazards, undefined)):
        # Truncation is modelled exactly. Only in an address or a mask may the compiler assume that it floors.
        harmless = (
            code is Code.NEGATIVE_DIVISION and not isinstance(site.statement, Op) and _divisors_positive(facts, control)
        )
        if bad is not FALSE and not harmless:
            message, symptom = f"{description} reaches the {control.role}", UnsafeStatement(stage, site, code)
            yield from unless_impossible(
                facts, control.where & bad, code, message, site.location, symptom, control.role
            )


def check_promise(facts: Facts, stage: int, promise: Promise) -> Iterator[Obligation]:
    site, inside, code = promise.site, facts.assume(promise.where), Code(promise.violation)
    claim, symptom = inside.simplify(promise.claim), UnsafeStatement(stage, site, code)
    if not inside.proves(claim):
        yield from unless_impossible(inside, ~claim, code, promise.message, site.location, symptom, promise.subject)


def legal_grid(facts: Facts, grid: tuple[Term, ...]) -> Term:
    """Triton launches nothing for an empty grid, so its other axes may be as long as an int32 allows."""
    if any(facts.simplify(axis) is ZERO for axis in grid):
        return within_box(grid, [1 << 31] * len(grid))
    return within_box(grid, [limit + 1 for limit in GRID_LIMITS]) & (multiply_out(grid) <= GRID_LIMITS[0])


def check_grid(facts: Facts, grid: tuple[Term, ...], location: Location) -> Iterator[Obligation]:
    if not facts.proves(legal := legal_grid(facts, grid)):
        message, symptom = "a grid past the device's limit", AtSizes(~legal, "the grid is", grid)
        yield from unless_impossible(facts, ~legal, Code.GRID_LIMIT, message, location, symptom)


def check_input_kept(facts: Facts, write: MemoryAccess) -> Iterator[Obligation]:
    message, symptom = f"changes the input {write.buffer}", ChangedInput(write)
    yield from unless_impossible(
        facts, write.where, Code.CHANGED_INPUT, message, write.site.location, symptom, write.buffer
    )


def check_events(
    facts: Facts, signature: Signature, memory: Memory, stage: int, events: Iterable[Event]
) -> Iterator[Obligation]:
    for event in events:
        match event:
            case MemoryAccess():
                working_on(event.site.location)
                yield from check_bounds(facts, stage, event, memory.buffers[event.buffer])
                if event.kind != READ and event.buffer in memory.inputs - signature.mutable:
                    yield from check_input_kept(facts, event)
            case Control():
                yield from check_control(facts, stage, event)
            case Promise():
                yield from check_promise(facts, stage, event)
