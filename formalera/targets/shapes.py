"""The language of `--arg` and `--where`."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from fractions import Fraction

from formalera.domains.core.dtypes import DTYPES, F64, DType
from formalera.domains.polyhedra import Facts
from formalera.domains.terms import FALSE, TRUE, ZERO, Term, TermOp, all_of, const, substitute, var
from formalera.domains.terms.core import ordered, rebuild, subterms
from formalera.domains.terms.polynomials import multiply_out
from formalera.domains.theories import BUILT_IN
from formalera.domains.theories.axioms import stated
from formalera.engine.ir.registry import BUILT_IN_ONLY, Registry
from formalera.engine.ir.signature import Buffer, Contents, Layout, Scalar, Signature
from formalera.runtime.errors import UsageError, suggestion
from formalera.targets.choices import choices_in, each_choice
from formalera.targets.fields import is_argument_name
from formalera.targets.predicates import claim_in, predicate
from formalera.targets.promises import contents_of
from formalera.targets.size_parser import admitted_zeros, condition, integer, least_value, names_in, parse_expression

_LARGEST_STRIDE = 2**31 - 1
_OTHERS = "; a dtype is written as torch.float16, and any float as `float in 0..1`"
_NOTHING = Signature((), (), TRUE)
_LAYOUTS: dict[str, Layout] = {"contiguous": "contiguous", "strided": "strided", "transposed": "transposed"}
_LIBRARY = re.compile(r"^(torch|tl|triton\.language)\.")
_STEM = re.compile(r"^(bfloat|float|fp|uint|int)(?=\d)")
_STEMS = {"bfloat": "bf", "float": "f", "fp": "f", "uint": "u", "int": "i"}
# torch's and Triton's other names, with their stems shortened. e4m3fnuz and its kin are other formats.
_ALIASES = {
    **{"half": "f16", "float": "f32", "double": "f64", "short": "i16", "int": "i32", "long": "i64", "i1": "bool"},
    **dict.fromkeys(("f8_e4m3fn", "f8e4m3fn", "f8_e4m3", "f8e4nv"), "f8e4m3"),
    **dict.fromkeys(("f8_e5m2", "f8e5"), "f8e5m2"),
}

_TENSOR = re.compile(r"(?P<dtype>[A-Za-z][\w.]*)\s*\[(?P<dims>[^\]]*)(?P<closed>\]?)(?P<suffix>.*)", re.DOTALL)
_FLOAT = re.compile(r"float\s+(?P<range>in\b.*)", re.DOTALL)
_OUTER_COMMA = re.compile(r",(?![^()]*(?:\([^()]*\)[^()]*)*\))")
_LAYOUT = re.compile(r"\s*(:\s*(?P<layout>\w*))?\s*(?P<promises>.*?)\s*", re.DOTALL)


def parse_signature(
    args: Sequence[str], where: Sequence[str] = (), base: Signature = _NOTHING, *, registry: Registry = BUILT_IN_ONLY
) -> Signature:
    """The parameters of `base`, then those of `args` in the order given, over the sizes that `where` leaves."""
    parameters = {parameter.name: parameter for parameter in base.parameters}
    mentions: dict[str, list[str]] = {}
    for text in args:
        with _blaming("--arg", text):
            parameter, mentions[text] = _parameter(text, [theory.name for theory in registry.theories])
            _check_theory(parameter, registry)
            if parameter.name in parameters:
                supplied = any(parameter.name == other.name for other in base.parameters)
                raise UsageError(f"{parameter.name} is {'supplied by the spec' if supplied else 'given twice'}")
            parameters[parameter.name] = parameter
    added = list(parameters.values())[len(base.parameters) :]
    tensors = [parameter for parameter in added if isinstance(parameter, Buffer)]

    claims = []
    for text in where:
        with _blaming("--where", text):
            claims += [text] if _is_predicate(text) else []
    where, conditions = [text for text in where if text not in claims], {}
    for text in where:
        with _blaming("--where", text):
            conditions[text], mentions[text] = _condition(text)

    # A bare name that nothing else mentions is far more often a slip (`causal=true`) than a size.
    known = {size.data for size in base.sizes} | {name for text in where for name in mentions[text]}
    known.update(name for text, p in zip(args, added, strict=True) if isinstance(p, Buffer) for name in mentions[text])
    for text in args:
        for name in mentions[text]:
            with _blaming("--arg", text):
                _check_size(name, known)

    names = [size.data for size in base.sizes] + [name for text in args for name in mentions[text]]
    names += [tensor.pitch.data for tensor in tensors if tensor.layout == "strided"]
    names = sorted(dict.fromkeys(names), key=lambda name: name.endswith(".stride"))
    for text in where:
        for name in mentions[text]:
            with _blaming("--where", text):
                _check_declared(name, names)

    sizes = tuple(map(var, names))
    zeros = frozenset().union(*map(admitted_zeros, conditions.values()))
    implied = all_of(part for tensor in tensors for part in _implied(tensor, zeros, registry))
    for text, wanted in conditions.items():
        with _blaming("--where", text):
            _check_zeros(admitted_zeros(wanted), base, implied)
            _check_divisors(wanted, zeros)
    for text, parameter in zip(args, added, strict=True):
        with _blaming("--arg", text):
            for term in _terms_of(parameter):
                _check_divisors(term, zeros)
    floors = (size >= (0 if size in zeros else 1) for size in sizes)
    domain = all_of([base.domain, *floors, implied, *conditions.values()])
    signature = replace(base, parameters=tuple(parameters.values()), sizes=sizes, domain=domain)
    for text in dict.fromkeys(claims):
        with _blaming("--where", text):
            found = predicate(text, {tensor.name: tensor for tensor in signature.tensors}, names, domain)
        signature = replace(signature, predicates=(*signature.predicates, found))
    return signature


def _is_predicate(text: str) -> bool:
    return "all" in text and claim_in(parse_expression(text)) is not None


def check_syntax(args: Sequence[str], where: Sequence[str]) -> None:
    """Reads each string alone: a function's marks may declare the sizes that it names."""
    for text in args:
        with _blaming("--arg", text):
            for (chosen,), _ in each_choice([text], dtype_named):
                _parameter(chosen)
    for text in where:
        with _blaming("--where", text):
            if not _is_predicate(text):
                _condition(text)


@contextmanager
def _blaming(option: str, text: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{option} {text!r}: {error}") from None
    except RecursionError:
        raise UsageError(f"{option} {text!r}: the expression is nested too deeply") from None


def _check_size(name: str, known: set[str]) -> None:
    if "." in name:
        raise UsageError(f"{name} may appear in --where only")
    if name in DTYPES or (name not in known and dtype_named(name)):
        raise UsageError(f"a tensor needs its dimensions, as in {name}[T,64]; {name}[] has none" + _OTHERS)
    if name not in known:
        hint = suggestion(name, [*sorted(known), "True", "False", "None"])
        hint = hint or f"; a string needs quotes of its own, as in --arg \"NAME='{name}'\""
        raise UsageError(f"{name} is neither a Python literal nor a size of a tensor{hint}")


def _check_theory(parameter: Buffer | Scalar, registry: Registry) -> None:
    if not (isinstance(parameter, Buffer) and parameter.contents and (name := parameter.contents.theory)):
        return
    if not (theory := registry.theory(parameter.contents)):
        known = ", ".join(dict.fromkeys(other.name for other in (*BUILT_IN.values(), *registry.theories)))
        raise UsageError(f"no theory named {name!r} is loaded, only {known}; use --domain (the gate loads none)")
    if theory.rank not in (None, len(parameter.sizes)):
        wanted = "one dimension" if theory.rank == 1 else f"{theory.rank} dimensions"
        raise UsageError(f"`{theory}` needs a tensor of {wanted}")


def _check_declared(name: str, names: list[str]) -> None:
    if name in names:
        return
    if name.endswith(".stride"):
        raise UsageError(f"unknown size {name}: only a tensor declared :strided has one")
    raise UsageError(
        f"unknown size {name}; " + (f"the sizes are {', '.join(names)}" if names else "there are no sizes")
    )


def _check_zeros(zeros: Collection[Term], base: Signature, implied: Term) -> None:
    """What cannot be 0 after all must not pass for checked there."""
    for size in ordered(zeros):
        if size in base.sizes:
            raise UsageError(f"the spec defines nothing at {size.data} = 0; for empty tensors, use a --reference")
        if substitute(implied, {size: ZERO}) is FALSE:
            raise UsageError(f"no tensor has the declared layout and contents at {size.data} = 0")


def _check_divisors(term: Term, zeros: Collection[Term]) -> None:
    for division in subterms(term, TermOp.FLOORDIV, TermOp.MOD):
        if least_value(division.args[1], zeros) == 0:
            raise UsageError(f"the divisor {division.args[1]} must be positive at every size")


def _terms_of(parameter: Buffer | Scalar) -> list[Term]:
    """Those that may divide."""
    if isinstance(parameter, Scalar):
        found: list[Term] = []
        parameter.passed(found.append, str)
        return found
    contents = parameter.contents
    ends = (contents.least, contents.greatest, contents.longest) if contents else ()
    return [*parameter.sizes, *(end for end in ends if end is not None)]


def _condition(text: str) -> tuple[Term, list[str]]:
    """The condition, and the sizes that it names."""
    if re.search(r"(?<![<>=!])=(?!=)", text):
        raise UsageError("compare with ==, <= or >=")
    node = parse_expression(text)
    admitted_zeros(wanted := condition(node))  # It refuses negative sizes.
    return wanted, names_in(node)


def _parameter(text: str, loaded: Collection[str] = ()) -> tuple[Buffer | Scalar, list[str]]:
    """The parameter, and the sizes that it names."""
    name, equals, rest = (part.strip() for part in text.partition("="))
    if not (equals and is_argument_name(name) and rest):
        raise UsageError("expected NAME=DTYPE[DIMENSIONS] or NAME=LITERAL, as in x=bf16[T,5120] or eps=1e-6")
    if choices_in(text)[0]:
        raise UsageError("a choice makes several calls, and this takes one: give one task for each")
    if match := _TENSOR.fullmatch(rest):
        return _tensor(name, match, loaded)
    if match := _FLOAT.fullmatch(rest):
        if re.search(r"\binf\b", match["range"]):
            raise UsageError("the range of a float argument has finite ends")
        number = Buffer(name, F64, (), contents=contents_of(match["range"], F64, (), ())[0], is_number=True)
        least, greatest = (const(Fraction(end)) for end in number.span)  # As Python has them.
        return replace(number, contents=Contents(least, greatest)), []
    if re.fullmatch(r"torch\.\w+", rest):
        return Scalar(name, _dtype(rest)), []
    node = parse_expression(rest)
    return Scalar(name, _value(node)), names_in(node)


def _value(node: ast.expr) -> object:
    if not names_in(node):
        with suppress(ValueError, TypeError, OverflowError):
            return ast.literal_eval(node)
    if isinstance(node, ast.List | ast.Tuple):
        return (list if isinstance(node, ast.List) else tuple)(map(_value, node.elts))
    return _without_floats(node) if names_in(node) else _without_floats(node).data


def _without_floats(node: ast.expr) -> Term:
    """In Python `2.0 * N` is a float, so an argument written that way must not arrive as an integer."""
    for part in ast.walk(node):
        if isinstance(part, ast.Constant) and isinstance(part.value, float):
            raise UsageError(f"{part.value} is not an integer, and an argument's arithmetic is on integers")
    return integer(node)


def _tensor(name: str, match: re.Match[str], loaded: Collection[str]) -> tuple[Buffer, list[str]]:
    dtype = _dtype(match["dtype"])
    if not match["closed"]:
        raise UsageError("the ] after the dimensions is missing")
    listed = match["dims"].strip().removesuffix(",")
    dims = [parse_expression(dim) for dim in _OUTER_COMMA.split(listed) if match["dims"].strip()]
    sizes = tuple(map(_dimension, dims))

    suffix = _LAYOUT.fullmatch(match["suffix"])
    assert suffix is not None
    contents, named = contents_of(suffix["promises"], dtype, sizes, loaded)
    layout = _LAYOUTS.get("contiguous" if suffix["layout"] is None else suffix["layout"])
    if layout is None:
        raise UsageError(f"unknown layout {suffix['layout']!r}; the layouts are {', '.join(_LAYOUTS)}")
    if layout != "contiguous" and len(sizes) < 2:
        raise UsageError(f"a {layout} tensor needs at least two dimensions")
    return Buffer(name, dtype, sizes, layout, contents), [*(size for node in dims for size in names_in(node)), *named]


def dtype_named(name: str) -> DType | None:
    short = _STEM.sub(lambda stem: _STEMS[stem[0]], _LIBRARY.sub("", name.lower()))
    return DTYPES.get(_ALIASES.get(short, short))


def _dtype(name: str) -> DType:
    if not (dtype := dtype_named(name)):
        raise UsageError(f"unknown dtype {name!r}; the dtypes are {', '.join(DTYPES)}")
    return dtype


def _is_positive(node: ast.expr) -> bool:
    """At every size of at least 1."""
    match node:
        case ast.Call(args=parts):
            return all(map(_is_positive, parts))
        case ast.BinOp(left, ast.Add() | ast.Mult(), right) if _is_positive(left) and _is_positive(right):
            return True
    return (least_value(integer(node)) or 0) >= 1


def _dimension(node: ast.expr) -> Term:
    size = integer(node)
    if not _is_positive(node):
        raise UsageError(
            f"the dimension {ast.unparse(node)} must be a positive integer, a size, or a sum, product or `cdiv` of them"
        )
    return size


def _implied(tensor: Buffer, zeros: Collection[Term], registry: Registry) -> Iterator[Term]:
    """Leaves out the sizes at which no such tensor exists: a claim about them would be vacuous."""
    if tensor.layout == "strided":
        yield (tensor.pitch >= tensor.sizes[-1]) & (tensor.pitch >= 1) & (tensor.pitch <= _LARGEST_STRIDE)
    contents = tensor.contents
    if contents is None or tensor.dtype.is_float:
        return
    ends, count = (contents.least, contents.greatest), multiply_out(tensor.sizes)
    theory = registry.trusted_theory(tensor)
    possible = stated(theory, theory.possible, tensor.sizes, *ends, tensor.dtype) if theory else TRUE
    yield _without_evident(possible, zeros)
    has_values = contents.greatest >= contents.least  # Even a masked-off load is taken to lie in the range.
    if not (theory and count.free.isdisjoint(zeros) and Facts.of(possible & (count >= 1)).proves(has_values)):
        yield _without_evident(has_values, zeros)


def _without_evident(claim: Term, zeros: Collection[Term]) -> Term:
    """Leaves out the inequalities that go without saying."""
    if claim.op in (TermOp.AND, TermOp.OR):
        return rebuild(claim, [_without_evident(part, zeros) for part in claim.args])
    least = least_value(claim.args[0], zeros) if claim.op is TermOp.NONNEGATIVE else None
    return TRUE if least is not None and least >= 0 else claim
