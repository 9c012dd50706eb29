"""The README and the pages of docs/ run as printed, and point at things that exist."""

import ast
import re
import shutil
from typing import get_args

import pytest
import typer
from manual import CHECKOUT, FENCE, PAGES, follow, steps, words_of

from formalera import frontends
from formalera.cli.commands import app
from formalera.engine.ir.verdict import Code, Kind

HELP = (CHECKOUT / "docs" / "help.md").read_text()
RUNNABLE = [page for page in PAGES if any(not step.excuse for step in steps(page.read_text()))]


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_a_page_runs_as_printed(page):
    for folder in "kernels", "examples":
        shutil.copytree(CHECKOUT / folder, folder, ignore=shutil.ignore_patterns("__pycache__"))
    frontends.warm_up()  # Once, and not in every fork.
    follow(page.read_text(), page.name)


def parse(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("formalera", words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_is_not_run_at_least_parses(page):
    for step in (step for step in steps(page.read_text()) if step.excuse):
        if step.action == "python":
            ast.parse(step.text)
        match words_of(step.text)[0] if step.action == "command" else None:
            case ["formalera", *words]:
                parse(words)
            case ["python", script, *_] | [script, *_] if script.startswith(("benchmarks/", "scripts/")):
                assert (CHECKOUT / script).exists(), step


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_has_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", prose(page))):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_help_has_every_kind_of_finding():
    failed = HELP.partition("\n## FAILED\n")[2].partition("\n## ")[0]
    assert re.findall(r"^### (.*)", failed, re.M) == list(get_args(Kind))
    assert re.findall(r"^\| `(.*?)` \|", failed, re.M) == list(Code)


def test_the_messages_that_help_quotes_are_in_the_source():
    folders = "formalera", "frontends", "engine", "domains"
    files = {file.resolve() for folder in folders for file in (CHECKOUT / folder).rglob("*.py")}
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    source = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    cells = re.findall(r"^\| (.*?) \|", HELP.partition("\n## UNKNOWN\n")[2].partition("\n## ")[0], re.M)
    quoted = [part.strip() for cell in cells for span in re.findall("`(.*?)`", cell) for part in span.split("...")]
    assert len(quoted) > 100 and [part for part in quoted if part not in source] == []


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```console\n$ echo a\nb\n```\n", "page:2 shows `b`"),
        ("```console\n$ echo a; echo b\nb\na\n```\n", "shows `a`"),
        ("```python\nprint(1)\n```\n\n```text\n2\n```\n", "shows `2`"),
        ("```python\nprint(1)\n1 / 0\n```\n\n```text\n1\n```\n", "raised"),
        ("```sh\nformalera analyze absent.py\n```\n", "exited with 2"),
        ("Save as `a.py`:\n\n```python\nx = 1\n```\n\n```diff\n-x = 2\n+x = 3\n```\n", "should have this once"),
        ("<!-- not run: only this one -->\n```sh\nfalse\n```\n\n```sh\nfalse\n```\n", "page:7 exited with 1"),
    ],
)
def test_a_page_that_is_wrong_fails(page, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow(page)


def test_an_option_that_does_not_exist_does_not_parse():
    with pytest.raises(Exception, match="No such option"):
        parse(["bench", "kernels", "--sizes", "T=1"])
