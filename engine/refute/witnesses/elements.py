"""Which elements of a returned tensor a replay looks at."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import F32, F64, DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.balls import Ball, BallRules, reference_ball
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.cases import tensors_read
from formalera.domains.terms.core import BINDERS, subterms
from formalera.domains.terms.evaluate import NotEvaluable, Reader, Tap, evaluate
from formalera.engine.checks.symptoms import Element
from formalera.engine.refute.replay.arithmetic import rounding
from formalera.engine.refute.replay.compute import at_first_rows, boxed, by_turns
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.memory import SMALL_GRID, Cells
from formalera.engine.refute.replay.records import TooCostly
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses.calls import ConcreteCall

_SMALL_SIZE = 320  # Up to here, the spec is cheap at many elements.
_LARGE_TENSOR = 1 << 20  # Past this, one program may be a lot of work.
_LARGE_INPUT = 1 << 16  # Past this, one element of a spec may be.
_READS_PER_OPERATION = 128
_DRAWN, _LISTED = 512, 2048  # Elements that a spec reads, and computes with, for one operation.
_SPREAD = 8  # Elements that are copied from a window's box, for the price of drawing one.
_READ = 4  # Operations that a spec spends around each read,
_BALL = 8  # and how many times that its bound takes.

Mesh = Sequence[Array]


def sample(element: Element, call: ConcreteCall) -> Mesh:
    """An open mesh that starts at the call's element, with others that cost few programs."""
    shape = numbers(element.view.sizes, call.sizes)
    cheap = not call.brief and _is_small(call) and math.prod(shape[:-1]) <= LIMITS.compared_rows
    costly = not call.brief and _is_large(call)
    axes = []
    for dim, (index, n) in enumerate(zip(element.indices, shape, strict=True)):
        own, last = call.point.get(index, 0), dim == len(shape) - 1
        if call.brief or (costly and not last):
            others = []
        elif costly:
            others = [*range(own, own + (8 if dim else 3))]
        elif cheap and (not last or math.prod(shape) <= LIMITS.compared_elements):
            others = [*range(n)]
        else:
            others = [*range(own, own + 8), *range(0, n, n // 8 + 1), n - 1] if last else [_other(call, dim, n)]
        axes.append([i for i in dict.fromkeys([own, *others]) if 0 <= i < n])
    return np.ix_(*axes)


def affordable(element: Element, formula: Term, call: ConcreteCall, mesh: Mesh, keep: int = 0) -> Mesh:
    """The mesh, or just the element at `keep` if the spec is too large for it. This is settled before a slow replay."""
    if TermOp.STATE in formula.ops or not _is_large(call, _LARGE_INPUT):
        return mesh
    if not any(
        len(tensors_read(total)) > 1 for total in subterms(formula, *BINDERS)
    ):  # It reads no more than a kernel.
        return mesh
    for tried in mesh, np.ix_(*([axis.flat[keep]] for axis in mesh)):
        with suppress(NotEvaluable):
            evaluate(*_problem(element, formula, call, tried, lambda name, indices: np.zeros((), np.int64), cost=0))
            return tried
    raise TooCostly("one element of the spec is too much work")


def ask_for_values(call: ConcreteCall, cells: Cells) -> None:
    """Raises TooCostly if a slow replay has only given what is not modelled, as it would on other inputs."""
    if 4 * call.longest > LIMITS.slow_attempt and cells.unmodelled.all():
        raise TooCostly("a slow replay gave no value that is modelled")


def indices_at(mesh: Mesh, position: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(axis.flat[p]) for axis, p in zip(mesh, position, strict=True))


def label(element: Element, mesh: Mesh, position: tuple[int, ...]) -> str:
    return f"{element.name}[{', '.join(map(str, indices_at(mesh, position)))}]"


def expected(
    element: Element,
    formula: Term,
    call: ConcreteCall,
    mesh: Mesh,
    real: type[np.floating[Any]] = np.float64,
    tap: Tap | None = None,
    read: Reader | None = None,
) -> Array:
    return _spread(evaluate(*_problem(element, formula, call, mesh, read), real, tap), mesh)


def bounded(
    element: Element, formula: Term, call: ConcreteCall, mesh: Mesh, rules: BallRules, output: DType | None = None
) -> Ball:
    """The spec's exact values, and its bound."""
    ball = reference_ball(*_problem(element, formula, call, mesh, cost=_BALL), rules, output)
    return Ball(_spread(ball.value, mesh), _spread(ball.radius, mesh))


def as_run(element: Element, formula: Term, call: ConcreteCall, mesh: Mesh) -> Array:
    """The spec in its own dtypes."""
    real, dtype = np.float64 if working_dtype(element, formula, call) == F64 else np.float32, dtype_of(element, call)
    values = expected(element, formula, call, mesh, real, rounding).astype(np.float64)
    return dtype.round(values) if dtype.is_float else values


def dtype_of(element: Element, call: ConcreteCall) -> DType:
    return call.analysis.memory.buffers[element.view.buffer].dtype


def working_dtype(element: Element, formula: Term, call: ConcreteCall) -> DType:
    """A formula does not say where it widens, so it is held to float64 only if it reads and gives nothing less."""
    read = tensors_read(formula)
    dtypes = (dtype_of(element, call), *(t.dtype for t in call.analysis.signature.tensors if t.name in read))
    return F64 if {dtype for dtype in dtypes if dtype.is_float} == {F64} else F32


def _problem(
    element: Element, formula: Term, call: ConcreteCall, mesh: Mesh, read: Reader | None = None, cost: int = 1
) -> tuple[Term, dict[Term, Any], Reader]:
    """A formula, the values of its variables, and a reader that counts the work."""
    room, inputs = call.effort * _READS_PER_OPERATION, call.inputs

    def counted(name: str, indices: Sequence[Array]) -> Any:
        nonlocal room
        whole, (indices, spread) = np.broadcast(0, *indices).size, boxed(indices)
        count = max(np.broadcast(0, *indices).size, whole // _SPREAD)
        if (room := room - count) < 0:
            raise NotEvaluable("the spec reads too many elements")
        call.spend(cost * (_READ + count // (_LISTED if name in inputs.repeated else _DRAWN)))
        return spread(values) if np.ndim(values := (read or inputs.read)(name, indices)) else values

    repeated = tuple((name, len(inputs.tensors[name].dimensions), rows) for name, rows in inputs.repeated.items())
    return _shortened(formula, repeated), {**call.sizes, **dict(zip(element.indices, mesh, strict=True))}, counted


@lru_cache(maxsize=16)
def _shortened(formula: Term, repeated: tuple[tuple[str, int, int], ...]) -> Term:
    """For tensors whose rows repeat, each with its rank and how many rows differ."""
    idle = {name: set(range(rank - 1 - (rows > 1))) for name, rank, rows in repeated}
    return by_turns(at_first_rows(formula, idle), {name: rows for name, _, rows in repeated if rows > 1})


def _spread(values: Any, mesh: Mesh) -> Array:
    return np.broadcast_to(values, np.broadcast_shapes(*(axis.shape for axis in mesh)))


def _other(call: ConcreteCall, dim: int, size: int) -> int:
    """The last index, except that odd kinds of input each look at one of their own: that covers more for free."""
    pattern = call.pattern
    is_plain = pattern.shape == "normal" and pattern.seed == 0 and pattern.scale >= 1
    return size - 1 if is_plain else zlib.crc32(f"{pattern.description} {dim}".encode()) % size


def _is_small(call: ConcreteCall) -> bool:
    """Whether a replay runs every program anyway, on little data."""
    grids = (stage.variant.grid for stage in call.analysis.stages if stage.variant)
    return max(call.sizes.values(), default=_SMALL_SIZE + 1) <= _SMALL_SIZE and all(
        math.prod(numbers(grid, call.sizes)) <= SMALL_GRID for grid in grids
    )


def _is_large(call: ConcreteCall, elements: int = _LARGE_TENSOR) -> bool:
    return any(math.prod(source.dimensions) > elements for source in call.inputs.tensors.values())


def first_of(flags: Array) -> tuple[int, ...] | None:
    return tuple(map(int, np.argwhere(flags)[0])) if np.any(flags) else None
