"""Tests and examples that run on import. They need a GPU, so they are dropped, if they can leave nothing behind."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from formalera.domains.core.graphs import reachable, successors
from formalera.gate.screen import allowed, scopes
from formalera.gate.screen.counters import key_of
from formalera.gate.screen.source import DEFINITIONS, IMPORTS, dotted, named

# A call that draws numbers, leaves memory unwritten, moves to the GPU or builds a layer.
_NEEDS_A_GPU = re.compile(r"(.*\.)?((rand[a-z]*|normal|(new_)?empty)(_like|_strided)?|cuda|to|nn\.[A-Z]\w*)")
_LOOKING = ("get", "items", "keys", "values")


def _calls(statement: ast.stmt) -> Iterator[ast.Call]:
    return (node for node in ast.walk(statement) if isinstance(node, ast.Call))


def _needs_a_gpu(call: ast.Call) -> bool:
    is_launch = isinstance(call.func, ast.Subscript)
    return is_launch or bool(_NEEDS_A_GPU.fullmatch(dotted(call.func))) or any(k.arg == "device" for k in call.keywords)


def _is_report(statement: ast.stmt) -> bool:
    """After a test, it may look at what the test has left, such as a tuner's choice."""
    match statement:
        case ast.Assert() | ast.Expr(ast.Call(ast.Name("print"))):
            return True
    return False


def _unrunnable(body: Sequence[ast.stmt], with_tools: Collection[ast.stmt]) -> set[ast.stmt]:
    """The statements that could not run in a sandbox, and the definitions that could not be called as it loads."""
    found = {s for s in body if s in with_tools or any(map(_needs_a_gpu, _calls(s)))}
    callees = {s: {dotted(call.func).removesuffix(".apply") for call in _calls(s)} for s in body}
    homes = successors((name, s) for s in body for name in scopes.assigned(s))
    return reachable(found, successors((home, s) for s in body for name in callees[s] for home in homes.get(name, ())))


def tests_in(body: Sequence[ast.stmt], roots: Collection[str], with_tools: Collection[ast.stmt]) -> list[ast.stmt]:
    """The statements that cannot run, the assignments that they need, and whatever uses the variables of these.

    `roots` are the globals that have to stay, with all that they use.
    """
    running = [s for s in body if not isinstance(s, (*DEFINITIONS, *IMPORTS, ast.Pass))]
    if not any(s in with_tools or any(_calls(s)) for s in running):
        return []
    binding, using = {s: scopes.assigned(s) for s in body}, {s: scopes.free([s]) for s in body}
    uses = successors((name, used) for s in body for name in binding[s] for used in using[s])
    # A kernel can read a global that it later binds, so no builtin may be hidden from it.
    needed = reachable([*roots, *allowed.BUILTINS], uses)
    spare = [s for s in running if needed.isdisjoint(binding[s])]
    tests = _unrunnable(body, with_tools).intersection(spare) if spare else set()
    first = min(map(body.index, tests), default=len(body))
    tests |= {s for s in spare if _is_report(s) and body.index(s) > first}
    reach = {s: reachable(using[s], uses) for s in spare if tests}
    assignments = [s for s in reach if isinstance(s, ast.Assign)]
    users = {s: [user for user in reach if reach[user] & binding[s]] for s in reach}
    tests = reachable(tests, {s: users[s] + [a for a in assignments if reach[s] & binding[a]] for s in reach})
    return [s for s in body if s in tests]


def _run_by(tests: Sequence[ast.stmt], kept: Sequence[ast.stmt]) -> Iterator[ast.AST]:
    """All the code that the tests might run: themselves, and the inside of any function."""
    yield from tests
    for node in (node for statement in kept for node in ast.walk(statement)):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            yield from scopes.body_of(node)
        elif isinstance(node, ast.GeneratorExp):
            yield node


def _looked_into(node: ast.AST) -> ast.AST | None:
    """The container that this node reads, without changing it or giving it another name."""
    match node:
        case ast.Subscript(table, _, ast.Load()) | ast.Compare(_, [ast.In() | ast.NotIn()], [table]):
            return table
        case ast.For(iter=table) | ast.comprehension(iter=table):
            return table
        case ast.Attribute(table, method) if method in _LOOKING:
            return table
    return None


def _handles_a_class(nodes: Collection[ast.AST], body: Sequence[ast.stmt]) -> bool:
    """With a class in hand, a test could call a method on any object, and so set that object's attributes."""
    classes = {"cls", *(node.name for top in body for node in ast.walk(top) if isinstance(node, ast.ClassDef))}
    handled = {n for n in nodes if dotted(n) in classes or (isinstance(n, ast.Call) and dotted(n.func) == "type")}
    for node in nodes:
        match node:
            case ast.Call(ast.Name("super" | "isinstance"), arguments) | ast.ClassDef(bases=arguments):
                handled.difference_update(arguments)
            case ast.Call(callee) | ast.arg(annotation=callee):
                handled.discard(callee)
            case ast.Attribute(owner, name) if name in ("apply", "__name__") or name.isupper():
                handled.discard(owner)
    return bool(handled)


def exposed(
    tests: Sequence[ast.stmt], body: Sequence[ast.stmt], risks: Collection[ast.AST], counters: Collection[str]
) -> Mapping[str, bool] | None:
    """The globals that the tests could reach, each with whether it is only looked into. None if they may change more.

    `risks` are the nodes that only a check as they run could clear. The sandbox sees if the globals' values can change.
    """
    kept = [statement for statement in body if statement not in tests]
    nodes = {node for root in _run_by(tests, kept) for node in ast.walk(root)}
    declared = {name for node in nodes if isinstance(node, scopes.SHARING) for name in node.names}
    if declared.difference(counters) or any(key_of(node) not in counters for node in nodes.intersection(risks)):
        return None
    if _handles_a_class(nodes, body):
        return None
    variables = [statement for statement in body if not isinstance(statement, IMPORTS)]
    first = variables.index(tests[0])
    before, after = (
        set[str]().union(*(scopes.assigned(s) for s in part if s in kept))
        for part in (variables[:first], variables[first:])
    )
    in_reach = named(*nodes) & scopes.free(body) - {*counters}
    if before & after & in_reach:  # A kernel that a test has compiled would keep the earlier one.
        return None
    looked_into = set(map(_looked_into, nodes))
    handled = {node.id for node in nodes if isinstance(node, ast.Name) and node not in looked_into}
    return {name: name not in handled for name in (before | after) & in_reach}
