"""One attempt's supervisor: starts the program, holds it to its limits, and writes down how it ended.

It is a process of its own, and needs nothing of the agent once it runs.
"""

import ctypes
import math
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from functools import partial

import psutil

from . import landlock, leftovers, records, tree
from .records import Cause, Ending, JobSpec, Leader
from .relay import Relay, Relays

_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# Most runaways show at once, so memory is sampled often at first, and then at a cost that stays small.
_FIRST_SAMPLE_S = 0.02
_USUAL_SAMPLE_S = 0.25
_SAMPLING_SHARE = 0.02
# A program that is over its memory goes on growing while it is waited for.
_MEMORY_GRACE_S = 0.2
# Most leftover processes end within moments, and SIGCHLD tells of that at no cost.
_FIRST_LOOK_S = 0.05
_USUAL_LOOK_S = 1.0


def supervise(root: int, events: int, cancel: int) -> bool:
    """`root` is the open workspace, which becomes the working folder. Returns whether it may take another attempt."""
    os.fchdir(root)
    spec = records.read(records.SPEC, JobSpec)
    if spec is None:
        return True
    try:
        log = os.open(spec.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        relays = _open_relays(spec, log)
        supervisor = _Supervisor(spec, events, cancel, relays)
    except OSError as error:
        ending = Ending("unstartable", detail=str(error.strerror))
    else:
        with closing(relays):
            ending = supervisor.run()
    finally:
        records.remove_alias(spec)
    _record(ending, spec)
    os.close(events)
    signal.set_wakeup_fd(-1)
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    return ending.cause != "stopped"


def _open_relays(spec: JobSpec, log: int) -> Relays:
    def create(path: str) -> int:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)

    stdout, stderr = (create(f"{records.STREAMS}/{name}") for name in ("stdout", "stderr"))
    return Relays(Relay(create(spec.stdout)) if spec.stdout else Relay(log, stdout), Relay(log, stderr))


def _record(ending: Ending, spec: JobSpec) -> None:
    has_succeeded = (ending.cause, ending.status) == ("exited", 0)
    try:
        if has_succeeded:
            _sync_results(spec.work)
            # What it printed can be a result too, as with `lidc exec -- sort x > y`.
            if os.path.getsize(stdout := f"{records.STREAMS}/stdout"):
                records.sync(stdout)
                records.sync(records.STREAMS)
        records.write(records.ENDING, ending, durable=True)
    except OSError as error:
        # A copy-on-write file system needs a new block even for the reserved temporary file.
        for folder in (spec.work, "tmp"):
            shutil.rmtree(folder, ignore_errors=True)
        if has_succeeded:
            ending = Ending("exited", 0, f"{records.UNSAVED} {error.strerror}")
        records.write(records.ENDING, ending, durable=True)


class _Supervisor:
    def __init__(self, spec: JobSpec, events: int, cancel: int, relays: Relays) -> None:
        self._spec = spec
        self._events = events
        self._cancel = cancel
        self._signals = _catch_signals()
        # Orphans then become our children, so no double fork or setsid leaves the tree.
        self._adopts = _prctl is not None and _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) == 0
        self._setup = records.make_fifo(records.SETUP) if spec.has_setup else None
        self._setup_step = ""
        self._leader: Leader | None = None
        self._status: int | None = None
        self._relays = relays
        self._report = ""
        self._meter = tree.Meter()
        self._began = time.monotonic()
        self._deadline = self._began + (spec.runtime_s or math.inf)
        self._next_sample = self._began + _FIRST_SAMPLE_S

    def run(self) -> Ending:
        if _drain(self._cancel):
            return Ending("cancelled")
        try:
            self._program = self._spawn()
        except OSError as error:
            where = "" if error.filename in (None, self._spec.argv[0]) else f" ({error.filename})"
            return Ending("unstartable", detail=f"{error.strerror}{where}")
        except subprocess.SubprocessError:
            return Ending("unstartable", detail="Landlock could not be applied")
        cause = None
        try:
            self._leader = tree.leader_of(self._program.pid)
            with suppress(OSError):  # It only helps to clean up after a supervisor that was killed.
                records.write(records.LEADER, self._leader)
            if self._setup is None:
                self._announce_start()
            cause = self._watch()
        finally:
            tree.end(self._processes, _MEMORY_GRACE_S if cause == "memory" else tree.GRACE_S)
        self._follow_setup()
        self._relays.copy()
        meter = self._meter
        return self._ending(cause)._replace(
            peak_memory_bytes=meter.peak_memory_bytes, cpu_seconds=meter.cpu_seconds
        )

    def _ending(self, cause: Cause) -> Ending:
        if cause != "exited":
            return Ending(cause)
        assert self._status is not None
        if unsaved := self._stdout_error():
            return Ending("exited", self._status, f"{records.UNSAVED} {unsaved}")
        if self._setup is not None and self._setup_step != records.SETUP_READY:
            return Ending("setup", self._status, self._setup_step)
        log_cut = f"{records.LOG_CUT}\n" if self._relays.stdout.error or self._relays.stderr.error else ""
        return Ending("exited", self._status, log_cut + self._report)

    def _spawn(self) -> subprocess.Popen[bytes]:
        if self._spec.alias:
            os.symlink(os.getcwd(), self._spec.alias)
        confine = None
        if self._spec.landlock:
            landlock.abi_version()  # Loads the binding here, once for all the jobs of this supervisor.
            confine = partial(landlock.confine, landlock.Rules(*self._spec.landlock))
        return subprocess.Popen(
            self._spec.argv,
            env=self._spec.env,
            cwd=self._spec.work,
            stdout=self._relays.stdout.writer,
            stderr=self._relays.stderr.writer,
            start_new_session=True,  # A script's `kill 0` would otherwise reach us.
            # Our descriptors close on exec. If `events` closed sooner, it could end before the program exists.
            close_fds=False,
            preexec_fn=confine,
        )

    def _watch(self) -> Cause:
        """Hold the job to its limits until the program has ended, and then what it has left running."""
        while self._status is None:
            if cause := self._pause(math.inf):
                return cause
        return self._wait_for_leftovers() or "exited"

    def _wait_for_leftovers(self) -> Cause | None:
        spec, exited_at = self._spec, time.monotonic()
        wait = leftovers.Wait(leftovers.Patience(*spec.patience), exited_at - self._began, exited_at)
        next_look = exited_at + _FIRST_LOOK_S
        while self._reap() if self._adopts else self._processes():
            if cause := self._pause(next_look):
                return cause
            now = time.monotonic()
            if self._status != 0 and now - exited_at >= leftovers.AFTER_FAILURE_S:
                break
            if now >= next_look and (processes := self._processes()):
                work = spec.work_inside or os.path.realpath(spec.work)
                outputs = (f"{work}/", self._relays.stdout.link) if spec.stdout else (f"{work}/",)
                if verdict := wait.verdict(leftovers.look_at(processes, spec.work, outputs), now):
                    self._report = verdict
                    break
                next_look = time.monotonic() + min(_USUAL_LOOK_S, now - exited_at)
        return None

    def _pause(self, until: float) -> Cause | None:
        """Wait for the next event and handle it. Returns why the job must be ended, if it must."""
        watched = [fd for fd in (self._signals, self._cancel, self._setup) if fd is not None]
        timeout_s = max(0, min(until, self._deadline, self._next_sample) - time.monotonic())
        select.select([*watched, *self._relays.by_reader], [], [], timeout_s)
        self._follow_setup()
        self._relays.copy()
        stopped = any(number in _STOP_SIGNALS for number in _drain(self._signals))
        had_exited = self._status is not None
        has_children = self._reap()
        # A machine that shuts down signals the job's processes too, and that is not the program's failure.
        if stopped and (self._status != 0 or had_exited or has_children):
            return "stopped"
        if self._stdout_error():
            return "exited"
        if self._status is not None and not (had_exited or has_children):
            return None
        if _drain(self._cancel):
            return "cancelled"
        if time.monotonic() >= self._deadline:
            return "time"
        if time.monotonic() >= self._next_sample and self._is_over_memory():
            return "memory"
        return None

    def _is_over_memory(self) -> bool:
        cpu_s = time.process_time()
        limit_bytes = self._spec.memory_mib * 2**20
        processes = self._processes()
        if limit_bytes and tree.uses_more_than(processes, limit_bytes):
            return True
        pause_s = max(_USUAL_SAMPLE_S, (time.process_time() - cpu_s) / _SAMPLING_SHARE)
        self._meter.sample(processes)
        now = time.monotonic()
        self._next_sample = now + min(pause_s, (now - self._began) / 2)
        return False

    def _stdout_error(self) -> str | None:
        """Why the output that the app makes of its stdout is incomplete."""
        return self._relays.stdout.error if self._spec.stdout else None

    def _follow_setup(self) -> None:
        if self._setup is not None and (steps := _drain(self._setup).decode(errors="replace").split()):
            self._setup_step = steps[-1]
            if self._setup_step == records.SETUP_READY:
                self._announce_start()

    def _announce_start(self) -> None:
        with suppress(OSError):
            records.mark_started()
        os.write(self._events, b"s")

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            self._meter.add_ended(usage)
            if pid == self._program.pid and self._status is None:
                self._status = self._program.returncode = os.waitstatus_to_exitcode(status)

    def _processes(self) -> list[psutil.Process]:
        self._relays.copy()  # A process that is asked to end could otherwise block on a full pipe.
        if not self._adopts:
            self._reap()
            return tree.marked(self._spec.tmp, self._leader)
        # The kernel knows whether any is left; a listing can miss one that forks and exits meanwhile.
        while self._reap():
            if found := psutil.Process().children(recursive=True):
                return found
            time.sleep(0.01)
        return []


def _catch_signals() -> int:
    """Return a pipe that gets the number of each signal."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, *_STOP_SIGNALS):
        signal.signal(number, lambda *_: None)
    return reader


def _drain(fd: int) -> bytes:
    try:
        return os.read(fd, 65536)
    except BlockingIOError:
        return b""


def _sync_results(work: str) -> None:
    """Sync the outputs first. A power cut could otherwise leave a record of success beside truncated files."""
    for folder, subfolders, names in os.walk(work):
        paths = (os.path.join(folder, name) for name in names)
        files = [path for path in paths if os.path.isfile(path) and not os.path.islink(path)]
        # Also a folder that holds only folders: its entries are the way to the files.
        for path in (*files, folder) if names or subfolders else ():
            with suppress(PermissionError):
                records.sync(path)
