"""The reference of every labelled case lowers for all its sizes, and agrees with torch."""

import tomllib
from pathlib import Path

import pytest
from beside_torch import check

from formalera import frontends
from formalera.domains.polyhedra import smallest_point
from formalera.targets.shapes import parse_signature

CASES = {
    table.parent / f"{name}.py": case
    for table in sorted(Path(__file__).parents[2].glob("cases/*/cases.toml"))
    for name, case in tomllib.loads(table.read_text()).items()
}


def points(signature):
    """The least sizes, and larger ones that differ from one another where the domain lets them."""
    domain = signature.domain
    for number, size in enumerate(signature.sizes):
        if smallest_point(domain & (size >= number + 2), signature.sizes):
            domain &= size >= number + 2
    found = (smallest_point(condition, signature.sizes) for condition in (signature.domain, domain))
    return [{size.data: value for size, value in point.items()} for point in found]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_agrees_with_torch(path):
    args, where = CASES[path]["args"], CASES[path]["where"]
    check(frontends.load_module(path).reference, args, where, *points(parse_signature(args, where)))
