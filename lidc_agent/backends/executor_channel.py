"""Connects the agent to an executor through the job's temporary folder, so that the job needs no network.

On the agent's own machine the channel is a Unix socket. A socket does not work from another node, so there it is a
spool of files.
"""

import asyncio
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self, cast

from lidc_agent.executor.spool import SOCKET, Spool
from lidc_agent.host.signal import Signal
from lidc_agent.host.tasks import Tasks

HELD_BYTES = 4 * 2**20


class FolderChannel(asyncio.Protocol):
    def __init__(self, folder: int) -> None:
        self.output = bytearray()
        self.closed = False
        self.output_changed: Signal[None] = Signal()
        self._folder = folder
        self._tasks = Tasks()
        self._unsent = bytearray()
        self._ending = False
        self._transport: asyncio.Transport | None = None
        self._server: asyncio.Server | None = None

    @classmethod
    async def open(cls, folder: Path) -> Self:
        """The folder is held open, since the executor could put a link in its place."""
        channel = cls(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(f"/proc/self/fd/{channel._folder}/{SOCKET}")  # Its real path may be too long.
            channel._server = await asyncio.get_running_loop().create_unix_server(
                lambda: channel, sock=listener
            )
        except OSError:
            listener.close()
        channel._tasks.start(channel._spool())
        return channel

    @property
    def is_clogged(self) -> bool:
        return (
            len(self._unsent) + (self._transport.get_write_buffer_size() if self._transport else 0)
            > HELD_BYTES
        )

    def write(self, content: bytes, end: bool) -> None:
        if self.closed or self._ending:
            return
        self._ending = end
        if self._transport is None:
            self._unsent += content
        else:
            self._pass_on(content)

    def take(self, most_bytes: int) -> bytes:
        piece = bytes(self.output[:most_bytes])
        del self.output[:most_bytes]
        if self._transport and len(self.output) < HELD_BYTES:
            self._transport.resume_reading()
        return piece

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._server:
                self._server.close()
            if self._transport:
                self._transport.abort()
            self.output_changed.emit(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert self._server
        if self._transport:
            return self.close()
        self._server.close()
        self._transport = cast(asyncio.Transport, transport)
        unsent, self._unsent = self._unsent, bytearray()
        return self._pass_on(bytes(unsent))

    def data_received(self, data: bytes) -> None:
        self.output += data
        if self._transport and len(self.output) >= HELD_BYTES:
            self._transport.pause_reading()
        self.output_changed.emit(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def _pass_on(self, content: bytes) -> None:
        assert self._transport
        if not self._transport.is_closing():
            self._transport.write(content)
            if self._ending:
                with suppress(OSError):
                    self._transport.write_eof()

    async def _spool(self) -> None:
        """Exchange files with the executor, unless and until it connects to the socket."""
        spool = Spool(self._folder, sends="in", receives="out")
        begun = False

        def turn(content: bytes, end: bool, wanted: bool) -> bytes | None:
            if content:
                spool.send(content)
            if end:
                spool.send(b"")
            return spool.receive() if wanted else None

        try:
            ended = False
            while not (self.closed or self._transport):
                content = bytes(self._unsent) if begun else b""
                end = begun and self._ending and not ended
                ended = begun and self._ending
                del self._unsent[: len(content)]
                came = await asyncio.to_thread(turn, content, end, len(self.output) < HELD_BYTES)
                if came is not None:
                    begun = True
                    self.data_received(came)
                elif not (begun and self._unsent):
                    await asyncio.sleep(spool.pause_s if begun else 0.1)
        except OSError:
            self.close()
        finally:
            os.close(self._folder)
