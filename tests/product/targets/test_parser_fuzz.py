"""Any input to a parser of ours gives a value or that parser's own error."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from formalera import UsageError, specs
from formalera.domains.terms.printing import show
from formalera.engine.ir import serial
from formalera.engine.ir.signature import Signature
from formalera.targets.shapes import check_syntax, parse_signature


def formatted(patterns, *parts):
    return st.tuples(st.sampled_from(patterns), *parts).map(lambda drawn: drawn[0].format(*drawn[1:]))


# Python that parses, so that it gets past the first check.
ATOMS = ["M", "N", "x.stride", "y.stride", "0", "1", "2", "8", "2**127", "0.5", "1e999", "1j", "True", "None", "..."]
ATOMS += ["'s'", "b''", "f'{N}'", "()", "{}", "é", "f32", "0x" + "f" * 4000]
UNARY = ["-{}", "+{}", "~{}", "not {}", "[{}]", "{{{}}}", "{}.stride", "lambda: {}", "*{},", "N := {}", "{}**8"]
BINARY = [f"{{}} {op} {{}}" for op in "+ - * // % ** / ^ << < <= == != is in and or ,".split()]  # noqa: SIM905
BINARY += ["{}({})", "{}[{}]", "{{{}: {}}}", "{} in {{{}}}"]
EXPRESSIONS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (formatted(UNARY, inner) | formatted(BINARY, inner, inner)).map("({})".format),
    max_leaves=4,
)
ARGUMENTS = formatted(
    [
        "y={1}",
        "y={0}[{1}]",
        "y={0}[M,{1}]:strided",
        "y={0}[N] in {1}..{2}",
        "y={0}[N] in 0..{1} distinct",
        "y={0}[N+1] offsets {1}..{2}",
    ],
    st.sampled_from(["f16", "f64", "i8", "u64", "bool"]),
    EXPRESSIONS,
    EXPRESSIONS,
)


@settings(max_examples=400)
@given(ARGUMENTS, formatted(["{}", "{} <= {}"], EXPRESSIONS, EXPRESSIONS))
def test_any_expression_is_read_or_refused(arg, condition):
    for args, where in ([arg], []), ([], [condition]):
        with contextlib.suppress(UsageError):
            signature = parse_signature(["x=f32[M,N]:strided", *args], where)
            check_syntax(args, where)
            assert signature.domain.free <= set(signature.sizes)
            assert show(signature.domain) and repr(signature)


@pytest.mark.parametrize(
    ("bound", "cause"),
    [
        ("(2**127)**127", "too large"),
        ("0x" + "f" * 4000, "too large"),
        ("(((M+N+1)**8)**8)**8", "too many factors"),
        ("((((N**8//3)**8//3)**8//3)**8//3)**8", "too many factors"),
        ("*".join(f"(N//{k}+M//{k})" for k in range(2, 30)), "too many factors"),
    ],
    ids=range(5),
)
def test_an_expression_that_would_fill_memory_is_refused(bound, cause):
    with pytest.raises(UsageError, match=cause):
        parse_signature(["x=f32[M,N]"], [f"N <= {bound}"])


SIGNATURE = parse_signature(["x=f16[T,N]:strided in -0.5..1", "cu=i32[B+1] offsets 0..T"], ["N % 16 == 0"])
DOCUMENTS = [serial.dumps(SIGNATURE), serial.dumps(specs.load(specs.spec_ids()[0]))]
TAGS = ["term", "float", "fraction", "dtype", "list", "frozenset", "mapping", "Location", "Signature", "Plan", "Term"]
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 2**70, 1.0, "", "inf", "f16", "var", "const", "sum", "int", "1/2"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(TAGS), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=400)
@given(st.sampled_from(DOCUMENTS), st.lists(st.integers(0, 60), min_size=1, max_size=7), VALUES)
def test_a_damaged_document_is_read_or_refused(text, path, value):
    part = document = json.loads(text)
    for step in path:
        holder, key = part, list(part)[step % len(part)] if isinstance(part, dict) else step % len(part)
        if not (isinstance(part := holder[key], list | dict) and part):
            break
    holder[key] = value
    with contextlib.suppress(serial.FormatError):
        loaded = serial.loads(json.dumps(document), object)
        assert serial.dumps(serial.loads(serial.dumps(loaded), object)) == serial.dumps(loaded)


@given(st.sampled_from(DOCUMENTS), st.integers(0, 2000), st.integers(1, 9), st.text(max_size=3))
def test_damaged_text_is_read_or_refused(text, start, length, filler):
    with contextlib.suppress(serial.FormatError):
        assert isinstance(serial.loads(text[:start] + filler + text[start + length :], Signature), Signature)


@pytest.mark.parametrize(
    ("terms", "value"),
    [([], {"fraction": ["1e999999999"]}), ([["const", "int", [], 123456.0]], {"term": 0})],
    ids=["a number with a billion digits", "a float that would be interned as an integer"],
)
def test_a_number_of_the_wrong_kind_is_refused(terms, value):
    with pytest.raises(serial.FormatError, match=r"expected int|has the wrong data"):
        serial.loads(json.dumps({"format": serial.FORMAT, "terms": terms, "value": value}), object)
