"""Times proofs of a kernel, of one ten times as long, and of the first over ten times the sizes.

    python benchmarks/scaling.py

Needs no GPU. Exits 1 if a target is missed. Each proof starts with Formalera's caches empty.
"""

import gc
import runpy
import statistics
import sys
import tempfile
import time
from functools import _lru_cache_wrapper
from pathlib import Path

import formalera

ROUNDS = 5
STEPS = 20
TARGETS = {"ten times as long": 15.0, "ten times the sizes": 1.3}
SOURCE = """
import torch
import triton
import triton.language as tl


@triton.jit
def kernel_{serial}(X, Y, N, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros([BLOCK], tl.float32)
{body}
    tl.store(Y + row * N + cols, acc, mask=cols < N)


def run(x):
    M, N = x.shape
    y = torch.empty_like(x)
    kernel_{serial}[(M, triton.cdiv(N, 256))](x, y, N, BLOCK=256)
    return y
"""
STEP = "    acc = acc * 0.5 + tl.load(X + row * N + cols + {k}, mask=cols + {k} < N, other=0.0)"


def seconds(folder: Path, serial: int, steps: int, limit: int) -> float:
    path = folder / f"kernel_{serial}.py"
    path.write_text(SOURCE.format(serial=serial, body="\n".join(STEP.format(k=k) for k in range(steps))))
    run = runpy.run_path(str(path))["run"]
    for cache in gc.get_objects():
        if type(cache) is _lru_cache_wrapper and cache.__module__.startswith("formalera."):
            cache.cache_clear()
    start = time.process_time()
    result = formalera.analyze(run, args=["x=f32[M,N]"], where=[f"M <= {limit}", f"N <= {limit}"], no_cache=True)
    elapsed = time.process_time() - start
    if result.level != "PROVED":
        sys.exit(f"the kernel of {steps} steps was not proved: {result.reason}")
    return elapsed


def main() -> int:
    cases = {"base": (STEPS, 8192), "ten times as long": (10 * STEPS, 8192), "ten times the sizes": (STEPS, 81920)}
    with tempfile.TemporaryDirectory() as folder:
        runs = [(name, seconds(Path(folder), i, *cases[name])) for i, name in enumerate([*cases] * ROUNDS)]
    medians = {name: statistics.median(t for run, t in runs if run == name) for name in cases}
    ratios = {name: medians[name] / medians["base"] for name in TARGETS}
    print(f"{STEPS} masked loads: {medians['base'] * 1e3:.0f} ms of CPU, median of {ROUNDS}")
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f} times that, target at most {TARGETS[name]}")
    return int(any(ratio > TARGETS[name] for name, ratio in ratios.items()))


if __name__ == "__main__":
    sys.exit(main())
