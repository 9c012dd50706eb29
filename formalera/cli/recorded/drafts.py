"""From the calls of a run to the text of a targets file, in which the sizes that varied are symbolic."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

from formalera.frontends.recording.calls import SeenCall, SeenTensor, Undescribed
from formalera.frontends.standins.base.recording import is_installed

_HEADER = "# Drafted by `formalera init` from a run of the tests. Widen each `where` to the sizes that you rely on.\n"
_NAMES = "MNKLPQRS"
_MOST_SHOWN = 8
_RELATIONS = (("{}", 1, 0), ("{}+1", 1, 1), ("2*{}", 2, 0), ("3*{}", 3, 0))  # A factor and a term.
_Column = tuple[int, ...]  # One number of the arguments, in each call.


def _grouped(calls: Iterable[SeenCall], key: Callable[[SeenCall], Hashable]) -> list[list[SeenCall]]:
    groups = defaultdict[Hashable, list[SeenCall]](list)
    for call in calls:
        groups[key(call)].append(call)
    return [*groups.values()]


def _kind(call: SeenCall) -> Hashable:
    """All but its integers."""

    def kind(value: Any) -> Hashable:
        if isinstance(value, SeenTensor):
            return value.dtype, len(value.sizes), value.layout, len(value.ends), value.theory == "offsets"
        return int if type(value) is int else repr(value)

    return call.function, call.mutates, tuple((name, kind(value)) for name, value in call.explicit.items())


class _Sizes:
    """Dimensions that varied together share a size."""

    def __init__(self, dimensions: Sequence[_Column], taken: Iterable[str]) -> None:
        self.names: dict[_Column, str] = {}
        for column in sorted(dimensions):
            self.names |= {} if self.written(column) else {column: "?"}
        spare = (name for n in range(len(dimensions) + 1) for name in (f"{letter}{n or ''}" for letter in _NAMES))
        names = (name for name in spare if name not in {*taken})
        self.names = {column: next(names) for column in dict.fromkeys(dimensions) if column in self.names}

    def written(self, column: _Column, relations: Sequence[tuple[str, int, int]] = _RELATIONS) -> str | None:
        if len({*column}) == 1:
            return str(column[0])
        for form, factor, term in relations:
            for size, name in self.names.items():
                if column == tuple(factor * value + term for value in size):
                    return form.format(name)
        return None


def _tensor(seen: Sequence[SeenTensor], sizes: _Sizes) -> str:
    first, theories = seen[0], {tensor.theory for tensor in seen}
    dims = (sizes.written(column) or "" for column in zip(*(tensor.sizes for tensor in seen), strict=True))
    text = f"{first.dtype}[{','.join(dims)}]{first.layout}"
    if not first.ends:
        return text
    lows, highs = zip(*(tensor.ends for tensor in seen), strict=True)
    # An end that follows no size must suit the smallest call too.
    high = sizes.written(highs, (("{}-1", 1, -1), *_RELATIONS)) or min(highs)
    if theories == {"offsets"}:
        return f"{text} offsets 0..{high}"
    return f"{text} in {min(lows)}..{high}{' distinct' * (theories == {'distinct'})}"


def _named(function: FunctionType, folder: Path) -> str:
    file = os.path.relpath(function.__code__.co_filename, folder)
    return f"{function.__module__ if is_installed(function.__globals__) else file}::{function.__name__}"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tables(calls: Sequence[SeenCall], folder: Path) -> Iterator[list[str]]:
    """Of calls of one kind. An integer that varied, and is no size, gets a table for each value."""
    first = calls[0]
    values = {name: tuple(call.arguments[name] for call in calls) for name in first.explicit}
    tensors = {name: seen for name, seen in values.items() if isinstance(seen[0], SeenTensor)}
    sizes = _Sizes([dim for seen in tensors.values() for dim in zip(*(t.sizes for t in seen), strict=True)], values)
    if loose := [name for name, seen in values.items() if type(seen[0]) is int and not sizes.written(seen)]:
        for group in _grouped(calls, lambda call: tuple(call.arguments[name] for name in loose)):
            yield from _tables(group, folder)
        return

    def written(name: str, seen: Any) -> str | None:
        return (
            _tensor(seen, sizes) if name in tensors else sizes.written(seen) if type(seen[0]) is int else repr(seen[0])
        )

    references = {call.reference for call in calls if call.reference}
    lines = [f"target = {_quoted(_named(first.function, folder))}"]
    if len(references) == 1:
        lines.append(f"reference = {_quoted(_named(references.pop(), folder))}")
    else:
        lines.append('# No reference was found. `verify` needs one: reference = "file.py::function"')
    lines.append(f"args = {_quoted([f'{name}={written(name, seen)}' for name, seen in values.items()])}")
    if sizes.names:
        shown = {name: sorted({*column}) for column, name in sizes.names.items()}
        lines += [
            f"# {name} was {', '.join(map(str, seen))}." for name, seen in shown.items() if len(seen) <= _MOST_SHOWN
        ]
        lines.append(f"where = {_quoted([f'{seen[0]} <= {name} <= {seen[-1]}' for name, seen in shown.items()])}")
    yield lines + [f"mutates = {_quoted(first.mutates)}"] * bool(first.mutates)


def draft(calls: Iterable[SeenCall], folder: Path, left_out: Counter[str]) -> tuple[str, int]:
    """The text of a file in this folder, and the number of its tables. Calls that it omits are added to `left_out`."""
    usable, tables = [], dict[str, list[str]]()
    for call in calls:
        gaps = [f"{name} is {value.what}" for name, value in call.explicit.items() if isinstance(value, Undescribed)]
        left_out.update(f"in {call.function.__name__}, {gap}" for gap in gaps[:1])
        usable += [] if gaps else [call]
    for group in _grouped(usable, _kind):
        stem = group[0].function.__name__
        for lines in _tables(group, folder):
            names = (stem if n == 1 else f"{stem}_{n}" for n in range(1, len(tables) + 2))
            tables[next(name for name in names if name not in tables)] = lines
    headed = ([f"[{name if name.isascii() else _quoted(name)}]", *lines] for name, lines in tables.items())
    return _HEADER + "".join("\n" + "\n".join(lines) + "\n" for lines in headed), len(tables)
