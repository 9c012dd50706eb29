"""Rankings and positions in floats. At a near tie either point may win, if its key is as good as the reference's."""

from __future__ import annotations

from dataclasses import replace

from formalera.domains.floats.hazards import Hazard, Unproved
from formalera.domains.floats.proof import Stability, stability
from formalera.domains.floats.setting import Setting
from formalera.domains.floats.terms import over_the_reals
from formalera.domains.normal.equality.comparison import LemmaProver
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.orders import Orders
from formalera.domains.rules.positions import INDEXING, PICKING
from formalera.domains.terms import Sort, Term, TermOp
from formalera.domains.terms.core import subterms


def with_picks_read(facts: Facts, kernel: Term, lemmas: LemmaProver) -> Term:
    """These rules ask nothing of the values but which are equal, so they hold of rounded ones."""
    is_picked = any(TermOp.MAX_OVER in read.ops for read in subterms(kernel, TermOp.READ))
    return lemmas.rewritten(PICKING, facts, facts.simplify(kernel), INDEXING) if is_picked else kernel


def check_integer_keys(facts: Facts, kernel: Term, reference: Term) -> None:
    """Integers have no near ties: torch compares them exactly. Raises Unproved if a cast may make two of them equal."""
    is_choice = not reference.ops.isdisjoint((TermOp.PLACE, TermOp.COMPARE))
    for key in (t.args[1] for t in subterms(kernel, TermOp.MAX_OVER, TermOp.RANKING)) if is_choice else ():
        if all(read.sort is Sort.INT for read in subterms(key, TermOp.READ)):
            for cast in (t for t in subterms(key, TermOp.FLOAT) if t.args[0].sort is Sort.INT and TermOp.READ in t.ops):
                span, dtype = facts.box.bounds(cast.args[0]), cast.operation.dtype
                if max(-span.lo, span.hi) > 1 << dtype.precision:
                    reason = f"integers are compared in {dtype}, which may not hold them"
                    raise Unproved(Hazard.FORMAT, reason, cast.operation.location)


def stability_of_ranked(
    facts: Facts, kernel: Term, reference: Term, setting: Setting, lemmas: LemmaProver
) -> Stability:
    """The two are compared under the kernel's order, and so are their keys."""
    ranges = {name: tensor.span.largest for name, tensor in setting.inputs.items()}
    orders = Orders(facts, lemmas, {}, ranges, over_the_reals)
    reference, kernel = orders.of_spec(reference), orders.of_kernel(facts.simplify(kernel))
    ranked = [*orders.keys]
    tried: dict[tuple[Term, Term], Stability] = {}
    for top in ("first", "kept", "of those taken"):
        if (pair := (orders.of_kernel(kernel, top), orders.of_kernel(reference, top))) not in tried:
            result = tried[pair] = stability(facts, *pair, setting)
            if not result.stopped:
                break
    else:
        return next(iter(tried.values()))
    for keys in ranked:
        own = stability(*keys, replace(setting, output=setting.working, tolerance=None))
        if own.stopped:
            return replace(own, where=facts.condition)
        result = replace(
            result, factor=max(result.factor, own.factor), assumptions=result.assumptions | own.assumptions
        )
    return result
