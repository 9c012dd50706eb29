"""Proves from a node's spec that a sequence may be taken in parts. With f its outputs, and s the state that it leaves:

    causal    f(a ++ b)[:len(a)] = f(a)
    resumes   f(a ++ b)[len(a):] = f(b, starting from s(a)), and both leave the same state
    ends      f(a)[-1] = g(the last token of some inputs, and all of the others), for another node g

Each holds over the reals, wherever the longer run has a value.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from formalera.domains.normal.equality.comparison import Comparison
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import ONE, Term, TermOp, reals, scans, substitute, var, within_box
from formalera.domains.terms.core import rebind, rebuild, rewritten, unbind
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.specs.notation.model import Node

_FIRST, _REST = var("first tokens"), var("further tokens")  # No spec can have these names.


@cache
def spec_of(node: Node) -> Spec:
    return node.definition.spec(node.path)


def token_axis(sizes: Sequence[Term], token: Term | None) -> int | None:
    moving = [dim for dim, size in enumerate(sizes) if token in size.free]
    return moving[0] if len(moving) == 1 and sizes[moving[0]] is token else None


@cache
def states_of(node: Node) -> dict[int, int]:
    """For each input that is a state, the output that replaces it: both are the node's own, and of one fixed type."""
    spec, found = spec_of(node), dict[int, int]()
    for position, output in reversed([*enumerate(spec.outputs)][len(node.writes) :]):
        own = [*enumerate(spec.signature.tensors)][len(node.reads) :]
        alike = [n for n, tensor in own if (tensor.dtype, tensor.sizes) == (output.dtype, output.sizes)]
        if output.dtype.is_float and not any(size.free for size in output.sizes):
            found.update(dict.fromkeys([n for n in alike if n not in found][-1:], position))
    return found


def history_of(node: Node, other: Node) -> list[int] | None:
    """If `other` has the shapes of a way to compute the node's last token: the inputs that it takes in full."""
    ours, theirs = spec_of(node), spec_of(other)
    if not (_is_over_tokens(node) and len(theirs.signature.sizes) == 1 and other.writes == node.writes):
        return None
    (token,), (length,) = ours.signature.sizes, theirs.signature.sizes

    def types(spec: Spec, sizes: Mapping[Term, Term]) -> list[object]:
        tensors = (*spec.signature.tensors, None, *spec.outputs)
        return [t and (t.dtype, [substitute(size, sizes) for size in t.sizes]) for t in tensors]

    one, full, given = types(ours, {token: ONE}), types(ours, {token: length}), types(theirs, {})
    if len(given) != len(one) or len(ours.outputs) > len(node.writes):
        return None
    history = [n for n in range(len(node.reads)) if given[n] == full[n]]
    return history if history and all(given[n] == one[n] for n in range(len(one)) if n not in history) else None


def _is_over_tokens(node: Node) -> bool:
    """Whether its one size is a dimension of each value that flows, and shapes nothing else."""
    spec = spec_of(node)
    inputs, reads, writes = spec.signature.tensors, len(node.reads), len(node.writes)
    if len(spec.signature.sizes) != 1:
        return False
    given, made = [tensor.sizes for tensor in inputs], [output.sizes for output in spec.outputs]
    flowing, own = given[:reads] + made[:writes], given[reads:] + made[writes:]
    has_tokens = all(token_axis(shape, spec.signature.sizes[0]) is not None for shape in flowing)
    is_fixed = not any(t.contents and t.contents.least.free | t.contents.greatest.free for t in inputs)
    return has_tokens and is_fixed and not any(size.free for shape in own for size in shape)


def _equal(facts: Facts, shorter: Term, longer: Term) -> bool:
    """Two scans are taken to be equal only if they are one term."""
    shorter, longer = facts.simplify(shorter), facts.simplify(longer)
    if shorter is longer or TermOp.SCAN in shorter.ops | longer.ops:
        return shorter is longer
    comparison = Comparison(facts, shorter, longer)
    return not comparison.open_cases() and not any(comparison.assumptions())


def _parts(spec: Spec, output: SpecOutput, tokens: Term) -> Facts:
    """For an element of the output on that many tokens."""
    (token,) = spec.signature.sizes
    inside = within_box(output.indices, [substitute(size, {token: tokens}) for size in output.sizes])
    return Facts.of((_FIRST >= 1) & (_REST >= 1) & substitute(spec.signature.domain, {token: _FIRST + _REST}) & inside)


def _later(indices: Sequence[Term], axis: int | None, tokens: Term) -> list[Term]:
    return [index + tokens if dim == axis else index for dim, index in enumerate(indices)]


def _at(output: SpecOutput, indices: Sequence[Term], sizes: Mapping[Term, Term]) -> Term:
    return substitute(output.formula, {**sizes, **dict(zip(output.indices, indices, strict=True))})


def _reading(formula: Term, spec: Spec, element: Callable[[int, Term], Term]) -> Term:
    names = [tensor.name for tensor in spec.signature.tensors]
    return rewritten(formula, TermOp.READ, lambda read: element(names.index(read.name), read))


def _restarted(facts: Facts, formula: Term, steps: Term) -> Term:
    """With each scan that goes past `steps` started again from there.

    If s(c + 1) = F(c, s(c)), r(0) = s(a) and r(c + 1) = F(a + c, r(c)), then s(a + n) = r(n) for a, n >= 0, by
    induction on n.
    """

    def restart(state: Term) -> Term:
        scan, count, *indices = state.args
        if not facts.proves((steps >= 0) & (count >= steps)):
            return state
        (counter, *own), where, body = unbind(scan, state.free | facts.free)

        def of_this_scan(previous: Term) -> Term:  # Its first argument names the scan, and counts nothing.
            return scans.previous(counter, previous.args[1:]) if previous.args[0] is counter + steps else previous

        step = rewritten(substitute(body.args[1], {counter: counter + steps}), TermOp.PREVIOUS, of_this_scan)
        again = rebind(scan, (counter, *own), where, rebuild(body, [scans.state(scan, steps, own), step]))
        return scans.state(again, count - steps, indices)

    return rewritten(formula, TermOp.STATE, restart)


@cache
def is_causal(node: Node) -> bool:
    if not _is_over_tokens(node):
        return False
    spec = spec_of(node)
    (token,) = spec.signature.sizes
    return all(
        _equal(_parts(spec, y, _FIRST), *(_at(y, y.indices, {token: n}) for n in (_FIRST, _FIRST + _REST)))
        for y in spec.outputs[: len(node.writes)]
    )


@cache
def resumes(node: Node) -> bool:
    if not _is_over_tokens(node):
        return False
    spec, states = spec_of(node), states_of(node)
    (token,) = spec.signature.sizes

    def after_first(position: int, read: Term) -> Term:
        if position in states:
            return _at(spec.outputs[states[position]], read.args, {token: _FIRST})
        axis = token_axis(spec.signature.tensors[position].sizes, token)
        return reals.read(read.name, _later(read.args, axis, _FIRST), read.sort)

    def holds(y: SpecOutput) -> bool:
        facts, shorter = _parts(spec, y, _REST), _reading(_at(y, y.indices, {token: _REST}), spec, after_first)
        longer = _at(y, _later(y.indices, token_axis(y.sizes, token), _FIRST), {token: _FIRST + _REST})
        return _equal(facts, shorter, _restarted(facts, longer, _FIRST))

    return all(holds(y) for n, y in enumerate(spec.outputs) if n < len(node.writes) or n in states.values())


@cache
def ends(node: Node, other: Node) -> bool:
    if (history := history_of(node, other)) is None:
        return False
    ours, theirs = spec_of(node), spec_of(other)
    (token,), (length,), tensors = ours.signature.sizes, theirs.signature.sizes, ours.signature.tensors

    def of_node(position: int, read: Term) -> Term:
        axis = None if position in history else token_axis(tensors[position].sizes, token)
        return reals.read(tensors[position].name, _later(read.args, axis, _FIRST - 1), read.sort)

    def holds(y: SpecOutput, last: SpecOutput) -> bool:
        facts = Facts.of(substitute(ours.signature.domain, {token: _FIRST}) & within_box(last.indices, last.sizes))
        longer = _at(y, _later(last.indices, token_axis(y.sizes, token), _FIRST - 1), {token: _FIRST})
        return _equal(facts, _reading(_at(last, last.indices, {length: _FIRST}), theirs, of_node), longer)

    same_ranges = [t.contents for t in tensors] == [t.contents for t in theirs.signature.tensors]
    return same_ranges and all(map(holds, ours.outputs, theirs.outputs))
