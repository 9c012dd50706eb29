"""The table of programs, and the sizes at which they are compiled and verified."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# Inductor tunes its code for the first number. The proof runs from 2, as its code does, to the second.
SIZES = {"M": (200, 4096), "N": (3000, 8192), "B": (6, 16), "C": (48, 256), "H": (30, 64), "W": (34, 64)}

ROWS = "x=f32[M,N]"
PAIR = "x=f32[M,N]; y=f32[M,N]"
AFFINE = "x=f32[M,N]; w=f32[N]; b=f32[N]"
IMAGES = "x=f32[B,C,H,W]"
SHORT = "x=f32[M,100]"
HALVES = "x=bf16[M,N]; y=bf16[M,N]"


@dataclass(frozen=True, slots=True)
class Program:
    function: Callable[..., Any]
    args: tuple[str, ...]  # As `--arg` takes them.


PROGRAMS: dict[str, Program] = {}


def program(args: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        PROGRAMS[function.__name__] = Program(function, tuple(arg.strip() for arg in args.split(";")))
        return function

    return register
