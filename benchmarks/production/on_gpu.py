"""Runs each call beside its reference on a GPU, at its sample sizes. It needs torch and Triton, and not Formalera.

python benchmarks/production/on_gpu.py FOLDER [PATTERN ...] [--set NAME] [--jobs N]
"""

from __future__ import annotations

import ast
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))

import torch
from calls import SETS, Call, chosen, parts
from common import new_parser, positive
from sources import FOLDER

_DTYPES = {
    **{"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f8e4m3": torch.float8_e4m3fn},
    **{"i8": torch.int8, "u8": torch.uint8, "i32": torch.int32, "i64": torch.int64, "bool": torch.bool},
}
_TENSOR = re.compile(r"(\w+)\[(.*?)\](:transposed)?(?: (in|offsets) (?:\S+ or )*(\S+?)\.\.(\S+))?(.*)")
_AGREES = 0.03  # The largest difference, as a share of the reference's largest element.


def _drawn(text: str, sizes: Mapping[str, int]) -> object:
    """A value that `--arg` allows. What this cannot draw is left to the call's `prepare`."""
    if not (match := _TENSOR.fullmatch(text)):
        return sizes[text] if text in sizes else ast.literal_eval(text)
    dtype, scope = _DTYPES[match[1]], {"cdiv": lambda a, b: -(-a // b), "inf": 1e4, **sizes}
    shape, rest = eval(f"[{match[2]}]", scope), match[7]
    low, high = eval(f"{match[5]}, {match[6]}", scope) if match[4] else (None, None)
    if dtype.is_floating_point:
        values = torch.randn(shape) if low is None else low + (high - low) * torch.rand(shape)
    elif match[4] == "offsets":
        values = torch.linspace(low, high, shape[0]).round()
    elif "distinct" in rest and (count := torch.Size(shape).numel()) <= high - low + 1:
        values = (low + torch.randperm(high - low + 1)[:count]).view(shape)
    else:
        values = torch.randint(*((-(2**31), 2**31) if low is None else (low, high + 1)), shape)
    values = values.to("cuda").to(dtype)
    return values.mT.contiguous().mT if match[3] else values


def _results(function: Callable[..., Any], call: Call, inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    """What it returns, and then the gradients or the inputs that it may change."""
    own = {name: value.clone() if torch.is_tensor(value) else value for name, value in inputs.items()}
    floats = [
        v.requires_grad_() for v in own.values() if call.backward and torch.is_tensor(v) and v.is_floating_point()
    ]
    returned = function(*own.values())
    outputs = [v for v in (returned if isinstance(returned, tuple | list) else [returned]) if torch.is_tensor(v)]
    if not call.backward:
        return outputs + [own[name] for name in parts(call.mutates)]
    torch.manual_seed(1)
    results, incoming = [v.detach().clone() for v in outputs], [torch.randn(v.shape).to(v) for v in outputs]
    return results + list(torch.autograd.grad(outputs, floats, incoming, materialize_grads=True))


def _difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return float("inf")
    ours, theirs = ours.double(), theirs.double()
    gap = torch.where(ours == theirs, 0, ours - theirs).abs().max()
    return float(gap / theirs.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30) if theirs.is_floating_point() else gap)


def _compare(task: tuple[str, str, str]) -> tuple[bool, str]:
    folder, name_of_set, name = task
    os.environ[FOLDER] = folder
    try:
        (call,) = chosen(name_of_set, [name])
        torch.manual_seed(0)
        inputs = {key: _drawn(text, call.sample) for key, text in (arg.split("=", 1) for arg in parts(call.args))}
        if call.prepare:
            call.prepare(inputs)
        ours = _results(call.function, call, inputs)
        theirs = _results(call.reference, call, inputs) if call.reference else ours
        gaps = [_difference(*pair) for pair in zip(ours, theirs, strict=True)]
    except Exception as error:
        return False, f"{name:24} raised {type(error).__name__}: {str(error)[-400:]}"
    agrees = all(gap <= _AGREES for gap in gaps)
    word = "ran" if not call.reference else "agrees" if agrees else "DIFFERS"
    return agrees, f"{name:24} {word:8} {' '.join(f'{gap:.1e}' for gap in gaps)}"


def main() -> int:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=Path, help="holds the libraries")
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of calls, with wildcards")
    parser.add_argument("--set", choices=SETS, default="main")
    parser.add_argument("--jobs", type=positive, default=1, help="how many run at once")
    options = parser.parse_intermixed_args()
    os.environ.pop(FOLDER, None)  # The tables are read without the libraries.
    tasks = [(str(options.folder.resolve()), options.set, call.name) for call in chosen(options.set, options.patterns)]
    well = True
    with multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=1) as pool:
        for agrees, line in pool.imap_unordered(_compare, tasks):
            print(line, flush=True)
            well &= agrees
    return int(not well)


if __name__ == "__main__":
    sys.exit(main())
