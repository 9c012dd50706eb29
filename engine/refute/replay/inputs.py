"""Input tensors that are never allocated: an element is a hash of the seed, the tensor and its index."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from itertools import count, pairwise
from types import MappingProxyType

import numpy as np

from formalera.domains.core.dtypes import DType
from formalera.domains.terms import Term
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.patterns import Pattern, Shape
from formalera.engine.refute.replay.tiles import Array

Index = tuple[int, ...]
TABLE_BITS = 14  # A float is drawn from a table of this many bits, rounded once for all tensors.
INTEGER_SPREAD = 8  # An integer with no declared range is this times a float, rounded.
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Inputs:
    """`legal` says whether the elements meet every declared Contents. If not, they prove nothing."""

    def __init__(
        self,
        signature: Signature,
        sizes: Mapping[Term, int],
        pattern: Pattern,
        overrides: Mapping[tuple[str, Index], float | int] = MappingProxyType({}),
    ) -> None:
        self.signature, self.sizes, self.pattern, self.overrides = signature, sizes, pattern, overrides
        self.tensors: Mapping[str, _Source] = {
            tensor.name: (_Floats if tensor.dtype.is_float else _Integers)(
                tensor,
                sizes,
                pattern,
                pattern.scale * pattern.factors[position % len(pattern.factors)],
                {index: value for (name, index), value in overrides.items() if name == tensor.name},
            )
            for position, tensor in enumerate(signature.tensors)
        }
        self.legal = all(source.legal for source in self.tensors.values())

    def read(self, name: str, indices: Sequence[Array]) -> Array:
        """float64, int64 (uint64 for u64) or bool. The indices broadcast; outside the tensor, any value."""
        indices = [np.asarray(index, dtype=np.int64) for index in indices]
        with np.errstate(all="ignore"):
            return self.tensors[name].read(indices)


def _mixed(state: Array) -> Array:
    """The finaliser of SplitMix64."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(state ^ (state >> np.uint64(31)))


def _uniform(bits: Array) -> Array:
    """Strictly between 0 and 1."""
    return ((bits >> np.uint64(12)) + 0.5) * 2.0**-52


class _Source:
    legal: bool

    def __init__(
        self, tensor: Buffer, sizes: Mapping[Term, int], pattern: Pattern, scale: float, fixed: Mapping[Index, float]
    ) -> None:
        self.dtype, self.contents, self.shape, self.scale = tensor.dtype, tensor.contents, pattern.shape, scale
        self.dimensions, self.distinct = numbers(tensor.sizes, sizes), pattern.distinct
        self.key = zlib.crc32(f"{pattern.seed} {tensor.name}".encode())
        self.ends = self.contents and (evaluate(self.contents.least, sizes), evaluate(self.contents.greatest, sizes))
        # An override outside the tensor is no element of it.
        inside = {i: v for i, v in fixed.items() if all(0 <= k < n for k, n in zip(i, self.dimensions, strict=True))}
        self.fixed = {index: value for index, value in inside.items() if math.isfinite(value)}
        self.legal = len(self.fixed) == len(inside)
        self.prepare()

    def prepare(self) -> None:
        raise NotImplementedError

    def generate(self, indices: Sequence[Array]) -> Array:
        raise NotImplementedError

    def read(self, indices: Sequence[Array]) -> Array:
        values = np.asarray(self.generate(indices))
        for index, value in self.fixed.items():
            here = np.asarray(True)
            for asked, wanted in zip(indices, index, strict=True):
                here = here & (asked == wanted)
            values = np.where(here, np.asarray(value).astype(values.dtype), values)
        return values

    def bits(self, indices: Sequence[Array]) -> Array:
        """The sizes play no part, so an element keeps its value when a witness shrinks."""
        state = np.asarray(self.key, dtype=np.uint64)
        for index in indices:
            state = (state ^ (state >> np.uint64(32))) * _ODD + index.astype(np.uint64)
        return _mixed(state * _ODD)

    def draw(self, table: Array, indices: Sequence[Array]) -> Array:
        return np.asarray(table.take((self.bits(indices) >> np.uint64(64 - TABLE_BITS)).astype(np.intp)))


class _Floats(_Source):
    def prepare(self) -> None:
        least, greatest = _representable(self.dtype, *(self.ends or (-math.inf, math.inf)))
        self.table = _float_table(self.shape, self.scale, self.dtype, least, greatest, self.ends is not None)
        self.fixed = {index: float(self.dtype.round(value)) for index, value in self.fixed.items()}
        ordered = self.contents is not None and (self.contents.offsets or self.contents.distinct)
        self.legal &= least <= greatest and not ordered and all(least <= v <= greatest for v in self.fixed.values())

    def generate(self, indices: Sequence[Array]) -> Array:
        values = self.draw(self.table, indices)
        return values * (1 - _uniform(self.bits(indices) << np.uint64(TABLE_BITS)) / 256) if self.distinct else values


class _Integers(_Source):
    def prepare(self) -> None:
        lowest, highest = self.dtype.limits
        least, greatest = map(int, self.ends or (lowest, highest))
        self.least, self.greatest = max(least, lowest), min(greatest, highest)
        self.storage = np.dtype(bool if self.dtype.kind == "bool" else np.uint64 if highest >> 63 else np.int64)
        self.count, self.span = math.prod(self.dimensions), self.greatest - self.least + 1
        self.legal &= self.span > 0 and all(
            v == int(v) and self.least <= v <= self.greatest for v in self.fixed.values()
        )
        self.pinned = {self._position(index): int(value) for index, value in self.fixed.items()}
        self.method: Callable[[Sequence[Array]], Array] = self._independent
        if self.contents and self.contents.distinct:
            self.legal &= self.count <= self.span and len(set(self.pinned.values())) == len(self.pinned)
            self.method = self._distinct
        if self.contents and self.contents.offsets:
            ends = [(0, least), (self.count - 1, greatest)]
            self.legal &= (self.least, self.greatest) == (least, greatest) and self.count > 0
            self.legal &= all(self.pinned.setdefault(position, value) == value for position, value in ends)
            self.rise = int(self.contents.distinct)  # The least step from one element to the next.
            self.legal &= all(b - a >= self.rise * (j - i) for (i, a), (j, b) in pairwise(sorted(self.pinned.items())))
            self.method = self._offsets
        if not self.legal:
            self.fixed, self.method = {}, lambda indices: self.bits(indices) & np.uint64(0)

    def generate(self, indices: Sequence[Array]) -> Array:
        return np.asarray(self.method(indices)).astype(self.storage)

    def _position(self, index: Index) -> int:
        return sum(k * math.prod(self.dimensions[axis + 1 :]) for axis, k in enumerate(index))

    def _positions(self, indices: Sequence[Array]) -> Array:
        flat = np.zeros((), dtype=np.int64)
        for index, size in zip(indices, self.dimensions, strict=True):
            flat = flat * size + index
        return np.asarray(np.clip(flat, 0, self.count - 1))

    def _above_least(self, steps: Array) -> Array:
        """Modulo 2^64, which is exact once it is read in the storage type."""
        return np.asarray(steps).astype(np.uint64) + np.uint64(self.least % (1 << 64))

    def _independent(self, indices: Sequence[Array]) -> Array:
        bits, top = self.bits(indices), np.uint64(self.span - 1)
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

    def _distinct(self, indices: Sequence[Array]) -> Array:
        """An affine permutation of the range. Whoever had an override's value takes the one it freed."""
        start, step = {"least": (0, 1), "greatest": (-1, -1)}.get(self.shape) or (
            self.key,
            next(k for k in count(self.span * 618 // 1000 + self.key % 7) if math.gcd(k, self.span) == 1),
        )
        positions = self._positions(indices)
        wide = positions.ravel().astype(np.int64 if (self.count + 1) * (self.span + 64) < 1 << 62 else object)
        generated = (start + step * wide) % self.span
        freed = {value - self.least: (start + step * p) % self.span for p, value in self.pinned.items()}
        steps = generated
        for taken, spare in freed.items():
            for _ in freed:
                spare = freed.get(spare, spare)
            steps = np.where(generated == taken, spare, steps)
        return self._above_least(steps.reshape(positions.shape))

    def _offsets(self, indices: Sequence[Array]) -> Array:
        """Each element has its own share of the range, and stays between the pinned ones around it."""
        positions, last = self._positions(indices), max(self.count - 1, 1)
        fractions = {"least": positions * 0.0, "greatest": positions * 0.0 + 1, "ends": np.rint(positions / last)}
        fraction = fractions.get(self.shape, (positions - 0.5 + _uniform(self.bits([positions]))) / last)
        slack = min(self.span - 1 - self.rise * last, 1 << 53)
        levels = self.least + np.floor(np.clip(fraction, 0, 1) * slack).astype(np.int64)
        pins = np.array(sorted(self.pinned))
        heights = np.array([self.pinned[int(pin)] - self.rise * int(pin) for pin in pins])
        below, above = np.searchsorted(pins, positions, "right") - 1, np.searchsorted(pins, positions, "left")
        return np.asarray(np.clip(levels, heights[below], heights[above]) + self.rise * positions)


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
    return _uniform(_mixed((np.arange(1 << TABLE_BITS, dtype=np.uint64) + np.uint64(stream << 32)) * _ODD))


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
