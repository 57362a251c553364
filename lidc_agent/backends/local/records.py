"""The files in a workspace through which an agent and a supervisor talk, across restarts of the agent.

The agent opens both FIFOs and sends the open ends to the forker, whose child keeps them. So `events`
has a writer from before the launch until the supervisor is gone, even while the ends are on their way
through the socket. End of file on it proves that nothing more can start, and needs no process id.
"""

import json
import os
from contextlib import suppress
from typing import Any, BinaryIO, Literal, NamedTuple, TypeVar

SPEC = "plan.json"
EVENTS = "events.fifo"  # A byte when the program has started; end of file when the supervisor is gone.
CANCEL = "cancel.fifo"  # Any byte cancels.
SETUP = "setup.fifo"  # The wrapping shell tells the supervisor how far it has come.
LEADER = "leader.json"
STARTED = "started"
ENDING = "exit.json"
STREAMS = "streams"  # A folder. See `Workspace.streams`.

# What that shell says, besides the number of each setup line as it begins it.
SETUP_READY = "ready"
SETUP_NO_PROGRAM = "no-program"

# The first word of a report on what happened after the program had exited. The rest of the line is a detail.
IDLE = "idle"  # Processes that it had left were ended, and were writing nothing.
UNFINISHED = "unfinished"  # Those were ended while they may have been writing an output.
UNSAVED = "unsaved"  # Not all that it wrote reached the disk.
# A line of its own, anywhere in the report: the log could not be written, and lacks something.
LOG_CUT = "log-cut"
# Likewise, from job.sh, with a number: the CPU time of the processes that it has waited for.
CPU_TICKS = "cpu-ticks"

_RECORD_BYTES = 1024

Cause = Literal["exited", "cancelled", "memory", "time", "stopped", "setup", "unstartable"]


class JobSpec(NamedTuple):
    """What the supervisor must run, and within which limits."""

    program: str
    argv: list[str]
    env: dict[str, str]
    work: str
    tmp: str
    log: str
    stdout: str | None
    has_setup: bool
    memory_mib: int
    runtime_s: int | None
    # A short link to the workspace, which exists while the job runs. `tmp` leads through it.
    alias: str | None = None
    # The working folder as the job sees it, if that is in a sandbox.
    work_inside: str | None = None
    # The fields of a `leftovers.Patience`.
    patience: tuple[int, ...] = ()
    # The fields of a `landlock.Rules`, if the job runs under Landlock.
    landlock: tuple[Any, ...] | None = None
    sandboxed: bool = False
    names_unseen_path: bool = False


class Leader(NamedTuple):
    """The job's first process. An id alone could by now be someone else's."""

    pid: int
    create_time: float


class Ending(NamedTuple):
    cause: Cause
    status: int = 0  # Negative for a signal.
    detail: str = ""  # After "exited", the report.
    peak_memory_bytes: int | None = None
    cpu_seconds: float | None = None


Record = TypeVar("Record", JobSpec, Leader, Ending)


def reserve(root: str) -> None:
    """Create the supervisor's temporary files now, so that it can write its records after the disk has filled."""
    for name, size in ((LEADER, _RECORD_BYTES), (ENDING, _RECORD_BYTES), (STARTED, 0)):
        with _open_temporary(os.path.join(root, name)) as file:
            file.write(b" " * size)


def mark_started() -> None:
    with _open_temporary(STARTED) as file:
        os.utime(file.fileno())
    os.replace(f"{STARTED}.new", STARTED)


def _open_temporary(path: str) -> BinaryIO:
    """Does not truncate, which would give up the reserved block. JSON may end in spaces."""
    # Private, since a spec holds the site's environment.
    return open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT, 0o600), "wb")


def write(path: str, record: Record, *, durable: bool = False) -> None:
    temporary = f"{path}.new"
    with _open_temporary(path) as file:
        file.write(json.dumps(record._asdict()).encode())
    if durable:
        sync(temporary)
    os.replace(temporary, path)
    if durable:
        sync(os.path.dirname(path) or ".")


def read(path: str, model: type[Record]) -> Record | None:
    """Ignores unknown fields: the agent may have been upgraded or downgraded while the job ran."""
    try:
        with open(path, "rb") as file:
            fields = json.load(file)
        return model(**{name: fields[name] for name in model._fields if name in fields})
    except (FileNotFoundError, ValueError, TypeError):
        return None


def remove_alias(spec: JobSpec) -> None:
    if spec.alias:
        with suppress(OSError):
            os.unlink(spec.alias)


def sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def make_fifo(path: str) -> int:
    """Opened both ways, so that it neither waits for the other side nor breaks without it."""
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)
