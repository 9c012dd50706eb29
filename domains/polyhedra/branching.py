"""The same relaxation as isl's, for Z3. That lists no cases, so it can take the many axioms of computed tensors."""

from __future__ import annotations

from functools import lru_cache

from formalera.domains.core.budget import check_deadline, spend
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra.relaxation import definition
from formalera.domains.terms import FALSE, ONE, TRUE, Sort, Term, TermOp, substitute, var
from formalera.domains.terms.core import bound_variables, node
from formalera.domains.terms.polynomials import monomials
from formalera.domains.theories.axioms import about_one, about_two

_RESOURCES_PER_STEP = 500
_CONNECTIVES = {TermOp.AND: "and", TermOp.OR: "or", TermOp.NOT: "not"}
_RELATIONS = {TermOp.NONNEGATIVE: ">=", TermOp.ZERO: "="}


class _Script:
    """Each monomial, and each condition that is not linear, is a constant of its own."""

    def __init__(self, condition: Term) -> None:
        self._names: dict[Term, str] = {}
        self._pending = [condition]
        assertions = [f"(assert {self._condition(part)})" for part in self._pending]  # It grows as it is read.
        sorts = ((name, "Bool" if term.sort is Sort.BOOL else "Int") for term, name in self._names.items())
        self.text = "".join([*(f"(declare-const {name} {sort})" for name, sort in sorts), *assertions])

    def _name(self, term: Term) -> str:
        if term not in self._names:
            check_deadline()
            if term.op is TermOp.BOUNDED:
                self._pending += [about_one(term), *(about_two(other, term) for other in self._names)]
            self._pending.append(definition(term))
            self._names[term] = f"t{len(self._names)}"
        return self._names[term]

    def _linear(self, form: Term) -> str:
        parts = ((f"{c}" if c >= 0 else f"(- {-c})", m) for m, c in monomials(form).items())
        return f"(+ 0 {' '.join(c if m is ONE else f'(* {c} {self._name(m)})' for c, m in parts)})"

    def _condition(self, term: Term) -> str:
        if term in (TRUE, FALSE):
            return str(term.op)
        if term.op is TermOp.NOT and term.args[0].op is TermOp.EXISTS:
            return f"(not {self._name(term.args[0])})"
        if term.op is TermOp.EXISTS:  # It stands under no negation, so a witness may be named.
            name = self._name(term)
            witness = {v: var(f"?{name}{v.name}") for v in bound_variables(term)}
            return f"(and {name} {self._condition(substitute(term.args[0], witness))})"
        if term.op in _CONNECTIVES:
            return f"({_CONNECTIVES[term.op]} {' '.join(map(self._condition, term.args))})"
        if term.op is TermOp.REMAINDER:
            n, d = term.args[0].args
            return f"(= {self._name(term.args[0])} {self._linear(n - d * node(TermOp.FLOORDIV, Sort.INT, (n, d)))})"
        is_linear = term.op in _RELATIONS and term.args[0].sort is Sort.INT
        return f"({_RELATIONS[term.op]} {self._linear(term.args[0])} 0)" if is_linear else self._name(term)


def refutes(condition: Term) -> bool:
    is_impossible, work = _solved(_Script(condition).text)
    spend(work // _RESOURCES_PER_STEP)
    return is_impossible


@lru_cache(maxsize=1 << 10)
def _solved(script: str) -> tuple[bool, int]:
    import z3  # Most proofs never load it.

    solver = z3.SimpleSolver(ctx=z3.Context())
    solver.set("rlimit", LIMITS.z3_steps)
    solver.from_string(script)
    return solver.check() == z3.unsat, solver.statistics().get_key_value("rlimit count")
