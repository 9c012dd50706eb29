"""What the kernel denies a sandbox. Neither mechanism needs root, and neither can be undone.

seccomp leaves only the system calls that computing needs. Landlock leaves only the installed code to read.
"""

from __future__ import annotations

import ctypes
import errno
import os
import resource
import socket
import sys
import sysconfig
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from formalera.engine.system.processes import forked
from formalera.runtime import wire
from formalera.runtime.errors import describe

MEMORY = 2 << 30  # Bytes of address space, beyond what is inherited.

_CALLS = """
    read pread64 readv write writev sendto close lseek poll ppoll getdents64 getcwd readlink readlinkat
    stat lstat fstat newfstatat statx access faccessat faccessat2
    brk mmap munmap mremap mprotect madvise futex rseq set_robust_list sched_yield sched_getaffinity
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall exit exit_group
    clock_gettime clock_getres gettimeofday time nanosleep clock_nanosleep getrusage getrandom
    getpid gettid getuid geteuid getgid getegid uname sysinfo
"""  # With no way to make a socket, `sendto` reaches only the worker.
_TO_START = "execve arch_prctl set_tid_address openat"
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CLONE_THREAD = 0x10000
_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/sys/devices/system/cpu")
_SYSTEM_FILES = ("/etc/ld.so.cache", "/proc/cpuinfo", "/dev/null", "/dev/urandom")

Restriction = Callable[[], None]


def _seccomp(folders: Collection[str], programs: Sequence[str]) -> Restriction:
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EPERM))
    conditions = {
        **dict.fromkeys(_CALLS.split(), ()),
        "open": (seccomp.Arg(1, seccomp.MASKED_EQ, _WRITING, 0),),
        "openat": (seccomp.Arg(2, seccomp.MASKED_EQ, _WRITING, 0),),
        "fcntl": (seccomp.Arg(1, seccomp.LE, 4),),  # A descriptor's own flags; no locks, leases or signals.
        "prlimit64": (seccomp.Arg(2, seccomp.EQ, 0),),  # Only to read a limit.
        "clone": (seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD),),  # Triton's compiler has threads.
    }
    # It has to start, and to open its output, /dev/null. It can still neither fork nor make a socket.
    conditions |= dict.fromkeys(_TO_START.split(), ()) if programs else {}
    for name, arguments in conditions.items():
        if seccomp.resolve_syscall(seccomp.Arch.NATIVE, name) >= 0:  # Not every processor has every one.
            rules.add_rule(seccomp.ALLOW, name, *arguments)
    with suppress(OSError):  # A filter cannot see this one's flags. Told that it is missing, libc uses `clone`.
        rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")
    return rules.load  # type: ignore[no-any-return]


def _code_folders(imported: Collection[str]) -> Iterator[str]:
    """Not all of `sys.path`, which may hold the trainer's own files."""
    yield from (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
    package = Path(__file__).parents[2]
    yield from map(str, (package, *filter(Path.is_symlink, package.iterdir())))  # A clone has links.
    for name in (name for name in imported if "." not in name):
        yield from getattr(sys.modules.get(name), "__dict__", {}).get("__path__") or ()


def _landlock(folders: Collection[str], programs: Sequence[str]) -> Restriction:
    from landlock import FSAccess, Ruleset

    ctypes.set_errno(0)  # The library takes a stale value for a failure.
    rules = Ruleset()
    rules.allow(*filter(os.path.isdir, folders), rules=FSAccess.READ_FILE | FSAccess.READ_DIR)
    rules.allow(*filter(os.path.exists, _SYSTEM_FILES), rules=FSAccess.READ_FILE)
    if programs:
        rules.allow(*programs, *filter(os.path.isdir, _SYSTEM), rules=FSAccess.READ_FILE | FSAccess.EXECUTE)
        rules.allow(os.devnull, rules=FSAccess.WRITE_FILE)

    def apply() -> None:
        ctypes.set_errno(0)
        rules.apply()

    return apply


@dataclass(frozen=True, slots=True)
class _Mechanism:
    build: Callable[[Collection[str], Sequence[str]], Restriction]  # From the folders and the programs.
    denied: Callable[[], object]  # Something harmless, which shows whether it took effect.
    exposure: str
    remedy: str


_MECHANISMS = {  # In the order of their use.
    "Landlock": _Mechanism(
        _landlock,
        partial(os.listdir, "/"),
        "read any file that you can",
        "Use Linux 5.13 or later with `landlock` in its `lsm=` boot option, install the `landlock` package, and in a "
        "container allow the `landlock_*` system calls, as Docker 23 and later do",
    ),
    "seccomp": _Mechanism(
        _seccomp,
        os.pipe,
        "use the network, signal and start processes, and may be able to change files",
        "Install libseccomp (`apt install libseccomp2`) and the `pyseccomp` package, and in a container allow the "
        "`seccomp` and `prctl` system calls",
    ),
}


def _impose(restriction: Restriction, mechanism: _Mechanism) -> None:
    """Raises unless it has taken effect."""
    restriction()
    with suppress(PermissionError):
        mechanism.denied()
        raise OSError("it has no effect")


def _attempt(restriction: Restriction) -> None:
    """Tries it in a child process, since it cannot be undone."""
    if os.waitpid(forked(restriction), 0)[1]:
        raise OSError("the kernel refused it, or does not enforce it")


class Confinement:
    """Built once, before the forks. It has what this host supports, and `gaps` tells of the rest."""

    def __init__(self, imported: Collection[str] = (), programs: Sequence[str] = ()) -> None:
        """The `imported` packages stay readable. With `programs`, it is for a process about to become one of them."""
        folders = {*_code_folders(imported), *_SYSTEM}
        self._restrictions: dict[str, Restriction] = {}
        self.gaps: list[str] = []
        for name, mechanism in _MECHANISMS.items():
            try:
                _attempt(restriction := partial(_impose, mechanism.build(folders, programs), mechanism))
                self._restrictions[name] = restriction
            except Exception as error:
                self.gaps.append(
                    f"{name} IS UNAVAILABLE on {socket.gethostname()} ({' '.join(describe(error).split())}): a task's "
                    f"reference, or a rollout that gets past the screen, can {mechanism.exposure}. {mechanism.remedy}."
                )

    def restrict(self) -> None:
        limit_memory(MEMORY)
        for limit in resource.RLIMIT_CORE, resource.RLIMIT_FSIZE:
            resource.setrlimit(limit, (0, 0))
        for restriction in self._restrictions.values():
            restriction()

    def apply(self, kept: int) -> None:
        """Leaves this process no descriptor but `kept`. If it raises, the process must run nothing more."""
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):
            os.dup2(nowhere, standard)
        inherited = {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, kept}
        self.restrict()
        for descriptor in inherited:
            with suppress(OSError):  # One was the listing's own.
                os.close(descriptor)


def limit_memory(more: int) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    limit = mapped + more if ceiling == resource.RLIM_INFINITY else min(mapped + more, ceiling)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main(channel: socket.socket) -> None:
    """Reports this host's gaps, without the seconds that a worker takes to start."""
    wire.dump(channel, Confinement().gaps)
