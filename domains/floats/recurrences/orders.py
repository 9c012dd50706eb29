"""Rankings and positions in floats. At a near tie either point may win, if its key is as good as the reference's."""

from __future__ import annotations

from dataclasses import replace

from formalera.domains.floats.proof import Stability, stability
from formalera.domains.floats.setting import Setting
from formalera.domains.floats.terms import over_the_reals
from formalera.domains.normal.equality.comparison import LemmaProver
from formalera.domains.polyhedra import Facts
from formalera.domains.rules.orders import Orders
from formalera.domains.rules.positions import INDEXING, PICKING
from formalera.domains.terms import Term, TermOp
from formalera.domains.terms.core import subterms


def with_picks_read(facts: Facts, kernel: Term, lemmas: LemmaProver) -> Term:
    """These rules ask nothing of the values but which are equal, so they hold of rounded ones."""
    is_picked = any(TermOp.MAX_OVER in read.ops for read in subterms(kernel, TermOp.READ))
    return lemmas.rewritten(PICKING, facts, facts.simplify(kernel), INDEXING) if is_picked else kernel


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
