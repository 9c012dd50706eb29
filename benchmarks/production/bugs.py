"""Shows on a GPU each bug that docs/libraries.md lists. It needs torch and Triton, and not Formalera.

python benchmarks/production/bugs.py FOLDER [PATTERN ...] [--jobs N]

Each function runs twice: on a control, which must be right, and with `faulty` set. It returns the library's result and
torch's. The largest take 14 GB.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

import torch
from common import new_parser, positive
from sources import FOLDER

Pair = tuple[torch.Tensor, torch.Tensor]
BUGS: dict[str, tuple[Callable[[bool], Pair], float]] = {}  # With the relative error that a right result stays within.


def bug(tolerance: float = 0.03) -> Callable[[Callable[[bool], Pair]], None]:
    return lambda function: BUGS.update({function.__name__: (function, tolerance)})


def _normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _both(file: str, name: str) -> tuple[Callable[..., torch.Tensor], ...]:
    return tuple(getattr(import_module(file), function) for function in (name, f"{name}_reference"))


def _gradients_of_a_sum(file: str, name: str, x: torch.Tensor, *rest: torch.Tensor, expanded: bool) -> Pair:
    """`sum` hands back one element with strides of 0. The control has the same values, contiguous."""
    found = []
    for function in _both(file, name):
        y = function(x.requires_grad_(), *rest)
        found += torch.autograd.grad(y.sum(), x) if expanded else torch.autograd.grad(y, x, torch.ones_like(y))
    return found[0], found[1]


@bug(1e-4)
def uns_ce_soft_cap(faulty: bool) -> Pair:
    """Gemma 2's vocabulary and cap. The control has no padding lanes."""
    logits = _normal(4, 256000 if faulty else 262144) - 100
    ours, theirs = _both("unsloth_calls", "cross_entropy")
    labels = torch.arange(4, device="cuda")
    return ours(logits, labels, 30.0), theirs(logits, labels, 30.0)


@bug()
def uns_rms_long(faulty: bool) -> Pair:
    x, w = _normal(1, 2**18 + faulty * 1024, 8192), _normal(8192)
    ours, theirs = _both("unsloth_calls", "rms_norm")
    return ours(x, w)[:, -1], theirs(x[:, -1], w)


@bug()
def uns_rope_long(faulty: bool) -> Pair:
    q, cos, sin = _normal(16 + faulty, 32768, 32, 128), _normal(32768, 128), _normal(32768, 128)
    ours, theirs = _both("unsloth_calls", "rope")
    return ours(q, cos, sin)[-1:, :8], theirs(q[-1:, :8], cos, sin)


@bug()
def uns_rms_summed(faulty: bool) -> Pair:
    return _gradients_of_a_sum("unsloth_calls", "rms_norm", _normal(2, 4, 256), _normal(256), expanded=faulty)


@bug()
def uns_rope_summed(faulty: bool) -> Pair:
    inputs = _normal(2, 4, 32, 128), _normal(8, 128), _normal(8, 128)
    return _gradients_of_a_sum("unsloth_calls", "rope", *inputs, expanded=faulty)


@bug()
def mamba_ssu_defaults(faulty: bool) -> Pair:
    shapes = (2, 4, 8, 64), (2, 4, 8), (2, 4, 8), (4, 8, 64), (2, 1, 64), (2, 1, 64), (4, 8), (2, 4, 8), (4, 8)
    state, *rest = (_normal(*shape, dtype=torch.float32) for shape in shapes[: 6 if faulty else 9])
    ours, theirs = _both("mamba_calls", "state_update")
    return ours(state.clone(), *rest), theirs(state, *rest)


@bug()
def mamba_ssu_pool(faulty: bool) -> Pair:
    """The states of Codestral Mamba, in a pool that int32 indices select from."""
    pool = torch.zeros(2049, 128, 64, 128, dtype=torch.bfloat16, device="cuda")
    shapes = (1, 128, 64), (1, 128, 64), (128, 64, 128), (1, 1, 128), (1, 1, 128), (128, 64), (1, 128, 64), (128, 64)
    x, dt, A, *rest = (_normal(*shape, dtype=torch.float32) for shape in shapes)
    slot, arguments = torch.tensor([2047 + faulty], dtype=torch.int32, device="cuda"), (x, dt, -A.abs(), *rest)
    calls, expected = import_module("mamba_calls"), pool[:1].float()
    calls.state_update_reference(expected, *arguments, True)
    calls.pooled_update(pool, *arguments, slot)
    return pool[slot], expected


@bug()
def mamba_states_long(faulty: bool) -> Pair:
    """Through the whole scan, whose states are then past 2^31 elements."""
    batch, length, heads = 8 + faulty, 32768, 128
    x, B, C = _normal(batch, length, heads, 64), _normal(batch, length, 1, 64), _normal(batch, length, 1, 64)
    dt, A = torch.rand(batch, length, heads, device="cuda"), -torch.rand(heads, device="cuda")
    ours, theirs = _both("mamba_calls", "combined")
    x0, dt0, B0, C0 = (tensor[-1:, :8].float() for tensor in (x, dt, B, C))
    return ours(x, dt, A, B, C)[-1:, :8], theirs(x0, dt0, A, B0, C0)


@bug()
def tut_ln_overflow(faulty: bool) -> Pair:
    """Two equal rows with opposite gradients, whose shares of the weight's gradient cancel."""
    x, w, b = (_normal(*shape, dtype=torch.float16) for shape in [(3, 256), (256,), (256,)])
    x[1], incoming = x[0], torch.ones_like(x)
    incoming[0] = 40000 if faulty else 4
    incoming[1], w = -incoming[0], (w / 100).requires_grad_()
    ours, theirs = (torch.autograd.grad(f(x, w, b), w, incoming)[0] for f in _both("tutorials", "layer_norm"))
    return ours, theirs


@bug()
def tut_ln_summed(faulty: bool) -> Pair:
    inputs = (_normal(*shape, dtype=torch.float16) for shape in [(8, 256), (256,), (256,)])
    return _gradients_of_a_sum("tutorials", "layer_norm", *inputs, expanded=faulty)


@bug()
def tut_attn_ragged(faulty: bool) -> Pair:
    q, k, v = (_normal(1, 2, 200 if faulty else 256, 64, dtype=torch.float16) for _ in range(3))
    ours, theirs = _both("tutorials", "attention")
    return ours(q, k, v, False), theirs(q, k, v, False)


@bug()
def tut_attn_mask(faulty: bool) -> Pair:
    """A later key's score is more than 1e6 above the query's own."""
    q, k, v = (_normal(1, 2, 256, 64, dtype=torch.float16) for _ in range(3))
    q[:, :, 0] = k[:, :, 1] = 400 if faulty else 4
    ours, theirs = _both("tutorials", "attention")
    return ours(q, k, v, True)[:, :, 0], theirs(q, k, v, True)[:, :, 0]


def _integers(*values: object) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@bug()
def vllm_unified_soft_cap(faulty: bool) -> Pair:
    """Gemma 2's cap, and scores of some 7,000, or 70."""
    q, k, v = (_normal(*shape, dtype=torch.float16) for shape in ((4, 8, 64), (2, 16, 2, 64), (2, 16, 2, 64)))
    shift, request = 30 if faulty else 3, (_integers(0, 4), _integers(20), _integers([0, 1]), 4, 50.0)
    ours, theirs = _both("vllm_calls", "unified_attention")
    return ours(q + shift, k + shift, v, *request), theirs(q + shift, k + shift, v, *request)


@bug()
def vllm_paged_default_scale(faulty: bool) -> Pair:
    floats = (_normal(*shape, dtype=torch.float16) for shape in ((1, 8, 64), (2, 2, 8, 16, 8), (2, 2, 64, 16)))
    inputs = *floats, _integers([0, 1]), _integers(20), None if faulty else 0.125
    ours, theirs = _both("vllm_calls", "paged_decode")
    return ours(*inputs), theirs(*inputs)


@bug()
def vllm_int8_quant_long(faulty: bool) -> Pair:
    x = _normal(2**17 + faulty * 64, 16384, dtype=torch.float16)
    ours, theirs = _both("vllm_calls", "int8_quant")
    return ours(x)[0][-1], theirs(x[-1])[0]


@bug()
def vllm_merge_long(faulty: bool) -> Pair:
    part = _normal(2**17 + faulty * 64, 128, 128, dtype=torch.float16)
    lse = _normal(128, part.shape[0], dtype=torch.float32)
    return _both("vllm_calls", "merge_states")[0](part, lse, part, lse)[-1], part[-1]


@bug()
def vllm_merge_strided(faulty: bool) -> Pair:
    """Values of 128 that were padded to the keys' 192, and cut again."""
    first, second = _normal(4, 8, 128, dtype=torch.float16), _normal(4, 8, 192, dtype=torch.float16)[..., :128]
    lse = _normal(8, 4, dtype=torch.float32)
    ours, theirs = _both("vllm_calls", "merge_states")
    return ours(first, lse, second if faulty else second.contiguous(), lse), theirs(first, lse, second, lse)


@bug(0)
def vllm_recover_long(faulty: bool) -> Pair:
    """Qwen's vocabulary, and four draft tokens for each request."""
    requests, (ours, theirs) = 3600 if faulty else 3500, _both("vllm_calls", "recover")
    rows, noise = torch.rand(4 * requests + 1, 152064, device="cuda"), torch.rand(requests, 152064, device="cuda") + 1
    starts = 4 * torch.arange(requests + 1, dtype=torch.int32, device="cuda")
    draft = starts.new_zeros(4 * requests)
    last = theirs(draft[-4:], starts[:2], rows[-5:-1], rows[-4:], noise[-1:])
    return ours(draft, starts, rows[:-1], rows[1:], noise)[-4:], last


@bug()
def vllm_ssu_defaults(faulty: bool) -> Pair:
    shapes = (2, 8, 16), (2, 8), (2, 8), (8, 16), (2, 16), (2, 16), (8,), (8,)
    state, *rest = *(_normal(*shape, dtype=torch.float32) for shape in shapes), _integers(0, 1)
    ours, theirs = _both("vllm_calls", "state_update")
    plain = import_module("vllm_calls").plain_state_update
    return plain(state.clone(), *rest[:5]) if faulty else ours(state.clone(), *rest), theirs(state, *rest)


@bug()
def sgl_router(faulty: bool) -> Pair:
    """One logit is about 2,000, or 20."""
    x, w = _normal(4, 4096), _normal(8, 4096) / 64
    w[3] = x[0] / (2 if faulty else 200)
    ours, theirs = _both("sglang_calls", "route")
    return ours(x, w)[0], theirs(x, w)[0]


@bug()
def sgl_decode_wide_groups(faulty: bool) -> Pair:
    """24 query heads for each of two key heads, or 32."""
    shapes = (1, 48 if faulty else 64, 64), (40, 2, 64), (40, 2, 64)
    floats = (_normal(*shape, dtype=torch.float16) for shape in shapes)
    inputs = *floats, _integers(0, 40), torch.arange(40, device="cuda"), _integers(1)
    ours, theirs = _both("sglang_calls", "decode_attention")
    return ours(*inputs), theirs(*inputs)


@bug(0)
def sgl_bitmask_strided(faulty: bool) -> Pair:
    """Logits that were cut from a padded vocabulary."""
    mask, found = torch.randint(-(2**31), 2**31, (4, 4), device="cuda").int(), []
    for function in _both("sglang_calls", "apply_bitmask"):
        logits = torch.zeros(4, 160 if faulty else 128, device="cuda")[:, :128]
        function(logits, mask)
        found.append(logits.isinf())
    return found[0], found[1]


def _run(task: tuple[str, str]) -> tuple[bool, str]:
    os.environ[FOLDER], name = task
    (function, tolerance), outcomes = BUGS[name], []
    for faulty in False, True:
        torch.manual_seed(0)
        try:
            ours, theirs = (tensor.float() for tensor in function(faulty))
            error = float((ours - theirs).abs().max() / theirs.abs().max())
            outcomes.append((error <= tolerance, f"off by {error:.1e}"))
            torch.cuda.empty_cache()
        except Exception as raised:
            outcomes.append((False, f"{type(raised).__name__}: {str(raised).partition(chr(10))[0][:100]}"))
    (control_is_right, control), (is_right, result) = outcomes
    shown = control_is_right and not is_right
    return shown, f"{name:24} {'shown' if shown else 'NOT SHOWN':10} {result}; the control: {control}"


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds the libraries")
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of bugs, with wildcards")
    parser.add_argument("--jobs", type=positive, default=1, help="how many run at once")
    options = parser.parse_intermixed_args()
    tasks = [(str(options.folder.resolve()), n) for n in BUGS if any(fnmatch(n, p) for p in options.patterns)]
    if not tasks:
        parser.error(f"no bug matches; they are {', '.join(BUGS)}")
    well = True
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=1) as pool:
        for shown, line in pool.imap_unordered(_run, tasks):  # An illegal address ends a process's use of the GPU.
            print(line, flush=True)
            well &= shown
    return int(not well)


if __name__ == "__main__":
    sys.exit(main())
