"""The gate's rules as text for a prompt, from the tables that the screen reads."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from formalera.engine.lowering.builtins.table import without_value
from formalera.gate.screen import allowed
from formalera.gate.screen.entries import SOLUTION
from formalera.gate.screen.source import LONGEST_SOURCE

_MOST_LISTED = 16  # Members of a module. A larger one goes by its name.
_WIDTH = 118


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(names, key=lambda name: (name.lower(), name)))


def _modules() -> Iterator[str]:
    large = (module for module, members in allowed.MODULES.items() if len(members) > _MOST_LISTED)
    yield f"the usual members of {_listed(large)}"
    for module, members in sorted(allowed.MODULES.items()):
        if 0 < len(members) <= _MOST_LISTED and module != "formalera":
            yield f"{module}: {_listed(members)}"


def _forms() -> Iterator[str]:
    for form in dict.fromkeys(allowed.RESTRICTED.values()):
        yield f"{_listed(path for path, own in allowed.RESTRICTED.items() if own == form)}: {form}"
    yield f"the variables that may be set: {_listed(allowed.VARIABLES)}"
    flags = (flag if value is None else f"{flag} = {value}" for flag, value in allowed.FLAGS.items())
    yield f"the flags that may be set: {_listed(flags)}"


def _work(allow_torch: Sequence[str], least: float) -> Iterator[str]:
    if "*" in allow_torch:
        yield "Any operation may stay in torch, but a kernel's arithmetic must reach the output."
    elif allow_torch:
        yield f"Triton kernels must do all the arithmetic, except that these may stay in torch: {_listed(allow_torch)}."
    else:
        yield "Triton kernels must do all the arithmetic."
    yield "torch may allocate, view, copy and cast, and may compute a single number or a table of indices."
    yield "It may take the sum, mean, maximum or minimum of partial results, if each comes of 64 elements or more."
    yield "A kernel that only copies what torch has computed, cast or masked earns nothing."
    if least:
        yield f"Kernels must do at least {100 * least:g}% of the reference's arithmetic."


def as_text(allow_torch: Sequence[str] = (), min_kernel_share: float = 0.0) -> str:
    builtins = (name for name in allowed.WITHHELD if name.islower() and name[0] != "_")
    sections: dict[str, Iterable[str]] = {
        "The answer": (
            f"Give Python in a ```python block, of at most {LONGEST_SOURCE:,} characters.",
            f"If the problem has a class Model, define {SOLUTION} with the same constructor, weights and forward. "
            "Otherwise define a function that takes the inputs and returns the outputs.",
            f"Tests are not run. It is best to {allowed.SCRIPT_ADVICE}.",
        ),
        "What is proved": (
            "The result equals the reference's for every input and size in the task, under every autotune config.",
            "No access is out of bounds, no two programs race, and every element of the output is written.",
            "It is as stable in floats as the reference. Accumulate in float32, and subtract the maximum before exp. "
            'Unless the task allows tf32, pass input_precision="ieee" to a float32 tl.dot.',
            f"No output may depend on these, whose values are not modelled: {_listed(without_value('tl.'))}.",
        ),
        "Who does the work": _work(allow_torch, min_kernel_share),
        "Host code may not": (
            "keep state from call to call, except for a cache that fills once or a counter that is only printed",
            "change a library's objects, use private attributes, or compute an attribute's name, "
            "except as in getattr(self, f'layer{n}')",
            f"use files, the clock, or these builtins: {_listed(builtins)}",
        ),
        "It may name only": _modules(),
        "And these, in one form": _forms(),
    }
    return "\n\n".join(
        "\n".join([f"{title}:", *(textwrap.fill(f"- {line}", _WIDTH, subsequent_indent="  ") for line in lines)])
        for title, lines in sections.items()
    )
