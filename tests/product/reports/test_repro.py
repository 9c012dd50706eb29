import subprocess
import sys
from pathlib import Path

import pytest
from warm_python import python

ROLLOUTS = Path(__file__).parents[3] / "kernels" / "rl_rollouts.py"


def reproduce():
    run = python("repro.py")
    return run.returncode, (run.stderr + run.stdout).splitlines()[-1]


@pytest.mark.parametrize(
    ("name", "options", "shown"),
    [
        ("tuned", [], "reads outside every tensor, first in lane [64]"),
        ("between_rows", [], "reads outside every tensor, first in lane [0, 16]"),
        ("races", [], "reads an element that program (0, 0, 0) writes"),
        ("no_other", [], "output[0] is nan"),
        ("mutates", [], "x has changed"),
        ("bad_gradient", ["--backward"], "program (1, 0, 0) reads outside every tensor"),
    ],
)
def test_the_script_shows_the_fault_on_real_triton(cli, faults, request, name, options, shown):
    if "--backward" in options:
        request.getfixturevalue("backward_in_workers")
    assert cli("analyze", *faults(name), *options).status == 1
    assert cli("explain", "F-0001", "--repro", "repro.py").status == 0
    status, last = reproduce()
    assert status == 1 and last.startswith("reproduced:") and shown in last


def test_the_script_has_the_witness_inputs_and_passes_once_the_kernel_is_fixed(cli):
    kernels = Path("rollouts.py")
    kernels.write_text(ROLLOUTS.read_text())
    cli("verify", "rollouts.py::rollout_0412_rmsnorm")
    command = [sys.executable, "-X", "importtime", "-m", "formalera", "explain", "F-0001", "--repro", "repro.py"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    assert not {line.rpartition("|")[2].strip() for line in imports} & {"torch", "triton"}
    assert "import formalera" not in Path("repro.py").read_text()
    assert reproduce()[0] == 1
    kernels.write_text(kernels.read_text().replace("* w,", "* (1 + w),"))
    status, last = reproduce()
    assert status == 0 and last.startswith("not reproduced: y[0, 0]")


def test_repro_replaces_only_its_own_scripts(cli, write_kernels):
    source = write_kernels("unsafe").read_text()
    cli("analyze", "ops.py")
    assert [cli("explain", "F-0001", "--repro", name).status for name in ("r.py", "r.py", "ops.py")] == [0, 0, 2]
    assert Path("ops.py").read_text() == source


def test_the_script_holds_a_huge_input_as_one_row_and_checks_a_loss_against_the_bound(cli):
    kernels = Path("kernels.py")
    kernels.write_text((Path(__file__).parents[2] / "engine/refute/witnesses/loss_kernels.py").read_text())
    arguments = ["x=f32[2,4096]", "w=f32[2048,4096]", "b=f32[2048]", "kind='layer'", "stable=False"]
    options = [part for argument in arguments for part in ("--arg", argument)]
    assert cli("verify", "kernels.py::layer", "--reference", "kernels.py::layer_reference", *options).status == 1
    assert cli("explain", "F-0001", "--repro", "repro.py").status == 0
    assert Path("repro.py").stat().st_size < 200_000
    status, last = reproduce()
    assert status == 1 and "the reference's roundings allow" in last
    kernels.write_text(kernels.read_text().replace("if STABLE else s)", "if True else s)"))
    assert reproduce()[0] != 1
