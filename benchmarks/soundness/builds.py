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
from collections.abc import Iterator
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

@triton.jit
def kernel(X, Y, Z, N):
{}

def run(x, y, z, n):
    kernel[(1,)](x, y, z, n, num_warps={}, num_stages={})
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


class Probe(NamedTuple):
    family: str
    body: str
    source: str  # The dtype of X and Y.
    target: str  # That of Z.
    warps: int = 4
    stages: int = 3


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


def shaped(draw: random.Random) -> Probe:
    """Tiles from small to well past any device's shared memory."""
    family = draw.choice([*_SHAPED, "matmul", "matmul", "attention"])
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
        right=draw.choice(("(s + k[:, None]) * N + c", "c * N + s + k[:, None]")),
        out=draw.choice(("r * N + c", "c * N + r")),
        result=draw.choice(("acc", "acc - tl.max(acc, 1)[:, None]", "acc + tl.load(Z + r * N + c)")),
        along=draw.choice(("tl.sum", "tl.max", "tl.argmax")),
        whole=draw.choice(("x", "x / tl.sum(x)", "tl.cumsum(x)", "tl.argmax(x, 0)")),
    )
    source = draw.choice(("f16", "bf16", "f32") if multiplies else ("i8", "f16", "f32", "f64"))
    return Probe(
        family, body, source, draw.choice(("f16", "f32")), draw.choice((1, 2, 4, 4, 8, 8, 16, 32)), draw.randint(1, 5)
    )


def audit(probe: Probe, device: str, *, everything: bool = False) -> tuple[str, str | None]:
    """Whether it is "cleared", "compiled" or "not modelled", and why the compiler refuses it, if it does."""
    text = _FILE.format(textwrap.indent(probe.body, "    "), probe.warps, probe.stages)
    file = f"probe_{hash(text):x}.py"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), scope := {"__name__": "probe"})
    arguments = [f"x={probe.source}[N]", f"y={probe.source}[N]", f"z={probe.target}[N]", "n=N"]
    signature = parse_signature(arguments, ["2 <= N <= 4096"])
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
    cleared = surely_assembles(lowered, variant.options, plan.target) and surely_fits(unit, lowered, facts)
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
    parser.add_argument("--devices", nargs="+", default=["h100", "a100", "l40s", "b200"], choices=frontends.DEVICES)
    parser.add_argument("--jobs", type=positive, default=1)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    fixed = [] if options.tiles_only else [*operations()]
    work = [(p, device) for device in options.devices for p in (*(shaped(draw) for _ in range(options.count)), *fixed)]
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
