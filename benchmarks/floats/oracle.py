"""The reference's bound at given inputs, by ball arithmetic in float64. It shares no code with the proof.

Each input and each operation, a whole sum included, counts one rounding. A centre of NaN asks nothing of the kernel:
the inputs are outside the claim. Float64's own error is 2^-29 of the bound, which is left out.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from floats.expressions import Node
from floats.programs import Program
from floats.twin import erf, rounded


class Format(NamedTuple):
    unit: float
    least: float  # The least normal number.
    largest: float

    def error(self, size: np.ndarray) -> np.ndarray:
        """Of one rounding. Below its normal range float32 may be flushed to zero, and bfloat16 with it."""
        return self.unit * size + self.least * (self.unit if self.largest < 1e5 else 1)


FORMATS = {
    "float32": Format(2.0**-24, 2.0**-126, 3.4e38),
    "bfloat16": Format(2.0**-8, 2.0**-126, 3.38e38),
    "float16": Format(2.0**-11, 2.0**-14, 65504),
}
_WORKING = FORMATS["float32"]
LEAST_DIVISOR, HEADROOM, LARGEST_EXPONENT, FREE_UNDERFLOW = 2.0**-90, 2.0**64, 2.0**20, 2.0**-40
_TINY_DIVISOR = 2.0**-12  # Over a smaller one, a function's error is relative.
_ABSOLUTE = ("tanh", "erf", "expm1", "log1p", "log", "sin", "cos")


class Ball(NamedTuple):
    centre: np.ndarray
    radius: np.ndarray


def _product(a: Ball, b: Ball, times: Callable = np.multiply) -> Ball:
    return Ball(times(a.centre, b.centre), times(abs(a.centre), b.radius) + times(a.radius, abs(b.centre) + b.radius))


def _inverse(a: Ball) -> Ball:
    size = np.where(abs(a.centre) >= np.maximum(LEAST_DIVISOR, a.radius), abs(a.centre), np.nan)
    return Ball(np.sign(a.centre) / size, a.radius / (size * np.maximum(size - a.radius, 0)))


def _root(a: Ball) -> Ball:
    root = np.sqrt(a.centre)
    return Ball(root, a.radius / np.maximum(root + np.sqrt(np.maximum(a.centre - a.radius, 0)), np.sqrt(a.radius)))


def _log(value: np.ndarray, of: np.ndarray, radius: np.ndarray) -> Ball:
    return Ball(np.where(of >= LEAST_DIVISOR, value, np.nan), -np.log1p(-np.minimum(radius / of, 1)))


def _growing(value: np.ndarray, radius: np.ndarray) -> Ball:
    """Of a function whose logarithm has a slope of at most 1."""
    return Ball(value, value * np.expm1(radius))


def _above(a: Ball, b: Ball, c: Ball, d: Ball) -> Ball:
    """At a tie either side is right."""
    is_tie, gap = abs(a.centre - b.centre) <= a.radius + b.radius, abs(c.centre - d.centre)
    centre, radius = (np.where(a.centre > b.centre, *pair) for pair in zip(c, d, strict=True))
    radius = np.where(is_tie, gap + np.maximum(c.radius, d.radius), radius)
    return Ball(centre + 0 * (a.centre + b.centre), radius)


def _sum(a: np.ndarray) -> np.ndarray:
    return a.sum(-1, keepdims=True)


def _total(a: Ball, fold: Callable) -> Ball:
    return Ball(fold(a.centre), fold(a.radius + _WORKING.unit * abs(a.centre)))


# Saturation does not reduce an error: a maximum keeps the largest, and a bounded function counts its steepest slope.
_EXACT = {
    "neg": lambda a: Ball(-a.centre, a.radius),
    "abs": lambda a: Ball(abs(a.centre), a.radius),
    "max": lambda a, b: Ball(*map(np.maximum, a, b)),
    "min": lambda a, b: Ball(np.minimum(a.centre, b.centre), np.maximum(a.radius, b.radius)),
    "top": lambda a: Ball(*(part.max(-1, keepdims=True) for part in a)),
    "above": _above,
    "sum": lambda a: _total(a, _sum),
    "cumsum": lambda a: _total(a, lambda part: part.cumsum(-1)),
}
_ROUNDING = {
    "add": lambda a, b: Ball(a.centre + b.centre, a.radius + b.radius),
    "sub": lambda a, b: Ball(a.centre - b.centre, a.radius + b.radius),
    "mul": _product,
    "truediv": lambda a, b: _product(a, _inverse(b)),
    "sqrt": _root,
    "rsqrt": lambda a: _inverse(_root(a._replace(centre=np.where(a.centre >= LEAST_DIVISOR, a.centre, np.nan)))),
    "exp": lambda a: _growing(np.where(abs(a.centre) <= LARGEST_EXPONENT, np.exp(a.centre), np.nan), a.radius),
    "sigmoid": lambda a: _growing(1 / (1 + np.exp(-a.centre)), a.radius),
    "expm1": lambda a: Ball(np.expm1(a.centre), np.exp(a.centre) * np.expm1(a.radius)),
    "log": lambda a: _log(np.log(a.centre), *a),
    "log1p": lambda a: _log(np.log1p(a.centre), 1 + a.centre, a.radius),
    "tanh": lambda a: Ball(np.tanh(a.centre), a.radius),
    "erf": lambda a: Ball(erf(a.centre), 1.13 * a.radius),
    "sin": lambda a: Ball(np.sin(a.centre), a.radius),
    "cos": lambda a: Ball(np.cos(a.centre), a.radius),
    "cast": lambda a: a,
}


class _Evaluation:
    def __init__(self, inputs: Mapping[str, np.ndarray], dtype: str) -> None:
        self.inputs, self.format = inputs, FORMATS[dtype]
        self.balls: dict[tuple[Node, bool, bool], Ball] = {}

    def ball(self, at: Node, is_relative: bool = False, is_angle: bool = False) -> Ball:
        if (key := (at, is_relative, is_angle)) not in self.balls:
            self.balls[key] = self.compute(*key)
        return self.balls[key]

    def compute(self, at: Node, is_relative: bool, is_angle: bool) -> Ball:
        if at.op == "input":
            centre = self.inputs[at.option].astype(float)
            return Ball(centre, abs(centre) * (0 if is_angle else _WORKING.unit))
        if not at.args:
            centre = np.float64(self.inputs["x"].shape[-1] if at.op == "length" else at.option)
            return Ball(centre, abs(centre) * _WORKING.unit * (np.float32(centre) != centre))
        args = [self.ball(arg, is_relative, arg.op == "input" and at.op in ("sin", "cos")) for arg in at.args]
        if at.op in _EXACT:
            return _EXACT[at.op](*args)
        if at.op == "truediv" and not is_relative and np.any(is_tiny := abs(args[1].centre) < _TINY_DIVISOR):
            strict = self.ball(at.args[0], True)
            args[0] = Ball(strict.centre, np.where(is_tiny, strict.radius, args[0].radius))
        if at.op == "dot":  # An operand may be rounded to the inputs' dtype.
            centre, radius = _product(*(Ball(c, r + self.format.error(abs(c))) for c, r in args), np.matmul)
        else:
            centre, radius = _ROUNDING[at.op](*args)
        own, size = FORMATS[at.option] if at.op == "cast" else _WORKING, abs(centre)
        radius = radius + own.error(size + 1 if at.op in _ABSOLUTE and not is_relative else size)
        return Ball(np.where(size <= min(own.largest, HEADROOM), centre, np.nan), radius)

    def addends(self, at: Node) -> np.ndarray:
        """The sum of the magnitudes of what the last sum adds."""
        if at.op in ("add", "sub", "neg", "cast"):
            return sum(map(self.addends, at.args))
        if at.op in ("sum", "cumsum"):
            return _EXACT[at.op](Ball(self.addends(at.args[0]), 0)).centre
        if at.op in ("mul", "truediv") and any(not arg.args and arg.op != "input" for arg in at.args[-1:]):
            scale = abs(self.ball(at.args[1]).centre)
            return self.addends(at.args[0]) * (scale if at.op == "mul" else 1 / scale)
        if at.op == "mul" and at.args[0].op == "const":
            return abs(at.args[0].option) * self.addends(at.args[1])
        if at.op == "dot":
            return np.matmul(*(abs(self.ball(arg).centre) for arg in at.args))
        return abs(self.ball(at).centre)


def reference_ball(program: Program, inputs: Mapping[str, np.ndarray]) -> Ball:
    evaluation, output = _Evaluation(inputs, program.dtype), FORMATS[program.output]
    centre, radius = evaluation.ball(program.reference)
    radius = radius + output.error(evaluation.addends(program.reference))
    return Ball(
        np.where(np.isfinite(rounded(centre, program.output)), centre, np.nan), np.where(radius >= 0, radius, np.inf)
    )
