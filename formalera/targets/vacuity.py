"""Nothing is asked of a kernel where its spec is undefined. So a spec must be defined somewhere."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from formalera.domains.core.budget import deep_recursion
from formalera.domains.core.limits import LIMITS
from formalera.domains.polyhedra.points import smallest_point
from formalera.domains.terms import ONE, ZERO, Term, TermOp, all_of, const, reals, substitute
from formalera.domains.terms.core import rebind, rewritten, subterms, unbind
from formalera.domains.terms.evaluate import NotEvaluable, Reader, evaluate
from formalera.domains.terms.logic import conjuncts
from formalera.domains.values.definedness import extended
from formalera.domains.values.totality import UNDEFINED, signs
from formalera.engine.ir.errors import Unsupported
from formalera.engine.ir.registry import Registry
from formalera.engine.ir.signature import Buffer, Signature
from formalera.engine.ir.spec import Spec, SpecOutput
from formalera.engine.refute.replay import PATTERNS, Inputs
from formalera.runtime.errors import UsageError

Sizes = Mapping[Term, int]
_SOURCES = frozenset({TermOp.POWER, TermOp.LOG, TermOp.NAN, TermOp.INFINITY, TermOp.MAX_OVER, TermOp.TRUNCATE})
_LEAST_SIZES = (3, 1, 16, 300)
# The centre and the spread of an input. Probabilities come first.
_SPANS = ((0.5, 0.25), (0, 1), (3, 1), (-0.5, 0.25), (-3, 1), (0, 0), (1, 0), (0, 1e-3), (0, 30), (30, 8), (-30, 8))


@deep_recursion()
def require_defined(spec: Spec) -> None:
    """Raises UsageError for an output with no value on any input tried, and Unsupported if none could be tried."""
    for output in (*spec.outputs, *spec.updates):
        if not _SOURCES.isdisjoint(output.formula.ops) and not _has_a_value(output, spec.signature):
            raise UsageError(
                f"{spec.id}: `{output.name}` is undefined (NaN, or a division by 0) on every input that was tried, so "
                "any kernel would pass. Correct it; or, if it needs special inputs, declare their range"
            )


def require_kept(signature: Signature, registry: Registry) -> None:
    """Anything is true of inputs that do not exist. So some must be found that keep the predicates."""
    if not signature.predicates:
        return
    filled = signature.domain & all_of(size >= 1 for claim in signature.predicates for size in claim.sizes)
    # The least sizes at which each holds of its first element, and then larger ones.
    firsts = (substitute(claim.holds, dict.fromkeys(claim.indices, ZERO)) for claim in signature.predicates)
    wanted = filled & all_of(firsts)
    for floor in (0, *_LEAST_SIZES):
        point = smallest_point(wanted & all_of(size >= floor for size in signature.sizes), signature.sizes)
        sizes = {size: point[size] for size in signature.sizes} if point is not None else None
        if sizes is not None and any(Inputs(signature, sizes, pattern, {}, registry).legal for pattern in PATTERNS[:4]):
            return
    raise UsageError(f"no inputs were found that satisfy {signature.promised} and the declared contents")


def _has_a_value(output: SpecOutput, signature: Signature) -> bool:
    found = []
    for sizes in _points(signature, output):
        found.append((sizes, kinds := signs(output.formula, sizes)))
        if None not in kinds or (kinds != UNDEFINED and _sampled(thinned(output.formula), output, signature, sizes)):
            return True
    undecided = [sizes for sizes, kinds in found if kinds != UNDEFINED]
    if not undecided:
        return not found  # An output with no elements needs no value.
    # A thinned sum may have lost the very points that give it a value.
    if (answer := _sampled(output.formula, output, signature, undecided[0])) is None:
        raise Unsupported(f"`{output.name}` was not shown to be defined on any input, and is too large to evaluate")
    return answer


def _points(signature: Signature, output: SpecOutput) -> Iterator[Sizes]:
    """Sizes at which the output has elements, each as near to a few ordinary values as the domain allows."""
    seen, filled = [], signature.domain & all_of(size >= 1 for size in output.sizes)
    for least in _LEAST_SIZES:
        where, point = filled, smallest_point(filled, signature.sizes)
        for size in signature.sizes if point is not None else ():
            if larger := smallest_point(where & (size >= least), signature.sizes):
                where, point = where & (size >= least), larger
        if point is not None and point not in seen:
            seen.append(point)
            yield point


def _sampled(formula: Term, output: SpecOutput, signature: Signature, sizes: Sizes) -> bool | None:
    """Whether some element has a value on some input. None if the formula is too large to tell."""
    shape = [evaluate(size, sizes) for size in output.sizes]
    undefined, tensors = extended(formula).undefined, {tensor.name: tensor for tensor in signature.tensors}
    # What the formula compares with or subtracts is likely to be where it starts to have a value.
    numbers = {abs(float(evaluate(t, {}))) for t in subterms(formula, TermOp.CONST, TermOp.LITERAL)}
    spans = [*_SPANS, *((sign * n, n / 2) for n in sorted(numbers) if not 1e-2 < n < 30 for sign in (1, -1))]
    with suppress(NotEvaluable):
        for draw in range(LIMITS.defining_inputs):
            random = np.random.default_rng(draw)
            chosen = {name: spans[draw if draw < len(spans) else random.integers(len(spans))] for name in tensors}
            at = {i: random.choice([0, n - 1, random.integers(n)]) for i, n in zip(output.indices, shape, strict=True)}
            if not evaluate(undefined, {**sizes, **at}, _reader(tensors, chosen, sizes, draw)):
                return True
        return False
    return None


def _reader(tensors: Mapping[str, Buffer], spans: Mapping[str, tuple[float, float]], sizes: Sizes, seed: int) -> Reader:
    def read(name: str, at: Sequence[Any]) -> Any:
        tensor, (centre, spread) = tensors[name], spans[name]
        place = zlib.crc32(name.encode()) % 997 + sum((2.3 * d + 1.1) * i for d, i in enumerate(at))
        wave, contents = np.sin((seed + 1) * place), tensor.contents
        least, greatest = (-np.inf, np.inf) if tensor.dtype.is_float else tensor.dtype.limits
        if contents:
            least, greatest = (evaluate(end, sizes) for end in (contents.least, contents.greatest))
        if contents and contents.offsets:
            return least + (greatest - least) * at[-1] // max(evaluate(tensor.sizes[-1], sizes) - 1, 1)
        if contents and seed % 2 and np.isfinite(greatest - least):
            centre, spread = (least + greatest) / 2, (greatest - least) / 2
        values = np.clip(centre + spread * wave, least, greatest)
        return values if tensor.dtype.is_float else np.rint(values).astype(np.int64)

    return read


def thinned(formula: Term) -> Term:
    """With each long reduction over two values of each variable. A sum is scaled up, so a mean is still a mean."""
    return rewritten(rewritten(formula, TermOp.SUM_OVER, _thinned), TermOp.MAX_OVER, _thinned)


def _thinned(reduction: Term) -> Term:
    variables, where, body = unbind(reduction)
    for variable in variables:
        ends = [
            end
            for part in conjuncts(where)
            if part.op is TermOp.NONNEGATIVE
            if not (end := part.args[0] + variable).free
        ]
        if ends and ends[0].op is TermOp.CONST and ends[0].data > 1 and (variable >= 0) in conjuncts(where):
            scale = const(Fraction(ends[0].data + 1, 2)) if reduction.op is TermOp.SUM_OVER else ONE
            where, body = where & (variable < 2), reals.multiply(scale, body)
    return rebind(reduction, variables, where, body)
