"""The agent's end of the forker: starts it for the first attempt, replaces it if it dies, and ends it when idle."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from lidc_agent.host.clock import monotonic
from lidc_agent.host.tasks import Tasks

IDLE_S = 300.0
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
        self._tasks = Tasks()
        self._used_at = 0.0

    def _channel(self) -> socket.socket:
        """Start the forker if need be. What we send before it is ready waits in the socket."""
        if self._forker is None:
            self._forker = _start_forker()
        return self._forker[1]

    async def stop(self) -> None:
        """End the forker. It first starts the attempts that it has been sent."""
        await self._tasks.close()
        async with self._turn:
            await self._stop()

    async def hand_over(self, fds: Sequence[int]) -> None:
        self._used_at = monotonic()
        self._tasks.start(self._stop_when_idle(), "idle")
        async with self._turn:
            try:
                await _send(self._channel(), fds)
            except ConnectionError:
                # Nothing was sent, so trying again cannot start the attempt twice.
                await self._stop()
                await _send(self._channel(), fds)

    async def _stop_when_idle(self) -> None:
        while self._forker or monotonic() - self._used_at < IDLE_S:
            await asyncio.sleep(IDLE_S / 4)
            async with self._turn:
                if monotonic() - self._used_at >= IDLE_S:
                    await self._stop()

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
    # Descriptors that wait in the socket count against the account's limit, so keep the buffer small.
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
