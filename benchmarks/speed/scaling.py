"""Times proofs of a kernel, of one ten times as long, and of the first over ten times the sizes.

    python benchmarks/speed/scaling.py [--rounds N]

Needs no GPU. Exits 1 if a target is missed. Each proof starts with Formalera's caches empty.
"""

import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from common import Figure, clear_caches, new_parser, positive, print_figures

import formalera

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
    clear_caches()
    start = time.process_time()
    result = formalera.analyze(run, args=["x=f32[M,N]"], where=[f"M <= {limit}", f"N <= {limit}"], no_cache=True)
    elapsed = time.process_time() - start
    if result.level != "PROVED":
        sys.exit(f"the kernel of {steps} steps was not proved: {result.reason}")
    return elapsed


def main() -> int:
    parser = new_parser(__doc__, targets=True)
    parser.add_argument("--rounds", type=positive, default=5, help="how many timings each median is of")
    options = parser.parse_args()
    cases = {"base": (STEPS, 8192), "ten times as long": (10 * STEPS, 8192), "ten times the sizes": (STEPS, 81920)}
    with tempfile.TemporaryDirectory() as folder:
        runs = [(name, seconds(Path(folder), i, *cases[name])) for i, name in enumerate([*cases] * options.rounds)]
    medians = {name: statistics.median(t for run, t in runs if run == name) for name in cases}
    figures = [
        Figure(f"{name.capitalize()} / base", medians[name] / medians["base"], TARGETS[name]) for name in TARGETS
    ]
    base = f"Base: {STEPS} masked loads", f"{medians['base'] * 1e3:.0f} ms", ""
    return int(not (print_figures(figures, base) or options.allow_misses))


if __name__ == "__main__":
    sys.exit(main())
