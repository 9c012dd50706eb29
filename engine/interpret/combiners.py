"""A fold or a scan by any function. Its results stay unknown until `induction` is asked for them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from formalera.domains.core.primitives import Combiner, Op, Register
from formalera.domains.induction import Iterations, System, Variable
from formalera.domains.terms import FALSE, Cause, Term, any_of, reals, var
from formalera.domains.terms.core import lift
from formalera.domains.terms.logic import exists
from formalera.domains.values.definedness import taint
from formalera.domains.values.symbolic import at, exact, in_tile, lanes, sort_of

if TYPE_CHECKING:
    from formalera.engine.interpret.symbolic import SymbolicRun


def _cause(run: SymbolicRun, op: Op, register: Register, *final: int) -> Cause:
    reason = "no closed form was found for this combiner that holds in whatever order it is applied"
    return Cause(reals.UNMODELLED, reason, op.location, (run.stage, register.number, *final))


def combine(run: SymbolicRun, op: Op) -> None:
    combiner: Combiner = op.attribute.combiner
    shape, own, axis = op.operands[0].shape, lanes(op.out.shape), combiner.axis
    counter, others, count = var(f"@leaf{combiner.first[0].number}"), list(own), lift(shape[axis])
    position = shape[axis] - 1 - counter if combiner.reverse else counter
    if combiner.reverse is not None:  # Lane i of a scan is a fold of i + 1 leaves.
        count = shape[axis] - others.pop(axis) if combiner.reverse else others.pop(axis) + 1
    everything = Iterations.first(count)
    place = [*others[:axis], position, *others[axis:]]
    leaves = [at(exact(run, tile, run.values[tile]), shape, place) for tile in op.operands]
    causes = [_cause(run, op, register, 0) for register in combiner.first]
    tainted = exists([counter], everything.contains(counter) & any_of(map(taint, leaves)))
    run.values[op.out] = run.unknown(causes[op.attribute.position], op.out, (*run.scope, *own), tainted)
    if op.attribute.position == 0:
        _record(run, op, counter, everything, leaves)


def _record(run: SymbolicRun, op: Op, counter: Term, everything: Iterations, leaves: list[Term]) -> None:
    combiner: Combiner = op.attribute.combiner
    own, tile = lanes(op.out.shape), in_tile(op.out.shape)
    for operand in (*combiner.first, *combiner.second):
        indices = (*run.scope, counter, *own)
        run.values[operand] = run.unknown(_cause(run, op, operand), operand, indices, FALSE, bounded=False)
    run.block(combiner.body)
    variables = []
    for a, b, merged, leaf in zip(combiner.first, combiner.second, combiner.merged, leaves, strict=True):
        running, final, right = _cause(run, op, a), _cause(run, op, a, 0), _cause(run, op, b)
        variables.append(Variable(sort_of(a), own, tile, running, final, leaf, run.values[merged], right=right))
    kind = "any order" if combiner.reverse is None else "in order"
    run.events.append(System(kind, run.facts, run.scope, counter, everything, (*variables,)))  # type: ignore[arg-type]
