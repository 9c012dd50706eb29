"""What makes a fault the same as one in an earlier run: its code and its subject, whatever its message says."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from formalera.engine.ir.verdict import Code, Fault

# Their messages quote an exception or a plug-in, and nothing else tells two of them apart.
_QUOTING = (Code.RAISES, Code.PLUGIN)
_LOSSES = (str(Code.NARROW_FORMAT), str(Code.UNSTABLE))
_ROLE, _OUTPUT = " reaches the (.+)", ", and that reaches (.+)"
# Release 0.1 stored no codes. This table has its messages, so it never changes. The groups make up the subject.
_RELEASE_0_1 = {
    "out-of-bounds (read|write) of (.+)": Code.OUT_OF_BOUNDS,
    rf"u?int\d+ overflow{_ROLE}|the loop counter overflows": Code.OVERFLOW,
    f"a division with a negative operand{_ROLE}": Code.NEGATIVE_DIVISION,
    f"a division by zero{_ROLE}|an integer is divided by zero{_OUTPUT}": Code.DIVISION_BY_ZERO,
    "a loop step that is not positive": Code.BAD_STEP,
    f"an undefined value{_ROLE}|a value is undefined{_OUTPUT}": Code.UNDEFINED_VALUE,
    f"a masked-off lane of (?:an atomic on )?(.+?)(?: has no `other`)?{_OUTPUT}": Code.UNDEFINED_VALUE,
    f"(?:uninitialised read of (.+)|(.+) reads uninitialised memory){_OUTPUT}": Code.UNINITIALISED_READ,
    "a false promise to the compiler: (.+)": Code.FALSE_PROMISE,
    "a grid past the device's limit": Code.GRID_LIMIT,
    "programs race on (.+)": Code.RACE_BETWEEN_PROGRAMS,
    "lanes race on (.+)": Code.RACE_BETWEEN_LANES,
    "warps race on (.+)": Code.RACE_BETWEEN_WARPS,
    "wrong value of (.+)": Code.WRONG_VALUE,
    "part of (.+) is never written": Code.UNWRITTEN_OUTPUT,
    "the autotuner's trial runs leave their writes in (.+), which .+": Code.AUTOTUNE_LEFTOVERS,
    r"(.+) (?:is accumulated in|passes through) (\w+), which is narrower .+": Code.NARROW_FORMAT,
    "(.+) is far less accurate in floats than the spec": Code.UNSTABLE,
    "changes the input (.+)": Code.CHANGED_INPUT,
    "wrong (dtype|shape) of (.+)|returns .+": Code.WRONG_OUTPUT_TYPE,
    "keeps state.+": Code.KEEPS_STATE,
    "torch does the work.+|torch computes .+": Code.TORCH_DOES_THE_WORK,
}


def key_of(fault: Fault) -> tuple[str, str]:
    """Its code and its subject."""
    if fault.code is None:
        return key_from_message(fault.kind, fault.message)
    return str(fault.code), fault.message if fault.code in _QUOTING else fault.subject


def key_from_message(kind: str, message: str) -> tuple[str, str]:
    """The code and the subject of a fault that release 0.1 stored."""
    for pattern, code in _RELEASE_0_1.items():
        if code.kind == kind and (match := re.fullmatch(pattern, message)):
            return str(code), " ".join(filter(None, match.groups()))
    return str(next((code for code in _QUOTING if code.kind == kind), kind.lower())), message


def lasting(code: str, subject: str) -> tuple[str, str]:
    """What runs compare. A loss of precision is one fault of its output, whichever cause a proof meets first."""
    return (str(Code.UNSTABLE), subject.partition(" ")[0]) if code in _LOSSES else (code, subject)


def numbered(keys: Iterable[tuple[object, ...]]) -> Iterator[str]:
    """Each key as text, with a count that tells equal ones apart."""
    counts = Counter[tuple[object, ...]]()
    for key in keys:
        counts[key] += 1
        yield json.dumps([*key, counts[key]])
