"""A live copy of one kind of object: list, then watch, and list again whenever the watch cannot go on."""

import asyncio
from collections.abc import Callable
from typing import Generic

from lidc_agent.backends.kubernetes.api import Api, ApiError, decode
from lidc_agent.backends.kubernetes.objects import Change, Kind, Object, Page, Status

# The server ends each watch after this long. So if nothing at all comes for longer, the connection is dead.
WATCH_S, GRACE_S = 60, 10.0
PAGE = 500
FIRST_PAUSE_S, LONGEST_PAUSE_S, FORBIDDEN_PAUSE_S = 0.2, 10.0, 60.0


class Mirror(Generic[Kind]):
    def __init__(self, api: Api, path: str, kind: type[Kind], **selectors: str) -> None:
        self._api = api
        self._path = path
        self._kind = kind
        self._selectors = selectors
        self.version = ""
        self.items: dict[str, Kind] = {}
        self.listed = False
        self.error: ApiError | None = None

    @property
    def forbidden(self) -> bool:
        return self.error is not None and self.error.code == 403

    async def run(self, changed: Callable[[Kind | None], None]) -> None:
        """`changed` gets each object that is added, changed or deleted, or None if anything may have changed."""
        pause_s = FIRST_PAUSE_S
        while True:
            try:
                if not self.version:
                    await self._list()
                    changed(None)
                await self._watch(changed)
                pause_s = FIRST_PAUSE_S
            except ApiError as error:
                # Watches break all the time. Only a list that fails shows that the server is down.
                if not self.version or error.code == 403:
                    self.error = error
                    changed(None)
                self.version = ""
                pause_s = FORBIDDEN_PAUSE_S if error.code == 403 else min(2 * pause_s, LONGEST_PAUSE_S)
            await asyncio.sleep(pause_s)

    async def _list(self) -> None:
        items: dict[str, Kind] = {}
        after = ""
        while True:
            query = self._selectors | {"continue": after, "limit": str(PAGE)}
            page = await self._api.call("GET", self._path, Page[self._kind], None, **query)  # type: ignore[name-defined]
            items |= {item.metadata.uid: item for item in page.items}
            if not (after := page.metadata.next_page):
                break
        self.items = items
        self.version = page.metadata.resource_version
        self.listed = True
        self.error = None

    async def _watch(self, changed: Callable[[Kind | None], None]) -> None:
        query = self._selectors | {
            "watch": "true",
            "resourceVersion": self.version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(WATCH_S),
        }
        async with self._api.stream("GET", self._path, query, WATCH_S + GRACE_S) as response:
            async for line in response.content:
                change = decode(line, Change)
                if change.type == "ERROR":
                    status = decode(bytes(change.object), Status)
                    raise ApiError(status.code, status.message)
                if change.type == "BOOKMARK":
                    self.version = decode(bytes(change.object), Object).metadata.resource_version
                    continue
                item = decode(bytes(change.object), self._kind)
                self.version = item.metadata.resource_version
                if change.type == "DELETED":
                    self.items.pop(item.metadata.uid, None)
                else:
                    self.items[item.metadata.uid] = item
                changed(item)
