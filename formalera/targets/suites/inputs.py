"""One input of a definition as an `--arg`, given what its constraints and workloads say of the values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from formalera.runtime.errors import UsageError
from formalera.targets.suites.axes import SuiteAxes
from formalera.targets.suites.workloads import Workload

_ANY_FLOAT = -1e6, 1e6  # As for the elements of a tensor, in a proof in floats.


class SuiteInput(NamedTuple):
    arg: str
    where: str = ""
    assumption: str = ""  # If that admits fewer values than the definition.
    doubt: str = ""  # If it may admit more.


def tensor_text(name: str, dtype: str, shape: Sequence[str], axes: SuiteAxes) -> str:
    if dtype.startswith("float4"):
        raise UsageError(f"the dtype {dtype} is not modelled")
    return f"{name}={dtype}[{','.join(map(axes.size, shape))}]"


def tensor_input(
    name: str, dtype: str, shape: Sequence[str], axes: SuiteAxes, workloads: Sequence[Workload], *, is_custom: bool
) -> SuiteInput:
    text, is_integer = tensor_text(name, dtype, shape, axes), "int" in dtype
    if name in axes.last_elements and is_integer and len(shape) == 1:
        assumption = f"the elements of {name} start at 0 and never fall"
        return SuiteInput(f"{text} offsets 0..{axes.size(axes.last_elements[name])}", assumption=assumption)
    if is_custom or any(name in workload.supplied for workload in workloads) or (is_integer and not workloads):
        return SuiteInput(text, doubt=f"it does not say what {name} holds; declare that, as in '{text} in 0..9'")
    return SuiteInput(text)


def number_input(name: str, dtype: str, workloads: Sequence[Workload]) -> SuiteInput:
    """If it has several values, an integer is a size, and a float is any between them."""
    is_always_given = all(name in workload.scalars for workload in workloads)  # Otherwise a harness draws it.
    values = sorted({workload.scalars[name] for workload in workloads if is_always_given})
    doubt = "" if values else f"not every workload gives {name} a value; give one, as in {name}=1"
    if all(map(math.isfinite, values)):
        if len(values) == 1:
            return SuiteInput(f"{name}={values[0]!r}")
        if "float" in dtype:
            least, greatest = (values[0], values[-1]) if values else _ANY_FLOAT
            span = f"{least!r}..{greatest!r}"
            return SuiteInput(f"{name}=float in {span}", assumption=f"{name} lies in {span}", doubt=doubt)
        if "int" in dtype and all(type(value) is int and value >= 0 for value in values):
            where = f"{name} in {{{', '.join(map(str, values))}}}" if values else f"0 <= {name}"
            return SuiteInput(f"{name}={name}", where, doubt=doubt)
    raise UsageError(f"its workloads do not give it one finite value; choose one as an argument, such as {name}=1")
