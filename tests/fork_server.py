"""Runs `lidc` commands in forks of a process that has already imported them.

The tests run thousands of short commands, and imports are most of each one's time. A fork is still a process of its
own, with its own arguments, environment, folder and pipes. A command that needs other namespaces, another locale or
other settings for Python gets a fresh interpreter instead, and so do those of `Site.popen` and of the manual.
"""

import atexit
import gc
import json
import os
import pkgutil
import selectors
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from itertools import cycle
from pathlib import Path

_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "LD_")
_PRELOADED = ("cli", "client", "admin", "doctor", "folder", "apps", "lake", "agent", "web", "backends.local")
_IN_ANOTHER_PROCESS = {f"lidc_agent.client.conda.{name}" for name in ("worker", "solver", "wheels")}
_NUMBER = struct.Struct("i")


def _start_up_state(env):
    namespaces = [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "mnt", "uts")]
    return namespaces, {name: value for name, value in env.items() if name.startswith(_READ_AT_START)}


_ENV = dict(os.environ)
_STATE = _start_up_state(_ENV) if sys.platform == "linux" else None


def can_run(env):
    return _STATE is not None and _start_up_state(env) == _STATE


class _Server:
    """Starts on first use, and ends when this process does."""

    def __init__(self):
        self._process, self._lock = None, threading.Lock()

    def send(self, fds):
        with self._lock:
            if self._process is None:
                self._channel, theirs = socket.socketpair()
                with theirs:
                    # Python sets its streams up by what they are at its start, and a command's are pipes.
                    self._process = subprocess.Popen(
                        [sys.executable, "-m", __name__, str(theirs.fileno())],
                        cwd=Path(__file__).parents[1],
                        env=_ENV,
                        pass_fds=[theirs.fileno()],
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.PIPE,
                    )
                atexit.register(self._stop)
                assert self._channel.recv(1), self._process.communicate()[1].decode()
            socket.send_fds(self._channel, [b"r"], fds)

    def _stop(self):
        self._channel.close()
        self._process.wait()


# Two take turns, so that a repeated command has another hash seed, as it would for a user.
_SERVERS = cycle([_Server(), _Server()])


class Fork:
    """A running command, with the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, words, env, cwd, stdout, stderr):
        self.args, self.returncode = list(map(str, words)), None
        self._channel, theirs = socket.socketpair()
        with theirs:
            next(_SERVERS).send([theirs.fileno(), stdout.fileno(), stderr.fileno()])
        umask = int(Path("/proc/self/status").read_text().partition("Umask:")[2].split()[0], 8)
        self._channel.sendall(json.dumps([self.args, env, str(cwd), umask]).encode() + b"\n")
        self.pid = self._receive()

    def _receive(self):
        return _NUMBER.unpack(self._channel.recv(_NUMBER.size))[0]

    def wait(self, timeout=None):
        if self.returncode is None:
            self._channel.settimeout(timeout)
            try:
                self.returncode = self._receive()
            except (TimeoutError, BlockingIOError):
                raise subprocess.TimeoutExpired(self.args, timeout) from None
            self._channel.close()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(words, env, cwd, timeout_s):
    """Returns the exit status, the standard output and the standard error."""
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    with open(out, "rb", 0) as out, open(err, "rb", 0) as err:
        with open(out_end, "wb") as out_end, open(err_end, "wb") as err_end:
            fork = Fork(words, env, cwd, out_end, err_end)
        try:
            printed = _read_all([out, err], timeout_s)
            return fork.wait(timeout_s), *printed
        finally:
            fork.kill()


def _read_all(pipes, timeout_s):
    read, deadline = {pipe: bytearray() for pipe in pipes}, time.monotonic() + timeout_s
    with selectors.DefaultSelector() as selector:
        for pipe in pipes:
            selector.register(pipe, selectors.EVENT_READ)
        while selector.get_map():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the command did not end, and printed {list(read.values())}")
            for key, _ in selector.select(1):
                chunk = key.fileobj.read(65536)
                read[key.fileobj] += chunk
                if not chunk:
                    selector.unregister(key.fileobj)
    # As in subprocess's text mode.
    return [content.decode().replace("\r\n", "\n").replace("\r", "\n") for content in read.values()]


def _serve(server):
    """Returns only in a fork, which is then ready to run its command."""
    gc.disable()
    for package in (import_module(f"lidc_agent.{name}") for name in _PRELOADED):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if module.name not in _IN_ANOTHER_PROCESS:
                import_module(module.name)
    gc.freeze()
    server.send(b"r")
    while fds := socket.recv_fds(server, 1, 3)[1]:
        if os.fork() == 0:
            server.close()
            return _fork_and_report(*fds)
        for fd in fds:
            os.close(fd)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    sys.exit()


def _fork_and_report(caller, out, err):
    with socket.socket(fileno=caller) as connection, connection.makefile() as request:
        words, env, cwd, umask = json.loads(request.readline())
        if pid := os.fork():
            os.close(out)
            os.close(err)
            with suppress(ConnectionError):
                connection.sendall(_NUMBER.pack(pid))
                connection.sendall(_NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            os._exit(0)
    for fd, stream in ((out, 1), (err, 2)):
        os.dup2(fd, stream)
        os.close(fd)
    os.chdir(cwd)
    os.umask(umask)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = words


def _run_command():
    """Ends as Python does, but frees no module. That would copy every page, and take as long as the command."""
    try:
        import_module("lidc_agent.cli").main()
    except SystemExit as ended:
        if not isinstance(ended.code, int):
            raise
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(ended.code)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
    _run_command()
