"""`x=f16|bf16[T,N]` and `causal=True|False`: one call for each combination."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Sequence
from itertools import product

from formalera.domains.core.limits import LIMITS
from formalera.runtime.errors import UsageError
from formalera.targets.size_parser import parse_expression

_TENSOR = re.compile(r"\s*(?P<dtypes>[A-Za-z][\w.]*(\s*\|\s*[A-Za-z][\w.]*)+)\s*(?P<rest>\[.*)", re.DOTALL)


def _alternatives(node: ast.expr) -> list[str]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return [*_alternatives(node.left), *_alternatives(node.right)]
    return [ast.unparse(node)]


def choices_in(arg: str) -> tuple[list[str], str]:
    """The alternatives that its value starts with, and the rest of it. There are none unless there are several."""
    value = arg.partition("=")[2]
    if match := _TENSOR.fullmatch(value):
        return [dtype.strip() for dtype in match["dtypes"].split("|")], match["rest"]
    try:
        found = _alternatives(parse_expression(value)) if "|" in value else []
    except (UsageError, RecursionError):
        return [], ""  # The parser of arguments says what is wrong.
    return (found if len(found) > 1 else []), ""


def each_choice(args: Sequence[str], dtype_named: Callable[[str], object]) -> list[tuple[tuple[str, ...], str]]:
    """Each set of arguments, with a label. Arguments that have the same choice of dtypes vary together."""
    groups: dict[object, list[int]] = {}
    found = [*map(choices_in, args)]
    for number, (options, _) in enumerate(found):
        if dtypes := tuple(map(dtype_named, options)):
            groups.setdefault(dtypes if all(dtypes) else number, []).append(number)
    counts = [len(found[members[0]][0]) for members in groups.values()]
    if math.prod(counts) > LIMITS.chosen_calls:
        raise UsageError(f"the choices in --arg make {math.prod(counts)} calls {LIMITS.cite('chosen_calls')}")
    calls, names = [], [arg.partition("=")[0].strip() for arg in args]
    for picks in product(*map(range, counts)):
        chosen = {n: found[n][0][pick] for members, pick in zip(groups.values(), picks, strict=True) for n in members}
        own = tuple(f"{names[n]}={chosen[n]}{found[n][1]}" if n in chosen else arg for n, arg in enumerate(args))
        calls.append((own, ", ".join(f"{names[members[0]]}={chosen[members[0]]}" for members in groups.values())))
    return calls
