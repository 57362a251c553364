"""Decides how long to wait for the processes that a program leaves running when it exits.

A shell does not wait for `>(gzip > n.gz)`, so such a helper may still be writing an output. A daemon, on
the other hand, never ends. The rules tell them apart by what the processes do:

- A `sleep` that no process waits for is killed at once. Whatever reads from it then sees the end.
- While they compute or the working folder changes, they are waited for. If that goes on for longer than
  `Patience.working_s`, and longer than the program itself ran, the job fails.
- If they do neither for `Patience.holding_s` and have an output open for writing, the job fails.
- If they do neither for `Patience.idle_s` and have no output open, they are ended and the job succeeds.
- Their longest sleep, up to a minute, is added to the last two periods. That may be a `sleep` that one of
  them waits for, or a call such as Python's `time.sleep`, whose length we learn only by watching it.
- If one is then in a longer sleep than that, it may have work to do afterwards, so the job fails.

`backends/job.sh` applies the same rules on Slurm nodes and in pods, which need not have Python.
"""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from . import records

# After a failure only the log matters, and a helper such as `tee` needs little time to finish it.
AFTER_FAILURE_S = 2
_LONGEST_SLEEP_S = 60
_SLEEP_UNITS_S = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
# A loop that polls uses less of a CPU than this.
_WORKING_CPU_SHARE = 0.1


class Patience(NamedTuple):
    idle_s: int = 10
    holding_s: int = 30
    working_s: int = 600


PATIENCE = Patience()


class Sleep(NamedTuple):
    """One timed sleep. A loop makes a different one at each turn."""

    name: str
    thread: int
    # How often the thread has given up its CPU, which it does once more for each sleep.
    switches: int = 0
    # 0 if it is not known.
    length_s: int = 0


class Look(NamedTuple):
    """What the leftover processes are doing at one moment."""

    name: str = ""
    cpu_s: float = 0.0
    # One of them wants a CPU or waits for a disk. On a crowded machine it may get little of either.
    runnable: bool = False
    sleeps: tuple[Sleep, ...] = ()
    # The name of one that has an output open for writing.
    writer: str = ""
    # Changes whenever something in the working folder does.
    folder_state: int = 0


class Wait:
    """Is given a `Look` now and then, and says when to stop waiting."""

    def __init__(self, patience: Patience, ran_s: float, now: float) -> None:
        self._patience = patience
        self._deadline = now + max(patience.working_s, ran_s)
        self._last, self._looked_at, self._worked_at = Look(), now, now
        self._sleep_s = 0.0
        self._asleep_since: dict[Sleep, float] = {}

    def verdict(self, look: Look, now: float) -> str | None:
        """The line to report (see `records`), or None to go on waiting."""
        computed = look.cpu_s - self._last.cpu_s > _WORKING_CPU_SHARE * (now - self._looked_at)
        if (
            computed
            or (look.runnable and self._last.runnable)
            or look.folder_state != self._last.folder_state
        ):
            self._worked_at = now
        self._last, self._looked_at = look, now
        long_sleeper = self._follow_sleeps(look.sleeps, now)
        quiet_s = now - self._worked_at - self._sleep_s
        if now >= self._deadline or (look.writer and quiet_s >= self._patience.holding_s):
            return f"{records.UNFINISHED} {look.writer or look.name}"
        if not look.writer and quiet_s >= self._patience.idle_s:
            return f"{records.UNFINISHED} {long_sleeper}" if long_sleeper else f"{records.IDLE} {look.name}"
        return None

    def _follow_sleeps(self, sleeps: Sequence[Sleep], now: float) -> str:
        """Returns the name of a process whose sleep is too long to wait for, if there is one."""
        self._asleep_since = {sleep: self._asleep_since.get(sleep, now) for sleep in sleeps}
        long_sleeper = ""
        for sleep, since in self._asleep_since.items():
            length_s = max(sleep.length_s, now - since)
            if length_s > _LONGEST_SLEEP_S:
                long_sleeper = sleep.name
            else:
                self._sleep_s = max(self._sleep_s, length_s)
        return long_sleeper


def look_at(processes: Sequence[psutil.Process], work: str, outputs: tuple[str, ...]) -> Look:
    """Also kills each `sleep` that nobody waits for. `outputs` are how an output's link in /proc begins."""
    facts = {}
    for process in processes:
        with suppress(psutil.Error):
            found = process.as_dict(["name", "ppid", "status", "cpu_times", "cmdline"])
            # The sandbox's first process stays for as long as any other does.
            if found["name"] != "bwrap":
                facts[process] = found
    pids = {process.pid for process in facts}
    name, writer, cpu_s, runnable = "", "", 0.0, False
    sleeps: list[Sleep] = []
    for process, found in facts.items():
        if found["name"] != "sleep":
            name = name or found["name"]
            writer = writer or (found["name"] if _writes_to(process.pid, outputs) else "")
            cpu_s += sum((found["cpu_times"] or ())[:4])
            runnable = runnable or found["status"] in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
            sleeps += _sleeping_threads(process.pid, found["name"])
        elif found["ppid"] in pids:
            argument = "".join((found["cmdline"] or ())[1:])
            if not argument.startswith("inf"):
                sleeps.append(Sleep("sleep", process.pid, length_s=_seconds_in(argument)))
        else:
            with suppress(psutil.Error):
                process.kill()
    return Look(name, cpu_s, runnable, tuple(sleeps), writer, _folder_state(work))


def _seconds_in(argument: str) -> int:
    found = re.fullmatch(r"([1-9]\d{0,11})(?:\.\d*)?([smhd]?)", argument, re.ASCII)
    return int(found[1]) * _SLEEP_UNITS_S[found[2]] if found else 0


def _sleeping_threads(pid: int, name: str) -> list[Sleep]:
    sleeps = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                if _is_in_timed_sleep(thread):
                    status = (thread / "status").read_bytes()
                    if switches := re.search(rb"\nvoluntary_ctxt_switches:\s*(\d+)", status):
                        sleeps.append(Sleep(name, int(thread.name), int(switches[1])))
    return sleeps


def _is_in_timed_sleep(thread: Path) -> bool:
    kernel_function = (thread / "wchan").read_text()
    if kernel_function.startswith(("do_select", "poll_schedule_timeout")):
        # Python before 3.11 sleeps in a `select` with no descriptors (its first argument) and a timeout (its fifth).
        arguments = (thread / "syscall").read_text().split()[1:]
        return len(arguments) >= 5 and arguments[0] == "0x0" and arguments[4] != "0x0"
    return "nanosleep" in kernel_function


def _writes_to(pid: int, outputs: tuple[str, ...]) -> bool:
    """psutil cannot say: it leaves out pipes, and files whose path is only valid in a sandbox."""
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                link = f"/proc/{pid}/fd/{fd}"
                target = os.readlink(link)
                is_output = target.startswith(outputs) and not target.endswith(" (deleted)")
                if is_output and os.lstat(link).st_mode & stat.S_IWUSR:
                    return True
    return False


def _folder_state(work: str) -> int:
    state = 0
    for folder, _, names in os.walk(work):
        for path in (folder, *(os.path.join(folder, name) for name in names)):
            with suppress(OSError):
                found = os.lstat(path)
                state ^= hash((path, found.st_size, found.st_mtime_ns))
    return state
