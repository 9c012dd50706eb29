"""What the reference computes, stage by stage, and the claims of the kernel on that.

The reference is evaluated first, and records each stage. Where intervals leave a doubt about one of its values, it
records that too: the envelope then leaves out the inputs on which the doubt comes true. The kernel is evaluated by the
same rules, and at each such point must find a record, or it stops.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, permutations, takewhile
from typing import NamedTuple

from formalera.domains.core.dtypes import DType
from formalera.domains.core.limits import LIMITS
from formalera.domains.floats.bounds import ErrorBound, plus
from formalera.domains.floats.dominance import Dominance, Excess
from formalera.domains.floats.names import Names, abstracted, instance, symbol
from formalera.domains.normal.reductions.reindex import Reduction, without_pinned
from formalera.domains.polyhedra import Facts, solve
from formalera.domains.terms import ZERO, Term, TermOp, all_of, equal, reals, substitute
from formalera.domains.terms.core import fresh, is_size
from formalera.domains.terms.logic import exists

# The guard of a value that is compared or chosen from. An infinity there may leave no trace in the result.
IN_CHOICE = reals.read("|choice|", ())


class StageBound(NamedTuple):
    """The reference's bounds on the error of a named value, over its parameters."""

    error: Term
    slack: Term


class Premise(NamedTuple):
    """A limit on a named value, at the elements that the reference computes."""

    where: Term
    indices: tuple[Term, ...]
    limit: float
    guards: frozenset[Term]  # The tests of floats under which it computes them.


def staged(name: Term, is_coarse: bool, variant: int = 0) -> Term:
    """The reference may come by one value in several ways. Each has an error of its own."""
    return (
        reals.read(name.name + " coarse" * is_coarse + " again" * variant, name.args) if is_coarse or variant else name
    )


class Matched(NamedTuple):
    ratio: float
    error: Term  # The symbols that now stand for the value's error.
    slack: Term
    stage: Term  # The name, as that stage has it.


@dataclass
class Ledger:
    names: Names
    dominance: Dominance
    stages: defaultdict[str, list[StageBound]] = field(default_factory=lambda: defaultdict(list))
    premises: defaultdict[tuple[str, str], list[Premise]] = field(default_factory=lambda: defaultdict(list))
    # Sums that come to a single product, or to 0, have no name. By that value, the bounds on them.
    collapsed: defaultdict[Term, list[ErrorBound]] = field(default_factory=lambda: defaultdict(list))
    underflows: dict[str, float] = field(default_factory=dict)  # By a value's name, the most that underflow costs it.
    reads: defaultdict[str, dict[Term, None]] = field(default_factory=lambda: defaultdict(dict))  # By tensor.
    formats: set[DType] = field(default_factory=set)  # The narrow ones that it rounds to.
    tests: set[frozenset[str]] = field(default_factory=set)  # For each comparison of floats, the tensors that it reads.
    guards: frozenset[Term] = frozenset()  # The tests of floats around what is being evaluated.
    guarded_uses: int = 0  # Of premises that hold only under such tests.
    decay: float = 0.0  # If it multiplies exponentials along a set: at least 1, and the magnitude of each exponent.
    marks: set[Hashable] = field(default_factory=set)  # Anything else that the reference does.

    def record(self, facts: Facts, name: Term, is_coarse: bool, error: Term, slack: Term) -> Matched:
        """The symbols for a stage of the reference."""
        stage = StageBound(*(abstracted(term, list(name.args), extend=False) for term in (error, slack)))
        for variant in count():
            known = self.stages[(own := staged(name, is_coarse, variant)).name]
            if not known or stage in known or self._are_alike(facts, error, instance(known[0].error, name.args)):
                break
        if stage not in known:
            known.append(stage)
        symbols = Matched(1.0, symbol("error", own), ZERO if slack is ZERO else symbol("slack", own), own)
        self.dominance.definitions.setdefault(symbols.error.name, stage.error)
        if slack is not ZERO:
            self.dominance.definitions.setdefault(symbols.slack.name, stage.slack)
        return symbols

    def _are_alike(self, facts: Facts, a: Term, b: Term) -> bool:
        return not any(isinstance(self.dominance.ratio(facts, *pair), Excess) for pair in ((a, b), (b, a)))

    def _variants(self, name: Term, is_coarse: bool) -> list[Term]:
        return [*takewhile(lambda own: own.name in self.stages, (staged(name, is_coarse, k) for k in count()))]

    def has_stage(self, name: Term) -> bool:
        return any(self._variants(name, is_coarse) for is_coarse in (False, True))

    def match(self, facts: Facts, name: Term, error: Term) -> Matched | Excess | None:
        """None if the reference has no such value. A stage that is no worse than the kernel's is tried first."""
        excess = None
        for is_coarse in (False, True):
            stages = [(own, stage) for own in self._variants(name, is_coarse) for stage in self.stages[own.name]]
            if stages and stages[0][0] is not stages[-1][0]:
                stages.sort(key=lambda pair: not self._are_alike(facts, error, instance(pair[1].error, name.args)))
            for own, stage in stages:
                theirs, slack = (instance(term, name.args) for term in stage)
                if not isinstance(found := self.dominance.ratio(facts, error, theirs), Excess):
                    return Matched(found, symbol("error", own), ZERO, own)
                found = found if slack is ZERO else self.dominance.ratio(facts, error, plus(theirs, slack))
                if not isinstance(found, Excess):
                    return Matched(found, plus(symbol("error", own), symbol("slack", own)), ZERO, own)
                excess = found
        return excess

    def same_read(self, facts: Facts, read: Term) -> Term:
        """The reference's way to write an element, if it reads this one outside any reduction."""
        known = self.reads[read.name]
        for other in () if read in known or any(v.name[0] == "'" for v in read.free) else known:
            gaps = [a - b for a, b in zip(read.args, other.args, strict=True) if a is not b]
            is_apart = any(gap.op is TermOp.CONST for gap in gaps) or any(v.name[0] == "'" for v in other.free)
            if not is_apart and facts.proves(all_of(equal(gap, 0) for gap in gaps)):
                return other
        return read

    def assume(self, kind: str, facts: Facts, name: Term, limit: float) -> None:
        guards = self.guards if kind == "large" else self.guards - {IN_CHOICE}
        self.guarded_uses += bool(guards)
        self.premises[kind, name.name.strip("|")].append(Premise(facts.condition, name.args, limit, guards))

    def assumed(self, kind: str, facts: Facts, name: Term) -> Iterator[float]:
        """The limits on this very element. One that the reference masks off has none."""
        for premise in self.premises.get((kind, name.name.strip("|")), ()):
            if premise.guards <= self.guards and _includes(facts, premise.where, premise.indices, name.args):
                self.guarded_uses += bool(premise.guards)
                yield premise.limit


def _includes(facts: Facts, where: Term, indices: Sequence[Term], wanted: Sequence[Term]) -> bool:
    if tuple(indices) == tuple(wanted) and facts.proves(where):
        return True
    own = sorted({v for term in (where, *indices) for v in term.free if not is_size(v)}, key=lambda v: v.name)
    taken = facts.free.union(own, *(index.free for index in wanted))
    return is_among(facts, own, where, indices, wanted, taken)


def is_among(
    facts: Facts,
    variables: Sequence[Term],
    where: Term,
    indices: Sequence[Term],
    wanted: Sequence[Term],
    taken: frozenset[Term],
) -> bool:
    """Whether `indices` are `wanted` at some point of the set."""
    # Mostly the point is plain: each variable is one of those that the wanted indices have.
    present = sorted({v for goal in wanted for v in goal.free if not is_size(v)}, key=lambda v: v.name)
    for chosen in islice(permutations(present, len(variables)), LIMITS.index_orders):
        names = dict(zip(variables, chosen, strict=True))
        if [substitute(index, names) for index in indices] == [*wanted] and facts.proves(substitute(where, names)):
            return True
    names = dict(zip(variables, fresh(len(variables), taken), strict=True))
    equations = all_of(equal(substitute(index, names), goal) for index, goal in zip(indices, wanted, strict=True))
    r = without_pinned(Reduction(tuple(names.values()), substitute(where, names) & equations, ZERO))
    if r.variables and len(indices):
        moved = [substitute(index, names) for index in indices]
        if facts.proves(exists(r.variables, r.where)):
            return True
        solution = solve(facts, tuple(names.values()), substitute(where, names), moved, wanted)
        return facts.proves(facts.simplify(exists(solution.leftover, solution.where)))
    return facts.proves(facts.simplify(exists(r.variables, r.where)))
