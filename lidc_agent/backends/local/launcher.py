"""The agent's end of the forker: starts it, hands it attempts, and replaces it if it dies."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

# Imports this folder as a package by itself, so that the forker stays small and quick to fork.
_START = """\
import sys, types
channel, folder, libraries = sys.argv[1:]
sys.path.append(libraries)
sys.modules["lidc_local"] = types.ModuleType("lidc_local")
sys.modules["lidc_local"].__path__ = [folder]
from lidc_local.forker import serve
serve(int(channel))
"""


class Launcher:
    def __init__(self) -> None:
        self._forker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._turn = asyncio.Lock()

    def start(self) -> socket.socket:
        """Does not wait for the forker: what is sent meanwhile waits in the socket."""
        if self._forker is None:
            self._forker = _start_forker()
        return self._forker[1]

    async def stop(self) -> None:
        """The forker first serves what it was sent."""
        async with self._turn:
            await self._stop()

    async def hand_over(self, fds: Sequence[int]) -> None:
        async with self._turn:
            try:
                await _send(self.start(), fds)
            except ConnectionError:
                # Nothing was sent, so trying again cannot start the attempt twice.
                await self._stop()
                await _send(self.start(), fds)

    async def _stop(self) -> None:
        if self._forker is not None:
            (process, channel), self._forker = self._forker, None
            channel.close()
            await asyncio.to_thread(process.wait)


def _start_forker() -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    folder, libraries = Path(__file__).parent, Path(psutil.__file__).parent.parent
    with theirs:
        try:
            process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _START, str(theirs.fileno()), folder, libraries],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd="/",
                start_new_session=True,
            )
        except OSError:
            ours.close()
            raise
    ours.setblocking(False)
    # Open files on their way count against the account's limit, so let few be.
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * 1024)
    return process, ours


async def _send(channel: socket.socket, fds: Sequence[int]) -> None:
    loop = asyncio.get_running_loop()
    while True:
        try:
            socket.send_fds(channel, [b"a"], fds)
        except BlockingIOError:
            writable = asyncio.Event()
            loop.add_writer(channel, writable.set)
            try:
                await writable.wait()
            finally:
                loop.remove_writer(channel)
        else:
            return
