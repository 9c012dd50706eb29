"""Rewrites of a case's source that keep its meaning. Each changes a parsed module in place."""

import ast
import copy
import random


def _kernels(module):
    functions = (node for node in module.body if isinstance(node, ast.FunctionDef))
    return [f for f in functions if any(ast.unparse(d) == "triton.jit" for d in f.decorator_list)]


def _inside(functions, kind):
    """Decorators are left out: they are host code."""
    return [node for f in functions for statement in f.body for node in ast.walk(statement) if isinstance(node, kind)]


def _assigned(kernel):
    return {name.id for name in _inside([kernel], ast.Name) if isinstance(name.ctx, ast.Store)}


def _blocks(kernel):
    nodes = [kernel, *_inside([kernel], ast.For | ast.While | ast.If)]
    return [getattr(node, part) for node in nodes for part in ("body", "orelse") if hasattr(node, part)]


def renaming(module, case, rng):
    """The kernels and their variables. A parameter keeps its name, which the host may use."""
    for kernel in _kernels(module):
        old = sorted(_assigned(kernel) - {parameter.arg for parameter in kernel.args.args})
        new = dict(zip(old, (f"v{number}" for number in rng.sample(range(1000), len(old))), strict=True))
        for name in _inside([kernel], ast.Name):
            name.id = new.get(name.id, name.id)
        for name in ast.walk(module):
            if isinstance(name, ast.Name) and name.id == kernel.name:
                name.id += "_renamed"
        kernel.name += "_renamed"


_MIRRORED = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE, ast.Eq: ast.Eq, ast.NotEq: ast.NotEq}


def operand_order(module, case, rng):
    for node in _inside(_kernels(module), ast.BinOp | ast.Compare | ast.Call):
        if rng.random() < 0.3:
            continue
        match node:
            case ast.BinOp(op=ast.Add() | ast.Mult() | ast.BitAnd() | ast.BitOr()):
                node.left, node.right = node.right, node.left
            case ast.Compare(ops=[op], comparators=[right]) if type(op) in _MIRRORED:
                node.left, node.ops, node.comparators = right, [_MIRRORED[type(op)]()], [node.left]
            case ast.Call(func=ast.Attribute(attr="maximum" | "minimum")):
                node.args.reverse()


def helpers(module, case, rng):
    """Moves the right-hand sides of some assignments into functions of their own."""
    for kernel in _kernels(module):
        constexprs = {parameter.arg for parameter in kernel.args.args if parameter.annotation}
        local = _assigned(kernel) | {parameter.arg for parameter in kernel.args.args}
        candidates = []
        for node in _inside([kernel], ast.Assign | ast.AugAssign):
            names = sorted({name.id for name in ast.walk(node.value) if isinstance(name, ast.Name)} & local)
            candidates += [(node, names)] if set(names) - constexprs else []
        for node, names in rng.sample(candidates, min(4, len(candidates))):
            name, parameters = f"step_{node.lineno}", (n + ": tl.constexpr" * (n in constexprs) for n in names)
            helper = f"@triton.jit\ndef {name}({', '.join(parameters)}):\n    return {ast.unparse(node.value)}"
            module.body.insert(module.body.index(kernel), ast.parse(helper).body[0])
            node.value = ast.parse(f"{name}({', '.join(names)})", mode="eval").body


def loop_form(module, case, rng):
    """A rising `for` becomes a `while`, or one that counts its trips."""
    for block in [block for kernel in _kernels(module) for block in _blocks(kernel)]:
        for loop in [s for s in block if isinstance(s, ast.For) and ast.unparse(s.iter.func) in ("range", "tl.range")]:
            bounds = [f"({ast.unparse(bound)})" for bound in loop.iter.args]
            start, stop, step = ("(0)", *bounds, "1") if len(bounds) == 1 else (*bounds, "1")[:3]
            index, trip = loop.target.id, f"trip_{loop.lineno}"
            if step.startswith("(-"):
                continue
            if step == "1" or rng.random() < 0.5:
                new = ast.parse(f"{trip} = {start}\nwhile {trip} < {stop}:\n {index} = {trip}\n {trip} += {step}").body
            else:
                span = stop if start == "(0)" else f"tl.maximum({stop} - {start}, 0)"
                new = ast.parse(
                    f"for {trip} in range(tl.cdiv({span}, {step})):\n {index} = {start} + {trip} * {step}"
                ).body
            # The inner loops' lists of statements are yet to be visited, so this one is reused.
            loop.body[:] = [new[-1].body[0], *loop.body, *new[-1].body[1:]]
            new[-1].body = loop.body
            block[block.index(loop) : block.index(loop) + 1] = new


def block_sizes(module, case, rng):
    """Doubles, throughout the host code, a power of two that is no dimension of an input."""
    kernels = _kernels(module)
    host = [node for node in module.body if node not in kernels and getattr(node, "name", "") != "reference"]
    host += [decorator for kernel in kernels for decorator in kernel.decorator_list]
    numbers = [n for node in host for n in ast.walk(node) if isinstance(n, ast.Constant) and type(n.value) is int]
    tiles = {n.value for n in numbers if n.value >= 32 and n.value.bit_count() == 1}
    if choices := sorted(tile for tile in tiles if not any(str(tile) in arg for arg in case["args"])):
        chosen = rng.choice(choices)
        for number in numbers:
            number.value *= 2 if number.value == chosen else 1


REWRITES = (renaming, operand_order, helpers, loop_form, block_sizes)


def rewritten(source, case, rewrite, seed=0):
    """None if the rewrite finds nothing to change."""
    original = ast.parse(source)
    module = copy.deepcopy(original)
    rewrite(module, case, random.Random(seed))
    return None if ast.unparse(module) == ast.unparse(original) else ast.unparse(module)
