"""Each domain's value at each line of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import groupby

from formalera.domains.core.primitives import (
    Block,
    Branch,
    Location,
    Loop,
    Op,
    Primitive,
    Register,
    Statement,
    While,
    statements,
)
from formalera.domains.terms import Term
from formalera.domains.terms.printing import show
from formalera.domains.values.formats import FORMATS
from formalera.domains.values.intervals import INTERVALS
from formalera.domains.values.signs import SIGNS
from formalera.engine.interpret.product import Launch
from formalera.engine.ir.verdict import Reading

Column = Callable[[Register], str | None]  # One domain's value as text, or None if it has nothing to say.
_ROLES = {
    Primitive.LOAD: ("address", "mask"),
    **dict.fromkeys((Primitive.STORE, Primitive.ATOMIC), ("address", "mask", "stored")),
}
_LONGEST = 120  # Nodes of a term that is written out.


@lru_cache(maxsize=1 << 12)
def _length(term: Term) -> int:
    return 1 + sum(map(_length, term.args))


def brief(term: Term) -> str:
    """Written out, a term that shares its parts can be exponentially long."""
    return show(term) if _length(term) <= _LONGEST else f"<a formula of {_length(term)} parts>"


def built_in_columns(launch: Launch) -> dict[str, Column]:
    return {
        "intervals": lambda r: INTERVALS.show(launch.range_of(r)) if r.dtype.is_integer else None,
        "symbolic": lambda r: None if (term := launch.term_of(r)) is None else brief(term),
        "formats": lambda r: FORMATS.show(own) if (own := launch.value_of(FORMATS, r)) and r.dtype.is_float else None,
        "signs": lambda r: None if (value := launch.value_of(SIGNS, r)) == SIGNS.top else SIGNS.show(value),
    }


def _named(line: list[Statement]) -> Iterator[tuple[str, Register]]:
    """What steers the line's accesses, and the values that it leaves for other lines."""
    used = {operand for op in line if isinstance(op, Op) for operand in op.operands}
    used |= {r for loop in line if isinstance(loop, Loop) for r in (loop.start, loop.stop, loop.step)}
    for statement in line:
        match statement:
            case Op():
                yield from zip(_ROLES.get(statement.primitive, ()), statement.operands, strict=False)
                if statement.result and statement.result not in used:
                    yield "value", statement.result
            case Loop() | While():
                yield from [("index", statement.index)] if isinstance(statement, Loop) else []
                yield from ((variable.name, variable.current) for variable in statement.carried)
                yield from ((f"{variable.name} afterwards", variable.final) for variable in statement.carried)
            case Branch():
                yield from (("afterwards", merge.result) for merge in statement.merges)


def _lines(program: Block) -> Iterator[tuple[Location, str, Register]]:
    for location, line in groupby(statements(program), lambda statement: statement.location):
        if not location.text.startswith("def "):  # The arguments arrive there, with no names.
            yield from ((location, name, register) for name, register in _named(list(line)))


def readings(launch: Launch, case: str, columns: Mapping[str, Column]) -> Iterator[Reading]:
    for location, name, register in _lines(launch.program):
        values = {domain: text for domain, column in columns.items() if (text := column(register)) is not None}
        yield Reading(case, location, name, f"{register.dtype}{list(register.shape) or ''}", values)
