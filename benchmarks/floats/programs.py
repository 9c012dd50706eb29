"""From a seed, a kernel and a reference that are equal over the reals."""

import random
import re
from typing import NamedTuple

from floats import forms
from floats.expressions import Node, apply, parse

BLOCK, LOOP_BLOCK, TILE = 64, 16, 16
ENVELOPE = 2.0**20
DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_RANGES = ((-1, 1), (-8, 8), (-30, 30), (-200, 200), (-1e4, 1e4), (0, 1), (-20, 0), (1e-3, 100), (1, 2), (1000, 1001))
_OPERAND = re.compile(r"(?<![\w.'])(?:[abcpq]|eps|half)(?![\w'])")


class Program(NamedTuple):
    seed: int
    layout: str  # A row in one "block", a row in a "loop", or a square "tile".
    dtype: str
    output: str
    ranges: dict[str, tuple[float, float] | None]  # Of each input.
    lines: tuple[str, ...]  # The reference's.
    spellings: tuple[str, ...]  # The kernel's, one for each of the lines.
    reference: Node
    kernel: Node

    @property
    def args(self) -> list[str]:
        shape = f"M,{TILE},{TILE}" if self.layout == "tile" else "M,N"
        ranges = {name: f" in {span[0]}..{span[1]}" if span else "" for name, span in self.ranges.items()}
        return [f"{name}={DTYPES[self.dtype]}[{shape}]{span}" for name, span in ranges.items()]

    @property
    def where(self) -> list[str]:
        return ["M <= 1024", *([] if self.layout == "tile" else [f"N <= {BLOCK}"])]


class _Value(NamedTuple):
    name: str
    reference: Node
    kernel: Node


class _Builder:
    def __init__(self, seed: int) -> None:
        self.random = chance = random.Random(seed)
        self.dtype = chance.choice(["float32"] * 3 + ["float16", "bfloat16"])
        self.half = chance.choice(["float16", "bfloat16"]) if self.dtype == "float32" else self.dtype
        self.ranged = chance.choice([0, 0, 0.5, 1])
        self.ranges: dict[str, tuple[float, float] | None] = {}
        self.values: list[_Value] = []
        self.lines: list[str] = []
        self.spellings: list[str] = []

    def new_input(self) -> _Value:
        name = "xyz"[len(self.ranges)]
        self.ranges[name] = self.random.choice(_RANGES) if self.random.random() < self.ranged else None
        self.values.append(_Value(name, *[apply("input", option=name)] * 2))
        return self.values[-1]

    def other(self, beside: _Value | None = None) -> _Value:
        """A value that varies along a row."""
        wide = [value for value in self.values if value.reference.is_wide and value != beside]
        is_new = len(self.ranges) < 3 and (not wide or self.random.random() < 0.6)
        return self.new_input() if is_new else self.random.choice(wide)

    def positive(self, value: _Value) -> _Value:
        if (self.ranges.get(value.name) or (0,))[0] > 0:
            return value
        return self.step(self.random.choice(forms.POSITIVE), value)

    def step(self, form: forms.Form, first: _Value, spelling: str = "") -> _Value:
        spelling = spelling.strip() or form.meaning
        used = set(_OPERAND.findall(f"{form.torch} {spelling}"))
        values = {"a": first}
        if "p" in used:
            values["p"] = self.positive(self.other(first) if "a" in used else first)
        if "q" in used:
            values["q"] = self.positive(self.other(first))
        if "b" in used:
            values["b"] = self.other(first)
        numbers = {"c": self.random.choice([0.125, 3.0, -2.0, 100.0]), "eps": self.random.choice([1e-5, 1e-6, 1e-12])}
        names = {key: value.name for key, value in values.items()} | {key: repr(c) for key, c in numbers.items()}
        numbers["half"], name = self.half, f"v{len(self.lines)}"
        for texts, text, half in (self.lines, form.torch, "torch.{}"), (self.spellings, spelling, "'{}'"):
            names["half"] = half.format(self.half)
            texts.append(f"{name} = {_OPERAND.sub(lambda found: names[found[0]], text)}")
        reference = parse(form.meaning, **numbers, **{key: value.reference for key, value in values.items()})
        kernel = parse(spelling, **numbers, **{key: value.kernel for key, value in values.items()})
        self.values.append(_Value(name, reference, kernel))
        return self.values[-1]


def generate(seed: int) -> Program:
    builder = _Builder(seed)
    chance = builder.random
    layout = chance.choice(["block"] * 5 + ["loop"] * 3 + ["tile"])
    pointwise = forms.ARITHMETIC + forms.FUNCTIONS + forms.ACTIVATIONS * 2
    across = forms.ROWS + (forms.SCANS if layout == "block" else ())
    steps = [chance.choice(across if chance.random() < 0.25 else pointwise) for _ in range(chance.choice([1, 2, 2, 3]))]
    if layout != "block":
        steps[chance.randrange(len(steps))] = chance.choice(forms.DOTS if layout == "tile" else across)
    if chance.random() < 0.35:
        steps.insert(chance.randint(0, len(steps)), forms.DETOURS)
    candidates = [at for at, form in enumerate(steps) if form.risky]
    risky = chance.choice(candidates) if candidates and chance.random() < 0.65 else None
    value = builder.new_input()
    for at, form in enumerate(steps):
        spellings = form.risky if at == risky else form.harmless if chance.random() < 0.7 else ""
        spelling = chance.choice(spellings.split(";"))
        needs_row = "b" in _OPERAND.findall(spelling) if form is forms.DETOURS else form not in pointwise
        if needs_row and not value.reference.is_wide:
            value = builder.step(chance.choice(forms.ARITHMETIC[:3]), value)
        value = builder.step(form, value, spelling)
    output = builder.dtype if chance.random() < 0.75 else "float32"
    texts = tuple(builder.lines), tuple(builder.spellings)
    return Program(seed, layout, builder.dtype, output, builder.ranges, *texts, value.reference, value.kernel)
