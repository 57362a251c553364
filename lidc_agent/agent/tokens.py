"""Serves `lidc token` and `lidc dashboard`: makes, lists and withdraws HTTP tokens."""

from lidc_agent.errors import LidcError
from lidc_agent.host.clock import Host
from lidc_agent.host.storage import Database
from lidc_agent.overlay.rpc import Rpc
from lidc_agent.overlay.view import View
from lidc_agent.protocol import tokens
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.tokens import Minted, NewToken, OfToken, Tokens
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.bearers import Bearers
from lidc_agent.trust.chain import Identity
from lidc_agent.trust.keystore import Keystore


class TokenService:
    """Users manage their own tokens, and the admin everyone's."""

    def __init__(
        self, rpc: Rpc, view: View, keystore: Keystore, database: Database, host: Host, url: str
    ) -> None:
        """`url` is empty if the agent serves no HTTP."""
        self.bearers = Bearers(database, host)
        self._view = view
        self._keystore = keystore
        self._host = host
        self._url = url
        for mint, listing, withdraw in (
            (tokens.MINT, tokens.LIST, tokens.WITHDRAW),
            (tokens.ADMIN_MINT, tokens.ADMIN_LIST, tokens.ADMIN_WITHDRAW),
        ):
            rpc.serve(mint, self._mint)
            rpc.serve(listing, self._list)
            rpc.serve(withdraw, self._withdraw)

    async def _mint(self, asked: Asked[NewToken]) -> Minted:
        wanted = asked.body
        me = self._view.me
        if not self._url:
            raise LidcError(f"{me} serves no HTTP; its admin can set `listen` under [http] in lidc.toml")
        if asked.by.role == "agent":
            user = self._named(wanted.user)
        elif wanted.admin or wanted.user not in (None, asked.by.name):
            raise LidcError(f"only the admin of {me} can make an admin's token, or one for another user")
        else:
            user = asked.signer
            self._named(asked.by.name)  # Refuses now, if the agent could not sign for them later.
        return Minted(*self.bearers.mint(user, wanted), self._url)

    def _named(self, name: str | None) -> Identity:
        keystore = self._keystore
        now = self._host.now()
        if keystore.has("user") and name in (None, (own := keystore.identity("user")).principal.name):
            return own
        if name is None:
            raise LidcError("this folder has no user of its own; give --user NAME")
        start = self._view.revocations.earliest_start(Principal(self._view.me.org, "user", name), now)
        return keystore.acting_as(name, now, start).identity

    async def _list(self, asked: Asked[Nothing]) -> Tokens:
        found = self.bearers.of(_whose(asked.by))
        revocations = self._view.revocations
        return Tokens(tuple(bearer.token for bearer in found if not revocations.covers(bearer.certs)))

    async def _withdraw(self, asked: Asked[OfToken]) -> Nothing:
        self.bearers.withdraw(asked.body.id, _whose(asked.by))
        return Nothing()


def _whose(caller: Principal) -> str | None:
    return caller.name if caller.role == "user" else None
