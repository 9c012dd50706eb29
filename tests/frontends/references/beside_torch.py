"""Lowers a reference with symbolic sizes, and compares its formulas with torch at every element."""

from dataclasses import replace
from itertools import product

import numpy as np
import torch

from formalera import frontends
from formalera.domains.terms import TRUE, all_of
from formalera.domains.terms.evaluate import evaluate
from formalera.engine.ir.signature import Buffer
from formalera.frontends.standins.tensors.memory import TORCH_DTYPES
from formalera.targets.shapes import parse_signature


def lowered(function, args, where=(), backward=False):
    signature = parse_signature(args, where)
    signature = replace(signature, domain=all_of([signature.domain, *(size <= 1 << 20 for size in signature.sizes)]))
    return frontends.lower(function, signature, "reference", backward=backward)


def _value(parameter, sizes):
    if not isinstance(parameter, Buffer):
        return parameter.value
    shape, dtype = [evaluate(size, sizes) for size in parameter.sizes], TORCH_DTYPES[parameter.dtype]
    contents = parameter.contents
    least, greatest = (evaluate(end, sizes) for end in (contents.least, contents.greatest)) if contents else (-9, 9)
    if dtype.is_floating_point:
        return (torch.rand(shape) * (greatest - least) + least if contents else torch.randn(shape)).to(dtype)
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if contents and contents.distinct:
        return (torch.randperm(greatest - least + 1)[: int(np.prod(shape))] + least).view(shape).to(dtype)
    drawn = torch.randint(least, greatest + 1, shape, dtype=dtype)
    if contents and contents.offsets:
        drawn[0], drawn[-1] = least, greatest
        return drawn.sort().values
    return drawn


def _run(function, values, count):
    """`values` past the first `count` are the gradients of the results."""
    inputs = [
        x.clone().requires_grad_(count < len(values) and x.is_floating_point()) if torch.is_tensor(x) else x
        for x in values[:count]
    ]
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple | list) else [results]
    if count == len(values):
        return results
    leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
    return [*results, *torch.autograd.grad(results, leaves, values[count:], materialize_grads=True)]


def check(function, args, where=(), *points, backward=False, everywhere=True, seeds=1):
    """Each point gives every size a value."""
    reference = lowered(function, args, where, backward)
    assert (reference.covered is TRUE) == everywhere
    for point, seed in product(points, range(seeds)):
        torch.manual_seed(seed)
        signature = reference.spec.signature
        sizes = {size: point[size.data] for size in signature.sizes}
        assert evaluate(signature.domain & reference.covered, sizes)
        values = [_value(parameter, sizes) for parameter in signature.parameters]
        named = zip(signature.parameters, values, strict=True)
        arrays = {
            p.name: (x.double() if x.is_floating_point() else x.long()).numpy() for p, x in named if torch.is_tensor(x)
        }
        for output, expected in zip(reference.spec.outputs, _run(function, values, len(args)), strict=True):
            _compare(output, expected.detach(), sizes, arrays)
    return reference


def _compare(output, expected, sizes, arrays):
    def read(name, at):
        return arrays[name][tuple(np.clip(i, 0, size - 1) for i, size in zip(at, arrays[name].shape, strict=True))]

    shape = [evaluate(size, sizes) for size in output.sizes]
    assert (shape, TORCH_DTYPES[output.dtype]) == (list(expected.shape), expected.dtype)
    at = {**sizes, **dict(zip(output.indices, np.indices(shape, sparse=True), strict=True))}
    tolerance = max(2e-5, 8 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0
    for formula in (output.formula, output.stable):
        if formula is not None:
            ours = np.broadcast_to(evaluate(formula, at, read), shape)
            np.testing.assert_allclose(ours, expected.double().numpy(), rtol=tolerance, atol=tolerance)
