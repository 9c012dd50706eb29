"""The rules that the text alone cannot settle, since they depend on what an expression is. They are checked as it runs.

A rollout may change only its own objects, and may not look at what differs between the tracer and a GPU.
"""

from __future__ import annotations

import ast
import builtins
import copy
import inspect
import sys
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, Literal, NoReturn, TypeVar

import torch
import triton.language as tl
from torch import nn
from torch.autograd.function import FunctionCtx
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.autotuner import Autotuner

from formalera.engine.ir.plan import Halt
from formalera.engine.ir.verdict import Code
from formalera.frontends.pytorch.steps.operations import ALLOCATES
from formalera.frontends.standins.base.recording import ACTIVE, Halted, here, refuse
from formalera.frontends.standins.environment.amounts import Amount
from formalera.frontends.standins.sizes.symbolic import SYMBOLIC, node_of
from formalera.frontends.standins.tensors.floats import ReadFloat
from formalera.gate.messages import FILE, MODULE
from formalera.gate.screen import allowed, forms
from formalera.gate.screen.counters import key_of, update_of
from formalera.gate.screen.source import dotted
from formalera.runtime.errors import describe

_Node = TypeVar("_Node", bound=ast.AST)
_NUMBERS = (int, float, ReadFloat, *SYMBOLIC)
_PLAIN = (*_NUMBERS, Amount, str, type(None), torch.dtype, torch.device, tl.dtype)
_FLAG_OWNERS = (torch.backends.cudnn, torch.backends.cuda.matmul)  # The screen knows which flags they have.
_TEXT, _KIND = ("str", "repr", "format"), ("type", "isinstance", "callable")


def raised_by_rollout(error: BaseException) -> bool:
    """A library may raise only because there is no GPU here."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        frames = frames.tb_next
    code = frames.tb_frame.f_code if frames else None
    is_bad_tuner = code is Autotuner.__init__.__code__ and isinstance(error, ValueError)  # It checks only names.
    return isinstance(error, SyntaxError) or is_bad_tuner or bool(code and code.co_filename == FILE)


def _is_own(value: Any) -> bool:
    """An instance whose attributes are the rollout's business."""
    return type(value).__module__ == MODULE or isinstance(value, nn.Module | FunctionCtx)


def _is_own_definition(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and value.__module__ == MODULE


def _is_stand_in(value: Any) -> bool:
    return not isinstance(value, type) and type(value).__module__.startswith("formalera.")


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    if isinstance(value, Enum):
        return _is_plain(value._value_)
    return _is_plain(value.args) if isinstance(value, Exception) else isinstance(value, _PLAIN)


def _label(value: Any) -> str:
    return f"`{value.__name__ if isinstance(value, type | FunctionType) else type(value).__name__}`"


def _own_attribute(owner: Any, name: str) -> Any:
    """Its value, if no code of a library's knows of it."""
    kind = owner if isinstance(owner, type) else type(owner)
    is_plain = all(base.__module__ == MODULE or base in (nn.Module, object, FunctionType) for base in kind.__mro__)
    return inspect.getattr_static(owner, name, None) if is_plain and not is_dataclass(kind) else None


def _is_count(value: Any) -> bool:
    """`print` raises at a number of thousands of digits."""
    plain = node_of(value).hint if type(value) is torch.SymInt else value
    return type(plain) is int and plain.bit_length() <= 64


class RuntimeChecks:
    """One rollout's checks. Each gives back the value that it is shown."""

    def __init__(self) -> None:
        self.halt: Halt | None = None  # It stays, so catching the exception gains nothing.

    def builtins(self) -> dict[str, Any]:
        names = {name: value for name, value in vars(builtins).items() if name in allowed.BUILTINS}
        checks: tuple[Callable[..., Any], ...] = (
            self.changed,
            self.read,
            self.shown,
            self.examined,
            self.identified,
            self.raised,
        )
        checks += (self.wrapped, self.counted, self.member)
        own = {"getattr": partial(self._look_up, getattr), "hasattr": partial(self._look_up, hasattr)}
        hidden = {"__import__": __import__, "__build_class__": self._build_class}
        return {**names, **own, **hidden, **{_name(check): check for check in checks}}

    def stop(self, message: str, kind: Literal["contract", "unsupported"] = "contract") -> NoReturn:
        if ACTIVE.get():
            refuse(message, Code.RAISES if kind == "contract" else None)
        self.halt = self.halt or Halt(kind, message, here())
        raise Halted

    def changed(self, owner: Any, name: str) -> Any:
        is_settable = isinstance(owner, torch.Tensor) and name in allowed.SETTABLE
        is_settable |= any(owner is known for known in _FLAG_OWNERS)
        if not (is_settable or _is_own(owner) or _is_own_definition(owner)):
            self.stop(f"changing an attribute of {_label(owner)} is not allowed")
        return owner

    def read(self, owner: Any, name: str) -> Any:
        if name == "__name__":
            fits = isinstance(owner, type) or _is_own_definition(owner)
        elif name == "__init__":
            is_base = isinstance(owner, type) and (issubclass(owner, nn.Module) or _is_own_definition(owner))
            fits = is_base or _is_own(vars(super)["__self__"].__get__(owner) if isinstance(owner, super) else owner)
        else:
            is_class = isinstance(owner, type) and _is_own_definition(owner)
            fits = is_class or _is_own(owner) or isinstance(owner, ModuleType)  # The screen knows a module's members.
        return owner if fits else self.stop(f"the attribute `{name}` of {_label(owner)} is not allowed")

    def shown(self, value: Any) -> Any:
        if not _is_plain(value):
            self.stop(f"the text of {_label(value)} is allowed only in `raise`, `assert` and `print`")
        return value

    def examined(self, value: Any) -> Any:
        if _is_stand_in(value) and type(value) is not ReadFloat:
            self.stop("asking the type of a pointer, a stream or a compiled kernel is not modelled", "unsupported")
        return value

    def identified(self, value: Any) -> Any:
        if isinstance(value, _NUMBERS) and not isinstance(value, bool):
            self.stop("`is` between numbers is not allowed; use `==`")
        return value

    def wrapped(self, value: Any) -> Any:
        """`wraps` copies its attributes, past the checks on them."""
        if not callable(value) or _is_stand_in(value):
            self.stop(f"wrapping {_label(value)} is not allowed")
        return value

    def counted(self, step: Any, owner: Any, name: str | None, *key: Any) -> Any:
        """The step of a counter that reaches no output. It is `owner`, or `owner.name`, or the entry `key` of that."""
        value = owner if name is None else _own_attribute(owner, name)
        if key:
            value = None if value is None else value[key[0]]
        return 0 if type(value) is int and _is_count(value) and _is_count(step) else step

    def member(self, lookup: str, owner: Any, name: Any, *value: Any) -> Any:
        """A module keeps its parameters, buffers and layers apart from its attributes, so no name reaches another."""
        is_free = type(name) is str and not name.startswith("_") and inspect.getattr_static(owner, name, self) is self
        is_part = lookup != "setattr" or all(isinstance(part, nn.Module | nn.Parameter) for part in value)
        if not (isinstance(owner, nn.Module) and is_free and is_part):
            self.stop(f"`{lookup}` with a computed name is allowed only for a module's parameters, buffers and layers")
        return getattr(builtins, lookup)(owner, name, *value)

    def raised(self) -> None:
        """Sees an exception before the rollout can catch it. During a call, the tracer does too."""
        error = sys.exception()
        if isinstance(error, NameError) and error.name in allowed.WITHHELD:
            self.stop(f"`{error.name}` is not allowed")
        if isinstance(error, Exception) and not (ACTIVE.get() or raised_by_rollout(error)):
            self.stop(f"catching {describe(error)[:200]} is not modelled: a GPU might not raise it", "unsupported")

    def _look_up(self, lookup: Callable[..., Any], owner: Any, name: str, *default: Any) -> Any:
        if allowed.is_guarded(name) and hasattr(owner, name):
            self.read(owner, name)
        if isinstance(owner, SYMBOLIC) and hasattr(owner, name) != hasattr(node_of(owner).hint, name):
            self.stop(f"looking for `{name}` in a size is not modelled", "unsupported")
        if _is_stand_in(owner) and not hasattr(owner, name):
            self.stop(f"`{name}` of a pointer or of the device is not modelled", "unsupported")
        return lookup(owner, name, *default)

    def _build_class(self, *parts: Any, **options: Any) -> Any:
        made = builtins.__build_class__(*parts, **options)
        for base in getattr(made, "__mro__", ()):
            if base is torch.Tensor or base.__module__.startswith("triton."):
                self.stop(f"a subclass of {_label(base)} is not allowed")
        return made


class NoRandomTensors(TorchDispatchMode):
    """While the module loads. Nothing would stop it from reading a random tensor's values."""

    def __init__(self, checks: RuntimeChecks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._checks = checks

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags or func.overloadpacket.__name__ in ALLOCATES:
            message = f"a tensor of arbitrary values at the top level is not modelled; {allowed.SCRIPT_ADVICE}"
            self._checks.stop(message, "unsupported")
        return func(*args, **(kwargs or {}))


def _name(check: Callable[..., Any]) -> str:
    return f"<{check.__name__}>"  # Which no code can bind.


def _through(check: Callable[..., Any], value: ast.expr, *details: str) -> ast.expr:
    if isinstance(value, ast.Starred):
        return ast.copy_location(ast.Starred(_through(check, value.value), ast.Load()), value)
    nodes = ast.Name(_name(check), ast.Load()), *map(ast.Constant, details)
    callee, *constants = (ast.copy_location(node, value) for node in nodes)
    return ast.copy_location(ast.Call(callee, [value, *constants], []), value)


class Instrument(ast.NodeTransformer):
    """Puts the checks into the code: `a.b = c` becomes `<changed>(a, "b").b = c`, and so on."""

    def __init__(self, counters: Collection[str] = ()) -> None:
        self._counters, self._in_message = counters, False

    def _message(self, node: _Node) -> _Node:
        before, self._in_message = self._in_message, True
        self.generic_visit(node)
        self._in_message = before
        return node

    def _shown(self, value: ast.expr) -> ast.expr:
        return value if self._in_message else _through(RuntimeChecks.shown, value)

    visit_Raise = _message

    def visit_Assign(self, node: ast.Assign | ast.AugAssign) -> ast.AST:
        update = update_of(node) if self._counters else None
        if update is None or key_of(update[0]) not in self._counters:
            return self.generic_visit(node)
        place = copy.deepcopy(update[0])
        vars(place)["ctx"] = ast.Load()
        self.generic_visit(node)
        holder: Any = node if isinstance(node, ast.AugAssign) else node.value
        field = "value" if holder is node else "right"
        step: Any = _through(RuntimeChecks.counted, getattr(holder, field))
        place, key = (place.value, [place.slice]) if isinstance(place, ast.Subscript) else (place, [])
        owner, name = (place.value, place.attr) if isinstance(place, ast.Attribute) else (place, None)
        step.args += [owner, ast.copy_location(ast.Constant(name), place), *key]
        setattr(holder, field, step)
        return node

    visit_AugAssign = visit_Assign

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.test = self.visit(node.test)
        node.msg = node.msg and self._message(ast.Expr(node.msg)).value
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        is_print = isinstance(node.value, ast.Call) and getattr(node.value.func, "id", "") == "print"
        return self._message(node) if is_print else self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            node.value = _through(RuntimeChecks.changed, node.value, node.attr)
        elif node.attr == "__class__":
            node.value = _through(RuntimeChecks.examined, node.value)
        elif allowed.is_guarded(node.attr):
            node.value = _through(RuntimeChecks.read, node.value, node.attr)
        return node

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        self.generic_visit(node)
        node.value = self._shown(node.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mod) and isinstance(getattr(node.left, "value", None), str):
            node.right = self._shown(node.right)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_on_members = forms.is_by_computed_name(node)
        self.generic_visit(node)
        callee = getattr(node.func, "id", None)
        if is_on_members:
            checked: Any = _through(RuntimeChecks.member, ast.copy_location(ast.Constant(callee), node))
            checked.args += node.args
            return ast.copy_location(checked, node)  # type: ignore[no-any-return]
        if callee in _TEXT or getattr(node.func, "attr", None) == "format":
            node.args = [*map(self._shown, node.args)]
            for keyword in node.keywords:
                keyword.value = self._shown(keyword.value)
        elif dotted(node.func).endswith("wraps"):
            node.args = [_through(RuntimeChecks.wrapped, argument) for argument in node.args]
        elif callee in _KIND:
            node.args[:1] = [_through(RuntimeChecks.examined, first) for first in node.args[:1]]
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        is_identity = any(isinstance(relation, ast.Is | ast.IsNot) for relation in node.ops)
        if is_identity and not any(isinstance(operand, ast.Constant) for operand in operands):
            node.left, *node.comparators = (_through(RuntimeChecks.identified, operand) for operand in operands)
        return node

    def visit_Try(self, node: ast.Try | ast.TryStar | ast.With) -> ast.AST:
        """A context can catch an exception too."""
        self.generic_visit(node)
        look = ast.Expr(ast.Call(ast.Name(_name(RuntimeChecks.raised), ast.Load()), [], []))
        handler = ast.ExceptHandler(None, None, [look, ast.Raise()])
        for part in ast.walk(handler):
            ast.copy_location(part, node)
        node.body = [ast.copy_location(ast.Try(node.body, [handler], [], []), node)]
        return node

    visit_TryStar = visit_With = visit_Try
