"""Times a warm proof of the one-block RMSNorm against compiling it, and against the proof for T <= 8.

    python benchmarks/speed/proof_speed.py [--rounds N]

Needs no GPU. Exits 1 if a target is missed. The engine memoises by content, so every timed proof is of a
source that the process has not seen, and starts with all of Formalera's `functools` caches empty.
"""

import contextlib
import os
import resource
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import triton

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import Figure, clear_caches, new_parser, positive, print_figures
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import formalera

NODE = "Qwen/Qwen3.8-27B@1.0:layers[*].input_norm"

# The names vary, and so does an offset that cancels, which makes the lowered program new as well.
SOURCE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def kernel{n}(X{n}, W{n}, Y{n}, stride_x, stride_y, N, eps, BLOCK: tl.constexpr):
    row{n} = tl.program_id(0) + {n} - {n}
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X{n} + row{n} * stride_x + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W{n} + cols, mask=mask, other=0.0).to(tl.float32)
    ms = tl.sum(x * x, axis=0) / N
    tl.store(Y{n} + row{n} * stride_y + cols, x * tl.rsqrt(ms + eps) * (1.0 + w), mask=mask)


def rmsnorm{n}(x, w):
    y = torch.empty_like(x)
    kernel{n}[(x.shape[0],)](x, w, y, x.stride(0), y.stride(0), x.shape[1], 1e-6, BLOCK=8192)
    return y
"""
TYPES = ["*bf16"] * 3 + ["i32"] * 3 + ["fp32", "constexpr"]


def unseen_kernels(folder: Path) -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Each time, a new kernel and its wrapper."""
    for n in count(1):
        path = folder / f"rmsnorm{n}.py"
        path.write_text(SOURCE.format(n=n))
        names = runpy.run_path(str(path))
        yield names[f"kernel{n}"], names[f"rmsnorm{n}"]


def time_proof(wrapper: Callable[..., Any], where: tuple[str, ...] = (), *, forget: bool = True) -> float:
    if forget:
        clear_caches()
    start = time.perf_counter()
    report = formalera.verify(wrapper, spec=NODE, where=where, no_cache=True)
    seconds = time.perf_counter() - start
    if report.level != "PROVED":
        sys.exit(f"the kernel was not proved: {report.to_json()}")
    return seconds


def time_compile(kernel: Any) -> float:
    """With the hints that a launch would give: the pointers and the integers are multiples of 16."""
    hints = {(position,): [["tt.divisibility", 16]] for position in range(6)}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, TYPES, strict=True)), {"BLOCK": 8192}, hints)
    start = time.perf_counter()
    triton.compile(source, target=GPUTarget("cuda", 90, 32))
    return time.perf_counter() - start


def measure(rounds: int, folder: Path) -> dict[str, list[float]]:
    """The four timings take turns, so that a busy machine slows them alike. The first round only warms up."""
    kernels = unseen_kernels(folder)
    timings = []
    for _ in range(1 + rounds):
        kernel, wrapper = next(kernels)
        timings.append(
            {
                "proof": time_proof(wrapper),
                "repeat proof": time_proof(wrapper, forget=False),
                "compile": time_compile(kernel),
                "proof for T <= 8": time_proof(next(kernels)[1], ("T <= 8",)),
            }
        )
    return {name: [row[name] for row in timings[1:]] for name in timings[0]}


def main() -> int:
    parser = new_parser(__doc__, targets=True)
    parser.add_argument("--rounds", type=positive, default=11, help="how many timings each median is of")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["TRITON_CACHE_DIR"] = str(Path(folder, "triton"))
        timings = measure(options.rounds, Path(folder))

    median = {name: statistics.median(seconds) for name, seconds in timings.items()}
    for name, seconds in timings.items():
        spread = f"{min(seconds) * 1e3:.1f} to {max(seconds) * 1e3:.1f}"
        print(f"{name:26}{median[name] * 1e3:8.1f} ms   median of {options.rounds}, {spread}")
    proof, compiled = median["proof"], median["compile"]
    figures = [
        Figure("Proof / compile", proof / compiled, 1 / 3, working=f"{proof * 1e3:.0f} ms / {compiled * 1e3:.0f} ms"),
        Figure("Proof / proof for T <= 8", proof / median["proof for T <= 8"], 1.5),
        Figure("Peak memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 1, "GB"),
    ]
    return int(not (print_figures(figures) or options.allow_misses))


if __name__ == "__main__":
    sys.exit(main())
