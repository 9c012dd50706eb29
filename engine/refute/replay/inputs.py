"""Input tensors that are never allocated: an element is a hash of the seed, the tensor and its index."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from types import MappingProxyType
from typing import cast

import numpy as np

from formalera.domains.core.dtypes import DType
from formalera.domains.core.hashing import ODD, mixed, random_bits, uniform
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.setting import ENVELOPE
from formalera.domains.terms import Term
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.domains.theories.drawing import witness_contents
from formalera.domains.theories.theory import DrawRequest, LazyContents
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Buffer, LoadedContents, Signature
from formalera.engine.ir.verdict import Recipe
from formalera.engine.refute.replay.keeping import keep
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import Pattern, Shape
from formalera.engine.refute.replay.records import Inconclusive
from formalera.engine.refute.replay.tiles import Array

Index = tuple[int, ...]
TABLE_BITS = 14  # A float is drawn from a table of this many bits, rounded once for all tensors.
INTEGER_SPREAD = 8  # An integer with no declared range is this times a float, rounded.
_SMALL, _LISTED = 1 << 12, 1 << 22  # Elements.

_MASKS: dict[Shape, Callable[[Sequence[Array], Sequence[int]], Array]] = {  # The same elements of every tensor.
    "masked rows": lambda indices, sizes: np.asarray(sum(indices[:-1]) % 2 == 0),
    "masked start": lambda indices, sizes: indices[-1] < sizes[-1] - 1,
    "masked end": lambda indices, sizes: indices[-1] > 0,
}


class Inputs:
    """`legal` says whether the elements meet every declared Contents. If not, they prove nothing."""

    def __init__(
        self,
        signature: Signature,
        sizes: Mapping[Term, int],
        pattern: Pattern,
        overrides: Mapping[tuple[str, Index], float | int] = MappingProxyType({}),
        registry: Registry = BUILT_IN_ONLY,
    ) -> None:
        self.signature, self.sizes, self.pattern, self.overrides = signature, sizes, pattern, overrides
        self.tensors: Mapping[str, _Source] = {
            tensor.name: (_Floats if tensor.dtype.is_float else _Integers)(
                tensor,
                sizes,
                pattern,
                pattern.scale * pattern.factors[position % len(pattern.factors)],
                {index: value for (name, index), value in overrides.items() if name == tensor.name},
                pattern.recipes[position] if pattern.recipes else None,
            )
            for position, tensor in enumerate(signature.tensors)
        }
        self._flags = _flags(signature)
        for source in self.tensors.values():
            source.prepare(registry)
        self.legal = all(source.legal for source in self.tensors.values())
        if self.legal and signature.predicates:
            with np.errstate(all="ignore"):
                self.legal = keep(signature.predicates, sizes, self._number, self._integers, pattern.seed)

    def _number(self, name: str, indices: Sequence[Array]) -> Array:
        """As a Python integer, with which nothing overflows."""
        return self.read(name, indices).astype(object)

    def _integers(self, name: str) -> _Integers:
        return cast(_Integers, self.tensors[name])

    def listed(self) -> dict[tuple[str, Index], float | int]:
        """All that a loaded theory drew for a small tensor: a finding is read without the theory."""
        listed: dict[tuple[str, Index], float | int] = {}
        for name, source in self.tensors.items():
            if isinstance(source.contents, LoadedContents) and math.prod(source.dimensions) <= LIMITS.listed_elements:
                values = self.read(name, np.indices(source.dimensions, sparse=True))
                listed.update(((name, index), int(value)) for index, value in np.ndenumerate(values))
        return listed

    @cached_property
    def alike(self) -> frozenset[str]:
        """The tensors whose rows are all the same."""
        return frozenset(name for name, rows in self.repeated.items() if rows == 1)

    @cached_property
    def repeated(self) -> Mapping[str, int]:
        """For each tensor whose rows repeat, how many differ."""
        return {n: t.rows for n, t in self.tensors.items() if t.recipe and t.recipe.period and not t.fixed}

    def read(self, name: str, indices: Sequence[Array]) -> Array:
        """float64, int64 (uint64 for u64) or bool. The indices broadcast; outside the tensor, any value."""
        indices = [np.asarray(index, dtype=np.int64) for index in indices]
        with np.errstate(all="ignore"):
            if name in self._flags:
                tensor, infinity = self._flags[name]
                return np.asarray(self.tensors[tensor].read(indices) == infinity, np.int64)
            if name not in self.tensors:
                raise NotEvaluable("a tensor that the wrapper computes is no input")
            return self.tensors[name].read(indices)

    def flat(self, name: str, positions: Array) -> Array | None:
        """Elements by their positions in row-major order, if they are in a table."""
        return self.tensors[name].looked_up(positions)


def _flags(signature: Signature) -> dict[str, tuple[str, float]]:
    return {flag: (t.name, evaluate(end, {})) for t in signature.tensors for flag, end in t.infinities.items()}


def without_flags(signature: Signature, chosen: Mapping[tuple[str, Index], float]) -> dict[tuple[str, Index], float]:
    """The chosen elements, with an infinity in place of each flag that is set."""
    flags = _flags(signature)
    infinite = {(flags[name][0], at): flags[name][1] for (name, at), value in chosen.items() if name in flags and value}
    return {key: value for key, value in chosen.items() if key[0] not in flags} | infinite


class _Source:
    legal: bool

    def __init__(
        self,
        tensor: Buffer,
        sizes: Mapping[Term, int],
        pattern: Pattern,
        scale: float,
        fixed: Mapping[Index, float],
        recipe: Recipe | None,
    ) -> None:
        self.recipe, self.seed = recipe, pattern.seed
        self.dtype, self.contents, self.shape, self.scale = tensor.dtype, tensor.contents, pattern.shape, scale
        self.dimensions, self.distinct = numbers(tensor.sizes, sizes), pattern.distinct
        self.rows = min(recipe.rows, self.dimensions[-2]) if recipe and len(self.dimensions) > 1 else 1
        self.theory, self.sizes = self.contents and self.contents.theory, sizes
        self.key = zlib.crc32(f"{pattern.seed} {tensor.name}".encode())
        self.ends = self.contents and (evaluate(self.contents.least, sizes), evaluate(self.contents.greatest, sizes))
        # An override outside the tensor is no element of it.
        inside = {i: v for i, v in fixed.items() if all(0 <= k < n for k, n in zip(i, self.dimensions, strict=True))}
        self.fixed = {index: value for index, value in inside.items() if math.isfinite(value)}
        self.legal = len(self.fixed) == len(inside)

    def prepare(self, registry: Registry) -> None:
        raise NotImplementedError

    def generate(self, indices: Sequence[Array]) -> Array:
        raise NotImplementedError

    def looked_up(self, positions: Array) -> Array | None:
        return None

    def read(self, indices: Sequence[Array]) -> Array:
        values = np.asarray(self.generate(indices))
        for index, value in self.fixed.items():
            here = np.asarray(True)
            for asked, wanted in zip(indices, index, strict=True):
                here = here & (asked == wanted)
            values = np.where(here, np.asarray(value).astype(values.dtype), values)
        return values

    def draw(self, table: Array, indices: Sequence[Array], key: int | None = None) -> Array:
        bits = random_bits(self.key if key is None else key, indices)
        return np.asarray(table.take((bits >> np.uint64(64 - TABLE_BITS)).astype(np.intp)))

    def follow(self, recipe: Recipe, indices: Sequence[Array], least: float, greatest: float) -> Array:
        """The elements before they are rounded to the dtype."""
        shape, sizes = np.broadcast_shapes(*(index.shape for index in indices)), self.dimensions
        drawn = indices
        if recipe.period:
            row = [indices[-2] % self.rows] if self.rows > 1 else []
            indices, sizes = indices[-1:], sizes[-1:]
            drawn = [*row, *(index % recipe.period for index in indices)]
        if recipe.shape in ("least", "greatest"):
            inward = recipe.scale * self.draw(_draws("positive"), drawn)
            values = least + inward if recipe.shape == "least" else greatest - inward
        else:
            values = recipe.mean + recipe.scale * self.draw(_draws(cast(Shape, recipe.shape)), drawn)
        if recipe.shared:
            values = values + recipe.shared * self.draw(_draws("normal"), drawn, self.seed)
        if recipe.height and indices:
            length, axis = max((size, axis) for axis, size in enumerate(sizes))
            first = min(int(recipe.span[0] * length), length - 1)
            last = max(first, int(recipe.span[1] * length) - 1)
            values = values + recipe.height * ((indices[axis] >= first) & (indices[axis] <= last))
        values = values * (1 - 2 * (sum(indices) % 2)) if recipe.alternates else values
        values = np.rint(values) if recipe.whole else values
        if self.ends and all(map(math.isfinite, self.ends)):  # As in `_float_table`.
            share = self.draw(_uniforms(4), drawn)
            values = np.where((values >= least) & (values <= greatest), values, least * (1 - share) + greatest * share)
        return np.broadcast_to(np.clip(values, least, greatest), shape)


class _Floats(_Source):
    def prepare(self, registry: Registry) -> None:
        least, greatest = _representable(self.dtype, *(self.ends or (-math.inf, math.inf)))
        self.held, self._reads = (least, greatest), 0
        self._list: Array | None = None
        self.infinities = [end for end in self.ends or () if math.isinf(end)]
        if self.ends and self.infinities:
            self.table = _unbounded_table(self.shape, self.scale, self.dtype, (least, greatest), self.ends)
        else:
            self.table = _float_table(self.shape, self.scale, self.dtype, least, greatest, self.ends is not None)
        self.fixed = {index: float(self.dtype.round(value)) for index, value in self.fixed.items()}
        self.legal &= least <= greatest and not self.theory and all(least <= v <= greatest for v in self.fixed.values())

    def _listed(self, reads: int) -> Array | None:
        """All of the tensor, or the rows that repeat. To look an element up is faster than to draw it.

        They are listed once as many elements have been drawn.
        """
        self._reads += reads
        if self._list is None and self.dimensions:
            shape = self._repeating
            if 0 < math.prod(shape) <= min(max(_SMALL, self._reads), _LISTED):
                with np.errstate(all="ignore"):
                    self._list = np.ascontiguousarray(self._drawn(np.indices(shape, sparse=True)))
        return self._list

    @cached_property
    def _repeating(self) -> tuple[int, ...]:
        """The shape of the part that fills the tensor when it is repeated."""
        if not (self.recipe and self.recipe.period):
            return self.dimensions
        length, period = self.dimensions[-1], self.recipe.period
        length = length if self.recipe.height or period % 2 else min(length, period)
        return (self.rows, length) if self.rows > 1 else (length,)

    def looked_up(self, positions: Array) -> Array | None:
        if self.fixed or self.rows > 1 or (listed := self._listed(0)) is None:
            return None
        if listed.shape != self.dimensions:
            row = self.dimensions[-1]
            positions = _modulo(_modulo(positions, row) if row % listed.size else positions, listed.size)
        return listed.take(positions)

    def generate(self, indices: Sequence[Array]) -> Array:
        shape = np.broadcast(0, *indices).shape
        if (listed := self._listed(math.prod(shape))) is None:
            return self._drawn(indices)
        positions = np.zeros((), np.int64)
        for index, size, whole in zip(
            indices[-listed.ndim :], listed.shape, self.dimensions[-listed.ndim :], strict=True
        ):
            positions = positions * size + (index if size == whole else _modulo(index, size))
        return np.broadcast_to(listed.take(positions, mode="clip"), shape)

    def _drawn(self, indices: Sequence[Array]) -> Array:
        if self.recipe:
            ends = zip(self.held, self.ends or (-math.inf, math.inf), strict=True)
            least, greatest = (min(max(x, -ENVELOPE), ENVELOPE) if math.isinf(end) else x for x, end in ends)
            return self.dtype.round(self.follow(self.recipe, indices, least, greatest))
        values = self.draw(self.table, indices)
        if self.infinities and indices and self.shape in _MASKS:
            values = np.where(_MASKS[self.shape](indices, self.dimensions), self.infinities[0], values)
        return (
            values * (1 - uniform(random_bits(self.key, indices) << np.uint64(TABLE_BITS)) / 256)
            if self.distinct
            else values
        )


class _Integers(_Source):
    def prepare(self, registry: Registry) -> None:
        lowest, highest = self.dtype.limits
        least, greatest = map(int, self.ends or (lowest, highest))
        self.least, self.greatest = max(least, lowest), min(greatest, highest)
        self.storage = np.dtype(bool if self.dtype.kind == "bool" else np.uint64 if highest >> 63 else np.int64)
        self.span = self.greatest - self.least + 1
        self.legal &= self.span > 0 and all(
            v == int(v) and self.least <= v <= self.greatest for v in self.fixed.values()
        )
        self.by_theory: LazyContents | None = None
        self._redraw: Callable[[int], LazyContents | None] = lambda seed: None
        self._changed: Array | None = None  # Every element, once some have been drawn again.
        if self.theory:
            pinned = {
                int(self._positions([*map(np.asarray, index)])): int(value) for index, value in self.fixed.items()
            }
            request = DrawRequest(self.dimensions, self.least, self.greatest, self.key, pinned, self.shape)
            theory = self.contents and registry.theory(self.contents, self.sizes)
            self.by_theory = witness_contents(theory, request) if theory and self.legal else None
            self.legal = self.by_theory is not None
            self._redraw = lambda seed: witness_contents(theory, _varied(request, seed)) if theory else None

    def change(self, indices: Sequence[Array], near: Array, random: np.random.Generator) -> None:
        """Under a theory, the elements depend on each other, so all of them are drawn again."""
        if self.theory:
            self.by_theory = self._redraw(int(random.integers(1 << 31))) or self.by_theory
        elif math.prod(self.dimensions) <= LIMITS.drawn_elements:
            if self._changed is None:
                whole = self.generate(np.indices(self.dimensions, sparse=True))
                self._changed = np.broadcast_to(whole, self.dimensions).flatten()
            anywhere = self.least + random.integers(min(self.span, 1 << 62), size=len(near)).astype(object)
            choices = (
                near,
                near + 1,
                near - 1,
                anywhere,
                anywhere,
                anywhere * 0 + self.least,
                anywhere * 0 + self.greatest,
            )
            drawn = np.clip(choices[random.integers(len(choices))], self.least, self.greatest)
            self._changed[np.broadcast_to(self._positions(indices), len(near))] = drawn

    def generate(self, indices: Sequence[Array]) -> Array:
        if not self.legal:
            raise Inconclusive("no input with the declared contents was drawn")
        if self._changed is not None:
            return np.asarray(self._changed[self._positions(indices)])
        values = self.by_theory(self._positions(indices)) if self.by_theory else self._independent(indices)
        return np.asarray(values).astype(self.storage)

    def _positions(self, indices: Sequence[Array]) -> Array:
        flat = np.zeros((), dtype=np.int64)
        for index, size in zip(indices, self.dimensions, strict=True):
            flat = flat * size + index
        return np.asarray(np.clip(flat, 0, math.prod(self.dimensions) - 1))

    def _above_least(self, steps: Array) -> Array:
        """Modulo 2^64, which is exact once it is read in the storage type."""
        return np.asarray(steps).astype(np.uint64) + np.uint64(self.least % (1 << 64))

    def _independent(self, indices: Sequence[Array]) -> Array:
        if self.recipe:
            reach = 1 << 52 if self.ends else 1 << 30
            return np.rint(self.follow(self.recipe, indices, max(self.least, -reach), min(self.greatest, reach)))
        bits, top = random_bits(self.key, indices), np.uint64(self.span - 1)
        if self.shape in ("least", "greatest", "ends"):
            high = bits >> np.uint64(63) if self.shape == "ends" else np.full_like(bits, self.shape == "greatest")
            return self._above_least(high * top)
        if self.shape == "constant":
            value = min(max(round(self.scale), self.least), self.greatest)
            return np.full(bits.shape, value, dtype=self.storage)
        if self.ends or self.dtype.kind == "bool":
            return self._above_least(bits % np.uint64(self.span) if self.span < 1 << 64 else bits)
        values = np.rint(self.draw(_draws(self.shape), indices) * self.scale * INTEGER_SPREAD)
        values = np.abs(values) if self.dtype.kind == "uint" else values
        return np.asarray(np.clip(values, max(self.least, -(1 << 53)), min(self.greatest, 1 << 53)))


def _varied(request: DrawRequest, seed: int) -> DrawRequest:
    return request._replace(seed=seed, pattern=("normal", "normal", "least", "greatest")[seed % 4])


def _modulo(numbers: Array, divisor: int) -> Array:
    """Several times as fast as numpy's `%`."""
    return numbers - numbers // divisor * divisor if divisor & (divisor - 1) else numbers & (divisor - 1)


@lru_cache(maxsize=256)
def _representable(dtype: DType, least: float, greatest: float) -> tuple[float, float]:
    """The least and greatest finite values of `dtype` in a range."""

    def at_least(bound: float) -> float:
        bound = max(bound, -dtype.largest)
        exponent = max(math.frexp(bound)[1] - 1, dtype.min_exponent)
        ulp = math.ldexp(1.0, exponent + 1 - dtype.precision)
        return math.ceil(bound / ulp) * ulp

    return at_least(least), -at_least(-greatest)


@cache
def _uniforms(stream: int) -> Array:
    return uniform(mixed((np.arange(1 << TABLE_BITS, dtype=np.uint64) + np.uint64(stream << 32)) * ODD))


@cache
def _draws(shape: Shape) -> Array:
    if shape == "normal":
        return np.asarray(np.sqrt(-2 * np.log(_uniforms(1))) * np.cos(2 * np.pi * _uniforms(2)))  # Box-Muller.
    normal = _draws("normal")
    shaped = {
        "positive": np.abs(normal),
        "negative": -np.abs(normal),
        "heavy-tailed": normal * np.where(_uniforms(3) < 1 / 64, 1e3, 1e-1),
        "sparse": normal * (_uniforms(3) < 1 / 2),
        "tied": np.rint(normal),
        "clustered": 1 + normal / 4 * (_uniforms(3) < 1 / 2),
        "shifted": 1 + normal / 128,
        "constant": np.ones_like(normal),
    }
    return np.asarray(shaped.get(shape, normal))


@lru_cache(maxsize=256)
def _float_table(shape: Shape, scale: float, dtype: DType, least: float, greatest: float, declared: bool) -> Array:
    values = _draws(shape) * scale
    if declared and shape != "constant":
        # Clipping would make most elements equal, so one outside the range is drawn again, inside.
        share = _uniforms(4)
        redrawn = {"least": share * 0, "greatest": share * 0 + 1, "ends": np.rint(share)}
        stays = (values >= least) & (values <= greatest) & (shape not in redrawn)
        share = redrawn.get(shape, share)
        values = np.where(stays, values, least * (1 - share) + greatest * share)
    return dtype.round(np.clip(values, least, greatest))


@lru_cache(maxsize=256)
def _unbounded_table(
    shape: Shape, scale: float, dtype: DType, finite: tuple[float, float], ends: tuple[float, float]
) -> Array:
    """For a range with an infinite end. An element past the other end is mirrored in it, and so stays moderate."""
    values = _draws(shape) * scale
    values = dtype.round(np.clip(2 * np.clip(values, *finite) - values, *finite))
    low, high = (end if math.isinf(end) else held for end, held in zip(ends, finite, strict=True))
    either, first = np.where(_uniforms(4) < 1 / 2, low, high), _uniforms(5) < 1 / 2
    masked = np.where(np.isinf(either) & (first | (math.isinf(low) != math.isinf(high))), either, values)
    at_ends = {"least": np.full_like(values, low), "greatest": np.full_like(values, high), "ends": either}
    return {**at_ends, "masked": masked}.get(shape, values)
