"""Words how an attempt ended, so that its user can act on it. Every backend uses the same words."""

import errno
import os
import re
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from lidc_agent.backends.interface import Exit
from lidc_agent.backends.local.records import CPU_TICKS, IDLE, LOG_CUT, SETUP_NO_PROGRAM, UNFINISHED, UNSAVED
from lidc_agent.units import MIB, format_duration, format_size

TELL_THE_ADMIN = "; tell the cluster's admin"
CANCELLED = Exit("cancelled", "cancelled on request")
WITHDRAWN = Exit("withdrawn", "withdrawn from the queue on request")
NO_TRACE = Exit("lost", "the job was interrupted while being launched, and left no result")

_MISSING_FILE = re.compile(
    rb"no such file|not found|permission denied|(can ?not|can't|could not|unable to|failed to) (open|find|load)"
    rb"|does not exist|read-only file system|file found",
    re.IGNORECASE,
)
_MISSING_NETWORK = re.compile(rb"network is unreachable|name resolution|could not resolve", re.IGNORECASE)


def in_sandbox(ended: Exit, log: Path, names_unseen_path: bool) -> Exit:
    """If the job may have failed because the sandbox hid something from it, name the setting that would help."""
    could_not_start = ended.outcome == "lost" and "start" in ended.reason and TELL_THE_ADMIN in ended.reason
    if not (ended.exit_code or could_not_start or "setup line" in ended.reason):
        return ended
    tail = b""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 4096))
        tail = file.read(4096)
    if _MISSING_NETWORK.search(tail):
        hint = "a job has no network unless its app sets `network = true`"
    elif could_not_start or names_unseen_path or _MISSING_FILE.search(tail):
        hint = (
            "if the job needs a program or database that is outside the sandbox, "
            "its folder must be in `binds` under the app's [site]"
        )
    else:
        return ended
    return replace(ended, reason=f"{ended.reason}; {hint}")


def out_of_memory(memory_mib: int) -> Exit:
    limit = format_size(memory_mib * MIB)
    reason = f"killed for using more than its {limit} of memory; ask for more with --mem"
    return Exit("failed", reason, out_of_memory=True)


def out_of_time(runtime_s: int | None) -> Exit:
    limit = (
        f"its time limit of {format_duration(runtime_s)}" if runtime_s else "the cluster's default time limit"
    )
    return Exit("failed", f"killed for running past {limit}; ask for more with --time")


def for_the_admin(cause: str) -> Exit:
    return Exit("lost", cause + TELL_THE_ADMIN)


def not_launched(error: OSError) -> Exit:
    """The exit of an attempt that certainly never started. If the disk was unwritable, that costs no retry."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return Exit("withdrawn", f"the cluster's work folder cannot be written to: {error.strerror}")
    return for_the_admin(f"the job could not be launched: {error.strerror or error}")


def between(first: Path, second: Path) -> float:
    """The seconds from the writing of one file to that of another, or 0 if either is missing."""
    try:
        return max(0.0, second.stat().st_mtime - first.stat().st_mtime)
    except OSError:
        return 0.0


def written_at(path: Path, plus_s: float = 0.0) -> float | None:
    try:
        return path.stat().st_mtime + plus_s
    except OSError:
        return None


def exited(program: str, status: int, report: str = "") -> Exit:
    """A negative status is a signal. `report` is from the supervisor or job.sh, and its last line counts."""
    lines = [line for line in report.strip().split("\n") if not line.startswith(CPU_TICKS)]
    return replace(_exited(program, status, lines), is_log_cut=LOG_CUT in lines)


def _exited(program: str, status: int, lines: list[str]) -> Exit:
    name = os.path.basename(program)
    verdict, _, detail = next((line for line in reversed(lines) if line != LOG_CUT), "").partition(" ")
    leftover = f"a background process ({detail[:40]})" if detail else "a background process"
    if verdict == SETUP_NO_PROGRAM:
        return for_the_admin(setup_failure(program, verdict, status))
    if verdict == UNSAVED:
        return for_the_admin(f"what {name} wrote could not be saved: {detail[:100]}")
    if verdict == UNFINISHED:
        reason = (
            f"{name} exited, but {leftover} did not finish, so the outputs may be incomplete; "
            "have the script `wait` for it, or `kill` it if it is not needed"
        )
        return Exit("failed", reason, 0)
    if status == 0:
        notes = [f"{leftover} was idle after {name} exited, and was stopped"] if verdict == IDLE else []
        if LOG_CUT in lines:
            notes.append("the end of its log is missing, because the cluster's disk could not be written to")
        return Exit("succeeded", f"{name} finished", 0, note="; ".join(notes))
    known = {number.value: number.name for number in signal.Signals}
    if status > 0:
        # A shell, a sandbox and a container all report a signal as 128 plus its number.
        like = f", as when killed by {known[status - 128]}" if status - 128 in known else ""
        return Exit("failed", f"{name} exited with status {status}{like}; its log may say why", status)
    reason = f"{name} was killed by {known.get(-status, f'signal {-status}')}"
    if -status == signal.SIGKILL:
        reason += ", perhaps because the machine ran out of memory"
    else:
        reason += f" ({signal.strsignal(-status)})"
    return Exit("failed", reason, 128 - status)


def setup_failure(program: str, step: str, status: int) -> str:
    """Users read this, so it does not quote the setup line, which is private to the site."""
    if step == SETUP_NO_PROGRAM:
        return f"the program {os.path.basename(program)!r} was not found, or could not be started"
    if step:
        return f"the app's setup line {step[:20]} ended with status {status}"
    return f"the sandbox or the login shell ended with status {status} before the program could start"
