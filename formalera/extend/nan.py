"""NaN propagation: a NaN input reaches each element of the output that it reaches in the spec.

Within a lane, the domain finds the registers whose NaN a value surely inherits. Rewriting each float operation as
the sum of those leaves a kernel that only moves and adds, so the engine can say which elements of the inputs each
output adds up. Those must include all that the spec's formula may take a NaN from.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from formalera.extend import (
    FALSE,
    TRUE,
    Domain,
    Doubt,
    Facts,
    Input,
    Launch,
    Location,
    Op,
    Primitive,
    Register,
    Subject,
    Suspicion,
    Term,
    all_of,
    any_of,
    equal,
    exists,
    unbind,
)

Registers = frozenset[Register]
_MOST_WAYS = 64


@dataclass(frozen=True, slots=True)
class Flow:
    """In a lane where one of these registers is NaN, a float is NaN, or a bool is false or true."""

    nan: Registers = frozenset()
    false: Registers = frozenset()
    true: Registers = frozenset()


def _join(a: Flow | None, b: Flow | None) -> Flow | None:
    return Flow(a.nan & b.nan, a.false & b.false, a.true & b.true) if a and b else a or b


def _show(flow: Flow | None) -> str:
    parts = [("NaN", flow.nan), ("false", flow.false), ("true", flow.true)] if flow else []
    counted = [f"{outcome} on a NaN in {len(registers)} others" for outcome, registers in parts if registers]
    return ", ".join(counted) or ("-" if flow else "unreachable")


NAN: Domain[Flow | None] = Domain("nan", Flow(), None, lambda a, b: _join(a, b) == b, _join, _join, show=_show)
_EXTREMES = (Primitive.MINIMUM, Primitive.MAXIMUM)
_COMPARISONS = (Primitive.LESS, Primitive.LESS_EQUAL, Primitive.EQUAL)
_STRICT = tuple(Primitive[name] for name in ("ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "NEGATE", "ABS", "MATH", "CAST"))


def _causes(op: Op, flows: tuple[Flow, ...]) -> list[Registers]:
    """What makes each operand NaN, itself included."""
    return [flow.nan | {r} if r.dtype.is_float else frozenset() for r, flow in zip(op.operands, flows, strict=True)]


def _is_float(op: Op) -> bool:
    return op.result is not None and op.result.dtype.is_float


@NAN.transfer(*_STRICT, *_EXTREMES, Primitive.BROADCAST)
def _arithmetic(launch: Launch, op: Op, *flows: Flow) -> Flow:
    causes = _causes(op, flows)
    if not _is_float(op):
        return flows[0] if op.primitive is Primitive.BROADCAST else Flow()
    drops = op.primitive in _EXTREMES and not op.attribute  # Unless both are NaN.
    return Flow(causes[0] & causes[-1] if drops else causes[0] | causes[-1])


@NAN.transfer(*_COMPARISONS)
def _comparison(launch: Launch, op: Op, *flows: Flow) -> Flow:
    return Flow(false=frozenset().union(*_causes(op, flows)))


NAN.transfer(Primitive.NOT)(lambda launch, op, a: Flow(false=a.true, true=a.false))
NAN.transfer(Primitive.AND)(lambda launch, op, a, b: Flow(false=a.false | b.false, true=a.true & b.true))
NAN.transfer(Primitive.OR)(lambda launch, op, a, b: Flow(false=a.false & b.false, true=a.true | b.true))


@NAN.transfer(Primitive.SELECT)
def _select(launch: Launch, op: Op, test: Flow, *arms: Flow) -> Flow:
    _, then, otherwise = _causes(op, (test, *arms))
    return Flow((then & otherwise) | (then & test.true) | (otherwise & test.false))


def _flow(launch: Launch, register: Register | None) -> Flow:
    return (register and launch.value_of(NAN, register)) or Flow()


def _keeps_nan(launch: Launch, op: Op) -> bool:
    """Whether a reduction is NaN if any lane that it takes in is."""
    if op.primitive is not Primitive.COMBINE:
        return bool(op.attribute[0] == "sum")
    (combiner, position), flows = op.attribute, dict[Register | None, Flow | None]()
    for inner in combiner.body:
        flows[inner.result] = NAN.apply(launch, inner, [flows.get(r, Flow()) for r in inner.operands])
    merged = flows.get(combiner.merged[position]) or Flow()
    return {combiner.first[position], combiner.second[position]} <= merged.nan


def _as_sum(launch: Launch, op: Op) -> Op:
    """An operation whose result is NaN only where that of `op` is, and which drops no NaN."""

    def instead(primitive: Primitive, *operands: Register, attribute: object = None) -> Op:
        return replace(op, primitive=primitive, operands=operands, attribute=attribute)

    if not any(operand.dtype.is_float for operand in op.operands):
        return op
    if op.primitive is Primitive.ATOMIC:
        pointee, kind = op.attribute
        return replace(op, attribute=(pointee, "that may drop a NaN")) if kind in ("max", "min") else op
    if op.result and not _is_float(op):  # On a NaN, the proof over the reals says nothing of it.
        return instead(Primitive.OPAQUE, attribute="what a NaN becomes here")
    if op.primitive in (Primitive.FOLD, Primitive.SCAN, Primitive.COMBINE) and not _keeps_nan(launch, op):
        return instead(Primitive.LITERAL, attribute=0.0)
    if op.primitive is Primitive.COMBINE:
        combiner, position = op.attribute
        if combiner.reverse is None:
            return instead(Primitive.FOLD, op.operands[position], attribute=("sum", combiner.axis))
        return instead(Primitive.SCAN, op.operands[position], attribute=("sum", combiner.axis, combiner.reverse))
    is_steered = op.primitive is Primitive.SELECT and _flow(launch, op.operands[0]) != Flow()
    if op.primitive not in (*_STRICT, *_EXTREMES) and not (is_steered and _flow(launch, op.result).nan):
        return op
    # The latest cause inherits from most of the others.
    kept, left = list[Register](), _flow(launch, op.result).nan
    while left and len(kept) < 2:
        kept.append(max(left, key=lambda register: register.number))
        left -= {kept[-1], *_flow(launch, kept[-1]).nan}
    if not kept:
        return instead(Primitive.LITERAL, attribute=0.0)
    return instead(Primitive.ADD if kept[1:] else Primitive.BROADCAST, *kept)


def _reaches(formula: Term, source: Input, *, surely: bool) -> Term:
    """When a NaN in the element of `source` surely makes the formula NaN; or else, when it possibly does."""
    undecided = FALSE if surely else TRUE

    def is_on_floats(term: Term) -> bool:
        return not term.ops.isdisjoint({"compare", "truncate", "unknown"})

    @cache
    def reads(term: Term) -> bool:
        return (term.op == "read" and term.data == source.name) or any(map(reads, term.args))

    @cache
    def visit(term: Term) -> Term:
        if not reads(term) and (surely or "nan" not in term.ops):
            return FALSE
        match term.op:
            case "read" if term.data == source.name and not any(map(is_on_floats, term.args)):
                return all_of(map(equal, term.args, source.indices))
            case "read":
                return undecided if term.data == source.name else FALSE
            case "select":
                test, then, otherwise = term.args[0], visit(term.args[1]), visit(term.args[2])
                if is_on_floats(test):
                    return then & otherwise if surely else then | otherwise
                return (test & then) | (~test & otherwise)
            case "sum" | "most" | "prod":
                variables, where, body = unbind(term)
                parts = where.args if where.op == "and" else (where,)
                where = all_of(undecided if is_on_floats(part) else part for part in parts)
                return any_of(exists(variables, where & way) for way in _ways(visit(body)))
            case "add" | "multiply" | "negative" | "power" | "exp" | "log" | "function" | "rounded" | "greatest":
                return any_of(map(visit, term.args))
        return undecided if term.sort.value == "real" else FALSE

    return visit(formula)


def _ways(condition: Term) -> tuple[Term, ...]:
    """Conditions whose disjunction it is."""
    if condition.op == "or":
        return tuple(way for part in condition.args for way in _ways(part))
    choices = [_ways(part) for part in condition.args] if condition.op == "and" else [(condition,)]
    return tuple(map(all_of, product(*choices))) if math.prod(map(len, choices)) <= _MOST_WAYS else (condition,)


def _settled(facts: Facts, condition: Term) -> Term:
    """Without the parts that are decided alone. Negated, they would multiply isl's cases."""
    if condition.op in ("and", "or"):
        return (all_of if condition.op == "and" else any_of)(_settled(facts, part) for part in condition.args)
    return TRUE if facts.proves(condition) else FALSE if facts.proves(~condition) else condition


def _dropped_at(subject: Subject) -> Location | None:
    """A guess: the last operation that may lose a NaN."""

    def drops(launch: Launch, op: Op) -> bool:
        if op.primitive is Primitive.SELECT:
            return _flow(launch, op.operands[0]) != Flow() and not _flow(launch, op.result).nan
        return op.primitive is not Primitive.LITERAL and _as_sum(launch, op).primitive is Primitive.LITERAL

    found = [op.location for launch in subject.launches for op in launch.ops if _is_float(op) and drops(launch, op)]
    return found[-1] if found else None


def _is_lost(value: float, expected: float | None) -> bool:
    return expected is not None and math.isnan(expected) and not math.isnan(value)


@NAN.check
def _check(subject: Subject) -> Iterator[Doubt | Suspicion]:
    for output in subject.outputs(_as_sum):
        assert output.expected is not None
        for source in (tensor for tensor in subject.inputs if tensor.dtype.is_float):
            facts = subject.facts.assume(output.inside & source.inside)
            kept = facts.simplify(_reaches(output.value, source, surely=True))
            owed = facts.simplify(_reaches(output.expected, source, surely=False))
            cases = map(facts.assume, _ways(owed))
            if facts.assume(owed).proves(kept) or all(case.proves(_settled(case, kept)) for case in cases):
                continue
            where, suspect = _reaches(output.expected, source, surely=True) & ~kept, _dropped_at(subject)
            if facts.assume(where).is_empty():
                reason = f"the spec may take a NaN from {source.name} to {output.name} where the kernel does not"
                yield Doubt(reason, suspect or output.location)
            else:
                message = f"a NaN in {source.name} does not reach {output.name}"
                yield Suspicion(message, suspect, output=output, where=where, inputs={source: math.nan}, wrong=_is_lost)
