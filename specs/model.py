"""A model, as far as specs go: named nodes, some of which repeat."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from formalera.specs.definition import Definition


@dataclass(frozen=True, slots=True)
class Node:
    path: str  # `[*]` stands for the number of a layer.
    define: Callable[[], Definition]
    layers: range = range(0)  # The layers that have this node.


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    version: str  # Of these definitions. What a published version means never changes.
    nodes: tuple[Node, ...]

    @property
    def by_id(self) -> Mapping[str, Node]:
        return {f"{self.name}@{self.version}:{node.path}": node for node in self.nodes}
