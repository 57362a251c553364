"""What users ask of the lake: put, open, list and remove."""

import asyncio

from lidc_agent.channel.callee import Asked, Callee
from lidc_agent.channel.transfers import Transfers
from lidc_agent.errors import LidcError
from lidc_agent.host.tasks import Tasks
from lidc_agent.lake.files import reader
from lidc_agent.lake.store import Dataset, Store
from lidc_agent.protocol import data
from lidc_agent.protocol.calls import HOLD_S, Nothing
from lidc_agent.protocol.data import After, DataName, Manifest, Manifests, Named, Opened, Put, Stored, Upload
from lidc_agent.protocol.identity import Principal

PAGE = 1000
MAX_UPLOADS_PER_USER = 64
# How long the outcome of an upload waits for its sender to ask.
OUTCOME_S = 30.0


class Lake:
    def __init__(self, store: Store, transfers: Transfers, callee: Callee) -> None:
        self.store = store
        self._transfers = transfers
        self._tasks = Tasks()
        self._receiving: dict[Principal, int] = {}
        self._outcomes: dict[tuple[Principal, bytes], Manifest | LidcError] = {}
        callee.serve(data.PUT, self._put)
        callee.serve(data.AWAIT_PUT, self._await_put)
        callee.serve(data.OPEN, self._open)
        callee.serve(data.LIST, self._list)
        callee.serve(data.REMOVE, self._remove)

    async def close(self) -> None:
        await self._tasks.close()

    def lend(self, dataset: Dataset, to: Principal) -> Opened:
        """Open a dataset to a reader whose right to it the caller has checked."""
        listing = dataset.listing
        ticket = self._transfers.offer(to, listing.size_bytes, reader(listing, self.store.locate))
        return Opened(dataset.signed, listing, ticket)

    async def _put(self, asked: Asked[Put]) -> Stored:
        user, name = asked.by, DataName.parse(asked.body.name)
        top = name.path.split("/")[:2]
        if name.org != user.org.name:
            raise LidcError(f"{user} can put data only under {user.org.name}/")
        if name.version is not None:
            raise LidcError("the lake numbers the versions; leave the version out of the name")
        if top[0] == "jobs" or (top[0] == "uploads" and top[1:] != [user.name]):
            raise LidcError(f"{name.org}/{top[0]}/ is kept for the files of jobs; choose another name")
        if same := self.store.unchanged(name.path, user, asked.body.listing):
            return Stored(same)
        if self._receiving.get(user, 0) >= MAX_UPLOADS_PER_USER:
            raise LidcError(f"{user} already has {MAX_UPLOADS_PER_USER} uploads under way")
        key = user, asked.body.ticket.id
        self._tasks.start(self._receive(asked, name.path), key)
        return await self._outcome(key)

    async def _receive(self, asked: Asked[Put], path: str) -> None:
        user, ticket = asked.by, asked.body.ticket
        key = user, ticket.id
        self._receiving[user] = self._receiving.get(user, 0) + 1
        try:
            segments = self._transfers.fetch(user, ticket, asked.face)
            self._outcomes[key] = await self.store.receive(path, user, asked.body.listing, segments)
        except LidcError as error:
            self._outcomes[key] = error
        finally:
            self._receiving[user] -= 1
            asyncio.get_running_loop().call_later(OUTCOME_S, self._outcomes.pop, key, None)

    async def _await_put(self, asked: Asked[Upload]) -> Stored:
        return await self._outcome((asked.by, asked.body.ticket))

    async def _outcome(self, key: tuple[Principal, bytes]) -> Stored:
        await self._tasks.join(key, HOLD_S)
        if key in self._tasks:
            return Stored()
        outcome = self._outcomes.get(
            key, LidcError("the upload was cut off by a restart of the agent; try again")
        )
        if isinstance(outcome, LidcError):
            raise LidcError(str(outcome))
        return Stored(outcome)

    async def _open(self, asked: Asked[Named]) -> Opened:
        return self.lend(self.store.find(DataName.parse(asked.body.name), asked.by), asked.by)

    async def _list(self, asked: Asked[After]) -> Manifests:
        found = self.store.owned_by(asked.by, asked.body.path, PAGE)
        return Manifests(tuple(found), more=len(found) == PAGE)

    async def _remove(self, asked: Asked[Named]) -> Nothing:
        await self.store.remove(DataName.parse(asked.body.name), asked.by)
        return Nothing()
