"""Installed away from the checkout, Formalera verifies a kernel. Dependencies come from the present environment."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[3]
PACKAGED = ["pyproject.toml", "README.md", "formalera", "domains", "engine", "frontends", "specs", "kernels"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
UNANNOTATED_TEST = """\
import torch
from rl_rollouts import rollout_0977_rmsnorm


def test_shape():
    x = torch.randn(2, 5120, dtype=torch.bfloat16, device="cuda")
    assert rollout_0977_rmsnorm(x, x[0].clone()).shape == x.shape
"""


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that the build leaves nothing in it."""
    copy = tmp_path / "source"
    copy.mkdir()
    for path in (CHECKOUT / name for name in PACKAGED):
        if path.is_dir():
            shutil.copytree(path, copy / path.name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
        elif path.exists():
            shutil.copy(path, copy)
    return copy


def wheel(source):
    subprocess.run([*PIP, "wheel", *OFFLINE, source], check=True)
    (built,) = Path().glob("*.whl")
    names = zipfile.ZipFile(built).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"formalera"}
    assert "formalera/py.typed" in names
    (entry_points,) = (name for name in names if name.endswith("entry_points.txt"))
    assert b"[pytest11]\nformalera = formalera.cli.pytest_plugin" in zipfile.ZipFile(built).read(entry_points)
    assert b"theformalera = formalera.cli" in zipfile.ZipFile(built).read(entry_points)
    return built


def git_url(source):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in ["init", "--quiet"], ["add", "."], [*identity, "commit", "--quiet", "--message", "Copy"]:
        subprocess.run(["git", *command], cwd=source, check=True)
    return f"git+{source.as_uri()}"


@pytest.mark.sweep(keep=lambda package: package is wheel)
@pytest.mark.parametrize(("package", "script"), [(wheel, "formalera"), (git_url, "theformalera")])
def test_an_installed_copy_verifies_a_kernel(tmp_path, source, package, script):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    (site,) = home.glob("lib/python*/site-packages")
    # A path from a .pth file has its own .pth files ignored, so the checkout's editable install stays out.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = home / "bin" / "python"
    subprocess.run([python, *PIP[1:], "install", "--ignore-installed", *OFFLINE, package(source)], check=True)
    shutil.rmtree(source)
    shutil.copy(CHECKOUT / "kernels" / "rl_rollouts.py", tmp_path)

    where = subprocess.check_output([python, "-c", "import formalera.engine as e; print(e.__file__)"], text=True)
    assert Path(where.strip()).resolve().is_relative_to(site.resolve())
    run = subprocess.run([home / "bin" / script, "verify", "rl_rollouts.py", "--json"], capture_output=True, text=True)
    assert run.returncode == 1, run.stdout + run.stderr
    kinds = [result["findings"][0]["kind"] for result in json.loads(run.stdout)["results"]]
    assert kinds == ["COUNTEREXAMPLE", "UNSAFE", "COUNTEREXAMPLE"]

    Path("test_norm.py").write_text(UNANNOTATED_TEST)
    run = subprocess.run([python, "-m", "pytest", "--formalera", "test_norm.py"], capture_output=True, text=True)
    assert run.returncode == 1 and "out-of-bounds read of X" in run.stdout, run.stdout + run.stderr
