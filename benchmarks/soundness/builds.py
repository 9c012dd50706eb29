"""Holds the quick check that a kernel builds to Triton's compiler, on kernels generated around its limits.

Each launch that the check clears is compiled to a binary, in its extreme specialisations. None may be refused.
With FORMALERA_COMPILE_ALL=1, the tests and the other suites do the same for their own kernels.
"""

import linecache
import multiprocessing
import random
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import new_parser, positive, table

from formalera import frontends
from formalera.domains.polyhedra import Facts
from formalera.engine.checks.compiled.ordinary import surely_assembles, surely_fits
from formalera.engine.ir.compiler import Compiler, Unit
from formalera.engine.ir.errors import Split, Unsupported
from formalera.engine.lowering import lower
from formalera.targets.shapes import parse_signature

_TYPES = {
    **{"bool": "int1", "i8": "int8", "u8": "uint8", "i16": "int16", "i32": "int32", "u32": "uint32", "i64": "int64"},
    **{"f8e4m3": "float8e4nv", "f8e5m2": "float8e5", "f16": "float16", "bf16": "bfloat16", "f32": "float32"},
    "f64": "float64",
}
_FILE = """
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def kernel(X, Y, Z, N):
{}

def described(tensor, block):
    rank = len(block)
    return TensorDescriptor(tensor, [2, 16, 16][-rank:], [256, 16, 1][-rank:], list(block)) if block else tensor

def run(x, y, z, n):
    kernel[(1,)](*map(described, (x, y, z), {}), n, num_warps={}, num_stages={})
"""
_VECTOR = "i = tl.arange(0, 256)\nx = tl.load(X + i, mask=i < N)\n"
_EXPRESSIONS = """
    x+x x-x*x x/x -x x%x tl.abs(x) tl.maximum(x,x*x) tl.where(i<N,x,x) (x<x*x) tl.exp(x) tl.sqrt(x) tl.sum(x) tl.max(x)
    tl.argmax(x,0) tl.cumsum(x) tl.cumprod(x) tl.flip(x,0) tl.clamp(x,x,x) libdevice.tanh(x)
    tl.umulhi(x,x) tl.xor_sum(x) tl.softmax(x,0) tl.full([256],1,x.dtype) tl.reshape(tl.trans(tl.reshape(x,16,16)),256)
    tl.maximum(x,x*x,propagate_nan=tl.PropagateNan.ALL) tl.load(X+i,mask=i<N,other=1) x.to(x.dtype,bitcast=True)
"""
_TILE = "r, c = tl.arange(0, {m})[:, None], tl.arange(0, {n})[None, :]\n"
_SHAPED = {
    "matmul": """
        r, c, k = tl.arange(0, {m})[:, None], tl.arange(0, {n})[None, :], tl.arange(0, {k})
        acc = tl.zeros([{m}, {n}], tl.float32)
        for s in range(0, N, {k}):
            a = tl.load(X + r * N + s + k[None, :], mask=s + k[None, :] < N, other=0.0)
            b = tl.load(Y + {right}, mask=s + k[:, None] < N, other=0.0)
            acc = tl.dot({left}, b, acc, input_precision="{precision}")
        tl.store(Z + {out}, {result})
    """,
    "integer matmul": """
        r, c, k = tl.arange(0, {m})[:, None], tl.arange(0, {n})[None, :], tl.arange(0, {k})
        acc = tl.zeros([{m}, {n}], tl.int32)
        for s in range(0, N, {k}):
            a = tl.load(X + r * N + s + k[None, :], mask=s + k[None, :] < N, other=0)
            b = tl.load(Y + {right}, mask=s + k[:, None] < N, other=0)
            acc += tl.dot({left}, {unpacked}, out_dtype=tl.int32)
        tl.store(Z + {out}, {result})
    """,
    "unrolled": """
        r, c, k = tl.arange(0, {m})[:, None], tl.arange(0, {n})[None, :], tl.arange(0, {k})
        acc = tl.zeros([{m}, {n}], tl.float32)
        for trip in tl.static_range(12):
            s = trip % {period} * {k}
            a, b = tl.load(X + r * N + s + k[None, :]), tl.load(Y + {right})
            acc = tl.dot({left}, b, acc, input_precision="tf32")
        tl.store(Z + {out}, {result})
    """,
    "attention": """
        r, c, d = tl.arange(0, {m})[:, None], tl.arange(0, {k}), tl.arange(0, {n})[None, :]
        q, acc, top = tl.load(X + r * {n} + d), tl.zeros([{m}, {n}], tl.float32), tl.zeros([{m}], tl.float32)
        for s in range(0, N, {k}):
            scores = tl.dot(q, tl.trans(tl.load(Y + (s + c[:, None]) * {n} + d)), input_precision="{precision}")
            top = tl.maximum(top, tl.max(scores, 1))
            weights = tl.exp(scores - top[:, None]).to(q.dtype)
            acc = tl.dot(weights, tl.load(X + (s + c[:, None]) * {n} + d), acc, input_precision="{precision}")
        tl.store(Z + r * {n} + d, acc)
    """,
    "transposition": _TILE + "tl.store(Z + c * N + r, tl.load(X + r * N + c) + tl.load(Y + {out}))",
    "reduction": _TILE + "x = tl.load(X + r * N + c)\ntl.store(Z + {out}, {along}(x, {axis}, keep_dims=True) + x)",
    "scan": _TILE + "tl.store(Z + {out}, tl.cumsum(tl.load(X + r * N + c), {axis}))",
    "gather": _TILE + "tl.store(Z + {out}, tl.load(X + tl.load(Y + r * N + c).to(tl.int64)))",
    "vector": """
        i = tl.arange(0, {m} * {n})
        x = tl.load(X + i, mask=i < N, other=0.0)
        tl.store(Z + i * N, {whole} + tl.load(Y + i), mask=i < N)
    """,
    "pipelined": """
        i, acc = tl.arange(0, {m} * {k}), tl.zeros([{m} * {k}], tl.float32)
        for s in tl.range(0, N, {m} * {k}, num_stages={stages}):
            acc += (tl.load(X + s + i) * tl.load(Y + s + i)).to(tl.float32)
        tl.store(Z + i, acc)
    """,
}
# Families with descriptors, and the blocks of X, Y and Z.
_DESCRIBED = {
    "described matmul": """
        acc, gate = tl.zeros([{m}, {n}], tl.float32), tl.zeros([{m}, {n}], tl.float32)
        for s in range(0, N, {k}):
            a = X.load([{batch}0, s]).reshape({m}, {k})
            acc = tl.dot({left}, Y.load([0, s]){turn}, acc)
            gate = {gate}
        for part in tl.static_range({parts}):
            Z.store([{batch}part * {m}, 0], (acc * tl.sigmoid(gate + part)).reshape(Z.block_shape).to(Z.dtype))
    """,
    "described copy": """
        first = Y.load([0, 0]).to(tl.float32)
        for s in {loop}:
            x = X.load([{batch}s, 0]).reshape({m}, {n}).to(tl.float32)
            Z.store([{batch}s, 0], ({use}).reshape(Z.block_shape).to(Z.dtype))
    """,
}
_TILED = (*_SHAPED, *_DESCRIBED, "matmul", "matmul", "attention")
_ASSEMBLY = (
    ("add.f32 $0, $1, $1;", "=f,f"),
    ("add.f32 $0, $1, $1;", "=r,r"),
    ("add.f33 $0, $1, $1;", "=r,r"),
    ("add.f16 $0, $1, $1;", "=h,h"),
    ("add.f64 $0, $1, $1;", "=d,d"),
    ("mov.b64 $0, $1;", "=l,l"),
    ("mov.b32 $0, $1;", "=r,n"),
    ("mov.b32 $0, $2;", "=r,r"),
    ("{ .reg .f32 t; ex2.approx.f32 t, $1; mov.f32 $0, t; }", "=r,r"),
    (".reg .f32 t; ex2.approx.f32 t, $1; mov.f32 $0, t;", "=r,r"),
)


class Probe(NamedTuple):
    family: str
    body: str
    source: str  # The dtype of X and Y.
    target: str  # That of Z.
    warps: int = 4
    stages: int = 3
    blocks: tuple[tuple[int, ...], ...] = ((), (), ())  # Of those among X, Y and Z that are descriptors.


def operations() -> Iterator[Probe]:
    """Each operation on each dtype, and each option of an access."""
    for source, target in product(_TYPES, repeat=2):
        yield Probe("cast", _VECTOR + f"tl.store(Z + i, x.to(tl.{_TYPES[target]}))", source, target)
    for dtype, expression in product(_TYPES, _EXPRESSIONS.split()):
        yield Probe("operation", _VECTOR + f"tl.store(Z + i, {expression})", dtype, dtype)
    evictions = ("", "evict_first", "evict_last")
    for cache, eviction, volatile in product(("", ".ca", ".cg", ".cv"), evictions, (False, True)):
        options = f"cache_modifier={cache!r}, eviction_policy={eviction!r}, volatile={volatile}"
        yield Probe("caching", _VECTOR + f"tl.store(Z + i, tl.load(Y + i, {options}))", "f16", "f16")
    for cache, eviction in product(("", ".wb", ".cg", ".cs", ".wt"), evictions):
        options = f"cache_modifier={cache!r}, eviction_policy={eviction!r}"
        yield Probe("caching", _VECTOR + f"tl.store(Z + i, x, {options})", "f16", "f16")
    orders = [("acq_rel", "gpu"), ("relaxed", "sys"), ("acquire", "gpu"), ("release", "sys")]
    for dtype, kind, (sem, scope) in product(_TYPES, ("add", "max", "and", "xchg", "cas"), orders):
        call = f"tl.atomic_{kind}(Z + i, {'x, ' * (kind == 'cas')}x, sem={sem!r}, scope={scope!r})"
        yield Probe("atomic", _VECTOR + f"tl.store(Y + i, {call})", dtype, dtype)
    uses = (("x", 1), ("tl.max(x).to(x.dtype)", 4), ("tl.full([256], 1, x.dtype)", 32))
    for dtype, (text, constraints), (operand, warps) in product(("f16", "f32", "i32", "f64"), _ASSEMBLY, uses):
        call = f"tl.inline_asm_elementwise({text!r}, {constraints!r}, [{operand}], x.dtype, True, 1)"
        yield Probe("assembly", _VECTOR + f"tl.store(Z + i, {call})", dtype, dtype, warps)


def _described(draw: random.Random, family: str) -> Probe:
    m, n, k = (draw.choice((16, 32, 64, 64, 128, 128, 256)) for _ in range(3))
    batch, turn = draw.choice(((), (1,))), draw.choice(("", ".T"))
    body = textwrap.dedent(_DESCRIBED[family]).format(
        m=m,
        n=n,
        k=k,
        batch="0, " * len(batch),
        turn=turn,
        left=draw.choice(("a", "a", "(a * 2)")),
        gate=draw.choice(("gate", f"tl.dot(a, Y.load([{n}, s]){turn}, gate)")),
        parts=draw.choice((1, 1, 3)),
        loop=draw.choice(("range(N)", "tl.static_range(3)", f"tl.range(N, num_stages={draw.randint(2, 5)})")),
        use=draw.choice(("x", "x + first", "x - tl.max(x, 1)[:, None]", f"x.T.reshape({m}, {n}) * first")),
    )
    x, y = ((m, k), (n, k) if turn else (k, n)) if family == "described matmul" else ((m, n), (m, n))
    dtypes = draw.choice(("f16", "bf16", "f32")), draw.choice(("f16", "f32"))
    blocks = (*batch, *x), y, (*batch, m, n)
    return Probe(family, body, *dtypes, draw.choice((1, 2, 4, 4, 8, 8, 16, 32)), draw.randint(1, 5), blocks)


def shaped(draw: random.Random, families: Sequence[str] = _TILED) -> Probe:
    """Tiles from small to well past any device's shared memory."""
    family = draw.choice(families)
    if family in _DESCRIBED:
        return _described(draw, family)
    multiplies = family in ("matmul", "unrolled", "attention")
    m, n = (draw.choice((1, 16, 32, 64, 64, 128, 128, 256, 256)) for _ in range(2))
    precision = draw.choice(("tf32", "tf32", "ieee") if m * n <= 4096 else ("tf32",))
    body = textwrap.dedent(_SHAPED[family]).format(
        m=m,
        n=max(n, 16) if family == "attention" else n,
        k=draw.choice((16, 32, 64, 128)),
        precision=precision,
        stages=draw.randint(2, 6),
        period=draw.choice((2, 6, 12, 12)),
        axis=draw.randint(0, 1),
        left=draw.choice(("a", "a", "(a * 2)")),
        unpacked=draw.choice(("b", "((b >> 2) & 3) - 1")),
        right=draw.choice(("(s + k[:, None]) * N + c", "c * N + s + k[:, None]")),
        out=draw.choice(("r * N + c", "c * N + r")),
        result=draw.choice(("acc", "acc - tl.max(acc, 1)[:, None]", "acc + tl.load(Z + r * N + c)")),
        along=draw.choice(("tl.sum", "tl.max", "tl.argmax")),
        whole=draw.choice(("x", "x / tl.sum(x)", "tl.cumsum(x)", "tl.argmax(x, 0)")),
    )
    source = draw.choice(("f16", "bf16", "f32") if multiplies else ("i8", "f16", "f32", "f64"))
    source = "i8" if family == "integer matmul" else source
    return Probe(
        family, body, source, draw.choice(("f16", "f32")), draw.choice((1, 2, 4, 4, 8, 8, 16, 32)), draw.randint(1, 5)
    )


def audit(probe: Probe, device: str, *, everything: bool = False) -> tuple[str, str | None]:
    """Whether it is "cleared", "compiled" or "not modelled", and why the compiler refuses it, if it does."""
    text = _FILE.format(textwrap.indent(probe.body, "    "), probe.blocks, probe.warps, probe.stages)
    file = f"probe_{hash(text):x}.py"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), scope := {"__name__": "probe"})
    arguments = [f"x={probe.source}[N]", f"y={probe.source}[N]", f"z={probe.target}[N]", "n=N"]
    signature = parse_signature(arguments, [f"{512 if any(probe.blocks) else 2} <= N <= 4096"])
    plan, facts = frontends.trace(scope["run"], signature, device=device).plans[0], Facts.of(signature.domain)
    if plan.halt:
        return "not modelled", None
    (launch,), buffers = plan.steps, {tensor.name: tensor for tensor in signature.tensors}
    (variant,) = launch.variants
    try:
        lowered = lower(plan, launch, variant, buffers, facts)
    except (Unsupported, Split):
        return "not modelled", None
    unit = Unit(Compiler(frontends.BUILDS), plan, launch, variant, buffers, signature.sizes)
    cleared = surely_assembles(unit, lowered) and surely_fits(unit, lowered, facts)
    if not (cleared or everything):
        return "compiled", None
    try:
        problems = [unit.build(point, assemble=True).problem for _, point in unit.extreme_cases(facts)]
    except Unsupported as error:
        problems = [error.reason]
    return "cleared" if cleared else "compiled", next(filter(None, problems), None)


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("--count", type=positive, default=400, help="of kernels with random tiles, for each device")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiles-only", action="store_true", help="leave out the table of operations")
    known = sorted({*_TILED, *(probe.family for probe in operations())})
    parser.add_argument("--families", nargs="+", default=known, choices=known, metavar="NAME", help=", ".join(known))
    parser.add_argument("--devices", nargs="+", default=["h100", "a100", "b200"], choices=frontends.DEVICES)
    parser.add_argument("--jobs", type=positive, default=1)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    fixed = [] if options.tiles_only else [probe for probe in operations() if probe.family in options.families]
    tiled = [family for family in _TILED if family in options.families]
    count = options.count if tiled else 0
    work = [(p, device) for device in options.devices for p in (*(shaped(draw, tiled) for _ in range(count)), *fixed)]
    if not work:
        parser.error("none of these families has random tiles")
    frontends.warm_up()
    counts = Counter[tuple[str, str]]()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for (probe, device), (outcome, problem) in zip(work, pool.map(audit, *zip(*work, strict=True)), strict=True):
            counts.update([(device, outcome)] + [(device, "refused")] * bool(problem))
            if problem:
                print(f"cleared for the {device}, and {problem}: {probe}", file=sys.stderr)
    columns = ("cleared", "refused", "compiled", "not modelled")
    heading = (
        "Device",
        "Cleared",
        "Of those, refused by the compiler",
        "Left to the compiler",
        "Invalid or not modelled",
    )
    print(table(heading, ([device, *(counts[device, column] for column in columns)] for device in options.devices)))
    return any(outcome == "refused" for _, outcome in counts)


if __name__ == "__main__":
    sys.exit(main())
