"""Calls that an admin makes to their own agent, or to its peers with the agent's key."""

from typing import Annotated, Literal

from msgspec import Meta

from lidc_agent.protocol.calls import MEDIUM_BYTES, Call, Nothing
from lidc_agent.protocol.codec import Count, Digest, Model, Text
from lidc_agent.protocol.identity import Chain, Principal

MAX_LISTED = 5


class Leave(Model, frozen=True):
    how: Literal["drain", "now", "watch", "stay"] = "drain"


class Remaining(Model, frozen=True):
    leaving: bool
    jobs: Count = 0
    first: tuple[Text, ...] = ()


class Certified(Model, frozen=True):
    certs: Chain


class OfApp(Model, frozen=True):
    digest: Digest


class Definition(Model, frozen=True):
    # An app file, without its [site] table.
    text: Annotated[str, Meta(max_length=2**18)]


class DialledBack(Model, frozen=True):
    # The peer's clock.
    now: float
    # Whether the peer reached the caller at one of its announced addresses. None while it is still trying.
    reached: bool | None = None


RELOAD = Call("reload", "admin", Nothing, Nothing)
LEAVE = Call("leave", "admin", Leave, Remaining)
# Asks the agent to open a route to a peer, so that the admin can call that peer.
ROUTE = Call("route", "admin", Principal, Certified)
RENEW = Call("renew", "own user", Certified, Certified)
RENEW_FOR = Call("renew", "own agent", Certified, Certified)
# The caller has much to fetch from the callee but cannot dial it, so it asks the callee to dial a bulk link.
WIDEN = Call("widen", "agent", Nothing, Nothing)
DEFINE = Call("define", "agent", OfApp, Definition, reply_bytes=MEDIUM_BYTES)
# Skips the replay window, because `lidc doctor` uses this call to find out that two clocks differ.
DIAL_BACK = Call("dial-back", "agent", Nothing, DialledBack, replay="own")
