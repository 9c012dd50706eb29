"""What Python lets one do to a spec's values that means nothing in the language, each with the right spelling.

Left alone, many would not fail: `np.sum(x[j])` would be `x[j]`, and `sum(x)` would never end.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

T = TypeVar("T")


class SpecError(ValueError):
    """A definition that does not mean anything."""


class _NoAttribute(SpecError, AttributeError):
    """`hasattr` still answers."""


_SPELLINGS = {  # By the names that Python, numpy and torch use.
    name: spelling
    for names, spelling in {
        "sum": "total(j, value)",
        "mean average": "mean(j, value)",
        "max amax maximum fmax": "maximum(a, b), or greatest(j, value) over an index",
        "min amin minimum fmin": "minimum(a, b), or -greatest(j, -value) over an index",
        "clip clamp": "minimum(maximum(value, least), most)",
        "argmax topk": "ranked(j, value, 0)",
        "cumsum": "total(j, value, only=j <= i)",
        "dot matmul einsum linear": "total(j, a[t, j] * b[j, i])",
        "where": "where(condition, a, b)",
        "abs absolute": "abs(value)",
        "pow power square": "value ** 2",
        "T t transpose": "the indices in the other order",
        "size": "x.shape[0]",
        "to astype float half double": "the value alone, since a spec is over the reals",
        **{name: f"{name}(value)" for name in ("exp", "log", "sqrt", "rsqrt", "erf", "tanh", "sigmoid", "sin", "cos")},
        **{name: f"formalera.specs.operators.{name}" for name in ("relu", "silu", "gelu", "softplus", "softmax")},
    }.items()
    for name in names.split()
}
# A numpy scalar on the left of an operator comes to us as a ufunc.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "negative": operator.neg,
    "absolute": operator.abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}


def spelling(name: str) -> str:
    return f"write {_SPELLINGS[name]}" if name in _SPELLINGS else "use the functions of formalera.specs.language"


def refusing(complaints: dict[str, str]) -> Callable[[type[T]], type[T]]:
    """Gives a class special methods that raise. A key has their names, and `{}` in its complaint is the object."""

    def method(complaint: str) -> Callable[..., NoReturn]:
        def refuse(self: object, *args: object, **options: object) -> NoReturn:
            raise SpecError(complaint.format(self))

        return refuse

    def apply(kind: type[T]) -> type[T]:
        for names, complaint in complaints.items():
            for name in names.split():
                setattr(kind, f"__{name}__", method(complaint))
        return kind

    return apply


def _foreign(library: str, function: Any) -> NoReturn:
    name = getattr(function, "__name__", "function")
    raise SpecError(f"{library}'s `{name}` does not work in a spec: {spelling(name)}")


@refusing({"array": "`{}` cannot be put in a numpy array, or index one: choose with where(), or make it an input"})
class Symbolic:
    """An expression or an array, which numpy and torch must not take for an ordinary object."""

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: object) -> Any:
        is_scalar = all(isinstance(value, Symbolic) or not getattr(value, "ndim", 0) for value in inputs)
        if method != "__call__" or options or ufunc.__name__ not in _OPERATORS or not is_scalar:
            _foreign("numpy", ufunc)
        return _OPERATORS[ufunc.__name__](*(value.item() if hasattr(value, "item") else value for value in inputs))

    def __array_function__(self, function: Any, *rest: object) -> NoReturn:
        _foreign("numpy", function)

    @classmethod
    def __torch_function__(cls, function: Any, *rest: object, **options: object) -> NoReturn:
        _foreign("torch", function)

    if not TYPE_CHECKING:  # Which would take every attribute for granted.

        def __getattr__(self, name):
            if name.startswith("_") or not vars(self):
                raise AttributeError(name)
            raise _NoAttribute(f"`{self}` has no `.{name}`: {spelling(name)}")


def listed(values: Iterable[T], what: str, example: str) -> tuple[T, ...]:
    if isinstance(values, Symbolic | str) or not isinstance(values, Iterable):
        raise SpecError(f"{what} must be a list, even of one: write {example}")
    if isinstance(values, set | frozenset):
        raise SpecError(f"{what} must be a list, since a set has no order: write {example}")
    return tuple(values)


def named(name: str, example: str) -> str:
    if not isinstance(name, str):
        raise SpecError(f"`{name}` is not a name: the first argument is text, as in {example}")
    if not name.isidentifier():
        raise SpecError(f"{name!r} is not a name")
    return name
