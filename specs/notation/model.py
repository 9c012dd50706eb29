"""A model is a straight-line program over named values. Each node is one line of it, and most repeat in layers."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice

from formalera.specs.notation.definition import Definition
from formalera.specs.notation.errors import SpecError, listed

_PATH = re.compile(r"(\w+\[\*\]\.)?\w+(\.\w+)*")
_FLOW = re.compile(r" *(\w+( *, *\w+)*)? *-> *\w+( *, *\w+)* *")


def _callers() -> tuple[tuple[str, int], ...]:
    return tuple((frame.f_code.co_filename, line) for frame, line in islice(traceback.walk_stack(sys._getframe()), 8))


@dataclass(frozen=True, eq=False)
class Node:
    """`flow`, as in "x, update -> x", names the values that the first inputs read and the first outputs become.

    The other inputs, such as weights and caches, and the other outputs are the node's own.
    """

    path: str  # `[*]` stands for the number of a layer.
    define: Callable[[], Definition]
    flow: str
    layers: Collection[int] = ()  # The layers that have this node.
    optional: bool = False  # Another way to compute the same value, so no step of the program.
    # Innermost first. It is defined later, when its own line is no longer on the stack.
    made_at: tuple[tuple[str, int], ...] = field(default_factory=_callers, init=False, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.path, str) and _PATH.fullmatch(self.path)):
            raise SpecError(f"{self.path!r} is not the path of a node, such as 'head' or 'layers[*].mlp.up'")
        if not (isinstance(self.flow, str) and _FLOW.fullmatch(self.flow)):
            raise SpecError(f"the flow of {self.path} is {self.flow!r}, not of the form 'a, b -> c'")
        for name in (name for name in self.writes if self.writes.count(name) > 1):
            raise SpecError(f"the flow of {self.path} writes {name} twice")
        if not isinstance(self.layers, Collection) or not all(isinstance(layer, int) for layer in self.layers):
            raise SpecError(f"the layers of {self.path} are not numbers, as in range(32) or [0, 2]")
        if bool(self.layers) != ("[*]" in self.path):
            raise SpecError(f"{self.path} needs both `[*]` in its path and some layers, or neither")
        if not callable(self.define):
            raise SpecError(f"{self.path} needs a function that returns its Definition: pass it without calling it")

    @cached_property
    def definition(self) -> Definition:
        definition = self.define()
        if not isinstance(definition, Definition):
            raise SpecError(
                f"the function of {self.path} does not return a Definition: end it with `return Definition([x], [y])`, "
                "or call a layer, as in layers.add(T, 64)"
            )
        if len(self.reads) > len(definition.inputs) or len(self.writes) > len(definition.outputs):
            raise SpecError(f"the flow of {self.path}, {self.flow!r}, names more tensors than its definition has")
        return definition

    @property
    def reads(self) -> list[str]:
        return re.findall(r"\w+", self.flow.partition("->")[0])

    @property
    def writes(self) -> list[str]:
        return re.findall(r"\w+", self.flow.partition("->")[2])


@dataclass(frozen=True, slots=True)
class Step:
    """One run of a node."""

    node: Node
    layer: int | None


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    version: str  # Of these definitions. What a published version means never changes.
    nodes: Sequence[Node]  # In the order in which they run.

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", listed(self.nodes, "a model's nodes", "Model(name, version, [node])"))
        for other in (other for other in self.nodes if not isinstance(other, Node)):
            raise SpecError(
                f"a model's nodes include a {type(other).__name__}: write Node(path, function, flow) for each, "
                "and * before a list of them"
            )
        paths = [node.path for node in self.nodes]
        for path in (path for path in paths if paths.count(path) > 1):
            raise SpecError(f"two nodes have the path {path}")
        if not paths:
            raise SpecError("a model needs a node")

    @property
    def id(self) -> str:
        return f"{self.name}@{self.version}"

    def steps(self) -> Iterator[Step]:
        """The program, with its layers written out."""
        for repeats, group in groupby((node for node in self.nodes if not node.optional), lambda n: bool(n.layers)):
            nodes = list(group)
            layers = sorted({layer for node in nodes for layer in node.layers})
            yield from (Step(node, layer) for layer in layers for node in nodes if layer in node.layers)
            yield from () if repeats else (Step(node, None) for node in nodes)
