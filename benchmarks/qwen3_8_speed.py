"""Times every shipped kernel beside its rivals on a GPU, and exits 1 if one misses a target.

    pip install liger-kernel fla-core einops
    python benchmarks/qwen3_8_speed.py [--only norm,prefill] [--json FILE]

Every contender is timed alike. Its calls are captured in a CUDA graph, so the host's work is left out. Each call has
random inputs and outputs of its own, and there are enough calls to move 1 GB, up to 128. A sample is one replay between
CUDA events, after the L2 cache is flushed. The contenders take turns in a shuffled order, and each gets the median of
its rounds. The shipped kernel is entered twice, and the gap between its two medians is the noise.
"""

import argparse
import json
import math
import random
import runpy
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

from formalera import specs
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.cost import cost
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES
from formalera.targets.folders import marking_files
from formalera.targets.marks import marks_of
from formalera.timing import baselines

LARGE, SHORT_CACHE, ROUNDS = 16384, 128, 31
GB, MOST_CALLS, FLUSH = 10**9, 128, 256 << 20
TIE = 0.99  # "No slower" allows 1% for noise.
TOLERANCE = 1e-2  # Of |output - expected| / |expected|, in the 2-norm.
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass
class Contender:
    family: str  # The fastest of a family stands for it.
    variant: str
    call: Callable
    layout: Callable = lambda *inputs: inputs  # Not timed.
    checked: bool = True


@dataclass
class Case:
    name: str
    kernel: Callable
    spec_id: str
    size: int

    @property
    def kind(self) -> str:
        if self.name.endswith(("_proj", "lm_head")):
            return "matmul"
        return self.name if self.name in ("prefill", "decode", "recurrence") else "memory"

    def targets(self) -> dict[str, float]:
        """The least that a family's time may be, as a multiple of the kernel's."""
        if self.size < LARGE:
            return {"Liger": TIE, "compile": TIE} if self.kind == "memory" else {}
        return {
            "memory": {"copy": 0.9, "Liger": TIE, "compile": TIE},
            "matmul": {"cuBLAS": 0.85},
            "prefill": {"SDPA": 0.8},
            "decode": {"copy": 0.9, "SDPA": 0.8},
            "recurrence": {},
        }[self.kind]

    def work(self):
        spec = specs.load(self.spec_id)
        return cost(spec, dict.fromkeys(spec.signature.sizes, self.size))

    def inputs(self, calls: int) -> list[tuple]:
        signature = specs.load(self.spec_id).signature
        point, columns = dict.fromkeys(signature.sizes, self.size), []
        for tensor in signature.tensors:
            shape, dtype = [int(evaluate(n, point)) for n in tensor.sizes], TORCH_DTYPES[tensor.dtype]
            draw = torch.randn
            if not tensor.dtype.is_float:
                draw = partial(torch.randint, int(evaluate(tensor.contents.greatest, point)) + 1)
            copies = 1 if math.prod(shape) > GB else calls  # The embedding's calls read other rows of one table.
            columns.append([draw(shape, dtype=dtype, device="cuda") for _ in range(copies)] * (calls // copies))
        drawn = list(zip(*columns, strict=True))
        return [_stable(*inputs) for inputs in drawn] if self.kind == "recurrence" else drawn


def _stable(q, k, v, g, beta, state):
    """As the nodes before the recurrence leave them. On any others its state overflows."""
    return F.normalize(q, dim=-1) / 128**0.5, F.normalize(k, dim=-1), v, -F.softplus(g - 3), beta.sigmoid(), state


def cases() -> Iterator[Case]:
    """Of nodes with one kernel and the same shapes, the first stands for all."""
    seen = set()
    for file in marking_files(Path(__file__).resolve().parents[1] / "kernels/qwen3_8"):
        for kernel in runpy.run_path(str(file)).values():
            for mark in marks_of(kernel):
                shapes = kernel, tuple(t.sizes for t in specs.load(mark.spec).signature.tensors)
                if shapes not in seen:
                    seen.add(shapes)
                    name = "+".join(node.rpartition(".")[2] for node in mark.spec.partition(":")[2].split("+"))
                    small = SHORT_CACHE if name == "decode" else 1
                    yield from (Case(name, kernel, mark.spec, size) for size in (LARGE, small))


@triton.jit
def _copy(X, Y, count):
    i = tl.program_id(0).to(tl.int64) * 512 + tl.arange(0, 512)
    tl.store(Y + i, tl.load(X + i, i < count), i < count)


def copies(moved: int) -> list[Contender]:
    """Each reads half of the bytes, and writes the other half."""

    def source(*_):
        return (torch.randn(triton.cdiv(moved, 128) * 16, device="cuda"),)

    def by_kernel(x):
        y = torch.empty_like(x)
        _copy[(triton.cdiv(len(x), 512),)](x, y, len(x))
        return y

    return [
        Contender("copy", name, call, source, False) for name, call in (("memcpy", torch.clone), ("kernel", by_kernel))
    ]


def liger(case: Case) -> Iterator[Contender]:
    from liger_kernel import ops

    def rope(x, cos, sin, *, copied):
        """It turns queries and keys in one launch, so half of the heads go as each."""
        halves = (x.clone() if copied else x).unbind()
        q, k, *_ = ops.rope_forward(*(half[None].transpose(1, 2) for half in halves), cos, sin, rotary_dim=64)
        return q, k

    def halved(x, cos, sin):
        return torch.stack(x.chunk(2, 1)), cos, sin

    match case.name:
        case "input_norm" | "q_norm" | "k_norm":
            yield Contender("Liger", "", lambda x, w: ops.LigerRMSNormFunction.apply(x, w, 1e-6, 1.0, "gemma"))
        case "mixer_residual+post_attention_norm":
            fused = ops.LigerFusedAddRMSNormFunction.apply
            yield Contender("Liger", "", lambda x, update, w: fused(x, update, w, 1e-6, 1.0, "gemma")[::-1])
        case "activation":
            yield Contender("Liger", "", ops.LigerSiLUMulFunction.apply)
        case "embedding":
            yield Contender("Liger", "", lambda ids, table: ops.LigerEmbeddingFunction.apply(table, ids))
        case "q_rope" | "k_rope":  # The spec keeps x. Liger overwrites it, and so moves a quarter of the bytes.
            yield Contender("Liger", "on a copy", partial(rope, copied=True), halved, False)
            yield Contender("Liger in place", "", partial(rope, copied=False), halved, False)


def _shifted_conv(x, w, past):
    """Inductor fuses this form, where it leaves `conv1d` to a library."""
    u, T = torch.cat([past, x]), len(x)
    y = F.silu(sum(u[j : j + T].float() * w[:, j].float() for j in range(4))).to(x.dtype)
    return u[T:].clone(), *(part.reshape(T, -1, 128).contiguous() for part in y.split([2048, 2048, 6144], 1))


def compiled(case: Case) -> Iterator[Contender]:
    torch.compiler.reset()  # Past a few shapes, it would fall back to eager.
    function = _shifted_conv if case.name == "conv+split" else baselines.of_spec(case.spec_id)
    yield Contender("compile", "", torch.compile(function, dynamic=False, fullgraph=True))


def sdpa(case: Case) -> Iterator[Contender]:
    def laid_out(q, k, v, *, repeats, heads_first):
        tensors = (x.transpose(0, 1)[None] for x in (q, *(x.repeat_interleave(repeats, 1) for x in (k, v))))
        return tuple(x.contiguous() if heads_first else x for x in tensors)

    def attend(q, k, v, *, backend, folded=False):
        q = q.view(1, 4, 6, 256) if folded else q
        with sdpa_kernel(backend):
            o = F.scaled_dot_product_attention(
                q, k, v, is_causal=case.kind == "prefill", enable_gqa=q.shape[1] > k.shape[1]
            )
        return o[0] if folded else o[0].transpose(0, 1)

    for name, backend in BACKENDS.items():
        for heads_first, order in (True, "heads first"), (False, "tokens first"):
            call, layout = partial(attend, backend=backend), partial(laid_out, heads_first=heads_first)
            yield Contender("SDPA", f"{name}, {order}, enable_gqa", call, partial(layout, repeats=1))
            yield Contender("SDPA", f"{name}, {order}, repeated heads", call, partial(layout, repeats=6))
            if case.kind == "decode":
                folded = partial(call, folded=True)
                yield Contender("SDPA", f"{name}, {order}, a group as 6 queries", folded, partial(layout, repeats=1))


def fla() -> Iterator[Contender]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

    def run(rule, q, k, v, g, beta, state):
        return rule(q, k, v, g=g, beta=beta, scale=1.0, initial_state=state, output_final_state=True)

    def batched(*inputs):
        return tuple(x[None] for x in inputs)

    def narrowed(q, k, *rest):
        return batched(q.bfloat16(), k.bfloat16(), *rest)

    yield Contender("FLA recurrent", "", partial(run, fused_recurrent_gated_delta_rule), batched)
    yield Contender("FLA chunk", "q and k in bf16", partial(run, chunk_gated_delta_rule), narrowed)


def rivals(case: Case, moved: int) -> list[Contender]:
    match case.kind:
        case "memory":
            return [*copies(moved), *liger(case), *compiled(case)]
        case "matmul":
            return [Contender("cuBLAS", "", baselines.of_spec(case.spec_id))]
        case "prefill":
            return [*sdpa(case)]
        case "decode":
            return [*copies(moved), *sdpa(case)]
    return [*fla()]


def gap(outputs, expected) -> float:
    def one(got, wanted):
        pieces = zip(got.flatten().split(1 << 28), wanted.flatten().split(1 << 28), strict=True)
        squares = sum(torch.stack([(a.float() - b.float()).norm(), b.float().norm()]).square() for a, b in pieces)
        return float((squares[0] / squares[1]).sqrt().nan_to_num(math.inf))

    return max(map(one, *(x if isinstance(x, tuple) else (x,) for x in (outputs, expected))))


def race(contenders: list[Contender], drawn: list[tuple], rounds: int = ROUNDS) -> list[float]:
    """Seconds for a call of each. The graphs share a pool, so the contenders write to the same memory."""
    pool, graphs, held = torch.cuda.graph_pool_handle(), [], []
    for contender in contenders:
        held.append([contender.layout(*inputs) for inputs in drawn])
        graphs.append(torch.cuda.CUDAGraph())
        graphs[-1].capture_begin(pool)
        try:
            outputs = [contender.call(*inputs) for inputs in held[-1]]
        finally:
            graphs[-1].capture_end()
        del outputs
    flush, samples = torch.empty(FLUSH, dtype=torch.uint8, device="cuda"), {graph: [] for graph in graphs}
    for _ in range(rounds + 1):
        for graph in random.sample(graphs, len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.zero_()
            torch.cuda._sleep(500_000)  # The host queues the replay meanwhile.
            start.record()
            graph.replay()
            end.record()
            samples[graph].append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(a.elapsed_time(b) for a, b in samples[g][1:]) / 1e3 / len(drawn) for g in graphs]


@dataclass
class Row:
    name: str
    size: int
    seconds: float = math.nan
    rate: str = ""
    noise: float = math.nan
    error: float = math.nan
    rivals: dict[str, dict[str, float]] = field(default_factory=dict)  # Seconds, by family and variant.
    refused: list[str] = field(default_factory=list)
    misses: list[str] = field(default_factory=list)

    def ratio(self, family: str) -> float:
        return min(self.rivals[family].values()) / self.seconds

    def __str__(self) -> str:
        ratios = ", ".join(f"{family} {self.ratio(family):.2f}" for family in self.rivals)
        cells = self.name, self.size, f"{self.seconds * 1e6:,.2f}", self.rate, ratios, f"{self.noise:.1%}"
        return "| " + " | ".join(map(str, (*cells, f"{self.error:.0e}"))) + " |"


def measured(case: Case) -> Row:
    row, work = Row(case.name, case.size), case.work()
    drawn = case.inputs(min(triton.cdiv(GB, work.bytes), MOST_CALLS))
    ours, others = Contender("ours", "", case.kernel), rivals(case, work.bytes)
    if eager := baselines.of_spec(case.spec_id):
        expected = eager(*drawn[0])
    else:
        expected = others[0].call(*others[0].layout(*drawn[0]))
    row.error, entered = gap(case.kernel(*drawn[0]), expected), []
    for rival in others:
        try:
            outputs = rival.call(*rival.layout(*drawn[0]))
        except RuntimeError as error:
            if rival.family != "SDPA" or "No available kernel" not in str(error):
                raise
            row.refused.append(rival.variant)
            continue
        entered.append(rival)
        if rival.checked and (error := gap(outputs, expected)) > 2 * TOLERANCE:
            row.misses.append(f"{rival.family} {rival.variant} computes something else: its error is {error:.0e}")
        del outputs
    del expected
    row.seconds, again, *times = race([ours, ours, *entered], drawn)
    for rival, seconds in zip(entered, times, strict=True):
        row.rivals.setdefault(rival.family, {})[rival.variant] = seconds
    row.noise = abs(again / row.seconds - 1)
    row.rate = f"{work.bytes / row.seconds / 1e9:,.0f} GB/s"
    if work.operations > 300 * work.bytes:
        row.rate = f"{work.operations / row.seconds / 1e12:,.0f} TFLOP/s"
    if row.error > TOLERANCE:
        row.misses.append(f"its error is {row.error:.0e}")
    for family, least in case.targets().items():
        if family not in row.rivals and any(rival.family == family for rival in others):
            row.misses.append(f"no variant of {family} ran")
        elif family in row.rivals and row.ratio(family) < least:
            row.misses.append(f"{row.ratio(family):.3f} of {family}'s speed, where the target is {least}")
    return row


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="parts of the names of the rows to time, with commas between")
    parser.add_argument("--json", type=Path, help="also write the time of every variant to this file")
    options, rows = parser.parse_args(), []
    if not torch.cuda.is_available():
        parser.error("it needs a CUDA GPU, and torch finds none")
    warnings.simplefilter("ignore", UserWarning)  # Each SDPA backend that refuses a layout says why.
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    torch.manual_seed(0)
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "liger-kernel", "fla-core"))
    print(f"{torch.cuda.get_device_name()}; {packages}, cuDNN {torch.backends.cudnn.version()}")
    large = copies(4 * GB)
    large[1].call(*large[1].layout())
    print(f"A copy of 2 GB moves {4 / min(race(large, [()])):,.0f} GB/s, counting reads and writes.\n")
    print("| Node | Size | us | Rate | Rival's time / ours | Noise | Error |\n|---|--:|--:|--:|---|--:|--:|")
    for case in sorted(cases(), key=lambda case: case.size < LARGE):
        if any(part in case.name for part in options.only.split(",")):
            try:
                rows.append(measured(case))
            except Exception as error:
                rows.append(Row(case.name, case.size, misses=[f"it was not timed: {error!r:.300}"]))
            print(rows[-1], flush=True)
            torch.cuda.empty_cache()
            if options.json:
                options.json.write_text(json.dumps([*map(asdict, rows)], indent=1))
    print()
    for row in (row for row in rows if "SDPA" in row.rivals):
        print(f"The fastest SDPA for {row.name} at {row.size}: {min(row.rivals['SDPA'], key=row.rivals['SDPA'].get)}")
    misses = [f"MISSED {row.name} at {row.size}: {miss}" for row in rows for miss in row.misses]
    print(*misses or ["Every target is met."], sep="\n")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
