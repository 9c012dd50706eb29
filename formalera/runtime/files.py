"""The user's files: what may be replaced, and how to write so that nothing is lost."""

from __future__ import annotations

import errno
import json
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import combinations
from pathlib import Path

from formalera.runtime.errors import UsageError


def _is_sarif(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"runs": [{"tool": {"driver": {"name": "Formalera"}}}]}:
                return True
    return False


# By option: what it writes, and how to tell one. Each must also know those that earlier releases wrote.
_REPORTS: dict[str, tuple[str, Callable[[str], object]]] = {
    "--sarif": ("a log", _is_sarif),
    "--html": ("a page", re.compile(r"<!DOCTYPE html>\n<html.*<title>Formalera report</title>").match),
    "--plot": ("a chart", re.compile(r'<svg xmlns="\S+" width="\d+" height="\d+" style="font: 12px monospace">').match),
    "--repro": ("a script", re.compile(r'"""Shows one Formalera finding').match),
}
# The folder takes no new file, or the file is mounted by itself, as in a container.
_NOT_REPLACEABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _own_stream(path: Path) -> int | None:
    """Standard output or error, if that is what the path names."""
    for number in 1, 2:
        with suppress(OSError):
            if os.path.samestat(os.fstat(number), path.stat()):
                return number
    return None


def is_stream(path: Path) -> bool:
    """Whether writing to it replaces nothing."""
    return os.path.exists(path) and (path.is_char_device() or path.is_fifo() or _own_stream(path) is not None)


def check_writable(path: Path) -> None:
    """Before the run, so that a slip in a name does not cost its results."""
    if is_stream(path):
        return
    with _writing(path), suppress(FileNotFoundError):
        if not stat.S_ISREG(mode := path.stat().st_mode):
            raise UsageError(f"cannot write {path}: it is {'a folder' if stat.S_ISDIR(mode) else 'not a plain file'}")
    folder = (path.resolve() if path.is_symlink() else path).parent
    if not os.path.isdir(folder):
        raise UsageError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def check_report(path: Path, option: str) -> None:
    """A report replaces only an empty file, or an earlier report of its kind."""
    check_writable(path)
    if is_stream(path):
        return
    if option != "--repro" and {path.suffix, path.resolve().suffix} & {".py", ".toml"}:  # A forgotten file name.
        raise UsageError(f"{option} needs the name of a file to write, and {path} is that of a source file")
    kind, is_one = _REPORTS[option]
    with _writing(path), suppress(FileNotFoundError):
        if (present := path.read_text("utf-8-sig", "replace")).strip() and not is_one(present):
            raise UsageError(f"{path} exists, and is not {kind} that {option} wrote; name another file, or delete it")


def check_distinct(paths: Mapping[str, Path | None]) -> None:
    """Of the files that options name, which need not exist yet."""
    files = [(option, path) for option, path in paths.items() if path is not None and not is_stream(path)]
    for (first, one), (second, other) in combinations(files, 2):
        if os.path.realpath(one) == os.path.realpath(other):
            raise UsageError(f"{first} and {second} both name {other}; give each a file of its own")


def write_report(path: Path, option: str, text: str) -> None:
    check_report(path, option)  # Again, since the run may have made the file.
    write(path, text)


def check_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise UsageError(f"{path} exists, and is never overwritten; move it, or name another file with --output")
    check_writable(path)


def create(path: Path, text: str) -> None:
    check_absent(path)  # Again, since the run may have made the file.
    with _writing(path), path.open("xb") as stream:
        stream.write(text.encode(errors="backslashreplace"))


def write(path: Path, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    with _writing(path):
        if number := _own_stream(path):  # Opening it again would erase what was printed to a file.
            (sys.stdout if number == 1 else sys.stderr).flush()
            with open(number, "wb", closefd=False) as stream:
                stream.write(data)
        elif is_stream(path) or path.parent.resolve().is_relative_to("/proc") or not _replace(path.resolve(), data):
            path.write_bytes(data)  # /dev/fd/3 too: its holder would not see a new file.


def _replace(file: Path, data: bytes) -> bool:
    """All at once, so that an interruption or a full disk leaves the old contents. False where that cannot be done."""
    draft = file.with_name(f".formalera-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as stream:
            with suppress(OSError):  # The file is new, or only root may do this.
                old = file.stat()
                draft.chmod(stat.S_IMODE(old.st_mode))
                os.chown(draft, old.st_uid, old.st_gid)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(file)
    except OSError as error:
        if error.errno not in _NOT_REPLACEABLE:
            raise
        return False
    finally:
        with suppress(OSError):
            draft.unlink()
    return True
