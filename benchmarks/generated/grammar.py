"""The productions of generated programs. Each says one thing twice: in Triton, and in torch.

A value's kind is `f` (float32), `h` (the program's 16-bit float), `i` (any signed integer, on which Triton and torch
promote alike) or `b` (bool). `{0}`, `{1}`... are operands, `{c}` is a float that every format holds, and `{k}` is an
integer from 2 to 7. No production is undefined on finite operands.
"""

from typing import NamedTuple


class Rule(NamedTuple):
    result: str
    operands: str
    triton: str
    torch: str


def _rules(table: str) -> tuple[Rule, ...]:
    """A line is `result operands: Triton ; torch`. With no `;`, torch spells it the same."""
    found = []
    for line in table.strip().splitlines():
        kinds, _, texts = line.partition(":")
        triton, _, torch = map(str.strip, texts.partition(";"))
        found.append(Rule(kinds[0], kinds[1:].strip(), triton, torch or triton.replace("tl.", "torch.")))
    return tuple(found)


OPERATIONS = _rules("""
f ff: {0} + {1}
f ff: {0} - {1}
f ff: {0} * {1}
f ff: {0} * {c} + {1} ; {1} + {c} * {0}
f ff: ({0} + {1}) * ({0} - {1}) ; {0} * {0} - {1} * {1}
f ff: {0} / (1.0 + {1} * {1})
f ff: tl.maximum({0}, {1})
f ff: -tl.maximum(-{0}, -{1}) ; torch.minimum({0}, {1})
f ff: blend({0}, {1}, {c}) ; {0} + {c} * ({1} - {0})
f fff: tl.fma({0}, {1}, {2}) ; {0} * {1} + {2}
f f: -{0}
f f: {0} + {c}
f f: {0} / 4 ; {0} * 0.25
f f: tl.abs({0})
f f: tl.maximum({0}, 0.0) ; torch.relu({0})
f f: tl.clamp({0}, -1.0, {k}.0)
f f: tl.exp(-tl.abs({0}))
f f: tl.log(1.0 + {0} * {0}) ; torch.log1p({0} * {0})
f f: tl.sqrt(tl.abs({0}) + 1.0)
f f: tl.rsqrt({0} * {0} + 0.5) ; 1 / torch.sqrt({0} * {0} + 0.5)
f f: tl.sigmoid({0})
f f: tl.erf({0})
f f: tl.floor({0})
f f: tl.ceil({0})
f bff: tl.where({0}, {1}, {2})
f bf: tl.where({0}, {1}, {c})
f bf: {0}.to(tl.float32) * {1} ; torch.where({0}, {1}, 0.0)
f fi: {0} + {1}
f fi: {0} * {1}
f i: {0}.to(tl.float32)
f i: {0} / 4
f h: {0}.to(tl.float32)
f hf: {0} * {1}
f hf: {1} - {0}
h hh: {0} + {1}
h hh: tl.where({0} > {1}, {0}, {1}) ; torch.maximum({0}, {1})
h h: {0} * {c}
h h: -{0}
h f: {0}.to(tl.{half})
i ii: {0} + {1}
i ii: {0} - {1}
i ii: {0} * {1}
i ii: tl.minimum({0}, {1})
i ii: tl.maximum({0}, {1})
i ii: {0} & {1}
i ii: {0} | {1}
i ii: {0} ^ {1}
i ii: {0} // (({1} & 3) + 1) ; torch.div({0}, ({1} & 3) + 1, rounding_mode="trunc")
i i: {0} + {k}
i i: {0} * {k}
i i: {0} * 100
i i: -{0}
i i: ~{0}
i i: tl.abs({0})
i i: {0} // {k} ; torch.div({0}, {k}, rounding_mode="trunc")
i i: {0} // -{k} ; torch.div({0}, -{k}, rounding_mode="trunc")
i i: {0} % {k} ; torch.fmod({0}, {k})
i i: ({0} % {k} + {k}) % {k} ; {0} % {k}
i i: floor_divide({0}, {k}) ; {0} // {k}
i i: {0} >> 2 ; {0} // 4
i i: {0} << 3 ; {0} * 8
i i: {0} & 7 ; {0} % 8
i i: {0}.to(tl.int8)
i i: {0}.to(tl.int16)
i i: {0}.to(tl.int64)
i i: {0}.to(tl.uint8).to(tl.int32)
i i: ({0}.to(tl.uint8) // {k}).to(tl.int32) ; ({0}.long() % 256 // {k}).int()
i i: ({0}.to(tl.uint32) >> 28).to(tl.int32) ; ({0}.long() % 2**32 // 2**28).int()
i bii: tl.where({0}, {1}, {2})
i b: {0}.to(tl.int32)
i f: tl.clamp({0}, -8.0, 8.0).to(tl.int32)
i f: tl.floor(tl.clamp({0}, -8.0, 8.0)).to(tl.int32)
b ff: {0} < {1}
b ff: {0} <= {1} ; {1} >= {0}
b f: {0} > {c}
b f: {0} >= {c}
b f: {0} != 0.0
b ii: {0} < {1}
b ii: {0} >= {1} ; ~({0} < {1})
b ii: {0} == {1}
b i: {0} > {k}
b i: {0} % 2 == 0
b i: {0}.to(tl.int1) ; {0} != 0
b i: {0}.to(tl.uint8) < 100
b bb: {0} & {1}
b bb: {0} | {1} ; ~(~{0} & ~{1})
b bb: {0} ^ {1} ; {0} != {1}
b b: ~{0}
""")

POSITIONS = _rules("""
i : col
i : row
i : N - col
i : row * N + col
i : col - row
b : col <= row
b : col == N - 1
b : col % {k} == 0
b : 2 * col < N
""")

# Of a tensor `{t}` with M rows of N, through the pointer `{p}`.
MATRIX_READS = _rules("""
_ : tl.load({p} + row * N + col, mask=mask, other=0) ; {t}
_ : tl.load({p} + (col + N * row), mask=mask) ; {t}
_ : tl.load({p} + row.to(tl.int64) * N + col, mask=mask, other=1) ; {t}
_ : tl.load({p} + row * N + (N - 1 - col), mask=mask, other=0) ; {t}.flip(1)
_ : tl.load({p} + (M - 1 - row) * N + col, mask=mask, other=0) ; {t}.flip(0)
_ : tl.load({p} + row * N + (col + {k}) % N, mask=mask, other=0) ; {t}.roll(-{k}, 1)
_ : tl.load({p} + row * N + col // {k}, mask=mask, other=0) ; {t}[row, col // {k}]
_ : tl.load({p} + row * N + tl.minimum(col + 1, N - 1), mask=mask, other=0) ; {t}[row, (col + 1).clamp(max=N - 1)]
_ : tl.load({p} + row * N + col - 1, mask=mask & (col > 0), other={k}) ; F.pad({t}, (1, 0), value={k})[:, :N]
_ : tl.load({p} + (row + 1) * N + col, mask=mask & (row + 1 < M), other=0) ; F.pad({t}, (0, 0, 0, 1))[1:]
_ : tl.load({p} + row * N + col, mask=mask & (col <= row), other=0) ; {t}.tril()
_ : tl.load({p} + col, mask=col < N, other=0) ; {t}[:1]
_ : tl.load({p} + row * N, mask=row < M, other=0) ; {t}[:, :1]
_ : tl.load({p} + row * N + tl.load(ids_ptr + col, mask=col < N, other=0), mask=mask, other=0) ; {t}[:, ids]
""")

# Scalar conditions, with how torch chooses between two values.
SIZE_TESTS = _rules("""
_ : N > {k} ; {0} if N > {k} else {1}
_ : M == 1 ; {0} if M == 1 else {1}
_ : N % 2 == 0 and M > 1 ; {0} if N % 2 == 0 and M > 1 else {1}
""")
ROW_TESTS = _rules("""
_ : row % 2 == 0 ; torch.where(row % 2 == 0, {0}, {1})
_ : row < M - 1 ; torch.where(row < M - 1, {0}, {1})
_ : row == 0 or row > {k} ; torch.where((row == 0) | (row > {k}), {0}, {1})
""")

# A short loop, and a step of the value `{0}` that it carries.
TRIPS = _rules("""
_ : range(3)
_ : range(1, 6, 2)
_ : range(2, 0, -1)
_ : tl.static_range(2) ; range(2)
""")
STEPS = _rules("""
_ : {0} + {1}
_ : {0} - {1} * j
_ : {0} * 2 + {1}
_ : tl.maximum({0}, {1} + j)
""")

# How the programs share the rows: the grid's extent, and the lines that define `row`. `{tall}` makes a tile of them.
ROWS = {
    "scalar": ("M", "row = tl.program_id(0)"),
    "backwards": ("M", "row = M - 1 - tl.program_id(0)"),
    "spare": ("M + 2", "row = tl.program_id(0)\nif row >= M:\n    return"),
    "persistent": ("min(M, 3)", "for row in range(tl.program_id(0), M, tl.num_programs(0)):"),
    "tile": ("triton.cdiv(M, {BM})", "row = (tl.program_id(0) * BM + tl.arange(0, BM)){tall}"),
    "interleaved": ("triton.cdiv(M, {BM})", "row = (tl.program_id(0) + tl.arange(0, BM) * tl.num_programs(0)){tall}"),
}
TILED_ROWS = ("tile", "interleaved")

# Likewise the columns. These lines define `start`, the first of a block.
COLUMNS = {
    "whole": ("1", "start = 0"),
    "stepped": ("1", "for start in range(0, N, BN):"),
    "counted": ("1", "for block in range(tl.cdiv(N, BN)):\n    start = block * BN"),
    "while": ("1", "after = 0\nwhile after < N:\n    start = after\n    after += BN"),
    "descending": ("1", "for block in range(tl.cdiv(N, BN) - 1, -1, -1):\n    start = block * BN"),
    "split": ("triton.cdiv(N, {BN})", "start = tl.program_id(1) * BN"),
}
_IN_ONE_PROGRAM = ("whole", "stepped", "counted", "while", "descending")


class Outcome(NamedTuple):
    """What becomes of the value `v`: lines before, in and after the walk over a row's blocks."""

    columns: tuple[str, ...]
    shape: str
    before: str
    inside: str
    after: str
    torch: str
    kinds: str = "fi"
    allocate: str = "empty"


_PUT = "tl.store(out_ptr + row * N + col, {}, mask=mask)".format
_PUT_ROW = "tl.store(out_ptr + row, {}, mask=row < M)".format
_SUM = "tl.sum(tl.where(mask, v, 0), {along})"
_LEAST = "tl.min(tl.where(mask, v, {top}), {along})"
_GREATEST = "tl.max(tl.where(mask, v, -{top}), {along})"
OUTCOMES = {
    "map": Outcome(tuple(COLUMNS), "M, N", "", _PUT("v"), "", "v"),
    "transpose": Outcome(tuple(COLUMNS), "N, M", "", "tl.store(out_ptr + col * M + row, v, mask=mask)", "", "v.T"),
    "triangle": Outcome(
        tuple(COLUMNS),
        "M, N",
        "",
        "tl.store(out_ptr + row * N + col, v, mask=mask & (col >= row))",
        "",
        "v.triu()",
        allocate="zeros",
    ),
    "sum": Outcome(
        _IN_ONE_PROGRAM, "M", "total = tl.zeros({slim}, tl.{wide})", f"total += {_SUM}", _PUT_ROW("total"), "v.sum(1)"
    ),
    "lane sums": Outcome(
        _IN_ONE_PROGRAM,
        "M",
        "total = tl.zeros({tile}, tl.{wide})",
        "total = tl.where(mask, total + v, total)",
        _PUT_ROW("tl.sum(total, {along})"),
        "v.sum(1)",
    ),
    "atomic sum": Outcome(
        tuple(COLUMNS), "M", "", f"tl.atomic_add(out_ptr + row, {_SUM}, mask=row < M)", "", "v.sum(1)", "fi", "zeros"
    ),
    "column sums": Outcome(
        tuple(COLUMNS), "N", "", "tl.atomic_add(out_ptr + col + 0 * row, v, mask=mask)", "", "v.sum(0)", "fi", "zeros"
    ),
    "max": Outcome(
        _IN_ONE_PROGRAM,
        "M",
        "best = tl.full({slim}, -{top}, tl.{wide})",
        f"best = tl.maximum(best, {_GREATEST})",
        _PUT_ROW("best"),
        "v.amax(1)",
    ),
    "lane minima": Outcome(
        _IN_ONE_PROGRAM,
        "M",
        "best = tl.full({tile}, {top}, tl.{wide})",
        "best = tl.where(mask, tl.minimum(best, v), best)",
        _PUT_ROW("tl.min(best, {along})"),
        "v.amin(1)",
    ),
    "cumsum": Outcome(
        ("whole", "stepped", "counted", "while"),
        "M, N",
        "total = tl.zeros({slim}, tl.{wide})",
        _PUT("total + tl.cumsum(tl.where(mask, v, 0), {axis})") + f"\ntotal += {_SUM}",
        "",
        "v.cumsum(1)",
    ),
    "suffix sums": Outcome(
        ("whole", "descending"),
        "M, N",
        "total = tl.zeros({slim}, tl.{wide})",
        _PUT("total + tl.cumsum(tl.where(mask, v, 0), {axis}, reverse=True)") + f"\ntotal += {_SUM}",
        "",
        "v.flip(1).cumsum(1).flip(1)",
    ),
    "above the least": Outcome(("whole",), "M, N", "", _PUT(f"v - {_LEAST}"), "", "v - v.amin(1, keepdim=True)"),
    "centred": Outcome(("whole",), "M, N", "", _PUT(f"v - {_SUM} / N"), "", "v - v.mean(1, keepdim=True)", "f"),
}

HELPERS = {
    "blend": """
@triton.jit
def blend(a, b, weight: tl.constexpr):
    if weight == 1.0:
        a = b + 0 * a
    else:
        a = a * (1 - weight) + b * weight
    return a
""",
    "floor_divide": """
@triton.jit
def floor_divide(a, by):
    quotient, rest = a // by, a % by
    return tl.where(rest < 0, quotient - 1, quotient)
""",
}
