"""From a function, its marks and the options to what the engine is asked."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from formalera.domains.polyhedra import Facts
from formalera.domains.terms import Term, all_of
from formalera.domains.terms.polynomials import multiply_out
from formalera.domains.terms.printing import show
from formalera.engine.ir.plan import Trace
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Signature
from formalera.engine.ir.spec import Spec
from formalera.runtime.errors import UsageError
from formalera.specs import beside
from formalera.targets.calls import Binding, bind
from formalera.targets.choices import each_choice
from formalera.targets.marks import marks_of
from formalera.targets.options import Options
from formalera.targets.requests import load_spec
from formalera.targets.shapes import dtype_named, parse_signature
from formalera.targets.sources import Function
from formalera.targets.vacuity import require_kept

# Without a limit, even 64-bit offsets overflow, at sizes that no memory holds.
_MOST_ELEMENTS = 2**40


@dataclass(frozen=True, slots=True)
class Job:
    """One row of the report."""

    attribute: str | None  # The function's name in its module.
    call: Binding
    spec: Spec | None = None
    compared_with: str | None = None  # The spec's id, or the reference as it was named.
    args: tuple[str, ...] = ()  # With those of its marks.
    recorded: Trace | None = None  # A launch of a script, which is not traced again.
    is_class: bool = False  # It has to be built before it is called.
    mode: str = ""  # Of a problem's modules.
    chosen: str = ""  # Which of the choices in its arguments it takes.


def jobs_for(
    function: Function,
    attribute: str | None,
    options: Options,
    problem: Signature | None = None,
    registry: Registry = BUILT_IN_ONLY,
) -> list[Job]:
    """A problem supplies inputs as a spec does."""
    check_is_host(function)
    return [
        replace(_job(function, attribute, replace(case, args=args), problem, registry), chosen=chosen)
        for case in ([options] if problem else _cases(function, options))
        for args, chosen in each_choice(case.args, dtype_named)
    ]


def check_is_host(function: Function) -> None:
    if type(function).__module__.startswith("triton."):
        raise UsageError("this is a kernel; name the Python function that launches it")


def _cases(function: Function, options: Options) -> list[Options]:
    """Each `implements` with each `shapes`, under the options."""
    marks = marks_of(function)
    specs: list[str | None] = [beside(mark.spec, Path(mark.file).parent) for mark in marks if mark.spec is not None]
    shapes = [mark for mark in marks if mark.spec is None]
    if options.spec is not None and not specs:
        shapes = []  # They describe the whole call, which the spec now does.
    marked = [
        Options(spec, args, where)
        for spec in specs or [None]
        for args, where in [(mark.args, mark.where) for mark in shapes] or [((), ())]
    ]
    return list(dict.fromkeys(case.under(options) for case in marked))


def _job(
    function: Function, attribute: str | None, options: Options, problem: Signature | None, registry: Registry
) -> Job:
    spec = load_spec(options.spec)
    if spec is None:
        signature = parse_signature(options.args, options.where, *([problem] if problem else []), registry=registry)
    else:
        signature = parse_signature(options.args, options.where, spec.signature, registry=registry)
        for index in (index for output in spec.outputs for index in output.indices if index in signature.sizes):
            raise UsageError(f"the spec uses {show(index)} as an index; give the size another name")
    inputs = len(spec.signature.parameters) if spec else len(problem.parameters) if problem else 0
    for number in (t for t in signature.tensors if t.is_number and (options.backward or t.name in options.mutates)):
        raise UsageError(f"{number.name} is any float in a range, which --backward and --mutates do not take")
    gradients = [name for name in options.mutates if options.backward and name.startswith("grad_output")]
    call = bind(function, signature, inputs, [name for name in options.mutates if name not in gradients])
    call = replace(call, signature=replace(call.signature, mutable=call.signature.mutable.union(gradients)))
    call = replace(call, signature=replace(call.signature, domain=_finite_domain(signature, options)))
    require_kept(call.signature, registry)
    compared_with = spec.id if spec else options.reference.text if options.reference else None
    return Job(attribute, call, spec and replace(spec, signature=call.signature), compared_with, options.args)


def _finite_domain(signature: Signature, options: Options) -> Term:
    facts = Facts.of(signature.domain)
    wanted = " and ".join(f"({text})" if " or " in text else text for text in options.where)
    if facts.is_empty():
        unnarrowed = _unnarrowed(options) if wanted else None
        cause = f"no sizes satisfy {wanted}" if wanted else "no sizes admit the declared contents"
        raise UsageError(f"the domain is empty: {cause}" + (f", given {unnarrowed}" if unnarrowed else ""))
    unbounded = frozenset(size for size in signature.sizes if facts.bounds(size).hi == float("inf"))
    if not unbounded:
        return signature.domain
    counts = [multiply_out(tensor.sizes) for tensor in signature.tensors]
    limited = [*unbounded, *(count for count in counts if count.free & unbounded)]
    domain = all_of([signature.domain, *(term <= _MOST_ELEMENTS for term in limited)])
    if Facts.of(domain).is_empty():
        raise UsageError(f"the domain is empty: {wanted or 'the shapes'} leaves no tensor within 2**40 elements")
    return domain


def _unnarrowed(options: Options) -> str | None:
    """The domain before `--where`."""
    spec = load_spec(options.spec)
    try:
        signature = parse_signature(options.args, (), spec.signature) if spec else parse_signature(options.args)
    except UsageError:  # A size that only `--where` declares.
        return None
    return show(signature.domain) if signature.sizes else None
