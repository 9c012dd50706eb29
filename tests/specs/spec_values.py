"""The values of a spec's outputs on concrete inputs, in float64."""

import numpy as np

from formalera.domains.terms.evaluate import evaluate


def shape_of(tensor, sizes):
    return tuple(evaluate(size, sizes) for size in tensor.sizes)


def results(spec, *inputs):
    """Every element of each output. The sizes are those of the inputs, which must fit the signature."""
    tensors, inputs = spec.signature.tensors, [np.asarray(x) for x in inputs]
    pairs = list(zip(tensors, inputs, strict=True))
    sizes = {n: length for t, x in pairs for n, length in zip(t.sizes, x.shape, strict=True) if n.op == "var"}
    assert [shape_of(tensor, sizes) for tensor in tensors] == [x.shape for x in inputs]
    assert evaluate(spec.signature.domain, sizes)
    arrays = {tensor.name: x for tensor, x in pairs}

    def read(name, at):  # An arm that is not chosen may read out of range.
        return arrays[name][tuple(np.clip(i, 0, n - 1) for i, n in zip(at, arrays[name].shape, strict=True))]

    def whole(output):
        shape = shape_of(output, sizes)
        at = {**sizes, **dict(zip(output.indices, np.indices(shape, sparse=True), strict=True))}
        return np.broadcast_to(evaluate(output.formula, at, read), shape)

    return [whole(output) for output in spec.outputs]


def noise(spec, *lengths):
    """Inputs for these values of the sizes."""
    random, sizes = np.random.default_rng(0), dict(zip(spec.signature.sizes, lengths, strict=False))

    def drawn(tensor):
        if tensor.contents is None:
            return random.normal(size=shape_of(tensor, sizes))
        least, greatest = (evaluate(end, sizes) for end in (tensor.contents.least, tensor.contents.greatest))
        return random.integers(least, greatest + 1, shape_of(tensor, sizes))

    return [drawn(tensor) for tensor in spec.signature.tensors]
