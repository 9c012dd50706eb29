"""One call of a library, in the words of `formalera analyze`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = {"liger": "liger_kernel", "fla": "fla"}  # By the first part of a target's name.


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    function: str  # `module::function`, or `file.py::function` for a file in this folder.
    args: tuple[str, ...]
    where: tuple[str, ...]
    mutates: tuple[str, ...] = ()
    backward: bool = False
    device: str = "h100"

    @property
    def package(self) -> str:
        return PACKAGES[self.name.partition("/")[0]]

    @property
    def command(self) -> str:
        """The same check, from the root of the repository."""
        in_file = self.function.partition("::")[0].endswith(".py")
        words = ["formalera", "analyze", f"benchmarks/libraries/{self.function}" if in_file else self.function]
        for option, values in ("--arg", self.args), ("--where", self.where), ("--mutates", self.mutates):
            words += [word for value in values for word in (option, value)]
        return shlex.join([*words, *["--backward"] * self.backward, "--device", self.device])


def parts(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(";") if part.strip())


def domain(args: tuple[str, ...], usual: Mapping[str, str], special: str) -> tuple[str, ...]:
    """The special conditions, and the usual one for each size that they do not name."""
    named = set(re.findall(r"\w+", " ".join(arg.partition("=")[2] for arg in args))) - set(re.findall(r"\w+", special))
    return (*(condition for size, condition in usual.items() if size in named), *parts(special))
