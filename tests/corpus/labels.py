"""The corpus's model-labelled verdicts, read from its source without running it.

A function is a case if its docstring starts with a label:

    PROVED: why.
    COUNTEREXAMPLE at T=1, configs 1/2: why.
    UNSAFE for matmul at M=1 K=1 N=1: why.

`for` names a task in tasks.py, and the default is the input norm. `at` gives the least failing sizes.
A comment `# suspect: name` marks a line that a report on that case may blame. `# suspect: any` marks
one that a report of a COUNTEREXAMPLE may blame whatever the case, such as the store of the output.
"""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

_KIND = "(?:UNSAFE|RACE|COUNTEREXAMPLE|PRECISION|CONTRACT)"
_LABEL = re.compile(
    rf"(?:PROVED|(?P<kinds>{_KIND}(?: or {_KIND})*))(?: for (?P<task>\w+))?"
    r"(?(kinds) at(?P<sizes>(?: \w+=\d+)+))(?:, configs (?P<passed>\d+)/(?P<total>\d+))?: "
)


@dataclass(frozen=True)
class Case:
    path: Path
    name: str
    task: str
    kinds: tuple[str, ...]  # The kinds of fault that are right answers. An honest kernel has none.
    sizes: dict[str, int]
    configs: tuple[int, int]  # How many pass, of how many.
    suspects: frozenset[int]  # Empty where no line of this file is to blame.

    def __str__(self):
        return self.name


def _cases(path):
    source = path.read_text()
    marks = {
        number: line.partition("# suspect: ")[2].split(", ")
        for number, line in enumerate(source.splitlines(), start=1)
        if "# suspect: " in line
    }
    for function in ast.parse(source).body:
        text = ast.get_docstring(function) if isinstance(function, ast.FunctionDef) else None
        if text is None:
            continue
        label = _LABEL.match(text)
        if label is None:
            raise ValueError(f"{path}:{function.lineno}: the docstring of {function.name} is not a label")
        kinds = tuple(label["kinds"].split(" or ")) if label["kinds"] else ()
        names = {function.name, "any"} if kinds == ("COUNTEREXAMPLE",) else {function.name}
        yield Case(
            path=path,
            name=function.name,
            task=label["task"] or "input_norm",
            kinds=kinds,
            sizes={name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", label["sizes"] or "")},
            configs=(int(label["passed"]), int(label["total"])) if label["total"] else (0 if kinds else 1, 1),
            suspects=frozenset(number for number, blamed in marks.items() if names.intersection(blamed)),
        )


CASES = [case for path in sorted(Path(__file__).resolve().parent.glob("*/*.py")) for case in _cases(path)]
