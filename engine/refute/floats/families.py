"""The kinds of input that bring out each hazard. Of a kernel they know only its tensors and constants."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from formalera.domains.core.dtypes import F16, F64
from formalera.domains.floats.hazards import Hazard
from formalera.domains.floats.setting import ENVELOPE
from formalera.engine.ir.signature import Buffer
from formalera.engine.ir.verdict import Recipe
from formalera.engine.refute.replay import Pattern
from formalera.engine.refute.replay.patterns import MASKED_PATTERNS

_NORMAL = Recipe()
_ROWS = 8
_SINGLED_OUT = 6  # Tensors that each get inputs of their own.
_PARTS = {"last place": (1.0, 1.0), "first place": (0.0, 0.0), "first third": (0.0, 1 / 3), "last third": (2 / 3, 1.0)}


@dataclass(frozen=True, slots=True)
class SearchSpace:
    tensors: Sequence[Buffer]
    constants: Sequence[float]  # Of the kernel, those of the failed obligation first.

    @property
    def floats(self) -> list[str]:
        return [tensor.name for tensor in self.tensors if tensor.dtype.is_float]

    @property
    def integers(self) -> list[str]:
        """Those that are free within their range."""
        return [t.name for t in self.tensors if t.dtype.is_integer and not (t.contents and t.contents.theory)]

    def pattern(self, text: str, recipes: Mapping[str, Recipe], rest: Recipe = _NORMAL) -> Pattern:
        chosen = dict.fromkeys(self.floats, rest) | {**recipes}
        return Pattern(text, recipes=tuple(chosen.get(tensor.name) for tensor in self.tensors))

    def every(self, text: str, recipe: Recipe) -> Pattern:
        return self.pattern(text, {}, recipe)

    def each(self, text: str, recipe: Recipe, others: str = "normal", rest: Recipe = _NORMAL) -> Iterator[Pattern]:
        for name in self.floats[:_SINGLED_OUT] if len(self.floats) > 1 else ():
            yield self.pattern(f"{text} in {name}, and {others} in the rest", {name: recipe}, rest)

    def every_and_each(self, text: str, recipe: Recipe) -> Iterator[Pattern]:
        yield self.every(text, recipe)
        yield from self.each(text, recipe)


Family = Callable[[SearchSpace], Iterator[Pattern]]


def scaled(subject: SearchSpace, scale: float) -> Pattern:
    return subject.every("standard normal" if scale == 1 else f"normal * {scale:g}", Recipe(scale=scale))


def _scales(*scales: float) -> Family:
    return lambda subject: (scaled(subject, scale) for scale in scales)


def _one_scaled(*scales: float) -> Family:
    return lambda subject: (p for s in scales for p in subject.each(f"normal * {s:g}", Recipe(scale=s)))


def _means(*means: float) -> Family:
    def family(subject: SearchSpace) -> Iterator[Pattern]:
        for mean in means:
            yield from subject.every_and_each(f"normal {'+-'[mean < 0]} {abs(mean):g}", Recipe(mean=mean))

    return family


def _raised(height: float, scale: float, *parts: str) -> Family:
    def family(subject: SearchSpace) -> Iterator[Pattern]:
        for part in parts:
            text = f"normal * {scale:g}, plus {height:g} in the {part} of the longest dimension"
            yield from subject.every_and_each(text, Recipe(scale=scale, height=height, span=_PARTS[part]))

    return family


def _near_the_top(prefix: str = "") -> Family:
    """A scaled gradient in float16 comes near 65504, so a part of a sum may overflow though the whole does not."""

    def family(subject: SearchSpace) -> Iterator[Pattern]:
        names = [tensor.name for tensor in subject.tensors if tensor.dtype == F16 and tensor.name.startswith(prefix)]
        for name in names[::-1][:_SINGLED_OUT]:
            yield subject.pattern(f"normal * 15000 in {name}, and normal in the rest", {name: Recipe(scale=15000)})

    return family


def _past_constants(subject: SearchSpace) -> Iterator[Pattern]:
    """A constant may stand in for an infinity, or switch from one formula to another."""
    for constant in subject.constants:
        if 16 <= abs(constant) <= ENVELOPE / 2:
            yield from _means(2 * constant, -2 * constant)(subject)
        elif abs(constant) < 16:
            yield subject.every(f"{constant:g} * (1 + normal / 4)", Recipe(scale=constant / 4, mean=constant))


def _far_from_zero(subject: SearchSpace) -> Iterator[Pattern]:
    """The spread has to be about the root of the working precision, and still show in the tensor's dtype."""
    yield from _means(200.5, 5000, 1000, -5000, 30000)(subject)
    if any(tensor.dtype == F64 for tensor in subject.tensors):
        yield from subject.every_and_each("1e6 + normal / 128", Recipe(scale=1 / 128, mean=1e6))


def offset_by(
    subject: SearchSpace, bias: str, batched: Iterable[str], widths: Mapping[str, float]
) -> Iterator[Pattern]:
    """A large mean in a layer's bias. The other tensors are small, so that they do not widen the reference's bound.

    Whether a row shows the loss is a matter of chance, and the rows of one tile cost no more than one. A weight is
    scaled by its layer's width, so that the values of one channel spread as far as the biases do.
    """
    small = Recipe(scale=1 / 8)
    divisors = {name: max(round(width / 8), 1) for name, width in widths.items() if name != bias}
    scaled = {name: Recipe(scale=1 / divisor) for name, divisor in divisors.items()}
    weights = "".join(f"normal / {divisor} in {name}, " for name, divisor in divisors.items())
    for mean in 6000, 2000, 3500, 12000:
        recipes = dict.fromkeys(batched, replace(small, rows=_ROWS)) | scaled | {bias: Recipe(mean=mean)}
        yield subject.pattern(f"normal + {mean} in {bias}, {weights}and normal / 8 in the rest", recipes, small)


def _nearly_equal(subject: SearchSpace) -> Iterator[Pattern]:
    gaps = (1e-4, 1e-2, 0, *[1e-8] * any(tensor.dtype == F64 for tensor in subject.tensors))
    for gap in gaps if len(subject.floats) > 1 else ():
        yield subject.every(f"one normal in every tensor, plus normal * {gap:g}", Recipe(scale=gap, shared=1))
    yield from subject.each("minus the others", Recipe(scale=1e-4, shared=-1), "one normal", Recipe(scale=0, shared=1))


def _against_centred(subject: SearchSpace) -> Iterator[Pattern]:
    centred = Recipe("constant", alternates=True)
    yield from subject.each("normal + 1000", Recipe(mean=1000), "1 and -1 in turn", centred)


def _opposed(subject: SearchSpace) -> Iterator[Pattern]:
    """A dot product of two such tensors is far from 0."""
    yield from subject.each("-|normal| * 8", Recipe("negative", 8), "|normal| * 8", Recipe("positive", 8))
    yield subject.every("|normal| * 8", Recipe("positive", 8))


def _positive(subject: SearchSpace) -> Iterator[Pattern]:
    yield subject.every("positive, |normal|", Recipe("positive"))
    yield subject.every("all 1.06", Recipe("constant", 1.06))  # Once a sum's steps are 1/8, it rounds down each time.
    yield subject.every("all 1.24", Recipe("constant", 1.24))  # The same for steps of 1/2, and by more.


def _ends(subject: SearchSpace) -> Iterator[Pattern]:
    for shape, name in (("greatest", "top"), ("least", "bottom")):
        if subject.integers:
            recipes = dict.fromkeys(subject.integers, Recipe(shape, 20))
            yield subject.pattern(f"integers a little apart, at the {name} of their range", recipes)
        if subject.floats:
            yield subject.every(f"the {name} of each range", Recipe(shape, 0))
    yield from MASKED_PATTERNS if any(tensor.infinities for tensor in subject.tensors) else ()


def _whole(subject: SearchSpace) -> Iterator[Pattern]:
    names = (*subject.floats, *(subject.integers if not subject.floats else ()))
    kinds = {
        "whole numbers, the same in every tensor": Recipe(scale=0, shared=300, whole=True),
        "small whole numbers": Recipe(scale=3, whole=True),
        "positive whole numbers": Recipe("positive", 50, 1, whole=True),
    }
    yield from (subject.pattern(text, dict.fromkeys(names, recipe)) for text, recipe in kinds.items())
    yield from subject.every_and_each("all zeros", Recipe("constant", 0))


FAMILIES: Mapping[Hazard, Sequence[Family]] = {
    Hazard.OVERFLOW: (
        *(_near_the_top("grad_output"), _scales(100, 1, 10, 3000, 2e5), _near_the_top()),
        *(_raised(200, 1, "last place", "first place"), _one_scaled(100)),
        *(_means(200, -200), _past_constants, _opposed, _ends, _raised(2e4, 1, "last third")),
    ),
    Hazard.UNDERFLOW: (
        *(_means(-200), _scales(100, 1, 1e-4, 1e-8, 1e-12, 1e-20), _past_constants, _means(-5000)),
        *(_opposed, _one_scaled(1e-8, 1e-20), _ends),
    ),
    Hazard.CANCELLATION: (
        *(_far_from_zero, _scales(1, 1e-8, 1e-4, 30), _nearly_equal, _raised(1e6, 0.01, *_PARTS)),
        *(_one_scaled(2e5, 1e-8), _against_centred, _ends, _past_constants),
    ),
    Hazard.FORMAT: (_scales(1), _positive, _against_centred, _scales(2e5, 1e-8), _far_from_zero, _ends),
    Hazard.DEPTH: (_positive, _raised(1e6, 0.01, "first place")),
    Hazard.JUMP: (_scales(1, 100), _whole, _past_constants, _ends, _scales(2e5)),
    Hazard.UNMODELLED: (_scales(1, 100, 1e-8), _means(5000, -200)),
}


def patterns_for(subject: SearchSpace, *hazards: Hazard) -> list[Pattern]:
    """Without repeats. Several hazards take turns, so that a short search tries the likeliest of each."""
    lists = [[pattern for family in FAMILIES[hazard] for pattern in family(subject)] for hazard in hazards]
    ranked = sorted(((rank, p) for found in lists for rank, p in enumerate(found)), key=lambda pair: pair[0])
    distinct: dict[Hashable, Pattern] = {}
    for _, pattern in ranked:
        distinct.setdefault((pattern.shape, pattern.recipes), pattern)
    return [*distinct.values()]
