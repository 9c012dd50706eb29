"""What the layers share, and how they become the nodes of a model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from typing import ParamSpec

from formalera.specs.language import Definition, Expr, Index, Node

P = ParamSpec("P")
Activation = Callable[[Expr], Expr]
Line = tuple[str, Callable[[], Definition], str]  # A node's name, definition and flow.


def layer(define: Callable[P, Definition]) -> Callable[P, Callable[[], Definition]]:
    """Puts off the definition until its node is used, so that a model costs nothing to import."""

    @functools.wraps(define)
    def later(*args: P.args, **kwargs: P.kwargs) -> Callable[[], Definition]:
        return functools.partial(define, *args, **kwargs)

    return later


def indices(*shape: Expr | int) -> tuple[Index, ...]:
    """A token, a head if there are heads, and a column."""
    return tuple(map(Index, ("t", "i") if len(shape) == 2 else ("t", "n", "i"), shape))


def repeated(prefix: str, layers: Collection[int], lines: Iterable[Line]) -> list[Node]:
    """The nodes `layers[*].<prefix><name>`, if there are any such layers. One named `decode` is optional."""
    return [
        Node(f"layers[*].{prefix}{name}", define, flow, tuple(layers), optional=name == "decode")
        for name, define, flow in (lines if layers else ())
    ]
