"""Reachability in a directed graph."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

N = TypeVar("N")
M = TypeVar("M")


def successors(edges: Iterable[tuple[N, M]]) -> dict[N, list[M]]:
    found: dict[N, list[M]] = {}
    for source, target in edges:
        found.setdefault(source, []).append(target)
    return found


def reachable(starts: Iterable[N], graph: Mapping[N, Iterable[N]]) -> set[N]:
    """The starts, and every node that a path leads to from one."""
    found, pending = set[N](), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += graph.get(node, ())
    return found
