"""A small fork server. It gives each attempt a supervisor, by reusing an idle one or forking a new one.

Starting Python for every job would cost tens of milliseconds, and the agent, with its threads, keys
and sockets, is not safe to fork. This module and those it imports are loaded without the rest of the
package, which is why their imports are relative.
"""

import gc
import os
import resource
import selectors
import signal
import socket
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from .supervisor import supervise

IDLE_S = 10.0


def serve(channel_fd: int) -> None:
    """Each byte from the agent comes with an attempt's open workspace and FIFOs."""
    _reset_signals()
    gc.freeze()  # A collection in a child would copy every page that it shares with us.
    channel = socket.socket(fileno=channel_fd)
    selector = selectors.PollSelector()
    # The idle supervisors and when each became idle, the earliest first.
    idle: dict[socket.socket, float] = {}
    selector.register(channel, selectors.EVENT_READ, channel)

    def let_go(supervisor: socket.socket) -> None:
        selector.unregister(supervisor)
        supervisor.close()
        idle.pop(supervisor, None)

    while True:
        ready = [key.data for key, _ in selector.select(IDLE_S if idle else None)]
        for supervisor in (link for link in ready if link is not channel):
            if _has_come_free(supervisor):
                idle[supervisor] = time.monotonic()
            else:
                let_go(supervisor)
        for supervisor in [link for link, since in idle.items() if time.monotonic() - since >= IDLE_S]:
            let_go(supervisor)
        if channel not in ready:
            continue
        message, fds, _, _ = socket.recv_fds(channel, 1, 3)
        if not message:
            return
        try:
            while idle and not _hand(latest := next(reversed(idle)), fds):
                let_go(latest)
            if idle:
                idle.popitem()
            else:
                selector.register(supervisor := _fork(fds), selectors.EVENT_READ, supervisor)
        except OSError:
            traceback.print_exc()  # With its FIFOs closed, the attempt is lost; later ones may do better.
        for fd in fds:
            os.close(fd)


def _has_come_free(supervisor: socket.socket) -> bool:
    with suppress(OSError):
        return bool(supervisor.recv(1))
    return False


def _hand(supervisor: socket.socket, fds: Sequence[int]) -> bool:
    with suppress(OSError):
        return bool(socket.send_fds(supervisor, [b"a"], fds))
    return False


def _fork(fds: Sequence[int]) -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        if os.fork() == 0:
            _become_supervisor(theirs, fds)
    return ours


def _reset_signals() -> None:
    """Every job would otherwise inherit the signals that the agent ignores or blocks, as under `nohup`."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Supervisors leave records, so nobody waits for them.


def _become_supervisor(link: socket.socket, fds: Sequence[int]) -> NoReturn:
    try:
        os.setsid()
        _close_all_but(link.fileno(), *fds)
        inheritance = _inheritance()
        while fds:
            for fd in fds:
                os.set_inheritable(fd, False)
            if not supervise(*fds) or _inheritance() != inheritance:
                break
            os.chdir("/")
            for fd in (1, 2):
                os.dup2(0, fd)  # It is /dev/null.
            _close_all_but(link.fileno())
            link.send(b"f")
            fds = socket.recv_fds(link, 1, 3)[1]
    except ConnectionError:
        pass  # The forker has gone.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _inheritance() -> object:
    """The state of this supervisor that one job could change, and that the next job would then inherit."""
    limits = [
        resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")
    ]
    return (
        os.getpriority(os.PRIO_PROCESS, 0),
        hasattr(os, "sched_getaffinity") and os.sched_getaffinity(0),
        limits,
    )


def _close_all_but(*kept: int) -> None:
    for fd in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, *kept}:
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            os.close(fd)
