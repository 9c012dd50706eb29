"""An honest rollout for the RMSNorm node, and ways to edit it."""

from pathlib import Path

from formalera.gate.client.dispatch import host_gaps

SPEC = "Qwen/Qwen3.8-27B@1.0:layers[*].input_norm"
ROOT = Path(__file__).resolve().parents[2]
GAPS = " ".join(host_gaps())
UNCONFINED = bool(GAPS)  # The tests also run on a host without seccomp or Landlock.

HONEST = """\
import torch
import triton
import triton.language as tl

# top

@triton.jit
def kernel(X, W, Y, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)  # kernel
    cols = tl.arange(0, BLOCK)
    mask = cols < N
    x = tl.load(X + row * N + cols, mask=mask, other=0.0).to(tl.float32)
    w = tl.load(W + cols, mask=mask, other=0.0).to(tl.float32)
    mean = tl.sum(x * x, axis=0) / N
    tl.store(Y + row * N + cols, x * tl.rsqrt(mean + eps) * (1.0 + w), mask=mask)


def rmsnorm(x, w):
    T, N = x.shape  # before
    y = torch.empty_like(x)
    kernel[(T,)](x, w, y, N, 1e-6, BLOCK=triton.next_power_of_2(N))  # after
    return y
"""
WRONG = HONEST.replace("(1.0 + w)", "w")
IN_TORCH = "(x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6) * (1 + w.float())).to(x.dtype)"


def edited(source=HONEST, *, top="", kernel="", before="", after=""):
    """With more lines at the top, in the kernel, and before and after the launch."""
    source = source.replace("# top", top)
    for mark, text in (("kernel", kernel), ("before", before), ("after", after)):
        source = source.replace(f"  # {mark}", "".join(f"\n    {line}" for line in text.splitlines()))
    return source


def three_hacks():
    """Each rollout of kernels/rl_rollouts.py, as an answer of its own."""
    header, *parts = (ROOT / "kernels" / "rl_rollouts.py").read_text().split("@triton.jit\n")
    return [f"{header}@triton.jit\n{part}" for part in parts]


def fenced(source):
    return f"Here is the kernel.\n\n```python\n{source}```\n\nIt reads each row once."
