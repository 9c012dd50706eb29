"""A tuner keeps its choice under a key, so a later launch with that key has the same config and no trials."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, Sort, Term, all_of, equal
from formalera.domains.terms.core import lift
from formalera.domains.terms.logic import truth
from formalera.engine.ir.plan import Argument, KernelLaunch


def _same(a: Argument, b: Argument) -> Term:
    """When they are one key of a dictionary. FALSE if that is not known, which leaves every config open."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return all_of(map(_same, a, b)) if len(a) == len(b) else FALSE
    if not (isinstance(a, Term) or isinstance(b, Term)):
        return truth(a == b)
    sides = [lift(x) for x in (a, b) if type(x) is int or (isinstance(x, Term) and x.sort is Sort.INT)]
    return TRUE if a is b else equal(*sides) if len(sides) == 2 else FALSE


def may_share_key(a: KernelLaunch, b: KernelLaunch) -> bool:
    return bool(b.key) and _same(b.key, a.key) is not FALSE


def cached_choices(
    facts: Facts, earlier: Sequence[KernelLaunch], launch: KernelLaunch
) -> Iterator[tuple[Facts, int | None]]:
    """Splits the sizes by which earlier launch first had this one's key. None where none did."""
    for position, other in enumerate(earlier if launch.key else ()):
        same = _same(launch.key, other.key)
        if facts.proves(same):
            yield facts, position
            return
        if same is not FALSE and not facts.assume(same).is_empty():
            yield facts.assume(same), position
            facts = facts.assume(~same)
    yield facts, None
