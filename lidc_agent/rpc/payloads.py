"""Carries a call's body, whatever its size. One that does not fit in a packet travels as a sealed object."""

import asyncio
from contextlib import aclosing
from hashlib import sha256

from lidc_agent.errors import LidcError
from lidc_agent.net.face import Face
from lidc_agent.protocol.calls import Payload
from lidc_agent.protocol.codec import M, decode
from lidc_agent.protocol.identity import Principal
from lidc_agent.rpc.transfers import Transfers
from lidc_agent.trust.keys import Untrusted
from lidc_agent.units import format_size

# Leaves room for the longest names, a chain of certificates and a signature.
INLINE_BYTES = 3500
# For a call with our own short name and no certificates.
BARE_INLINE_BYTES = 7600
SLOW_TO_READ_BYTES = 2**18


def check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise LidcError(
            f"the message has {format_size(size_bytes)}, over the limit of {format_size(limit_bytes)}"
        )


def pack(body: bytes, reader: Principal, transfers: Transfers, inline_bytes: int = INLINE_BYTES) -> Payload:
    if len(body) <= inline_bytes:
        return Payload(body)
    return Payload(ticket=transfers.offer_bytes(reader, body), digest=sha256(body).digest())


async def unpack(
    payload: Payload, sender: Principal, transfers: Transfers, limit_bytes: int, via: Face | None = None
) -> bytes:
    if payload.ticket is None:
        return payload.body
    check_size(payload.ticket.size_bytes, limit_bytes)
    async with aclosing(transfers.fetch(sender, payload.ticket, via=via)) as pieces:
        return checked(payload, b"".join([piece async for piece in pieces]))


async def read(body: bytes, model: type[M]) -> M:
    return (
        decode(body, model)
        if len(body) < SLOW_TO_READ_BYTES
        else await asyncio.to_thread(decode, body, model)
    )


def checked(payload: Payload, large_body: bytes) -> bytes:
    if sha256(large_body).digest() != payload.digest:
        raise Untrusted("a large message is not the one that was signed")
    return large_body
