"""Traces, Plans, Signatures, Specs and Verdicts as JSON.

A document is `{"format": FORMAT, "terms": [...], "value": ...}`. Each distinct term is one row of
`terms`, `[op, sort, argument rows, data]`, after its arguments, so shared structure is written once.
A tuple is an array. Whatever else JSON lacks is an object with one key, which names its type.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from fractions import Fraction
from numbers import Integral
from typing import Any, TypeVar

from formalera.domains.core.dtypes import DTYPES, TF32, DType
from formalera.domains.core.primitives import Location
from formalera.domains.terms.core import Term
from formalera.domains.terms.ops import Cause
from formalera.engine.ir import plan, signature, spec, verdict
from formalera.engine.ir.vocabulary import EVERY_TERM, Vocabulary, conforms

FORMAT = 1

T = TypeVar("T")

_TF32 = {"dtype": TF32.name}  # A term may round to it, but no tensor has it.

# A record's tag is its class's name, but for these. Stored findings hold tags, so a tag never changes.
_TAGS = {plan.KernelLaunch: "Launch", signature.Buffer: "Tensor", signature.Scalar: "Value", spec.SpecOutput: "Output"}

# Loading builds these classes and no others.
_RECORDS: dict[str, type] = {
    _TAGS.get(record, record.__name__): record
    for module in (plan, signature, spec, verdict)
    for record in (*vars(module).values(), Location, Cause)
    if isinstance(record, type) and is_dataclass(record) and record is not DType
}


class FormatError(ValueError):
    """A value that has no JSON form, or text that is not a document of this format."""


def dumps(value: object) -> str:
    """The same value gives the same text in every process."""
    writer = _Writer()
    encoded = writer.encode(value)
    return json.dumps({"format": FORMAT, "terms": writer.rows, "value": encoded}, separators=(",", ":"))


def loads(text: str, expected: type[T], vocabulary: Vocabulary = EVERY_TERM) -> T:
    """Checks the document's form and the outermost type, but not that the fields make sense together.

    Each term is checked against `vocabulary`, and made by its op's constructor.
    """
    try:
        document = json.loads(text)
        if document["format"] != FORMAT:
            raise FormatError(f"the document has format {document['format']!r}, and this release reads {FORMAT}")
        value = _Reader(document["terms"], vocabulary).decode(document["value"])
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"the document is malformed: {error!r}") from None
    if not isinstance(value, expected):
        raise FormatError(f"the document holds a {type(value).__name__}, not a {expected.__name__}")
    return value


def loads_untrusted(message: bytes, hint: Any, vocabulary: Vocabulary, what: str) -> Any:
    """As `loads`, but every value has the type that its field declares. `what` names the whole in an error."""
    with suppress(UnicodeError, RecursionError, AttributeError):
        if conforms(sent := loads(message.decode(), object, vocabulary), hint):
            return sent
    raise FormatError(f"it is not {what}")


class _Writer:
    def __init__(self) -> None:
        self.rows: list[list[Any]] = []
        self._numbers: dict[Term, int] = {}

    def encode(self, value: Any) -> Any:
        match value:
            case verdict.Code():
                return {"code": value.value}
            case None | bool() | str():
                return value
            case Term():
                return {"term": self._number(value)}
            case tuple():
                return [self.encode(item) for item in value]
            case Integral():
                return int(value)
            case float():
                return value if math.isfinite(value) else {"float": str(value)}
            case Fraction():
                return {"fraction": [value.numerator, value.denominator]}
            case DType() if DTYPES.get(value.name) == value:
                return {"dtype": value.name}
            case list():
                return {"list": [self.encode(item) for item in value]}
            case frozenset():
                return {"frozenset": [self.encode(item) for item in sorted(value, key=repr)]}
            case Mapping():
                return {"mapping": [self.encode(pair) for pair in value.items()]}
        name = _TAGS.get(type(value), type(value).__name__)
        if not (is_dataclass(value) and _RECORDS.get(name) is type(value)):
            raise FormatError(f"a {name} has no JSON form")
        kept = (f.name for f in fields(value) if f.metadata != signature.RARE or getattr(value, f.name) != f.default)
        return {name: {key: self.encode(getattr(value, key)) for key in kept}}

    def _number(self, root: Term) -> int:
        stack = [root]  # An unrolled kernel nests deeper than Python may recurse.
        while stack:
            term = stack.pop()
            if term in self._numbers:
                continue
            if missing := [arg for arg in term.args if arg not in self._numbers]:
                stack += [term, *missing]
                continue
            data = _TF32 if term.data is TF32 else self.encode(term.data)
            row = [term.op, term.sort.value, [self._numbers[arg] for arg in term.args], data]
            self._numbers[term] = len(self.rows)
            self.rows.append(row)
        return self._numbers[root]


def _exactly(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


class _Reader:
    def __init__(self, rows: list[list[Any]], vocabulary: Vocabulary) -> None:
        terms: dict[int, Term] = {}
        self._tags: dict[str, Callable[[Any], Any]] = {
            "term": lambda number: terms[_exactly(int, number)],
            "float": {name: float(name) for name in ("inf", "-inf", "nan")}.__getitem__,
            # Fraction would read a string too, and work out every digit of "1e999999999".
            "fraction": lambda parts: Fraction(*(_exactly(int, part) for part in parts)),
            "code": verdict.Code,
            "dtype": DTYPES.__getitem__,
            "list": lambda items: list(self.decode(items)),
            "frozenset": lambda items: frozenset(self.decode(items)),
            "mapping": lambda pairs: dict(self.decode(pairs)),
        }
        for number, (op, sort, args, data) in enumerate(rows):
            decoded = TF32 if data == _TF32 else self.decode(data)
            terms[number] = vocabulary.decode(op, sort, tuple(terms[arg] for arg in args), decoded)

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag in self._tags:
            return self._tags[tag](content)
        return _RECORDS[tag](**{name: self.decode(item) for name, item in dict(content).items()})
