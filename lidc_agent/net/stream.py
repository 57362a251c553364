"""Packets over a byte stream: a Unix socket, or TLS."""

import asyncio
import logging
import socket
import struct
from collections.abc import Callable
from typing import cast

from lidc_agent.net import tlv
from lidc_agent.net.face import Face, Scope
from lidc_agent.net.packet import MAX_PACKET_BYTES, Packet, unwrap, wrap

log = logging.getLogger(__name__)

CONGESTED_BYTES = 4 * 2**20
# More than all the Data that a face's pending Interests can be owed, so only one that asks on and
# never reads gets here.
ABANDONED_BYTES = 32 * 2**20


class StreamFace(Face, asyncio.Protocol):
    def __init__(self, scope: Scope, connected: Callable[[Face], None] = lambda face: None) -> None:
        super().__init__()
        self.scope = scope
        self._connected = connected
        self._partial = b""
        self._outgoing: list[bytes] = []
        self._congested = False

    @property
    def congested(self) -> bool:
        return self._congested

    def peer_uid(self) -> int:
        """Of a Unix socket, on Linux."""
        credentials = self._transport.get_extra_info("socket").getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, 12
        )
        return int(struct.unpack("3I", credentials)[1])

    def send(self, packet: Packet, token: bytes = b"") -> None:
        wire = wrap(packet, token)
        if self.closed or len(wire) > MAX_PACKET_BYTES:
            return  # The other end would close the face over one oversized packet.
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
        self._transport.set_write_buffer_limits(CONGESTED_BYTES)
        self._connected(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().close()

    def pause_writing(self) -> None:
        self._congested = True

    def resume_writing(self) -> None:
        self._congested = False

    def data_received(self, data: bytes) -> None:
        buffer, start = self._partial + data, 0
        try:
            while not self.closed and (end := _packet_end(buffer, start)):
                packet, token = unwrap(buffer[start:end])
                start = end
                if packet:
                    self.on_packet(self, packet, token)
        except tlv.BadPacket as error:
            log.debug("closing a face: %s", error)
            self.close()
        self._partial = buffer[start:]

    def _flush(self) -> None:
        outgoing, self._outgoing = self._outgoing, []
        if outgoing and not self._transport.is_closing():
            self._transport.write(b"".join(outgoing))
            if self._transport.get_write_buffer_size() > ABANDONED_BYTES:
                self._transport.abort()


def _packet_end(buffer: bytes, start: int) -> int | None:
    try:
        end = tlv.header(buffer, start, len(buffer))[2]
    except tlv.Truncated:
        return None
    if end - start > MAX_PACKET_BYTES:
        raise tlv.BadPacket(f"a packet is larger than {MAX_PACKET_BYTES} bytes")
    return end if end <= len(buffer) else None
