"""The small process that forks a supervisor for each attempt, and ends when the agent does.

Starting Python for every job would cost tens of milliseconds, and the agent, with its threads, keys
and sockets, is not safe to fork. This module and those it imports are loaded without the rest of the
package, which is why their imports are relative.
"""

import gc
import os
import signal
import socket
import traceback
from typing import NoReturn

from .supervisor import supervise


def serve(channel_fd: int) -> None:
    """Each byte from the agent comes with an attempt's open workspace and FIFOs."""
    _reset_signals()
    gc.freeze()  # A collection in a child would copy every page that it shares with us.
    channel = socket.socket(fileno=channel_fd)
    while True:
        message, fds, _, _ = socket.recv_fds(channel, 1, 3)
        if not message:
            return
        try:
            if os.fork() == 0:
                _become_supervisor(channel, fds)
        except OSError:
            traceback.print_exc()  # With its FIFOs closed, the attempt is lost; later ones may do better.
        for fd in fds:
            os.close(fd)


def _reset_signals() -> None:
    """What the agent was told to ignore or block, as by `nohup`, would pass on to every job."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Supervisors leave records, so nobody waits for them.


def _become_supervisor(channel: socket.socket, fds: list[int]) -> NoReturn:
    try:
        channel.close()
        for fd in fds:
            os.set_inheritable(fd, False)
        supervise(*fds)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
