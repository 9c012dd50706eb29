"""Reads a page of the manual as a reader would: saves its files, types its commands and compares what they print.

| A fenced block | Is |
|---|---|
| After a sentence that ends "as `name`:" | Saved as that file. |
| After a sentence that ends "end of `name`:" | Added to that file, after two blank lines. |
| `diff` | An edit to the file that was saved last. |
| `sh`, or any that starts with `$ ` | Commands. In the second form, each is followed by lines that it prints. |
| `python` | A program. A `text` block right after it has lines that it prints. |
| After `<!-- not run: why -->`, or anywhere below `<!-- not run from here on: why -->` | Not run. |
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
import tempfile
import traceback
from dataclasses import dataclass, replace
from pathlib import Path

from formalera.cli.commands import main
from formalera.gate.client.dispatch import host_gaps

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.M | re.S)

# Commands that need no mark, on any page.
NEVER_RUN = {
    r"formalera bench ": "needs a GPU",
    r"formalera conformance \S+ kernels/qwen3_8$": "is slow, and tests/product/cli/test_conformance.py runs it",
    r"python (-m )?benchmarks\b": "takes minutes",
    r"pip |scripts/": "installs packages",
}


@dataclass(frozen=True)
class Step:
    line: int
    action: str  # "save", "edit", "python" or "command".
    text: str
    file: str = ""
    shown: tuple[str, ...] = ()
    excuse: str = ""  # Why it is not run.


def steps(page):
    found, start, file, lasting = [], 0, "", ""
    for block in FENCE.finditer(page):
        (language, text), before, start = block.groups(), page[start : block.start()].strip(), block.end()
        line = page.count("\n", 0, block.start()) + 2
        lasting = "".join(re.findall(r"<!-- not run from here on: (.+) -->", before)) or lasting
        excuse = "".join(re.findall(r"<!-- not run: (.+) -->\Z", before)) or lasting
        if named := re.search(r"\bas\s`([\w./-]+\.\w+)`:\Z", before):
            file = named[1]
            found.append(Step(line, "save", text, file, excuse=excuse))
        elif named := re.search(r"\bend\sof\s`([\w./-]+\.\w+)`:\Z", before):
            file = named[1]
            *_, saved = (step.text for step in found if (step.action, step.file) == ("save", file))
            found.append(Step(line, "save", f"{saved}\n\n{text}", file, excuse=excuse))
        elif language in ("diff", "python"):
            found.append(Step(line, "edit" if language == "diff" else "python", text, file, excuse=excuse))
        elif language in ("sh", "bash", "console") or text.startswith("$ "):
            found += _commands(line, text, excuse)
        elif language == "text" and not before and found and found[-1].action == "python":
            found[-1] = replace(found[-1], shown=tuple(text.splitlines()))
    return found


def _commands(first, text, excuse):
    prompt, found = "$ " if text.startswith("$ ") else "", []
    for number, line in enumerate(text.replace("\\\n", " ").splitlines(), first):
        if not line.startswith(prompt):
            found[-1] = replace(found[-1], shown=(*found[-1].shown, line))
        elif shlex.split(command := line.removeprefix(prompt), comments=True):
            never = next((why for pattern, why in NEVER_RUN.items() if re.match(pattern, command)), "")
            found.append(Step(number, "command", command, excuse=excuse or never))
    return found


def words_of(command):
    """A command's words, and the file after any `>`."""
    match shlex.split(command, comments=True):
        case [*words, ">", file]:
            return words, file
        case words:
            return words, None


def _forked(program, words, file=None):
    """The exit status, and what it printed. A fork has torch imported already, and leaves nothing behind."""
    with tempfile.TemporaryFile("w+") as terminal:
        if (pid := os.fork()) == 0:
            status = 1
            try:
                os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) if file else terminal.fileno(), 1)
                os.dup2(terminal.fileno(), 2)
                sys.argv = words
                sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, "utf-8") for number in (1, 2))
                program()
                status = 0
            except SystemExit as stop:
                status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        terminal.seek(0)
        return status, terminal.read()


def _run_script():
    sys.path.insert(0, os.getcwd())  # As `python file.py` does.
    runpy.run_path(sys.argv[0], run_name="__main__")


def _typed(command, last_status):
    words, file = words_of(command)
    if words[:2] == ["formalera", "gate"] and host_gaps():
        words.append("--unconfined")
    if words[0] == "formalera":
        return _forked(main, words, file)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    line, environment = f"(exit {last_status}); {command}", {**os.environ, "PATH": path}
    done = subprocess.run(
        line, shell=True, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.returncode, done.stdout


def _edited(text, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] in " " + sign) for sign in "-+")
    assert text.count(old) == 1, f"the file should have this once:\n{old}"
    return text.replace(old, new)


def _plain(line):
    return re.sub(r"\b\d+\.\ds$", "(time)", " ".join(line.split()))


def first_missing(shown, printed):
    """A page may leave lines out, but not reorder them. `...` stands for anything. Spacing and times do not count."""
    rest = map(_plain, printed.splitlines())
    for line in filter(None, map(_plain, shown)):
        pattern = ".*".join(map(re.escape, line.split("...")))
        if line != "..." and not any(re.fullmatch(pattern, candidate) for candidate in rest):
            return line
    return None


def follow(page, name="page"):
    """In the working directory. What shows no output must exit with 0."""
    status = 0
    for step in (step for step in steps(page) if not step.excuse):
        if step.action in ("save", "edit"):
            file = Path(step.file)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(step.text if step.action == "save" else _edited(file.read_text(), step.text))
            continue
        if step.action == "python":
            (file := Path(f"line_{step.line}.py")).write_text(step.text)
            status, printed = _forked(_run_script, [str(file)])
        else:
            status, printed = _typed(step.text, status)
        place, missing = f"{name}:{step.line}", first_missing(step.shown, printed)
        assert missing is None, f"{place} shows `{missing}`, but this was printed:\n{printed}"
        assert "Traceback (most recent call last)" not in printed, f"{place} raised:\n{printed}"
        assert step.shown or status == 0, f"{place} exited with {status}:\n{printed}"
