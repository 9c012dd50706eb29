"""Runs a chain beside the model, in float64, with each proved call replaced by its spec.

The model keeps its real dimensions. A weight is a hash of its position, so none is stored, and one that is summed
along its rows has a single element in each that is not 0, so that a product with it is a lookup.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from formalera.domains.core.budget import check_deadline
from formalera.domains.core.limits import LIMITS
from formalera.domains.terms import ZERO, Sort, Term, TermOp, reals, select, substitute
from formalera.domains.terms.core import rewritten, unbind
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.terms.rounding import expanded
from formalera.engine.chains.calls import ProvedCall
from formalera.engine.chains.claims import ChainClaim, ChainSlot, ModelValue, entire
from formalera.engine.ir.plan import Compute, View
from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.spec import Spec

Point = Mapping[Term, int]
_COLUMN = "the column of "
_APART = 1e-3  # Of a tensor's largest element. The rounding of float64 is nowhere near.
INPUTS = "random, with one element that is not 0 in each row of a matrix of weights"


@dataclass(frozen=True)
class _Drawn:
    """Multiples of 1/128 within -1..1, which every float format of 16 bits holds; or integers in a range."""

    seed: int
    shape: tuple[int, ...]
    span: tuple[int, int] | None = None
    is_sparse: bool = False

    def column(self, row: Any) -> Any:
        return (row + self.seed) % self.shape[-1]

    def at(self, offsets: Any) -> Any:
        bits = np.asarray(offsets).astype(np.uint64) + np.uint64(self.seed << 24)
        for _ in range(2):
            bits = bits * np.uint64(0x9E3779B97F4A7C15)
            bits = bits ^ (bits >> np.uint64(32))
        if self.span:
            return (bits % np.uint64(min(self.span[1] - self.span[0] + 1, 1 << 20))).astype(np.int64) + self.span[0]
        values = (bits >> np.uint64(56)).astype(np.float64) / 128 - 1
        if not self.is_sparse:
            return values
        row, column = np.divmod(offsets, self.shape[-1])
        return np.where(column == self.column(row), values, 0.0)


_Tensor = np.ndarray | _Drawn


def _offsets(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    """An index that is out of range belongs to an arm that is not chosen."""
    offsets: Any = 0
    for index, size in zip(indices, shape, strict=True):
        offsets = offsets * size + np.clip(index, 0, size - 1)
    return offsets


def _factors(term: Term) -> Iterator[Term]:
    yield from (part for arg in term.args for part in _factors(arg)) if term.op is TermOp.MULTIPLY else [term]


@lru_cache(maxsize=256)
def _to_evaluate(formula: Term, sparse: frozenset[str]) -> Term:
    """Over the reals. A sum along a row of a sparse tensor is its one term that is not 0."""

    def looked_up(total: Term) -> Term:
        (j, *others), where, body = unbind(total)
        for read in (f for f in _factors(body) if f.op is TermOp.READ and f.name in sparse and not others):
            if read.args[-1] is j and not any(j in index.free for index in read.args[:-1]):
                column = reals.read(_COLUMN + read.name, read.args[:-1], Sort.INT)
                return substitute(select(where, body, ZERO), {j: column})
        return total

    exact = rewritten(expanded(formula), TermOp.ROUNDED, lambda cast: cast.args[0])
    return rewritten(exact, TermOp.SUM_OVER, looked_up)


class ChainReplay:
    """Raises NotEvaluable where it cannot go on. All the runs of one share a budget."""

    def __init__(self, claim: ChainClaim) -> None:
        self.claim, self._left = claim, LIMITS.chain_replay_elements
        self._sparse = {
            value
            for use in claim.steps
            for tensor, value in zip(use.spec.signature.tensors, use.inputs, strict=True)
            if value.kind == "weight" and len(tensor.sizes) > 1 and tensor.dtype.is_float
            for formula in (output.evaluated for output in use.spec.outputs)
            if _to_evaluate(formula, frozenset([tensor.name])) is not _to_evaluate(formula, frozenset())
        }

    def drawn(self, tensor: Buffer, sizes: Point, seed: int, value: ModelValue | None = None) -> _Drawn:
        shape, contents = tuple(evaluate(size, sizes) for size in tensor.sizes), tensor.contents
        span = (evaluate(contents.least, sizes), evaluate(contents.greatest, sizes)) if contents else (0, 1)
        seed = zlib.crc32(tensor.name.encode(), seed)
        return _Drawn(seed, shape, None if tensor.dtype.is_float else span, value in self._sparse)

    def dense(self, tensor: _Tensor) -> np.ndarray:
        if isinstance(tensor, np.ndarray):
            return tensor
        self.check_fits(tensor.shape)
        return np.asarray(tensor.at(np.arange(math.prod(tensor.shape)))).reshape(tensor.shape)

    def check_fits(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > LIMITS.evaluated_points:
            raise NotEvaluable(f"a tensor is too large {LIMITS.cite('evaluated_points')}")

    def _charged(self, term: Term, value: Any) -> Any:
        self._left -= np.size(value)
        if self._left < 0:
            raise NotEvaluable(f"it is too long {LIMITS.cite('chain_replay_elements')}")
        return value

    def tabulated(
        self, formula: Term, indices: Sequence[Term], shape: Sequence[int], sizes: Point, inputs: Mapping[str, _Tensor]
    ) -> np.ndarray:
        def read(name: str, at: Sequence[Any]) -> Any:
            tensor = inputs[name.removeprefix(_COLUMN)]
            if isinstance(tensor, np.ndarray):
                return tensor.reshape(-1)[_offsets(at, tensor.shape)]
            is_column = name.startswith(_COLUMN)
            return (
                tensor.column(_offsets(at, tensor.shape[:-1])) if is_column else tensor.at(_offsets(at, tensor.shape))
            )

        check_deadline()
        self.check_fits(shape)
        sparse = frozenset(name for name, tensor in inputs.items() if isinstance(tensor, _Drawn) and tensor.is_sparse)
        values = {**sizes, **dict(zip(indices, np.indices(shape, sparse=True), strict=True))}
        found = evaluate(_to_evaluate(formula, sparse), values, read, tap=self._charged)
        return np.array(np.broadcast_to(found, shape))

    def applied(self, spec: Spec, position: int, sizes: Point, inputs: Sequence[_Tensor]) -> np.ndarray:
        named = {tensor.name: given for tensor, given in zip(spec.signature.tensors, inputs, strict=True)}
        output = spec.outputs[position]
        return self.tabulated(
            output.evaluated, output.indices, [evaluate(n, sizes) for n in output.sizes], sizes, named
        )

    def difference(
        self,
        steps: Sequence[ProvedCall | Compute],
        outputs: Sequence[View],
        buffers: Mapping[str, Buffer],
        point: Point,
        seed: int,
    ) -> str | None:
        """An element of a result or of the cache that is not the model's. The run goes no further than that."""
        device = _Device(self, buffers, point, seed)
        last = {
            view.buffer: number
            for number, step in enumerate(steps, 1)
            for view in ([step.target] if isinstance(step, Compute) else step.instances[0].written)
        }
        done, pairs = 0, zip(self.claim.wanted, outputs, strict=False)
        for slot, view in sorted(pairs, key=lambda pair: last.get(pair[1].buffer, 0)):
            for step in steps[done : last.get(view.buffer, 0)]:
                device.run(step)
            done = last.get(view.buffer, 0)
            ours, theirs = self.dense(device.read(slot.held(view))), self.dense(device.meant(slot))
            gaps = np.where(np.isfinite(ours) & np.isfinite(theirs), np.abs(ours - theirs), 0)
            if gaps.max() > _APART * max(np.abs(theirs).max(), _APART):
                at = np.unravel_index(gaps.argmax(), gaps.shape)
                return f"{slot.tensor.name}[{', '.join(map(str, at))}]: chain {ours[at]:.6g}, model {theirs[at]:.6g}"
        return None


class _ModelRun:
    """On the first tokens of the sequence. It goes only as far as it is asked."""

    def __init__(self, replay: ChainReplay, whole: Point, sizes: Point, seed: int) -> None:
        self._replay, self._whole, self._sizes, self._seed = replay, whole, sizes, seed
        self._steps, self._values = iter(replay.claim.steps), dict[ModelValue, Callable[[], np.ndarray]]()
        self._made = {value for use in replay.claim.steps for value in use.outputs}

    def value(self, value: ModelValue) -> _Tensor:
        """A state is as the run leaves it."""
        while value in self._made and value not in self._values:
            use = next(self._steps)
            inputs = [self._given(v) if v.kind == "state" else self.value(v) for v in use.inputs]
            for position, output in enumerate(use.outputs):
                if output:
                    self._values[output] = lru_cache(
                        partial(self._replay.applied, use.spec, position, self._sizes, inputs)
                    )
        return self._values[value]() if value in self._made else self._given(value)

    def _given(self, value: ModelValue) -> _Tensor:
        drawn = self._replay.drawn(value.tensor, self._whole, self._seed, value)
        shape = [evaluate(size, self._sizes) for size in value.tensor.sizes]
        if value.kind == "state":
            return np.zeros(shape)
        if value.axis is None:
            return drawn
        numbers = np.indices(shape)[value.axis]
        return numbers if value.kind == "number" else self._replay.dense(drawn)[tuple(map(slice, shape))].copy()


class _Device:
    """The chain's memory. What nothing has written holds random values, as it may."""

    def __init__(self, replay: ChainReplay, buffers: Mapping[str, Buffer], point: Point, seed: int) -> None:
        self._replay, self._buffers, self._point, self._seed = replay, buffers, point, seed
        self._given = {slot.tensor.name: slot for slot in replay.claim.given if slot.value}
        self._memory: dict[str, np.ndarray] = {}
        self._runs: dict[int, _ModelRun] = {}
        self._scratch: dict[str, list[View]] = {}  # Buffers that a call has used for more than its outputs, with those.

    def meant(self, slot: ChainSlot) -> _Tensor:
        claim, value, point = self._replay.claim, slot.value, self._point
        assert value is not None
        start, end, length = (evaluate(n, point) for n in (slot.start, slot.end, claim.length))
        if end not in self._runs:
            whole, sizes = (point if claim.token is None else {claim.token: n} for n in (length, end))
            self._runs[end] = _ModelRun(self._replay, whole, sizes, self._seed)
        found = self._runs[end].value(value)
        return found if value.axis is None else self._replay.dense(found).take(range(start, end), value.axis)

    def _shape(self, view: View) -> tuple[int, ...]:
        return tuple(evaluate(size, self._point) for size in view.sizes)

    def _offsets(self, view: View) -> Any:
        self._replay.check_fits(shape := self._shape(view))
        steps = zip(np.indices(shape, sparse=True), view.strides, strict=True)
        offsets = np.asarray(evaluate(view.offset, self._point) + sum(i * evaluate(n, self._point) for i, n in steps))
        room = math.prod(self._shape(entire(self._buffers[view.buffer])))
        if offsets.size and not 0 <= offsets.min() <= offsets.max() < room:
            raise NotEvaluable(f"a view lies outside {view.buffer}")
        return offsets

    def _flat(self, name: str) -> np.ndarray:
        if name not in self._memory:
            tensor = self._buffers[name]
            self._memory[name] = self._replay.dense(self._replay.drawn(tensor, self._point, ~self._seed)).reshape(-1)
            if slot := self._given.get(name):
                self._write(slot.held(entire(tensor)), self._replay.dense(self.meant(slot)))
        return self._memory[name]

    def _write(self, view: View, values: np.ndarray) -> None:
        tensor = self._buffers[view.buffer]
        if view == entire(tensor):
            self._memory[view.buffer] = values.astype(np.float64 if tensor.dtype.is_float else np.int64).reshape(-1)
        else:
            self._flat(view.buffer)[self._offsets(view)] = values

    def read(self, view: View) -> _Tensor:
        if view not in self._scratch.get(view.buffer, [view]):
            raise NotEvaluable(f"no spec says what a kernel leaves in {view.buffer}")
        slot = self._given.get(view.buffer)
        if view.buffer not in self._memory and slot and isinstance(drawn := self.meant(slot), _Drawn):
            return drawn if view == entire(slot.tensor) else np.asarray(drawn.at(self._offsets(view)))
        return np.asarray(self._flat(view.buffer)[self._offsets(view)])

    def run(self, step: ProvedCall | Compute) -> None:
        if isinstance(step, Compute):
            assert step.formula is not None
            inputs = {str(number): self.read(view) for number, view in enumerate(step.sources)}
            shape = self._shape(step.target)
            self._write(step.target, self._replay.tabulated(step.formula, step.indices, shape, self._point, inputs))
            return
        instance = step.instances[0]
        spec, given = instance.contract.spec, [*map(self.read, instance.inputs)]
        sizes = {size: evaluate(term, self._point) for size, term in instance.sizes.items()}
        for tensor, values in zip(spec.signature.tensors, given, strict=True):
            span = self._replay.drawn(tensor, sizes, 0).span if tensor.contents else None
            if span and not np.all((span[0] <= (dense := self._replay.dense(values))) & (dense <= span[1])):
                raise NotEvaluable(f"`{tensor.name}` is outside the range that {spec.id} takes")
        outputs = [*instance.outputs.values()]
        self._scratch.update({view.buffer: outputs for view in instance.written if view not in outputs})
        for position, view in instance.outputs.items():
            self._write(view, self._replay.applied(spec, position, sizes, given))
