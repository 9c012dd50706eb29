"""Derives a kernel, its host function and its torch reference from a name, which is its seed."""

import random
from collections.abc import Sequence
from textwrap import indent

from soundness.mutants import Mutant, mutants_of
from soundness.operators import OPERATORS
from soundness.subjects import Subject

from generated import grammar
from generated.grammar import Rule

_FLOATS = (0.25, 0.5, 1.0, 1.5, 2.0, -0.5, -3.0)
_SHORT = {"float16": "f16", "bfloat16": "bf16"}
_WIDE = {"f": ("float32",), "i": ("int32", "int64")}
_TOPS = {"float32": 'float("inf")', "int32": "(2**31 - 1)", "int64": "(2**63 - 1)"}
_MODULE = """\
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
{helpers}

@triton.jit
def kernel({pointers}, out_ptr, M, N, BM: tl.constexpr, BN: tl.constexpr):
{kernel}


def run({names}):
    M, N = {first}.shape
    out = torch.{allocate}(({shape},), dtype=torch.{out}, device={first}.device)
    kernel[({grid})]({names}, out, M, N, BM={BM}, BN={BN})
    return out


def reference({names}):
    M, N = {first}.shape
    row, col = torch.arange(M).int()[:, None], torch.arange(N).int()[None, :]
{reference}
"""


class _Body:
    """The lines that compute a tile's values, and those that compute all of them in torch."""

    def __init__(self, rng: random.Random, tests: Sequence[Rule], slip: int | None) -> None:
        self.rng, self.tests, self.half = rng, tests, rng.choice(list(_SHORT))
        self.triton: list[str] = []
        self.torch: list[str] = []
        self.tensors: dict[str, str] = {}
        self.values: list[tuple[str, str]] = []
        self.choices, self.slip = 0, slip
        self.declared = {
            "f": {"x": "f32[M,N]", "y": "f32[M,N]"},
            "h": {"z": f"{_SHORT[self.half]}[M,N]"},
            "i": {"p": "i32[M,N] in -20..20", "q": "i64[M,N] in 0..300"},
        }

    def choose(self, rules: Sequence[Rule]) -> Rule:
        """The choice that slips gives the kernel another rule of the same type, and leaves the reference alone."""
        rule = self.rng.choice(rules)
        others = [other for other in rules if other[:2] == rule[:2] and other.torch != rule.torch]
        self.choices += bool(others)
        if others and self.choices - 1 == self.slip:
            return rule._replace(triton=random.Random(repr(self.triton)).choice(others).triton)
        return rule

    def spell(self, rule: Rule, *operands: str, **names: str) -> tuple[str, str]:
        fields = {"c": self.rng.choice(_FLOATS), "k": self.rng.randint(2, 7), "half": self.half, **names}
        return rule.triton.format(*operands, **fields), rule.torch.format(*operands, **fields)

    def define(self, kind: str, triton: str, torch: str) -> str:
        name = f"{kind}{len(self.values)}"
        self.values.append((kind, name))
        self.triton.append(f"{name} = {triton}")
        self.torch.append(f"{name} = {torch}")
        return name

    def value(self, kind: str, depth: int) -> str:
        known, chance = [name for held, name in self.values if held == kind], self.rng.random()
        if known and chance < 0.15:
            return self.rng.choice(known)
        if depth <= 0:
            return self.leaf(kind)
        if kind in _WIDE and chance > 0.84:
            return (self.branch if chance > 0.92 else self.loop)(kind, depth)
        rule = self.choose([rule for rule in grammar.OPERATIONS if rule.result == kind])
        operands = [self.value(operand, depth - self.rng.randint(1, 2)) for operand in rule.operands]
        return self.define(kind, *self.spell(rule, *operands))

    def leaf(self, kind: str) -> str:
        if kind == "b" and self.rng.random() < 0.6:
            return self.value(kind, 1)
        if kind == "b" or (kind == "i" and self.rng.random() < 0.25):
            return self.define(kind, *self.spell(self.choose([r for r in grammar.POSITIONS if r.result == kind])))
        name = self.rng.choice(list(self.declared[kind]))
        self.tensors[name] = self.declared[kind][name]
        rule = self.choose(grammar.MATRIX_READS)
        return self.define(kind, *self.spell(rule, t=name, p=f"{name}_ptr"))

    def branch(self, kind: str, depth: int) -> str:
        """Each arm keeps the dtype and the shape."""
        operand = self.value(kind, depth - 1)
        unary = [rule for rule in grammar.OPERATIONS if rule.result == rule.operands == kind]
        arms = [self.spell(self.choose(unary), operand) for _ in range(2)]
        tritons, torches = ([f"({text}).to({operand}.dtype)" for text in side] for side in zip(*arms, strict=True))
        test, chosen = self.spell(self.choose(self.tests), *torches)
        name = self.define(kind, operand, chosen)
        self.triton += [f"if {test}:", f"    {name} = {tritons[0]}", "else:", f"    {name} = {tritons[1]}"]
        return name

    def loop(self, kind: str, depth: int) -> str:
        first, second = (self.value(kind, depth - 2) for _ in range(2))
        if kind == "i":  # Beside the counter, Triton widens a narrow integer and torch does not.
            second = self.define(kind, f"{second}.to(tl.int32)", f"{second}.int()")
        name = self.define(kind, *[f"{first} + {second}"] * 2)
        trips, step = self.spell(self.choose(grammar.TRIPS)), self.spell(self.choose(grammar.STEPS), name, second)
        counter = f"j{len(self.values)}"
        for lines, walk, text in zip((self.triton, self.torch), trips, step, strict=True):
            lines += [f"for {counter} in {walk}:", f"    {name} = {text.replace(' j', f' {counter}')}"]
        return name


def _nested(head: str, *body: str) -> str:
    """The body goes inside the head's loop, if it opens one."""
    text = "\n".join(filter(None, body))
    return f"{head}\n{indent(text, '    ') if 'for ' in head or 'while ' in head else text}"


def _derive(name: str, slip: int | None = None) -> tuple[Subject, int]:
    """The program, and how many of its choices could slip."""
    rng = random.Random(name)
    outcome = grammar.OUTCOMES[rng.choice(["map"] * 4 + list(grammar.OUTCOMES))]
    rows, columns, kind = rng.choice(list(grammar.ROWS)), rng.choice(outcome.columns), rng.choice("f" + outcome.kinds)
    tiled, wide = rows in grammar.TILED_ROWS, rng.choice(_WIDE[kind])
    body = _Body(rng, grammar.SIZE_TESTS + (() if tiled else grammar.ROW_TESTS * 2), slip)
    value = body.value(kind, rng.randint(1, 4))
    narrow = kind == "f" and outcome.allocate == "empty" and rng.random() < 0.25
    widest, axis = rng.choice((13, 24, 32)), rng.randrange(2) if tiled else 0
    fields = {
        "BM": rng.choice((2, 4)),
        "BN": 32 if columns == "whole" else rng.choice((4, 8, 16)),
        "wide": wide,
        "out": body.half if narrow else wide,
        "top": _TOPS[wide],
        "axis": axis,
        "along": f"{axis}, keep_dims=True" if tiled else "0",
        "tall": ("[None, :]", "[:, None]")[axis],
        "tile": ("(BN, BM)", "(BM, BN)")[axis] if tiled else "(BN,)",
        "slim": ("(1, BM)", "(BM, 1)")[axis] if tiled else "()",
    }
    lanes = "col = start + tl.arange(0, BN)" + (("[:, None]", "[None, :]")[axis] if tiled else "")
    mask = "mask = (row < M) & (col < N)" if tiled else "mask = col < N"
    (height, over_rows), (width, over_columns) = grammar.ROWS[rows], grammar.COLUMNS[columns]
    walk = _nested(over_columns, lanes, mask, *body.triton, f"v = {value}.to(tl.{wide})", outcome.inside)
    kernel = _nested(over_rows, outcome.before, walk, outcome.after).format(**fields)
    ending = f"v = {value}.to(torch.{wide}).expand(M, N)", f"return ({outcome.torch}).to(torch.{fields['out']})"
    reference = "\n".join((*body.torch, *ending))
    tensors = body.tensors or {"x": "f32[M,N]"}
    if "ids" in kernel + reference:
        tensors["ids"] = "i32[N] in 0..N-1"
    source = _MODULE.format(
        helpers="".join(f"\n{text}" for helper, text in grammar.HELPERS.items() if helper in kernel),
        pointers=", ".join(f"{tensor}_ptr" for tensor in tensors),
        names=", ".join(tensors),
        first=next(iter(tensors)),
        kernel=indent(kernel, "    "),
        reference=indent(reference, "    "),
        allocate=outcome.allocate,
        shape=outcome.shape,
        grid=f"{height}, {width}".format(**fields),
        **fields,
    )
    args = tuple(f"{tensor}={declared}" for tensor, declared in tensors.items())
    return Subject(name, source, "run", args, (f"M <= {rng.choice((5, 9))}", f"N <= {widest}"), None), body.choices


def generate(name: str) -> Mutant:
    """Half are meant to be right. A quarter have a wrong production, and a quarter an edit by a mutation operator."""
    subject, choices = _derive(name)
    rng = random.Random(f"slip {name}")
    if (chance := rng.random()) < 0.5:
        return Mutant(subject)
    if chance < 0.75 and choices:
        return Mutant(_derive(name, rng.randrange(choices))[0], "production")
    for operator in rng.sample(sorted(OPERATORS), len(OPERATORS)):
        if found := mutants_of(subject, operator):
            return rng.choice(found)
    return Mutant(subject)
