"""Which elements of a returned tensor a replay looks at."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from formalera.domains.terms import Term
from formalera.domains.terms.evaluate import Reader, Tap, evaluate
from formalera.engine.ir.plan import View
from formalera.engine.refute.replay import Inconclusive
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.memory import SMALL_GRID
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses.calls import ConcreteCall

_SMALL_SIZE = 320  # Up to here, the spec is cheap at many elements.
_LARGE_TENSOR = 1 << 20  # Past this, one program may be a lot of work.
_MOST_ROWS = 128
_MOST_ELEMENTS = 2048
_READS_PER_OPERATION = 128
_READ = 4  # Operations that a spec spends around each read.

Mesh = Sequence[Array]


@dataclass(frozen=True, slots=True)
class Element:
    """The generic element of a returned tensor."""

    name: str
    view: View
    indices: tuple[Term, ...]

    def sample(self, scene: ConcreteCall) -> Mesh:
        """An open mesh that starts at the scene's element, with others that cost few programs."""
        shape = numbers(self.view.sizes, scene.sizes)
        cheap = not scene.brief and _is_small(scene) and math.prod(shape[:-1]) <= _MOST_ROWS
        costly = not scene.brief and _is_large(scene)
        axes = []
        for dim, (index, n) in enumerate(zip(self.indices, shape, strict=True)):
            own, last = scene.point.get(index, 0), dim == len(shape) - 1
            if scene.brief or (costly and not last):
                others = []
            elif costly:
                others = [*range(own, own + (8 if dim else 3))]
            elif cheap and (not last or math.prod(shape) <= _MOST_ELEMENTS):
                others = [*range(n)]
            else:
                others = [*range(own, own + 8), *range(0, n, n // 8 + 1), n - 1] if last else [_other(scene, dim, n)]
            axes.append([i for i in dict.fromkeys([own, *others]) if 0 <= i < n])
        return np.ix_(*axes)

    def at(self, mesh: Mesh, position: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(int(axis.flat[p]) for axis, p in zip(mesh, position, strict=True))

    def label(self, mesh: Mesh, position: tuple[int, ...]) -> str:
        return f"{self.name}[{', '.join(map(str, self.at(mesh, position)))}]"

    def expected(
        self,
        formula: Term,
        scene: ConcreteCall,
        mesh: Mesh,
        real: type[np.floating[Any]] = np.float64,
        tap: Tap | None = None,
        read: Reader | None = None,
    ) -> Array:
        room = scene.effort * _READS_PER_OPERATION

        def counted(name: str, indices: Sequence[Array]) -> Any:
            nonlocal room
            count = np.broadcast(0, *indices).size
            scene.spend(_READ + count // 1024)
            if (room := room - count) < 0:
                raise Inconclusive("the spec reads too many elements")
            return (read or scene.inputs.read)(name, indices)

        values = {**scene.sizes, **dict(zip(self.indices, mesh, strict=True))}
        found = evaluate(formula, values, counted, real, tap)
        return np.broadcast_to(found, np.broadcast_shapes(*(axis.shape for axis in mesh)))


def _other(scene: ConcreteCall, dim: int, size: int) -> int:
    """The last index, except that odd kinds of input each look at one of their own: that covers more for free."""
    pattern = scene.pattern
    is_plain = pattern.shape == "normal" and pattern.seed == 0 and pattern.scale >= 1
    return size - 1 if is_plain else zlib.crc32(f"{pattern.description} {dim}".encode()) % size


def _is_small(scene: ConcreteCall) -> bool:
    """Whether a replay runs every program anyway, on little data."""
    grids = (stage.variant.grid for stage in scene.setting.stages if stage.variant)
    return max(scene.sizes.values(), default=_SMALL_SIZE + 1) <= _SMALL_SIZE and all(
        math.prod(numbers(grid, scene.sizes)) <= SMALL_GRID for grid in grids
    )


def _is_large(scene: ConcreteCall) -> bool:
    return any(math.prod(source.dimensions) > _LARGE_TENSOR for source in scene.inputs.tensors.values())


def first_of(flags: Array) -> tuple[int, ...] | None:
    return tuple(map(int, np.argwhere(flags)[0])) if np.any(flags) else None
