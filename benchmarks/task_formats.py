"""Counts the FlashInfer-Bench definitions that load as specs, or verifies SOL-ExecBench's Triton examples.

python benchmarks/task_formats.py CHECKOUT        of either; each file is used as it is
"""

import re
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import chdir
from pathlib import Path

from common import new_parser, table

import formalera
from formalera import frontends
from formalera.api.tasks import warm_up
from formalera.domains.core.budget import OutOfTime, deadline
from formalera.domains.terms import TRUE
from formalera.engine.ir.errors import Unsupported
from formalera.targets.jobs import jobs_for
from formalera.targets.options import Options
from formalera.targets.suites.definitions import ENTRY, definition_of
from formalera.targets.suites.layout import read_definition
from formalera.targets.vacuity import require_defined

DEFINITIONS, SOLUTIONS = "flashinfer_trace/definitions/*/*.json", "examples/triton/*/solution*.json"


def obstacle(path: Path, timeout: float) -> str | None:
    """None if the reference has a formula at every size of the definition's domain."""
    try:
        with deadline(timeout), tempfile.TemporaryDirectory() as folder:
            definition = definition_of(read_definition(path))
            (file := Path(folder) / "reference.py").write_text(definition.reference)
            run = getattr(frontends.load_module(file), ENTRY)
            reference = frontends.returning(run, definition.outputs)
            (job,) = jobs_for(lambda *values: None, None, Options(args=definition.args, where=definition.where))
            lowered = frontends.lower(reference, job.call.signature, definition.name)
            require_defined(lowered.spec)
    except formalera.UsageError as error:
        return str(error)
    except Unsupported as error:
        return error.reason
    except OutOfTime:
        return f"it takes more than {timeout:g} s"
    return None if lowered.covered is TRUE else "its loops are unrolled, so it is modelled at a few sizes only"


def count_definitions(paths: list[Path], timeout: float) -> None:
    warm_up()
    loaded, causes = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for path in paths:
        cause = obstacle(path, timeout)
        print(f"{path.stem}: {cause or 'loads'}", file=sys.stderr)
        if cause:
            causes[re.sub(r"^in the reference, |[;:] .*| at \w+=.*", "", cause)][path.parent.name] += 1
        loaded[path.parent.name] += not cause
    kinds = Counter(path.parent.name for path in paths)
    rows = [(kind, count, loaded[kind]) for kind, count in kinds.most_common()]
    print(table(("Kind", "Definitions", "Load as specs"), [*rows, ("All", len(paths), loaded.total())]))
    ranked = sorted(causes.items(), key=lambda item: -item[1].total())
    print(table(("Why the others do not", "Count", "Kinds"), [(why, n.total(), ", ".join(n)) for why, n in ranked]))


def verify_solutions(paths: list[Path], timeout: float) -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # For the store of findings.
        results = formalera.verify(*paths, timeout=timeout, jobs=1).results
    rows = [
        (
            path.parent.name,
            result.level or result.result,
            (result.domain or "").partition(";")[0],
            result.reason or "; ".join(finding.message for finding in result.findings),
        )
        for path, result in zip(paths, results, strict=True)
    ]
    print(table(("Example", "Verdict", "Sizes", "Why"), rows))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each file")
    parser.add_argument("--only", default="", metavar="TEXT", help="the files whose paths match this regex")
    options = parser.parse_args()
    for pattern, run in (DEFINITIONS, count_definitions), (SOLUTIONS, verify_solutions):
        if paths := [p for p in sorted(options.checkout.resolve().glob(pattern)) if re.search(options.only, str(p))]:
            return run(paths, options.timeout)
    parser.error(f"{options.checkout} has neither {DEFINITIONS} nor {SOLUTIONS}")


if __name__ == "__main__":
    main()
