"""The memory that a process and all that it has started hold together, on Linux."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path


def members(session: int) -> list[Path]:
    """Folders in /proc: of the session's processes, and of the sessions that those have begun."""
    processes = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(FileNotFoundError, ProcessLookupError):
            _, parent, _, leader, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            processes[pid] = {int(parent), int(leader)}
    found = {session}
    while more := {pid for pid, elders in processes.items() if elders & found} - found:
        found |= more
    return [Path(f"/proc/{pid}") for pid in found]


def megabytes_together(processes: list[Path]) -> float:
    """Resident pages, each counted once. For one process that is its RSS.

    Files count in full: their PSS would fall whenever another library's process has loaded them too.
    """
    shares, files = 0, Counter[str]()
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            its_share, its_files = _kilobytes(process)
            shares += its_share
            files |= its_files
    return (shares + files.total()) / 1024


def _kilobytes(process: Path) -> tuple[int, Counter[str]]:
    """Its share of the anonymous and the shared memory, and the pages of each file that it has only read."""
    rollup = (process / "smaps_rollup").read_text().splitlines()
    share = sum(int(line.split()[1]) for line in rollup if line.startswith("Pss_Anon:"))
    files, path, is_shared = Counter[str](), "", False
    for line in (process / "smaps").read_text(errors="replace").splitlines():
        name, *values = line.split(maxsplit=5)
        if not name.endswith(":"):
            path, is_shared = values[-1], values[0].endswith("s")
        elif is_shared and name == "Pss:":
            share += int(values[0])
        elif not is_shared and name in ("Rss:", "Anonymous:"):
            files[path] += int(values[0]) * (1 if name == "Rss:" else -1)
    return share, files
