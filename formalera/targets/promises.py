"""What `--arg` says of a tensor's elements, after its dimensions and its layout."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from formalera.domains.core.dtypes import F8E4M3, DType
from formalera.domains.terms import ZERO, Term, TermOp, const, reals
from formalera.domains.terms.polynomials import multiply_out
from formalera.engine.ir.signature import Contents, LoadedContents
from formalera.runtime.errors import UsageError
from formalera.targets.size_parser import integer, names_in, parse_expression

HELP = (
    "after the dimensions come :strided or :transposed, then `in LOW..HIGH` or `offsets LOW..HIGH`, "
    "then `distinct`, `sorted`, `permutation` or the name of a loaded theory"
)
_PROMISES = re.compile(
    r"((?P<promise>in|offsets)\b(?P<range>(\s*\S.*?)??))?"
    r"(\s+at\s+most\s+(?P<longest>.*?)\s*\bapart)?"
    # A name that follows an operator is a size, and so part of the range.
    r"((^|(?<=[\w)])(?<!\bor)|(?=\s*distinct\b))\s*\b(?P<word>[A-Za-z_][\w-]*))?"
    r"((?<=\bdistinct)(?P<rows>\s+in\s+rows)?(\s+except\b(?P<marker>.*))?)?",
    re.DOTALL,
)
_Piece = tuple[Term, Term]


def contents_of(
    text: str, dtype: DType, sizes: Sequence[Term], loaded: Collection[str]
) -> tuple[Contents | None, list[str]]:
    """The contents, and the sizes that they name. A `loaded` theory may have the name `sorted` or `permutation`."""
    said = _PROMISES.fullmatch(text)
    word = said and said["word"]
    if not said or (word not in (None, "distinct", "sorted", "permutation") and not dtype.is_integer):
        raise UsageError(f"cannot read {text!r}: {HELP}")
    offsets, parts = said["promise"] == "offsets", re.split(r"\bor\b", said["range"]) if said["promise"] else []
    if not dtype.is_integer and (offsets or word or len(parts) > 1):
        raise UsageError(f"`{'offsets' if offsets else word or 'or'}` needs an integer dtype")
    if (offsets and word not in (None, "distinct")) or word == "offsets" or (len(parts) > 1 and (offsets or word)):
        raise UsageError(f"cannot read {text!r}: a tensor has one theory, and {HELP}")
    if offsets and (said["rows"] or said["marker"] is not None):
        raise UsageError("offsets may be `distinct`, but not in rows or except a marker")
    if said["longest"] is not None and not offsets:
        raise UsageError("`at most L apart` is said of `offsets LOW..HIGH`")
    ends = [_ends(part, may_be_one=len(parts) > 1) for part in parts]
    longest = [] if said["longest"] is None else [parse_expression(said["longest"])]
    named = [name for node in (*(n for pair in ends for n in pair), *longest) for name in names_in(node)]
    pieces = [_range(pair, dtype) for pair in ends]
    if word == "permutation" and word not in loaded:
        return _permutation(pieces, dtype, multiply_out(sizes)), named
    if not (pieces or word):
        return None, []
    pieces = pieces or [(const(dtype.limits[0]), const(dtype.limits[1]))]
    if word not in (None, "distinct") and (word != "sorted" or word in loaded):
        return LoadedContents(*pieces[0], name=word), named
    contents = replace(_joined(pieces), offsets=offsets, distinct=word == "distinct", sorted=word == "sorted")
    contents = replace(contents, in_rows=bool(said["rows"]), longest=next(map(integer, longest), None))
    if said["marker"] is not None:
        contents = _marked(contents, _range(_ends(said["marker"], may_be_one=True), dtype))
    return contents, [] if dtype.is_float else named


def _permutation(pieces: Sequence[_Piece], dtype: DType, count: Term) -> Contents:
    if pieces:
        raise UsageError("a `permutation` takes no range: it has each of 0, 1, 2, ... once")
    if not count.free and count.integer - 1 > dtype.limits[1]:
        raise UsageError(f"{dtype} cannot hold {count - 1}")
    return Contents(ZERO, count - 1, distinct=True)


def _joined(pieces: Sequence[_Piece]) -> Contents:
    inner = [end for piece in pieces for end in piece][:-1]
    if len(pieces) > 1 and any(end.free for end in inner):
        raise UsageError("of ranges joined by `or`, only the last may name a size, and only at its high end")
    gaps = [(below.integer + 1, above.integer - 1) for (_, below), (above, _) in pairwise(pieces)]
    if any(first > last + 1 for first, last in gaps):
        raise UsageError("ranges joined by `or` go in rising order, and do not overlap")
    return Contents(pieces[0][0], pieces[-1][1], holes=tuple(gap for gap in gaps if gap[0] <= gap[1]))


def _marked(contents: Contents, marker: _Piece) -> Contents:
    least, value = contents.least, marker[0]
    if value is marker[1] and value is not least and value in (contents.greatest, contents.greatest + 1):
        return replace(contents, greatest=value, padded=True)
    if value is not marker[1] or value.free or least.free or value.integer > least.integer:
        raise UsageError(
            "`except` takes one number that is at most the range's low end, as in 0..S-1 distinct except -1; "
            "or the high end or the number after it, as in 0..T-1 distinct except T"
        )
    holes = () if value is least else _joined([marker, (least, contents.greatest)]).holes
    return replace(contents, least=value, holes=holes, marked=True)


def _ends(text: str, *, may_be_one: bool = False) -> list[ast.expr]:
    ends = text.split("..") * (1 + (may_be_one and ".." not in text))
    if len(ends) != 2 or "..." in text or not all(end.strip() for end in ends):
        raise UsageError(f"a range is LOW..HIGH, as in 0..V-1, not {text.strip()!r}")
    return [parse_expression(end) for end in ends]


def _range(ends: list[ast.expr], dtype: DType) -> _Piece:
    if not dtype.is_float and any("inf" in names_in(end) for end in ends):
        raise UsageError(f"{dtype} has no infinities")
    least, greatest = map(_real if dtype.is_float else integer, ends)
    low, high = (-dtype.largest, dtype.largest) if dtype.is_float else dtype.limits
    for end, node in zip((least, greatest), ends, strict=True):
        if end.op is TermOp.CONST and not low <= end.data <= high:
            raise UsageError(f"{dtype} cannot hold {ast.unparse(node)}")
    if least is reals.INFINITY or greatest is reals.MINUS_INFINITY:
        raise UsageError("a range may start at -inf and end at inf, but not the other way round")
    if TermOp.INFINITY in (least.op, greatest.op):
        if dtype == F8E4M3:
            raise UsageError(f"{dtype} has no infinities")
    elif (gap := greatest - least).op is TermOp.CONST and gap.data < 0:
        raise UsageError("the range is empty")
    return least, greatest


def _real(node: ast.expr) -> Term:
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return reals.negative(_real(operand))
        case ast.UnaryOp(op=ast.UAdd(), operand=operand):
            return _real(operand)
        case ast.Name(id="inf"):
            return reals.INFINITY
        case ast.Constant(value=float(value)) if math.isfinite(value):
            return const(Fraction(repr(value)))
        case ast.Constant(value=float()):
            raise UsageError("the number is too large; an infinite end is written inf or -inf")
    if names_in(node):
        raise UsageError(f"the range of a float tensor has numbers for ends, not {ast.unparse(node)}")
    return integer(node)
