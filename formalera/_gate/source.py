"""From a model's answer to the code that is run, and the function that is checked."""

from __future__ import annotations

import ast
import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from formalera._errors import suggestion
from formalera._gate.messages import FILE, Refused
from formalera.domains.primitives import Location

LONGEST_SOURCE = 100_000  # Characters.
DEEPEST = 100  # Levels of the syntax tree.
SOLUTION = "ModelNew"

_FENCE = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)[ \t]*+([\w+-]*+)[^`]*+")  # It never backtracks.
_LANGUAGES = ("", "python", "python3", "py", "triton")
# Answers often ask torch for its full precision, which the verdict takes for granted.
_HARMLESS = re.compile(
    r"torch\.backends\.(cuda\.matmul|cudnn)\.(allow_tf32 = False|(benchmark|deterministic) = (True|False))"
)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)


@dataclass(frozen=True, slots=True)
class Source:
    text: str
    tree: ast.Module  # Without what would never run.

    def at(self, node: ast.AST) -> Location:
        return located(self.text, getattr(node, "lineno", 1))


def located(text: str, line: int) -> Location:
    return Location(FILE, line, "".join(text.split("\n")[line - 1 : line]).strip()[:200])


def _blocks(answer: str) -> Iterator[str]:
    """The fenced blocks that may be Python. The last need not be closed."""
    opening, lines = None, list[str]()
    for line in (*answer.split("\n"), None):
        fence = None if line is None else _FENCE.fullmatch(line)
        if opening is None:
            opening, lines = fence, []
        elif line is None or (fence and not fence[2] and fence[1].startswith(opening[1])):
            if opening[2].lower() in _LANGUAGES:
                yield textwrap.dedent("\n".join(lines)) + "\n"
            opening = None
        else:
            lines.append(line)


def parse(text: str) -> ast.Module:
    if len(text) > LONGEST_SOURCE:
        raise Refused(f"the code has {len(text):,} characters, and the limit is {LONGEST_SOURCE:,}")
    too_deep = f"the code nests more than {DEEPEST} levels deep"
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, FILE)
    except SyntaxError as error:
        message = too_deep if error.msg.startswith("too many") else f"is not valid Python: {error.msg}"
        raise Refused(message, located(text, error.lineno) if error.lineno else None) from None
    except ValueError as error:
        raise Refused(f"is not valid Python: {error}") from None
    except (RecursionError, MemoryError):
        raise Refused(too_deep) from None
    level: list[ast.AST] = [tree]
    for _ in range(DEEPEST):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise Refused(too_deep)
    return tree


def read(answer: str) -> Source:
    """The answer itself if it is Python. Otherwise its last block with a kernel, or else its last block."""
    text = answer.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    try:
        return Source(text, parse(text))
    except Refused:
        blocks = list(_blocks(text.rpartition("</think>")[2]))
        if not blocks:
            raise
    text = ([block for block in blocks if "jit" in block and "def " in block] or blocks)[-1]
    return Source(text, parse(text))


def _is_script(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


class _DropSettings(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return ast.copy_location(ast.Pass(), node) if _HARMLESS.fullmatch(ast.unparse(node)) else node


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _reached(start: Iterable[str], uses: dict[str, set[str]]) -> set[str]:
    reached, pending = set[str](), list(start)
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += uses.get(name, ())
    return reached


def _decorated(definition: ast.FunctionDef | ast.ClassDef, word: str) -> bool:
    return any(ast.unparse(d).partition("(")[0].rpartition(".")[2] == word for d in definition.decorator_list)


def _entry(source: Source, wanted: str | None, uses: dict[str, set[str]]) -> str:
    if wanted is not None:
        if wanted.partition(".")[0] not in uses:
            raise Refused(f"does not define `{wanted}`{suggestion(wanted, uses)}")
        return wanted
    defined = [node for node in source.tree.body if isinstance(node, ast.FunctionDef)]
    marked = list(dict.fromkeys(node.name for node in defined if _decorated(node, "implements")))
    if len(marked) > 1:
        raise Refused(f"marks {len(marked)} functions with `implements`; mark one, or let the task name its `entry`")
    kernels = {node.name for node in defined if _decorated(node, "jit")}
    plain = [n.name for n in defined if n.name not in kernels and (n.args.args or n.args.posonlyargs or n.args.vararg)]
    hosts = [name for name in plain if kernels & _reached([name], uses)] or plain
    outermost = [name for name in hosts if not any(name in uses[other] for other in hosts if other != name)]
    for name in marked or outermost[-1:] or hosts[-1:]:
        return name
    raise Refused("defines no function that takes the inputs and launches a kernel")


def trimmed(source: Source, wanted: str | None) -> tuple[Source, str]:
    """The entry's name, and the code without its script part or the functions that nothing names.

    Answers often bring their own tests, which use the clock and exit. Those are neither screened nor run.
    """
    tree = _DropSettings().visit(source.tree) if "torch.backends" in source.text else source.tree
    body = [kept for s in tree.body for kept in (s.orelse if isinstance(s, ast.If) and _is_script(s) else [s])]
    uses: dict[str, set[str]] = {}
    roots: set[str] = set()
    for statement in body:
        names = _names(statement)
        bound = [statement.name] if isinstance(statement, _DEFINITIONS) else _bound(statement)
        for name in bound:
            uses.setdefault(name, set()).update(names)
        if not isinstance(statement, ast.FunctionDef) or statement.decorator_list:
            roots |= names | set(bound)
    source = Source(source.text, ast.Module(body, []))
    entry = _entry(source, wanted, uses)
    live = _reached([entry.partition(".")[0], *roots], uses)
    body = [s for s in body if not isinstance(s, ast.FunctionDef) or s.name in live]
    return Source(source.text, ast.Module(body, [])), entry


def _bound(statement: ast.stmt) -> list[str]:
    """Errs on the side of too many."""
    nodes = list(ast.walk(statement))
    stored = [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return stored + [node.name for node in nodes if isinstance(node, _DEFINITIONS)]
