"""A model's steps as a graph, and the runs of adjacent nodes that one kernel may implement."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import networkx

from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.model import Model, Node, Step


@dataclass(frozen=True, slots=True)
class Edge:
    """A tensor that flows between steps. An input of the model has no source."""

    name: str
    source: Step | None = None


@cache
def graph(model: Model) -> networkx.DiGraph:
    """Each step points to the values that it writes, and each value to the steps that read it.

    A step's attribute `reads` has its values in order, and `number` its place in the program.
    """
    flow, latest = networkx.DiGraph(), dict[str, Edge]()
    for number, step in enumerate(model.steps()):
        reads = [latest.setdefault(name, Edge(name)) for name in step.node.reads]
        flow.add_node(step, reads=reads, number=number)
        flow.add_edges_from((value, step) for value in reads)
        latest.update({name: Edge(name, step) for name in step.node.writes})
        flow.add_edges_from((step, latest[name]) for name in step.node.writes)
    return flow


@dataclass(frozen=True, slots=True)
class Wiring:
    """How some steps pass values among themselves. Steps are numbered from 0, and so are a step's outputs."""

    sources: tuple[tuple[tuple[int, int] | str, ...], ...]  # For each read: (step, output), or an outer value's name.
    hidden: frozenset[tuple[int, int]]  # The outputs that only these steps read.


def runs(model: Model, nodes: Sequence[Node]) -> tuple[Wiring, list[tuple[Step, ...]]]:
    """Where the nodes run in this order, connected, with nothing else needed in between; and how they are wired."""
    for node in (node for node in nodes if node.optional):
        raise SpecError(f"{node.path} is optional, so it has no neighbours to be fused with")
    flow = graph(model)
    found = [(_wiring(flow, steps), steps) for steps in _in_order(model, nodes) if _is_adjacent(flow, steps)]
    if not found:
        raise SpecError(f"{' and '.join(node.path for node in nodes)} are not adjacent, in that order, in {model.id}")
    return found[0][0], [steps for wiring, steps in found if wiring == found[0][0]]


def _in_order(model: Model, nodes: Sequence[Node]) -> Iterator[tuple[Step, ...]]:
    """From each run of the first node, the next run of each other one in turn."""
    program = [part for part in graph(model) if isinstance(part, Step)]
    for start in (number for number, step in enumerate(program) if step.node is nodes[0]):
        rest = iter(program[start:])
        steps = [next((step for step in rest if step.node is node), None) for node in nodes]
        if all(steps):
            yield tuple(filter(None, steps))


def _is_adjacent(flow: networkx.DiGraph, steps: Sequence[Step]) -> bool:
    own = {*steps, *(value for step in steps for value in flow.successors(step))}
    outer = {value for step in steps for value in flow.predecessors(step)} - own
    if not networkx.is_weakly_connected(flow.subgraph(own | outer)):
        return False
    # No value may leave the run and come back. It could only do so through a step that is before the last.
    last = flow.nodes[steps[-1]]["number"]
    before = networkx.subgraph_view(flow, filter_node=lambda part: flow.nodes[part].get("number", last) <= last)
    return all(outer.isdisjoint(layer) for layer in networkx.bfs_layers(before, list(steps)))


def _wiring(flow: networkx.DiGraph, steps: Sequence[Step]) -> Wiring:
    places = {Edge(name, step): (s, o) for s, step in enumerate(steps) for o, name in enumerate(step.node.writes)}
    names: dict[Edge, str] = {}
    for value in (value for step in steps for value in flow.nodes[step]["reads"] if value not in places):
        taken = sum(other.name == value.name for other in names)
        names.setdefault(value, f"{value.name}_{taken + 1}" if taken else value.name)
    sources = tuple(tuple(places.get(v) or names[v] for v in flow.nodes[step]["reads"]) for step in steps)
    return Wiring(sources, frozenset(place for value, place in places.items() if _hides(flow, steps, value)))


def _hides(flow: networkx.DiGraph, steps: Sequence[Step], value: Edge) -> bool:
    return bool(flow.out_degree(value)) and set(flow[value]) <= set(steps)


def chainable(model: Model, claimed: Iterable[tuple[Step, ...]]) -> set[tuple[Step, ...]]:
    """Without the runs that read a value which is computed, but only inside runs that do not return it."""
    flow, every = graph(model), set(claimed)
    placed = [(run, step) for run in every for step in run if step in flow]  # An optional node has no place.
    made = [(run, value) for run, step in placed for value in flow.successors(step)]
    lost = {value for _, value in made} - {value for run, value in made if not _hides(flow, run, value)}
    return every - {run for run, step in placed for v in flow.predecessors(step) if v in lost and v.source not in run}
