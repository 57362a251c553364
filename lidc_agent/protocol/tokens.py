"""Tokens for the HTTP API. A user manages their own, and the admin everyone's."""

from typing import Annotated

from msgspec import Meta

from lidc_agent.protocol.calls import LARGE_BYTES, Call, Nothing
from lidc_agent.protocol.codec import Count, Model, Text
from lidc_agent.protocol.identity import Label

TokenId = Annotated[str, Meta(pattern=r"\A[0-9a-f]{12}\Z")]


class NewToken(Model, frozen=True):
    valid_s: Annotated[int, Meta(ge=1, le=2**32)]
    # Only the admin may give these two.
    user: Label | None = None
    admin: bool = False
    note: Annotated[str, Meta(max_length=100)] = ""
    # A token for a sign-in link. It can only be exchanged, once and within minutes, for one that lasts `valid_s`.
    for_link: bool = False


class HttpToken(Model, frozen=True):
    id: TokenId
    user: Label
    expires_at: Count
    admin: bool = False
    note: Text = ""


class Minted(Model, frozen=True):
    token: HttpToken
    secret: Text
    url: Text


class Tokens(Model, frozen=True):
    tokens: tuple[HttpToken, ...]


class OfToken(Model, frozen=True):
    id: TokenId


MINT = Call("mint-token", "own user", NewToken, Minted)
LIST = Call("tokens", "own user", Nothing, Tokens, reply_bytes=LARGE_BYTES)
WITHDRAW = Call("withdraw-token", "own user", OfToken, Nothing)
ADMIN_MINT = Call("mint-token", "admin", NewToken, Minted)
ADMIN_LIST = Call("tokens", "admin", Nothing, Tokens, reply_bytes=LARGE_BYTES)
ADMIN_WITHDRAW = Call("withdraw-token", "admin", OfToken, Nothing)
