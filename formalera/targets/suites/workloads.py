"""The calls at which a suite runs a definition. They bound its sizes, and give its scalars their values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from formalera.runtime.errors import UsageError
from formalera.targets.suites.documents import field, within


@dataclass(frozen=True, slots=True)
class Workload:
    axes: Mapping[str, int]
    scalars: Mapping[str, bool | int | float]
    supplied: frozenset[str]  # The tensors that are not random, but come from a file or a function.


def workload_of(line: object) -> Workload:
    """FlashInfer-Bench wraps each in a trace."""
    workload = field(line, "workload", dict, {}) or line
    written, scalars, supplied = field(workload, "axes", dict), {}, set()
    axes = {name: field(written, name, int) for name in written}
    for name in (name for name, value in axes.items() if value < 0):
        raise UsageError(f"the axis {name!r} is negative")
    for name, given in field(workload, "inputs", dict, {}).items():
        with within(f"the input {name!r}"):
            if (kind := field(given, "type", str)) == "scalar":
                if not isinstance(value := given.get("value"), int | float):
                    raise UsageError(f"`value` must be a number, not {value!r}")
                scalars[name] = value
            elif kind in ("safetensors", "custom"):
                supplied.add(name)
            elif kind != "random":
                raise UsageError(f"`type` must be random, scalar, safetensors or custom, not {kind!r}")
    return Workload(axes, scalars, frozenset(supplied))
