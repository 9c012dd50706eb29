"""A folder's files are checked, or reported with the cause."""

import os
from pathlib import Path

import pytest

COMMANDS = [["analyze"], ["conformance", "Qwen/Qwen3.8-27B@1.0"]]


def found(run):
    return [(result["kernel"], result["result"]) for result in run.results]


def test_links_are_followed_and_each_file_is_checked_once(cli, write_kernels):
    write_kernels("unsafe_inside", file="ops/real/ops.py")
    write_kernels("unsafe_outside", file="vendored/ops.py")
    links = {
        "ops/a_folder": "real",
        "ops/a_file.py": "real/ops.py",
        "ops/linked": "../vendored",
        "ops/linked_again": "../vendored",
        "ops/real/up": "..",
        "vendored/back": "../ops",
        "ops/libabsent.so": "absent.so",
    }
    for link, target in links.items():
        Path(link).symlink_to(target)
    run = cli("analyze", "ops", "--json", "--jobs", 1)
    assert found(run) == [("unsafe_inside", "FAILED"), ("unsafe_outside", "FAILED")]
    assert run.results[0]["findings"][0]["file"] == "ops/real/ops.py"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_file_that_cannot_be_searched_is_unknown(cli, write_kernels, encoding):
    write_kernels("safe", file="ops/a.py")
    file = write_kernels("unsafe", file="ops/b.py")
    file.write_text(file.read_text(), encoding)
    run = cli("analyze", "ops", "--json", "--jobs", 1)
    assert (run.status, found(run)) == (3, [("safe", "PASSED"), ("ops/b.py", "UNKNOWN")])
    assert "b.py is UTF-16" in run.results[1]["reason"]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0])
def test_a_broken_link_is_unknown_and_the_rest_is_checked(cli, write_kernels, command):
    write_kernels("safe", file="ops/a.py")
    links = {"gone.py": "absent.py", "v1.2": "../absent", "loop": "loop"}
    for name, target in links.items():
        Path("ops", name).symlink_to(target)
    run = cli(*command, "ops", "--jobs", 1)
    assert run.status == 3 and ("1 passed" in run.out or command != ["analyze"])
    assert all(f"{name} is a link to {target}, which leads to no file" in run.out for name, target in links.items())


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: words[0])
def test_a_pipe_is_named(cli, write_kernels, command):
    write_kernels("safe", file="ops/a.py")
    os.mkfifo("ops/pipe.py")
    run = cli(*command, "ops")
    assert run.status == 2 and "ops/pipe.py: it is not a plain file" in run.err


@pytest.mark.parametrize("method", ["read_bytes", "iterdir"])
def test_a_refused_permission_is_named(cli, write_kernels, monkeypatch, method):
    def refuse(path):
        raise PermissionError(13, "Permission denied", str(path))

    write_kernels("safe", file="ops/a.py")
    with monkeypatch.context() as patch:  # File modes do not bind root.
        patch.setattr(Path, method, refuse)
        run = cli("analyze", "ops")
    assert run.status == 2 and "cannot read" in run.err and "Permission denied" in run.err
