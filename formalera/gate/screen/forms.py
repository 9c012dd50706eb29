"""What a rollout may use in one form only: the environment, torch's flags, and a few calls.

All of these run as they are written, so they raise where they would on a GPU.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from formalera.gate.screen import allowed
from formalera.gate.screen.source import dotted

Resolve = Callable[[ast.AST], str | None]  # The module or restricted member that an expression is.

_LOGGING = ("level", "format", "datefmt", "force", "stream")
_STREAMS = ("sys.stdout", "sys.stderr")
READS = ("os.getenv", "os.environ.get")
_MARKS = tuple(f"torch.cuda.nvtx.{name}" for name in ("range_push", "range_pop", "mark"))
_PRECISION = "torch.set_float32_matmul_precision"
_FULL_PRECISION = {"torch.backends.cuda.matmul.allow_tf32": False, "torch.backends.cuda.matmul.fp32_precision": "ieee"}


@dataclass
class Effects:
    """What the admitted forms mean for the verdict."""

    tf32: bool = False  # Whether torch's float32 products may round their operands.
    reads: dict[ast.expr, tuple[str, ast.expr]] = field(default_factory=dict)  # Each variable, and the value if unset.
    written: set[str] = field(default_factory=set)


def is_by_computed_name(node: ast.AST) -> bool:
    """Whether it is `getattr(layer, f"weight_{n}")` or the like. As it runs, that may reach only a module's members.

    Triton may yet compile the function with no such check, so the name's start must rule out every guarded one.
    """
    match node:
        case ast.Call(
            ast.Name("getattr" | "hasattr" | "setattr"),
            [owner, ast.JoinedStr([ast.Constant(str(start)), *_]), *rest],
            [],
        ):
            return allowed.starts_no_guarded_name(start) and not any(isinstance(a, ast.Starred) for a in (owner, *rest))
    return False


def _is_constant(node: ast.AST, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value == value


def _writes(name: ast.expr, value: ast.expr, effects: Effects) -> bool:
    match name, value:
        case ast.Constant(str(key)), ast.Constant(str(text)) if re.fullmatch(allowed.VARIABLES.get(key, "(?!)"), text):
            effects.written.add(key)
            return True
    return False


def _reads(node: ast.expr, name: ast.expr, unset: ast.expr, effects: Effects) -> bool:
    match name:
        case ast.Constant(str(key)) if not allowed.SET_BY_MACHINES.fullmatch(key):
            effects.reads[node] = key, unset
            return True
    return False


def _others(call: ast.Call, path: Resolve, stream: str) -> list[ast.AST]:
    return [*call.args, *(k for k in call.keywords if not (k.arg == stream and path(k.value) in _STREAMS))]


def _call(call: ast.Call, path: Resolve, effects: Effects) -> Sequence[ast.AST] | None:
    match path(call.func), call.args, call.keywords:
        case callee, [name, *default], [] if callee in READS and len(default) < 2:
            unset = default[0] if default else ast.Constant(None)
            return default if not isinstance(unset, ast.Starred) and _reads(call, name, unset, effects) else None
        case "logging.basicConfig", [], keywords if all(keyword.arg in _LOGGING for keyword in keywords):
            return _others(call, path, "stream")
        case "torch.cuda.nvtx.range", [label], [] if not isinstance(label, ast.Starred):
            return [label]  # With more, it formats them, which can read any attribute.
        case callee, [precision], [] if callee == _PRECISION:
            effects.tf32 |= not _is_constant(precision, "highest")
            return [precision]
    return None


def admitted(node: ast.AST, path: Resolve, effects: Effects) -> Sequence[ast.AST] | None:
    """If the node is one of the forms, its parts that are still to be screened."""
    match node:
        case ast.Expr(ast.Call(callee, arguments, keywords) as call):
            # A range's depth differs under a profiler, and a variable's present value from machine to machine.
            if (called := path(callee)) in _MARKS:
                return [*arguments, *keywords]
            if called == "os.environ.setdefault" and len(arguments) == 2 and not keywords:
                return [] if _writes(arguments[0], arguments[1], effects) else None
            if called == "builtins.print":
                return _others(call, path, "file")
        case ast.Call():
            return _call(node, path, effects)
        case ast.Assign([ast.Subscript(owner, name)], value) if path(owner) == "os.environ":
            return [] if _writes(name, value, effects) else None
        case ast.Assign([ast.Attribute(owner, name)], value) if (flag := f"{path(owner)}.{name}") in allowed.FLAGS:
            effects.tf32 |= flag in _FULL_PRECISION and not _is_constant(value, _FULL_PRECISION[flag])
            return [value] if allowed.FLAGS[flag] is None or _is_constant(value, allowed.FLAGS[flag]) else None
        case ast.Compare(name, [ast.In() | ast.NotIn() as test], [owner]) if path(owner) == "os.environ":
            return [] if _reads(node, name, ast.Constant(isinstance(test, ast.NotIn)), effects) else None
        case ast.Attribute(ast.Attribute(owner, space), name, ast.Load()) if path(owner) == "torch.ops":
            return [] if allowed.is_free_namespace(space) and not name.startswith("__") else None
    return None


def wrapped_by(mark: ast.expr, path: Resolve) -> ast.expr | None:
    """The `f` of `@wraps(f)`. In any other form, `wraps` reads and sets attributes by computed names."""
    match mark:
        case ast.Call(callee, [ast.Name() as function], []) if dotted(callee).endswith("wraps"):
            return function if path(callee) == "functools.wraps" else None
    return None


class Unset(ast.NodeTransformer):
    """Puts in place of each read of the environment what it gives where the variable is not set."""

    def __init__(self, effects: Effects) -> None:
        self._values = {node: unset for node, (name, unset) in effects.reads.items() if name not in effects.written}

    def visit(self, node: ast.AST) -> ast.AST:
        return self.visit(self._values[node]) if node in self._values else self.generic_visit(node)
