"""Runs generated kernels on real Triton: `python triton_oracle.py JOBS RESULTS`, two pickle files.

It needs a process of its own, since the interpreter is chosen before Triton is imported.
"""

import pickle
import runpy
import sys
import traceback
from pathlib import Path

import torch
import triton

TORCH_NAMES = {"bool": "bool", "bf16": "bfloat16", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2"}


def torch_name(dtype):
    return TORCH_NAMES.get(dtype) or {"f": "float", "i": "int", "u": "uint"}[dtype[0]] + dtype[1:]


def run(path, tensors, device):
    arguments = [torch.from_numpy(values).to(getattr(torch, torch_name(dtype))).to(device) for dtype, values in tensors]
    try:
        return runpy.run_path(path)["host"](*arguments).cpu().numpy()
    except Exception:
        return traceback.format_exc()  # It fails that case's test, and no other.


if __name__ == "__main__":
    device, jobs = pickle.loads(Path(sys.argv[1]).read_bytes())
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
    Path(sys.argv[2]).write_bytes(pickle.dumps({name: run(*job, device) for name, job in jobs.items()}))
