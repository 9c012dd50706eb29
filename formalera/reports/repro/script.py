"""Writes a script that shows a finding on real Triton: the files of `standalone/`, with the witness filled in."""

from __future__ import annotations

import ast
import base64
import math
import pprint
import re
import textwrap
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from formalera.domains.core.dtypes import BF16X3, F22, TF32, DType
from formalera.domains.terms import Term, const, var
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.placement import is_placement
from formalera.engine.ir.signature import Buffer, LoadedContents, Scalar, Signature
from formalera.engine.ir.verdict import Code, Fault, Invocation, Witness
from formalera.engine.refute.replay import Inputs, Pattern
from formalera.engine.refute.replay.layout import numbers
from formalera.engine.refute.replay.tiles import Array
from formalera.engine.refute.witnesses.calls import planted_inputs
from formalera.reports.results import sizes_text
from formalera.reports.terminal import title
from formalera.runtime.errors import UsageError
from formalera.runtime.files import check_report, write
from formalera.runtime.store import Record

_MOST_ELEMENTS = 1 << 22  # Of an input that the script holds.
_FEW_ELEMENTS = 1 << 14  # If the fault is not one of values, and the problem has inputs of its own.
_BUSY = 1 << 24  # Elements.
_DATA = (ast.Expression, ast.Constant, ast.Dict, ast.List, ast.Tuple, ast.UnaryOp, ast.USub, ast.Load)
_FLOATS = {"f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "bf16": "bfloat16"}

# What the script looks for, from what the replay showed. The first match counts.
_ELEMENT = r"(?P<output>[\w.]+)\[(?P<element>[\d, ]*)\]"
_CHECKS = (
    ("value", rf"{_ELEMENT}: kernel (?P<wrong>\S+), spec (?P<right>\S+)$"),
    ("trials", rf"{_ELEMENT}: (?P<right>\S+) after one run, (?P<wrong>\S+) after a trial"),
    ("undefined", rf"{_ELEMENT} (is never written|comes from)"),
    ("differs", r"[\w.]+ is never read; "),
    ("changed", r"(?P<input>[\w.]+)\[[\d, ]*\] was "),
    ("starts", r"built after torch\.manual_seed\((?P<seed>\d+)\), (?P<weight>[\w.]+?)(\.T)?\["),
    ("state", r"keeps state: a (second|later) call|.* from one call, .* from the next"),
    ("compiled", r".*(breaks the promise|the pipeliner has)|warp \d+ of program"),
    ("grid", r"the grid is"),
    ("raises", r"raises (?P<error>\w+)"),
    ("raises", r"`\w+` does not compile"),
    ("launch", r"cannot be launched"),
    ("access", r"program .*(\b(reads|writes|updates) \w+\[|takes (an address|a mask))"),
)


def write_script(path: Path, finding_id: str, record: Record) -> None:
    check_report(path, "--repro")
    write(path, script_of(finding_id, record))


def _template() -> str:
    """The parts as one module: the last one's docstring, their imports of libraries, and each one's code."""
    imports, bodies = set[tuple[bool, str]](), []
    for name in "case", "callee", "interpreter", "main":
        source = (Path(__file__).with_name("standalone") / f"{name}.py").read_text()
        tree = ast.parse(source)
        header = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports |= {(isinstance(node, ast.ImportFrom), ast.unparse(node)) for node in header}
        bodies.append(source.split("\n", header[-1].end_lineno or 0)[-1].strip())
    kept = "\n".join(text for _, text in sorted(imports) if not text.startswith("from formalera"))
    return f'"""{ast.get_docstring(tree, clean=False)}"""\n\n{kept}\n\n' + "\n\n\n".join(bodies) + "\n"


def _literal(value: object) -> str:
    """The store may have come with a checkout, so what it holds enters a script as data or not at all."""
    text = pprint.pformat(value, width=116, sort_dicts=False)
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse(text, mode="eval"))
        if all(node.id in ("inf", "nan") if isinstance(node, ast.Name) else isinstance(node, _DATA) for node in nodes):
            return text
    raise UsageError("the finding holds something other than literals; check its target again to renew it")


def _needs_tensor_cores(fault: Fault) -> bool:
    """Triton's interpreter multiplies matrices in full precision, so it cannot show what their formats lose."""
    stops = [step.format for step in fault.bound.steps if step.note] if fault.bound else []
    words = re.findall(r"\w+", " ".join([fault.message, *stops]))
    return fault.kind == "PRECISION" and any(dtype.name in words for dtype in (TF32, BF16X3, F22))


def script_of(finding_id: str, record: Record) -> str:
    fault, invocation = record.fault, record.fault.invocation
    if invocation is None or not fault.witnesses or fault.witnesses[0].draw is None:
        raise UsageError(
            f"{finding_id} has no call that a script could repeat: that takes a function or a class at the top "
            "of a file or module, with literal arguments. A recorded script shows its findings itself"
        )
    witness, recipes = fault.witnesses[0], fault.witnesses[0].draw.recipes
    sizes, signature, harness = _terms(witness.sizes), invocation.signature, invocation.harness
    check, circumstances = _check(fault, witness, invocation), witness.circumstances
    # What only compiled code shows may take many programs, or some luck.
    others = [*(_terms(other.sizes) for other in fault.witnesses[1:]), _enlarged(signature, sizes)]
    can_draw = check["check"] == "compiled" and not any(map(_is_constrained, signature.tensors))
    usual = {size: n for size, n in sizes.items() if not is_placement(size)}
    case: dict[str, Any] = {
        "finding": [
            f"{finding_id}  {title(fault)}  {record.kernel}: {fault.message}",
            f"expected at {sizes_text(witness) or 'the given sizes'}: {witness.shows}",
            *filter(None, [str(circumstances)]),
        ],
        "path": invocation.path,
        "module": invocation.module,
        "function": invocation.attribute,
        "reference": invocation.reference,
        "harness": harness and asdict(harness),
        "arguments": _arguments(signature, sizes),
        "mutable": sorted(signature.mutable),
        "answers": dict(circumstances.answers),
        "earlier": [(_arguments(signature, usual | _terms(at)), count) for at, count in circumstances.earlier],
        "larger": [_arguments(signature, other) for other in others if can_draw and other != sizes],
        "keywords": invocation.keywords,
        "backward": invocation.backward,
        "tolerance": invocation.tolerance or 0.0,
        "tensor_cores": _needs_tensor_cores(fault),
        "bands": [(band.element, band.least, band.greatest) for band in witness.bands],
        "rows": {t.name: r.rows for t, r in zip(signature.tensors, recipes, strict=False) if r},
        "config": witness.config,
        "programs": witness.programs,
        "line": fault.location.line if fault.location else None,
        **check,
    }
    data = _data(witness, invocation, sizes, floats_matter=check["check"] in ("value", "trials", "changed", "differs"))
    if harness and check["check"] == "value" and len(data) < len(signature.tensors):
        case["check"] = "differs"  # On the problem's own inputs.
    entries = "".join(f"    {_literal(name)}: (\n{_quoted(text)}    ),\n" for name, text in data.items())
    before, _, after = _template().partition("CASE: dict[str, Any] = {}")
    filled = _literal(case)
    # The data goes last, so that the script can be read from the top.
    after = after.replace('if __name__ == "__main__":', f'DATA |= {{\n{entries}}}\n\nif __name__ == "__main__":')
    return f"{before}inf, nan = math.inf, math.nan\nCASE: dict[str, Any] = {filled}{after}"


def _terms(sizes: Mapping[str, int]) -> dict[Term, int]:
    return {var(name): size for name, size in sizes.items()}


def _enlarged(signature: Signature, sizes: dict[Term, int]) -> dict[Term, int]:
    """Doubles each size in turn, within the domain, until there is work for a whole GPU."""

    def fits(point: Mapping[Term, int]) -> bool:
        counts = (math.prod(numbers(tensor.extents, point)) for tensor in signature.tensors)
        return max(counts, default=0) <= _BUSY and bool(evaluate(signature.domain, point))

    for size in signature.sizes:
        while 0 < sizes[size] < _BUSY and fits(larger := sizes | {size: 2 * sizes[size]}):
            sizes = larger
    return sizes


def _quoted(text: str) -> str:
    return textwrap.indent("".join(f'"{text[at : at + 108]}"\n' for at in range(0, len(text), 108)), " " * 8)


def _check(fault: Fault, witness: Witness, invocation: Invocation) -> dict[str, Any]:
    if fault.code == Code.CANNOT_LAUNCH:
        return {"check": "launch"}
    for check, pattern in _CHECKS:
        if (match := re.match(pattern, witness.shows)) and (fault.kind != "RACE" or check == "compiled"):
            found: dict[str, Any] = {"check": check, **match.groupdict()}
            if "element" in found:
                name, names = found["output"], invocation.outputs
                found["element"] = tuple(map(int, re.findall(r"\d+", found["element"])))
                if name in names or re.fullmatch(r"output\d*", name):
                    found["position"] = names.index(name) if name in names else int(name.removeprefix("output") or 0)
                elif name not in (tensor.name for tensor in invocation.signature.tensors):
                    return {"check": "none"}
            return found
    return {"check": "race" if fault.kind == "RACE" else "none"}


def _stored(tensor: Buffer) -> str:
    """A numpy format that holds every element exactly."""
    dtype = tensor.dtype
    if dtype.is_float:
        return "<f8" if dtype.bits == 64 else "<f4"
    return "?" if dtype.kind == "bool" else f"<{dtype.kind[0]}{dtype.bits // 8}"


def _arguments(signature: Signature, sizes: Mapping[Term, int]) -> list[dict[str, Any]]:
    return [_argument(parameter, sizes) for parameter in signature.parameters]


def _torch_name(dtype: DType) -> str:
    return "bool" if dtype.kind == "bool" else _FLOATS.get(dtype.name, f"{dtype.kind}{dtype.bits}")


def _argument(parameter: Buffer | Scalar, sizes: Mapping[Term, int]) -> dict[str, Any]:
    if isinstance(parameter, Scalar):
        value = parameter.passed(lambda term: evaluate(term, sizes), _torch_name)
        return {"name": parameter.name, "torch" if isinstance(parameter.value, DType) else "value": value}
    shape, strides, offset = parameter.placement({size: const(value) for size, value in sizes.items()})
    return {
        "name": parameter.name,
        "dtype": _torch_name(parameter.dtype),
        "shape": numbers(shape, sizes),
        "strides": numbers(strides, sizes),
        "offset": numbers([offset], sizes)[0],
        "stored": _stored(parameter),
        **({"is_number": True} if parameter.is_number else {}),
    }


def _data(
    witness: Witness, invocation: Invocation, sizes: Mapping[Term, int], *, floats_matter: bool
) -> dict[str, str]:
    draw = witness.draw
    assert draw is not None
    inputs, data = planted_inputs(invocation.signature, sizes, Pattern.of(draw), draw.overrides), {}
    for tensor in invocation.signature.tensors:
        shape = numbers(tensor.sizes, sizes)
        is_set = any(name == tensor.name for name, _ in draw.overrides)
        is_idle = invocation.harness and tensor.dtype.is_float and not (floats_matter or is_set)
        if not math.prod(shape):
            data[tensor.name] = _packed(b"")
        elif isinstance(tensor.contents, LoadedContents):  # Only the theory could draw them again.
            listed = sorted((at, value) for (name, at), value in draw.overrides.items() if name == tensor.name)
            if len(listed) < math.prod(shape):
                raise UsageError(
                    f"the witness needs the {math.prod(shape)} elements that `{tensor.contents.name}` drew for "
                    f"{tensor.name}: too many for a finding to keep"
                )
            data[tensor.name] = _packed(np.array([value for _, value in listed], _stored(tensor)).tobytes())
        elif tensor.name in inputs.repeated and (row := _repeated(inputs, tensor.name, shape)).size <= _MOST_ELEMENTS:
            data[tensor.name] = _packed(row.astype(_stored(tensor)).tobytes())
        elif math.prod(shape) <= (_FEW_ELEMENTS if is_idle else _MOST_ELEMENTS):
            elements = np.broadcast_to(inputs.read(tensor.name, np.ix_(*map(range, shape))), shape)
            data[tensor.name] = _packed(elements.astype(_stored(tensor)).tobytes())
        elif invocation.harness:
            continue  # The problem has its own.
        elif floats_matter or is_set or _is_constrained(tensor):
            raise UsageError(
                f"the witness needs the {math.prod(shape)} elements of {tensor.name}: too many for a script"
            )
    return data


def _repeated(inputs: Inputs, name: str, shape: tuple[int, ...]) -> Array:
    """The parts of rows that fill the tensor when they are repeated."""
    recipe = inputs.tensors[name].recipe
    length = min(shape[-1], recipe.period) if recipe and not recipe.height else shape[-1]
    rows = np.arange(inputs.repeated[name])[:, None]
    return inputs.read(name, [*[np.array(0)] * len(shape), rows, np.arange(length)][-len(shape) :])


def _packed(data: bytes) -> str:
    return base64.b85encode(zlib.compress(data)).decode()


def _is_constrained(tensor: Buffer) -> bool:
    return tensor.contents is not None and not tensor.dtype.is_float
