"""Finds a job's processes, measures their memory, and ends them.

Signals go through psutil, which makes sure that an id still belongs to the process that was found.
"""

import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from .records import Leader

GRACE_S = 2.0
_SECOND_READING_AFTER_S = 0.05
# Among the flags in /proc/PID/stat: the process has not called exec since it was forked.
_PF_FORKNOEXEC = 0x40


def leader_of(child_pid: int) -> Leader:
    """The child must not have been waited for yet, so that its id cannot have been reused."""
    return Leader(child_pid, psutil.Process(child_pid).create_time())


def marked(tmp: str, leader: Leader | None) -> list[psutil.Process]:
    """Find a job's processes when no supervisor holds them together.

    They are its first process, whatever inherited its HOME or TMPDIR, and their children and sessions.
    """
    everyone: dict[int, tuple[psutil.Process, int, int]] = {}
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                continue
            everyone[pid] = process, process.ppid(), os.getsid(pid)
            if (pid, process.create_time()) == leader or _inherited(process, tmp):
                found.add(pid)
    while True:
        # A session led by a living stranger is not the job's, whatever runs in it.
        sessions = {everyone[pid][2] for pid in found} - (everyone.keys() - found) - {0, os.getsid(0)}
        kin = {
            pid for pid, (_, parent, session) in everyone.items() if parent in found or session in sessions
        }
        if kin <= found:
            return [everyone[pid][0] for pid in found]
        found |= kin


class Meter:
    """Adds up what a job's processes use, from samples of the living and from the kernel's account of the ended.

    Samples miss short peaks. The kernel's account misses what a sandbox kills, and has only the largest process's peak.
    """

    def __init__(self) -> None:
        self.peak_memory_bytes = 0
        self._ended_cpu_s = self._sampled_cpu_s = 0.0
        self._resident_bytes = 0

    @property
    def cpu_seconds(self) -> float:
        return max(self._ended_cpu_s, self._sampled_cpu_s)

    def add_ended(self, usage: resource.struct_rusage) -> None:
        self._ended_cpu_s += usage.ru_utime + usage.ru_stime
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        self.peak_memory_bytes = max(self.peak_memory_bytes, peak_bytes)

    def sample(self, processes: list[psutil.Process]) -> None:
        cpu_s = self._ended_cpu_s + _total(_cpu_ms, processes) / 1000
        self._sampled_cpu_s = max(self._sampled_cpu_s, cpu_s)
        # The exact size is slow to read, so that is done only after the job has grown by a tenth.
        if (resident_bytes := _total(_resident_bytes, processes)) > 1.1 * self._resident_bytes:
            self._resident_bytes = resident_bytes
            self.peak_memory_bytes = max(self.peak_memory_bytes, _total(_own_bytes, processes))


def uses_more_than(processes: list[psutil.Process], limit_bytes: int) -> bool:
    # Resident sizes are cheap to read, but count shared pages many times over.
    if _total(_resident_bytes, processes) <= limit_bytes or _total(_own_bytes, processes) <= limit_bytes:
        return False
    # Processes are read one by one, so a fork, an exec or an exit in between can count pages twice.
    time.sleep(_SECOND_READING_AFTER_S)
    return _total(_own_bytes, processes) > limit_bytes


def end(find: Callable[[], list[psutil.Process]], grace_s: float = GRACE_S) -> None:
    """Send SIGTERM, and after the grace period SIGKILL, until `find` returns nothing. Blocks."""
    deadline = time.monotonic() + grace_s
    asked: set[psutil.Process] = set()
    pause_s = 0.001
    while True:
        # One that was found before may since have lost the parent through which it was found.
        left = {*find(), *filter(_is_alive, asked)}
        if not left:
            return
        # SIGCONT, because a stopped process would not see the request.
        _send(left - asked, signal.SIGTERM, signal.SIGCONT)
        asked |= left
        if time.monotonic() >= deadline:
            _send(left, signal.SIGKILL)
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, 0.05)


def _inherited(process: psutil.Process, tmp: str) -> bool:
    env = process.environ()
    return tmp in (env.get("HOME"), env.get("TMPDIR"))


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _send(processes: set[psutil.Process], *signals: int) -> None:
    """Parents go first. A shell that outlives its child even briefly logs "Terminated", and runs its next command."""
    parents: dict[int, int] = {}
    for process in processes:
        with suppress(psutil.Error):
            parents[process.pid] = process.ppid()

    def depth(process: psutil.Process) -> int:
        pid, ancestors = process.pid, set()
        while pid in parents and pid not in ancestors:  # A reused id could make a loop.
            ancestors.add(pid)
            pid = parents[pid]
        return len(ancestors)

    for process in sorted(processes, key=depth):
        with suppress(psutil.Error):
            for number in signals:
                process.send_signal(number)


def _total(measure: Callable[[psutil.Process], int], processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += measure(process)
    return total


def _cpu_ms(process: psutil.Process) -> int:
    """With that of the children that it has waited for."""
    times = process.cpu_times()
    return round(1000 * (times.user + times.system + times.children_user + times.children_system))


def _resident_bytes(process: psutil.Process) -> int:
    return process.memory_info().rss


def _own_bytes(process: psutil.Process) -> int:
    """Its share of the memory that the system cannot take back, so not a database mapped from a file."""
    if _borrows_memory(process.pid):
        return 0
    try:
        with open(f"/proc/{process.pid}/smaps_rollup", "rb") as file:
            kib = {fields[0]: fields[1] for fields in map(bytes.split, file)}
        return (int(kib[b"Pss:"]) - int(kib.get(b"Pss_File:", 0))) * 1024
    except (OSError, KeyError):
        return _resident_bytes(process)


def _borrows_memory(pid: int) -> bool:
    """Whether it is a child of vfork or posix_spawn, which shows all of its parent's memory as its own.

    Until such a child calls exec, it has its parent's address space, and the thread that made it is blocked.
    """
    try:
        child = _stat(f"/proc/{pid}")
        parent = f"/proc/{child.parent}"
        return (
            bool(child.flags & _PF_FORKNOEXEC)
            and child.virtual_bytes == _stat(parent).virtual_bytes
            and any(_stat(f"{parent}/task/{thread}").state == "D" for thread in os.listdir(f"{parent}/task"))
        )
    except OSError:
        return False


class _Stat(NamedTuple):
    state: str
    parent: int
    flags: int
    virtual_bytes: int


def _stat(folder: str) -> _Stat:
    with open(f"{folder}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].split()
    return _Stat(fields[0].decode(), int(fields[1]), int(fields[6]), int(fields[20]))
