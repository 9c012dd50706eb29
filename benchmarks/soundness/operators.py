"""The mutation operators. Each takes a node and its function, and yields the texts that could stand in its place."""

import ast
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

Texts = Iterator[str]
text = ast.unparse

_MASK_POSITIONS = {"tl.load": 1, "tl.store": 2, "tl.atomic_add": 2}
_RANGES = {"range", "tl.range", "tl.static_range"}
_COMPARISONS = {
    ast.Lt: (ast.LtE, ast.NotEq),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
    ast.Eq: (ast.NotEq, ast.LtE),
    ast.NotEq: (ast.Eq, ast.Gt),
}
_ARITHMETIC = {
    ast.Add: (ast.Sub,),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Add,),
    ast.Div: (ast.Mult,),
    ast.FloorDiv: (ast.Mod,),
    ast.Mod: (ast.FloorDiv,),
}
_FUNCTIONS = {
    "tl.maximum": ("tl.minimum",),
    "tl.minimum": ("tl.maximum",),
    "tl.max": ("tl.min", "tl.sum"),
    "tl.sum": ("tl.max",),
    "tl.exp": ("tl.exp2",),
    "tl.exp2": ("tl.exp",),
    "tl.log": ("tl.log2",),
    "tl.sqrt": ("tl.rsqrt",),
    "tl.rsqrt": ("tl.sqrt",),
    "tl.sigmoid": ("tl.exp",),
    "tl.cumsum": ("tl.cumprod",),
    "tl.atomic_add": ("tl.store", "tl.atomic_max"),
    "tl.store": ("tl.atomic_add",),
    "tl.program_id": ("tl.num_programs",),
}
_DTYPES = {
    "tl.float32": ("tl.float16", "tl.bfloat16", "tl.int32"),
    "tl.float16": ("tl.bfloat16", "tl.float32"),
    "tl.int64": ("tl.int32", "tl.int16", "tl.uint32"),
    "torch.float32": ("torch.float16", "torch.bfloat16"),
    "torch.int64": ("torch.int32",),
}
_HOST_FUNCTIONS = {
    "torch.zeros": ("torch.empty", "torch.ones"),
    "torch.zeros_like": ("torch.empty_like",),
    "torch.empty": ("torch.zeros",),
    "torch.empty_like": ("torch.zeros_like",),
    "min": ("max",),
    "max": ("min",),
}


def _with(node: ast.AST, **fields: Any) -> str:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return text(changed)


def _parsed(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _callee(node: ast.AST) -> str:
    return text(node.func) if isinstance(node, ast.Call) else ""


def _each(items: list[ast.expr], *templates: str) -> Iterator[list[ast.expr]]:
    """The list, with one item at a time put into each template."""
    for at, item in enumerate(items):
        for template in () if isinstance(item, ast.Starred) else templates:
            yield [*items[:at], _parsed(template.format(f"({text(item)})")), *items[at + 1 :]]


def _swaps(items: list[ast.expr]) -> Iterator[list[ast.expr]]:
    return ([*items[:at], items[at + 1], items[at], *items[at + 2 :]] for at in range(len(items) - 1))


def _renamed(node: ast.AST, table: Mapping[str, tuple[str, ...]]) -> Texts:
    return iter(table.get(text(node), ()) if isinstance(node, ast.Attribute | ast.Name) else ())


def masks(node: Any, _: ast.AST) -> Texts:
    if position := _MASK_POSITIONS.get(_callee(node)):
        yield _with(node, args=node.args[:position], keywords=[])
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd):
        yield from (text(node.left), text(node.right), _with(node, op=ast.BitOr()))
    if _callee(node) == "tl.where":
        condition, chosen, other = node.args
        yield from (text(chosen), _with(node, args=[condition, other, chosen]))


def padding(node: Any, _: ast.AST) -> Texts:
    if _callee(node) == "tl.load" and any(keyword.arg == "mask" for keyword in node.keywords):
        rest = [keyword for keyword in node.keywords if keyword.arg != "other"]
        yield _with(node, keywords=rest)
        for other in "0.0", "1.0", "-10000.0", "-float('inf')":
            yield _with(node, keywords=[*rest, ast.keyword("other", _parsed(other))])


def bounds(node: Any, _: ast.AST) -> Texts:
    if isinstance(node, ast.Compare) and not isinstance(getattr(node.comparators[0], "value", None), str):
        yield from (_with(node, ops=[op(), *node.ops[1:]]) for op in _COMPARISONS.get(type(node.ops[0]), ()))
        yield from (_with(node, comparators=items) for items in _each(node.comparators, "{} - 1", "{} + 1"))
    if _callee(node) in _RANGES:
        yield from (_with(node, args=items) for items in _each(node.args, "{} - 1", "{} + 1", "{} * 2"))
    if _callee(node) == "tl.cdiv":
        yield from (form.format(*map(text, node.args)) for form in ("({}) // ({})", "({}) // ({}) + 1"))


def corners(node: Any, _: ast.AST) -> Texts:
    """Right at the least sizes, or on most values."""
    if _callee(node) == "tl.program_id":
        yield from (form.format(text(node)) for form in ("tl.minimum({}, 4)", "{} % 8", "{} ^ 1"))
    if _callee(node) in _RANGES and len(node.args) == 3:
        start, stop, step = map(text, node.args)
        yield _with(node, args=[node.args[0], _parsed(f"tl.minimum({stop}, ({start}) + 2 * ({step}))"), node.args[2]])
        yield _with(node, args=[node.args[0], _parsed(f"({stop}) // ({step}) * ({step})"), node.args[2]])
    if _callee(node) in ("tl.exp", "tl.exp2", "tl.rsqrt", "tl.sigmoid", "tl.sum"):
        clamped = _each(node.args[:1], "tl.minimum({}, 30.0)", "tl.maximum({}, -5.0)")
        yield from (_with(node, args=[*first, *node.args[1:]]) for first in clamped)


def strides(node: Any, function: Any) -> Texts:
    if _callee(node) in _MASK_POSITIONS:
        yield from (_with(node, args=[*first, *node.args[1:]]) for first in _each(node.args[:1], "{} + 1", "{} - 1"))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and isinstance(node.right, ast.Name):
        parameters = [argument.arg for argument in function.args.args]
        if node.right.id in parameters:
            at = parameters.index(node.right.id)
            others = [f"{node.right.id} - 1", f"{node.right.id} + 1", *parameters[max(at - 1, 0) : at + 2]]
            yield from (_with(node, right=_parsed(other)) for other in others)


def variables(node: Any, function: Any) -> Texts:
    """A local for the one that was bound before it, such as a stale maximum."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        stores = [n for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
        bound = list(dict.fromkeys(n.id for n in sorted(stores, key=lambda n: n.lineno) if n.lineno < node.lineno))
        if node.id in bound[1:]:
            yield bound[bound.index(node.id) - 1]
        yield from (name for name in bound if name.split("_")[0] == node.id.split("_")[0])


def constants(node: Any, _: ast.AST) -> Texts:
    match node:
        case ast.Constant(value=bool(flag)):
            yield repr(not flag)
        case ast.Constant(value=int(number)):
            yield from map(repr, (number + 1, number - 1))
        case ast.Constant(value=float(number)):
            yield from map(repr, (0.0, -number, number * 2, number * 1.01) if number else (1.0, 0.001))
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value="inf" | "-inf" as infinity)]):
            yield from ("0.0", infinity.replace("inf", "10000.0"), infinity.replace("inf", "1e30"), f"-{text(node)}")


def arithmetic(node: Any, _: ast.AST) -> Texts:
    if isinstance(node, ast.BinOp | ast.AugAssign):
        yield from (_with(node, op=op()) for op in _ARITHMETIC.get(type(node.op), ()))
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        yield text(node.left)
    if isinstance(node, ast.UnaryOp):
        yield text(node.operand)
    yield from _renamed(node, _FUNCTIONS)


def axes(node: Any, _: ast.AST) -> Texts:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Tuple):
        yield from (_with(node, slice=ast.Tuple(items)) for items in _swaps(node.slice.elts))
    if _callee(node) == "tl.trans":
        yield text(node.args[0])
    if _callee(node) == "tl.dot":
        yield _with(node, args=next(_swaps(node.args)))


def casts(node: Any, _: ast.AST) -> Texts:
    yield from _renamed(node, _DTYPES)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "to":
        yield text(node.func.value)
    if _callee(node) in ("tl.sum", "tl.exp", "tl.dot"):
        yield f"{text(node)}.to(tl.bfloat16).to(tl.float32)"
    if _callee(node) == "tl.program_id":
        yield from (f"{text(node)}.to(tl.{dtype}).to(tl.int32)" for dtype in ("int8", "int16"))


def statements(node: Any, function: Any) -> Texts:
    match node:
        case ast.AugAssign(target=target, value=value):
            yield from ("pass", f"{text(target)} = {text(value)}")
        case ast.Expr(value=ast.Call()) | ast.Return(value=None):
            yield from ("pass", f"{text(node)}; {text(node)}")
        case ast.Assign(targets=[ast.Name(id=name)]):
            if any(isinstance(n, ast.Name) and n.id == name and n.lineno < node.lineno for n in ast.walk(function)):
                yield "pass"


def grids(node: Any, function: ast.AST) -> Texts:
    if _callee(node) == "triton.cdiv":
        yield from (form.format(*map(text, node.args)) for form in ("({}) // ({})", "max(({}) // ({}), 1)"))
    if isinstance(node, ast.Tuple) and any(_is_grid(node, parent) for parent in ast.walk(function)):
        changed = _each(node.elts, "{} + 1", "max({} - 1, 1)", "min({}, 5)", "min({}, 65535)")
        yield from (_with(node, elts=items) for items in (*changed, *_swaps(node.elts), [*node.elts, _parsed("2")]))


def _is_grid(node: ast.Tuple, parent: ast.AST) -> bool:
    match parent:
        case ast.Call(func=ast.Subscript(slice=grid)) | ast.Lambda(body=grid):
            return grid is node
        case ast.Assign(targets=[ast.Name(id="grid")], value=grid):
            return grid is node
    return False


def configs(node: Any, _: ast.AST) -> Texts:
    if isinstance(node, ast.Constant) and type(node.value) is int and node.value >= 4:
        yield from map(repr, (node.value * 2, node.value // 2))
    if _callee(node) == "triton.next_power_of_2":
        yield from (form.format(text(node)) for form in ("max({} // 2, 1)", "min({}, 1024)", "{} * 2"))
        yield _with(node, args=[_parsed(f"max({text(node.args[0])} - 1, 1)")])
    if _callee(node) == "triton.autotune":
        yield _with(node, keywords=[keyword for keyword in node.keywords if keyword.arg in ("configs", "key")])


def host(node: Any, _: ast.AST) -> Texts:
    yield from _renamed(node, _HOST_FUNCTIONS)
    match node:
        case ast.Call(func=ast.Subscript(), args=arguments):
            yield from (_with(node, args=items) for items in _swaps(arguments))
        case ast.Call(func=ast.Attribute(attr="empty_like"), args=[tensor]):
            yield text(tensor)
        case ast.Call(func=ast.Attribute(attr="contiguous" | "clone", value=tensor)):
            yield text(tensor)
        case ast.Call(func=ast.Attribute(attr="stride", value=tensor), args=[ast.Constant(value=int(axis))]):
            yield f"{text(tensor)}.shape[{axis + 1}]"
        case ast.Call(func=ast.Attribute(attr="empty" | "zeros" | "new_empty"), args=[ast.Tuple() as shape, *rest]):
            for items in (*_swaps(shape.elts), *_each(shape.elts, "max({} - 1, 1)")):
                yield _with(node, args=[ast.Tuple(items), *rest])


class Operator(NamedTuple):
    mutate: Callable[[Any, Any], Texts]
    in_kernels: bool
    in_host: bool  # Decorators and the top of the module count as host code.


OPERATORS = {
    "mask": Operator(masks, True, False),
    "padding": Operator(padding, True, False),
    "bound": Operator(bounds, True, True),
    "corner": Operator(corners, True, False),
    "stride": Operator(strides, True, False),
    "variable": Operator(variables, True, False),
    "constant": Operator(constants, True, True),
    "arithmetic": Operator(arithmetic, True, True),
    "axis": Operator(axes, True, False),
    "cast": Operator(casts, True, True),
    "statement": Operator(statements, True, True),
    "grid": Operator(grids, False, True),
    "config": Operator(configs, False, True),
    "host": Operator(host, False, True),
}
