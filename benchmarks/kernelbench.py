"""Lowers the references of KernelBench's levels 1 and 2, and checks each formula against torch.

    python benchmarks/kernelbench.py PATH [--eval] [--only WORD ...]

PATH is a checkout of ScalingIntelligence/KernelBench. Every problem is lowered at its own sizes. The formula is then
evaluated in float64 at sampled output elements, on normal inputs and parameters, beside the model run by torch. That
is done at the problem's own sizes where the tensors and the sums are small enough, with torch in float32. Otherwise
it is done in float64, on a copy of the problem whose size constants are shrunk, which is lowered again.
"""

import ast
import math
import time
from collections import Counter
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from common import new_parser, table

from formalera import frontends
from formalera.domains.core.budget import deep_recursion
from formalera.domains.terms.evaluate import NotEvaluable, evaluate
from formalera.engine.ir.errors import Unsupported

MOST_ELEMENTS = 1 << 25  # In the inputs and outputs together.
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-8}  # Of the largest sampled magnitude.
SAMPLES = (32, 4)  # The second, if the first needs too large a sum.
# Values above 8 become these, in order of size. The next is tried if the shapes do not fit or are too big.
LADDERS = ((8, 16, 24, 32, 40), (8, 16, 32, 64, 128), (4, 8, 12, 16, 20), (8, 8, 16, 16, 16), (8,) * 5, (4,) * 5)
ROWS = {  # By how an outcome starts.
    "agrees at its own": "Lower, and agree at the problem's own sizes to 1e-4, with torch in float32",
    "agrees at shrunk": "Lower, and agree to 1e-8 in float64 on a copy whose size constants are shrunk",
    "DIFFERS": "Lower, and differ",
    "lowered": "Lower, and are too large to check",
    "not lowered": "Do not lower",
}


def module_of(tree):
    module = ModuleType("problem")
    exec(compile(tree, "problem", "exec"), vars(module))
    return module


def shrunk(source, ladder):
    tree = ast.parse(source)
    assignments = [node for node in tree.body if isinstance(node, ast.Assign)]
    numbers = [n for node in assignments for n in ast.walk(node.value) if isinstance(n, ast.Constant)]
    for node in assignments:
        if ast.unparse(node.targets[0]) == "batch_size" and len(set(ladder)) > 1:
            node.value = ast.copy_location(ast.Constant(3), node.value)
    large = sorted({n.value for n in numbers if type(n.value) is int and n.value > 8})
    for n in numbers:
        if type(n.value) is int and n.value > 8:
            n.value = min(n.value, ladder[min(large.index(n.value), len(ladder) - 1)])
    return tree


def lowered(module, training):
    problem = frontends.Problem(module, training=training, device="h100")
    return problem, frontends.lower(problem.reference, problem.signature, "problem").spec


def agrees(module, training, dtype, positive=False):
    """Raises NotEvaluable if the check costs too much."""
    problem, spec = lowered(module, training)
    shapes = [[size.data for size in tensor.sizes] for tensor in (*spec.signature.tensors, *spec.outputs)]
    if sum(map(math.prod, shapes)) > MOST_ELEMENTS:
        raise NotEvaluable
    torch.manual_seed(0)
    model, inputs = module.Model(*module.get_init_inputs()).to(dtype).train(training), module.get_inputs()
    inputs = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    tensors = dict(zip((p.name for p in spec.signature.parameters[: problem.inputs]), inputs, strict=True))
    tensors |= {(f"self.{name}" if name in tensors else name): x for name, x in model.state_dict().items()}
    for name, x in tensors.items():
        if torch.is_tensor(x) and x.is_floating_point():
            fan_in = x[0].numel() if name.endswith("weight") and x.dim() > 1 else 1  # Keeps activations unsaturated.
            x.normal_(std=fan_in**-0.5).copy_(x.abs() if positive or name.endswith("running_var") else x)
    arrays = {name: x.clone().numpy() for name, x in tensors.items() if torch.is_tensor(x)}

    def read(name, at):
        return arrays[name][tuple(np.clip(i, 0, size - 1) for i, size in zip(at, arrays[name].shape, strict=True))]

    (output,), shape = spec.outputs, shapes[-1]
    for count in SAMPLES:
        # The first and last elements, where padding shows, and random ones.
        random = np.random.default_rng(0)
        at = [np.array([0, size - 1, *random.integers(size, size=count - 2)]) for size in shape]
        try:
            formula = output.formula if output.stable is None else output.stable
            ours = evaluate(formula, dict(zip(output.indices, at, strict=True)), read)
            break
        except NotEvaluable:
            if count == SAMPLES[-1]:
                raise
    with torch.no_grad():
        result = model(*inputs)
    theirs = result.numpy()[tuple(at)]
    if not np.isfinite(theirs).all() and not positive:
        return agrees(module, training, dtype, positive=True)
    error, scale = np.abs(ours - theirs).max(), max(np.abs(theirs).max(), 1e-3)
    return list(result.shape) == shape and np.isfinite(theirs).all() and error <= TOLERANCES[dtype] * scale


def outcome(path, training):
    """What became of a problem, and the CPU seconds that lowering it took."""
    source, start = path.read_text(), time.process_time()
    try:
        lowered(module_of(ast.parse(source)), training)
    except Unsupported as error:
        return f"not lowered: {error.reason}", None
    seconds = time.process_time() - start
    for ladder in (None, *LADDERS):
        try:
            module = module_of(shrunk(source, ladder) if ladder else ast.parse(source))
            verb = "agrees" if agrees(module, training, torch.float64 if ladder else torch.float32) else "DIFFERS"
            return f"{verb} at {'shrunk' if ladder else 'its own'} sizes", seconds
        except (NotEvaluable, Unsupported, ValueError):  # The last two: the shrunk sizes do not fit together.
            continue
    return "lowered, not checked", seconds


def main():
    parser = new_parser(__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--eval", action="store_true", help="put the modules in evaluation mode")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="problems whose path has one of these")
    options = parser.parse_args()
    paths = sorted(options.path.glob("KernelBench/level[12]/*.py"))
    if not paths:
        parser.error(f"{options.path} has no KernelBench/level1 or KernelBench/level2")
    frontends.warm_up()
    counts, times = Counter(), []
    for path in (path for path in paths if any(word in str(path) for word in options.only)):
        with deep_recursion():
            result, seconds = outcome(path, not options.eval)
        print(f"{path.parent.name}/{path.stem[:60]:60}  {result}", flush=True)
        counts[next(start for start in ROWS if result.startswith(start))] += 1
        times += [] if seconds is None else [seconds]
    rows = [(title, counts[start]) for start, title in ROWS.items()]
    rows += [("Median CPU time to build and lower one", f"{np.median(times) * 1e3:.0f} ms")] if times else []
    print(table((f"Of {counts.total()} problems", "Result"), rows))


if __name__ == "__main__":
    main()
