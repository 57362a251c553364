"""What `lidc token` and `lidc dashboard` ask of the agent."""

from lidc_agent.errors import LidcError
from lidc_agent.folder.layout import Folder
from lidc_agent.host.storage import Database
from lidc_agent.overlay.service import Overlay
from lidc_agent.protocol import tokens
from lidc_agent.protocol.calls import Nothing
from lidc_agent.protocol.identity import Principal
from lidc_agent.protocol.tokens import Minted, NewToken, OfToken, Tokens
from lidc_agent.rpc.callee import Asked
from lidc_agent.trust.bearers import Bearers
from lidc_agent.trust.chain import Identity


class TokenDesk:
    def __init__(self, overlay: Overlay, database: Database, folder: Folder) -> None:
        self.bearers = Bearers(database, overlay.host)
        # Empty unless HTTP is served.
        self.url = ""
        self._overlay = overlay
        self._keystore = folder.keystore
        for mint, listing, withdraw in (
            (tokens.MINT, tokens.LIST, tokens.WITHDRAW),
            (tokens.ADMIN_MINT, tokens.ADMIN_LIST, tokens.ADMIN_WITHDRAW),
        ):
            overlay.rpc.serve(mint, self._mint)
            overlay.rpc.serve(listing, self._list)
            overlay.rpc.serve(withdraw, self._withdraw)

    async def _mint(self, asked: Asked[NewToken]) -> Minted:
        wanted, me = asked.body, self._overlay.me
        if not self.url:
            raise LidcError(f"{me} serves no HTTP; its admin can set `listen` under [http] in lidc.toml")
        if asked.by.role == "agent":
            user = self._named(wanted.user)
        elif wanted.admin or wanted.user not in (None, asked.by.name):
            raise LidcError(f"only the admin of {me} can make an admin's token, or one for another user")
        else:
            user = asked.signer
            self._named(asked.by.name)  # Refuses now, if the agent could not sign for them later.
        return Minted(*self.bearers.mint(user, wanted), self.url)

    def _named(self, name: str | None) -> Identity:
        keystore, now = self._keystore, self._overlay.host.now()
        if keystore.has("user") and name in (None, (own := keystore.identity("user")).principal.name):
            return own
        if name is None:
            raise LidcError("this folder has no user of its own; give --user NAME")
        start = self._overlay.view.revocations.earliest_start(
            Principal(self._overlay.me.org, "user", name), now
        )
        return keystore.acting_as(name, now, start).identity

    async def _list(self, asked: Asked[Nothing]) -> Tokens:
        found, revocations = self.bearers.of(_whose(asked.by)), self._overlay.view.revocations
        return Tokens(tuple(bearer.token for bearer in found if not revocations.covers(bearer.certs)))

    async def _withdraw(self, asked: Asked[OfToken]) -> Nothing:
        self.bearers.withdraw(asked.body.id, _whose(asked.by))
        return Nothing()


def _whose(caller: Principal) -> str | None:
    return caller.name if caller.role == "user" else None
