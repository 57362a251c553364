"""The handshake that turns a connection into a link, and an invitation into membership."""

from typing import Annotated, Literal

from msgspec import Meta

from lidc_agent.net.address import ON_NDN
from lidc_agent.net.name import Name, generic
from lidc_agent.protocol.calls import Nonce
from lidc_agent.protocol.codec import Count, Model, Text
from lidc_agent.protocol.gossip import Address
from lidc_agent.protocol.identity import ORGS, Chain, Label, Principal

HELLO = generic("localhop", "lidc", "hello")
LINK = generic("localhop", "lidc", "link")
JOIN = generic("localhop", "lidc", "join")
MAX_TOLD_ADDRESSES = 24

# "control" and "bulk" links carry an agent's routes. A "command" link is a program's, and has none.
Lane = Literal["control", "bulk", "command"]


class Versioned(Model, frozen=True):
    """A message of the handshake. These keep their shape in every version, so any two can say who must upgrade."""

    v: Count


class Hello(Versioned, frozen=True):
    challenge: Nonce
    certs: Chain = ()


class Link(Versioned, frozen=True):
    lane: Lane
    certs: Chain
    proof: bytes
    # For a listener that does not know the dialler's org yet: the next introduction on the path between their orgs.
    introductions: Annotated[tuple[bytes, ...], Meta(max_length=1)] = ()


class Join(Versioned, frozen=True):
    secret: Nonce
    # The newcomer's agent key, or user key if a user joins, and its signature over the challenge.
    key: bytes
    proof: bytes
    # Sent when an org joins.
    certs: Chain = ()
    # Sent when a cluster joins: its first user, and the key with which it will certify others.
    user: Label | None = None
    user_key: bytes = b""
    issuer_key: bytes = b""


class Welcome(Versioned, frozen=True):
    error: Text = ""
    # New certificates. `above[0]` signed the agent's and the user's, and `above[1]` the issuer's.
    agent: bytes = b""
    user: bytes = b""
    issuer: bytes = b""
    above: Chain = ()
    # For a user: where their org's agents listen.
    addresses: Annotated[tuple[Address, ...], Meta(max_length=MAX_TOLD_ADDRESSES)] = ()


class SealedHandshake(Versioned, frozen=True):
    """Carries a Link or a Join through NFD, where there is no TLS. A one-time key seals it and its Welcome."""

    key: bytes
    # Also serves as the challenge. The dialler may choose it, since a replay changes nothing and its answer is sealed.
    salt: Nonce
    sealed: bytes


def ndn_address(agent: Principal) -> str:
    return ON_NDN + agent.uid


def handshake_name(address: str, step: Name) -> Name:
    return ORGS + generic(*address.removeprefix(ON_NDN).split("/"), "knock") + step[-1:]


def challenge_text(challenge: bytes, listener_key: bytes) -> bytes:
    """What a dialler signs. It names the listener's key, so a listener cannot pass the proof on."""
    return b"lidc link\0" + challenge + listener_key
