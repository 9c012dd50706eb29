"""Whether a value can only be shown: printed, logged, or put in an error's message.

Text keeps no trace of what it was made from, so the source is read to see where it can go. Whatever is not
recognised counts as a use.
"""

from __future__ import annotations

import ast
import inspect
import logging
import pprint
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from dis import opname
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch

from formalera.frontends.standins.base.patching import ABSENT
from formalera.frontends.standins.base.recording import is_users, users_frames
from formalera.frontends.standins.base.source import FUNCTIONS, SourceScope, defines, file_of

_LEVELS = ("debug", "info", "warning", "error", "exception", "critical", "log")
_LOGS = [getattr(owner, level) for owner in (logging, logging.Logger, logging.LoggerAdapter) for level in _LEVELS]
_SINKS = (
    *(print, pprint.pprint, warnings.warn, torch._check, torch._assert, torch.profiler.record_function),
    *(getattr(torch.cuda.nvtx, name) for name in ("range", "range_push", "mark")),
    *_LOGS,
)
# These give a value that is made of their arguments, and do nothing else whatever those say.
_BUILDERS = (str, repr, ascii, format, list, tuple, pprint.pformat)
_OF_NUMBERS = (round, float)  # Given text, these raise or not by what it says.
_NESTED_FIELD = re.compile(r"\{[^{}]*:[^{}]*\{")
_METHODS = frozenset({"format", "join", "strip", "upper", "lower", "ljust", "rjust", "center", "strftime", "isoformat"})
_CARRIERS = (ast.JoinedStr, ast.Tuple, ast.List, ast.Starred)
_DESCRIBERS = ("__repr__", "__str__", "__format__", "<lambda>")  # Whoever shows a thing calls these for its text.


def _is_among(value: Any, choices: Sequence[Any]) -> bool:
    """By what it wraps, since the tracer stands in for some of them."""
    value = value.__func__ if isinstance(value, MethodType) else value
    wrapped = inspect.getattr_static(value, "__wrapped__", value) if isinstance(value, type | FunctionType) else value
    is_ours = isinstance(value, type) or (isinstance(value, FunctionType) and not is_users(value.__globals__))
    return any(choice is value or (is_ours and choice is wrapped) for choice in choices)


@dataclass(frozen=True, slots=True)
class _Flow(SourceScope):
    """Follows a value through one scope."""

    following: frozenset[tuple[ast.AST, str]] = frozenset()  # Variables whose other uses are being looked at.
    follows_text: bool = True  # Or a number, such as the time.

    def _is_text(self, node: ast.AST) -> bool:
        return isinstance(node, ast.JoinedStr) or type(self.value(node)) is str

    def _is_sink(self, call: ast.Call) -> bool:
        streams = [sys.stdout, sys.stderr]
        if isinstance(call.func, ast.Attribute) and call.func.attr == "write":
            return _is_among(self.value(call.func.value), streams)
        elsewhere = (k.arg in (None, "file", "stream") and self.value(k.value) not in streams for k in call.keywords)
        return _is_among(self.value(call.func), _SINKS) and not any(elsewhere)

    def _is_builder(self, call: ast.Call) -> bool:
        if isinstance(call.func, ast.Attribute) and call.func.attr in _METHODS:
            return self._is_template(call.func.value) if call.func.attr == "format" else self._is_text(call.func.value)
        return _is_among(self.value(call.func), _BUILDERS + _OF_NUMBERS * (not self.follows_text))

    def _is_template(self, node: ast.AST) -> bool:
        """One that takes no width or precision from its arguments."""
        return type(text := self.value(node)) is str and not _NESTED_FIELD.search(text)

    def _is_eager(self, node: ast.expr) -> bool:
        """Whether going through it hands text to nothing else, as `map(keys.append, map(str, sizes))` does."""
        match node:
            case ast.Call(callee, [function, items]) if self.value(callee) is map:
                return _is_among(self.value(function), _BUILDERS) and self._is_eager(items)
            case ast.Attribute(owner) | ast.Call(ast.Attribute(owner)) if isinstance(self.value(owner), torch.Tensor):
                return True
        return isinstance(node, ast.Tuple | ast.List) or isinstance(self.value(node), tuple | list)

    def makes_text(self, node: ast.expr) -> bool:
        """Whether whatever this expression formats as it runs ends up in its result, or is shown."""
        if isinstance(node, ast.BinOp):
            return isinstance(node.op, ast.Mod) and self._is_template(node.left)
        if not isinstance(node, ast.Call) or not (self._is_sink(node) or self._is_builder(node)):
            return False
        iterates = getattr(node.func, "attr", "") == "join" or _is_among(self.value(node.func), (list, tuple))
        return all(
            self._is_eager(arg.value) if isinstance(arg, ast.Starred) else self._is_eager(arg) or not iterates
            for arg in node.args
        )

    def only_shows(self, node: ast.AST) -> bool:
        """Whether the value of this expression goes nowhere but into a message."""
        if isinstance(node, ast.Call) and self._is_sink(node):
            return True
        match parent := self.file.parents[node]:
            case ast.Expr() | ast.Raise():
                return True
            case ast.Assert():
                return node is parent.msg
            case ast.FormattedValue():
                return node is parent.value and self.only_shows(parent)
            case ast.BinOp():
                is_inert = isinstance(parent.op, ast.Add) or (node is parent.right and self.makes_text(parent))
                return (is_inert or not self.follows_text) and self.only_shows(parent)
            case ast.IfExp():
                return node is not parent.test and self.only_shows(parent)
            case ast.Dict():
                return node in parent.values and self.only_shows(parent)
            case ast.GeneratorExp() | ast.ListComp():
                return node is parent.elt and self.only_shows(parent)
            case ast.Attribute(attr=method) if isinstance(call := self.file.parents[parent], ast.Call):
                return method in _METHODS - {"format"} and call.func is parent and self.only_shows(call)
            case ast.keyword() if isinstance(call := self.file.parents[parent], ast.Call):
                return self._passes(call, parent)
            case ast.Call() if node is not parent.func:
                return self._passes(parent, node)
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                return self.file.home(parent) is self.node and self.only_shows_variable(name)
            case ast.AugAssign(ast.Name(name)):
                return isinstance(parent.op, ast.Add) and self._holds_only_text(name) and self.only_shows_variable(name)
            case ast.Return() | ast.Lambda():
                return self._returns(parent)
        return isinstance(parent, _CARRIERS) and self.only_shows(parent)

    def _holds_only_text(self, name: str) -> bool:
        """`+=` would change a list in place."""
        statements = [self.file.parents[binding] for binding in self.bindings(name)]
        return all(
            isinstance(s, ast.AugAssign) or (isinstance(s, ast.Assign) and self._is_text(s.value)) for s in statements
        )

    def only_shows_variable(self, name: str) -> bool:
        if (self.node, name) in self.following:
            return True
        inner = replace(self, following=self.following | {(self.node, name)})
        used = [node for node in ast.walk(self.node) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
        has_class = any(isinstance(node, ast.ClassDef) for node in ast.walk(self.node))
        if has_class or name in self.file.shared or any(node.id in ("locals", "vars", "eval") for node in used):
            return False
        uses = (node for node in used if node.id == name)
        is_function = isinstance(self.node, FUNCTIONS)
        return is_function and all(self.file.home(use) is self.node and inner.only_shows(use) for use in uses)

    def _passes(self, call: ast.Call, argument: ast.AST) -> bool:
        callee, is_first = self.value(call.func), argument in call.args[:1]
        # A log's template looks its fields up in its arguments, and a format's specification may not parse.
        is_template = _is_among(callee, _LOGS) and argument in call.args[:-1] and not self._is_template(call.args[0])
        if is_template or (callee is format and not is_first):
            return False
        if self._is_sink(call) or self._is_builder(call):
            return self.only_shows(call)
        if isinstance(callee, type) and issubclass(callee, BaseException):
            return not isinstance(callee.__init__, FunctionType) and self.only_shows(call)
        function = callee.__func__ if isinstance(callee, MethodType) else callee
        is_spread = any(isinstance(arg, ast.Starred) for arg in call.args) or not all(k.arg for k in call.keywords)
        if not isinstance(function, FunctionType) or not is_users(function.__globals__) or is_spread:
            return False
        formals = inspect.signature(callee, follow_wrapped=False)
        bound = formals.bind(*call.args, **{str(k.arg): k for k in call.keywords}).arguments
        name = next(name for name, given in bound.items() if any(part is argument for part in _spread(given)))
        file = file_of(function.__code__)
        found = [node for node in file.nodes if isinstance(node, FUNCTIONS) and defines(node, function.__code__)]
        known = dict.fromkeys(function.__code__.co_freevars, ABSENT)
        if isinstance(callee, MethodType):
            known[function.__code__.co_varnames[0]] = callee.__self__
        scopes = [replace(self, file=file, node=n, names=known, globals=function.__globals__, stack=()) for n in found]
        return bool(scopes) and all(s.only_shows_variable(name) and s.only_shows_errors() for s in scopes)

    def _returns(self, statement: ast.AST) -> bool:
        home = statement if isinstance(statement, ast.Lambda) else self.file.home(statement)
        if home is not self.node or len(self.stack) < 2:
            return False
        code = self.stack[0].f_code
        for scope, node in _running(self.stack[1:]):
            callee = scope.value(node.func) if isinstance(node, ast.Call) else None
            is_direct = isinstance(callee, FunctionType | MethodType) and callee.__code__ is code
            is_asked = code.co_name in _DESCRIBERS and _formats(scope, node, self.stack[1])
            if not ((is_direct or is_asked) and replace(scope, follows_text=self.follows_text).only_shows(node)):
                return False
        return True

    def tested_against(self, node: ast.AST, is_variable: bool = False) -> Iterator[str]:
        """The strings that this text is compared with, and "1" if it is taken for true or false."""
        match parent := self.file.parents[node]:
            case ast.Compare():
                parts = (n.value for side in parent.comparators for n in ast.walk(side) if isinstance(n, ast.Constant))
                yield from ("1", "0", *(str(part) for part in parts if isinstance(part, str | int)))
            case ast.If() | ast.IfExp() | ast.UnaryOp() | ast.Assert():
                yield from ("1", "0")
            case ast.BoolOp():
                yield from self.tested_against(parent, is_variable)
            case ast.Call(callee) if self.value(callee) is bool:
                yield from ("1", "0")
            case ast.Call(callee) if _is_among(self.value(callee), [int]):
                yield from (text for text in self.tested_against(parent, is_variable) if text.isdigit())
            case ast.Attribute(attr=method) if method in _METHODS:
                yield from self.tested_against(self.file.parents[parent], is_variable)
            case ast.Assign([ast.Name(name)]) if not is_variable:
                for use in (use for use in ast.walk(self.node) if isinstance(use, ast.Name) and use.id == name):
                    yield from self.tested_against(use, is_variable=True)

    def only_shows_errors(self) -> bool:
        """Whether what it catches, and so any message in that, is only shown."""
        caught = {node.name for node in ast.walk(self.node) if isinstance(node, ast.ExceptHandler) and node.name}
        return all(map(self.only_shows_variable, caught))


def _spread(given: Any) -> Sequence[Any]:
    return [*given.values()] if isinstance(given, dict) else given if isinstance(given, tuple) else [given]


def _running(stack: Sequence[FrameType]) -> Iterator[tuple[_Flow, ast.expr]]:
    """Raises LookupError if the source does not say what the innermost frame is doing."""
    file = file_of(stack[0].f_code)
    own = [*stack]
    while own[0].f_code.co_name in ("<genexpr>", "<listcomp>"):
        del own[0]
    nodes = file.running(stack[0])
    for node in nodes:
        home = file.home(node)
        if not (own[0].f_code.co_name == "<module>" if isinstance(home, ast.Module) else defines(home, own[0].f_code)):
            raise LookupError(node)
        yield _Flow(file, home, own[0].f_locals, own[0].f_globals, own), node
    if not nodes:
        raise LookupError(stack[0])


def _operation(frame: FrameType) -> str:
    return opname[frame.f_code.co_code[frame.f_lasti]]


def _formats(scope: _Flow, node: ast.expr, frame: FrameType) -> bool:
    return _operation(frame).startswith(("FORMAT_", "CONVERT_VALUE")) or scope.makes_text(node)


def _only_relays(frame: FrameType) -> bool:
    """A dataclass's `__repr__`, or a part of a log."""
    is_generated = (frame.f_code.co_name, frame.f_code.co_filename) == ("__repr__", "<string>")
    return is_generated or isinstance(frame.f_locals.get("self"), logging.Handler | logging.Formatter)


def _is_only_shown(is_text: bool) -> bool:
    stack = [frame for frame in users_frames() if not _only_relays(frame)]
    with suppress(LookupError, SyntaxError, TypeError, ValueError, RecursionError):
        for scope, node in _running(stack):
            flow = replace(scope, follows_text=is_text)
            if (is_text and not _formats(scope, node, stack[0])) or not flow.only_shows(node):
                return False
        catching = [position for position, frame in enumerate(stack) if frame.f_code.co_exceptiontable]
        return all(scope.only_shows_errors() for position in catching for scope, _ in _running(stack[position:]))
    return False


def text_is_only_shown() -> bool:
    """Whether the text that the user's running expression is making can only be shown."""
    return _is_only_shown(is_text=True)


def result_is_only_shown() -> bool:
    """Whether the result of the call that the user's code is making can only be shown."""
    return _is_only_shown(is_text=False)


def tested_against() -> list[str]:
    """Texts that would steer the user's code, as the value of its running expression."""
    with suppress(LookupError, SyntaxError, ValueError):
        return [text for scope, node in _running([*users_frames()]) for text in scope.tested_against(node)]
    return []


def is_filling_in(caller: FrameType) -> bool:
    """Whether this frame wants a number for a `%d` or `%f`, in text that is only shown."""
    fills = _operation(caller) == "BINARY_OP" and (is_users(caller.f_globals) or caller.f_globals is vars(logging))
    return fills and text_is_only_shown()
