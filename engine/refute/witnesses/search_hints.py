"""The sizes, elements and values that the kernels single out. They only say where to look."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from math import inf, isfinite

from formalera.domains.core.primitives import Op, Primitive, Register, statements
from formalera.domains.polyhedra import Facts, smallest_point
from formalera.domains.terms import Term, TermOp, all_of, equal
from formalera.domains.terms.core import BINDERS, subterms
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.interpret.events import READ
from formalera.engine.ir.plan import Compute
from formalera.engine.refute.witnesses.calls import ReplayProgram

Point = Mapping[Term, int]
_MOST_MARKS = 6
_COMPARING = {Primitive.LESS, Primitive.LESS_EQUAL, Primitive.EQUAL, Primitive.MINIMUM, Primitive.MAXIMUM}
_CARRYING = {Primitive.CAST, Primitive.BROADCAST, Primitive.RESHAPE, Primitive.NEGATE}
_EXACT = (0, 1, -1, 2, 0.5, inf, -inf)
_TERMS, _COLUMNS = 37, 9  # Enough terms in a reduction, and elements in a row, for chance to play no part.


def operations(setting: ReplayProgram) -> Iterator[Op]:
    for op in (op for stage in setting.stages for op in statements(stage.program or ()) if isinstance(op, Op)):
        yield from (*op.attribute[0].body, op) if op.primitive is Primitive.COMBINE else (op,)


def loops(setting: ReplayProgram) -> bool:
    return any(access.site.counters for accesses in setting.accesses for access in accesses)


def exponentiates(setting: ReplayProgram) -> bool:
    return any(TermOp.EXP in formula.ops for formula in _formulas(setting)) or any(
        op.primitive is Primitive.MATH and op.attribute.startswith("exp") for op in operations(setting)
    )


def maximises(setting: ReplayProgram) -> bool:
    return any(op.primitive is Primitive.FOLD and op.attribute[0] == "max" for op in operations(setting))


def is_softmax_like(setting: ReplayProgram) -> bool:
    """Whether a maximum is taken along a tile, with no matrix product to magnify the mean of the inputs."""
    folds = (op for op in operations(setting) if op.primitive in (Primitive.FOLD, Primitive.DOT))
    return maximises(setting) and all(op.primitive is Primitive.FOLD and len(op.operands[0].shape) < 3 for op in folds)


def _formulas(setting: ReplayProgram) -> list[Term]:
    return [s.step.formula for s in setting.stages if isinstance(s.step, Compute) and s.step.formula is not None]


def has_inexact_literals(setting: ReplayProgram) -> bool:
    floats = (op for op in operations(setting) if op.result and op.result.dtype.is_float)
    return any(TermOp.LITERAL in formula.ops for formula in _formulas(setting)) or any(
        op.primitive is Primitive.SCALAR or (op.primitive is Primitive.LITERAL and op.attribute not in _EXACT)
        for op in floats
    )


def _compared(setting: ReplayProgram) -> Iterator[tuple[Op, int | float]]:
    """Each constant that a kernel compares something with."""
    constants: dict[Register | None, int | float] = {}
    for op in operations(setting):
        if op.primitive is Primitive.LITERAL:
            constants[op.result] = op.attribute
        elif op.primitive in _CARRYING and op.operands[0] in constants:
            constants[op.result] = constants[op.operands[0]] * (-1 if op.primitive is Primitive.NEGATE else 1)
        elif op.primitive in _COMPARING:
            yield from ((op, constants[operand]) for operand in op.operands if operand in constants)


def thresholds(setting: ReplayProgram) -> list[float]:
    found = (float(c) for op, c in _compared(setting) if op.operands[0].dtype.is_float and c and isfinite(c))
    return list(dict.fromkeys(found))[:_MOST_MARKS]


def landmarks(setting: ReplayProgram, indices: Sequence[Term]) -> Iterator[Term]:
    """Conditions that put a size, or an index of the output, at an integer that a kernel tests for or just past it."""
    found = ((op.primitive is Primitive.EQUAL, c) for op, c in _compared(setting) if op.operands[0].dtype.is_integer)
    for exactly, c in sorted({(exactly, int(c)) for exactly, c in found if c > 2}, reverse=True)[:_MOST_MARKS]:
        for variable in (*reversed(setting.signature.sizes), *(indices if exactly else ())):
            yield equal(variable, c) if exactly else variable >= c + 2


def paths(setting: ReplayProgram, trips: int) -> list[Term]:
    """For each way to an access, the condition that it is taken and that each loop around it runs `trips` times."""
    sites = (access.site for accesses in setting.accesses for access in accesses if access.site.statement)
    found = (site.path & all_of(counter >= trips - 1 for counter in site.counters) for site in sites)
    return [path for path in dict.fromkeys(found) if TermOp.UNKNOWN not in path.ops]


def size_branches(setting: ReplayProgram) -> list[Term]:
    """Conditions on the sizes alone that choose a value, or whether it is written."""
    sizes = frozenset(setting.signature.sizes)
    writes = [access for accesses in setting.accesses for access in accesses if access.kind != READ]
    found = [choice.args[0] for write in writes for choice in subterms(write.value, TermOp.SELECT)]
    found += [part for write in writes for part in subterms(write.site.path, TermOp.NONNEGATIVE, TermOp.ZERO)]
    return [
        c
        for c in dict.fromkeys(found)
        if c.free and c.free <= sizes and c.ops.isdisjoint({TermOp.READ, TermOp.UNKNOWN})
    ]


def wanted(
    formula: Term, shape: Sequence[Term], sizes: Sequence[Term], rows: int = 1, terms: int = _TERMS
) -> dict[Term, int]:
    """Sizes at which an output is not degenerate, and is still cheap."""
    floor = dict.fromkeys(shape[-1].free if shape else (), _COLUMNS)
    floor |= dict.fromkeys(shape[-2].free if len(shape) > 1 and rows > 1 else (), rows)
    floor |= {size: terms for reduction in subterms(formula, *BINDERS) for size in reduction.args[0].free}
    return {size: floor[size] for size in sizes if size in floor}


def ordinary_point(setting: ReplayProgram, facts: Facts, floor: Point, trips: int) -> Point | None:
    """Sizes that reach `floor`, and at which each loop runs `trips` times, as far as the facts allow."""
    sizes, condition = setting.signature.sizes, facts.condition
    point = smallest_point(condition, sizes)
    if point is None:
        return None
    for path in paths(setting, trips) if trips > 1 else ():
        if not holds(path, point):
            held = all_of(size >= point[size] for size in sizes)
            point = smallest_point(condition & held & path, sizes) or point
    for size, least in floor.items():
        least = int(min(least, facts.box.bounds(size).hi))
        # The facts may ask for a multiple of something.
        for value in (least, -(-least // 16) * 16, 64, 128) if point[size] < least else ():
            if holds(condition, {**point, size: value}):
                point[size] = value
                break
    return point


def holds(condition: Term, point: Point) -> bool:
    with suppress(NotEvaluable):
        return bool(evaluate(condition, dict.fromkeys(condition.free, 0) | {**point}))
    return False
