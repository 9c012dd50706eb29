"""What the tracing tests share: a kernel, signatures, and ways to read a Trace."""

import triton
import triton.language as tl

from formalera.domains.core.dtypes import F32
from formalera.domains.terms import FALSE, Term, all_of, const, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.signature import Buffer, Signature
from formalera.frontends import trace

T, N = var("T"), var("N")


@triton.jit
def copy(source, target, n, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + i, tl.load(source + i, mask=i < n), mask=i < n)


def signature(*shape, most=1000, dtype=F32, layout="contiguous", extra=()):
    x = Buffer("x", dtype, tuple(n if isinstance(n, Term) else const(n) for n in shape or (T,)), layout)
    sizes = [size for size in (T, N) if any(size in n.free for n in x.sizes)]
    bounds = [(size >= 1) & (size <= most) for size in sizes]
    if layout == "strided":
        sizes.append(x.pitch)
        bounds.append((x.pitch >= x.sizes[-1]) & (x.pitch <= most + 2))
    return Signature((x, *extra), tuple(sizes), all_of(bounds))


def only_plan(function, called_with=None):
    result = trace(function, called_with or signature())
    assert result.uncovered is FALSE
    (plan,) = result.plans
    assert plan.halt is None
    return plan


def halt_of(function, called_with=None):
    plan = trace(function, called_with or signature(8)).plans[0]
    assert plan.outputs == ()
    return plan.halt


def plan_at(result, sizes):
    """The one Plan of a first call at these sizes, or None where the Trace says that none does."""
    plans = [plan for plan in result.plans if evaluate(plan.region, sizes) and not plan.circumstances.earlier]
    assert len(plans) == (0 if evaluate(result.uncovered, sizes) else 1)
    return plans[0] if plans else None


def argument(plan, position=2):
    return plan.steps[-1].variants[0].arguments[position]
