"""Expressions over tensors of one shape, shared so that equal ones are identical. Reductions are over the last axis."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial

FUNCTIONS = (
    *("abs", "max", "min", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sigmoid"),
    *("sin", "cos", "fast_exp", "fast_log", "fast_sin", "fast_div", "sum", "top", "cumsum"),
    "above",  # above(a, b, c, d) is c where a > b, and d elsewhere.
)
WITH_OPTION = (
    "cast",  # To a dtype, and back.
    "dot",  # In "ieee" or "tf32", or with its operands cast to a dtype.
    "narrow_sum",  # With its accumulator in a dtype.
    "running_top",  # An online maximum, from a start,
    "running_sum",  # and the sum of exp(a - maximum) that is kept beside it.
)
REDUCTIONS = ("sum", "top", "narrow_sum", "running_top", "running_sum")


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    args: tuple["Node", ...]
    option: object

    @cached_property
    def is_wide(self) -> bool:
        """Whether it varies along a row."""
        return self.op == "input" or (self.op not in REDUCTIONS and any(arg.is_wide for arg in self.args))

    def __neg__(self) -> "Node":
        return apply("neg", self)


node = cache(Node)


def apply(op: str, *args: Node | float, option: object = None) -> Node:
    return node(op, tuple(arg if isinstance(arg, Node) else node("const", (), float(arg)) for arg in args), option)


for _op in "add", "sub", "mul", "truediv":
    setattr(Node, f"__{_op}__", lambda a, b, op=_op: apply(op, a, b))
    setattr(Node, f"__r{_op}__", lambda a, b, op=_op: apply(op, b, a))

_LENGTH = apply("length")
_NAMES = {
    **{op: partial(apply, op) for op in FUNCTIONS},
    **{op: lambda *args, op=op: apply(op, *args[:-1], option=args[-1]) for op in WITH_OPTION},
    "n": _LENGTH,
    "mean": lambda a: apply("sum", a) / _LENGTH,
    "inf": float("inf"),
}
_compiled = cache(lambda text: compile(text, text, "eval"))


def parse(text: str, **operands: object) -> Node:
    return eval(_compiled(text), _NAMES | operands)


def in_order(root: Node) -> list[Node]:
    """Each node once, after its operands."""
    seen: set[Node] = set()

    def visit(at: Node) -> Iterator[Node]:
        if at not in seen:
            seen.add(at)
            for arg in at.args:
                yield from visit(arg)
            yield at

    return list(visit(root))
