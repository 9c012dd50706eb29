"""The terms in a Plan, or in any part of one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from formalera.domains.core.dtypes import DType
from formalera.domains.core.primitives import Location
from formalera.domains.terms import Term
from formalera.engine.ir.plan import Kernel, View

T = TypeVar("T")


def terms_in(value: object, of_view: Callable[[View], object] | None = None) -> Iterator[Term]:
    """`of_view` gives the parts of a view that count, unless all do."""
    if isinstance(value, Term):
        yield value
    elif isinstance(value, View) and of_view:
        yield from terms_in(of_view(value), of_view)
    elif isinstance(value, tuple | list | Mapping):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from terms_in(part, of_view)
    elif is_dataclass(value) and not isinstance(value, type | DType | Location):
        yield from terms_in([getattr(value, part.name) for part in fields(value)], of_view)


def rewritten(value: T, on_term: Callable[[Term], Any], on_view: Callable[[View], View] = lambda view: view) -> T:
    """`on_view` gets each view after its terms are rewritten."""

    def visit(part: Any) -> Any:
        if isinstance(part, Term):
            return on_term(part)
        if isinstance(part, tuple):
            return tuple(map(visit, part))
        if isinstance(part, dict):
            return {key: visit(item) for key, item in part.items()}
        if not is_dataclass(part) or isinstance(part, type | DType | Location | Kernel):
            return part
        changed = {f.name: new for f in fields(part) if (new := visit(old := getattr(part, f.name))) is not old}
        result = replace(part, **changed) if changed else part
        return on_view(result) if isinstance(result, View) else result

    rebuilt: T = visit(value)
    return rebuilt
