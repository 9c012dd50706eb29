"""The kernels that an installed library defines, read from its source."""

from __future__ import annotations

import ast
import re
from importlib.util import find_spec
from pathlib import Path

_OTHER_BACKENDS = re.compile(r"ascend|/cute|/cutile")  # They do not run on an NVIDIA GPU, or are not Triton.


def kernel_id(file: str | Path, name: str, package: str) -> str:
    return f"{Path(file).as_posix().rpartition(f'/{package}/')[2]}::{name}"


def kernels_of(package: str) -> set[str]:
    """The `@triton.jit` functions that no other one uses."""
    root = Path(find_spec(package).origin).parent
    functions = {}
    for path in root.rglob("*.py"):
        if not _OTHER_BACKENDS.search(path.relative_to(root).as_posix()) and "triton.jit" in (text := path.read_text()):
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.FunctionDef) and "triton.jit" in " ".join(
                    map(ast.unparse, node.decorator_list)
                ):
                    functions[kernel_id(path, node.name, package)] = node
    used = {
        node.id
        for function in functions.values()
        for statement in function.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Name)
    }
    return {key for key, function in functions.items() if function.name not in used}
