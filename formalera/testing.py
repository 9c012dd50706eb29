"""A test suite for any domain: the lattice laws, widening, and soundness against concrete runs."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from formalera.domains.core.interval import Interval
from formalera.domains.core.primitives import Loop, Op, Primitive, Register, statements
from formalera.domains.normal.laws import check_rule, check_term_transfers
from formalera.domains.terms import FALSE, const, substitute
from formalera.domains.theories.laws import check_theory
from formalera.domains.values.domain import Domain, V
from formalera.engine.interpret.fixpoint import EndlessChain, counter_of
from formalera.engine.interpret.lemmas import VALUE, implied
from formalera.engine.interpret.product import Launch
from formalera.engine.plugins import programs as generated
from formalera.engine.refute.replay.tiles import Array

__all__ = ["check_domain", "check_rule", "check_term_transfers", "check_theory"]

Contains = Callable[[V, Array, Mapping[Register, Array]], bool]
_SAMPLES = 24  # The laws are tried on every triple of them.


def check_domain(
    domain: Domain[V],
    contains: Contains[V],
    *,
    values: Iterable[V] = (),
    beside: Sequence[Domain[Any]] = (),
    programs: int = 200,
    seed: int = 0,
) -> Counter[Primitive]:
    """Raises AssertionError at the first law that fails, or the first value that misses a concrete run.

    `contains(value, tile, registers)` says whether a value describes a numpy tile. `registers` has the other tiles
    at that moment. The laws are tried on `values`, and on those that random programs produce. `beside` has the
    domains that this one asks for by name.

    Returns, for each primitive, how many concrete tiles were checked against a value below top.
    """
    rng, reached, checked = random.Random(seed), list[V](), Counter[Primitive]()
    given = [domain.bottom, domain.top, *values]
    _check_laws(domain, given)
    for _ in range(programs):
        case = generated.generate(rng, domain.transfers)
        launch = Launch(case.program, case.grid, case.facts, (domain, *beside))
        try:
            found = list(launch.values(domain).values())
        except EndlessChain as error:
            raise AssertionError(f"{domain.name}: widening does not stop: {error}") from None
        reached += rng.sample(found, 3)
        counters = [counter_of(loop) for loop in statements(case.program) if isinstance(loop, Loop)]
        definitions = {op.result: op for op in (*launch.ops, *counters)}
        for _ in range(2):
            size = rng.choice((case.sizes[0], rng.choice(case.sizes)))
            generated.run(
                case, size, rng, partial(_observe, domain, contains, launch, size, definitions, found, checked)
            )
    distinct: list[V] = []
    for value in reached:
        if len(distinct) < _SAMPLES and not any(_same(domain, value, other) for other in distinct):
            distinct.append(value)
    _check_laws(domain, given + distinct)
    return checked


def _require(holds: object, domain: Domain[V], claim: str, **named: V) -> None:
    if not holds:
        shown = "".join(f"\n  {name} = {domain.show(value)}" for name, value in named.items())
        raise AssertionError(f"{domain.name}: {claim}{shown}")


def _same(domain: Domain[V], a: V, b: V) -> bool:
    return domain.leq(a, b) and domain.leq(b, a)


def _check_laws(domain: Domain[V], values: Sequence[V]) -> None:
    leq = domain.leq
    _require(not leq(domain.top, domain.bottom), domain, "top <= bottom")
    for a in values:
        _require(leq(a, a), domain, "leq is not reflexive", a=a)
        _require(leq(domain.bottom, a) and leq(a, domain.top), domain, "a is not between bottom and top", a=a)
    for a, b in product(values, repeat=2):
        joined, widened = domain.join(a, b), domain.widen(a, b)
        _require(leq(a, joined) and leq(b, joined), domain, "join is not an upper bound", a=a, b=b, join=joined)
        _require(leq(a, widened) and leq(b, widened), domain, "widen is not an upper bound", a=a, b=b, widen=widened)
        for c in values:
            _require(leq(a, c) or not (leq(a, b) and leq(b, c)), domain, "leq is not transitive", a=a, b=b, c=c)
            least = leq(joined, c) or not (leq(a, c) and leq(b, c))
            _require(least, domain, "join is not the least upper bound: c is another", a=a, b=b, join=joined, c=c)


def _observe(
    domain: Domain[V],
    contains: Contains[V],
    launch: Launch,
    size: int,
    definitions: Mapping[Register | None, Op],
    others: Sequence[V],
    checked: Counter[Primitive],
    register: Register,
    registers: Mapping[Register, Array],
) -> None:
    value, tile, op = launch.value_of(domain, register), registers[register], definitions.get(register)
    _require(contains(domain.top, tile, registers), domain, "`contains` must be true of top")
    _require(not contains(domain.bottom, tile, registers), domain, "`contains` must be false of bottom")
    if not contains(value, tile, registers):
        what = f"{op.primitive.name}({'' if op.attribute is None else op.attribute})" if op else "a loop or a branch"
        lines = _tiles(domain, launch, registers, register, *(op.operands if op else ()))
        _require(False, domain, f"the value of {what} misses a concrete run" + "".join(lines))
    if domain.lanewise and register.dtype.is_integer and tile.size:
        _check_hooks(domain, contains, launch, size, register, registers)
    if domain.leq(value, other := others[checked.total() % len(others)]):
        _require(contains(other, tile, registers), domain, "a <= b, but b lacks a tile of a", a=value, b=other)
    if op and not domain.leq(domain.top, value):
        checked[op.primitive] += 1


def _check_hooks(
    domain: Domain[V],
    contains: Contains[V],
    launch: Launch,
    size: int,
    register: Register,
    registers: Mapping[Register, Array],
) -> None:
    numbers = sorted(set(map(int, registers[register].flat)))
    if domain.of_range:
        covering = domain.of_range(register.dtype, Interval(numbers[0], numbers[-1]))
        _require(contains(covering, registers[register], registers), domain, f"`of_range` misses one of {numbers}")
    if domain.implies:
        value = launch.value_of(domain, register)
        condition = implied(domain, value, launch.facts)
        for number in numbers:
            holds = substitute(condition, {VALUE: const(number), generated.SIZE: const(size)}) is not FALSE
            _require(holds, domain, f"`implies` is false of {number}, where {generated.SIZE} = {size}", value=value)


def _tiles(domain: Domain[V], launch: Launch, held: Mapping[Register, Array], *registers: Register) -> Iterator[str]:
    for position, register in enumerate(registers):
        role, tile = "operand" if position else "result ", held[register].tolist() if register in held else "undefined"
        value = domain.show(launch.value_of(domain, register))
        yield f"\n  {role} {register.dtype}{list(register.shape)} is {tile} in the run, and {value} in the domain"
