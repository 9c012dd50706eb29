"""Looks for the inputs on which a kernel's error is the most times the reference's bound. The kernel is a black box.

A population is one array, whose axes are the input, the candidate, the row and the column.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from floats.expressions import in_order
from floats.oracle import FORMATS, FREE_UNDERFLOW, reference_ball
from floats.programs import BLOCK, ENVELOPE, TILE, Program
from floats.twin import in_floats, rounded

Kernel = Callable[[Mapping[str, np.ndarray]], np.ndarray]
_ELEMENTS = 4096  # Of each input, in one generation.


class Worst(NamedTuple):
    ratio: float  # Of the error to the reference's bound. Infinite if the kernel's result is not finite.
    inputs: list  # As a population of one.
    shows: str = ""


def twin_of(program: Program) -> Kernel:
    return lambda inputs: rounded(in_floats(program.kernel, inputs)[program.kernel], program.output)


class Search:
    def __init__(self, program: Program, kernel: Kernel, *, normal_halves: bool = False) -> None:
        """With `normal_halves`, the claim assumes that what the kernel rounds to float16 is in its normal range."""
        self.program, self.kernel, self.random = program, kernel, np.random.default_rng(program.seed)
        most = min(ENVELOPE, FORMATS[program.dtype].largest)
        spans = np.array([span or (-most, most) for span in program.ranges.values()], float)
        self.low, self.high = spans.T[..., None, None, None]
        halves = (at for at in in_order(program.kernel) if at.option == "float16" and normal_halves)
        self.halves = [arg for at in halves for arg in at.args]
        with np.errstate(all="ignore"):
            usual = reference_ball(program, self.named(self.ordinary(4, TILE)[1])).centre
        self.free = FREE_UNDERFLOW * np.nan_to_num(abs(usual)).max()

    def named(self, population: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.program.ranges, population, strict=True))

    def fitted(self, population: np.ndarray) -> np.ndarray:
        """In the inputs' dtype and ranges. An end of a range may round to a number outside it."""
        held = rounded(np.clip(np.nan_to_num(population), self.low, self.high), self.program.dtype)
        middle = rounded((self.low + self.high) / 2, self.program.dtype)
        spare = np.where((middle < self.low) | (middle > self.high), self.low, middle).astype(np.float32)
        return np.where((held < self.low) | (held > self.high), spare, held)

    def ordinary(self, count: int, length: int) -> tuple[tuple[int, ...], np.ndarray]:
        shape = len(self.low), count, TILE if self.program.layout == "tile" else 1, length
        return shape, self.fitted(self.random.standard_normal(shape))

    def magnitudes(self, shape: Sequence[int]) -> np.ndarray:
        """Spread over all exponents, and more densely over the usual ones and where exp overflows."""
        bands = np.array([(-140, 20), (-70, 0), (-25, 20), (-6, 8), (3, 7.5), (8, 20.5)])
        low, high = np.moveaxis(bands[self.random.integers(len(bands), size=shape)], -1, 0)
        return np.exp2(self.random.uniform(low, high)) * self.random.choice([-1, 1], shape)

    def sometimes(self, share: float, shape: Sequence[int]) -> np.ndarray:
        return self.random.random(shape) < share

    def starts(self, count: int, length: int) -> np.ndarray:
        shape, _ = self.ordinary(count, length)
        each, noise = (*shape[:2], 1, 1), self.random.standard_normal(shape)
        scales = np.where(self.sometimes(0.4, each[1:]), self.magnitudes(each[1:]), self.magnitudes(each))
        near = 1 + noise * np.exp2(self.random.uniform(-25, 0, each))
        kinds = (
            noise * scales,
            near * scales,  # A large mean.
            abs(noise) * scales,
            self.magnitudes(shape),
            np.where(self.sometimes(1.5 / length, shape), self.magnitudes(shape), noise * scales),  # Spikes.
            np.sort(noise) * scales,
            self.random.uniform(self.low, self.high, shape),
            np.where(self.sometimes(0.5, shape), self.low, self.high) * np.minimum(near, 1),
        )
        kind = np.where(self.sometimes(0.5, each[1:]), *(self.random.integers(8, size=s) for s in (each[1:], each)))
        drawn = np.choose(kind, kinds)
        alike = drawn[:1] * near * self.random.choice([-1, 1, 1], each)
        return self.fitted(np.where(self.sometimes(0.2, each), alike, drawn))

    def children(self, parents: np.ndarray, count: int) -> np.ndarray:
        old, other = (parents[:, self.random.integers(parents.shape[1], size=count)].astype(float) for _ in range(2))
        shape, each = old.shape, (*old.shape[:2], 1, 1)
        noise, step = self.random.standard_normal(shape), np.exp2(self.random.uniform(-24, 1, each))
        mean, growth = old.mean(-1, keepdims=True), np.exp2(self.random.standard_cauchy(each).clip(-30, 30))
        moves = (
            old * (1 + noise * step),
            old * growth,
            old * growth[:1],
            mean + (old - mean) * growth,
            old + mean * (growth - 1),
            np.where(self.sometimes(0.3, shape), old * growth, old),
            np.where(self.sometimes(0.2, shape), self.magnitudes(each), old),
            np.where(self.sometimes(0.5, shape[1:]), other, old),
        )
        moved = np.choose(self.random.integers(len(moves), size=each[1:]), moves)
        return self.fitted(np.where(self.sometimes(0.75, each), moved, old))

    def judged(self, population: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each element: the ratio, the kernel's result, the exact one and the bound."""
        program, inputs = self.program, self.named(population)
        got, (exact, bound) = self.kernel(inputs), reference_ball(program, inputs)
        ratio = np.where(np.isnan(exact), 0, np.nan_to_num(np.maximum(abs(got - exact) - self.free, 0) / bound))
        if (is_lost := ~np.isfinite(got) & ~np.isnan(exact)).any():  # Unless the reference is lost in floats too.
            own = rounded(in_floats(program.reference, inputs)[program.reference], program.output)
            ratio = np.where(is_lost, np.where(np.isfinite(own), np.inf, 0), ratio)
        if self.halves:
            values, half = in_floats(program.kernel, inputs), FORMATS["float16"]
            for size in (abs(values[at]) for at in self.halves):
                is_outside = ((size < half.least) & (size > 0)) | (size > half.largest)
                ratio = np.where(is_outside.any((1, 2), keepdims=True), 0, ratio)
        return ratio, got, exact, bound

    def climb(self, population: np.ndarray, generations: int) -> Worst:
        count = population.shape[1]
        kept, scores = population[:, :0], np.zeros(0)
        for generation in range(generations):
            if generation:
                is_fresh = generation < generations // 3
                population = self.starts(count, kept.shape[-1]) if is_fresh else self.children(kept, count)
            scores = np.concatenate([scores, self.judged(population)[0].max((1, 2))])
            best = np.argsort(-scores, kind="stable")[: max(4, count // 8)]
            kept, scores = np.concatenate([kept, population], 1)[:, best], scores[best]
            if scores[0] == np.inf:
                break
        ratios, *others = self.judged(kept[:, :1])
        at = np.unravel_index(ratios.argmax(), ratios.shape)
        shows = "[{}, {}]: kernel {:.9g}, exact {:.9g}, bound {:.3g}".format(*at[1:], *(part[at] for part in others))
        return Worst(float(scores[0]), kept[:, :1].tolist(), shows)

    def worst(self, generations: int, known: list | None = None) -> Worst:
        """Over a short row and a long one, and from the inputs of an earlier search."""
        lengths = [TILE] if self.program.layout == "tile" else self.random.integers([2, BLOCK // 2], [5, BLOCK + 1])
        rows = TILE if self.program.layout == "tile" else 1
        with np.errstate(all="ignore"):
            starts = [self.starts(max(32, _ELEMENTS // (rows * max(n, 16))), n) for n in lengths]
            starts += [np.array(known, np.float32).repeat(64, 1)] if known else []
            return max((self.climb(start, generations) for start in starts), key=lambda found: found.ratio)
