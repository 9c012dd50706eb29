"""Runs the repro script of each fault on real Triton."""

from __future__ import annotations

import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

Record = dict[str, Any]
_ANSWERS = ("reproduced:", "not reproduced:", "cannot tell:")


def _run(script: Path, seconds: float, *options: str, gpu: bool) -> str:
    """The script's last line, which is its answer. All that it prints is kept beside it."""
    command = [sys.executable, str(script), *options]
    environment = os.environ | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False, env=environment)
    except subprocess.TimeoutExpired:
        return f"timed out: after {seconds:g} s"
    with script.with_suffix(".log").open("a") as log:
        print("$", *command, f"\n{done.stderr}{done.stdout}", file=log)
    last = done.stdout.strip().rpartition("\n")[2]
    return last if last.startswith(_ANSWERS) else f"cannot tell: the script died with status {done.returncode}"


def _answer(fault: Record, way: str, scripts: Path, seconds: float, has_gpu: bool) -> str:
    script = scripts / fault["script"]
    if way == "compiled":
        return _run(script, seconds, "--gpu", gpu=True)
    # The interpreter copies every tensor off the GPU for each launch, and an overflow needs gigabytes of them.
    answer = _run(script, seconds, gpu=False)
    answer = _run(script, seconds, gpu=True) if has_gpu and answer.startswith("cannot tell") else answer
    elsewhere = "outside every tensor" in answer and f"{fault['at']}:" not in answer
    return answer.replace("reproduced:", "reproduced on another line:", 1) if elsewhere else answer


def confirm(records: Sequence[Record], scripts: Path, seconds: float, jobs: int) -> Iterator[Record]:
    """Adds each fault's answers, with every access watched and, where there is a GPU, compiled too.

    Yields a record whenever it gains an answer. Small witnesses go first.
    """
    import torch

    has_gpu = torch.cuda.is_available()
    runs = [(record, fault, "interpreted") for record in records for fault in record["faults"]]
    # A compiled run cannot go on past a fault, so only the first of each call is tried.
    runs += [(record, record["faults"][0], "compiled") for record in records if has_gpu]
    runs = sorted((run for run in runs if run[1]["script"]), key=lambda run: math.prod(run[1]["sizes"].values()))
    with ThreadPoolExecutor(jobs) as pool:
        started = {pool.submit(_answer, *run[1:], scripts, seconds, has_gpu): run for run in runs}
        for done in as_completed(started):
            record, fault, way = started[done]
            fault[way] = done.result()
            print(f"{fault['script']:50} {way:12} {fault[way]}", flush=True)
            yield record
