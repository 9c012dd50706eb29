"""Shapes from Python expressions in x: as a reference writes them, or with each operation rounded."""

import ast
import math

from formalera.domains.core.accuracy import NEAREST
from formalera.domains.core.dtypes import F32
from formalera.domains.terms import reals, select
from formalera.domains.terms.ops import FloatOperation
from formalera.domains.univariate.shapes import T

_BINARY = {ast.Add: reals.add, ast.Sub: reals.subtract, ast.Mult: reals.multiply}
_EXACT = {"max": reals.maximum, "min": reals.minimum, "abs": reals.absolute, "where": select}


def shape(text, *, rounded=False, accuracy=NEAREST, **names):
    """`name = value;` may come before the expression."""
    names = {"x": T, "inf": reals.literal(math.inf), **names}

    def machine(exact, accuracy=NEAREST):
        return reals.computed(exact, FloatOperation(F32, accuracy, None)) if rounded else exact

    def build(node):
        match node:
            case ast.Constant(value):
                return reals.literal(float(value))
            case ast.Name(name):
                return names[name]
            case ast.UnaryOp(operand=operand):
                return reals.negative(build(operand))
            case ast.BinOp(left, ast.Div(), right):
                return machine(reals.multiply(build(left), reals.power(build(right), -1)))
            case ast.BinOp(left, op, right):
                return machine(_BINARY[type(op)](build(left), build(right)))
            case ast.Compare(left, [op], [right]):
                sides = (right, left) if isinstance(op, ast.Gt | ast.GtE) else (left, right)
                relation = "==" if isinstance(op, ast.Eq) else "<" if isinstance(op, ast.Lt | ast.Gt) else "<="
                return reals.compare(relation, *map(build, sides))
            case ast.Call(ast.Name(name), args) if name in _EXACT:
                return _EXACT[name](*map(build, args))
        return machine(reals.library(node.func.id, build(node.args[0])), accuracy)

    *steps, last = ast.parse(text).body
    for step in steps:
        names[step.targets[0].id] = build(step.value)
    return build(last.value)
