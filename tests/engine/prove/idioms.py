"""Verifies an idiom: a kernel, its `run` and its `reference` in one text, with the options for them."""

from pathlib import Path

import formalera

HEADER = "import torch\nimport torch.nn.functional as F\nimport triton\nimport triton.language as tl\n"


def verify(source, options):
    Path("case.py").write_text(HEADER + source)
    return formalera.verify("case.py::run", reference="case.py", **options)


def assert_proved(source, options):
    report = verify(source, options)
    assert report.level == "PROVED", report.reason or report.findings


def each(slips):
    return [(name, *slip) for name, own in slips.items() for slip in own]


def with_slip(idiom, old, new):
    """The result."""
    source, options = idiom
    assert old in source
    return verify(source.replace(old, new), options).result
