"""`for` and `while`: unrolled at compile time, or lowered once with their carried variables."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from formalera.domains.core.dtypes import DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.core.primitives import Block, Carried, Loop, Op, Primitive, Register, While
from formalera.domains.terms import Sort, Term, const
from formalera.domains.terms.integers import ceildiv
from formalera.engine.ir.errors import Invalid, Unsupported
from formalera.engine.ir.plan import Builtin
from formalera.engine.lowering.builtins import table
from formalera.engine.lowering.builtins.compile_time import LoopRange
from formalera.engine.lowering.emit import constants
from formalera.engine.lowering.emit.builder import Builder
from formalera.engine.lowering.emit.promotion import is_signed, promote, with_sign
from formalera.engine.lowering.emit.values import (
    NUMBERS,
    Poison,
    Unsettled,
    Value,
    describe,
    mismatch,
    registers,
    require_alike,
    with_registers,
)
from formalera.engine.lowering.syntax.expressions import arguments, bind, condition, evaluate
from formalera.engine.lowering.syntax.frame import Frame
from formalera.engine.lowering.syntax.short_loops import emit_loop
from formalera.engine.lowering.syntax.statements import locate, rule, run, run_unreachable

_RANGES = (Builtin("python.range"), Builtin("tl.range"), Builtin("tl.static_range"))


@rule(ast.For)
def _for(frame: Frame, node: ast.For) -> bool:
    b = frame.b
    if node.orelse:
        raise Unsupported("a loop's `else` is not modelled")
    kind = evaluate(frame, node.iter.func) if isinstance(node.iter, ast.Call) else None
    if not isinstance(node.iter, ast.Call) or kind not in _RANGES:
        items = evaluate(frame, node.iter) if frame.kernel.compile_time else None
        if not isinstance(items, tuple):
            raise Unsupported("only a loop over `range`, `tl.range` or `tl.static_range` is modelled")
        return _unroll(frame, node, items)
    assert isinstance(kind, Builtin)
    span: LoopRange = table.call(b, kind.name, *arguments(frame, node.iter))
    if frame.kernel.compile_time or kind.name == "tl.static_range":
        return _unroll(frame, node, _values(b, span))
    if not isinstance(node.target, ast.Name):
        raise Invalid("a loop's variable must be one name")
    _count(frame, node, node.target.id, span)
    return False


def _values(b: Builder, span: LoopRange) -> Iterable[int]:
    """Only the number of trips has to be the same at all the sizes, and not the bound itself."""
    start, step = b.integers((span.start, span.step))
    if isinstance(span.stop, Term) and span.stop.sort is Sort.INT and step > 0:
        return range(start, start + step * b.pin(ceildiv(span.stop - start, const(step))), step)
    values: Iterable[int] = constants.python(range, start, b.integer(span.stop), step)
    return values


def _refuse_if_endless(frame: Frame, node: ast.For, statements: int) -> None:
    """`statements` is what the loop will come to, if it goes on as it began."""
    if statements > 2 * LIMITS.statements:
        locate(frame, node)
        raise Unsupported(f"the kernel unrolls to {LIMITS.more_than('statements', 'statements')}")


def _unroll(frame: Frame, node: ast.For, items: Iterable[Value]) -> bool:
    returned, before = False, frame.b.steps
    for trip, item in enumerate(items):
        if trip == LIMITS.sampled_trips and isinstance(items, range) and not frame.kernel.compile_time:
            _refuse_if_endless(
                frame, node, (frame.b.steps - before) * ((items.stop - items.start) // items.step) // trip
            )
        bind(node.target, item, frame.scope.__setitem__)
        if not returned:
            returned = run(frame, node.body)
        elif frame.kernel.compile_time:
            break
        else:
            run_unreachable(frame, node.body)
    return returned


def _count(frame: Frame, node: ast.For, name: str, span: LoopRange) -> None:
    b, location = frame.b, frame.b.location
    descending = _descends(b, span.step)
    bounds = [b.tile(span.start), b.tile(span.stop), b.tile(-b.integer(span.step) if descending else span.step)]
    for bound in bounds:
        if bound.shape or not bound.dtype.is_integer:
            raise Invalid(f"a loop's bounds and step must be integer scalars, got {describe(bound)}")
    dtype = promote(promote(bounds[0].dtype, bounds[1].dtype), bounds[2].dtype)
    start, stop, step = (_as_bound(b, bound, dtype) for bound in bounds)
    if descending:
        step = b.number(b.integer(span.step), step.dtype)
    index = b.register(start.dtype, ())
    b.formals.add(index)

    def begin() -> None:
        frame.scope[name] = b.cast(index, dtype)

    frame.scope[name] = Poison(f"it is the variable of the loop on line {location.line}, which has ended")
    body = _iterate(frame, node, begin)
    block = (*body.copies, *body.block)
    emit_loop(b, Loop(index, start, stop, step, descending, body.carried, block, location, span.stages), span)


def _descends(b: Builder, step: Value) -> bool:
    """Only a constexpr step can count down. Triton takes any other to be positive."""
    if isinstance(step, Unsettled):
        if step.constant is None or constants.is_real(step.constant) or not b.proves(step.constant > 0):
            raise step.split()
        return False
    if not isinstance(step, NUMBERS):
        return False
    if not b.flag(step):
        raise Unsupported("a loop's step is zero")
    return b.flag(constants.binary(b, "<", step, 0))


def _as_bound(b: Builder, bound: Register, dtype: DType) -> Register:
    """A bound is extended by the sign of the loop's variable, not by its own, and compared as signed."""
    return b.cast(b.cast(bound, with_sign(bound.dtype, is_signed(dtype))), with_sign(dtype, True))


@rule(ast.While)
def _while(frame: Frame, node: ast.While) -> bool:
    b, location = frame.b, frame.b.location
    if node.orelse:
        raise Unsupported("a loop's `else` is not modelled")
    if frame.kernel.compile_time:
        while b.flag(evaluate(frame, node.test)):
            if run(frame, node.body):
                return True
        return False
    tests: list[tuple[Block, Register]] = []

    def begin() -> None:
        scope = dict(frame.scope)
        with b.block() as block:
            value = evaluate(frame, node.test)
            test = condition(frame, value)
        if isinstance(test, bool) or isinstance(value, Unsettled):
            raise mismatch("a runtime condition after `while`", value)
        if frame.scope != scope:
            raise Unsupported("an assignment inside a loop's condition is not modelled")
        tests.append((tuple(block), test))

    body = _iterate(frame, node, begin)
    block, test = tests[-1]
    b.statements.append(While((*body.copies, *block), test, body.carried, body.block, location))
    return False


@dataclass(frozen=True, slots=True)
class _Body:
    block: Block
    carried: tuple[Carried, ...]
    copies: Block  # Define the placeholders of what turned out not to change. They must run first.


def _iterate(frame: Frame, node: ast.For | ast.While, begin: Callable[[], None]) -> _Body:
    """Lowers a body on placeholders for the names that it may change, and leaves the scope as after the loop."""
    b, before, declared, location = frame.b, frame.scope, frame.constexprs, frame.b.location
    names = [name for name in frame.source.assigned[node] if name in before and not isinstance(before[name], Poison)]
    current = {name: [b.copy_of(register) for register in registers(before[name])] for name in names}
    entry = before | {name: with_registers(before[name], iter(current[name])) for name in names if current[name]}
    frame.scope, frame.constexprs = dict(entry), set(declared)
    frame.loops += 1
    with b.block() as block:
        begin()
        run(frame, node.body)
    frame.loops -= 1
    after, frame.scope, frame.constexprs, b.location = frame.scope, dict(before), declared, location

    lost = {name: poison for name in names if (poison := _loss(b, name, before[name], entry[name], after[name]))}
    frame.scope.update(lost)
    if any(current[name] for name in lost):
        return _iterate(frame, node, begin)  # The next iteration must not read them either.
    carried, copies = [], []
    for name in names:
        finals = []
        for first, now, last in zip(registers(before[name]), current[name], registers(after[name]), strict=True):
            if last is now:
                copies.append(Op(Primitive.BROADCAST, now, (first,), None, location))
                finals.append(first)
            else:
                finals.append(b.copy_of(first, last))
                carried.append(Carried(name, first, now, last, finals[-1]))
        if finals and after[name] is not entry[name]:
            frame.scope[name] = with_registers(before[name], iter(finals))
    return _Body(tuple(block), tuple(carried), tuple(copies))


def _loss(b: Builder, name: str, initial: Value, entry: Value, last: Value) -> Poison | None:
    """Why Triton would not carry a name's new value, if it would not."""
    line = b.location.line
    if last is entry:
        return None
    if isinstance(last, Poison):
        return last
    if isinstance(entry, NUMBERS) and isinstance(last, NUMBERS):
        return Poison(f"it is a constexpr that the runtime loop on line {line} rebinds")
    require_alike(f"`{name}`", entry, last)
    # Triton finds carried names by running the body once on the initial values and seeing what changed.
    # After `previous = current` both before the loop and inside it, `previous` seems not to.
    pairs = zip(registers(last), registers(initial), strict=True)
    if registers(last) != registers(entry) and all(_is_copy(b, new, old, set()) for new, old in pairs):
        return Poison(f"the loop on line {line} sets it to a name with the same first value, which Triton misses")
    return None


def _is_copy(b: Builder, register: Register, original: Register, seen: set[Register]) -> bool:
    if register is original or register in seen:
        return True
    seen.add(register)
    return register in b.copies and all(_is_copy(b, source, original, seen) for source in b.copies[register])
