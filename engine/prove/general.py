"""One analysis for several whose programs differ only in numbers, as those of `BLOCK = next_power_of_2(N)` do.

This is anti-unification. Where the members differ in a tile's extent or an integer literal, the general program has
a term over new variables. Each member has values of these that turn the general program into its own, and under which
its facts imply the general facts. So whatever is proved of the general analysis holds of every member.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from fractions import Fraction
from typing import Any, NamedTuple, get_args

from formalera.domains.core.primitives import (
    Block,
    Carried,
    Combiner,
    Merge,
    Op,
    Primitive,
    Register,
    Routine,
    Statement,
)
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, TermOp, all_of, const, substitute, var
from formalera.domains.terms.logic import conjuncts
from formalera.domains.terms.polynomials import constant_part
from formalera.engine.interpret.analysis import Analysis
from formalera.engine.interpret.memory import KnownWrite
from formalera.engine.ir.plan import Compute
from formalera.engine.prove.driver import memory_after

Column = tuple[int, ...]  # What one number is in each member.
_EXTENT, _LITERAL, _COUNT = "extent", "literal", "count"
_NODES = (Register, Combiner, Merge, Carried, *get_args(Statement))
_PARTS = {kind: [part.name for part in fields(kind) if part.init] for kind in _NODES}


class _Outline(NamedTuple):
    """An analysis without its numbers, and those in the order of the text."""

    key: Hashable
    numbers: tuple[tuple[str, int], ...]


def _mapped(program: Block | None, number: Callable[[str, int], Any], make: Callable[..., Any]) -> Any:
    """Builds the program anew by `make(class, *parts)`, with `number` applied to each that may vary.

    An extent of 1 may not, since it broadcasts. So two tiles that match in every member match in general.
    """
    done: dict[object, Any] = {}

    def visit(node: Any) -> Any:
        kind = type(node)
        if kind is Routine:
            return make(kind, node.name, number(_COUNT, node.products), node.flushes)
        if isinstance(node, tuple):
            return tuple(map(visit, node)) if kind is tuple else make(kind, *map(visit, node))
        if not (names := _PARTS.get(kind)):
            return node
        if node not in done:
            done[node] = build(node, names)
        return done[node]

    def build(node: Any, names: Sequence[str]) -> Any:
        if isinstance(node, Register):
            return make(
                Register, node.number, node.dtype, tuple(n if n == 1 else number(_EXTENT, n) for n in node.shape)
            )
        if isinstance(node, Op) and node.primitive is Primitive.LITERAL and node.out.dtype.is_integer:
            value = number(_LITERAL, int(node.attribute))
            primitive = Primitive.SCALAR if isinstance(value, Term) else Primitive.LITERAL
            return make(Op, primitive, visit(node.result), (), value, node.location)
        return make(type(node), *(visit(getattr(node, name)) for name in names))

    return visit(program)


def _outline(analysis: Analysis) -> _Outline:
    """The key has all that the checks of outputs read, but for the facts and the signature."""
    numbers: list[tuple[str, int]] = []

    def make(kind: type, *parts: Any) -> Hashable:
        return kind, *(repr(part) if type(part) is float else part for part in parts)  # 0.0 is not -0.0.

    plan, stages = analysis.plan, analysis.stages
    programs = tuple(_mapped(stage.program, lambda *pair: numbers.append(pair), make) for stage in stages)
    steps = tuple(s.step if isinstance(s.step, Compute) else s.variant and s.variant.grid for s in stages)
    tensors = tuple(analysis.memory.buffers.values()), plan.outputs, plan.observed, plan.given
    return _Outline((programs, steps, tensors, plan.circumstances.may_narrow), tuple(numbers))


def _is_plain(analysis: Analysis) -> bool:
    """Whether its memory is just what its steps write. A tuner's trial runs, for one, leave more."""
    layers = (layer for layers in analysis.memory.layers.values() for layer in layers)
    return not (analysis.stopped or analysis.plan.halt) and all(isinstance(layer, KnownWrite) for layer in layers)


class Alike(NamedTuple):
    analyses: tuple[Analysis, ...]
    numbers: tuple[Term | int, ...]  # Of the general programs, in the order of the text.
    variables: Mapping[Term, Column]

    def values_in(self, member: Analysis) -> dict[Term, Term]:
        position = self.analyses.index(member)
        return {variable: const(column[position]) for variable, column in self.variables.items()}


def alike(analyses: Iterable[Analysis]) -> Iterator[Alike]:
    """The groups of two or more. The analyses have one signature and one spec."""
    groups: dict[Hashable, dict[Analysis, Sequence[tuple[str, int]]]] = {}
    for analysis in filter(_is_plain, analyses):
        key, own = _outline(analysis)
        groups.setdefault(key, {})[analysis] = own
    for members in (members for members in groups.values() if len(members) > 1):
        columns = [(pairs[0][0], tuple(n for _, n in pairs)) for pairs in zip(*members.values(), strict=True)]
        terms, variables = _terms(columns)
        # A count of roundings is only a bound, so the greatest serves.
        numbers = (max(column) if role == _COUNT else terms.get(column, column[0]) for role, column in columns)
        yield Alike(tuple(members), tuple(numbers), variables)


def _fitted(column: Column, variables: Mapping[Term, Column]) -> Term | None:
    """`a*B + b` for one of the variables, if that is the number in every member."""
    for variable, values in variables.items():
        (x, y), *_, (far_x, far_y) = sorted(zip(values, column, strict=True))
        slope = (far_y - y) // (far_x - x)
        if all(y + slope * (value - x) == n for value, n in zip(values, column, strict=True)):
            return (variable - x) * slope + y
    return None


def _terms(columns: Iterable[tuple[str, Column]]) -> tuple[dict[Column, Term], dict[Term, Column]]:
    """A term for each column that varies, and the values of their variables. Small extents are named first."""
    terms, variables = dict[Column, Term](), dict[Term, Column]()
    for role, column in sorted(set(columns)):
        if role != _COUNT and len(set(column)) > 1 and column not in terms:
            if (term := _fitted(column, variables)) is None:
                variables[term := var(f"?block{len(variables)}")] = column
            terms[column] = term
    return terms, variables


def _ties(bound: Term, values: Mapping[Term, Term]) -> Iterator[Term]:
    """Guesses at what one member's bound is in general, as `N <= B` for `N <= 64` where B is 64."""
    slack = int(constant_part(bound.args[0])) if bound.op is TermOp.NONNEGATIVE else 0
    for variable, value in values.items():
        for rest in (0, 1, -1) if value.integer > 0 and slack else ():
            ratio = Fraction(slack - rest, value.integer)
            if abs(ratio.numerator * ratio.denominator) in (1, 2, 4):
                yield (bound.args[0] - slack + rest) * ratio.denominator + variable * ratio.numerator >= 0


def _facts(members: Alike) -> Facts:
    """What every member implies, of the parts of their facts and of guesses from those."""
    pairs, variables = [(member.facts, members.values_in(member)) for member in members.analyses], members.variables
    parts = [dict.fromkeys(conjuncts(facts.condition)) for facts, _ in pairs]
    common = [part for part in parts[0] if all(part in own for own in parts)]
    others = [
        (part, values) for own, (_, values) in zip(parts, pairs, strict=True) for part in own if part not in common
    ]
    guesses = dict.fromkeys(guess for part, values in others for guess in (part, *_ties(part, values)))
    ends = pairs[-1], *pairs[:-1]  # Most guesses fail at one end.
    held = [g for g in guesses if all(facts.proves(substitute(g, values)) for facts, values in ends)]
    spans = ((variable >= min(column)) & (variable <= max(column)) for variable, column in variables.items())
    known = Facts.of(all_of([*common, *spans, *(guess for guess in held if guess.free.isdisjoint(variables))]))
    return known.assume(known.gist(all_of(held)))


def general(members: Alike) -> Analysis:
    """For the checks of outputs only. Nothing else may read it, since its tiles have terms as extents."""
    first, numbers = members.analyses[0], iter(members.numbers)
    programs = [_mapped(s.program, lambda *_: next(numbers), lambda kind, *parts: kind(*parts)) for s in first.stages]
    stages = tuple(replace(stage, program=program) for stage, program in zip(first.stages, programs, strict=True))
    analysis = replace(first, facts=_facts(members), stages=stages, results=())
    return replace(analysis, memory=memory_after(analysis, dict(enumerate(programs))))
