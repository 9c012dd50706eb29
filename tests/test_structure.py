"""What import-linter cannot see of the source's shape."""

import ast
from collections import defaultdict
from pathlib import Path

import grimp
import networkx

CHECKOUT = Path(__file__).resolve().parents[1]
FILES = [
    file
    for folder in ("formalera", "frontends", "engine", "domains", "specs")
    for file in (CHECKOUT / folder).rglob("*.py")
    if file == file.resolve()
]


def test_no_module_imports_itself_through_others():
    """Imports inside functions count, and so do those between a package and its own modules."""
    imports = grimp.build_graph("formalera", exclude_type_checking_imports=True, cache_dir=None)
    graph = networkx.DiGraph({name: imports.find_modules_directly_imported_by(name) for name in imports.modules})
    assert len(graph) > 300
    assert [sorted(circle) for circle in networkx.strongly_connected_components(graph) if len(circle) > 1] == []


def test_no_public_class_has_the_name_of_another():
    homes = defaultdict(set)
    for file in FILES:
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].add(str(file.relative_to(CHECKOUT)))
    assert len(homes) > 100
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
