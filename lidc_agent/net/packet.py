"""Interests and Data in NDN packet format 0.3, and their NDNLPv2 link wrapping.

python-ndn's parser lets overrunning lengths and wrong parameter digests through, and is slow for a
forwarder, so packets are read and written here; the tests hold both directions against python-ndn.
"""

from enum import IntEnum
from functools import lru_cache
from hashlib import sha256
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from lidc_agent.net import name as names
from lidc_agent.net.name import Name
from lidc_agent.net.tlv import BadPacket, element, elements, fields, header, heading, natural, read_natural

MAX_PACKET_BYTES = 8800
# Between two of our own programs, on a link that they have set apart for data.
MAX_WIDE_PACKET_BYTES = 2**19 + MAX_PACKET_BYTES

INTEREST, DATA, LP_PACKET = 5, 6, 100
CAN_BE_PREFIX, MUST_BE_FRESH, HINT, NONCE, LIFETIME, HOP_LIMIT = 33, 18, 30, 10, 12, 34
PARAMETERS, INTEREST_SIGNATURE_INFO, INTEREST_SIGNATURE_VALUE = 36, 44, 46
META_INFO, CONTENT, SIGNATURE_INFO, SIGNATURE_VALUE, FRESHNESS, FINAL_BLOCK = 20, 21, 22, 23, 25, 26
SIGNATURE_TYPE, KEY_LOCATOR, SIGNATURE_NONCE, SIGNATURE_TIME = 27, 28, 38, 40
FRAGMENT, FRAGMENT_COUNT, PIT_TOKEN, NACK, NACK_REASON = 80, 83, 98, 800, 801
CACHE_POLICY, CACHE_POLICY_TYPE, NO_CACHE = 820, 821, 1
DIGEST_SHA256, SHA256_WITH_ECDSA, NULL_SIGNATURE = 0, 3, 200

_INTEREST_FIELDS = {names.NAME, CAN_BE_PREFIX, MUST_BE_FRESH, HINT, NONCE, LIFETIME, HOP_LIMIT}
_INTEREST_FIELDS |= {PARAMETERS, INTEREST_SIGNATURE_INFO, INTEREST_SIGNATURE_VALUE}
_DATA_FIELDS = {names.NAME, META_INFO, CONTENT, SIGNATURE_INFO, SIGNATURE_VALUE}


class Reason(IntEnum):
    CONGESTION = 50
    DUPLICATE = 100
    NO_ROUTE = 150


class Signer(Protocol):
    @property
    def key_locator(self) -> Name: ...

    def sign(self, covered: bytes) -> bytes: ...


class Signature(Struct, frozen=True):
    info: dict[int, bytes]
    covered: bytes
    value: bytes

    @property
    def key_locator(self) -> Name:
        return _located(self.info.get(SIGNATURE_TYPE), self.info.get(KEY_LOCATOR, b""))

    @property
    def time_s(self) -> float | None:
        return read_natural(self.info[SIGNATURE_TIME]) / 1000 if SIGNATURE_TIME in self.info else None


class Interest(Struct, frozen=True):
    name: Name
    nonce: bytes = b""
    lifetime_ms: int = 4000
    hint: Name = ()
    hop_limit: int | None = None
    can_be_prefix: bool = False
    must_be_fresh: bool = False
    # ApplicationParameters and all that follows, as sent: the name's digest covers it.
    tail: bytes = b""

    @property
    def parameters(self) -> bytes:
        return fields(self.tail).get(PARAMETERS, b"")

    @property
    def signature(self) -> Signature | None:
        parts = list(elements(self.tail, 0, len(self.tail)))
        if len(parts) < 3 or (parts[-2][0], parts[-1][0]) != (
            INTEREST_SIGNATURE_INFO,
            INTEREST_SIGNATURE_VALUE,
        ):
            return None
        if self.name[-1][0] != names.PARAMETERS_DIGEST:  # A signature covers no component after the digest.
            return None
        (_, _, info, info_end), (_, _, value, _) = parts[-2:]
        covered = b"".join(self.name[:-1]) + self.tail[:info_end]
        return Signature(fields(self.tail[info:info_end]), covered, self.tail[value:])

    @property
    def wire(self) -> bytes:
        parts = (
            names.encode(self.name),
            element(CAN_BE_PREFIX, b"") if self.can_be_prefix else b"",
            element(MUST_BE_FRESH, b"") if self.must_be_fresh else b"",
            element(HINT, names.encode(self.hint)) if self.hint else b"",
            element(NONCE, self.nonce) if self.nonce else b"",
            element(LIFETIME, natural(self.lifetime_ms)),
            b"" if self.hop_limit is None else element(HOP_LIMIT, bytes((self.hop_limit,))),
            self.tail,
        )
        return element(INTEREST, b"".join(parts))

    def with_nonce(self, nonce: bytes) -> "Interest":
        return replace(self, nonce=nonce)


class Data(Struct, frozen=True):
    name: Name
    wire: bytes
    spans: dict[int, tuple[int, int, int]]

    def field(self, kind: int) -> bytes:
        _, value, end = self.spans.get(kind, (0, 0, 0))
        return self.wire[value:end]

    @property
    def content(self) -> bytes:
        return self.field(CONTENT)

    @property
    def signature(self) -> Signature:
        covered = self.wire[self.spans[names.NAME][0] : self.spans[SIGNATURE_INFO][2]]
        return Signature(fields(self.field(SIGNATURE_INFO)), covered, self.field(SIGNATURE_VALUE))


class Nack(Struct, frozen=True):
    interest: Interest
    reason: int


Packet = Interest | Data | Nack


def unsigned_interest(name: Name, parameters: bytes) -> Interest:
    tail = element(PARAMETERS, parameters)
    return Interest((*name, _digest_component(tail)), must_be_fresh=True, tail=tail)


def signed_interest(name: Name, parameters: bytes, signer: Signer, time_s: float, nonce: bytes) -> Interest:
    info = _key_info(signer.key_locator) + element(SIGNATURE_NONCE, nonce)
    info += element(SIGNATURE_TIME, natural(int(time_s * 1000)))
    tail = element(PARAMETERS, parameters) + element(INTEREST_SIGNATURE_INFO, info)
    tail += element(INTEREST_SIGNATURE_VALUE, signer.sign(b"".join(name) + tail))
    return Interest((*name, _digest_component(tail)), must_be_fresh=True, tail=tail)


def make_data(
    name: Name, content: bytes, signer: Signer | None = None, final_block: Name = (), fresh_ms: int = 0
) -> Data:
    """With no signer the packet carries a plain digest."""
    info = _key_info(signer.key_locator) if signer else element(SIGNATURE_TYPE, bytes((DIGEST_SHA256,)))
    meta = element(FRESHNESS, natural(fresh_ms)) if fresh_ms else b""
    meta += element(FINAL_BLOCK, final_block[0]) if final_block else b""
    covered = (
        names.encode(name)
        + (meta and element(META_INFO, meta))
        + element(CONTENT, content)
        + element(SIGNATURE_INFO, info)
    )
    value = signer.sign(covered) if signer else sha256(covered).digest()
    return parse_data(element(DATA, covered + element(SIGNATURE_VALUE, value)))


def sealed_data(name: Name, nonce: bytes, sealed: bytes) -> Data:
    """The seal proves the content, so it is neither hashed again nor copied more than once."""
    before = names.encode(name) + heading(CONTENT, len(nonce) + len(sealed)) + nonce
    after = element(SIGNATURE_INFO, element(SIGNATURE_TYPE, bytes((NULL_SIGNATURE,))))
    after += element(SIGNATURE_VALUE, b"")
    return parse_data(
        b"".join((heading(DATA, len(before) + len(sealed) + len(after)), before, sealed, after))
    )


def parse_data(wire: bytes) -> Data:
    spans = _spans(wire, DATA, _DATA_FIELDS)
    if list(spans)[-2:] != [SIGNATURE_INFO, SIGNATURE_VALUE]:
        raise BadPacket("a Data packet must end with its signature")
    return Data(names.decode(wire[slice(*spans[names.NAME][1:])]), wire, spans)


def parse_interest(wire: bytes) -> Interest:
    spans = _spans(wire, INTEREST, _INTEREST_FIELDS)
    found = {kind: wire[value:end] for kind, (_, value, end) in spans.items()}
    name = names.decode(found[names.NAME])
    tail = wire[spans[PARAMETERS][0] :] if PARAMETERS in spans else b""
    digests = [part for part in name if part[0] == names.PARAMETERS_DIGEST]
    if digests != ([_digest_component(tail)] if tail else []):
        raise BadPacket("an Interest's parameters do not match the digest in its name")
    if len(found.get(NONCE, b"1234")) != 4 or len(found.get(HOP_LIMIT, b"1")) != 1:
        raise BadPacket("an Interest's nonce or hop limit has the wrong length")
    hints = [(value, end) for kind, _, value, end in elements(wire, *spans.get(HINT, (0, 0, 0))[1:])]
    return Interest(
        name,
        found.get(NONCE, b""),
        read_natural(found[LIFETIME]) if LIFETIME in found else 4000,
        names.decode(wire[slice(*hints[0])]) if hints else (),
        found[HOP_LIMIT][0] if HOP_LIMIT in found else None,
        CAN_BE_PREFIX in found,
        MUST_BE_FRESH in found,
        tail,
    )


def unwrap(wire: bytes) -> tuple[Packet | None, bytes]:
    """Read what came off a link: the packet (None for an idle frame) and its PIT token."""
    kind, value, _ = header(wire, 0, len(wire))
    if kind != LP_PACKET:
        return parse_data(wire) if kind == DATA else parse_interest(wire), b""
    link = fields(wire[value:])
    token, inner = link.get(PIT_TOKEN, b""), link.get(FRAGMENT)
    if len(token) > 32 or read_natural(link.get(FRAGMENT_COUNT, b"\1")) != 1:
        raise BadPacket("a link frame is fragmented or has an overlong PIT token")
    if not inner:
        return None, b""
    if NACK in link:
        reason = fields(link[NACK]).get(NACK_REASON)
        return Nack(parse_interest(inner), read_natural(reason) if reason else Reason.NO_ROUTE), token
    return parse_data(inner) if inner[0] == DATA else parse_interest(inner), token


def wrap(packet: Packet, token: bytes = b"", foreign: bool = False) -> bytes:
    """A `foreign` forwarder is asked not to cache what has no freshness, which is all but public data."""
    link = element(PIT_TOKEN, token) if token else b""
    if foreign and isinstance(packet, Data) and FRESHNESS not in fields(packet.field(META_INFO)):
        link += element(CACHE_POLICY, element(CACHE_POLICY_TYPE, natural(NO_CACHE)))
    if isinstance(packet, Nack):
        link += element(NACK, element(NACK_REASON, natural(packet.reason)))
        packet = packet.interest
    return element(LP_PACKET, link + element(FRAGMENT, packet.wire)) if link else packet.wire


def _spans(wire: bytes, expected: int, known: set[int]) -> dict[int, tuple[int, int, int]]:
    kind, start, limit = header(wire, 0, len(wire))
    if kind != expected or limit != len(wire):
        raise BadPacket("not the expected kind of NDN packet, or of the wrong length")
    spans: dict[int, tuple[int, int, int]] = {}
    for kind, first, value, end in elements(wire, start, limit):
        critical = kind < 32 or kind % 2
        if kind in spans or (critical and kind not in known):
            raise BadPacket(f"a packet has a repeated or unknown field of type {kind}")
        if kind in known:
            spans[kind] = first, value, end
    if next(iter(spans), None) != names.NAME:
        raise BadPacket("a packet must begin with its name")
    return spans


@lru_cache(maxsize=64)
def _key_info(locator: Name) -> bytes:
    return element(SIGNATURE_TYPE, bytes((SHA256_WITH_ECDSA,))) + element(KEY_LOCATOR, names.encode(locator))


@lru_cache(maxsize=64)
def _located(kind: bytes | None, locator: bytes) -> Name:
    if kind != bytes((SHA256_WITH_ECDSA,)) or names.NAME not in (located := fields(locator)):
        raise BadPacket("the packet is not signed with a named ECDSA key")
    return names.decode(located[names.NAME])


def _digest_component(tail: bytes) -> bytes:
    return element(names.PARAMETERS_DIGEST, sha256(tail).digest())
