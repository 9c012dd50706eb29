"""One call of a production kernel, and the sets of them. It imports nothing of Formalera."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# The files of each set. Each has `CALLS`, and a file may serve several sets.
SETS = {
    "main": ("tutorials", "unsloth_calls", "mamba_calls", "vllm_calls", "sglang_calls"),
    # Other arguments and sizes, at which bugs were found.
    "wider": ("tutorials", "unsloth_calls", "mamba_calls", "vllm_calls", "sglang_calls"),
    # Held out. further_calls.py says how they were chosen.
    "further": ("further_calls", "further_mamba", "further_vllm", "further_sglang"),
}


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    function: Callable[..., Any]  # A thin caller. It and the reference are functions of the file that has the table.
    reference: Callable[..., Any] | None
    args: str  # As for `--arg`, with "; " between them. So are `where` and `mutates`.
    where: str
    sample: Mapping[str, int]  # Small sizes, for a run on a GPU.
    mutates: str = ""
    backward: bool = False
    options: Mapping[str, object] = field(default_factory=dict)  # Further keywords of `verify`.
    prepare: Callable[[dict[str, Any]], None] | None = None  # Makes the sample's inputs keep promises between tensors.
    set: str = "main"

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that `analyze` and `verify` share."""
        lists = {key: parts(getattr(self, key)) for key in ("args", "where", "mutates")}
        return {**lists, "backward": self.backward}


def parts(text: str) -> list[str]:
    return [part.strip() for part in text.split(";") if part.strip()]


def place(function: Callable[..., Any]) -> str:
    return f"{HERE / function.__module__}.py::{function.__name__}"


def chosen(name: str, patterns: Sequence[str]) -> list[Call]:
    calls = [call for file in SETS[name] for call in importlib.import_module(file).CALLS if call.set == name]
    if found := [call for call in calls if any(fnmatch(call.name, pattern) for pattern in patterns)]:
        return found
    raise SystemExit(f"no call matches {' '.join(patterns)}; the set has {', '.join(call.name for call in calls)}")
