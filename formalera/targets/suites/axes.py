"""A definition's axes and constraints, as expressions over the sizes that are left free. Nothing is evaluated."""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress

from formalera.domains.terms import TRUE, TermOp
from formalera.runtime.errors import UsageError, suggestion
from formalera.targets.size_parser import condition, integer, least_value, names_in, parse_expression
from formalera.targets.suites.documents import Document, field, within

_MOST_NODES = 2000  # Of an expression with its axes written out, which could otherwise double at each one.


def checked_name(name: str) -> str:
    if not (name.isidentifier() and name.isascii() and isinstance(parse_expression(name), ast.Name)):
        raise UsageError("the name must be an ASCII identifier")
    return name


class SuiteAxes:
    """An axis that is constant, or a sum or product of others, is replaced by that. Each other is a size."""

    def __init__(self, declared: Document, shapes: Mapping[str, Sequence[str]]) -> None:
        self._shapes, self._names = shapes, [*declared]
        self._values: dict[str, ast.expr] = {}
        self._conditions: list[ast.expr] = []
        self.last_elements: dict[str, ast.expr] = {}  # Of the inputs for which a constraint gives it.
        for name, axis in declared.items():
            with within(f"the axis {name!r}"):
                self._declare(checked_name(name), axis)

    def _declare(self, name: str, axis: object) -> None:
        match field(axis, "type", str):
            case "const":
                self._equate(name, ast.Constant(field(axis, "value", int)))
            case "expr":
                expression = parse_expression(field(axis, "expression", str))
                for node in (node for node in ast.walk(expression) if isinstance(node, ast.BinOp)):
                    if isinstance(node.op, ast.Div):  # An axis is a whole number.
                        node.op, rest = ast.FloorDiv(), ast.BinOp(node.left, ast.Mod(), node.right)
                        self._conditions.append(ast.Compare(rest, [ast.Eq()], [ast.Constant(0)]))
                self._equate(name, expression)
            case "var":
                pass
            case other:
                raise UsageError(f"`type` must be const, var or expr, not {other!r}")

    def _equate(self, name: str, value: ast.expr) -> None:
        term = integer(written := self._written(value))
        if name not in self._values and name not in names_in(written) and (least_value(term) or 0) >= 1:
            self._values[name] = value
        else:
            self._conditions.append(ast.Compare(ast.Name(name), [ast.Eq()], [value]))

    def _written(self, node: ast.expr) -> ast.expr:
        axes, count = self, 0

        class Substitution(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                nonlocal count
                if (count := count + 1) > _MOST_NODES:
                    raise UsageError("the expression is too long once its axes are written out")
                match node:
                    case ast.Name(name) if name in axes._values:
                        return self.visit(copy.deepcopy(axes._values[name]))
                    case ast.Name(name) if name not in axes._names:
                        raise UsageError(f"there is no axis {name!r}{suggestion(name, axes._names)}")
                    case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), index) if name in axes._shapes:
                        with suppress(ValueError, TypeError, IndexError):
                            position: int = ast.literal_eval(index)
                            return self.visit(parse_expression(axes._shapes[name][position]))
                return self.generic_visit(node)

        written = Substitution().visit(copy.deepcopy(node))
        assert isinstance(written, ast.expr)
        return written

    def constrain(self, text: str) -> bool:
        """Returns whether the constraint could be expressed."""
        with suppress(UsageError):
            match node := parse_expression(text):
                case ast.Compare(left, [ast.Eq()], [right]):
                    for one, other in (left, right), (right, left):
                        if (tensor := _last_of(one)) and tensor not in self.last_elements:
                            integer(self._written(other))
                            self.last_elements[tensor] = other
                            return True
                    if isinstance(left, ast.Name) and left.id in self._names:
                        self._equate(left.id, right)
                        return True
            condition(self._written(node))
            self._conditions.append(node)
            return True
        return False

    def size(self, expression: str | ast.expr) -> str:
        """In the language of `--arg`."""
        written = self._written(parse_expression(expression) if isinstance(expression, str) else expression)
        return str(term.data) if (term := integer(written)).op is TermOp.CONST else ast.unparse(written)

    def conditions(self) -> list[str]:
        """In the language of `--where`."""
        return [ast.unparse(node) for node in map(self._written, self._conditions) if condition(node) is not TRUE]


def _last_of(node: ast.expr) -> str | None:
    """The `t` of `t[-1]` or `t[-1].item()`."""
    match node:
        case ast.Call(ast.Attribute(element, "item"), [], []):
            return _last_of(element)
        case ast.Subscript(ast.Name(name), ast.UnaryOp(ast.USub(), ast.Constant(1))):
            return name
    return None
