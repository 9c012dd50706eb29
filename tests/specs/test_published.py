"""What a published version means never changes: published.json has each node's call, place and values.

`python tests/specs/test_published.py` adds the versions that it lacks, and leaves the others as they are.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from spec_values import shape_of

from formalera import specs
from formalera.domains.polyhedra import Facts
from formalera.domains.terms.evaluate import evaluate
from formalera.specs.catalogue.library import find

FILE = Path(__file__).with_name("published.json")
PINNED = json.loads(FILE.read_text())


def scrambled(*parts):
    """Arbitrary integers that are the same on every machine, so that no input has to be stored or allocated."""
    state = 1
    for part in parts:
        state = (state + np.asarray(part, np.int64)) % 2147483647
        state = (state * state + 48271 * state + 12345) % 2147483647
    return state >> 4


def digests(spec):
    """For each output, a weighted sum of elements: the first, the last, and a sample. Inputs often tie."""
    length = 600 if spec.id.endswith(("prefill", "decode")) else 5  # Past a window of 512.
    sizes = dict.fromkeys(spec.signature.sizes, length)
    tensors = {tensor.name: (number, tensor.contents) for number, tensor in enumerate(spec.signature.tensors)}

    def read(name, at):
        number, contents = tensors[name]
        drawn = scrambled(number, *at)
        return drawn % (evaluate(contents.greatest, sizes) + 1) if contents else (drawn % 64 - 31.5) / 32

    for output in spec.outputs:
        points = np.arange(12 if "sum" in output.formula.ops else 2048)
        at = {
            index: np.array([0, n - 1, *scrambled(100 + axis, points[2:]) % n])
            for axis, (index, n) in enumerate(zip(output.indices, shape_of(output, sizes), strict=True))
        }
        yield float(np.sum(evaluate(output.formula, {**sizes, **at}, read) * (1 + points / len(points))))


def declared(tensor):
    shape = ",".join(str(size.data) for size in tensor.sizes)
    contents = getattr(tensor, "contents", None)
    text = f"{tensor.name}={tensor.dtype.name}[{shape}]"
    return f"{text} in {contents.least.data}..{contents.greatest.data}" if contents else text


def meaning(spec_id):
    spec, (node,) = specs.load(spec_id), find(spec_id)[1]
    assert all(tensor.layout == "contiguous" for tensor in spec.signature.tensors) and not spec.signature.mutable
    spans = {size.data: Facts.of(spec.signature.domain).bounds(size) for size in spec.signature.sizes}
    return {
        "call": " -> ".join(" ".join(map(declared, side)) for side in (spec.signature.parameters, spec.outputs)),
        "sizes": {name: [int(span.lo), int(span.hi)] for name, span in spans.items()},
        "flow": [node.reads, node.writes],
        "layers": hex(sum(1 << layer for layer in node.layers)),
        "optional": node.optional,
        "values": [*digests(spec)],
    }


def test_the_library_has_the_pinned_nodes_in_their_order():
    assert specs.spec_ids() == list(PINNED)


@pytest.mark.parametrize("spec_id", PINNED)
def test_a_node_means_what_was_published(spec_id):
    pinned = PINNED[spec_id]
    assert meaning(spec_id) == {**pinned, "values": pytest.approx(pinned["values"], rel=1e-9)}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(PINNED.get(name) or meaning(name))}" for name in specs.spec_ids())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
