"""Packets over a byte stream: a Unix socket, TLS or TCP."""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from ipaddress import ip_address
from itertools import groupby
from typing import cast

from lidc_agent.net import tlv
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.packet import MAX_PACKET_BYTES, Interest, Packet, unwrap, wrap

log = logging.getLogger(__name__)

DRAINED_BYTES, CONGESTED_BYTES = 2**20, 8 * 2**20
# More than all the Data that a face's pending Interests can be owed, so only one that asks on and
# never reads gets here.
ABANDONED_BYTES = 32 * 2**20
# A handshake is a few small packets.
STRANGER_ABANDONED_BYTES = 2**16
UNIX_SEND_BUFFER_BYTES = 2 * 2**20


class StreamFace(Face, asyncio.Protocol):
    def __init__(self, scope: Scope, connected: Callable[[Face], None] = lambda face: None) -> None:
        super().__init__()
        self.scope = scope
        self.wide = scope == Scope.LOCAL
        self.foreign = scope == Scope.OPEN
        self._connected = connected
        self._partial: list[bytes | memoryview] = []
        self._missing_bytes = 0
        # While it waits for its turn: how much of the first of `_partial` has been read.
        self._held_at: int | None = None
        self._outgoing: list[bytes] = []
        self._sent_wide = False
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def congested(self) -> bool:
        return not self._writable.is_set() and self._transport.get_write_buffer_size() > CONGESTED_BYTES

    async def drained(self) -> None:
        await self._writable.wait()

    def peer_uid(self) -> int:
        """The uid at the other end of a Unix socket. Linux only."""
        credentials = self._transport.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, 12
        )
        return int(struct.unpack("3I", credentials)[1])

    def peer_host(self) -> str:
        """Empty for a Unix socket."""
        peer = self._transport.get_extra_info("peername")
        return str(peer[0]) if isinstance(peer, tuple) else ""

    def send(self, packet: Packet, token: bytes = b"") -> None:
        wire = wrap(packet, token, self.foreign)
        if self.closed or len(wire) > self.most_bytes:
            return  # The other end would close the face over one oversized packet.
        if len(wire) > MAX_PACKET_BYTES and not self._sent_wide:
            self._sent_wide = True
            self._enlarge_send_buffer()
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing.append(wire)

    def close(self) -> None:
        if not self.closed:
            self._flush()
            self._transport.abort()
            super().close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(DRAINED_BYTES, DRAINED_BYTES // 2)
        self._connected(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._writable.set()
        self.fair_queue.forget(self.party, self._transport)
        super().close()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        # Cut where the unfinished packet ends. Its parts then join into exactly that packet, which saves a copy.
        cut = self._missing_bytes
        if 0 < cut < len(data):
            self._add(memoryview(data)[:cut])
            self._add(memoryview(data)[cut:])
        else:
            self._add(data)

    def _add(self, data: bytes | memoryview) -> None:
        self._partial.append(data)
        self._missing_bytes -= len(data)
        if self._missing_bytes <= 0 and self._held_at is None:
            self._read(0)

    def _resume(self) -> None:
        start, self._held_at = self._held_at or 0, None
        self._read(start)
        if self._held_at is None and not self._transport.is_closing():
            self._transport.resume_reading()

    def _read(self, start: int) -> None:
        buffer, end = b"".join(self._partial), 0
        try:
            while not self.closed and (end := _packet_end(buffer, start, self.most_bytes)) <= len(buffer):
                if not self.fair_queue.take(self.party, self._resume):
                    self._partial, self._held_at = [buffer], start
                    self._transport.pause_reading()
                    return
                packet, token = self._unwrap(buffer[start:end])
                if end - start > MAX_PACKET_BYTES and isinstance(packet, Interest):
                    raise tlv.BadPacket(f"an Interest is larger than {MAX_PACKET_BYTES} bytes")
                start = end
                if packet:
                    self.on_packet(self, packet, token)
        except tlv.BadPacket as error:
            log.debug("closing a face: %s", error)
            self.close()
        except Exception:  # The fair queue may be our caller, and it must go on to the other faces.
            log.exception("a packet could not be handled")
            self.close()
        self._partial = [buffer[start:]] if start < len(buffer) else []
        self._missing_bytes = end - len(buffer) if self._partial else 0

    def _unwrap(self, wire: bytes) -> tuple[Packet | None, bytes]:
        return unwrap(wire)

    def _enlarge_send_buffer(self) -> None:
        """TCP sizes its own buffer, but a Unix socket's holds less than one wide piece."""
        connection = self._transport.get_extra_info("socket")
        if connection and connection.family == socket.AF_UNIX:
            with suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, UNIX_SEND_BUFFER_BYTES)

    def _flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, []
        if outgoing and not self._transport.is_closing():
            for wire in _coalesced(outgoing):
                if not self._transport.is_closing():
                    self._transport.write(
                        memoryview(wire)
                    )  # So that the unsent rest is sliced without a copy.
            most_bytes = STRANGER_ABANDONED_BYTES if self.scope == Scope.STRANGER else ABANDONED_BYTES
            if self._transport.get_write_buffer_size() > most_bytes:
                self._transport.abort()
            elif self.scope != Scope.STRANGER:
                self.fair_queue.wrote(self.party, self._transport)


class NfdFace(StreamFace):
    """Our link to NFD. It carries anyone's packets, and NFD forgets our prefixes when it closes."""

    def __init__(self) -> None:
        super().__init__(Scope.OPEN)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.is_remote_nfd = bool(host := self.peer_host()) and not ip_address(host).is_loopback

    def _unwrap(self, wire: bytes) -> tuple[Packet | None, bytes]:
        try:
            return unwrap(wire)
        except tlv.BadPacket as error:
            log.debug("dropping a packet from NFD: %s", error)
            return None, b""


def _coalesced(wires: list[bytes]) -> Iterator[bytes]:
    """Join standard packets, which saves system calls. Joining wide ones would cost more than it saves."""
    for is_wide, group in groupby(wires, lambda wire: len(wire) > MAX_PACKET_BYTES):
        run = list(group)
        yield from run if is_wide else [b"".join(run)]


def _packet_end(buffer: bytes, start: int, most_bytes: int) -> int:
    """Where the packet at `start` ends, which may be past the end of the buffer."""
    try:
        end = tlv.header(buffer, start, len(buffer))[2]
    except tlv.Truncated:
        return len(buffer) + 1
    if end - start > most_bytes:
        raise tlv.BadPacket(f"a packet is larger than {most_bytes} bytes")
    return end
