"""The memory of the gate's processes, from /proc."""

import os
import re
from contextlib import suppress
from pathlib import Path


def peak_bytes():
    """The most that any one living process of this one's gates has had resident, shared pages included."""
    parents, peak = {}, 0
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(folder.name)] = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
    for pid in parents:
        with suppress(OSError):
            leader = os.getsid(pid)  # A warm parent leads the session of its workers and their sandboxes.
            if parents.get(leader) == os.getpid() and leader != os.getsid(0):
                status = Path(f"/proc/{pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))])
    return peak << 10
