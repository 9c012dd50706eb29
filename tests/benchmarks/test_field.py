"""The field benchmark keeps each refutation's witness, and a second script runs those."""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "benchmarks"))

import field
import field_on_gpu

from formalera.gate.client.dispatch import host_gaps

CASES = Path(__file__).resolve().parents[1] / "cases" / "work"
PROBLEM = (CASES / "parameter_item_problem.py").read_text().replace("64, 1000", "3, 100")
RIGHT = (CASES / "parameter_item.py").read_text()
WRONG = RIGHT.replace("v + shift", "v + tl.abs(shift) + 1"), RIGHT.replace("src + i, mask=i < n", "src + i")


def checkout(*solutions):
    Path("KernelBench/level1").mkdir(parents=True)
    Path("KernelBench/level1/4_Shift.py").write_text(PROBLEM)
    for folder in ("code", "evaluation"):
        Path("results/level1/4_Shift", folder).mkdir(parents=True)
    for number, source in enumerate(solutions):
        Path(f"results/level1/4_Shift/code/{number}.py").write_text(source)
        record = json.dumps({"candidate_file": f"{number}.py"})
        Path(f"results/level1/4_Shift/evaluation/eval_{number}.json").write_text(record)


def test_a_witness_is_confirmed_only_on_the_solution_that_has_the_fault(capsys):
    checkout(*WRONG, RIGHT)
    field.main([".", "--further", "2", "--json", "field.json", *["--unconfined"] * bool(host_gaps())])
    assert "| Developing | 1 | 1 | 1 | 0 | 0 | 0 | 100% |" in capsys.readouterr().out
    records = json.loads(Path("field.json").read_text())
    assert [records[name]["kind"] for name in ("1/4", "1/4~1", "1/4~2")] == ["PROVED", "Refuted", "Refuted"]
    records["mended"] = records["1/4~2"] | {"sources": records["1/4"]["sources"]}
    Path("field.json").write_text(json.dumps(records))
    assert field_on_gpu.main(["field.json", "--only", "refutations", "--jobs", "1", "--timeout", "300"]) == 1
    confirmed = "1 | 1" if torch.cuda.is_available() else "0 | 2"
    assert f"| 3 | {confirmed} | 1 | 0 |" in capsys.readouterr().out
