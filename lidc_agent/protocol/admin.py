"""What an admin asks of their own agent, and of its peers in its name."""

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
    # Whether one of the caller's announced addresses led to it. None while they are being tried.
    reached: bool | None = None


RELOAD = Call("reload", "admin", Nothing, Nothing)
LEAVE = Call("leave", "admin", Leave, Remaining)
# Has the agent open a route to a peer, over which the admin then calls it.
ROUTE = Call("route", "admin", Principal, Certified)
RENEW = Call("renew", "own user", Certified, Certified)
RENEW_FOR = Call("renew", "own agent", Certified, Certified)
# From one that cannot dial the callee, and has much to fetch from it: dial a bulk link to me.
WIDEN = Call("widen", "agent", Nothing, Nothing)
DEFINE = Call("define", "agent", OfApp, Definition, reply_bytes=MEDIUM_BYTES)
# Uses no clock, since one of its uses is to find that the clocks differ.
DIAL_BACK = Call("dial-back", "agent", Nothing, DialledBack, replay="own")
